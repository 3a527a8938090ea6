"""Offload on a GPU: real streams, graphs, mapped memory and callbacks."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kimi_hf.experts.cold_routes import Route
from kimi_hf.experts.device_products import Products
from kimi_hf.experts.host_products import Rates
from tests.experts.routes import (
    Case,
    assert_took_route,
    favour_cold_experts,
    logits_of,
    model_for,
    steered,
    take_route,
    write_checkpoints,
)
from tests.parallel.scenarios import EXPERT_BYTES, assert_same, behaviour, load, offloaded
from tests.support import OUTPUT_TOLERANCE, error, random_ids

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:.*slower torch operator")]

ROUTES = {
    "in place": Case("in place", False),
    "W4A8 in place": Case("in place", False, "modelslim"),
    "gathered": Case("gathered", False),
    "callback": Case(None, True),
    "callback from files": Case(None, True, place="disk"),
    "both": Case("in place", True),
    "draft, both": Case("in place", True, draft=True),
    "adapters": Case("gathered", False, adapted=True),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoints(tmp_path_factory.mktemp("routes"))


@pytest.mark.parametrize("name", ROUTES)
def test_a_captured_step_takes_its_route_while_experts_are_swapped(folder, name):
    found = take_route(folder, ROUTES[name], "cuda")
    assert found["warnings"] == []
    assert_took_route(found, ROUTES[name], folder)


def slow_down(monkeypatch, kind, method):
    """The host runs far ahead, so a copy that did not wait would hit a slot or a buffer in use."""
    compute = getattr(kind, method)

    def slowly(*arguments, **options):
        torch.cuda._sleep(5_000_000)
        return compute(*arguments, **options)

    monkeypatch.setattr(kind, method, slowly)


def test_a_slow_gpu_gives_the_same_bits_and_places(folder, monkeypatch):
    def history():
        with steered(ROUTES["both"]):
            favour_cold_experts(model := model_for(folder, ROUTES["both"], "cuda"))
            return logits_of(model, 12), offloaded(model)[0].hot.budget.hot_set.slot_of.tolist()

    logits, places = history()
    slow_down(monkeypatch, Route, "multiply")
    again = history()
    assert again[1] == places
    assert torch.equal(again[0], logits)


@pytest.mark.parametrize(("place", "slots"), [("cpu", 0), ("cpu", 20), ("cpu", 36), ("disk", 6)])
def test_logits_tokens_and_gradients_are_those_of_resident_experts(checkpoints, kernels_run, place, slots):
    expected = behaviour(load(checkpoints["packed"], device_map="cuda"), "cuda")
    kernels_run.clear()
    model = load(
        checkpoints["packed"], device_map="cuda", expert_offload=place, expert_cache=slots * EXPERT_BYTES["packed"]
    )
    assert_same(behaviour(model, "cuda", cache_implementation="static"), expected)
    assert "mxfp4_experts" in kernels_run


@pytest.mark.parametrize("case", [ROUTES["both"], ROUTES["callback from files"]])
def test_threads_on_slow_streams_of_their_own_get_their_own_answers(folder, monkeypatch, case):
    prompts = [random_ids(1, tokens, seed=tokens) for tokens in (1, 3, 7, 70)]
    with torch.no_grad():
        plain = model_for(folder, case, "cpu", resident=True)
        expected = [plain(ids).logits for ids in prompts]

    @torch.no_grad()
    def worst_error(ids, exact):
        with torch.cuda.stream(torch.cuda.Stream()):
            return torch.tensor([error(model(ids.cuda()).logits, exact) for _ in range(3)]).max()

    slow_down(monkeypatch, Products, "multiply")
    monkeypatch.setattr(Rates, "for_host", lambda _, rows, *__: len(rows) // 3)
    with steered(case):
        favour_cold_experts(model := model_for(folder, case, "cuda"))
        torch.cuda.synchronize()
        with ThreadPoolExecutor(4) as threads:
            assert all(worst < OUTPUT_TOLERANCE for worst in threads.map(worst_error, prompts, expected))


def test_callbacks_pin_nothing_and_a_prompt_pins_all(folder):
    with steered(ROUTES["callback"]):
        model = model_for(folder, ROUTES["callback"], "cuda")
        memory = offloaded(model)[0].hot.store.memory
        for length, pinned in ((5, False), (100, True)):
            model.generate(random_ids(1, length).cuda(), max_new_tokens=4)
            assert {block.memory.is_pinned() for block in memory.blocks} == {pinned}


@torch.no_grad()
def test_whole_layers_on_the_host(checkpoints):
    ids, plain = random_ids(2, 9).cuda(), load(checkpoints["packed"], device_map="cuda")
    model = load(checkpoints["packed"], device_map="auto", max_memory={0: "1.5MB", "cpu": "1GB"})
    assert "cpu" in model.hf_device_map.values()
    assert error(model(ids).logits, plain(ids).logits) < OUTPUT_TOLERANCE
    assert torch.equal(model.generate(ids, max_new_tokens=4), plain.generate(ids, max_new_tokens=4))
