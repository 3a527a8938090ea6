"""The memory that one device gives to its layers' experts: their slots, and buffers for cold ones that pass through."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .hot_experts import HotExperts
from .hot_set import HotSet
from .link import Link
from .runtimes import runtime_of
from .spec import Stacks, empty_stacks, expert_bytes, layout_of

USABLE = 0.9  # of free memory, where `max_memory` does not say; the rest is for activations and attention caches
KEPT_FOR_EXPERTS = 1 / 4  # of their room, when a long prompt takes the rest
MOST_IN_TRANSIT = 2_250_000_000  # bytes; the link brings about as many while a long prompt's attention runs
_REVIEW_EVERY = 512  # tokens
_STEPS = 64  # in which the experts give way to other needs
_FEWEST_STEPS_BACK = 4  # that they take back. Each move takes seconds and drops the graphs, and the need may return.

# One for all devices: a pass moves from one to the next, and they share the host's memory and cores.
experts_lock = threading.RLock()


@dataclass
class WaveBuffer:
    stacks: Stacks
    size: int  # experts
    free: Any  # the event after which no work reads it
    turn: int = 0  # at which it was last filled
    holds: tuple[HotExperts, list[int], Any] | None = None  # in training: a layer, its experts, and their arrival


class ExpertMemoryBudget:
    def __init__(self, device: torch.device, requested: int | None, least: int) -> None:
        """`requested` is the user's `expert_cache`. With 0, there are only `least` bytes, for experts in transit."""
        self.device, self.requested, self.least = device, requested, least
        self.size: int | None = None  # bytes, at most
        self.headroom: int | None = None  # what that leaves for all else that a pass needs; None on a CPU
        self.link = Link(device)
        self.hot_set = HotSet(self.link)
        self._lasting_need = 0
        self.training_need = 0  # the most that a training step has needed; its optimiser's state remains
        self._granted: int | None = None  # what the slots and buffers are sized for
        self._successors: dict[torch.device, ExpertMemoryBudget] = {}
        self._since_review = 0
        self._pinned = False
        self.transit = 0  # bytes
        self._waves: tuple[object, list[WaveBuffer]] = None, []
        self._waves_version = 0  # of the hot set, when the buffers last held nothing

    @property
    def layers(self) -> list[HotExperts]:
        return self.hot_set.layers

    def claim(self, weights: int = 0, limit: int | None = None) -> int:
        """Settles the budget's size: all that is spare, unless a size was requested.

        `weights` bytes have yet to arrive, and `limit` is what the user allows for them and the experts together. A CPU
        has nothing to spare without a limit.
        """
        free = free_memory(self.device)
        if limit is None:
            limit = int(USABLE * (free or 0))
        self.size = self.requested or max(self.least, limit - weights if self.requested is None else 0)
        self.headroom = None if free is None else free - weights - self.size
        return self.size

    def add(self, layer: HotExperts) -> None:
        self.hot_set.replace([*self.layers, layer])
        self._granted, self._pinned = None, False

    def remove(self, layer: HotExperts) -> None:
        """Takes a layer out of the budget. All of its experts go to its store."""
        layer.resize(0)
        self.hot_set.replace([x for x in self.layers if x is not layer])
        self._granted = None
        self._drop_waves()

    def moved_to(self, device: torch.device) -> "ExpertMemoryBudget":
        """Gives the budget that takes over this one's layers when the model is moved."""
        if device != self.device and device not in self._successors:
            self._successors[device] = ExpertMemoryBudget(device, self.requested, self.least)
        return self._successors.get(device, self)

    def is_due(self, tokens: int) -> bool:
        """Says whether a decoding step of so many tokens should call `fit`."""
        self._since_review += tokens
        return self._granted is None or self._since_review >= _REVIEW_EVERY

    @property
    def total(self) -> int:
        """Gives the bytes that the device has beside the other weights, as far as is known."""
        return (self.size or 0) + (self.headroom or 0)

    @property
    def most_for_a_pass(self) -> int:
        """Gives the most bytes that experts would leave to a pass. They keep a requested size, or else a quarter."""
        size = self.size or 0
        kept = size if self.requested is not None else max(self.least, int(KEPT_FOR_EXPERTS * size))
        return self.total - kept - self._lasting_need

    def make_way(self, size: int) -> None:
        """Makes room for bytes that will stay on the device, such as adapters."""
        if self.size is not None:  # or `claim` will find them there
            with experts_lock:
                self._lasting_need += size
                self.fit()

    def fit(self, need: int = 0, may_grow: bool = True) -> None:
        """Leaves `need` bytes of the device to a pass, and divides the rest among the layers by their experts' use."""
        self._since_review = 0
        size = self.claim() if self.size is None else self.size
        short = 0 if self.headroom is None else self._lasting_need + max(need, self.training_need) - self.headroom
        granted = max(0, size - max(0, short + -short % (step := max(1, size // _STEPS))))
        if self._granted is not None and (not may_grow or granted < self._granted + _FEWEST_STEPS_BACK * step):
            granted = min(granted, self._granted)
        transit, counts = self.divide(granted)
        if granted == self._granted and not (self.hot_set.follows_use and self._worth_moving(counts)):
            return
        self._granted = None
        if transit != self.transit:
            self._drop_waves()
            self.transit = transit
            self.hot_set.moved()
        for layer, count in sorted(zip(self.layers, counts, strict=True), key=lambda pair: pair[1] - pair[0].count):
            layer.resize(count)
        self._granted = granted
        self.release_cached()

    def release_cached(self) -> None:
        """Empties the allocator's cache, so that slots get blocks of their own. A shared block cannot be given back."""
        if self.device.type != "cpu" and self.headroom is not None:
            torch.get_device_module(self.device).empty_cache()

    def divide(self, size: int) -> tuple[int, list[int]]:
        """Gives the bytes for experts in transit, and each layer's slots, which go to the most used experts of all."""
        sizes, totals = [expert_bytes(x.like) for x in self.layers], [x.store.count for x in self.layers]
        if self.requested == 0 or (self.requested is None and size <= self.least):
            return size, [0] * len(sizes)
        if size >= np.dot(sizes, totals):
            return 0, totals
        transit = transit_bytes(size, max(sizes))
        uses = np.concatenate([np.sort(layer.uses)[::-1] for layer in self.layers])
        ranks = np.concatenate([np.arange(total) / total for total in totals])  # among equals, layers take turns
        owners = np.repeat(np.arange(len(totals)), totals)[np.lexsort((ranks, -uses))]
        housed = owners[np.array(sizes)[owners].cumsum() <= size - transit]
        return transit, np.bincount(housed, minlength=len(totals)).tolist()

    def _worth_moving(self, counts: list[int]) -> bool:
        """Says whether to move slots between layers.

        That takes seconds, so it must save a tenth of the misses, and those must matter.
        """
        ranked = [np.sort(layer.uses)[::-1] for layer in self.layers]
        now = sum(uses[layer.count :].sum() for uses, layer in zip(ranked, self.layers, strict=True))
        then = sum(uses[count:].sum() for uses, count in zip(ranked, counts, strict=True))
        return bool(now - then > max(0.1 * now, 0.005 * sum(uses.sum() for uses in ranked)))

    def wave_buffers(self, like: Stacks) -> list[WaveBuffer]:
        """Gives the buffers for cold experts, which take turns: some are filled while another is multiplied.

        Each is an allocation of its own. They start as zeros, since an entry that no token chose may be multiplied,
        with a weight of zero.
        """
        if self._waves[0] != layout_of(like):
            self._drop_waves()
            experts = max(2, min(self.transit, MOST_IN_TRANSIT) // expert_bytes(like))
            count = 4 if experts >= 64 else 2
            with torch.inference_mode(False):  # a later step may be outside it
                made = [empty_stacks(like, experts // count, self.device) for _ in range(count)]
                for stack in (stack for stacks in made for stack in stacks.values()):
                    stack.zero_()
                self._waves = layout_of(like), [WaveBuffer(x, experts // count, self.link.mark()) for x in made]
        return self._waves[1]

    def waves_of(self, layer: HotExperts) -> list[tuple[list[int], WaveBuffer, Any]]:
        """Lists the layer's experts that are in buffers or on their way, oldest first, each wave with its arrival."""
        if self._waves_version != self.hot_set.version:  # a merge may have changed them
            self.forget_waves()
        buffers = sorted(self._waves[1], key=lambda buffer: buffer.turn)
        return [(x.holds[1], x, x.holds[2]) for x in buffers if x.holds and x.holds[0] is layer]

    def forget_waves(self) -> None:
        """Waits for the waves that the buffers hold, and forgets them.

        This must come before other uses of the buffers, and before swaps, which reuse the host memory that a copy
        reads.
        """
        for buffer in self._waves[1]:
            if buffer.holds is not None:
                self.link.wait_for(buffer.holds[2])
                buffer.holds = None
        self._waves_version = self.hot_set.version

    def _drop_waves(self) -> None:
        self.link.drain()
        self._waves = None, []

    def pin(self) -> bool:
        """Lets the device read its layers' host memory, if the system allows it."""
        if runtime_of(self.device) is None:
            return False
        memories = {layer.store.memory for layer in self.layers}
        if not self._pinned:  # it may take a minute, and goes on from where a Ctrl-C stopped it
            for memory in memories:
                memory.pin(self.device)
            for layer in self.layers:
                layer.store.note_pinning()
            self.hot_set.stale, self._pinned = True, True
        return not any(memory.refused_to_pin for memory in memories)


@contextmanager
def reporting_host_faults(layers: Sequence[HotExperts]) -> Iterator[None]:
    """Raises a failed host callback after a run of passes. Each pass checks the one before, so none checks the last."""

    def check() -> None:
        checks = {x.budget.link: found for x in layers if (found := x.budget.hot_set.check_host)}
        for link in checks:
            with suppress(RuntimeError):  # sampling from NaN can end a GPU's context
                link.drain()
        for check_host in checks.values():
            check_host()

    try:
        yield
    except Exception:
        try:
            check()
        except MemoryError as cause:
            raise cause from None
        raise
    check()


def transit_bytes(size: int, each: int) -> int:
    """Gives the part of a device's room for experts that goes to experts in transit."""
    return each * max(2, min(size // 8, MOST_IN_TRANSIT) // each)


def free_memory(device: torch.device) -> int | None:
    """Gives the free bytes, with what torch holds unused, or None where the device does not say, as on a CPU."""
    backend: Any = None if device.type == "meta" else torch.get_device_module(device)
    if not hasattr(backend, "mem_get_info"):
        return None
    return backend.mem_get_info(device)[0] + backend.memory_reserved(device) - backend.memory_allocated(device)
