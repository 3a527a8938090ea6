"""Keeps the experts that are not on their device, in host memory or in the checkpoint's own files.

Nothing here knows a format. An expert is one entry of each of its module's stacks, whatever those hold.
"""

import mmap
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..ops.host_kernel import host_kernel
from .runtimes import ALIGNMENT, runtime_of
from .spec import Entry, Parts, Stacks, as_parts, entries_of, expert_bytes, layout_of

_ALIGNMENT = 256
_LARGEST_BLOCK = 1 << 30
_LARGE_COPY = 1 << 20  # bytes from which a copy is worth the host kernel's threads


def entry_offsets(like: Stacks) -> list[int]:
    """Says where each stack's entry starts among an expert's bytes, and last where those end."""
    sizes = (expert_bytes({name: x}) for name, x in like.items())
    return [0, *accumulate(size + -size % _ALIGNMENT for size in sizes)]


def packed_size(like: Stacks) -> int:
    return entry_offsets(like)[-1]


def entry_in(memory: Tensor, like: Stacks) -> dict[str, Tensor]:
    """Views an expert's `packed_size` bytes, which are the last axis, as its entry of each stack."""
    return {
        name: memory[..., start : start + expert_bytes({name: x})].view(x.dtype).unflatten(-1, x.shape[1:])
        for (name, x), start in zip(like.items(), entry_offsets(like), strict=False)
    }


def matched(target: Entry, source: Parts) -> list[tuple[Tensor, Tensor]]:
    """Pairs each part with the rows of `target` that it fills."""
    pairs: list[tuple[Tensor, Tensor]] = []
    for name, parts in source.items():
        rows = [target[name]] if len(parts) == 1 else target[name].split([len(part) for part in parts])
        pairs += zip(rows, parts, strict=True)
    return pairs


def copy_on_host(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Makes large copies with the host kernel's threads. torch's would compete with those, and torchrun gives one."""
    large = sum(source.nbytes for _, source in pairs) >= _LARGE_COPY
    if large and all(a.dtype == b.dtype and b.is_contiguous() for a, b in pairs) and (kernel := host_kernel()):
        kernel.cores.copy(pairs)
    else:
        for target, source in pairs:
            target.copy_(source)


class HostBlock:
    """Anonymous memory, on the NUMA nodes of the host kernel's threads if there are any."""

    def __init__(self, size: int) -> None:
        self._pages = size + -size % ALIGNMENT
        kernel, whole = host_kernel(), self._pages + ALIGNMENT
        try:
            self._map = kernel.cores.allocate(whole) if kernel else mmap.mmap(-1, whole, access=mmap.ACCESS_COPY)
        except OSError as error:
            raise MemoryError(f"The host has no memory left for experts ({error})") from error
        with torch.inference_mode(False):
            start = -torch.frombuffer(self._map, dtype=torch.uint8).data_ptr() % ALIGNMENT
            # It is no view, since torch asks whether a tensor is pinned at its storage's first byte.
            self.memory = torch.frombuffer(self._map, dtype=torch.uint8, offset=start, count=size)
        self.device: torch.device | None = None  # for which it is pinned
        self.device_address = 0

    def pin(self, device: torch.device) -> None:
        if self.device is not None:
            raise RuntimeError(f"they share their pages with experts of {self.device}")
        runtime = runtime_of(device)
        assert runtime is not None
        unpin = weakref.finalize(self, lambda memory: runtime.unpin(memory.data_ptr()), self.memory)
        unpin.atexit = False
        try:
            address = runtime.pin(self.memory.data_ptr(), self._pages)
            with suppress(AttributeError, OSError):  # not on every system
                self._map.madvise(mmap.MADV_DONTFORK)  # a data loader's worker would get a copy of pinned pages at once
            self.device, self.device_address = device, address
        except BaseException:  # a Ctrl-C arrives as the driver returns, which would then refuse a second try
            unpin()
            raise


class HostBuffer(NamedTuple):
    """One expert's bytes in host memory."""

    memory: Tensor
    entry: Entry
    block: HostBlock

    @property
    def device_address(self) -> int:
        """Gives the address at which the device reads the buffer, or 0 unless it is pinned."""
        start = self.block.device_address
        return start and start + self.memory.data_ptr() - self.block.memory.data_ptr()


class HostMemory:
    """Buffers for the cold experts of one device's layers."""

    def __init__(self, limit: float) -> None:
        self._left = [limit]  # bytes that are not yet in buffers, which all devices draw on
        self.blocks: list[HostBlock] = []
        self.pinned_for: torch.device | None = None
        self.refused_to_pin = False
        self._free: dict[object, list[HostBuffer]] = defaultdict(list)
        self._known: dict[int, tuple[Stacks, list[HostBuffer]]] = {}

    def for_another_device(self) -> "HostMemory":
        other = HostMemory(0)
        other._left = self._left
        return other

    def reserve(self, like: Stacks, count: int, required: bool = False) -> list[HostBuffer]:
        """Makes so many buffers free, or as many as the limit allows unless they are `required`, and lists the free."""
        free = self._free_for(like)
        while len(free) < count and (required or self._left[0] >= expert_bytes(like)):
            each, size = packed_size(like), expert_bytes(like)
            affordable = count if required else self._left[0] // size
            more = int(min(count - len(free), affordable, max(1, _LARGEST_BLOCK // each)))
            self.blocks.append(block := HostBlock(more * each))
            self._left[0] -= more * size
            if self.pinned_for is not None:
                self.pin(self.pinned_for)
            with torch.inference_mode(False):  # a later step may be outside it
                rows = block.memory.view(more, each)
                free += map(HostBuffer, rows, entries_of(entry_in(rows, like)), [block] * more)
        return free

    def take(self, like: Stacks, experts: Sequence[int], required: bool = False) -> list[HostBuffer]:
        """Gives a buffer for each expert in order, as far as `reserve` finds any."""
        free = self.reserve(like, len(experts), required)
        return [free.pop() for _ in experts[: len(free)]]

    def give_back(self, like: Stacks, buffer: HostBuffer) -> None:
        self._free_for(like).append(buffer)

    def _free_for(self, like: Stacks) -> list[HostBuffer]:
        """Gives the free buffers of this layout. Each swap asks twice, so a layer's layout is worked out once."""
        if id(like) not in self._known:
            self._known[id(like)] = like, self._free[layout_of(like)]
        return self._known[id(like)][1]

    def pin(self, device: torch.device) -> None:
        """Lets the device read all buffers, now and later, and copy to and from them directly."""
        self.pinned_for = device
        try:
            for block in () if self.refused_to_pin else self.blocks:
                if block.device != device:
                    block.pin(device)
        except RuntimeError as error:
            self.refused_to_pin = True
            message = f"Some experts stay in pageable memory, from which they reach the device more slowly: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)


class ExpertStore:
    """One layer's experts that are off the device, numbered from 0. One without a buffer is read from its file."""

    def __init__(
        self,
        like: Stacks,  # on the meta device, with an entry for each expert
        read_file: Callable[[int], Parts] | None,  # None once the experts differ from their files
        memory: HostMemory,
        place: str,  # "cpu", or "disk" to take no buffers
        mapped: bool = True,  # whether `read_file` gives views, and copies nothing
    ) -> None:
        self.like, self.read_file, self.memory, self.place, self.mapped = like, read_file, memory, place, mapped
        self.count = len(next(iter(like.values())))
        self.buffers: dict[int, HostBuffer] = {}
        self.mapped_at = np.zeros(self.count, np.int64)  # for the device, the address of each one's pinned buffer
        # For the host's kernel. An entry is never cleared, since a step that is still running may read it.
        self._table, self._current = np.zeros((self.count, 9), np.int64), np.zeros(self.count, bool)
        self._addresses = torch.from_numpy(self._table).view(-1, 3, 3)
        self._offsets: list[int | None] = []  # of the addresses within a buffer
        self._located: dict[int, Parts] = {}  # keeps alive the parts of files that the table points to
        self._locate: Callable[[Parts], list[int]] | None = None  # set once every cold expert must be in the table

    def read(self, expert: int) -> Parts:
        if expert in self.buffers:
            return as_parts(self.buffers[expert].entry)
        assert self.read_file is not None
        return self.read_file(expert)

    def holds(self, experts: np.ndarray) -> bool:
        """Says whether all experts that this mask selects are in host memory, as any that leave the device will be."""
        return self.place == "cpu" and self.buffers.keys() >= set(np.flatnonzero(experts).tolist())

    def is_pinned(self, expert: int) -> bool:
        return bool(self.mapped_at[expert])

    def move_to(self, memory: HostMemory) -> None:
        """Hands the store's buffers to another device's host memory, without copying them."""
        memory.blocks = list(dict.fromkeys([*memory.blocks, *(buffer.block for buffer in self.buffers.values())]))
        self.memory = memory

    def note_pinning(self) -> None:
        for expert, buffer in self.buffers.items():
            self.mapped_at[expert] = buffer.device_address

    def addresses(self, experts: Sequence[int] | np.ndarray, locate: Callable[[Parts], list[int]]) -> Tensor:
        """Gives the table of addresses, [all experts, 3, 3], which is always the same tensor.

        The entries of `experts` are valid until the next call or change.
        """
        if not self.mapped:
            self._current[list(self._located)] = False
            self._located.clear()
        wanted = np.asarray(experts, np.intp)
        for expert in wanted[~self._current[wanted]].tolist():
            if expert in self.buffers:  # all buffers are laid out alike
                start = self.buffers[expert].memory.data_ptr()
                self._offsets = self._offsets or [x - start if x else None for x in locate(self.read(expert))]
                self._table[expert] = [0 if offset is None else start + offset for offset in self._offsets]
            else:
                if expert not in self._located:
                    found = self.read(expert).items()
                    self._located[expert] = {x: [y.to(self.like[x].dtype).contiguous() for y in ys] for x, ys in found}
                self._table[expert] = locate(self._located[expert])
            self._current[expert] = True
        return self._addresses

    def locate_all(self, cold: np.ndarray, locate: Callable[[Parts], list[int]]) -> Tensor:
        """Gives the table of `addresses`, and from now on also enters each expert that leaves the device."""
        self._locate = locate
        return self.addresses(cold, locate)

    def reserve(self, count: int) -> None:
        self.memory.reserve(self.like, count if self.place == "cpu" else 0)

    def home_for(self, expert: int, heir: int) -> HostBuffer | None:
        """Gives a buffer for an expert that yields its slot. It may exceed the limit if `heir` will give one back."""
        required = self.read_file is None or heir in self.buffers
        taken = self.memory.take(self.like, [expert], required) if required or self.place == "cpu" else []
        return taken[0] if taken else None

    def adopt(self, expert: int, buffer: HostBuffer | None) -> None:
        """Takes an expert that is now in this buffer, or for None only in its file."""
        self.release(expert)
        if buffer is not None:
            self.buffers[expert], self.mapped_at[expert] = buffer, buffer.device_address
        if self._locate is not None and (buffer is not None or self.mapped):
            self.addresses([expert], self._locate)

    def keep(self, experts: Sequence[int], read: Callable[[int], Parts], required: bool = False) -> None:
        """Copies experts into buffers, as far as there are any to be had."""
        required = required or self.read_file is None
        wanted = [x for x in experts if x not in self.buffers] if required or self.place == "cpu" else []
        for expert, buffer in zip(wanted, self.memory.take(self.like, wanted, required), strict=False):
            pairs = matched(buffer.entry, read(expert))
            if all(source.is_cpu for _, source in pairs):
                copy_on_host(pairs)
            else:
                for target, source in pairs:
                    target.copy_(source)
            self.adopt(expert, buffer)

    def release(self, expert: int) -> None:
        """Forgets an expert that is on its device now."""
        self._current[expert], self.mapped_at[expert] = False, 0
        if (buffer := self.buffers.pop(expert, None)) is not None:
            self.memory.give_back(self.like, buffer)
