"""Lays a model's blocks out over devices, in order, so that each has room for the same share of its experts.

transformers' own maps move whole layers, and fill a device to the brim or leave room for a layer, which is 17 GB.
"""

import re
from bisect import bisect
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.integrations.accelerate import compute_module_sizes

from ..experts.memory_budget import transit_bytes
from ..experts.routed_experts import routed_experts
from ..experts.spec import expert_bytes

_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([KMGT])(I?)B|B?)", re.IGNORECASE)


def parse_size(size: int | float | str, what: str) -> int:
    """Gives the bytes in a number, or in a string such as "64GiB" or "1.5TB". An error names the setting `what`."""
    if not (match := _SIZE.fullmatch(str(size).strip())):
        raise ValueError(f'{what} is {size!r}; it must be a number of bytes, or a size such as "64GiB"')
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " KMGT".index((prefix or " ").upper()))


def format_size(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 0) // 10, 3)
    return f"{size / 1024**power:,.1f} {'KMG'[power - 1]}iB" if power else f"{size:.0f} B"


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
    each: int = 0  # one routed expert
    tied: tuple[str, ...] = ()  # modules that have no weights but this block's


@dataclass
class Layout:
    blocks: dict[Device, list[Block]]
    offloaded: set[Block] = field(default_factory=set)  # the blocks whose experts are placed one by one
    caches: dict[Device, int] = field(default_factory=dict)  # the room for those experts, on each device that has any
    overflow: list[Block] = field(default_factory=list)  # the blocks that found no room

    def device_map(self) -> dict[str, Device]:
        placed = self.blocks.items()
        return {name: device for device, blocks in placed for block in blocks for name in (block.name, *block.tied)}

    def cold_bytes(self, keeps: bool = True) -> dict[Block, int]:
        """Gives the bytes of each offloaded block's experts that its device has no room for, if all are used alike."""
        cold: dict[Block, int] = {}
        for device, cache in self.caches.items():
            blocks = [block for block in self.blocks[device] if block in self.offloaded]
            slots = max(0, cache - transit_bytes(cache, max(block.each for block in blocks))) if keeps else 0
            share = min(1, slots / sum(block.experts for block in blocks))
            cold |= {block: block.experts - int(share * block.experts) // block.each * block.each for block in blocks}
        return cold


def blocks_of(model: PreTrainedModel, quantizer: Any = None) -> list[Block]:
    """Gives the decoder's layers and the modules around them, in the order in which they run."""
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
            each = expert_bytes(experts[inside].stacks) if inside else 0
            blocks.append(Block(name, sizes[name] - routed, routed, inside, each=each, tied=tied))
    return blocks


def _owner(parameter: str) -> str:
    return parameter.rpartition(".")[0]


def least_cache(model: PreTrainedModel, requested: int | None) -> int:
    """Gives a device's least expert cache in bytes: the `requested` size, or else room for two tokens' experts."""
    if not (modules := routed_experts(model)):
        return 0
    each = max(expert_bytes(module.stacks) for module in modules.values())
    if requested and requested < 2 * each:
        raise ValueError(f"The expert cache must hold two experts, {format_size(2 * each)}, or be 0 to keep none")
    return requested or 2 * model.config.get_text_config().num_experts_per_token * each


def lay_out(
    blocks: Sequence[Block], room: Mapping[Device, int], cache: int, strategy: str = "auto", fixed: bool = False
) -> Layout:
    """Assigns the blocks to devices, in order.

    A device that cannot hold all of its experts gives them what it has to spare, which is at least `cache` bytes. If
    that size is `fixed`, the rest holds the experts of whole layers.
    """
    if not (layout := _fill(blocks, room, None)).overflow:
        return layout if strategy == "sequential" else _balanced(blocks, room, strategy)
    layout = _in_proportion(blocks, room, cache) or _fill(blocks, room, cache)
    for device, own in layout.blocks.items():
        sparse = [block for block in own if block.experts]
        spare = room[device] - sum(block.dense + block.reserved for block in own)
        if sparse and sum(block.experts for block in sparse) > spare:
            while fixed and sparse[0].experts <= spare - cache:
                spare -= sparse.pop(0).experts
            layout.offloaded.update(sparse)
            layout.caches[device] = cache if fixed else spare
    layout.offloaded.update(block for block in layout.overflow if block.experts)
    return layout


def _balanced(blocks: Sequence[Block], room: Mapping[Device, int], strategy: str) -> Layout:
    def tighten(room: Mapping[Device, int], devices: Collection[Device]) -> Mapping[Device, int]:
        """Takes from `devices` the largest share of their room that they can spare."""
        enough, low, high = room, 0.0, 1.0
        for _ in range(40):
            share = (low + high) / 2
            less = {device: int(size * share) if device in devices else size for device, size in room.items()}
            if _fill(blocks, less, None).overflow:
                low = share
            else:
                enough, high = less, share
        return enough

    spared = list(room)[: strategy == "balanced_low_0"]
    return _fill(blocks, tighten(tighten(room, spared), room.keys() - spared), None)


def _least_size(blocks: Sequence[Block], cache: int | None) -> int:
    """Gives the bytes that the blocks need with `cache` bytes for their experts. None counts every expert."""
    experts = sum(block.experts for block in blocks)
    return sum(block.dense + block.reserved for block in blocks) + (experts if cache is None else min(experts, cache))


def _fill(blocks: Sequence[Block], room: Mapping[Device, int], cache: int | None) -> Layout:
    """Fills each device in turn to the brim."""
    layout = Layout({device: [] for device in room}, overflow=list(blocks))
    for device, own in layout.blocks.items():
        while layout.overflow and _least_size([*own, layout.overflow[0]], cache) <= room[device]:
            own.append(layout.overflow.pop(0))
    return layout


def _in_proportion(blocks: Sequence[Block], room: Mapping[Device, int], cache: int) -> Layout | None:
    """Spreads the blocks in proportion to the devices' room, or gives None if some device would be too full."""
    experts, total = sum(block.experts for block in blocks), sum(room.values())
    if not experts or (share := (total - _least_size(blocks, 0)) / experts) < 0:
        return None
    layout, devices, ends, filled = (
        Layout({device: [] for device in room}),
        list(room),
        list(accumulate(room.values())),
        0.0,
    )
    for block in blocks:
        size = block.dense + block.reserved + share * block.experts
        layout.blocks[devices[min(bisect(ends, filled + size / 2), len(devices) - 1)]].append(block)
        filled += size
    return layout if all(_least_size(own, cache) <= room[device] for device, own in layout.blocks.items()) else None


def host_or_disk(sizes: Mapping[str, int], host: int) -> dict[str, str]:
    """Assigns host memory to as many of the modules as it holds, and the disk to the rest."""
    places = {}
    for name, size in sizes.items():
        places[name] = "cpu" if size <= host else "disk"
        host -= size * (size <= host)
    return places
