"""Replies whose cold experts take a chosen route, on any device that has graphs, with the evidence that they did."""

import warnings
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest.mock import patch

import torch
from peft import LoraConfig, get_peft_model

import kimi_hf
from kimi_hf.experts import cold_routes, memory_budget
from kimi_hf.experts.host_products import Rates
from kimi_hf.experts.hot_experts import HotExperts
from kimi_hf.generation.step_graphs import Graphs
from tests.formats.builders import quantize_checkpoint
from tests.generation.speculative.plain_draft import PlainDraft
from tests.parallel.scenarios import EXPERT_BYTES, load, offloaded
from tests.support import OUTPUT_TOLERANCE, error, random_ids, tiny_model

LAYERS = 2  # with 12 routed experts each


class Case(NamedTuple):
    link: str | None  # how the device reads cold experts: "in place" or "gathered"
    callback: bool
    checkpoint: str = "packed"
    place: str = "cpu"
    adapted: bool = False
    draft: bool = False
    tokens: int = 8


def write_checkpoints(folder):
    sizes = {"num_hidden_layers": 1 + LAYERS, "kda": {"kda_layers": [1, 3], "full_attn_layers": [2]}, "vision": False}
    for kind in ("packed", "float"):
        tiny_model(packed=kind == "packed", **sizes).save_pretrained(folder / kind)
    quantize_checkpoint(folder / "float", folder / "modelslim", "w4a8")
    PlainDraft("mla", target_layer_ids=[0, 1, 2], target_num_hidden_layers=1 + LAYERS).save(folder / "draft")
    return folder


@contextmanager
def steered(case):
    """At these sizes the rates would always choose the link, and the buffers would hold too few experts to gather."""
    with ExitStack() as stack:
        share = (0.5 if case.callback else 1.0) if case.link else 0.0
        stack.enter_context(patch.object(Rates, "link_share", lambda *_: share))
        stack.enter_context(patch.object(memory_budget, "transit_bytes", lambda _, each: 12 * each))
        if case.link == "gathered":
            stack.enter_context(patch.object(cold_routes, "in_place_kernel", lambda *_: None))
        yield


def model_for(folder, case, device, resident=False):
    """Unless it is `resident`, it has ten slots."""
    options = {"expert_offload": case.place, "expert_cache": 22 * EXPERT_BYTES[case.checkpoint]}
    model = load(folder / case.checkpoint, device_map=device, **{} if resident else options)
    model.generation_config.eos_token_id = None
    model.generation_config.suppress_tokens = list(range(256, model.config.get_text_config().vocab_size))
    if case.adapted:
        settings = LoraConfig(r=2, target_modules=["w1", "w2"])
        model, chance = get_peft_model(model, kimi_hf.prepare_lora(model, settings)), torch.Generator().manual_seed(0)
        for weight in (x for x in model.parameters() if x.requires_grad):
            weight.data.copy_(0.2 * torch.randn(weight.shape, generator=chance))
    return model.eval()


def logits_of(model, tokens, **options):
    """Gives the logits of each new token, [tokens, vocabulary]."""
    options |= {"max_new_tokens": tokens, "output_logits": True, "return_dict_in_generate": True}
    return torch.cat(model.generate(random_ids(1, 2).to(model.device), **options).logits).cpu()


def favour_cold_experts(model):
    """As if earlier texts had used only those, so that each of the next passes swaps some."""
    for hot in (module.hot for module in offloaded(model)):
        hot.uses[:] = 40.0 * (hot.slot_of < 0)


def take_route(folder, case, device):
    """Gives the logits of a reply in each way, and what happened during the one that was only replayed."""
    found, options = (
        {},
        {"assistant_model": kimi_hf.load_draft(folder / "draft", device_map=device)} if case.draft else {},
    )
    with steered(case), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        model = model_for(folder, case, device)
        layers = [module.hot for module in offloaded(model)]
        for name, capture in (("eager", False), ("captured", True), ("replayed", True)):
            favour_cold_experts(model)
            with (
                patch.object(Graphs, "replay", autospec=True, side_effect=Graphs.replay) as replay,
                patch.object(HotExperts, "place", autospec=True, side_effect=HotExperts.place) as place,
                patch.object(
                    cold_routes.Route, "multiply", autospec=True, side_effect=cold_routes.Route.multiply
                ) as python,
            ):
                found[name] = logits_of(model, case.tokens, capture=capture, **options)
        found |= {
            "replays": replay.call_count,
            "swaps": sum(call.args[2] >= 0 for call in place.call_args_list),
            "routes in Python": python.call_count,
            "routes": {_described(route) for hot in layers for route in hot.routes.values()},
            "cuts": {
                tuple(link.function.__name__ for link in x.graphs._chain if hasattr(link, "function"))
                for x in model.get_decoder()._runner.captures.values()
            },
        }
        if case.place == "cpu" and (case.link or case.callback):
            found["damaged"] = _damaged(model, layers)
    return found | {"warnings": [str(x.message) for x in caught if x.category is RuntimeWarning]}


def _described(route):
    if route is None:
        return None, False
    return "in place" if route.in_place else "gathered" if route.gather else None, route.job is not None


def _damaged(model, layers):
    """Logits when the callback finds no expert, and then when all cold experts are zeros. Each shows who reads what."""
    layers[0].budget.hot_set.settle()
    layers[0].budget.hot_set.rehearsing = True
    for hot in layers:
        hot.store._table[:] = 0
    without_callback = logits_of(model, 2)
    for buffer in (buffer for hot in layers for buffer in hot.store.buffers.values()):
        buffer.memory.zero_()
    return without_callback, logits_of(model, 2)


def assert_took_route(found, case, folder):
    """The expected logits are those of resident experts on the CPU."""
    expected = logits_of(model_for(folder, case, "cpu", resident=True), case.tokens)
    for name in ("eager", "captured", "replayed"):
        assert error(found[name], expected) < OUTPUT_TOLERANCE, name
        assert torch.equal(found[name].argmax(1), expected.argmax(1)), name
    assert found["routes"] == {(case.link, case.callback)}
    assert found["cuts"] == {() if case.link or case.callback else ("_cold_sum",) * LAYERS}
    assert found["replays"] >= case.tokens
    assert found["routes in Python"] == 0
    assert found["swaps"] >= 2 * LAYERS
    assert not [text for text in found["warnings"] if "without captured graphs" in text or "slower torch" in text]
    if "damaged" in found:
        without_callback, without_cold = found["damaged"]
        assert (error(without_callback, expected[:2]) > 100 * OUTPUT_TOLERANCE) == case.callback
        assert (error(without_cold, without_callback) > 100 * OUTPUT_TOLERANCE) == bool(case.link)
