"""Layers whose experts are just their own numbers, so that one in the wrong place shows."""

import ctypes

import torch

from kimi_hf.experts import cold_routes, memory_budget, store
from kimi_hf.experts.hot_experts import HotExperts
from kimi_hf.experts.memory_budget import ExpertMemoryBudget, transit_bytes
from kimi_hf.experts.runtimes import Runtime
from kimi_hf.experts.store import ExpertStore, HostMemory

EACH = 16  # bytes


class Driver:
    """CUDA's functions for a CPU. It pins at most `most_blocks`, and none twice."""

    def __init__(self, most_blocks=1 << 30):
        self.pinned, self.most_blocks = set(), most_blocks

    def cuMemHostRegister_v2(self, address, size, flags):
        if address.value in self.pinned or len(self.pinned) >= self.most_blocks:
            return 2
        self.pinned.add(address.value)
        return 0

    def cuMemHostGetDevicePointer_v2(self, result, address, flags):
        result.contents.value = address.value
        return 0

    def cuMemHostUnregister(self, address):
        self.pinned.discard(address.value)
        return 0

    def install(self, monkeypatch):
        runtime = Runtime(torch.device("cuda", 0), self)
        runtime._backend = self
        for module in (cold_routes, memory_budget, store):
            monkeypatch.setattr(module, "runtime_of", lambda _: runtime)
        return runtime

    def synchronize(self, device):
        pass

    def device(self, device):
        return torch.cpu.StreamContext(None)


def numbered_layers(layers, experts, slots, place="cpu", from_files=False):
    """A budget with so many slots in all. Unless they stay `from_files`, a lost expert cannot be read again."""
    budget, memory = ExpertMemoryBudget(torch.device("cpu"), None, 0), HostMemory(1 << 30)
    budget.size = next(size for size in range(0, 1 << 20, EACH) if size - transit_bytes(size, EACH) == slots * EACH)
    like = {"w": torch.empty(experts, 2, dtype=torch.int64, device="meta")}
    for layer in range(layers):
        values = (1000 * layer + torch.arange(experts)).repeat(2, 1).T.contiguous()
        budget.add(HotExperts(ExpertStore(like, lambda e, x=values: {"w": x[e].split(1)}, memory, place), budget))
    budget.fit()
    for layer in budget.layers:
        layer.store.keep(layer.ranked(hot=False), layer.store.read)
        if place == "cpu" and not from_files:
            layer.store.read_file = None
    return budget


def run_pass(budget, *choices):
    """In it, each layer's tokens choose these: [top_k] for one token, or [tokens, top_k]."""
    budget.hot_set.before_pass()
    for layer, chosen in zip(budget.layers, choices, strict=False):
        layer.chosen = torch.atleast_2d(torch.as_tensor(chosen, dtype=torch.int32))
    budget.hot_set.after_pass()


def hot_set(layer):
    layer.budget.hot_set.settle()
    return set(layer.ranked(hot=True))


def number_at(address):
    return ctypes.c_int64.from_address(address).value


def assert_intact(budget):
    """Each expert is where the host thinks, and where the device's tables say."""
    budget.hot_set.settle()
    budget.hot_set.publish()
    pinned = all(x.store.memory.pinned_for for x in budget.layers) and budget.pin()
    budget.hot_set.publish()
    budget.link.drain()
    for number, layer in enumerate(budget.layers):
        numbers = [1000 * number + expert for expert in range(layer.store.count)]
        found = [torch.cat(layer.read(expert)["w"]).tolist() for expert in range(layer.store.count)]
        assert found == [[x, x] for x in numbers]
        assert sorted(layer.slot_of[layer.slot_of >= 0]) == list(range(len(layer.stacks.get("w", ()))))
        slots, addresses = budget.hot_set.tables(layer)
        assert slots.tolist() == [slot % (layer.count + 1) for slot in (*layer.slot_of, -1)]
        for slot, (address,), right in zip(layer.slot_of, addresses.tolist(), numbers, strict=False):
            assert number_at(address) == right if address else (slot < 0 and not pinned)
