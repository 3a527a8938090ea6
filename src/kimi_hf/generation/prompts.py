"""Reads a prompt in chunks that fit the devices, and has the cache keep snapshots at the ends of its messages."""

import copy
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel
from transformers.distributed.fsdp import is_fsdp_managed_module
from transformers.generation.utils import MULTIMODAL_INPUTS_TO_DROP_OUTSIDE_PREFILL

from ..cache.interface import adopt, reserve, taking_snapshots
from ..cache.seen_tokens import without_cached_images
from ..layers.decoder import MEDIA_ARGUMENTS, check_ids, check_length, check_media_given
from ..layers.documents import check_mask_values
from ..parallel.memory import prefill_chunk_size
from ..parallel.ranks import peers_of
from ..upstream.methods import Generation, Stock
from ..upstream.transformers_internals import meshes_of, prompt_width

_BY_TOKEN = ("attention_mask", "position_ids", "token_type_ids", "mm_token_type_ids")
_UNCUT_MEDIA = {*MULTIMODAL_INPUTS_TO_DROP_OUTSIDE_PREFILL} - {"mm_encoder_outputs"}
_VISUAL = ("image", "video")
_FIRST_SNAPSHOTS = 2  # after the tools, and after the system message
_SNAPSHOTS = 4  # the last message, the one before it, and the two notes that may follow them

# Is told the tokens that have been read and their total, before the first chunk and after each.
PrefillProgress = Callable[[int, int], object]


def read_prompt(
    model: PreTrainedModel,
    prefill: Stock,
    input_ids: Tensor,
    settings: GenerationConfig,
    inputs: dict[str, Any],
    past: int,
    on_prefill: PrefillProgress | None,
    is_first_iteration: bool = True,
) -> Any:
    """Prefills in chunks, and gives the last one's output. `prefill` is transformers', and `past` the cached length."""
    cache, mask = inputs.get("cache"), inputs.get("attention_mask")
    embeds = inputs.get("inputs_embeds") if is_first_iteration else None
    settings, asked = copy.copy(settings), settings.prefill_chunk_size
    settings.disable_compile = True  # only decoding is compiled: a chunk has shapes that depend on its padding
    encoded = {kind: x for kind, x in (inputs.get("mm_encoder_outputs") or {}).items() if x is not None}
    # Only ids say where the features of an image go.
    if cache is None or (encoded and embeds is not None) or any(inputs.get(key) is not None for key in _UNCUT_MEDIA):
        return prefill(input_ids, settings, inputs, is_first_iteration)

    settings.prefill_chunk_size = None
    batch, given = (input_ids if embeds is None else embeds).shape[:2]
    total = given if embeds is not None else prompt_width(settings, mask) or past + given
    if total <= past:  # which transformers reports
        return prefill(input_ids, settings, inputs, is_first_iteration)
    new_ids = input_ids[:, past - total :]
    if asked:
        ends = [*range(past + asked, total, asked), total]
    else:  # a caller who wants the prompt's hidden states wants all of them
        whole = settings.output_hidden_states or settings.output_attentions or inputs.get("output_router_logits")
        count = 1 if whole else _chunks(model, batch, past, total)
        ends = [past + (total - past) * (chunk + 1) // count for chunk in range(count)]
    snapshots = (
        _snapshot_places(model, new_ids, mask, past) if embeds is None and hasattr(cache, "cached_tokens") else []
    )
    runner = model.get_decoder()._runner
    if runner and runner.takes(adopt(cache, model.config), batch, total - past):  # a step has no snapshot within it
        ends = sorted({*ends, *snapshots})

    reserve(adopt(cache, model.config), total)
    (report := on_prefill or (lambda *_: None))(0, total - past)
    for start, end in pairwise([past, *ends]):
        chunk = inputs | {
            key: x[..., : x.shape[-1] - total + end] for key in _BY_TOKEN if (x := inputs.get(key)) is not None
        }
        if embeds is not None:  # transformers takes these with the cached ones
            chunk["inputs_embeds"] = embeds[:, :end]
        if len(ends) > 1 and encoded:
            chunk["mm_encoder_outputs"] = _features_in(model, encoded, new_ids, start - past, end - past)
        with taking_snapshots(cache, {place - start: place for place in snapshots if start < place <= end}):
            outputs = prefill(
                input_ids if embeds is not None else new_ids[:, start - past : end - past],
                settings,
                chunk,
                is_first_iteration,
            )
        report(end - past, total - past)
    return outputs


def _chunks(model: PreTrainedModel, batch: int, past: int, total: int) -> int:
    """Gives the number of prefill chunks, on which ranks that exchange anything must agree.

    Under FSDP each rank has its own prompt, so the number is 1.
    """
    if is_fsdp_managed_module(model):
        return 1
    count = -((past - total) // prefill_chunk_size(model.get_decoder(), batch, total, total - past))
    return peers_of(model).largest([count])[0]


def _snapshot_places(model: PreTrainedModel, new_ids: Tensor, mask: Tensor | None, past: int) -> list[int]:
    """Gives the lengths at which the cache keeps a snapshot.

    They are counted with the cached tokens. Only a single row without padding has any.
    """
    staged = meshes_of(model) is not None and model.config.distributed_config.pp_size > 1
    if staged or len(new_ids) > 1 or (mask is not None and not mask.all()):
        return []
    return [past + end for end in message_ends(model, new_ids[0], first=0 if past else _FIRST_SNAPSHOTS)]


def message_ends(model: PreTrainedModel, ids: Tensor, first: int = _FIRST_SNAPSHOTS) -> list[int]:
    """Gives the ends of the `first` and the last messages, from which other prompts are likely to go on."""
    if (end := model.config.get_text_config().eos_token_id) is None:
        return []
    ends = (torch.isin(ids.cpu(), torch.tensor(end)).nonzero().flatten() + 1).tolist()
    return sorted({*ends[:first], *ends[-_SNAPSHOTS:]})


def checked_row(model: PreTrainedModel, given: Mapping[str, Any]) -> dict[str, Tensor]:
    """Takes a processor's output for one prompt, and gives it on the host, without padding and without masks."""
    inputs = {name: torch.as_tensor(x).cpu() for name, x in given.items() if x is not None}
    ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
    if ids is None or not ids.numel():
        raise ValueError("The prompt has no tokens")
    if ids.dim() > 2 or ids.numel() != ids.shape[-1:].numel() or ids.is_floating_point() or ids.dtype == torch.bool:
        raise ValueError(f"A prompt must be one row of integers, not {ids.dtype} {list(ids.shape)}")
    ids = ids.long().view(1, -1)
    if mask is not None:
        if mask.numel() != ids.numel() or not mask.any():
            raise ValueError(f"`attention_mask` must have an entry for each of the {ids.numel()} tokens, and a 1")
        check_mask_values(mask)
        ids = ids[:, mask.flatten().bool()]
    check_prompt_ids(model, ids)
    check_length(ids.shape[1], model.config.get_text_config())
    check_media_given(ids, model, **{kind: inputs.get(name) for kind, name in MEDIA_ARGUMENTS.items()})
    return {name: x for name, x in inputs.items() if name not in _BY_TOKEN} | {"input_ids": ids}


def check_prompt_ids(model: PreTrainedModel, ids: Tensor) -> None:
    videos = ids == getattr(model.config, "video_token_id", 0)  # K2.5's lies outside its vocabulary
    check_ids(ids.masked_fill(videos, 0), model.config.get_text_config().vocab_size)


def readable_from(model: PreTrainedModel, inputs: Mapping[str, Tensor], place: int) -> bool:
    """Says whether a pass can start at this token of one row. All of its sounds must be in one pass, its first."""
    return not place or not _has_sound(model, inputs["input_ids"][:, place:])


def _has_sound(model: PreTrainedModel, ids: Tensor) -> bool:
    return bool((ids == getattr(model.config, "audio_token_id", -1)).any())


class PromptInputs:
    """Gives the model's arguments for each chunk of one row. Its media are encoded once, unless the cache has them."""

    def __init__(self, model: PreTrainedModel, inputs: Mapping[str, Tensor], keys: Tensor, past: int) -> None:
        self._model, self._past, self._ids = model, past, inputs["input_ids"].to(model.device)
        media = without_cached_images(keys, past, inputs["input_ids"], model.config, dict(inputs))
        self._others: dict[str, Any] = {name: x.to(model.device) for name, x in media.items() if name != "input_ids"}
        self._encoded: dict[str, Any] | None = None

    def chunk(self, start: int, end: int) -> dict[str, Any]:
        model, past = self._model, self._past
        if self._encoded is None:
            if any(self._others.get(MEDIA_ARGUMENTS[kind]) is not None for kind in _VISUAL):
                self._others = Generation.encode_media.of(model)(self._ids, self._others, "input_ids", None)
            self._encoded = self._others.pop("mm_encoder_outputs", None) or {}
            for kind, encoded in self._encoded.items():
                placeholders = self._ids == getattr(model.config, f"{kind}_token_id")
                encoded.pooler_output = uncached_features(encoded.pooler_output, placeholders, past)
        features = _features_in(model, self._encoded, self._ids[:, past:], start - past, end - past)
        given = {"input_ids": self._ids[:, start:end], **({"mm_encoder_outputs": features} if features else {})}
        return given if start else self._others | given


def _features_in(
    model: PreTrainedModel, encoded: Mapping[str, Any], new_ids: Tensor, start: int, end: int
) -> dict[str, Any]:
    """Gives the media features for the columns from `start` to `end`. Each kind fills its placeholders row by row."""
    found = {}
    for kind, output in encoded.items():
        columns = (new_ids == getattr(model.config, f"{kind}_token_id")).nonzero()[:, 1]
        if len(features := torch.cat(list(output.pooler_output))) != len(columns):
            raise ValueError(
                f"The prompt has {len(columns)} {kind} placeholders, but the {kind}s give {len(features)} features"
            )
        if (inside := (columns >= start) & (columns < end)).any():
            found[kind] = copy.copy(output)
            found[kind].pooler_output = [features[inside.to(features.device)]]
    return found


def uncached_features(features: list[Tensor], placeholders: Tensor, past: int) -> list[Tensor]:
    """Drops the features of cached images.

    A later turn comes with all of the conversation's images, including those that the cache has already seen.
    """
    rows = torch.cat(list(features))
    if len(rows) != placeholders.sum():
        return features
    return [rows[(placeholders.nonzero()[:, 1] >= past).to(rows.device)]]
