"""Captured decoding against eager decoding: on the stand-in NPUs, which enforce torch_npu's rules, and on a GPU."""

import gc
import os
import weakref

import pytest
import torch
from transformers import AutoModelForCausalLM

from kimi_hf import ExpertLoad
from kimi_hf.generation.step_graphs import Graphs, Trace
from tests.ascend import stand_in_graphs
from tests.ascend.stand_in import run_on_stand_ins
from tests.generation.scenarios import CASES, NEW_TOKENS, eager_and_captured, load, reply
from tests.support import OUTPUT_TOLERANCE, error

REPLAYED = NEW_TOKENS - 2  # all steps but the two that are captured: the short prompt, and the first token


def assert_same(actual, expected):
    assert torch.equal(actual["tokens"], expected["tokens"])
    assert error(actual["values"], expected["values"]) < OUTPUT_TOLERANCE


def assert_captured(name, eager, captured):
    assert_same(captured, eager)
    assert (eager["replays"], captured["warnings"]) == (0, [])
    assert captured["replays"] == REPLAYED if "draft" not in name else captured["replays"] > 2


def on_npus(folder):
    found = {name: eager_and_captured(folder, "npu:1", name) for name in CASES}
    model, os.environ["TASK_QUEUE_ENABLE"] = load(folder, "npu:1"), "2"
    gc.collect()
    return found | {"task queue": [reply(model) for _ in range(2)], "graphs left": len(stand_in_graphs.live)}


@pytest.fixture(scope="module")
def found(folder):
    return run_on_stand_ins(on_npus, folder, host_kernel=True)


@pytest.mark.parametrize("name", CASES)
def test_on_stand_in_npus(found, name):
    assert_captured(name, *found[name])


def test_an_npu_that_refuses_to_capture_gives_one_warning(found):
    first, second = found["task queue"]
    assert_same(first, found["resident"][0])
    assert ["TASK_QUEUE_ENABLE" in text for text in first["warnings"] + second["warnings"]] == [True]


def test_graphs_end_with_their_model(found):
    assert found["graphs left"] == 0


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_on_a_gpu(folder, name):
    assert_captured(name, *eager_and_captured(folder, "cuda", name))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def model(folder, request):
    with stand_in_graphs.graphs_on_cpu():
        yield load(folder, request.param)


def test_hooks_fire_at_every_step_and_keep_what_they_saw(model):
    seen, layers = [], model.get_decoder().layers
    layers[1].block_sparse_moe.gate.register_forward_hook(lambda _, inputs, out: seen.append(inputs[0]))
    layers[2].self_attn.register_forward_hook(lambda _, inputs, out: out * len(seen))
    eager, expected = reply(model, capture=False), torch.cat([x.flatten() for x in seen])
    seen.clear()
    captured = reply(model)
    assert_same(captured, eager)
    assert (len(seen), captured["replays"]) == (NEW_TOKENS, REPLAYED)
    assert error(torch.cat([x.flatten() for x in seen]), expected) < OUTPUT_TOLERANCE


@pytest.mark.parametrize("name", ["packed", "k31", "k25", "dots"])
def test_steering_between_graphs_is_steering_without_them(folder, name):
    with stand_in_graphs.graphs_on_cpu():
        model = AutoModelForCausalLM.from_pretrained(folder / name)
        model.generation_config.eos_token_id = None
        plain, layers = reply(model, 2), model.get_decoder().layers
        layers[1].register_forward_hook(lambda _, __, out: out * 0.5)
        for layer in layers[1:]:
            if hasattr(layer.self_attn, "kv_b_proj"):  # which a fused step never calls
                layer.self_attn.kv_b_proj.register_forward_hook(lambda _, __, out: -out)
        captured = reply(model, 2)
        assert_same(captured, reply(model, 2, capture=False))
        assert captured["replays"] > 2
        assert error(captured["values"], plain["values"]) > 0.05
        with torch.no_grad():
            whole = model(captured["tokens"][:1, :-1], use_cache=False).logits[0, 4:]
        assert error(captured["values"].view(NEW_TOKENS, 2, -1)[:, 0], whole) < OUTPUT_TOLERANCE


def test_experts_are_counted_in_decoding_without_capturing_again(model):
    load, top_k = ExpertLoad(model), model.config.get_text_config().num_experts_per_token
    reply(model, 2, capture=False)
    expected = load.counts()
    load.reset()
    assert reply(model, 2)["replays"] == REPLAYED
    assert torch.equal(load.counts(), expected)
    assert set(expected.sum(1).tolist()) == {top_k * (5 + 4 + 2 * (NEW_TOKENS - 1))}  # one of the prompts is padded


def test_a_hook_that_is_added_during_a_reply_fires(model):
    calls = []

    def add_hook(ids, scores):
        if ids.shape[1] == 10:
            model.get_decoder().layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(None))
        return scores

    assert reply(model, logits_processor=[add_hook])["replays"] > 2
    assert len(calls) == NEW_TOKENS - 6


def test_weights_that_change_between_calls_are_used(model):
    before = reply(model)
    attention = model.get_decoder().layers[0].self_attn
    attention.o_proj.weight = torch.nn.Parameter(-attention.o_proj.weight.detach())
    after = reply(model)
    assert_same(after, reply(model, capture=False))
    assert after["replays"] == REPLAYED
    assert error(after["values"], before["values"]) > 0.1


@pytest.mark.parametrize(("fault", "reason"), [("counts", "differs"), ("reads", "reads a value back")])
def test_a_module_that_a_graph_cannot_hold_gives_one_warning_and_the_eager_reply(model, fault, reason):
    mlp, calls = model.get_decoder().layers[0].mlp, []
    forward = mlp.forward

    def changed(x, **rest):
        calls.append(None)
        return forward(x, **rest) * (len(calls) if fault == "counts" else x[0, 0, :1].item())

    mlp.forward = changed
    first, second = reply(model), reply(model)
    assert [reason in text for text in first["warnings"] + second["warnings"]] == [True]
    assert first["replays"] == second["replays"] == 0
    if fault == "reads":
        assert_same(first, reply(model, capture=False))


def test_a_graph_that_is_wrong_leaves_the_cache_as_the_eager_step_made_it(model, monkeypatch):
    record = Graphs.record

    def without_the_first_graph(graphs, *arguments):
        record(graphs, *arguments)
        graphs._chain.pop(0)

    expected = reply(model, capture=False)
    monkeypatch.setattr(Graphs, "record", without_the_first_graph)
    actual = reply(model)
    assert_same(actual, expected)
    assert ["differs" in text for text in actual["warnings"]] == [True]


def test_a_step_is_captured_where_eager_work_has_filled_the_allocators_cache(folder, monkeypatch):
    """Hot experts leave a device little room, and an allocator frees its cache by itself only outside a capture."""
    cached, run, begin = [], Trace.run, stand_in_graphs.Graph.capture_begin

    def run_and_fill(*arguments):
        cached.append("blocks")
        return run(*arguments)

    def begin_if_room(*arguments, **options):
        begin(*arguments, **options)
        if cached:
            raise torch.OutOfMemoryError("Tried to allocate 20.00 MiB")

    monkeypatch.setattr(Trace, "run", run_and_fill)
    monkeypatch.setattr(stand_in_graphs.Graph, "capture_begin", begin_if_room)
    monkeypatch.setattr(torch.cpu, "empty_cache", cached.clear, raising=False)
    with stand_in_graphs.graphs_on_cpu():
        assert_captured("resident", *eager_and_captured(folder, "cpu", "resident"))


def test_a_cache_goes_on_to_the_next_turn(model):
    ids, replies = torch.arange(5, device=model.device)[None], []
    for eager in (True, False):
        options = {"max_new_tokens": 8, "return_dict_in_generate": True, "capture": not eager}
        first = model.generate(ids, **options)
        replies.append(model.generate(torch.cat([first.sequences, ids], 1), cache=first.cache, **options).sequences)
    assert torch.equal(*replies)


@pytest.mark.parametrize("hooked", [False, True])
def test_a_model_that_has_decoded_is_freed(folder, hooked):
    """At once, or if a hook refers back to it, by one collection."""
    with stand_in_graphs.graphs_on_cpu():
        model = load(folder, "cpu")
        if hooked:
            model.get_decoder().layers[1].register_forward_hook(lambda *_, own=model: None)
        model.generate(torch.tensor([[1, 2]]), max_new_tokens=3, return_dict_in_generate=True)
    weight = weakref.ref(model.get_decoder().layers[0].self_attn.o_proj.weight)
    del model
    if hooked:
        gc.collect()
    assert weight() is None
