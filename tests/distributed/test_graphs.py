"""Captured steps on stand-in NPUs, whose graphs raise if the ranks replay different captures."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache, partial
from math import prod
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from kimi_hf.experts import cold_routes
from kimi_hf.generation import runner, step_graphs
from kimi_hf.upstream.torch_internals import storage_address
from tests.ascend import stand_in_graphs, stand_in_hccl
from tests.ascend.stand_in import run_on_stand_ins
from tests.distributed import captured
from tests.distributed.captured import NEW_TOKENS, Case, assert_same, captures_of
from tests.distributed.ranks import checked, fork_ranks
from tests.experts.test_routes_on_npus import quick_kernels
from tests.generation.scenarios import reply
from tests.support import read_tensors

CASES = captured.CASES | captured.MORE_CASES
CUT = {"on disk", "stages"}  # Python copies slices out of the files, and sends the stream to the next stage
NO_ROOM = torch.OutOfMemoryError("NPU out of memory")


def size_of(case):
    return prod(case.settings.get(name, 1) for name in ("tp_size", "pp_size"))


def run_case(folder, case):
    before = dict(stand_in_graphs.counts)
    result = captured.on_ranks(folder, case)[1]
    # The interpreter meets NaN while it is recorded, since no collective has filled its input.
    result["warnings"] = [text for text in result["warnings"] if "All-NaN slice" not in text]
    return result | {"on the device": {name: value - before[name] for name, value in stand_in_graphs.counts.items()}}


def saved(folder):
    """Gives how many buffers hold the six weights that read KDA's input, and the most that a step merged."""
    (model := captured.load(folder, Case())).save_pretrained(folder / "saved")
    reply(model, 2, max_new_tokens=2)
    decoder = model.get_decoder()
    merged = max(len(getattr(product, "sizes", ())) for product in decoder._runner._project._made.values())
    return len({storage_address(x.weight) for x in decoder.layers[0].self_attn.input_layers}), merged


def on_rank(rank, patched):
    return patched if dist.get_rank() == rank else nullcontext()


def observed(model, rows=2, **options):
    """With two rows the prompt is no step, so there is one shape to capture."""
    before = stand_in_graphs.counts["captures with collectives"]
    result = reply(model, rows, **{"max_new_tokens": 5} | options)
    return result | {
        "captures": captures_of(model),
        "begun": stand_in_graphs.counts["captures with collectives"] - before,
    }


def reads_back(model):
    mlp = model.get_decoder().layers[0].mlp
    return patch.object(
        mlp, "activate", lambda *halves, stock=mlp.activate: stock(*halves) + 0 * halves[0].sum().item()
    )


def no_room_for_states(_):
    def cloned(tree):
        if isinstance(tree, list):
            raise NO_ROOM
        return step_graphs.cloned(tree)

    return patch.object(runner, "cloned", cloned)


# What goes wrong on the second rank alone, words of its warning, and whether the next call is captured again.
FAULTS = {
    "an obstacle": (reads_back, "reads a value back", False),
    "no room for the check": (no_room_for_states, "out of memory", True),
    "a wrong graph": (lambda _: patch.object(step_graphs, "_agree", return_value=False), "differs", False),
    # It is the last of all scenarios, since it leaves the ranks with different counts of captures.
    "a broken recording": (lambda _: patch.object(step_graphs.Graphs, "record", side_effect=NO_ROOM), "memory", False),
}


def with_fault(folder, name):
    with on_rank(1, FAULTS[name][0](model := captured.load(folder, Case()))):
        first = observed(model)
    return first, observed(model)


def with_changes_on_one_rank(model):
    layers, calls, found = model.get_decoder().layers, [], {"first": observed(model), "again": observed(model)}

    def add_hook(ids, scores):
        if ids.shape[1] == 7 and dist.get_rank() == 1:
            calls.append(layers[1].self_attn.register_forward_pre_hook(lambda *_: calls.append(None)))
        return scores

    found["hooked"] = observed(model, logits_processor=[add_hook])
    for handle in calls[:1]:
        handle.remove()
    found["unhooked"] = observed(model)
    if dist.get_rank() == 0:
        layers[0].input_layernorm.weight = torch.nn.Parameter(layers[0].input_layernorm.weight.detach().clone())
    return found | {"new weight": observed(model), "calls": len(calls[1:])}


def with_one_rank_short_of_graphs(model):
    with on_rank(1, patch.object(runner, "MOST_GRAPHS", 2)):
        return [observed(model, rows, max_new_tokens=3) for rows in (4, 3, 2, 3, 4)]


def with_one_rank_cut(model):
    routes = {"calls_back": lambda _: False, "gathering_kernel": lambda _: None}
    with on_rank(1, patch.multiple(cold_routes, **routes)):
        return observed(model)


def with_no_room_on_either(model):
    """The first rank is left without a pool for the cache, and the second with one."""
    failing = patch.object(runner, "PooledCache" if dist.get_rank() else "Pool", side_effect=NO_ROOM)
    with failing, pytest.raises(torch.OutOfMemoryError, match="still usable"):
        observed(model)
    return observed(model)


def with_replays_refused(model):
    with patch.object(stand_in_graphs.Graph, "replay", side_effect=RuntimeError("refused")):
        return observed(model)


def in_a_thread(model):
    """Its current device is the first, as in a program that streams the reply."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(observed, model).result()


AGREEMENTS = (
    *(with_changes_on_one_rank, with_one_rank_short_of_graphs, with_one_rank_cut),
    *(with_no_room_on_either, with_replays_refused, in_a_thread),
)


def scenarios(size, folder):
    yield from ((name, partial(run_case, folder, case)) for name, case in CASES.items() if size_of(case) == size)
    if size == 2:
        yield "saved", partial(saved, folder)
        yield from ((x.__name__, lambda x=x: x(captured.load(folder, Case()))) for x in AGREEMENTS)
        yield from ((name, partial(with_fault, folder, name)) for name in FAULTS)


def on_npus(folder):
    stand_in_hccl.install()
    quick_kernels()
    with captured.steered(Case()):
        return fork_ranks(scenarios, (2, 4), folder, "hccl")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    captured.write_checkpoints(folder := tmp_path_factory.mktemp("graphs"))
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    results = run_on_stand_ins(on_npus, folder, kernels=True)
    return lambda name, size=2: checked(results[size][name])


@pytest.fixture(scope="module")
def alone(folder):
    model = captured.load(folder, Case(), "cpu")
    return cache(lambda rows=2, tokens=5: reply(model, rows, max_new_tokens=tokens))


@pytest.mark.parametrize("name", CASES)
def test_ranks_give_one_processs_reply_with_collectives_and_cold_experts_in_the_graph(ranks, folder, name):
    expected = captured.alone(folder, case := CASES[name], "cpu")
    for actual in ranks(name, size_of(case)):
        captured.assert_captured(case, actual, expected, cut=name in CUT)
        counts = actual["on the device"]
        assert counts["collectives"] >= 2 * (NEW_TOKENS - 2)
        assert counts["callbacks"] >= NEW_TOKENS * actual["callbacks"]
        assert (counts["loads from the host"] > 0) >= (case.link_share > 0)


def test_ranks_merge_their_projections_and_still_save_them(ranks, folder):
    assert ranks("saved") == [(1, 6), (1, 6)]
    torch.testing.assert_close(read_tensors(folder / "saved"), read_tensors(folder / "k3"), rtol=0, atol=0)


@pytest.mark.parametrize("name", FAULTS)
def test_if_one_rank_cannot_capture_all_decode_eagerly(ranks, alone, name):
    _, words, recovers = FAULTS[name]
    for (first, second), reason in zip(ranks(name), ("another rank", words), strict=True):
        assert_same(first, alone())
        assert_same(second, alone())
        assert [reason in text for text in first["warnings"] + second["warnings"]] == [True]
        assert (first["replays"], first["captures"], second["replays"]) == (0, [], 3 if recovers else 0)
        assert first["begun"] == 0 or name in ("a wrong graph", "a broken recording")


def test_a_hook_or_a_new_weight_on_one_rank_has_all_capture_again(ranks, alone):
    whole, around_a_layer = [(1, 0)], [(2, 1)]
    expected = {"first": (1, whole), "again": (0, whole), "hooked": (2, around_a_layer)}
    expected |= {"unhooked": (1, whole), "new weight": (1, whole)}
    for found, calls in zip(ranks("with_changes_on_one_rank"), (0, 2), strict=True):
        assert found["calls"] == calls
        for name, (begun, captures) in expected.items():
            assert_same(found[name], alone())
            assert (found[name]["begun"], found[name]["captures"], found[name]["warnings"]) == (begun, captures, [])


def test_all_drop_the_oldest_graphs_when_one_rank_reaches_its_budget(ranks, alone):
    for replies in ranks("with_one_rank_short_of_graphs"):
        assert [(x["begun"], len(x["captures"])) for x in replies] == [(1, 1), (1, 2), (1, 2), (0, 2), (1, 2)]
        for actual, rows in zip(replies, (4, 3, 2, 3, 4), strict=True):
            assert_same(actual, alone(rows, 3))


def test_where_one_ranks_cold_experts_need_python_the_others_graphs_end_too(ranks, alone):
    for actual, calls in zip(ranks("with_one_rank_cut"), (0, 2), strict=True):
        assert_same(actual, alone())
        assert (actual["captures"], actual["replays"], actual["warnings"]) == ([(3, calls)], 3, [])


@pytest.mark.parametrize("name", ["with_no_room_on_either", "in_a_thread"])
def test_ranks_stay_in_step(ranks, alone, name):
    for actual in ranks(name):
        assert_same(actual, alone())
        assert (actual["replays"], actual["warnings"]) == (3, [])


def test_a_replay_that_all_ranks_drivers_refuse_leaves_them_decoding_eagerly(ranks, alone):
    for actual in ranks("with_replays_refused"):
        assert_same(actual, alone())
        assert ["refused" in text for text in actual["warnings"]] == [True]
