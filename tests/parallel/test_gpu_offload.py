"""Offload on a GPU: real streams, pinned memory and the kernel."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch

from kimi_hf.experts.device_products import Products
from kimi_hf.experts.host_products import Rates
from kimi_hf.experts.link import HostSignal
from kimi_hf.ops.host_kernel import host_kernel
from tests.parallel.scenarios import EXPERT_BYTES, assert_same, behaviour, load, offloaded
from tests.support import OUTPUT_TOLERANCE, error, random_ids, tiny_model

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:.*slower torch operator")]


@pytest.mark.parametrize(("place", "slots"), [("cpu", 0), ("cpu", 20), ("cpu", 36), ("disk", 6)])
def test_logits_tokens_and_gradients_are_those_of_resident_experts(checkpoints, kernels_run, place, slots):
    expected = behaviour(load(checkpoints["packed"], device_map="cuda"), "cuda")
    kernels_run.clear()
    model = load(
        checkpoints["packed"], device_map="cuda", expert_offload=place, expert_cache=slots * EXPERT_BYTES["packed"]
    )
    assert_same(behaviour(model, "cuda", cache_implementation="static"), expected)
    assert "mxfp4_experts" in kernels_run


def test_only_long_prompts_pin_the_experts(checkpoints):
    plain = load(checkpoints["packed"], device_map="cuda")
    model = load(
        checkpoints["packed"], device_map="cuda", expert_offload="cpu", expert_cache=20 * EXPERT_BYTES["packed"]
    )
    blocks = offloaded(model)[0].hot.store.memory.blocks
    for length, pinned in ((5, False), (100, True)):
        ids = random_ids(1, length).cuda()
        assert torch.equal(model.generate(ids, max_new_tokens=30), plain.generate(ids, max_new_tokens=30))
        assert {block.memory.is_pinned() for block in blocks} == {pinned}


@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_threads_on_slow_streams_of_their_own_get_their_own_answers(checkpoints, monkeypatch, place):
    small = {"expert_offload": place, "expert_cache": 14 * EXPERT_BYTES["packed"]}
    models = [load(checkpoints["packed"], device_map="cuda", **options) for options in (small, {})]
    layer, plain = (model.get_decoder().layers[1].block_sparse_moe for model in models)
    compute = Products.multiply

    def slowly(*arguments, **options):
        torch.cuda._sleep(5_000_000)  # the host runs far ahead, so a copy that did not wait would hit a slot in use
        return compute(*arguments, **options)

    @torch.no_grad()
    def worst_error(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            return torch.tensor([error(layer(x), plain(x)) for _ in range(3)]).max()

    monkeypatch.setattr(Products, "multiply", slowly)
    monkeypatch.setattr(Rates, "for_host", lambda _, rows, *__: len(rows) // 3)
    inputs = [torch.randn(1, tokens, 96, device="cuda") for tokens in (1, 3, 7, 70)]
    torch.cuda.synchronize()
    assert all(worst_error(x) < OUTPUT_TOLERANCE for x in inputs)
    with ThreadPoolExecutor(4) as threads:
        assert all(worst < OUTPUT_TOLERANCE for worst in threads.map(worst_error, inputs))


@torch.no_grad()
def test_whole_layers_on_the_host(checkpoints):
    ids, plain = random_ids(2, 9).cuda(), load(checkpoints["packed"], device_map="cuda")
    model = load(checkpoints["packed"], device_map="auto", max_memory={0: "1.5MB", "cpu": "1GB"})
    assert "cpu" in model.hf_device_map.values()
    assert error(model(ids).logits, plain(ids).logits) < OUTPUT_TOLERANCE
    assert torch.equal(model.generate(ids, max_new_tokens=4), plain.generate(ids, max_new_tokens=4))


def test_the_gpu_and_the_workers_wait_for_each_other(tmp_path, monkeypatch):
    sizes = {"routed_expert_hidden_size": 2048, "moe_intermediate_size": 4096}
    tiny_model(packed=True, **sizes).save_pretrained(tmp_path)
    plain = load(tmp_path, device_map="cuda")
    model = load(tmp_path, device_map="cuda", expert_offload="cpu", expert_cache="200MB")
    wait, ahead, build = HostSignal.wait, [], host_kernel().build

    def watched(signal, device, ticket):
        ahead.append(int(signal.counter.view(torch.int32)) < ticket)
        wait(signal, device, ticket)

    monkeypatch.setattr(HostSignal, "wait", watched)
    monkeypatch.setattr(build, "Arrival", arrival := Mock(wraps=build.Arrival))
    ids, options = random_ids(1, 5).cuda(), {"max_new_tokens": 60, "output_logits": True}
    found, expected = (x.generate(ids, return_dict_in_generate=True, **options).logits for x in (model, plain))
    assert error(torch.stack(found), torch.stack(expected)) < OUTPUT_TOLERANCE
    assert any(ahead)
    assert arrival.call_count > 50
