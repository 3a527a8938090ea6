"""What a cache has read, so that it serves only a prompt that goes on from there.

Each token has a key: its id, or for a placeholder a digest of its picture or sound. The keys ride on the cache.
"""

import functools
import hashlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, GenerationConfig, PreTrainedConfig, PreTrainedModel

from .interface import cached_tokens, go_back, latest_return
from .weight_marks import Mark, weights_mark

_PADDING = -1
_NOT_GIVEN = -2  # a placeholder whose picture the caller has left out, since the cache has it
# For each kind: the argument with its data, and those that may have a row for each item.
_MEDIA = {
    "image": ("pixel_values", ("grid_thws", "image_grid_thw")),
    "video": ("pixel_values_videos", ("video_grid_thw",)),
    "audio": ("input_features", ("chunk_sample_lengths",)),
}


class _Seen(NamedTuple):
    keys: Tensor  # [batch, tokens], on the host
    marks: Tensor | None  # the same, sampled from the cache, which shows if others have since reordered or refilled it


def token_keys(config: PreTrainedConfig, tokens: Tensor, inputs: Mapping[str, Any]) -> Tensor:
    """Gives each token's key. `tokens` are ids or embeddings, and `inputs` the call's other arguments."""
    keys = tokens.cpu().long().clone() if tokens.dim() == 2 else _embedding_keys(tokens)
    for kind in _MEDIA:
        slots = keys == getattr(config, f"{kind}_token_id", _PADDING)
        digests = _digests(kind, inputs)
        if tokens.dim() == 3 and digests:  # nothing says where they go
            keys[:, 0] ^= _digest(torch.tensor(digests))
        elif slots.any():
            keys[slots] = _placeholder_keys(slots, digests)
    if (mask := inputs.get("attention_mask")) is not None and mask.dim() == 2 and mask.shape[1] >= keys.shape[1]:
        keys.masked_fill_(mask[:, -keys.shape[1] :].cpu() == 0, _PADDING)
    return keys


def _with_positions(keys: Tensor, inputs: Mapping[str, Any], past: int) -> Tensor:
    """Gives other keys to the tokens that `position_ids` move from their usual places, since those are rotated."""
    if (given := inputs.get("position_ids")) is None or given.dim() != 2 or given.shape[1] < keys.shape[1]:
        return keys
    mask, real = inputs.get("attention_mask"), keys != _PADDING
    before = past if mask is None or not past else mask[:, :past].cpu().ne(0).sum(1, keepdim=True)
    moved = given[:, -keys.shape[1] :].cpu().long() - (before + real.cumsum(1) - 1)
    return keys + real * torch.where(keys < 0, -1, 1) * (moved % (1 << 24) << 32)


def remember(cache: Cache, keys: Tensor) -> None:
    """Notes what a cache has read. `keys` are those of its first tokens. It may have read fewer, or more."""
    keys = keys[:, : int(cache.get_seq_length())]
    cache._seen = _Seen(keys, _marks(cache, keys.shape[1]))


def note_weights(cache: Cache, model: PreTrainedModel, mark: Mark, goes_on: bool = False) -> None:
    """Notes the weights that fill a cache.

    What was read under other weights counts as unknown. A caller who `goes_on` from it is refused.
    """
    before = getattr(cache, "_read_with", mark)
    if changed := model._on_any_rank(not mark.shares_caches_with(before)):
        if goes_on:
            raise ValueError(
                "The cache was filled with other weights or adapters. Start a new one, or give `generate` the whole "
                "prompt, which it then reads again"
            )
        cache._seen = None
        getattr(cache, "_others", []).clear()  # the conversations that a `PrefixCache` keeps on the host
    cache._read_with = mark if changed else mark._replace(towers=mark.towers or before.towers)


def seen_keys(cache: Cache, batch: int) -> Tensor:
    """Gives the keys of a cache's first tokens, as far as they are known."""
    seen, past = getattr(cache, "_seen", None), int(cache.get_seq_length())
    if seen is None or len(seen.keys) != batch or not past:
        return torch.zeros(batch, 0, dtype=torch.int64)
    length = min(past, seen.keys.shape[1])
    if seen.marks is not None and (marks := _marks(cache, length)) is not None:
        length = _shared_length(marks == seen.marks[:, :length]) if len(marks) == batch else 0
    return seen.keys[:, :length]


def reusable(layers: Sequence[Any], past: int, known: Tensor, keys: Tensor) -> int:
    """Counts the prompt's tokens that need not be read by layers that hold `past` tokens, which start as `known`."""
    known = known[:, : keys.shape[1] - 1]
    start = keys[:, : known.shape[1]]
    if (shared := _shared_length((start == known) | ((start == _NOT_GIVEN) & (known < _NOT_GIVEN)))) == past:
        return past
    while shared and keys[:, shared - 1 : shared + 1].lt(_NOT_GIVEN).all(1).any():  # not within a picture
        shared -= 1
    return latest_return(layers, shared)


def keep_shared_start(cache: Cache, keys: Tensor, config: PreTrainedConfig) -> Tensor:
    """Drops what the cache has read, unless the prompt with these `keys` goes on from it. Gives the complete keys."""
    if hasattr(cache, "_turn_to"):
        cache._turn_to(keys)
    past, known = cached_tokens(cache), seen_keys(cache, len(keys))
    if (shared := reusable(cache.layers, past, known, keys)) < past:
        cache._draft_context = None
        go_back(cache, shared, config)
    return torch.cat([known[:, :shared], keys[:, shared:]], 1)


def without_cached_images(
    keys: Tensor, past: int, tokens: Tensor, config: PreTrainedConfig, options: dict[str, Any]
) -> dict[str, Any]:
    """Drops the images that the cache has read, which would only be encoded to be dropped."""
    name = next((key for key in _MEDIA["image"][1] if options.get(key) is not None), None)
    if name is None or options.get("pixel_values") is None or len(keys) > 1 or tokens.shape != keys.shape:
        return options
    slots, grids = tokens[0].cpu() == config.image_token_id, options[name]
    starts = slots & ~F.pad(slots, (1, 0))[:-1]
    if not (old := int(starts[:past].sum())) or starts.sum() != len(grids) or (slots[past] and not starts[past]):
        return options
    others = {key: value for key, value in options.items() if key not in ("pixel_values", *_MEDIA["image"][1])}
    new = {"pixel_values": options["pixel_values"][int(grids[:old].prod(1).sum()) :], name: grids[old:]}
    return others | new if old < len(grids) else others


def _shared_length(same: Tensor) -> int:
    return int(same.all(0).long().cumprod(0).sum())


def _marks(cache: Cache, length: int) -> Tensor | None:
    whole = (x for x in reversed(cache.layers) if getattr(x, "keys", None) is not None and not x.is_sliding)
    return next((layer.keys[:, 0, :length, 0].detach().to("cpu", copy=True).nan_to_num() for layer in whole), None)


def _placeholder_keys(slots: Tensor, digests: list[int]) -> Tensor:
    """Gives the keys of a prompt's placeholders.

    An item fills one run of placeholders. If the counts differ, each run depends on all that was given.
    """
    starts = slots & ~F.pad(slots, (1, 0))[:, :-1]
    runs = starts.flatten().cumsum(0).view_as(slots)[slots] - 1
    if len(digests) == starts.sum():
        return torch.tensor(digests)[runs]
    return torch.full_like(runs, _digest(torch.tensor(digests)) if digests else _NOT_GIVEN)


def _digests(kind: str, inputs: Mapping[str, Any]) -> list[int]:
    if (encoded := (inputs.get("mm_encoder_outputs") or {}).get(kind)) is not None:
        return [_digest(features) for features in encoded.pooler_output]
    name, layouts = _MEDIA[kind]
    data, layout = inputs.get(name), next((inputs[key] for key in layouts if inputs.get(key) is not None), None)
    if data is None or layout is None:
        return [] if data is None else [_digest(data)]
    if kind == "audio":  # padded to the longest, which a later turn may change
        items = [chunk[..., : int(chunk.flatten(0, -2).ne(0).any(0).cumsum(0).argmax()) + 1] for chunk in data]
    elif layout.dim() == 2 and layout.prod(1).sum() == len(data):
        items = data.split(layout.prod(1).tolist())
    else:  # the model will say what is wrong
        return [_digest(data)]
    return [_digest(item, row) for item, row in zip(items, layout, strict=False)]


def _digest(*tensors: Tensor) -> int:
    """Hashes tensors to a key that is below every other."""
    digest = hashlib.blake2b(digest_size=7)
    for tensor in tensors:
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return _NOT_GIVEN - 1 - int.from_bytes(digest.digest())


def _embedding_keys(embeddings: Tensor) -> Tensor:
    """Hashes each embedding to a key that is above every id."""
    return -torch.tensor([[_digest(token) for token in row] for row in embeddings.detach().cpu()]) + (1 << 32)


def generate_from_cache(
    model: PreTrainedModel,
    generate: Callable[..., Any],
    first: Tensor | None,
    options: dict[str, Any],
    weights: Callable[[], Mark],  # gives their mark
    settings: Callable[[], GenerationConfig],  # gives those that `generate` will follow
) -> Any:
    """Runs `generate`, after taking the cache back to where what it has read and this prompt agree.

    `generate` takes the `options`, and already has its `first` argument. The cache's `cached_tokens` then says how many
    tokens of the prompt it had.
    """
    inputs = {"inputs": first} | options
    cache, tokens, mask = _cache_in(inputs), _tokens_in(inputs), inputs.get("attention_mask")
    if tokens is None or not tokens.numel():
        return generate(**options)
    keys = None
    if cache is not None:
        past = int(cache.get_seq_length())
        only_new = bool(past) and mask is not None and mask.shape[-1] == past + tokens.shape[1]
        keys = _prompt_keys(model.config, settings(), tokens, inputs, past * only_new)
        note_weights(cache, model, weights(), only_new)
        if only_new:
            keys = _after(seen_keys(cache, len(keys)), past, keys)
        else:
            keys = keep_shared_start(cache, keys, model.config)
            options = without_cached_images(keys, int(cache.get_seq_length()), tokens, model.config, options)
        cache.cached_tokens = int(cache.get_seq_length())
        remember(cache, keys)
    out = generate(**options)

    if cache is None and (cache := getattr(out, "cache", None)) is not None:
        note_weights(cache, model, weights())
    if cache is not None and (settings().num_beams or 1) == 1:  # the best beams are not the cache's rows
        sequences = getattr(out, "sequences", out)
        keys = _prompt_keys(model.config, settings(), tokens, inputs) if keys is None else keys
        given = tokens if tokens.dim() == 2 else inputs.get("input_ids")
        if isinstance(sequences, Tensor) and len(sequences) == len(keys) and keys.shape[1] >= tokens.shape[1]:
            new = sequences[:, 0 if given is None else given.shape[1] :]
            new = new if inputs.get("position_ids") is None else new[:, :0]  # its positions follow the given ones
            with torch.no_grad():
                new = new.cpu() if tokens.dim() == 2 else token_keys(None, model.get_input_embeddings()(new), {})
            remember(cache, torch.cat([keys, new], 1))
    return out


def _prompt_keys(
    config: PreTrainedConfig, settings: GenerationConfig, tokens: Tensor, inputs: Mapping[str, Any], past: int = 0
) -> Tensor:
    """Gives the keys of the rows that `generate` reads. It infers a missing mask, and repeats each row for beams."""
    keys, pad, stops = token_keys(config, tokens, inputs), settings.pad_token_id, settings.eos_token_id
    if (
        inputs.get("attention_mask") is None
        and pad is not None
        and (stops is None or pad not in torch.as_tensor(stops))
    ):
        keys.masked_fill_(keys == int(pad), _PADDING)
    keys = _with_positions(keys, inputs, past)
    return keys.repeat_interleave(max(settings.num_beams or 1, settings.num_return_sequences or 1), 0)


def remembering(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a model's `forward`, so that its cache knows its tokens and its weights. Single steps leave no keys.

    With `_remember=False` it leaves that, and the check of the weights, to its caller.
    """
    names = list(inspect.signature(forward).parameters)[1:]

    @functools.wraps(forward)
    def run(self: Any, *args: Any, _remember: bool = True, **kwargs: Any) -> Any:
        kwargs["_remember"] = False  # for the models within this one
        if not _remember or torch.compiler.is_compiling():
            return forward(self, *args, **kwargs)
        self._check_files()
        inputs = dict(zip(names, args, strict=False)) | kwargs
        if (tokens := _tokens_in(inputs)) is None or not tokens.numel() or tokens.is_meta or _is_capturing(tokens):
            return forward(self, *args, **kwargs)
        cache = _cache_in(inputs)
        past = 0 if cache is None else int(cache.get_seq_length())
        if cache is not None:
            note_weights(cache, self, weights_mark(self), goes_on=bool(past))
        out = forward(self, *args, **kwargs)
        if cache is None and (cache := next((x for x in out[:] if isinstance(x, Cache)), None)) is not None:
            note_weights(cache, self, weights_mark(self))
        if cache is not None and tokens.shape[1] > 1:
            mask = inputs.get("attention_mask")
            inputs["attention_mask"] = None if mask is None else mask[:, : past + tokens.shape[1]]
            keys = _with_positions(token_keys(self.config, tokens, inputs), inputs, past)
            remember(cache, _after(seen_keys(cache, len(keys))[:, :past], past, keys))
        return out

    return run


def _is_capturing(tokens: Tensor) -> bool:
    """Says whether the caller records a graph of its own, in which nothing may be read back."""
    return bool(getattr(torch.get_device_module(tokens.device), "is_current_stream_capturing", bool)())


def _after(known: Tensor, past: int, new: Tensor) -> Tensor:
    return torch.cat([known, new], 1) if known.shape[1] == past else known


def _cache_in(inputs: Mapping[str, Any]) -> Cache | None:
    return next((x for x in map(inputs.get, ("cache", "past_key_values")) if isinstance(x, Cache)), None)


def _tokens_in(inputs: Mapping[str, Any]) -> Tensor | None:
    """Gives a call's ids or embeddings, or None for what the model will refuse."""
    for name, axes in (("inputs_embeds", 3), ("input_ids", 2), ("inputs", 2)):
        if isinstance(tokens := inputs.get(name), Tensor):
            return tokens if tokens.dim() == axes and tokens.is_floating_point() == (axes == 3) else None
    return None
