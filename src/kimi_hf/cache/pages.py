"""Cache memory at fixed addresses, which captured steps read: KDA's states and windows by slot, and MLA's in pages.

A step learns its rows' slots, pages and lengths from one small tensor on the device.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .attention_layers import PAGE
from .rollback import KdaInputs

MOST_STEP_TOKENS = 64  # of a row


class CachedState(NamedTuple):
    """The shapes of what a recurrent layer keeps for a row."""

    window: tuple[int, ...]
    state: tuple[int, ...]


class CachedTokens(NamedTuple):
    """The widths of an attention layer's latents and keys, and the tokens that it sees if not all."""

    widths: tuple[int, int]
    window: int | None = None


def ring_size(window: int) -> int:
    """Gives the slots of a sliding window's ring.

    A ring also has room for a step's tokens, so that they can be taken back.
    """
    return window + MOST_STEP_TOKENS


class Context(NamedTuple):
    """What an attention layer reads: [batch, slots, ...], or with `pages`, pools [pages, PAGE, ...]."""

    latents: Tensor
    keys: Tensor
    length: Tensor | None = None  # scalar or [batch]: the slots in use, if not all
    pages: Tensor | None = None  # int32 [batch, pages]

    def visible(self, mask: Tensor | None) -> Tensor | None:
        slots = self.latents.shape[1] * (1 if self.pages is None else self.pages.shape[1])
        return None if mask is None else mask[:, :slots].to(self.latents.device)

    def places(self, chosen: Tensor) -> Tensor:
        """Turns each row's own slots [batch, ...] into places in the flattened pool. -1 stays."""
        assert self.pages is not None
        within = torch.arange(PAGE, dtype=torch.int32, device=chosen.device)
        listed = F.pad((self.pages.unsqueeze(2) * PAGE + within).flatten(1), (1, 0), value=-1)
        return listed.gather(1, (chosen + 1).flatten(1).long()).view(chosen.shape)


@dataclass(frozen=True)
class PoolLayout:
    layers: tuple[tuple[CachedState | CachedTokens, torch.device], ...]
    stream_type: torch.dtype  # of KDA's windows
    compute_type: torch.dtype  # of attention's entries; autocast makes the two differ

    @property
    def devices(self) -> set[torch.device]:
        return {device for _, device in self.layers}

    def is_paged(self, index: int) -> bool:
        return isinstance(cached := self.layers[index][0], CachedTokens) and cached.window is None

    def shapes(self, index: int, slots: int, pages: int) -> list[tuple[tuple[int, ...], torch.dtype]]:
        cached = self.layers[index][0]
        if isinstance(cached, CachedState):
            return [((slots, *cached.window), self.stream_type), ((slots, *cached.state), torch.float32)]
        rows = (pages, PAGE) if cached.window is None else (slots, ring_size(cached.window))
        return [((*rows, width), self.compute_type) for width in cached.widths]

    def nbytes(self, slots: int, pages: int, device: torch.device | None = None) -> int:
        own = (index for index, (_, place) in enumerate(self.layers) if device in (None, place))
        return sum(prod(shape) * dtype.itemsize for index in own for shape, dtype in self.shapes(index, slots, pages))


class Pool:
    """A layer's tensors are made on first use, so that a cache can hand its memory over layer by layer."""

    def __init__(self, layout: PoolLayout, slots: int, pages: int) -> None:
        self.layout, self.slots, self.pages = layout, slots, pages
        self.held: dict[int, list[Tensor]] = {}

    def __getitem__(self, index: int) -> list[Tensor]:
        if index not in self.held:
            device, shapes = self.layout.layers[index][1], self.layout.shapes(index, self.slots, self.pages)
            with torch.inference_mode(False):  # a later step may be outside it
                self.held[index] = [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype in shapes]
        return self.held[index]


def describe_rows(slots: Sequence[int], pages: np.ndarray, past: Sequence[int], tokens: int) -> Tensor:
    """Gives what `PagedStep` takes, on the host, for `tokens` more in rows with these `pages` [rows, width]."""
    positions = np.add.outer(past, np.arange(tokens))
    places = np.take_along_axis(pages, positions // PAGE, 1) * PAGE + positions % PAGE
    return torch.from_numpy(
        np.concatenate([pages.ravel(), positions[:, -1] + 1, slots, places.ravel()], dtype=np.int32)
    )


class PagedStep:
    """What the layers on one device take as their cache, for one step.

    With `recorded`, the step is tentative: KDA leaves its inputs there, and its states as they were.
    """

    def __init__(
        self, pool: Pool, described: Tensor, rows: int, tokens: int, recorded: dict[int, KdaInputs] | None
    ) -> None:
        self.pool, self.tokens, self.recorded = pool, tokens, recorded
        sizes = [len(described) - rows * (2 + tokens), rows, rows, rows * tokens]
        pages, self.lengths, self.slots, self._places = described.split(sizes)
        self.pages = pages.view(rows, -1)

    @cached_property
    def places(self) -> Tensor:
        return self._places.long()

    def ring_places(self, size: int) -> Tensor:
        positions = self.lengths.unsqueeze(1) + torch.arange(-self.tokens, 0, device=self.slots.device)
        return (self.slots.unsqueeze(1) * size + positions % size).flatten()


class PagedLayerCache:
    """One layer's part of a `PagedStep`, with the methods of `LayerCache` that a step calls."""

    def __init__(self, step: PagedStep, index: int) -> None:
        self._step, self._index, self._tensors = step, index, step.pool[index]
        cached = step.pool.layout.layers[index][0]
        self.is_sliding = isinstance(cached, CachedTokens) and cached.window is not None

    def append(self, latents: Tensor, shared_keys: Tensor) -> Context:
        step, pools = self._step, self._tensors
        places = step.ring_places(pools[0].shape[1]) if self.is_sliding else step.places
        for pool, new in zip(pools, (latents, shared_keys), strict=True):
            pool.flatten(0, 1).index_copy_(0, places, new.flatten(0, 1).to(pool.dtype))
        if self.is_sliding:
            return Context(pools[0].index_select(0, step.slots), pools[1].index_select(0, step.slots))
        return Context(pools[0], pools[1], step.lengths, step.pages)

    def advance(self, x: Tensor, window: tuple[int, ...], state: tuple[int, ...]) -> bool:
        return True

    def step(self, inputs: KdaInputs) -> Tensor:
        step, (window, state) = self._step, self._tensors
        if step.recorded is None:
            return inputs.run(window, state, step.slots)
        step.recorded[self._index] = inputs
        return inputs.run(window.index_select(0, step.slots), state.index_select(0, step.slots))
