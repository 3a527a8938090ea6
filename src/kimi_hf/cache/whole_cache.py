"""What a decoder and `generate` do with a cache as a whole."""

import sys
from typing import Any

from torch import Tensor
from transformers import Cache, DynamicCache, DynamicLayer
from transformers.cache_utils import LinearAttentionLayer, StaticSlidingWindowLayer

from .growing_cache import GrowingLayer
from .rollback import ReplayingLayer
from .window_cache import RingLayer

_OWN_LAYERS: dict[type, Any] = {
    DynamicLayer: GrowingLayer,
    LinearAttentionLayer: ReplayingLayer,
    StaticSlidingWindowLayer: RingLayer,
}


def adopt(cache: Cache, config: Any) -> Cache:
    """Replaces transformers' layers that copy themselves, or cannot roll back or be captured."""
    if not cache.layers:  # a `DynamicCache()`, which cannot know the layers' kinds
        cache.layers = DynamicCache(config=config).layers
    for index, layer in enumerate(cache.layers):
        if type(layer) in _OWN_LAYERS:
            cache.layers[index] = _OWN_LAYERS[type(layer)](layer)
    return cache


def _recurrent_layers(cache: Cache) -> list[ReplayingLayer]:
    return [layer for layer in cache.layers if isinstance(layer, ReplayingLayer)]


def recurrent_states(cache: Cache) -> list[Tensor | None]:
    """The tensors whose addresses a captured step holds."""
    return [states[0] for layer in _recurrent_layers(cache) for states in (layer.conv_states, layer.recurrent_states)]


def length_on_host(cache: Cache) -> int | None:
    """The cached tokens, if a layer knows without asking the device. Only dynamic attention layers do."""
    return next((layer.get_seq_length() for layer in cache.layers if isinstance(layer, DynamicLayer)), None)


def cached_tokens(cache: Cache) -> int:
    """Raises if the layers disagree."""
    commit(cache)  # an assistant model's cache may have recorded since its last rejected token
    layers = (layer for layer, dummy in zip(cache.layers, cache.is_dummy, strict=True) if not dummy)
    if len(lengths := {int(layer.get_seq_length()) for layer in layers}) > 1:
        raise ValueError(
            f"The cache's layers hold from {min(lengths)} to {max(lengths)} tokens, as after an error in the middle of "
            "a step. Start a new cache"
        )
    return max(lengths, default=0)


def room_after(cache: Cache, tokens: int) -> int:
    """How many more fit a cache that holds `tokens`. Raises if those do not."""
    sizes = (layer.get_max_length() for layer in cache.layers if not getattr(layer, "is_sliding", False))
    if (slots := max(sizes, default=-1)) < 0:
        return sys.maxsize
    if tokens > slots:
        raise ValueError(f"The cache has room for {slots} tokens, not {tokens}")
    return slots - tokens


def start_recording(cache: Cache, tokens: int) -> None:
    """From now on, steps of one token and up to `tokens` more can be cropped."""
    cache.activate_past_recording(recurrent_states_to_keep=tokens)


def is_recording(cache: Cache) -> bool:
    return any(layer.record_past for layer in _recurrent_layers(cache))


def has_uncommitted(cache: Cache) -> bool:
    return any(layer.recorded for layer in _recurrent_layers(cache))


def commit(cache: Cache) -> None:
    """Keeps all that is recorded."""
    for layer in _recurrent_layers(cache):
        layer.crop(0)


def stop_recording(cache: Cache) -> None:
    commit(cache)
    for layer in cache.layers:
        if hasattr(layer, "record_past"):
            layer.record_past = False


def abandon_step(cache: Cache, past: int) -> None:
    """Goes back to the `past` tokens of the last `crop`, wherever among the layers the step since then broke off."""
    for layer in cache.layers:
        if isinstance(layer, ReplayingLayer):
            layer.abandon(past)
        else:
            layer.crop(past - int(layer.get_seq_length()))
