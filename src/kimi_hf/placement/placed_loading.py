"""`device_map`, `expert_offload` and `expert_cache` in `from_pretrained`.

transformers settles the device map before a model class sees the model. So it is handed a map of ours, which
`Placement.apply` completes just before the weights are read.
"""

from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from transformers.integrations.accelerate import get_max_memory
from transformers.utils import logging

from ..context_values import holding
from .byte_sizes import format_size, parse_size
from .device_planning import STRATEGIES, Device, blocks_of, cache_bytes_of, host_or_disk, lay_out
from .expert_cache import ExpertCache
from .expert_files import ExpertFiles
from .expert_store import ExpertStore, copy_to_host
from .expert_transfers import has_streams
from .offloaded_experts import OffloadedExperts, routed_experts, stacks_of

PLACES = ("cpu", "disk")
_USABLE = 0.9  # of free memory, where `max_memory` does not say; the rest is for activations and attention caches

_current: ContextVar["Placement | None"] = ContextVar("placement", default=None)


def placement_from(kwargs: dict[str, Any]) -> AbstractContextManager[None]:
    """Takes our arguments out of `from_pretrained`'s, and keeps them for `current_placement`."""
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
    return holding(_current, Placement(device_map if device_map in STRATEGIES else None, limits, offload, cache))


def current_placement() -> "Placement":
    return _current.get() or Placement()


@dataclass(frozen=True)
class Placement:
    strategy: str | None = None
    max_memory: dict[Device, int] | None = None
    offload: str | None = None
    cache: int | None = None

    def apply(self, model: Any, load_config: Any, files: ExpertFiles | None, served: range | None = None) -> bool:
        """Complete the device map, and offload experts: of each layer, those in `served`, by default all.

        The model is still on the meta device. Returns whether any experts have left it.
        """
        modules, device_map = routed_experts(model), load_config.device_map
        if self.offload and not modules:
            raise ValueError("`expert_offload` is set, but the model has no routed experts")
        if self.strategy:
            places = self._plan(model, load_config)
        else:
            given = device_map if isinstance(device_map, dict) else {"": device_map}
            _check_coverage(model, given)
            places = self._take_places(modules, given)
        if not places:
            return False
        if files is None:
            raise ValueError("Experts are offloaded from a checkpoint's files, and cannot come from `state_dict`")
        if load_config.disable_mmap:
            raise ValueError("Offloaded experts are mapped from their files, which `disable_mmap` forbids")

        cache = ExpertCache(cache_bytes_of(model, self.cache), keeps=self.cache != 0)
        readers = {name: files.reader(name, stacks_of(modules[name])) for name in places}
        pin = _pins(device_map)
        for name, place in logging.tqdm(places.items(), desc="Offloading experts"):
            stacks = stacks_of(modules[name])
            experts = range(len(next(iter(stacks.values())))) if served is None else served
            if place == "cpu":
                store = copy_to_host(readers[name], experts, stacks, pin)
            else:
                store = ExpertStore(experts, readers[name], place)
            model.set_submodule(name, OffloadedExperts(modules[name], store, cache))
        return True

    def _take_places(self, modules: dict[str, Any], device_map: dict[str, Any]) -> dict[str, str]:
        """A map that names experts says which are offloaded. Under any other, `expert_offload` applies to all."""
        named = [name for name in modules if name in device_map]
        if not named:
            return dict.fromkeys(modules, self.offload) if self.offload else {}
        return {name: str(device_map.pop(name)) for name in named if str(device_map[name]) in PLACES}

    def _plan(self, model: Any, load_config: Any) -> dict[str, str]:
        """Fills in the device map, and returns the places of the offloaded experts."""
        room, host = self._memory()
        blocks, cache = blocks_of(model, load_config.hf_quantizer), cache_bytes_of(model, self.cache)
        layout, whole = lay_out(blocks, room, cache, str(self.strategy)), {}
        if layout.overflow:
            if self.offload:
                lacking = format_size(sum(block.dense for block in layout.overflow))
                raise ValueError(
                    f"With every routed expert offloaded and a cache of {format_size(cache)}, {lacking} of other "
                    "weights still find no room. Leave `expert_offload` out to offload whole layers as well"
                )
            # accelerate runs what is left on the first device, one module at a time.
            room[next(iter(room))] -= cache + max(block.dense for block in blocks)
            layout = lay_out(blocks, room, cache, "sequential")
            whole = host_or_disk({block.name: block.dense for block in layout.overflow}, host)
            host -= sum(block.dense for block in layout.overflow if whole[block.name] == "cpu")
            whole |= {name: whole[block.name] for block in layout.overflow for name in block.tied}
            if "disk" in whole.values() and load_config.disk_offload_folder is None:
                raise ValueError("Whole layers fit neither the devices nor the host: pass an `offload_folder`")

        sizes = {block.experts_name: block.experts for block in blocks if block in layout.offloaded}
        if self.offload == "cpu" and sum(sizes.values()) > host:
            raise ValueError(
                f"{format_size(sum(sizes.values()))} of experts do not fit the {format_size(host)} of host memory "
                'that is left. Pass `expert_offload="disk"`, or leave it out to use both'
            )
        device_map = layout.device_map() | whole
        devices = set(device_map.values())
        load_config.device_map.update(device_map if len(devices) > 1 else {"": devices.pop()})
        return host_or_disk(sizes, 0 if self.offload == "disk" else host)

    def _memory(self) -> tuple[dict[Device, int], int]:
        """The room on each device that computes, and what the host has beside it."""
        free = get_max_memory(None if self.max_memory is None else dict(self.max_memory))
        share = _USABLE if self.max_memory is None else 1
        room: dict[Device, int] = {key: int(size * share) for key, size in free.items() if key not in PLACES and size}
        if "cpu" not in free and (self.offload == "cpu" or not room):
            free["cpu"] = get_max_memory().get("cpu", 0)
        host = int(free.get("cpu", 0))  # transformers has already kept a tenth back
        return (room, host) if room else ({"cpu": host}, 0)


def _check_coverage(model: Any, device_map: dict[str, Any]) -> None:
    """accelerate checks this too, but only once the weights have been read into host memory."""
    prefixes = tuple(f"{key}." if key else "" for key in device_map)
    for name in model.state_dict():
        if not f"{name}.".startswith(prefixes) and name not in model.all_tied_weights_keys:
            raise ValueError(f"`device_map` gives no device for {name}, of {type(model).__name__}")


def _pins(device_map: Any) -> bool:
    """Whether any of the model will be on a device that can copy from pinned memory."""
    devices = device_map.values() if isinstance(device_map, dict) else [device_map or "cpu"]
    return any(has_streams(torch.device(device)) for device in devices if device not in PLACES)
