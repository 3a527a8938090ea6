"""The expert cache's accounting, and the host memory behind it."""

import gc
import itertools
import sys

import pytest
import torch

from kimi_hf.placement import expert_cache, expert_store, expert_transfers
from kimi_hf.placement.expert_cache import ExpertCache, Slots
from kimi_hf.placement.expert_store import ExpertStore, copy_to_host, expert_bytes, host_rooms
from tests.placement.scenarios import EXPERT_BYTES, load, offloaded
from tests.support import OUTPUT_TOLERANCE, error, random_ids, read_tensors

CPU, LIKE = torch.device("cpu"), {"w": torch.empty(0, 1, dtype=torch.int64)}


def numbered(first=0):
    return ExpertStore(range(100), lambda expert: {"w": [torch.tensor([first + expert])]}, "cpu")


def serve(slots, store, experts):
    """What each wave finds in its slots."""
    return [[int(slots.stacks["w"][slot]) for slot in wave.values()] for wave in slots.waves(store, experts)]


def test_a_checkpoint_four_times_the_cache_generates_from_disk_within_it(checkpoints):
    folder = checkpoints["packed"]
    size = sum(x.nbytes for name, x in read_tensors(folder).items() if ".experts." in name) // 4
    model, ids = load(folder, expert_offload="disk", expert_cache=size), random_ids(2, 9)
    assert torch.equal(model.generate(ids, max_new_tokens=8), load(folder).generate(ids, max_new_tokens=8))

    (cache,) = {module.cache for module in offloaded(model)}
    (slots,) = cache.slots.values()
    assert size - EXPERT_BYTES["packed"] < sum(x.untyped_storage().nbytes() for x in slots.stacks.values()) <= size
    assert sorted(slots.held.values()) == list(range(slots.count))
    assert slots.hits > 0
    assert slots.misses > 4 * slots.count
    assert not any(x.numel() for module in offloaded(model) for x in (*module.parameters(), *module.buffers()))


def test_the_cache_is_no_larger_than_the_experts(checkpoints):
    model = load(checkpoints["packed"], expert_offload="disk", expert_cache="1TiB")
    model(random_ids(1, 3))
    assert offloaded(model)[0].cache.slots[CPU].count == 36


@pytest.mark.parametrize(("keeps", "counts"), [(True, (2, 4)), (False, (0, 6))])
def test_only_what_is_missing_is_moved(keeps, counts):
    slots, store = Slots(LIKE, 4, CPU, keeps), numbered()
    assert serve(slots, store, [1, 2, 3]) == [[1, 2, 3]]
    assert sorted(*serve(slots, store, [2, 3, 4])) == [2, 3, 4]
    assert (slots.hits, slots.misses) == counts


def test_layers_do_not_mistake_each_others_experts():
    slots = Slots(LIKE, 4, CPU, keeps=True)
    assert [serve(slots, numbered(first), [5]) for first in (0, 100)] == [[[5]], [[105]]]


def test_hot_experts_outlast_a_prompt_that_routes_to_all():
    slots, store = Slots(LIKE, 70, CPU, keeps=True), numbered()
    for _ in range(3):
        serve(slots, store, [7, 50, 99])
    assert sorted(itertools.chain(*serve(slots, store, range(100)))) == list(range(100))
    assert slots.misses == 100
    serve(slots, store, [7, 50, 99])
    assert slots.misses == 100


def test_experts_that_were_hot_long_ago_give_way(monkeypatch):
    monkeypatch.setattr(expert_cache, "_HALF_LIFE", 4)
    slots, store = Slots(LIKE, 2, CPU, keeps=True), numbered()
    for expert in [0] * 100 + [1, 2] * 10:
        serve(slots, store, [expert])
    assert {expert for _, expert in slots.held} == {1, 2}


def test_experts_of_another_shape_replace_the_slots():
    cache = ExpertCache(64)
    cache.experts = 100
    for like, count in ((LIKE, 8), ({"w": torch.empty(0, 4)}, 4)):
        with cache.reserve(like, CPU) as slots:
            assert slots.count == count
        assert list(cache.slots.values()) == [slots]


@torch.no_grad()
def test_a_step_interrupted_at_any_line_leaves_the_cache_true(checkpoints):
    model = load(checkpoints["float"], expert_offload="cpu", expert_cache=2 * EXPERT_BYTES["float"])
    layer, other = offloaded(model)[:2]
    inputs = torch.randn(1, 64), torch.tensor([[3, 1, 4]]), torch.ones(1, 3)
    expected = layer(*inputs)
    files = {module.__file__ for module in (expert_cache, expert_store, expert_transfers)}

    def interrupt(frame, event, _):
        if frame.f_code.co_filename not in files or frame.f_code.co_name == "reserve":
            return None
        if event == "line" and next(lines) == stop:
            raise KeyboardInterrupt
        return interrupt

    gc.collect()  # a finaliser would swallow the interrupt
    for stop in itertools.count():  # noqa: B007 - `interrupt` reads it
        other(*inputs)
        lines, tracer = itertools.count(), sys.gettrace()
        sys.settrace(interrupt)
        try:
            layer(*inputs)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(tracer)
        slots = layer.cache.slots[CPU]
        for (store, expert), slot in slots.held.items():
            assert all(torch.equal(x[slot], *store.read(expert)[name]) for name, x in slots.stacks.items())
        assert error(layer(*inputs), expected) < OUTPUT_TOLERANCE
    assert stop > 50


def test_a_layer_of_k3_wastes_little_in_allocations_rounded_to_powers_of_two(monkeypatch):
    shapes = (6144, 1792), (6144, 112), (3584, 1536), (3584, 96)
    like = {str(shape): torch.empty(0, *shape, dtype=torch.uint8) for shape in shapes}
    rounded, empty = [], torch.empty

    def allocate(*shape, dtype, **_):
        rounded.append(1 << (torch.Size(shape).numel() - 1).bit_length())
        return empty(shape, dtype=dtype, device="meta")

    monkeypatch.setattr(torch, "empty", allocate)
    assert len(list(host_rooms(like, 896, pin=True))) == 896
    assert sum(rounded) < 1.01 * 896 * expert_bytes(like)


def test_memory_that_cannot_be_pinned_is_used_as_it_is(monkeypatch):
    def limited(like, count, pin):
        if pin:
            raise RuntimeError("out of pinned memory")
        return host_rooms(like, count, pin)

    monkeypatch.setattr(expert_store, "host_rooms", limited)
    with pytest.warns(RuntimeWarning, match="pageable memory"):
        store = copy_to_host(numbered().read, range(5, 9), LIKE, pin=True)
    assert not store.pinned
    assert [int(*store.read(expert)["w"]) for expert in store.experts] == [5, 6, 7, 8]
