"""The deep model: K3's text model at its real depth and widths, with random weights that its layers share.

Sharing lets it fit one GPU. Each set of weights is far larger than any cache, so every layer reads its bytes afresh.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from accelerate import dispatch_model
from transformers import AutoModelForCausalLM

from kimi_hf import KimiK3ForCausalLM, KimiK3TextConfig
from kimi_hf.experts.hot_experts import HotExperts
from kimi_hf.experts.hot_set import COLD
from kimi_hf.experts.link import Upload
from kimi_hf.experts.memory_budget import ExpertMemoryBudget, transit_bytes
from kimi_hf.experts.routed_experts import Experts, routed_experts
from kimi_hf.experts.spec import Entry, Stacks, as_parts, entries_of, expert_bytes
from kimi_hf.experts.store import ExpertStore, HostBuffer, HostMemory, matched
from kimi_hf.layers.projections import share_buffers

from .measuring import device
from .routing import Texts, fill_weights
from .slice_model import k3_config

_SETS = 2  # of weights, for each kind of layer


def deep_config(layers: int = 93) -> KimiK3TextConfig:
    config = k3_config(layers, 896, 163840, 12)
    config.first_k_dense_replace, config.intermediate_size = 1, 33792
    return config


def build_deep(config: KimiK3TextConfig, texts: Texts | None = None) -> KimiK3ForCausalLM:
    """Builds the model with a device map's hooks on every layer. Without `texts`, random tokens are routed evenly."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    made = {}
    for path, module in model.named_modules():
        _, *inside = path.split(".", 3)
        if inside[:1] != ["layers"] or len(inside) < 3 or path.endswith(".gate"):  # each layer has its own router
            key = path
        elif isinstance(module, Experts):
            key = "experts"
        else:
            key = config.layer_types[int(inside[1])], int(inside[1]) // 4 % _SETS, inside[2]
        if key in made:
            module._parameters.update(made[key]._parameters)
        else:
            made[key] = module.to_empty(device=device(), recurse=False)
    fill_weights(model)
    (texts or Texts(config.hidden_size, 0)).plant(model)
    share_buffers(model)
    model.generation_config.eos_token_id = None  # a random token may be that one

    decoder = model.get_decoder()
    names = [name for name, _ in decoder.named_children() if name != "layers"]
    names += [f"layers.{index}" for index in range(len(decoder.layers))]
    places = dict.fromkeys(["lm_head", *(f"model.{name}" for name in names)], device())
    return dispatch_model(model, places, skip_keys=model._skip_keys_device_placement, force_hooks=True)


class _SharedBuffers(HostMemory):
    """Every layer's expert `n` rests in the same buffer."""

    def __init__(self, stacks: Stacks) -> None:
        super().__init__(math.inf)
        self.buffers = super().take(stacks, range(len(next(iter(stacks.values())))))
        for buffer, entry in zip(self.buffers, entries_of(stacks), strict=True):
            for target, source in matched(buffer.entry, as_parts(entry)):
                target.copy_(source)

    def take(self, like: Stacks, experts: Sequence[int], required: bool = False) -> list[HostBuffer]:
        return [self.buffers[expert] for expert in experts]

    def give_back(self, like: Stacks, buffer: HostBuffer) -> None:
        pass


class _SharedSlots(HotExperts):
    """Every layer's expert `n` has slot `n`. A swap makes all of its copies, of bytes that are already there."""

    def empty_slots(self) -> list[int]:
        return [0] * (self.count - int((self.slot_of >= 0).sum()))

    def arrival(self, target: Entry, expert: int) -> Upload:
        in_slot = all(x.untyped_storage().data_ptr() == self.stacks[name].data_ptr() for name, x in target.items())
        return super().arrival(self.entry(expert) if in_slot else target, expert)

    def place(self, expert: int, slot: int) -> None:
        super().place(expert, COLD if slot == COLD else expert)

    def resize(self, count: int) -> None:
        if count != self.count or not self.store.buffers:
            self.budget.hot_set.settle()
            self.budget.hot_set.moved()
            ranked, self.count = self.ranked(hot=True) + self.ranked(hot=False), count
            for place, expert in enumerate(ranked):
                self.store.adopt(expert, self.store.memory.buffers[expert])
                self.place(expert, expert if place < count else COLD)


class HostCopy:
    """The model's one set of experts in host memory."""

    def __init__(self, model: KimiK3ForCausalLM) -> None:
        self.model, self.resident = model, routed_experts(model)
        self.stacks = {name: stack.data for name, stack in next(iter(self.resident.values())).stacks.items()}
        self.memory = _SharedBuffers(self.stacks)

    @contextmanager
    def offloading(self, cold: float) -> Iterator[list[HotExperts]]:
        """Offloads the experts as loading would, if the device had no room for the `cold` share of them."""
        each, like = expert_bytes(self.stacks), {name: stack.to("meta") for name, stack in self.stacks.items()}
        slots = each * round((1 - cold) * sum(module.num_experts for module in self.resident.values()))
        budget, modules = ExpertMemoryBudget(device(), None, 0), {}
        budget.size = next(size for size in range(slots, 2 * slots, each) if size - transit_bytes(size, each) >= slots)
        for name, resident in self.resident.items():
            with torch.device("meta"):
                modules[name] = Experts(resident.num_experts, resident.spec)
            modules[name].offload(hot := _SharedSlots(ExpertStore(like, None, self.memory, "cpu"), budget))
            hot.stacks, hot.addressing = self.stacks, hot._addressing(self.stacks)
        budget.fit()
        try:
            with self._using(modules):
                yield budget.layers
        finally:
            budget.link.drain()

    @contextmanager
    def _using(self, modules: dict[str, Experts]) -> Iterator[None]:
        before = routed_experts(self.model)
        try:
            self._install(modules)
            yield
        finally:
            self._install(before)

    def _install(self, modules: dict[str, Experts]) -> None:
        for name, module in modules.items():
            self.model.set_submodule(name, module)
        self.model.get_decoder()._offloaded = [module for module in modules.values() if module.hot]

    def all_resident(self):
        return self._using(self.resident)
