"""Which experts are on the device, and the host memory behind the others."""

import gc
import itertools
import sys

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from kimi_hf.experts import hot_experts, link, memory_budget, runtimes, store
from kimi_hf.experts import hot_set as hot_sets
from kimi_hf.experts.cold_routes import Route
from kimi_hf.experts.host_products import LINKS, Rates
from kimi_hf.experts.hot_set import MOST_EMPTY
from kimi_hf.experts.store import HostMemory
from tests.experts.numbered import EACH, Driver, assert_intact, hot_set, numbered_layers, run_pass
from tests.support import random_ids, tiny_model

K3_EXPERT = 17_547_264


def choices(chance, ranking, skew):
    """Sixteen of a token, as a router with a correction bias of `-skew * ln(rank)` makes them."""
    scores = 1 / (1 + np.exp(-chance.normal(0, 0.85, len(ranking)))) - skew * np.log(ranking + 1)
    return np.argpartition(-scores, 16)[:16]


def share_missed(budget, chance, ranking, skew, tokens):
    before = budget.hot_set.misses
    for _ in range(tokens):
        run_pass(budget, choices(chance, ranking, skew))
    return (budget.hot_set.misses - before) / (16 * tokens)


def follow(budget, wanted):
    for _ in range(60):
        run_pass(budget, [wanted] * 8)
    return hot_set(budget.layers[0])


def buffers_in(memory):
    return sum(len(block.memory) for block in memory.blocks) // 256


@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_half_of_the_experts_take_nine_choices_in_ten_and_follow_a_new_ranking(place):
    budget, chance = numbered_layers(1, 896, 448, place), np.random.default_rng(0)
    for ranking in (chance.permutation(896), chance.permutation(896)):
        assert share_missed(budget, chance, ranking, 0.055, 20) > 0.3
        share_missed(budget, chance, ranking, 0.055, 900)
        assert share_missed(budget, chance, ranking, 0.055, 200) < 0.11  # the best fixed half misses 0.07
    assert_intact(budget)


def test_steps_of_many_rows_find_the_hot_experts_without_chasing_chance(monkeypatch):
    budget, chance, slots = numbered_layers(1, 896, 448), np.random.default_rng(0), []
    ranking, place = chance.permutation(896), hot_experts.HotExperts.place
    for step in range(300):
        if step == 200:
            monkeypatch.setattr(hot_experts.HotExperts, "place", lambda *x: slots.append(x[2]) or place(*x))
            before = budget.hot_set.misses
        run_pass(budget, np.stack([choices(chance, ranking, 0.055) for _ in range(16)]))
    assert (budget.hot_set.misses - before) / (100 * 16 * 16) < 0.085
    assert sum(slot >= 0 for slot in slots) < 30


def test_even_routing_moves_few_experts(monkeypatch):
    budget, slots, place = numbered_layers(1, 896, 448), [], hot_experts.HotExperts.place
    monkeypatch.setattr(hot_experts.HotExperts, "place", lambda *x: slots.append(x[2]) or place(*x))
    share_missed(budget, np.random.default_rng(0), np.arange(896), 0, 1000)
    assert sum(slot >= 0 for slot in slots) < 0.002 * budget.hot_set.misses


def test_a_prompt_that_routes_to_all_does_not_displace_the_hot_experts():
    budget = numbered_layers(1, 100, 3)
    for _ in range(30):
        run_pass(budget, [7, 50, 99])
    budget.hot_set.count(budget.layers[0], np.full(100, 4), 130)
    for _ in range(4):
        run_pass(budget)
    assert hot_set(budget.layers[0]) == {7, 50, 99}


def test_layers_may_have_different_numbers_of_tokens():
    """They do where ranks send each other tokens. The last choice is for no expert."""
    budget = numbered_layers(3, 8, 6)
    run_pass(budget, [[7], [7], [0]], np.zeros((0, 1)), [[5], [8]])
    run_pass(budget)
    assert budget.hot_set.uses.round().nonzero()[1].tolist() == [0, 7, 5]
    assert (budget.hot_set.hits, budget.hot_set.misses) == (1, 3)


def test_host_memory_holds_the_cold_experts_and_those_in_a_swap_however_they_move():
    budget, chance = numbered_layers(20, 40, 200), np.random.default_rng(0)
    memory = budget.layers[0].store.memory
    assert buffers_in(memory) == 600
    for step in range(40):
        run_pass(budget, *(10 + step // 20 * 15 + chance.permutation(15)[:4] for _ in budget.layers))
    assert all(hot_set(layer) != set(range(10)) for layer in budget.layers)
    assert_intact(budget)
    assert sum(len(layer.store.buffers) for layer in budget.layers) == 600
    assert buffers_in(memory) <= 600 + 20 * MOST_EMPTY


def test_slots_go_to_the_layers_that_gain_most():
    budget, chance = numbered_layers(2, 64, 48), np.random.default_rng(0)
    for _ in range(300):
        run_pass(budget, [60, 61, 62, 63], chance.permutation(44)[:4])
    assert [layer.count for layer in budget.layers] == [24, 24]
    budget.fit()
    assert [hot_set(layer) for layer in budget.layers] == [{60, 61, 62, 63}, set(range(44))]
    assert_intact(budget)

    version = budget.hot_set.version
    for _ in range(2):
        run_pass(budget, [0, 1, 2, 3])
    budget.fit()
    assert budget.hot_set.version == version  # a small gain is not worth a move


def test_experts_give_way_to_a_pass_and_come_back():
    budget = numbered_layers(4, 64, 224)
    budget.headroom, counts = 10 * EACH, []
    for need in (10, 11, 100, 1000, 0):
        budget.fit(need * EACH)
        counts.append(sum(layer.count for layer in budget.layers))
        assert (counts[-1] + need) * EACH <= budget.total or not counts[-1]
        assert_intact(budget)
    assert counts[0] == counts[-1] == 224 > counts[1] > counts[2] > 100 > counts[3] == 0
    budget.make_way(50 * EACH)
    budget.fit()
    assert sum(layer.count for layer in budget.layers) <= 224 - 35


def test_a_small_need_that_comes_and_goes_moves_the_experts_once():
    budget, versions = numbered_layers(4, 64, 224), set()
    budget.headroom = 10 * EACH
    for need in (16, 0, 16, 12, 0):
        budget.fit(need * EACH)
        versions.add(budget.hot_set.version)
    assert len(versions) == 1
    assert 210 < sum(layer.count for layer in budget.layers) <= 218
    budget.fit(100 * EACH)
    budget.fit(may_grow=False)
    assert sum(layer.count for layer in budget.layers) < 150


def test_without_host_memory_left_evicted_experts_are_read_from_their_files():
    budget = numbered_layers(2, 16, 16, from_files=True)
    budget.layers[0].store.memory._left[0], budget.headroom = 0, 0
    budget.fit(1000 * EACH)
    assert [(layer.count, len(layer.store.buffers)) for layer in budget.layers] == [(0, 8)] * 2
    assert_intact(budget)


def test_slots_are_resized_without_room_for_old_and_new_together(monkeypatch):
    budget, empty_stacks, refusals = numbered_layers(1, 16, 8), hot_experts.empty_stacks, []

    def allocate(*arguments):
        if budget.layers[0].stacks:
            refusals.append(arguments)
            raise torch.OutOfMemoryError
        return empty_stacks(*arguments)

    monkeypatch.setattr(hot_experts, "empty_stacks", allocate)
    budget.layers[0].resize(5)
    assert (budget.layers[0].count, len(refusals)) == (5, 1)
    assert_intact(budget)


@pytest.mark.filterwarnings("error:Some experts stay in pageable memory")
@pytest.mark.parametrize("pinned", [False, True])
def test_an_interrupt_at_any_line_loses_no_expert(pinned, monkeypatch):
    files = {module.__file__ for module in (hot_experts, hot_sets, link, memory_budget, runtimes, store)}
    seen = set()

    def interrupt(frame, event, _):
        """It stops at each line once for each chain of callers, and again at the line's second turn."""
        if frame.f_code.co_filename not in files:
            return None
        if event == "line":
            callers = itertools.takewhile(bool, itertools.accumulate(range(2), lambda x, _: x.f_back, initial=frame))
            place = tuple((x.f_code, x.f_lineno) for x in callers)
            turns[place] = min(2, turns.get(place, 0) + 1)
            if (place, turns[place]) not in seen:
                seen.add((place, turns[place]))
                raise KeyboardInterrupt
        return interrupt

    Driver().install(monkeypatch)
    gc.collect()
    gc.disable()  # a finaliser would swallow the interrupt
    try:
        while True:
            budget, turns, tracer = numbered_layers(1, 5, 2), {}, sys.gettrace()
            (layer,) = budget.layers
            sys.settrace(interrupt)
            try:
                assert not pinned or budget.pin()
                for _ in range(3):
                    run_pass(budget, [[3]] * 9)
                layer.resize(1)
                layer.resize(3)
                break
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(tracer)
                torch.set_grad_enabled(True)  # an interrupt can land between a `with` block and its exit
            assert not pinned or budget.pin()
            assert_intact(budget)
            layer.resize(len(seen) % 2)  # which takes whatever the interrupt has left of a swap to the host
            assert_intact(budget)
            layer.resize(2)
            for _ in range(3):
                run_pass(budget, [[2]] * 20)
            assert 2 in hot_set(layer)
            assert_intact(budget)
    finally:
        gc.enable()
    assert len(seen) > 400


def test_buffers_for_a_layer_of_k3_waste_nothing(monkeypatch):
    shapes = (6144, 1792), (6144, 112), (3584, 1536), (3584, 96)
    like = {str(shape): torch.empty(1, *shape, dtype=torch.uint8, device="meta") for shape in shapes}
    memory = HostMemory(1 << 40)
    monkeypatch.setattr(store, "host_kernel", lambda: None)  # whose threads would touch the pages
    assert len(memory.take(like, range(100))) == 100
    assert sum(block.memory.nbytes for block in memory.blocks) == 100 * K3_EXPERT


def test_swaps_with_pinned_buffers_make_no_copy_on_the_host(simulated, monkeypatch):
    Driver().install(monkeypatch)
    budget = numbered_layers(1, 12, 4)
    assert budget.pin()
    for module in (link, store):
        monkeypatch.setattr(module, "copy_on_host", None)
    for wanted in ([4, 5, 6, 7], [8, 9, 10, 11], [0, 1, 2, 3]):
        assert follow(budget, wanted) == set(wanted)
        assert_intact(budget)
    assert buffers_in(budget.layers[0].store.memory) <= 8 + MOST_EMPTY


@pytest.mark.parametrize("blocks", [0, 1])
def test_memory_that_cannot_be_pinned_is_used_as_it_is(monkeypatch, blocks):
    Driver(blocks).install(monkeypatch)
    budget = numbered_layers(2, 8, 4)
    with pytest.warns(RuntimeWarning, match="pageable memory") as caught:
        assert not any(budget.pin() for _ in range(2))
    assert len(caught) == 1
    assert [layer.store.is_pinned(3) for layer in budget.layers] == [blocks == 1, False]
    assert follow(budget, [5, 6]) == {5, 6}
    assert_intact(budget)


def test_when_the_system_pins_no_more_the_steps_choose_again_and_swaps_go_on(monkeypatch):
    Driver(most_blocks=1).install(monkeypatch)
    budget = numbered_layers(1, 8, 2)
    assert budget.pin()
    (layer,), version = budget.layers, budget.hot_set.version
    layer.routes["a step"] = Route(1.0)
    with pytest.warns(RuntimeWarning, match="pageable memory"):
        assert follow(budget, [5, 6]) == {5, 6}
    assert (layer.routes, budget.hot_set.version, budget.pin()) == ({}, version + 1, False)
    assert_intact(budget)


@pytest.mark.parametrize(
    ("cores", "link", "rows", "pinned", "kept"),
    [
        (("avx512", 16), "hopper", [1], True, range(1, 2)),
        (("avx512", 16), "hopper", [1] * 8, True, range(5, 7)),
        (("avx512", 16), "hopper", [1] * 8, False, range(8, 9)),  # staging would cost more than multiplying
        (("avx512", 16), "hopper", [18] * 448, True, range(100, 130)),
        (("neon", 186), "a2", [1] * 8, False, range(8, 9)),
        (("neon", 186), "a2", [1] * 8 + [3000] * 2, False, range(8, 9)),
        (("neon", 12), "a2", [146] * 22, False, range(1)),
    ],
)
def test_experts_with_many_rows_go_over_the_link(cores, link, rows, pinned, kept):
    assert Rates(*cores, *LINKS[link]).for_host(np.array(rows), K3_EXPERT, pinned) in kept


@pytest.mark.parametrize(
    ("cores", "link", "experts", "routes"),
    [
        (("avx512", 16), "hopper", 1 / 16, {"link"}),  # a slice arrives before a callback would start
        (("avx512", 16), "hopper", 60, {"link", "cores"}),
        (("neon", 186), "a2", 8, {"cores"}),  # the link would save less than dividing costs
        (("avx2", 2), "ampere", 2, {"link", "cores"}),
        (("neon", 1), "a3", 2, {"link"}),
    ],
)
def test_a_step_takes_the_link_when_the_cores_are_too_few_or_too_late(cores, link, experts, routes):
    share = Rates(*cores, *LINKS[link]).link_share(experts * K3_EXPERT)
    assert {name for name, part in (("link", share), ("cores", 1 - share)) if part} == routes


def test_a_references_pass_between_training_steps_moves_no_experts(tmp_path):
    tiny_model(vision=False, kda={"head_dim": 128}).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, expert_offload="cpu", expert_cache="100KB").train()
    model.requires_grad_(False).activation_checkpointing_enable()
    budget, ids = model.get_decoder()._offloaded[0].hot.budget, random_ids(40, 2)  # with a cache, rows would cost most
    model(ids, use_cache=False)
    budget.headroom, slots = int(1.1 * budget.training_need), sum(layer.count for layer in budget.layers)
    with torch.no_grad():
        model(ids, use_cache=False)
        assert sum(layer.count for layer in budget.layers) == slots > 0
        model.eval()(ids, use_cache=True)
        assert sum(layer.count for layer in budget.layers) < slots


@pytest.mark.parametrize(("tokens", "trains", "moves"), [(200, True, False), (200, False, True), (12, True, True)])
def test_a_training_step_that_needs_every_expert_swaps_none(tmp_path, tokens, trains, moves):
    tiny_model(vision=False, num_experts=32).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, expert_offload="cpu", expert_cache="100KB").train(trains)
    hot_set, ids = model.get_decoder()._offloaded[0].hot.budget.hot_set, random_ids(1, tokens)
    before = hot_set.slot_of.copy()
    for _ in range(6):
        model(ids, use_cache=False)
        with torch.no_grad():  # a reference's pass
            model(ids, use_cache=False)
    assert (before >= 0).any()
    assert (hot_set.slot_of != before).any() == moves
