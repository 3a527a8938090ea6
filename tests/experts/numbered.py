"""Layers whose experts are just their own numbers, so that one in the wrong place shows."""

import numpy as np
import torch
from kimi_hf.experts.device_room import DeviceRoom, transit_bytes

from kimi_hf.experts.hot_experts import HotExperts
from kimi_hf.experts.store import ExpertStore, HostMemory

EACH = 16  # bytes


def numbered_layers(layers, experts, slots, place="cpu", from_files=False):
    """A room with so many slots in all. Unless they stay `from_files`, an expert that is lost cannot be read again."""
    room, memory = DeviceRoom(torch.device("cpu"), None, 0), HostMemory(1 << 30)
    room.size = next(size for size in range(0, 1 << 20, EACH) if size - transit_bytes(size, EACH) == slots * EACH)
    like = {"w": torch.empty(experts, 2, dtype=torch.int64, device="meta")}
    for layer in range(layers):
        values = (1000 * layer + torch.arange(experts)).repeat(2, 1).T.contiguous()
        room.add(HotExperts(ExpertStore(like, lambda e, x=values: {"w": x[e].split(1)}, memory, place), room))
    room.fit()
    for layer in room.layers:
        layer.store.keep(layer.ranked(hot=False), layer.store.read)
        if place == "cpu" and not from_files:
            layer.store.read_file = None
    return room


def use(layer, experts, tokens=1):
    layer.refresh()
    layer.follow_use(np.bincount(experts, minlength=layer.store.count), tokens)


def hot_set(layer):
    layer.refresh()
    return set(layer.ranked(hot=True))


def assert_intact(room):
    for number, layer in enumerate(room.layers):
        layer.refresh()
        found = [torch.cat(layer.read(expert)["w"]).tolist() for expert in range(layer.store.count)]
        assert found == [[1000 * number + expert] * 2 for expert in range(layer.store.count)]
        assert sorted(layer.slot_of[layer.slot_of >= 0]) == list(range(len(layer.stacks.get("w", ()))))
        if layer.stacks:
            assert layer.table().tolist() == [slot % (layer.count + 1) for slot in (*layer.slot_of, -1)]
