"""Moves a user's cache into a pool for the steps of one `generate`, and back.

Meanwhile its layers are stand-ins, which count, crop and reorder. Any other use of one moves the cache back first.
"""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import STATIC_LAYER_TYPE_MAPPING, DynamicSlidingWindowLayer, StaticLayer

from .attention_layers import PAGE, GrowingLayer, RingLayer
from .pages import CachedState, Pool, describe_rows
from .rollback import ReplayingLayer

_PAGED = GrowingLayer, StaticLayer, STATIC_LAYER_TYPE_MAPPING["indexed_attention"]
_WINDOWS = DynamicSlidingWindowLayer, RingLayer
# What a stand-in leaves to the layer that it stands for, whose tensors these do not touch.
_PASSED_ON = ("get_max_length", "is_sliding", "is_croppable", "activate_past_recording", "recurrent_states_to_keep")


def fits_a_pool(cache: Cache, layers: Any) -> bool:
    """Says whether we know the cache's layers, and they are of the kinds that a `PoolLayout`'s `layers` call for."""

    def kinds(cached: Any) -> tuple[type, ...]:
        if isinstance(cached, CachedState):
            return (ReplayingLayer,)
        return _PAGED if cached.window is None else _WINDOWS

    known = all(type(layer) in kinds(cached) for layer, (cached, _) in zip(cache.layers, layers, strict=False))
    return known and len(cache.layers) == len(layers) and not cache.offloading


class PooledCache:
    """Row `n` has slot `n`, and the `n`-th of equal runs of the pool's pages."""

    def __init__(self, cache: Cache, pool: Pool, rows: int, length: int, takes_over: bool) -> None:
        """If it `takes_over`, the pool and the cache never hold a layer's tokens at once, and the pool ends empty."""
        self.cache, self.pool, self.rows, self.length, self._takes_over = cache, pool, rows, length, takes_over
        self.pages = np.arange(pool.pages // rows * rows).reshape(rows, -1)
        self.layers: list[Any] = list(cache.layers)
        self.tentative = 0  # tokens that have not entered KDA's states
        self.commit: Callable[[int], object] = lambda _: None  # enters the first so many of them
        self.in_a_step = self.released = False
        self._unchanged = length  # tokens that the cache's own attention layers have too
        held = {len(x) for layer in self.layers for x in _own_tensors(layer)}
        if length and held != {rows}:
            raise ValueError(f"The cache holds {max(held)} rows, but the input has {rows}")
        cache.layers[:] = [PooledLayer(self, index) for index in range(len(self.layers))]
        self._moved = 0  # layers; after an error only those are moved back
        try:
            for index, layer in enumerate(self.layers):
                self._move_in(layer, self._views(index))
                self._moved += 1
                if takes_over and type(layer) is GrowingLayer:
                    layer.reset()
        except BaseException:
            self.release()
            raise

    @property
    def capacity(self) -> int:
        return self.pages.shape[1] * PAGE

    def describe(self, tokens: int) -> Tensor:
        return describe_rows(range(self.rows), self.pages, [self.length] * self.rows, tokens)

    def states(self, tokens: int, layers: Iterable[int]) -> list[Tensor]:
        """Gives views of all that a step of so many tokens changes in these layers."""
        return [
            x[:, self.length : self.length + tokens] if type(self.layers[index]) in _PAGED else x
            for index in layers
            for x in self._views(index)
        ]

    def crop(self, tokens_to_remove: int) -> None:
        if not -self.removable <= tokens_to_remove <= 0:
            raise ValueError(f"`crop` takes {-self.removable} to 0 here, not {tokens_to_remove}")
        kept, self.tentative = self.tentative + tokens_to_remove, 0
        if kept > 0:
            self.in_a_step = True
            self.commit(kept)
            self.in_a_step = False
        self.length += tokens_to_remove
        self._unchanged = min(self._unchanged, self.length)

    @property
    def removable(self) -> int:
        return self.length if all(type(x) in _PAGED for x in self.layers) else self.tentative

    def reorder(self, order: Tensor) -> None:
        self.crop(0)
        self._unchanged = 0
        for index, layer in enumerate(self.layers):
            if _recurs(layer):
                layer.snapshots = {}
            for x in self._views(index):
                used = x[:, : self.length] if type(layer) in _PAGED else x
                used.copy_(used.index_select(0, order.to(x.device)))

    def snapshot(self) -> None:
        for index, layer in enumerate(self.layers):
            if _recurs(layer):
                layer.snapshot(self.length, self._views(index))

    def release(self, kept: bool = True) -> None:
        """Gives the cache its own layers again, and if it will be `kept`, all that the steps have added."""
        if self.released:
            return
        self.crop(0)
        self.released, self.cache.layers[:] = True, self.layers
        with torch.no_grad():
            for index, layer in enumerate(self.layers[: self._moved]):
                if kept:
                    self._move_out(layer, self._views(index))
                if self._takes_over:
                    del self.pool.held[index]
        if self.in_a_step and (first := next(filter(_recurs, self.layers), None)) is not None:
            first.cumulative_length_linear.add_(1)  # some states are a step ahead, which unequal lengths show

    def _views(self, index: int) -> list[Tensor]:
        """Gives a layer's tensors in the pool, [rows, ...]."""
        if type(self.layers[index]) in _PAGED:
            return [x[: self.pages.size].view(self.rows, self.capacity, -1) for x in self.pool[index]]
        return [x[: self.rows] for x in self.pool[index]]

    def _window(self, layer: Any, ring: Tensor) -> Tensor:
        """Gives the positions of the tokens that a sliding layer must keep."""
        return torch.arange(max(0, self.length + 1 - layer.get_max_length()), self.length, device=ring.device)

    @torch.no_grad()
    def _move_in(self, layer: Any, views: list[Tensor]) -> None:
        """Copies a layer's tensors into the pool.

        What an earlier cache left is cleared, since a NaN there would spoil even a sum that gives it no weight.
        """
        owned = _own_tensors(layer) if self.length else []
        for view in views:
            view[:, self.length if type(layer) in _PAGED else 0 :].zero_()
        for view, own in zip(views, owned, strict=False):
            if _recurs(layer):
                view.copy_(own)
            elif type(layer) in _WINDOWS:
                places = self._window(layer, view)
                kept = places % own.shape[2] if type(layer) is RingLayer else places + (own.shape[2] - self.length)
                view.index_copy_(1, places % view.shape[1], own[:, 0].index_select(1, kept).to(view.dtype))
            else:
                view[:, : self.length] = own[:, 0, : self.length]

    def _move_out(self, layer: Any, views: list[Tensor]) -> None:
        if not self.length:
            return
        if _recurs(layer):
            layer.hold(*views, self.length)
        elif type(layer) in _WINDOWS:
            places = self._window(layer, views[0])
            latest = [view.index_select(1, places % view.shape[1]).unsqueeze(1) for view in views]
            if not layer.is_initialized:
                layer.lazy_initialization(*latest)
            if type(layer) is RingLayer:
                for own, new in zip(_own_tensors(layer), latest, strict=True):
                    own.index_copy_(2, places % own.shape[2], new.to(own.dtype))
                layer.cumulative_length.fill_(self.length)
            else:
                layer.keys, layer.values, layer.cumulative_length = *latest, self.length
        else:
            start = min(self._unchanged, held := int(layer.get_seq_length()))
            if held > start:
                layer.crop(start - held)
            layer.update(*(view[:, None, start : self.length] for view in views))


def _recurs(layer: Any) -> bool:
    return type(layer) is ReplayingLayer


def _own_tensors(layer: Any) -> list[Tensor]:
    tensors = (layer.conv_states[0], layer.recurrent_states[0]) if _recurs(layer) else (layer.keys, layer.values)
    return [x for x in tensors if x is not None]


class PooledLayer:
    """Stands for a layer of a cache that is in a pool. A cache calls each layer in turn, so the first acts for all."""

    is_compileable = False

    def __init__(self, pooled: PooledCache, index: int) -> None:
        self.pooled, self._index = pooled, index

    @property
    def record_past(self) -> bool:
        return getattr(self.pooled.layers[self._index], "record_past", False)

    def get_seq_length(self) -> int:
        return self.pooled.length

    def crop(self, tokens_to_remove: int) -> None:
        if not self._index:
            self.pooled.crop(tokens_to_remove)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if not self._index:
            self.pooled.reorder(beam_idx)

    def __getattr__(self, name: str) -> Any:
        layer = self.pooled.layers[self._index]
        if name not in _PASSED_ON and hasattr(layer, name):
            self.pooled.release()
        return getattr(layer, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Moves the cache out of the pool, so that a copy of the stand-in is a copy of the layer itself."""
        self.pooled.release()
        return copy.copy, (self.pooled.layers[self._index],)


def pooled_of(cache: Cache) -> PooledCache | None:
    return cache.layers[0].pooled if cache.layers and type(cache.layers[0]) is PooledLayer else None
