"""Which of a layer's experts are on its device. They follow use, by counts alone, so no choice depends on timing."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from .spec import Entry, Parts, Stacks, as_parts, empty_stacks, entries_of
from .store import ExpertStore, Room

if TYPE_CHECKING:
    from .device_room import DeviceRoom

_HALF_LIFE = 256  # tokens, of an expert's count of uses
_LEAD = 1.2  # standard deviations by which a count must lead to win a slot
_UNEVEN = 1.3  # times the variance that chance gives the counts. Below that, swaps would cost and gain nothing.


@dataclass
class Swap:
    """A cold expert on its way into a hot one's slot. Neither is needed before their layer's next call.

    Each stage can be repeated, so a swap that was interrupted is simply finished later.
    """

    layer: "HotExperts"
    incoming: int
    outgoing: int
    source: int  # the outgoing expert's slot
    target: int  # the incoming one's
    # The outgoing expert returns straight to a pinned room, or through a buffer. With neither, its file will do.
    room: Room | None = None
    buffer: Entry | None = None
    saved: Any = None  # events
    arrived: Any = None

    def start(self) -> None:
        layer, link = self.layer, self.layer.room.link
        if self.saved is None:
            unused, home = link.mark(), self.buffer if self.room is None else self.room.entry
            self.saved = unused if home is None else link.download(home, layer.entry(self.source), unused)
        if self.arrived is None:
            self.arrived = layer.upload([(layer.entry(self.target), self.incoming)], self.saved, urgent=False)

    def finish(self) -> None:
        self.start()
        self.arrived.synchronize()
        layer, buffer = self.layer, self.buffer
        layer.place(self.incoming, self.target)
        if self.room is not None:
            layer.store.rooms[self.outgoing] = self.room
        elif buffer is not None:
            layer.store.keep([self.outgoing], lambda _: as_parts(buffer))
        layer.place(self.outgoing, -1)


class HotExperts:
    """One layer's slots on its device. Every slot holds an expert, and the store has the others."""

    def __init__(self, store: ExpertStore, room: "DeviceRoom", first: int = 0, share: float = 1.0) -> None:
        """`first` is the checkpoint's number for expert 0, and these are `share` of the layer's experts."""
        self.store, self.room, self.first, self.share = store, room, first, share
        self.like = store.like  # the stacks' shapes and types, on the meta device
        self.slot_of = np.full(store.count, -1, np.int32)  # -1 for a cold expert
        self.uses = np.zeros(store.count)
        self._chance = 0.0  # the variance that `uses` would have if all experts were equally likely
        self.stacks: Stacks = {}
        self.version = 0  # of the addresses of `stacks` and the table, which captured graphs hold
        self.moves = 0  # of experts into and out of slots, so far
        self.still = self.shared = False
        self.hits = self.misses = 0
        self._table: Tensor | None = None
        self._stale = True

    def __deepcopy__(self, memo: Any) -> "HotExperts":
        self.shared = True  # a copy of the model has the same experts, until one of the two changes them
        return self

    @property
    def count(self) -> int:
        return int((self.slot_of >= 0).sum())

    def entry(self, slot: int) -> Entry:
        return {name: stack[slot] for name, stack in self.stacks.items()}

    def read(self, expert: int) -> Parts:
        """Views of it, wherever it is. They hold until the next call of any layer."""
        self.room.finish_swaps(self)
        return as_parts(self.entry(slot)) if (slot := int(self.slot_of[expert])) >= 0 else self.store.read(expert)

    def upload(self, targets: Iterable[tuple[Entry, int]], after: Any, urgent: bool = True) -> Any:
        copies = [(target, self.store.read(expert), self.store.is_pinned(expert)) for target, expert in targets]
        return self.room.link.upload(self.like, copies, after, urgent)

    def place(self, expert: int, slot: int) -> None:
        self._stale, self.moves = True, self.moves + 1
        self.slot_of[expert] = slot
        if slot >= 0:
            self.store.release(expert)

    def table(self) -> Tensor:
        """On the device: each expert's slot, or for a cold one the number of slots. One entry more is for no expert."""
        if self._table is None:
            with torch.inference_mode(False):
                self._table = torch.empty(self.store.count + 1, dtype=torch.int32, device=self.room.device)
        return self._table

    def refresh(self) -> None:
        """Before the layer's work is queued."""
        self.room.link.enter()
        self.room.finish_swaps(self)
        if self._stale and self.stacks:
            slots = np.append(self.slot_of, np.int32(-1))
            slots[slots < 0] = len(next(iter(self.stacks.values())))
            self.table().copy_(self.room.link.send(torch.from_numpy(slots)))
            self._stale = False

    def follow_use(self, rows: np.ndarray, tokens: int) -> None:
        """Counts each expert's `rows` in a call, and starts the swaps that they call for. The call's work is queued."""
        cold, total = self.slot_of < 0, int(rows.sum())
        missed = int(rows @ cold)
        self.hits, self.misses = self.hits + total - missed, self.misses + missed
        decay = 0.5 ** (1 / _HALF_LIFE)
        kept, weight = decay**tokens, (1 - decay**tokens) / (1 - decay) / tokens
        self.uses = kept * self.uses + weight * rows
        self._chance = kept**2 * self._chance + weight**2 * total / len(rows)
        variance = self.uses @ self.uses / len(rows) - (self.uses.sum() / len(rows)) ** 2  # `var` takes far longer
        if self.still or not self.stacks or variance < _UNEVEN * self._chance:
            return
        waiting, holding = np.where(cold, self.uses, -1.0), np.where(cold, np.inf, self.uses)
        for _ in range(self.room.swaps_at_once):
            incoming, outgoing = int(waiting.argmax()), int(holding.argmin())
            if not waiting[incoming] - holding[outgoing] > _LEAD * abs(waiting[incoming] + holding[outgoing]) ** 0.5:
                break
            self.room.start_swap(
                self, incoming, outgoing, int(self.slot_of[outgoing]), self.slot_for(incoming, outgoing)
            )
            waiting[incoming], holding[outgoing] = -1.0, np.inf

    def slot_for(self, incoming: int, outgoing: int) -> int:
        return int(self.slot_of[outgoing])

    def ranked(self, hot: bool) -> list[int]:
        """The hot or the cold experts, the most used first."""
        experts = np.flatnonzero((self.slot_of >= 0) == hot)
        return experts[np.argsort(-self.uses[experts], kind="stable")].tolist()

    def resize(self, count: int) -> None:
        """Keeps or brings in the most used experts. Wherever this fails, each expert is still somewhere."""
        if count == self.count:
            return
        self.room.finish_swaps()
        self.room.link.drain()
        try:
            self._reallocate(count)
        except torch.OutOfMemoryError:
            if not self.stacks:
                raise
        if self.count != count:  # there was no room for the old slots beside the new ones
            self._reallocate(0)
            self._reallocate(count)

    @torch.inference_mode(False)  # a later step may be outside it
    def _reallocate(self, count: int) -> None:
        kept, leaving = (hot := self.ranked(hot=True))[:count], hot[count:]
        incoming, link = self.ranked(hot=False)[: count - len(kept)], self.room.link
        stacks = empty_stacks(self.like, count, link.device) if count else {}
        self.store.keep(leaving, self.read)
        try:
            sources = torch.from_numpy(self.slot_of[kept]).long().to(link.device)
            for name, stack in stacks.items() if kept else ():
                old, new = (x if x.is_contiguous() else x.mT for x in (self.stacks[name], stack))  # as they lie
                torch.index_select(old, 0, sources, out=new[: len(kept)])
            for slot, expert in enumerate(incoming, len(kept)):  # one at a time, since a file's parts may be copies
                self.upload([({name: stack[slot] for name, stack in stacks.items()}, expert)], link.mark())
        finally:
            link.drain()
        slot_of = np.full_like(self.slot_of, -1)
        slot_of[kept + incoming] = np.arange(count)
        vars(self).update(stacks=stacks, slot_of=slot_of, version=self.version + 1, _table=None, _stale=True)
        for expert in incoming:
            self.store.release(expert)

    def writable_entries(self) -> list[Entry]:
        """Each expert's tensors, to be changed in place. Those that were only in their files get host memory."""
        self.room.finish_swaps()
        self.room.link.drain()
        self.store.keep(self.ranked(hot=False), self.store.read, required=True)
        self.store.read_file, self.store.place = None, "cpu"
        slots = entries_of(self.stacks)
        for expert in self.ranked(hot=True):
            self.store.release(expert)
        return [slots[slot] if slot >= 0 else self.store.rooms[at].entry for at, slot in enumerate(self.slot_of)]


@contextmanager
def holding_still(layers: Iterable[HotExperts]) -> Iterator[None]:
    """No swap starts meanwhile."""
    layers = list(layers)
    try:
        for layer in layers:
            layer.still = True
        yield
    finally:
        for layer in layers:
            layer.still = False
