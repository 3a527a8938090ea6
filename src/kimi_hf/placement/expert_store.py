"""Where a layer's offloaded experts rest: in the checkpoint's own files, or in host memory.

Nothing here knows a format. An expert is one entry of each of its module's stacked tensors, whatever those hold.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

Stacks = Mapping[str, Tensor]  # by parameter name, each [experts, rows, ...]
Parts = Mapping[str, Sequence[Tensor]]  # one expert: for each stack, the tensors that fill its rows, in order

_ALIGNMENT = 256
_LARGEST_BLOCK = 1 << 30


@dataclass(frozen=True, eq=False)
class ExpertStore:
    experts: range  # those of the layer that it serves
    read: Callable[[int], Parts]  # gives views, and copies nothing
    place: str  # "cpu" or "disk"
    pinned: bool = False

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # it never changes


def expert_bytes(stacks: Stacks) -> int:
    return sum(stack.shape[1:].numel() * stack.element_size() for stack in stacks.values())


def fill(target: Tensor, parts: Sequence[Tensor], non_blocking: bool = False) -> None:
    pieces = [target] if len(parts) == 1 else target.split([len(part) for part in parts])
    for piece, part in zip(pieces, parts, strict=True):
        piece.copy_(part, non_blocking=non_blocking)


def copy_to_host(read: Callable[[int], Parts], experts: range, like: Stacks, pin: bool) -> ExpertStore:
    """A store in host memory, in the types of `like`. Pinned, it reaches a device with no copy on the host."""
    try:
        rooms = dict(zip(experts, host_rooms(like, len(experts), pin), strict=True))
    except RuntimeError as error:
        if not pin:
            raise
        warnings.warn(f"Some experts stay in pageable memory, which is slower: {error}", RuntimeWarning, stacklevel=2)
        return copy_to_host(read, experts, like, pin=False)
    for expert, room in rooms.items():
        for name, parts in read(expert).items():
            fill(room[name], parts)
    held = {expert: {name: [tensor] for name, tensor in room.items()} for expert, room in rooms.items()}
    return ExpertStore(experts, held.__getitem__, "cpu", pin)


def host_rooms(like: Stacks, count: int, pin: bool) -> Iterator[dict[str, Tensor]]:
    """Uninitialised host memory for `count` experts.

    torch rounds a pinned allocation up to a power of two, which would make 16 GiB of K3's 9.2 GiB stack. So the
    experts are packed into blocks that nearly fill one.
    """
    sizes = {name: expert_bytes({name: stack}) for name, stack in like.items()}
    padded = [size + -size % _ALIGNMENT for size in sizes.values()]
    each = sum(padded)
    while count:
        block = min(1 << (count * each).bit_length() - 1, _LARGEST_BLOCK)
        together = max(1, block // each)
        for room in torch.empty(together, each, dtype=torch.uint8, device="cpu", pin_memory=pin):
            yield {
                name: memory[: sizes[name]].view(stack.dtype).view(stack.shape[1:])
                for (name, stack), memory in zip(like.items(), room.split(padded), strict=True)
            }
        count -= together
