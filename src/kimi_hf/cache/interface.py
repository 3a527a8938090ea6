"""All that a layer, a decoder or `generate` may ask of the cache. Behind it is transformers' dynamic or static one."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, DynamicLayer, PreTrainedConfig
from transformers.cache_utils import (
    DYNAMIC_LAYER_TYPE_MAPPING,
    LinearAttentionLayer,
    StaticLayer,
    StaticSlidingWindowLayer,
)

from .attention_layers import GrowingLayer, RingLayer
from .pages import Context, PagedLayerCache, PagedStep
from .pooled import PooledLayer, pooled_of
from .rollback import KdaInputs, ReplayingLayer

_OWN_LAYERS: dict[type, Any] = {
    DynamicLayer: GrowingLayer,
    DYNAMIC_LAYER_TYPE_MAPPING["indexed_attention"]: GrowingLayer,  # our indexers keep their keys with the others
    LinearAttentionLayer: ReplayingLayer,
    StaticSlidingWindowLayer: RingLayer,
}


def adopt(cache: Cache, config: PreTrainedConfig) -> Cache:
    """Replaces transformers' layers that copy themselves, or cannot roll back or be captured."""
    if not cache.layers:  # a `DynamicCache()`, which cannot know the layers' kinds
        cache.layers = DynamicCache(config=config).layers
    for index, layer in enumerate(cache.layers):
        if type(layer) in _OWN_LAYERS:
            cache.layers[index] = _OWN_LAYERS[type(layer)](layer)
    return cache


def _recurrent_layers(cache: Cache) -> list[ReplayingLayer]:
    return [layer for layer in cache.layers if isinstance(layer, ReplayingLayer)]


def length_on_host(cache: Cache) -> int | None:
    """Gives the cached tokens, if a layer knows without asking the device. Static and recurrent layers do not."""
    return next((x.get_seq_length() for x in cache.layers if isinstance(x, DynamicLayer | PooledLayer)), None)


def cached_tokens(cache: Cache) -> int:
    """Gives the number of cached tokens, and raises if the layers disagree."""
    commit(cache)  # an assistant model's cache may have recorded since its last rejected token
    layers = (layer for layer, dummy in zip(cache.layers, cache.is_dummy, strict=True) if not dummy)
    if len(lengths := {int(layer.get_seq_length()) for layer in layers}) > 1:
        raise ValueError(
            f"The cache's layers hold from {min(lengths)} to {max(lengths)} tokens, as after an error in the middle of "
            "a step. Start a new cache"
        )
    return max(lengths, default=0)


def room_after(cache: Cache, tokens: int) -> int:
    """Says how many more tokens fit a cache that holds `tokens`. It raises if even `tokens` do not fit."""
    sizes = (layer.get_max_length() for layer in cache.layers if not getattr(layer, "is_sliding", False))
    if (slots := max(sizes, default=-1)) < 0:
        return sys.maxsize
    if tokens > slots:
        raise ValueError(f"The cache has room for {slots} tokens, not {tokens}")
    return slots - tokens


def reserve(cache: Cache, tokens: int) -> None:
    """Makes room for a whole prompt, so that its prefill chunks do not each copy the cache."""
    for layer in cache.layers:
        if isinstance(layer, GrowingLayer):
            layer.reserved = tokens


def reserved_tokens(cache: Cache) -> int:
    return max((layer.reserved for layer in cache.layers if isinstance(layer, GrowingLayer)), default=0)


@contextmanager
def taking_snapshots(cache: Cache, places: Mapping[int, int]) -> Iterator[None]:
    """Has a pass over one row leave snapshots. `places` maps counts of its tokens to the cache's length after them.

    A pass that the runner takes has a snapshot only at its end.
    """
    layers = _recurrent_layers(cache)
    try:
        for layer in layers:
            layer.due = places
        yield
        if (pooled := pooled_of(cache)) is not None and pooled.length in places.values():
            pooled.snapshot()
    finally:
        for layer in layers:
            layer.due = {}


def latest_return(layers: Sequence[Any], tokens: int) -> int:
    """Gives the most of their first `tokens` to which these layers can go back. A window cannot."""
    if not all(type(layer) in (DynamicLayer, GrowingLayer, StaticLayer, ReplayingLayer) for layer in layers):
        return 0
    kept = [set(layer.snapshots) for layer in layers if isinstance(layer, ReplayingLayer)]
    return max((x for x in set.intersection(*kept) if x <= tokens), default=0) if kept else tokens


def go_back(cache: Cache, tokens: int, config: PreTrainedConfig) -> None:
    """Takes the cache back to a length that `latest_return` gave."""
    if not tokens and isinstance(cache, DynamicCache):
        cache.layers = DynamicCache(config=config).layers
    elif not tokens:
        cache.reset()
    for layer in cache.layers if tokens else ():
        if isinstance(layer, ReplayingLayer):
            layer.restore(tokens)
        else:
            layer.crop(tokens - int(layer.get_seq_length()))


def start_recording(cache: Cache, tokens: int) -> None:
    """Starts recording, so that later steps of one token and up to `tokens` more can be cropped."""
    cache.activate_past_recording(recurrent_states_to_keep=tokens)


def is_recording(cache: Cache) -> bool:
    return any(getattr(layer, "record_past", False) for layer in cache.layers)


def has_uncommitted(cache: Cache) -> bool:
    pooled = pooled_of(cache)
    return any(layer.recorded for layer in _recurrent_layers(cache)) if pooled is None else bool(pooled.tentative)


def commit(cache: Cache) -> None:
    """Keeps all that is recorded."""
    if (pooled := pooled_of(cache)) is not None:
        pooled.crop(0)
    for layer in _recurrent_layers(cache):
        layer.crop(0)


def stop_recording(cache: Cache) -> None:
    commit(cache)
    for layer in getattr(pooled_of(cache), "layers", cache.layers):
        if hasattr(layer, "record_past"):
            layer.record_past = False


def abandon_step(cache: Cache, past: int) -> None:
    """Goes back to the `past` tokens of the last `crop`, wherever among the layers the step since then broke off."""
    if (pooled := pooled_of(cache)) is not None:  # a step without guesses stays, if it was whole
        return pooled.crop(max(past - pooled.length, -pooled.removable))
    for layer in cache.layers:
        if isinstance(layer, ReplayingLayer):
            layer.abandon(past)
        else:
            layer.crop(past - int(layer.get_seq_length()))


def _check_rows(held: Tensor, new: Tensor) -> None:
    if len(held) != len(new):
        raise ValueError(f"The cache holds {len(held)} rows, but the input has {len(new)}")


class LayerCache:
    def __init__(self, cache: Cache, index: int) -> None:
        self._cache, self._index = cache, index
        self._layer: Any = cache.layers[index]

    @property
    def is_sliding(self) -> bool:
        return bool(self._layer.is_sliding)

    def append(self, latents: Tensor, shared_keys: Tensor) -> Context:
        """Adds tokens, [batch, length, ...], and gives those of the whole context.

        The latents are stored as "keys", and the key part that all heads share as "values".
        """
        if isinstance(self._layer, StaticLayer) and self._layer.is_initialized:
            _check_rows(self._layer.keys, latents)
        latents, shared_keys = self._cache.update(latents.unsqueeze(1), shared_keys.unsqueeze(1), self._index)
        used = self._layer.cumulative_length if isinstance(self._layer, StaticLayer) else None
        return Context(latents.squeeze(1), shared_keys.squeeze(1), used)

    def advance(self, x: Tensor, window: tuple[int, ...], state: tuple[int, ...]) -> bool:
        """Counts the tokens of `x` in a recurrent layer, and says whether any came before them.

        On first use, each row gets a convolution window and a state of these shapes, filled with zeros.
        """
        layer = self._layer
        if not layer.is_recurrent_states_initialized[0]:
            layer.lazy_initialization(x.new_empty(len(x), *window), x.new_empty(len(x), *state, dtype=torch.float32))
        _check_rows(self.state, x)
        layer.cumulative_length_linear.add_(x.shape[1])
        resumes, layer.has_previous_state[0] = layer.has_previous_state[0], True
        return bool(resumes)

    @property
    def window(self) -> Tensor:
        """Gives the convolutions' last inputs, [batch, channels, taps]. It and the state are updated in place."""
        return self._layer.conv_states[0]

    @property
    def state(self) -> Tensor:
        return self._layer.recurrent_states[0]

    @property
    def snapshots_due(self) -> Mapping[int, int]:
        """Maps counts of this pass's tokens to the value with which `snapshot` is to be called after them."""
        return self._layer.due

    def snapshot(self, tokens: int) -> None:
        self._layer.snapshot(tokens, (self.window, self.state))

    def step(self, inputs: KdaInputs) -> Tensor:
        """Runs a decoding step on the window and the state. While the cache records, it can be taken back."""
        if self._layer.record_past:
            return self._layer.speculative_step(inputs)
        return inputs.run(self.window, self.state)


def layer_cache_of(cache: Cache | PagedStep | None, index: int) -> Any:
    """Gives a `LayerCache`, or for one of the runner's steps its twin, or None."""
    if cache is None:
        return None
    return PagedLayerCache(cache, index) if isinstance(cache, PagedStep) else LayerCache(cache, index)
