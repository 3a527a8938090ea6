"""Where experts rest when they are not on their device: in host memory, or in the checkpoint's own files.

Nothing here knows a format. An expert is one entry of each of its module's stacks, whatever those hold.
"""

import mmap
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..ops.host_kernel import host_kernel
from .spec import Entry, Parts, Stacks, as_parts, expert_bytes, layout_of

_ALIGNMENT = 256
_LARGEST_BLOCK = 1 << 30
_LARGE_COPY = 1 << 20  # bytes from which a copy is worth the host kernel's threads


def packed_size(like: Stacks) -> int:
    return sum(size + -size % _ALIGNMENT for size in (expert_bytes({name: x}) for name, x in like.items()))


def entry_in(memory: Tensor, like: Stacks) -> Entry:
    """Views of `packed_size` bytes."""
    entry, start = {}, 0
    for name, stack in like.items():
        size = expert_bytes({name: stack})
        entry[name] = memory[start : start + size].view(stack.dtype).view(stack.shape[1:])
        start += size + -size % _ALIGNMENT
    return entry


def matched(target: Entry, source: Parts) -> list[tuple[Tensor, Tensor]]:
    """Each part, with the rows of `target` that it fills."""
    pairs: list[tuple[Tensor, Tensor]] = []
    for name, parts in source.items():
        rows = [target[name]] if len(parts) == 1 else target[name].split([len(part) for part in parts])
        pairs += zip(rows, parts, strict=True)
    return pairs


def copy_on_host(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """torch's threads would compete with the host kernel's, and under torchrun it has only one."""
    large = sum(source.nbytes for _, source in pairs) >= _LARGE_COPY
    if large and all(a.dtype == b.dtype and b.is_contiguous() for a, b in pairs) and (kernel := host_kernel()):
        kernel.cores.copy(pairs)
    else:
        for target, source in pairs:
            target.copy_(source)


class _Block:
    """Anonymous memory in huge pages, which the first copy into them spreads over the NUMA nodes."""

    def __init__(self, size: int) -> None:
        try:
            self._map = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        except OSError as error:
            raise MemoryError(f"The host has no memory left for experts ({error})") from error
        self._advise("MADV_HUGEPAGE")
        with torch.inference_mode(False):
            self.memory = torch.frombuffer(self._map, dtype=torch.uint8)
        self.pinned = False

    def _advise(self, advice: str) -> None:
        with suppress(AttributeError, OSError):  # not on every system
            self._map.madvise(getattr(mmap, advice))

    def pin(self) -> None:
        runtime = torch.cuda.cudart()
        if status := int(runtime.cudaHostRegister(self.memory.data_ptr(), self.memory.nbytes, 1)):  # for all devices
            with suppress(RuntimeError):  # CUDA would report the error again at the next launch
                torch.ones(1, device="cuda")
            raise RuntimeError(f"CUDA error {status}")
        self._advise("MADV_DONTFORK")  # a data loader's worker would get its own copy of pinned pages at once
        weakref.finalize(self, lambda memory: runtime.cudaHostUnregister(memory.data_ptr()), self.memory).atexit = False
        self.pinned = True


class Room(NamedTuple):
    entry: Entry
    block: _Block


class HostMemory:
    """Rooms for one expert each, which a model's layers share."""

    def __init__(self, limit: int) -> None:
        self.left = limit  # bytes that are not yet in rooms
        self.blocks: list[_Block] = []
        self._free: dict[object, list[Room]] = defaultdict(list)
        self._refused_to_pin = False

    def take(self, like: Stacks, experts: Sequence[int], required: bool = False) -> list[Room]:
        """A room for each, in order, or as many as the limit allows unless they are `required`."""
        free, each = self._free[layout_of(like)], packed_size(like)
        while len(free) < len(experts) and (required or self.left >= expert_bytes(like)):
            affordable = len(experts) if required else self.left // expert_bytes(like)
            count = min(len(experts) - len(free), affordable, max(1, _LARGEST_BLOCK // each))
            self.blocks.append(block := _Block(count * each))
            self.left -= count * expert_bytes(like)
            with torch.inference_mode(False):  # a later step may be outside it
                free += [Room(entry_in(memory, like), block) for memory in block.memory.split(each)]
        return [free.pop() for _ in experts[: len(free)]]

    def give_back(self, like: Stacks, room: Room) -> None:
        self._free[layout_of(like)].append(room)

    def has_pinned_room(self, like: Stacks) -> bool:
        """Whether the next that `take` gives is pinned."""
        return any(room.block.pinned for room in self._free[layout_of(like)][-1:])

    def pin(self, like: Stacks, spare: int) -> None:
        """Lets a GPU copy to and from the rooms directly. Only long prompts and training move enough to need it.

        There are then `spare` rooms more, for experts that leave their slots.
        """
        if self._refused_to_pin or all(block.pinned for block in self.blocks):
            return
        for room in self.take(like, range(spare), required=True):
            self.give_back(like, room)
        try:
            for block in self.blocks:
                if not block.pinned:
                    block.pin()
        except RuntimeError as error:
            self._refused_to_pin = True
            message = f"Some experts stay in pageable memory, which slows long prompts and training: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)


class ExpertStore:
    """One layer's experts that are off the device, numbered from 0. One without a room is read from its file."""

    def __init__(
        self,
        like: Stacks,  # on the meta device, with an entry for each expert
        read_file: Callable[[int], Parts] | None,  # None once the experts differ from their files
        memory: HostMemory,
        place: str,  # "cpu", or "disk" to take no rooms
        mapped: bool = True,  # whether `read_file` gives views, and copies nothing
    ) -> None:
        self.like, self.read_file, self.memory, self.place, self.mapped = like, read_file, memory, place, mapped
        self.count = len(next(iter(like.values())))
        self.rooms: dict[int, Room] = {}
        self._table = np.zeros((self.count, 9), np.int64)
        self._addresses = torch.from_numpy(self._table).view(-1, 3, 3)
        self._offsets: list[int | None] = []  # of the addresses within a room
        self._located: dict[int, Parts] = {}  # keeps alive the parts of files that the table points to

    def read(self, expert: int) -> Parts:
        if expert in self.rooms:
            return as_parts(self.rooms[expert].entry)
        assert self.read_file is not None
        return self.read_file(expert)

    def is_pinned(self, expert: int) -> bool:
        return expert in self.rooms and self.rooms[expert].block.pinned

    def addresses(self, experts: Sequence[int] | np.ndarray, locate: Callable[[Parts], list[int]]) -> Tensor:
        """[all experts, 3, 3], always the same tensor. Those of `experts` are valid until the next call or change.

        An expert that is on its device has zeros.
        """
        for expert in () if self.mapped else list(self._located):
            self._forget(expert)
        wanted = np.asarray(experts, np.intp)
        for expert in wanted[self._table[wanted, 0] == 0].tolist():
            if expert in self.rooms:  # all rooms are laid out alike
                start = next(iter(self.rooms[expert].entry.values())).data_ptr()
                self._offsets = self._offsets or [x - start if x else None for x in locate(self.read(expert))]
                self._table[expert] = [0 if offset is None else start + offset for offset in self._offsets]
            else:
                found = self.read(expert).items()
                parts = {name: [x.to(self.like[name].dtype).contiguous() for x in pieces] for name, pieces in found}
                self._table[expert], self._located[expert] = locate(parts), parts
        return self._addresses

    def _forget(self, expert: int) -> None:
        self._table[expert] = 0
        self._located.pop(expert, None)

    def keep(self, experts: Sequence[int], read: Callable[[int], Parts], required: bool = False) -> None:
        """Copies experts into rooms, as far as there are any to be had."""
        required = required or self.read_file is None
        wanted = [expert for expert in experts if expert not in self.rooms] if required or self.place == "cpu" else []
        for expert, room in zip(wanted, self.memory.take(self.like, wanted, required), strict=False):
            pairs = matched(room.entry, read(expert))
            if all(source.is_cpu for _, source in pairs):
                copy_on_host(pairs)
            else:
                for target, source in pairs:
                    target.copy_(source)
            self._forget(expert)
            self.rooms[expert] = room

    def release(self, expert: int) -> None:
        """The expert is on its device now."""
        self._forget(expert)
        if (room := self.rooms.pop(expert, None)) is not None:
            self.memory.give_back(self.like, room)
