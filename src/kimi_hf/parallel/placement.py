"""`device_map`, `expert_offload` and `expert_cache` in `from_pretrained`.

transformers settles the device map before a model class sees the model. So it is handed a map of ours, which
`Placement.apply` completes just before the weights are read.
"""

import os
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations.accelerate import check_and_set_device_map, get_max_memory
from transformers.modeling_utils import LoadStateDictConfig
from transformers.utils import logging

from ..experts.hot_experts import HotExperts
from ..experts.link import Link
from ..experts.memory_budget import USABLE, ExpertMemoryBudget, free_memory
from ..experts.routed_experts import Experts, routed_experts
from ..experts.slices import exchanged_slices, slice_of
from ..experts.spec import Parts, Stacks, expert_bytes
from ..experts.store import ExpertStore, HostMemory
from ..formats.stored_tensors import StoredByName, StoredStack
from ..layers.ranks import local
from ..upstream.transformers_internals import meshes_of
from .device_maps import STRATEGIES, Device, blocks_of, format_size, host_or_disk, lay_out, least_cache, parse_size
from .memory import available_on_host
from .npu import check_operators


class ExpertFiles:
    def __init__(self, stored: StoredByName, mapped: bool) -> None:
        """`stored` goes by the names of the model's parameters. Unless they are `mapped`, reading makes a copy."""
        self._stored, self.mapped = stored, mapped

    def store(self, path: str, module: Experts, memory: HostMemory) -> ExpertStore:
        """Gives a store that reads this rank's part of the module's experts from the files."""
        read, first, axes = self._reader(path, module), module.own.start, module.spec.slice_axes(module.slices) or {}
        like = {name: stack.detach() for name, stack in module.stacks.items()}
        if module.slices == 1:
            return ExpertStore(like, lambda expert: read(first + expert), memory, "disk", self.mapped)
        holders = module.holders
        return ExpertStore(like, lambda expert: slice_of(read(expert), axes, holders), memory, "disk", mapped=False)

    def slices(self, path: str, module: Experts, experts: range, link: Link) -> Iterator[tuple[range, Stacks]]:
        """Yields this rank's slices of these experts. All of the module's holders must take part."""
        own, axes = module.stacks, module.spec.slice_axes(module.slices) or {}
        shapes = module.spec.layout()
        whole = {name: torch.empty(1, *shapes[name][0], dtype=x.dtype, device="meta") for name, x in own.items()}
        return exchanged_slices(self._reader(path, module), experts, whole, own, axes, module.holders, link)

    def fits(self, path: str, module: Experts) -> bool:
        """Says whether the files have all of the module's stacks, in the config's shapes."""
        shapes = {f"{path}.{name}": (module.num_experts, *shape) for name, (shape, _) in module.spec.layout().items()}
        return all(name in self._stored and self._stored[name].shape == shape for name, shape in shapes.items())

    def _reader(self, path: str, module: Experts) -> Callable[[int], Parts]:
        """Gives a function that reads one expert. No expert's bytes are read until it is called."""
        if not self.fits(path, module):
            raise ValueError(f"{path} cannot be offloaded: the checkpoint does not have it in the config's shape")
        stacks = {name: self._stored[f"{path}.{name}"] for name in module.stack_names}
        # The other kind was saved with `save_original_format=False`.
        return lambda expert: {
            name: x.read_expert(expert) if isinstance(x, StoredStack) else [x.read()[expert]]
            for name, x in stacks.items()
        }


def offloaded_stacks(module: Experts) -> Iterator[tuple[str, Tensor]]:
    """Yields copies of this rank's part of the stacks that the state dict lacks."""
    for stack in module.stack_names if module.hot else ():
        parts = [part for expert in range(len(module.own)) for part in module.read(expert, [stack])[stack]]
        yield stack, torch.cat(parts).unflatten(0, (len(module.own), -1))


def offloaded_tensors(model: nn.Module) -> dict[str, Tensor]:
    modules = ((path, module) for path, module in model.named_modules() if isinstance(module, Experts))
    return {f"{path}.{name}": stack for path, module in modules for name, stack in offloaded_stacks(module)}


PLACES = ("cpu", "disk")


def pop_placement(kwargs: dict[str, Any]) -> "Placement":
    """Takes our arguments out of `from_pretrained`'s."""
    offload, cache = kwargs.pop("expert_offload", None), kwargs.pop("expert_cache", None)
    if offload not in (None, *PLACES):
        raise ValueError(f'`expert_offload` is {offload!r}; it must be "cpu", "disk" or None')
    if (device_map := kwargs.get("device_map")) in STRATEGIES:
        kwargs["device_map"] = {}
    elif isinstance(device_map, dict):
        kwargs["device_map"] = dict(device_map)
    limits = kwargs.get("max_memory")
    if limits is not None:
        limits = {key: parse_size(size, f"`max_memory[{key!r}]`") for key, size in limits.items()}
    cache = None if cache is None else parse_size(cache, "`expert_cache`")
    strategy, kernels = device_map if device_map in STRATEGIES else None, kwargs.get("use_kernels") is not False
    reserve = kwargs.pop("reserve_memory", None) or {}
    if not isinstance(reserve, dict) or not all(isinstance(key, int) for key in reserve):
        raise ValueError(f'`reserve_memory` is {reserve!r}; it must map devices to sizes, such as {{0: "8GiB"}}')
    reserve = {key: parse_size(size, f"`reserve_memory[{key!r}]`") for key, size in reserve.items()}
    return Placement(strategy, limits, offload, cache, kernels, reserve)


def check_placement(model: PreTrainedModel, options: dict[str, Any]) -> None:
    """Finds the mistakes in these options of `from_pretrained` that do not depend on the host's devices."""
    placement = pop_placement(options := dict(options))
    placement.checked_cache(model)
    if not placement.strategy and (device_map := options.get("device_map")) is not None:
        _check_coverage(model, check_and_set_device_map(device_map))


@dataclass(frozen=True)
class Placement:
    strategy: str | None = None
    max_memory: dict[Device, int] | None = None
    offload: str | None = None
    cache: int | None = None
    kernels: bool = True
    reserve: dict[int, int] = field(default_factory=dict)  # bytes that stay free, by a device's index

    def checked_cache(self, model: PreTrainedModel) -> int:
        """Gives a device's least expert cache in bytes, and raises if the model cannot be offloaded as asked."""
        if self.offload and not getattr(model.config.get_text_config(), "num_experts", None):  # a stage may have none
            raise ValueError("`expert_offload` is set, but the model has no routed experts")
        return least_cache(model, self.cache)

    def apply(self, model: PreTrainedModel, load_config: LoadStateDictConfig, files: ExpertFiles | None) -> None:
        """Completes the device map, and offloads experts. The model is still on the meta device."""
        modules, given = routed_experts(model), load_config.device_map
        least, host = self.checked_cache(model), self._host_memory()
        if self.strategy:
            places, host = self._plan(model, load_config, least, host)
        else:
            given = given if isinstance(given, dict) else {"": given or torch.get_default_device()}
            _check_coverage(model, given)
            places = self._take_places(modules, given)
            on_ranks = meshes_of(model) is not None
            if on_ranks and not self.offload and self._rank_overflows(model, given[""]):
                places = dict.fromkeys(modules)
        computing = (_device_of(name, given) for name in given)
        if self.kernels and (npu := next((device for device in computing if device.type == "npu"), None)):
            check_operators(model, npu, [modules[name] for name in places])
        if not places:
            return
        if files is None:
            raise ValueError("Experts are offloaded from a checkpoint's files, and cannot come from `state_dict`")
        if load_config.disable_mmap:
            raise ValueError("Offloaded experts are mapped from their files, which `disable_mmap` forbids")

        budgets: dict[torch.device, ExpertMemoryBudget] = {}
        memories: dict[torch.device, HostMemory] = defaultdict(HostMemory(host).for_another_device)
        layers = {name: modules[name] for name in places}
        for name, module in layers.items():
            if (device := _device_of(name, given)) not in budgets:
                budgets[device] = ExpertMemoryBudget(device, self.cache, least)
            store, share = files.store(name, module, memories[device]), len(module.own) / module.num_experts
            module.offload(HotExperts(store, budgets[device], share, module.holders.size))
        model.get_decoder()._offloaded = list(layers.values())

        weights, holders = _weights_by_device(model, given), max(layers.values(), key=lambda x: x.holders.size).holders
        slots: dict[HotExperts, int] = {}
        for device, budget in budgets.items():
            size = budget.claim(weights[device], self._limit(device))
            if holders.size > 1:  # ranks with slices then have the same experts in each place, and refuse together
                agreed = torch.tensor([size, budget.total, host], device=device)
                dist.all_reduce(agreed, dist.ReduceOp.MIN, holders.group)
                size, total, host = agreed.tolist()
                budget.size, budget.headroom = size, None if budget.headroom is None else total - size
            slots |= dict(zip(budget.layers, budget.divide(size)[1], strict=True))
        self._fill(layers, places, slots, host, files)
        for budget in budgets.values():
            budget.fit()

    def _fill(
        self,
        layers: dict[str, Any],
        places: dict[str, str | None],
        slots: dict[HotExperts, int],
        host: int,
        files: ExpertFiles,
    ) -> None:
        """Reads each layer's first experts into its slots, and the rest into host memory unless they stay on disk."""
        cold = {name: (len(x.own) - slots[x.hot]) * expert_bytes(x.stacks) for name, x in layers.items()}
        if (wanted := sum(size for name, size in cold.items() if places[name] == "cpu")) > host:
            raise ValueError(
                f"{format_size(wanted)} of experts do not fit the {format_size(host)} of host memory that is left. "
                'Pass `expert_offload="disk"`, or leave it out to use both. `kimi-hf plan` takes `--host-memory`'
            )
        fitting = host_or_disk(cold, host)
        for name, module in logging.tqdm(layers.items(), desc="Placing experts"):
            hot = module.hot
            hot.store.place = places[name] or fitting[name]
            if module.slices == 1:
                hot.resize(slots[hot])
                hot.store.keep(hot.ranked(hot=False), hot.store.read)
            else:
                read = range(slots[hot]) if hot.store.place == "disk" else module.own
                hot.fill(slots[hot], files.slices(name, module, read, hot.budget.link) if read else ())

    def _take_places(self, modules: dict[str, Experts], device_map: dict[str, Any]) -> dict[str, str | None]:
        """Gives the offloaded layers' places, and takes them out of the device map.

        A map that names experts says which are offloaded. Under any other, `expert_offload` applies to all.
        """
        named = [name for name in modules if name in device_map]
        if not named:
            return dict.fromkeys(modules, self.offload) if self.offload else {}
        return {name: str(device_map.pop(name)) for name in named if str(device_map[name]) in PLACES}

    def _rank_overflows(self, model: PreTrainedModel, device: Any) -> bool:
        """Says whether any rank's weights exceed its device. All ranks must agree, since they save together."""
        device, modules = _device_of("", {"": device}), routed_experts(model).values()
        limit = self._limit(device) or int(USABLE * (free_memory(device) or sys.maxsize))
        settings = model.config.distributed_config
        own = sum(expert_bytes(module.stacks) * len(module.own) for module in modules)
        dense = _weights_by_device(model, {"": device})[device] - own // settings.fsdp_size
        own //= settings.efsdp_size if settings.ep_size > 1 else settings.fsdp_size
        overflows = torch.tensor([dense + own > limit], dtype=torch.int32, device=device)
        dist.all_reduce(overflows, dist.ReduceOp.MAX)
        return bool(overflows)

    def _plan(
        self, model: PreTrainedModel, load_config: LoadStateDictConfig, least: int, host: int
    ) -> tuple[dict[str, str | None], int]:
        """Fills in the device map. Returns the offloaded layers' places, if the user has said, and the host's room."""
        free = get_max_memory(None if self.max_memory is None else dict(self.max_memory))
        share = USABLE if self.max_memory is None else 1
        room: dict[Device, int] = {key: int(size * share) for key, size in free.items() if key not in PLACES and size}
        for key in room.keys() & self.reserve.keys():
            room[key] = min(room[key], self._limit(_device_of("", {"": key})) or sys.maxsize)
        if not room:
            room, host = {"cpu": host}, 0
        elif self.max_memory is not None and "cpu" not in self.max_memory and self.offload != "cpu":
            host = 0
        blocks, fixed = blocks_of(model, load_config.hf_quantizer), self.cache is not None
        layout, whole = lay_out(blocks, room, least, str(self.strategy), fixed), {}
        if layout.overflow:
            if self.offload:
                lacking = format_size(sum(block.dense for block in layout.overflow))
                raise ValueError(
                    f"With every routed expert offloaded and a cache of {format_size(least)}, {lacking} of other "
                    "weights still find no room. Leave `expert_offload` out to offload whole layers as well"
                )
            # accelerate runs what is left on the first device, one module at a time.
            room[next(iter(room))] -= least + max(block.dense for block in blocks)
            layout = lay_out(blocks, room, least, "sequential", fixed)
            whole = host_or_disk({block.name: block.dense for block in layout.overflow}, host)
            host -= sum(block.dense for block in layout.overflow if whole[block.name] == "cpu")
            whole |= {name: whole[block.name] for block in layout.overflow for name in block.tied}
            if "disk" in whole.values() and load_config.disk_offload_folder is None:
                raise ValueError("Whole layers fit neither the devices nor the host: pass an `offload_folder`")

        device_map = layout.device_map() | whole
        devices = set(device_map.values())
        load_config.device_map.update(device_map if len(devices) > 1 else {"": devices.pop()})
        return {block.experts_name: self.offload for block in blocks if block in layout.offloaded}, host

    def _host_memory(self) -> int:
        """Gives this process's share of the available host memory, unless `max_memory` sets it."""
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return (self.max_memory or {}).get("cpu", int(USABLE * available_on_host() / ranks))

    def _limit(self, device: torch.device) -> int | None:
        """Gives the bytes that the user allows on a device. On a CPU, a strategy takes what is available."""
        if device.type == "cpu" and self.strategy:
            return self._host_memory()
        limit = (self.max_memory or {}).get("cpu" if device.type == "cpu" else device.index)
        if device.index not in self.reserve or (free := free_memory(device)) is None:
            return limit
        return max(1, min(int(USABLE * free) if limit is None else limit, free - self.reserve[device.index]))


def _place_of(name: str, device_map: dict[str, Any]) -> Any:
    while name and name not in device_map:
        name = name.rpartition(".")[0]
    return device_map.get(name)


def _device_of(name: str, device_map: dict[str, Any]) -> torch.device:
    """Gives the device on which a module computes. accelerate runs offloaded modules on the map's first device."""
    if str(place := _place_of(name, device_map)) in PLACES:
        place = next((device for device in device_map.values() if str(device) not in PLACES), "cpu")
    return torch.empty(0, device=place).device  # with its index


def _weights_by_device(model: PreTrainedModel, device_map: dict[str, Any]) -> Counter[torch.device]:
    """Gives each device's bytes of weights. Where layers are swapped in or gathered, it adds twice the largest."""
    layers = model.get_decoder().layers
    largest = max(
        sum(local(x).nbytes for name, x in layer.named_parameters() if ".experts." not in name) for layer in layers
    )
    by_place: Counter[Any] = Counter()
    for name, parameter in model.named_parameters():
        by_place[_place_of(name, device_map)] += local(parameter).nbytes
    shards = 1 if meshes_of(model) is None else model.config.distributed_config.fsdp_size
    weights: Counter[torch.device] = Counter()
    for place, size in by_place.items():
        device = _device_of("", {"": place} | {key: x for key, x in device_map.items() if key})
        swapped = place == "disk" or (str(place) == "cpu" and device.type != "cpu")
        weights[device] += 2 * largest if swapped else size // shards + 2 * largest * (shards > 1)
    return weights


def _check_coverage(model: PreTrainedModel, device_map: dict[str, Any]) -> None:
    """Refuses a map that leaves out a weight. accelerate does too, but only after reading all into host memory."""
    prefixes = tuple(f"{key}." if key else "" for key in device_map)
    for name in model.state_dict():
        if not f"{name}.".startswith(prefixes) and name not in model.all_tied_weights_keys:
            raise ValueError(f"`device_map` gives no device for {name}, of {type(model).__name__}")
