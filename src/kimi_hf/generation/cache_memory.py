"""Keeps a cache's record of its tokens true, through `generate` and through plain forward passes."""

import functools
import inspect
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from ..cache.seen_tokens import keep_shared_start, note_weights, remember, seen_keys, token_keys
from ..context_values import holding

_recording: ContextVar[bool] = ContextVar("recording", default=False)  # an outer call sees to it


def generate_from_cache(model: Any, generate: Callable[[], Any], inputs: Mapping[str, Any]) -> Any:
    """A cache that has read anything but the start of this prompt is taken back to where the two agree."""
    cache, tokens, mask = _cache_in(inputs), _tokens_in(inputs), inputs.get("attention_mask")
    if _recording.get() or tokens is None or not tokens.numel():
        return generate()
    keys = None
    if cache is not None:
        note_weights(cache, _adapters_of(model))
        keys, past = token_keys(model.config, tokens, inputs), int(cache.get_seq_length())
        if past and mask is not None and mask.shape[-1] == past + tokens.shape[1]:  # only the new tokens are given
            keys = _after(seen_keys(cache, len(keys)), past, keys)
        else:
            keys = keep_shared_start(cache, keys, model.config)
        remember(cache, keys)
    with holding(_recording, True):
        out = generate()

    if (cache := cache if cache is not None else getattr(out, "cache", None)) is not None:
        note_weights(cache, _adapters_of(model))
        sequences = getattr(out, "sequences", out)
        keys = token_keys(model.config, tokens, inputs) if keys is None else keys
        given = tokens if tokens.dim() == 2 else inputs.get("input_ids")
        if isinstance(sequences, Tensor) and len(sequences) == len(keys) and keys.shape[1] >= tokens.shape[1]:
            new = sequences[:, 0 if given is None else given.shape[1] :]
            with torch.no_grad():
                new = new.cpu() if tokens.dim() == 2 else token_keys(None, model.get_input_embeddings()(new), {})
            remember(cache, torch.cat([keys, new], 1))
    return out


def remembering(forward: Callable[..., Any]) -> Callable[..., Any]:
    """For the `forward` of a model with a head. Single steps are left out, since they must not wait for the device."""
    names = list(inspect.signature(forward).parameters)[1:]

    @functools.wraps(forward)
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or _recording.get():
            return forward(self, *args, **kwargs)
        self._check_files()
        inputs = dict(zip(names, args, strict=False)) | kwargs
        if (tokens := _tokens_in(inputs)) is None or tokens.shape[1] < 2 or tokens.is_meta:
            return forward(self, *args, **kwargs)
        cache = _cache_in(inputs)
        past = 0 if cache is None else int(cache.get_seq_length())
        with holding(_recording, True):
            out = forward(self, *args, **kwargs)
        if (cache := cache if cache is not None else getattr(out, "cache", None)) is not None:
            note_weights(cache, _adapters_of(self))
            mask = inputs.get("attention_mask")
            inputs["attention_mask"] = None if mask is None else mask[:, : past + tokens.shape[1]]
            keys = token_keys(self.config, tokens, inputs)
            remember(cache, _after(seen_keys(cache, len(keys))[:, :past], past, keys))
        return out

    return run


def _adapters_of(model: Any) -> list[Any]:
    """Changes when one is added, switched or trained."""
    if not hasattr(model, "peft_config"):
        return []
    layers = [x for x in model.modules() if hasattr(x, "adapter_layer_names")]
    factors = (x for layer in layers for name in layer.adapter_layer_names for x in getattr(layer, name).parameters())
    steps = sum(x._version for x in factors if not x.is_inference())
    return [steps, {(*layer.active_adapters, layer.disable_adapters) for layer in layers}]


def _after(known: Tensor, past: int, new: Tensor) -> Tensor:
    return torch.cat([known, new], 1) if known.shape[1] == past else known


def _cache_in(inputs: Mapping[str, Any]) -> Cache | None:
    return next((x for x in map(inputs.get, ("cache", "past_key_values")) if isinstance(x, Cache)), None)


def _tokens_in(inputs: Mapping[str, Any]) -> Tensor | None:
    """None for what the model will refuse."""
    for name, axes in (("inputs_embeds", 3), ("input_ids", 2), ("inputs", 2)):
        if isinstance(tokens := inputs.get(name), Tensor):
            return tokens if tokens.dim() == axes and tokens.is_floating_point() == (axes == 3) else None
    return None
