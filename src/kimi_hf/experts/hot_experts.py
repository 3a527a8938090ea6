"""One layer's experts on its device: their slots, and how experts get into and out of them."""

import uuid
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from .hot_set import COLD
from .link import Upload
from .spec import Entry, Parts, Stacks, as_parts, empty_stacks, entries_of
from .store import ExpertStore, entry_offsets

if TYPE_CHECKING:
    from .memory_budget import ExpertMemoryBudget


class HotExperts:
    """The experts of one layer that are in slots on the device. The store has all the others."""

    def __init__(self, store: ExpertStore, budget: "ExpertMemoryBudget", share: float = 1.0, ranks: int = 1) -> None:
        """The store's experts are a `share` of the layer's, which so many `ranks` divide."""
        self.store, self.budget, self.share, self.ranks = store, budget, share, ranks
        self.like = store.like  # the stacks' shapes and types, on the meta device
        self.index = 0  # among its device's layers, whose `HotSet` holds the next two
        self.slot_of = np.full(store.count, COLD, np.int32)
        self.uses = np.zeros(store.count, np.float32)
        self.chosen: Tensor | None = None  # in this pass, if the host has not seen the routing
        self.routes: dict[Any, Any] = {}  # for each shape of step
        self.shared = False
        self.edition = uuid.uuid4()  # stands for the experts' values
        self.stacks: Stacks = {}
        self.count = 0  # of slots
        self.addressing = self._addressing({})

    def __deepcopy__(self, memo: Any) -> "HotExperts":
        self.shared = True  # a copy of the model has the same experts, until one of the two changes them
        return self

    @property
    def no_slot(self) -> int:
        """Gives the number after the stacks' last entry, which the device's table gives a cold expert."""
        return next((x.shape[0] for x in self.stacks.values()), 0)

    def _addressing(self, stacks: Stacks) -> tuple[list[int], ...]:
        """Gives each stack's address, the bytes of its entries, and an entry's place in a host buffer."""
        steps = [x.stride(0) * x.element_size() for x in stacks.values()]
        return [x.data_ptr() for x in stacks.values()], steps, entry_offsets(self.like)[:-1]

    def entry(self, slot: int) -> Entry:
        return {name: stack[slot] for name, stack in self.stacks.items()}

    def empty_slots(self) -> list[int]:
        empty = np.ones(self.count, bool)
        empty[self.slot_of[self.slot_of >= 0]] = False
        return np.flatnonzero(empty).tolist()

    def read(self, expert: int) -> Parts:
        """Gives views of an expert, wherever it is. They hold until the next pass."""
        self.budget.link.drain()
        return as_parts(self.entry(slot)) if (slot := int(self.slot_of[expert])) >= 0 else self.store.read(expert)

    def arrival(self, target: Entry, expert: int) -> Upload:
        return Upload(self.like, target, self.store.read(expert), self.store.is_pinned(expert))

    def upload(self, stacks: Stacks, experts: Sequence[int], after: Any) -> Any:
        """Copies cold experts into the first entries of `stacks`. It starts `after` an event, and gives another."""
        link, store = self.budget.link, self.store
        if link.takes_whole(self.like) and store.mapped_at[experts].all():
            return link.upload_whole(self.like, stacks, [store.buffers[x].memory for x in experts], after)
        entries = ({name: stack[slot] for name, stack in stacks.items()} for slot in range(len(experts)))
        return link.upload(map(self.arrival, entries, experts), after, urgent=True)

    def place(self, expert: int, slot: int) -> None:
        self.budget.hot_set.changed.add((self.index, expert))
        self.slot_of[expert] = slot
        if slot >= 0:
            self.store.release(expert)

    def ranked(self, hot: bool) -> list[int]:
        """Lists the hot or the cold experts, the most used first."""
        experts = np.flatnonzero((self.slot_of >= 0) == hot)
        return experts[np.argsort(-self.uses[experts], kind="stable")].tolist()

    def resize(self, count: int) -> None:
        """Keeps or brings in the most used experts. Wherever this fails, each expert is still somewhere."""
        if count == self.count:
            return
        self.budget.hot_set.settle()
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
        incoming, link = self.ranked(hot=False)[: count - len(kept)], self.budget.link
        stacks = self._new_slots(count)
        for expert in leaving:  # an interrupted swap may have left it half of a buffer's records
            self.store.release(expert)
        self.store.keep(leaving, lambda expert: as_parts(self.entry(int(self.slot_of[expert]))))
        try:
            sources = torch.from_numpy(self.slot_of[kept]).long().to(link.device)
            for name, stack in stacks.items() if kept else ():
                old, new = (x if x.is_contiguous() else x.mT for x in (self.stacks[name], stack))  # as they lie
                torch.index_select(old, 0, sources, out=new[: len(kept)])
            if incoming:
                self.upload({name: stack[len(kept) :] for name, stack in stacks.items()}, incoming, link.mark())
        finally:
            link.drain()
        self._house(stacks, kept + incoming)

    def _new_slots(self, count: int) -> Stacks:
        self.budget.release_cached()
        return empty_stacks(self.like, count, self.budget.device) if count else {}

    def _house(self, stacks: Stacks, experts: list[int]) -> None:
        """Makes `stacks` the slots. They hold these experts, in order."""
        self.budget.hot_set.moved()
        slot_of = np.full_like(self.slot_of, COLD)
        slot_of[experts] = np.arange(len(experts))
        housed = stacks, len(experts), self._addressing(stacks), slot_of
        self.stacks, self.count, self.addressing, self.slot_of[:] = housed  # with no call between, for a Ctrl-C
        for expert in experts:
            self.store.release(expert)

    @torch.inference_mode(False)
    def fill(self, count: int, runs: Iterable[tuple[range, Stacks]]) -> None:
        """Takes all experts from runs that are on the device: the first `count` into slots, the rest to the host."""
        stacks = self._new_slots(count)
        self.store.reserve(self.store.count - count)
        for experts, given in runs:
            hot = len(range(experts.start, min(experts.stop, count)))
            for name, stack in stacks.items():
                stack[experts.start : experts.start + hot] = given[name][:hot]
            entries = dict(zip(experts[hot:], entries_of({name: x[hot:] for name, x in given.items()}), strict=True))
            self.store.keep(list(entries), lambda expert, entries=entries: as_parts(entries[expert]))  # type: ignore[misc]
        self._house(stacks, list(range(count)))

    def writable_entries(self) -> list[Entry]:
        """Gives each expert's tensors, to be changed in place. Experts that were only in files get host memory."""
        self.budget.hot_set.settle()
        self.budget.hot_set.moved()
        self.store.keep(self.ranked(hot=False), self.store.read, required=True)
        self.store.read_file, self.store.place, self.edition = None, "cpu", uuid.uuid4()
        slots = entries_of(self.stacks)
        for expert in self.ranked(hot=True):
            self.store.release(expert)
        return [slots[slot] if slot >= 0 else self.store.buffers[at].entry for at, slot in enumerate(self.slot_of)]
