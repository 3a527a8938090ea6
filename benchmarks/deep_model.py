"""The deep model: K3's text model at its real depth and widths, with random weights that its layers share.

Sharing lets it fit one GPU. Each set of weights is far larger than any cache, so every layer reads its bytes afresh.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from accelerate import dispatch_model
from kimi_hf.experts.device_room import DeviceRoom, transit_bytes
from transformers import AutoModelForCausalLM

from kimi_hf import KimiK3ForCausalLM, KimiK3TextConfig
from kimi_hf.experts.hot_experts import HotExperts
from kimi_hf.experts.routed_experts import Experts, routed_experts
from kimi_hf.experts.spec import Stacks, as_parts, entries_of, expert_bytes
from kimi_hf.experts.store import ExpertStore, HostMemory, Room, matched
from kimi_hf.layers.moe import Router
from kimi_hf.ops.dispatch import TORCH_ONLY, WITH_KERNELS
from kimi_hf.ops.moe import choice_weights

from .measuring import device
from .slice_model import k3_config, randomize

_SETS = 2  # of weights, for each kind of layer


def deep_config() -> KimiK3TextConfig:
    config = k3_config(93, 896, 163840, 12)
    config.first_k_dense_replace, config.intermediate_size = 1, 33792
    return config


def build_deep(config: KimiK3TextConfig) -> KimiK3ForCausalLM:
    """With the hooks that a device map puts on every layer."""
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
    for module in reversed(made.values()):  # a parent may initialise its children otherwise
        model._init_weights(module)
    randomize(model)
    model.generation_config.eos_token_id = None  # a random token may be that one

    decoder = model.get_decoder()
    names = [name for name, _ in decoder.named_children() if name != "layers"]
    names += [f"layers.{index}" for index in range(len(decoder.layers))]
    places = dict.fromkeys(["lm_head", *(f"model.{name}" for name in names)], device())
    _even_out(model)
    return dispatch_model(model, places, skip_keys=model._skip_keys_device_placement, force_hooks=True)


@torch.no_grad()
def _even_out(model: KimiK3ForCausalLM) -> None:
    """Random attention gives all tokens much the same output, which would send them to the same experts.

    So it is turned down, and each router is made blind to what its tokens still share.
    """

    def blind(router: Router, inputs: tuple[torch.Tensor]) -> None:
        shared = F.normalize(inputs[0].mean(0, dtype=torch.float32), dim=0)
        router.weight -= torch.outer(router.weight.float() @ shared, shared)

    for name, weight in model.named_parameters():
        if "o_proj" in name:
            weight.mul_(0.25)
    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, Router):
                hooks.enter_context(module.register_forward_pre_hook(blind))
        ids = torch.randint(model.config.vocab_size, (1, 1024), device=device())
        model(ids, use_cache=False, logits_to_keep=1)


def set_routing(model: KimiK3ForCausalLM, skew: float) -> None:
    """Each layer ranks its experts anew, and gives each a correction bias of `-skew * ln(rank)`."""
    for name in routed_experts(model):
        bias = model.get_submodule(name.removesuffix("experts") + "gate").e_score_correction_bias
        bias.copy_(-skew * (torch.randperm(len(bias)) + 1).log())


@contextmanager
def keeping_choices(model: KimiK3ForCausalLM) -> Iterator[torch.Tensor]:
    """Each router's experts for the first token of the last pass, [routers, top_k]. A hook would prevent capture."""
    route, places = WITH_KERNELS.route, _router_places(model)
    kept = torch.zeros(len(places), model.config.num_experts_per_token, dtype=torch.int32, device=device())

    def keep(x, weight, bias, *settings):
        _, experts, _ = routing = route(x, weight, bias, *settings)
        kept[places[id(bias)]].copy_(experts[0])
        return routing

    with patch.object(WITH_KERNELS, "route", keep):
        yield kept


@contextmanager
def choosing(model: KimiK3ForCausalLM, choices: torch.Tensor) -> Iterator[None]:
    """On the torch path, routers weigh these experts, [routers, tokens, top_k]. Their own would flip on near ties."""
    route, places = TORCH_ONLY.route, _router_places(model)

    def weigh(x, weight, bias, *settings):
        logits, experts = route(x, weight, bias, *settings)[0], choices[places[id(bias)]]
        return logits, experts, choice_weights(logits, experts, *settings[-3:])

    with patch.object(TORCH_ONLY, "route", weigh):
        yield


def _router_places(model: KimiK3ForCausalLM) -> dict[int, int]:
    routers = (module for module in model.modules() if isinstance(module, Router))
    return {id(router.e_score_correction_bias): place for place, router in enumerate(routers)}


class _SharedRooms(HostMemory):
    """Every layer's expert `n` rests in the same room."""

    def __init__(self, stacks: Stacks) -> None:
        super().__init__(math.inf)
        self.rooms = super().take(stacks, range(len(next(iter(stacks.values())))))
        for room, entry in zip(self.rooms, entries_of(stacks), strict=True):
            for target, source in matched(room.entry, as_parts(entry)):
                target.copy_(source)

    def take(self, like: Stacks, experts: Sequence[int], required: bool = False) -> list[Room]:
        return [self.rooms[expert] for expert in experts]

    def has_pinned_room(self, like: Stacks) -> bool:
        return self.blocks[0].pinned

    def give_back(self, like: Stacks, room: Room) -> None:
        pass


class _SharedSlots(HotExperts):
    """Every layer's expert `n` has slot `n`. A swap makes all of its copies, of bytes that are already there."""

    def slot_for(self, incoming: int, outgoing: int) -> int:
        return incoming

    def resize(self, count: int) -> None:
        self.room.finish_swaps()
        ranked = np.array(self.ranked(hot=True) + self.ranked(hot=False))
        for place, expert in enumerate(ranked.tolist()):
            self.place(expert, expert if place < count else -1)
        self.store.rooms = dict(
            zip(ranked[count:].tolist(), self.store.memory.take(self.like, ranked[count:]), strict=True)
        )


class HostCopy:
    """The model's one set of experts in host memory."""

    def __init__(self, model: KimiK3ForCausalLM) -> None:
        self.model, self.resident = model, routed_experts(model)
        self.stacks = {name: stack.data for name, stack in next(iter(self.resident.values())).stacks.items()}
        self.memory = _SharedRooms(self.stacks)

    @contextmanager
    def offloading(self, cold: float) -> Iterator[list[HotExperts]]:
        """As after loading a model whose device has no room for that share of the experts."""
        each, like = expert_bytes(self.stacks), {name: stack.to("meta") for name, stack in self.stacks.items()}
        slots = each * round((1 - cold) * sum(module.num_experts for module in self.resident.values()))
        room, modules = DeviceRoom(device(), None, 0), {}
        room.size = next(size for size in range(slots, 2 * slots, each) if size - transit_bytes(size, each) >= slots)
        for name, resident in self.resident.items():
            with torch.device("meta"):
                modules[name] = Experts(resident.num_experts, resident.spec)
            modules[name].offload(hot := _SharedSlots(ExpertStore(like, None, self.memory, "cpu"), room))
            hot.stacks = self.stacks
        room.fit()
        try:
            with self._using(modules):
                yield room.layers
        finally:
            room.finish_swaps()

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


def in_type(cache, dtype: torch.dtype, rows: int = 1):
    """A copy of a dynamic cache's first rows."""
    cache = copy.deepcopy(cache)
    cache.reorder_cache(torch.arange(rows, device=device()))
    for layer in cache.layers:
        if hasattr(layer, "keys"):
            layer.keys, layer.values = layer.keys.to(dtype), layer.values.to(dtype)
        else:
            layer.conv_states[0] = layer.conv_states[0].to(dtype)
    return cache
