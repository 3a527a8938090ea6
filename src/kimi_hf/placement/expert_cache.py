"""A bounded pool of slots on each device, which its offloaded layers share. The most used experts stay in it."""

import heapq
import threading
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from .expert_store import ExpertStore, Stacks, expert_bytes
from .expert_transfers import StreamedTransfers, Transfers, has_streams

_LARGEST_WAVE = 32  # so that a long prompt, which routes to every expert, passes through few of the slots
_HALF_LIFE = 4096  # of an expert's count of uses, in calls of a layer

_Key = tuple[ExpertStore, int]


class Slots:
    def __init__(self, like: Stacks, count: int, device: torch.device, keeps: bool) -> None:
        with torch.inference_mode(False):  # a later step may be outside it
            self.stacks = {name: x.new_empty(count, *x.shape[1:], device=device) for name, x in like.items()}
        self.count, self.keeps = count, keeps
        self.hits = self.misses = 0
        # The only record of what the slots hold. An expert leaves it before its slot is written, and enters it
        # afterwards, so that it is true wherever a step is interrupted.
        self.held: dict[_Key, int] = {}
        self._uses: Counter[_Key] = Counter()
        self._calls = 0
        self._transfers = StreamedTransfers(self.stacks, device) if has_streams(device) else Transfers(self.stacks)

    def waves(self, store: ExpertStore, experts: Sequence[int]) -> Iterator[dict[int, int]]:
        """Bring `experts` in, as many at a time as fit, and give the slot of each.

        Queue a wave's work before asking for the next, which is then copied while that work runs.
        """
        if not self.keeps:
            self.held.clear()
        self._count_uses(store, experts)
        experts = sorted(experts, key=lambda expert: (store, expert) not in self.held)  # before they can be evicted
        size = self.count if len(experts) <= self.count else min(self.count // 2, _LARGEST_WAVE)
        self._transfers.begin()
        wave: dict[int, int] = {}
        for start in range(0, len(experts), size):
            try:
                wave = self._fetch(store, experts[start : start + size], busy=wave.values())
            finally:  # even if interrupted, or freed slots could be handed out with a copy still on its way
                self._transfers.meet()
            yield wave

    def _fetch(self, store: ExpertStore, experts: Sequence[int], busy: Collection[int]) -> dict[int, int]:
        found = {expert: self.held[store, expert] for expert in experts if (store, expert) in self.held}
        missing = [expert for expert in experts if expert not in found]
        fetched = dict(zip(missing, self._vacate(len(missing), {*busy, *found.values()}), strict=True))
        self._transfers.copy(store, fetched)
        self.held.update({(store, expert): slot for expert, slot in fetched.items()})
        self.hits += len(found)
        self.misses += len(fetched)
        return found | fetched

    def _vacate(self, count: int, spared: set[int]) -> list[int]:
        """Evicts the least used. Layers take turns, so the least recently used would be those needed next."""
        empty = sorted(set(range(self.count)).difference(self.held.values(), spared))[:count]
        candidates = (key for key, slot in self.held.items() if slot not in spared)
        coldest = heapq.nsmallest(count - len(empty), candidates, key=self._uses.__getitem__)
        return empty + [self.held.pop(key) for key in coldest]

    def _count_uses(self, store: ExpertStore, experts: Sequence[int]) -> None:
        self._calls += 1
        if self._calls % _HALF_LIFE == 0:
            self._uses = Counter({key: uses // 2 for key, uses in self._uses.items() if uses > 1})
        self._uses.update((store, expert) for expert in experts)


class ExpertCache:
    """One per model. It takes at most `size` bytes on each device, from the first step that runs there."""

    def __init__(self, size: int, keeps: bool = True) -> None:
        self.size, self.keeps = size, keeps
        self.experts = 0  # in all the layers that use it; more slots than that would stay empty
        self.slots: dict[torch.device, Slots] = {}
        self._locks: dict[torch.device, threading.Lock] = {}

    @contextmanager
    def reserve(self, like: Stacks, device: torch.device) -> Iterator[Slots]:
        """The device's slots, in the shapes and types of `like`, for this thread alone."""
        with self._locks.setdefault(device, threading.Lock()):
            slots = self.slots.get(device)
            if slots is None or _layout(slots.stacks) != _layout(like):
                slots = self.slots.pop(device, None)
                del slots  # the old slots go before the new ones come
                count = max(2, min(self.size // expert_bytes(like), self.experts))
                slots = self.slots[device] = Slots(like, count, device, self.keeps)
            yield slots

    def __deepcopy__(self, memo: Any) -> "ExpertCache":
        return self  # a copy of the model has the same stores


def _layout(stacks: Stacks) -> list[tuple[str, torch.Size, torch.dtype]]:
    return [(name, stack.shape[1:], stack.dtype) for name, stack in stacks.items()]
