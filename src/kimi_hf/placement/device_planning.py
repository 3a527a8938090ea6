"""Lays a model's blocks out over devices, in order, and offloads the experts of as few layers as it can.

transformers' own maps move whole layers, and fill a device to the brim or leave room for a layer, which is 17 GB.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from transformers.integrations.accelerate import compute_module_sizes

from .byte_sizes import format_size
from .expert_store import expert_bytes
from .offloaded_experts import routed_experts, stacks_of

Device = int | str
STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")


@dataclass(frozen=True)
class Block:
    """A module that stays on one device. Sizes are in bytes."""

    name: str
    dense: int  # all but the routed experts
    experts: int = 0
    experts_name: str = ""
    reserved: int = 0  # what it needs beside its weights
    tied: tuple[str, ...] = ()  # modules that have no weights but this block's


@dataclass
class Layout:
    blocks: dict[Device, list[Block]]
    offloaded: Collection[Block]  # those whose experts are not with them
    overflow: list[Block] = field(default_factory=list)  # those that found no room

    def device_map(self) -> dict[str, Device]:
        placed = self.blocks.items()
        return {name: device for device, blocks in placed for block in blocks for name in (block.name, *block.tied)}


def blocks_of(model: Any, quantizer: Any = None) -> list[Block]:
    """The decoder's layers and the modules around them, in the order in which they run."""
    sizes, experts = compute_module_sizes(model, quantizer)[0], routed_experts(model)
    layers = model.get_decoder().layers

    def names(module: nn.Module, prefix: str) -> list[str]:
        if not any(inner is layers for inner in module.modules()):
            return [prefix.removesuffix(".")]
        return [name for key, child in module.named_children() for name in names(child, f"{prefix}{key}.")]

    ties = {_owner(copy): _owner(source) for copy, source in model.all_tied_weights_keys.items()}
    blocks = []
    for name in names(model, ""):
        if name not in ties:
            inside = next((key for key in experts if key.startswith(f"{name}.")), "")
            routed, tied = sizes[inside] if inside else 0, tuple(copy for copy in ties if ties[copy] == name)
            blocks.append(Block(name, sizes[name] - routed, routed, inside, tied=tied))
    return blocks


def _owner(parameter: str) -> str:
    return parameter.rpartition(".")[0]


def cache_bytes_of(model: Any, requested: int | None) -> int:
    """What the expert cache takes on a device: by default a quarter of a layer, and with 0 the room for two tokens."""
    if not (modules := routed_experts(model)):
        return 0
    config, each = model.config.get_text_config(), max(expert_bytes(stacks_of(x)) for x in modules.values())
    if not requested:
        return each * max(2 * config.num_experts_per_token, config.num_experts // 4 if requested is None else 0)
    if requested < 2 * each:
        raise ValueError(f"The expert cache must hold two experts, {format_size(2 * each)}, or be 0 to keep none")
    return requested


def lay_out(blocks: Sequence[Block], room: Mapping[Device, int], cache: int, strategy: str = "auto") -> Layout:
    """A device that has a layer with offloaded experts also gives `cache` bytes to them."""
    sparse = [block for block in blocks if block.experts]
    for count in range(len(sparse) + 1):
        # Evenly spaced, so that each device's cache and link to the host take a share.
        offloaded = {sparse[(2 * index + 1) * len(sparse) // (2 * count)] for index in range(count)}
        if not (layout := _fill(blocks, room, cache, offloaded)).overflow:
            break
    if layout.overflow or strategy == "sequential":
        return layout

    def tighten(room: Mapping[Device, int], devices: Collection[Device]) -> Mapping[Device, int]:
        """Take from `devices` the largest share of their room that they can spare."""
        enough, low, high = room, 0.0, 1.0
        for _ in range(40):
            share = (low + high) / 2
            less = {device: int(size * share) if device in devices else size for device, size in room.items()}
            if _fill(blocks, less, cache, offloaded).overflow:
                low = share
            else:
                enough, high = less, share
        return enough

    spared = list(room)[: strategy == "balanced_low_0"]
    return _fill(blocks, tighten(tighten(room, spared), room.keys() - spared), cache, offloaded)


def _fill(blocks: Sequence[Block], room: Mapping[Device, int], cache: int, offloaded: Collection[Block]) -> Layout:
    layout, waiting = Layout({device: [] for device in room}, offloaded), list(blocks)
    for device, left in room.items():
        unpaid = cache
        while waiting:
            block = waiting[0]
            left -= block.dense + block.reserved + (unpaid if block in offloaded else block.experts)
            if left < 0:
                break
            unpaid *= block not in offloaded
            layout.blocks[device].append(waiting.pop(0))
    layout.overflow = waiting
    return layout


def host_or_disk(sizes: Mapping[str, int], host: int) -> dict[str, str]:
    """Host memory for as many of the modules as it holds, and the disk for the rest."""
    places = {}
    for name, size in sizes.items():
        places[name] = "cpu" if size <= host else "disk"
        host -= size * (size <= host)
    return places
