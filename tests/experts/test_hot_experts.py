"""Which experts are on the device, and the host memory behind the others."""

import gc
import itertools
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kimi_hf.experts import device_room, hot_experts
from kimi_hf.experts import link as expert_link
from kimi_hf.experts import store as expert_store
from kimi_hf.experts.host_products import Rates, needs_link
from kimi_hf.experts.store import HostMemory
from tests.experts.numbered import EACH, assert_intact, hot_set, numbered_layers, use

K3_EXPERT = 17_547_264


def choices(chance, ranking, skew):
    """Sixteen of a token, as a router with a correction bias of `-skew * ln(rank)` makes them."""
    scores = 1 / (1 + np.exp(-chance.normal(0, 0.85, len(ranking)))) - skew * np.log(ranking + 1)
    return np.argpartition(-scores, 16)[:16]


def share_missed(layer, chance, ranking, skew, tokens):
    before = layer.misses
    for _ in range(tokens):
        use(layer, choices(chance, ranking, skew))
    return (layer.misses - before) / (16 * tokens)


@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_half_of_the_experts_take_nine_choices_in_ten_and_follow_a_new_ranking(place):
    room, chance = numbered_layers(1, 896, 448, place), np.random.default_rng(0)
    for ranking in (chance.permutation(896), chance.permutation(896)):
        assert share_missed(room.layers[0], chance, ranking, 0.055, 20) > 0.3
        share_missed(room.layers[0], chance, ranking, 0.055, 900)
        assert share_missed(room.layers[0], chance, ranking, 0.055, 200) < 0.11  # the best fixed half misses 0.07
    assert_intact(room)


def test_even_routing_moves_few_experts(monkeypatch):
    room, swaps, start = numbered_layers(1, 896, 448), [], hot_experts.Swap.finish
    monkeypatch.setattr(hot_experts.Swap, "finish", lambda swap: swaps.append(swap) or start(swap))
    share_missed(room.layers[0], np.random.default_rng(0), np.arange(896), 0, 1000)
    assert len(swaps) < 0.002 * room.layers[0].misses


def test_a_prompt_that_routes_to_all_does_not_displace_the_hot_experts():
    (layer,) = numbered_layers(1, 100, 3).layers
    for _ in range(30):
        use(layer, [7, 50, 99])
    use(layer, list(range(100)) * 4, tokens=130)
    assert hot_set(layer) == {7, 50, 99}


def test_host_memory_holds_only_the_cold_experts_however_they_move():
    room, chance = numbered_layers(20, 40, 200), np.random.default_rng(0)
    memory = room.layers[0].store.memory
    before = memory.left
    for step in range(40):
        for layer in room.layers:
            use(layer, 10 + step // 20 * 15 + chance.permutation(15)[:4])
    assert all(hot_set(layer) != set(range(10)) for layer in room.layers)
    assert_intact(room)
    assert memory.left == before == (1 << 30) - 600 * EACH


def test_slots_go_to_the_layers_that_gain_most():
    room, chance = numbered_layers(2, 64, 48), np.random.default_rng(0)
    narrow, broad = room.layers
    for _ in range(300):
        use(narrow, [60, 61, 62, 63])
        use(broad, chance.permutation(44)[:4])
    assert [layer.count for layer in room.layers] == [24, 24]
    room.fit()
    assert [hot_set(layer) for layer in room.layers] == [{60, 61, 62, 63}, set(range(44))]
    assert_intact(room)

    versions = [layer.version for layer in room.layers]
    use(narrow, [0, 1, 2, 3])
    room.fit()
    assert [layer.version for layer in room.layers] == versions  # a small gain is not worth a move


def test_experts_give_way_to_a_pass_and_come_back():
    room = numbered_layers(4, 64, 224)
    room.headroom, counts = 10 * EACH, []
    for need in (10, 11, 100, 1000, 0):
        room.fit(need * EACH)
        counts.append(sum(layer.count for layer in room.layers))
        assert (counts[-1] + need) * EACH <= room.total or not counts[-1]
        assert_intact(room)
    assert counts[0] == counts[-1] == 224 > counts[1] > counts[2] > 100 > counts[3] == 0
    room.make_way(50 * EACH)
    room.fit()
    assert sum(layer.count for layer in room.layers) <= 224 - 35


def test_without_host_memory_left_evicted_experts_are_read_from_their_files():
    room = numbered_layers(2, 16, 16, from_files=True)
    room.layers[0].store.memory.left, room.headroom = 0, 0
    room.fit(1000 * EACH)
    assert [(layer.count, len(layer.store.rooms)) for layer in room.layers] == [(0, 8)] * 2
    assert_intact(room)


def test_slots_are_resized_without_room_for_old_and_new_together(monkeypatch):
    room, new_empty = numbered_layers(1, 16, 8), torch.Tensor.new_empty

    def allocate(like, shape, **options):
        if room.layers[0].stacks:
            raise torch.OutOfMemoryError
        return new_empty(like, shape, **options)

    monkeypatch.setattr(torch.Tensor, "new_empty", allocate)
    room.layers[0].resize(5)
    assert room.layers[0].count == 5
    assert_intact(room)


@pytest.mark.parametrize("pinned", [False, True])
def test_an_interrupt_at_any_line_loses_no_expert(pinned, monkeypatch):
    monkeypatch.setattr(expert_store._Block, "pin", lambda block: setattr(block, "pinned", True))
    files = {module.__file__ for module in (device_room, expert_link, expert_store, hot_experts)}

    def interrupt(frame, event, _):
        if frame.f_code.co_filename not in files:
            return None
        if event == "line" and next(lines) == stop:
            raise KeyboardInterrupt
        return interrupt

    gc.collect()  # a finaliser would swallow the interrupt
    for stop in itertools.count():  # noqa: B007 - `interrupt` reads it
        room, lines, tracer = numbered_layers(1, 5, 2), itertools.count(), sys.gettrace()
        (layer,) = room.layers
        if pinned:
            layer.store.memory.pin(layer.like, 2)
        sys.settrace(interrupt)
        try:
            use(layer, [3] * 9)
            use(layer, [0])
            layer.resize(1)
            layer.resize(3)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(tracer)
            torch.set_grad_enabled(True)  # an interrupt can land between a `with` block and its exit
        assert_intact(room)
        use(layer, [2] * 20)
        assert 2 in hot_set(layer)
        assert_intact(room)
    assert stop > 200


def test_rooms_for_a_layer_of_k3_waste_nothing():
    shapes = (6144, 1792), (6144, 112), (3584, 1536), (3584, 96)
    like, memory = (
        {str(shape): torch.empty(1, *shape, dtype=torch.uint8, device="meta") for shape in shapes},
        HostMemory(1 << 40),
    )
    assert len(memory.take(like, range(100))) == 100  # untouched, so they take no memory
    assert sum(block.memory.nbytes for block in memory.blocks) == 100 * K3_EXPERT


def test_swaps_with_pinned_rooms_make_no_copy_on_the_host(monkeypatch):
    (layer,) = numbered_layers(1, 12, 4).layers
    monkeypatch.setattr(expert_store._Block, "pin", lambda block: setattr(block, "pinned", True))
    layer.store.memory.pin(layer.like, device_room.MOST_SWAPS)
    monkeypatch.setattr(expert_store, "copy_on_host", None)
    left = layer.store.memory.left
    for wanted in ([4, 5, 6, 7], [8, 9, 10, 11], [0, 1, 2, 3]):
        for _ in range(300):
            use(layer, wanted)
        assert hot_set(layer) == set(wanted)
        assert_intact(layer.room)
    assert layer.store.memory.left == left


def test_memory_that_cannot_be_pinned_is_used_as_it_is(monkeypatch):
    (layer,) = numbered_layers(1, 8, 2).layers
    monkeypatch.setattr(torch.cuda, "cudart", lambda: SimpleNamespace(cudaHostRegister=lambda *_: 2))
    monkeypatch.setattr(torch, "ones", lambda *_, **__: None)
    with pytest.warns(RuntimeWarning, match="pageable memory") as caught:
        [layer.store.memory.pin(layer.like, 2) for _ in range(2)]
    assert len(caught) == 1
    assert not layer.store.is_pinned(3)
    assert_intact(layer.room)


@pytest.mark.parametrize(
    ("rates", "rows", "pinned", "kept"),
    [
        (Rates("avx512", 16, 50e9), [1], True, range(1, 2)),
        (Rates("avx512", 16, 50e9), [1] * 8, True, range(5, 7)),
        (Rates("avx512", 16, 50e9), [1] * 8, False, range(8, 9)),  # staging would cost more than multiplying
        (Rates("avx512", 16, 50e9), [18] * 448, True, range(100, 130)),
        (Rates("neon", 186, 23e9), [1] * 8, False, range(8, 9)),
        (Rates("neon", 186, 23e9), [1] * 8 + [3000] * 2, False, range(8, 9)),
        (Rates("neon", 12, 23e9), [146] * 22, False, range(1)),
    ],
)
def test_experts_with_many_rows_go_over_the_link(rates, rows, pinned, kept):
    assert rates.for_host(np.array(rows), K3_EXPERT, pinned) in kept


@pytest.mark.parametrize(
    ("rates", "experts", "pinned", "divided"),
    [
        (Rates("avx512", 16, 50e9), 2, True, False),
        (Rates("avx512", 16, 50e9), 8, True, False),  # the link would save less than dividing costs
        (Rates("avx512", 16, 50e9), 60, True, True),
        (Rates("neon", 186, 23e9), 8, False, False),
        (Rates("avx2", 2, 25e9), 1, True, False),
        (Rates("avx2", 2, 25e9), 2, True, True),
    ],
)
def test_a_decoding_step_takes_the_link_when_the_cores_are_too_few(monkeypatch, rates, experts, pinned, divided):
    """Half of the choices are cold, so a step of twice as many pairs usually has that many cold experts."""
    monkeypatch.setattr(Rates, "of", lambda *_: rates)
    hot = SimpleNamespace(
        room=SimpleNamespace(device=torch.device("cuda")),
        store=SimpleNamespace(is_pinned=lambda _: pinned),
        like={"w": torch.empty(896, K3_EXPERT, dtype=torch.uint8, device="meta")},
        uses=np.ones(896),
        share=1,
    )
    host = SimpleNamespace(kernel=SimpleNamespace(cores=None))
    assert rates.needs_link(experts, K3_EXPERT, pinned) == divided
    assert needs_link(hot, host, 2 * experts, np.arange(448)) == divided
