"""Rows of any lengths in one pool. Each has a slot, and takes pages as it grows."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from .attention_layers import PAGE
from .pages import CachedState, Pool, describe_rows
from .row_states import Entries, RowState


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


@dataclass(eq=False)
class Seat:
    slot: int
    pages: list[int] = field(default_factory=list)
    length: int = 0


class PagedRows:
    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.filler = Seat(0, [0])  # for the rows that fill a step up to a captured size
        self.free_slots, self.free_pages = list(range(1, pool.slots)), list(range(1, pool.pages))

    @property
    def is_empty(self) -> bool:
        return len(self.free_slots) == self.pool.slots - 1

    def grow(self, slots: int, pages: int) -> None:
        """Enlarges the pool a layer at a time. After an error, the layers that were moved merely have room to spare."""
        pool = self.pool
        for index in list(pool.held):
            larger = Pool(pool.layout, slots, pages)[index]
            for new, old in zip(larger, pool[index], strict=True):
                new[: len(old)] = old[: len(new)]
            pool.held[index] = larger
        self.free_slots += range(pool.slots, slots)
        self.free_pages += range(pool.pages, pages)
        pool.slots, pool.pages = slots, pages

    def extend(self, seats: Iterable[Seat], tokens: int) -> None:
        """Gives each seat zeroed pages for so many tokens more. A NaN would spoil a sum that gives it no weight."""
        taken = []
        for seat in seats:
            while len(seat.pages) < pages_for(seat.length + tokens):
                taken.append(self.free_pages.pop())
                seat.pages.append(taken[-1])
        for tensors, pages in self._by_page(taken) if taken else ():
            for x in tensors:
                x.index_fill_(0, pages, 0)

    def add(self, row: RowState) -> Seat:
        seat = Seat(self.free_slots.pop())
        try:
            self.extend([seat], row.length)
            seat.length = row.length
            for (tensors, places), given in zip(self._by_token(seat, 0, row.length), row.tokens.values(), strict=True):
                for x, new in zip(tensors, given, strict=True):
                    x.flatten(0, 1).index_copy_(0, places, new.to(x))
            for index, given in row.states.items():
                for x, new in zip(self.pool[index], given, strict=True):
                    if isinstance(self.pool.layout.layers[index][0], CachedState):
                        x[seat.slot].copy_(new)
                    else:
                        x[seat.slot].zero_().index_copy_(0, _ring_places(seat, len(new), x), new.to(x))
        except BaseException:
            self.remove(seat)
            raise
        return seat

    def remove(self, seat: Seat) -> None:
        self.free_slots.append(seat.slot)
        self.free_pages += seat.pages

    def tokens(self, seat: Seat, start: int, end: int) -> Entries:
        """Gives copies, in host memory, of a row's cached tokens from `start` to `end`."""
        layers = zip(self._paged_layers(), self._by_token(seat, start, end), strict=True)
        return {
            index: [x.flatten(0, 1).index_select(0, places).cpu() for x in pair] for index, (pair, places) in layers
        }

    def states(self, seat: Seat) -> Entries:
        found: Entries = {}
        for index, (cached, _) in enumerate(self.pool.layout.layers):
            if isinstance(cached, CachedState):
                found[index] = [x[seat.slot] for x in self.pool[index]]
            elif cached.window is not None:
                count = min(seat.length, cached.window - 1)
                found[index] = [x[seat.slot].index_select(0, _ring_places(seat, count, x)) for x in self.pool[index]]
        return found

    def _paged_layers(self) -> list[int]:
        return [index for index in range(len(self.pool.layout.layers)) if self.pool.layout.is_paged(index)]

    def _by_page(self, indices: Sequence[int] | np.ndarray) -> Iterable[tuple[list[Tensor], Tensor]]:
        """Gives each paged layer's tensors, with the `indices` on its device."""
        layers, listed = self.pool.layout.layers, torch.as_tensor(indices, device="cpu")
        moved = {device: listed.to(device) for device in self.pool.layout.devices}
        return ((self.pool[index], moved[layers[index][1]]) for index in self._paged_layers())

    def _by_token(self, seat: Seat, start: int, end: int) -> Iterable[tuple[list[Tensor], Tensor]]:
        positions = np.arange(start, end)
        return self._by_page(np.array(seat.pages)[positions // PAGE] * PAGE + positions % PAGE)


def _ring_places(seat: Seat, count: int, rings: Tensor) -> Tensor:
    """Says where a sliding layer has a row's latest tokens."""
    return torch.arange(seat.length - count, seat.length, device=rings.device) % rings.shape[1]


class RowStep(Cache):
    """Stands for the cache in one step of some rows, each of which has pages for its `tokens`.

    A step of several tokens is tentative, and `commit` must follow it.
    """

    commit: Callable[[Sequence[int]], None]  # enters the first so many tokens of each row into KDA's states

    def __init__(self, pool: Pool, seats: Sequence[Seat], tokens: int, real: Tensor | None) -> None:
        super().__init__(layers=[])
        self.pool, self.seats, self.tokens, self.real = pool, seats, tokens, real

    def get_seq_length(self, *_: int) -> Tensor:
        """Gives each row's length, as [rows, 1]."""
        return torch.tensor([[seat.length] for seat in self.seats], device="cpu")

    def get_max_length(self, *_: int) -> int:
        return 0  # it takes no memory beyond the pool's

    def describe(self, width: int) -> Tensor:
        """Describes the rows to a `PagedStep`.

        A row's list of pages is filled up with its own first one, since another's may hold NaNs.
        """
        pages = np.empty((len(self.seats), width), np.int32)
        for listed, seat in zip(pages, self.seats, strict=True):
            listed[:], listed[: len(seat.pages)] = seat.pages[0], seat.pages
        slots, past = [seat.slot for seat in self.seats], [seat.length for seat in self.seats]
        return describe_rows(slots, pages, past, self.tokens)

    def states(self, tokens: int, layers: Iterable[int]) -> list[Tensor]:
        """Gives views of all that a step of so many tokens changes in these layers."""
        seats = dict.fromkeys(self.seats)
        slots = [seat.slot for seat in seats]
        pages = [page for x in seats for page in x.pages[x.length // PAGE : pages_for(x.length + tokens)]]
        return [
            x[place]
            for index in layers
            for place in (pages if self.pool.layout.is_paged(index) else slots)
            for x in self.pool[index]
        ]
