"""Turns prompts into padded rows of ids."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..chat.chat_options import refuse_unread
from .segments_kimi_k3 import MEDIA_BEGIN, MEDIA_CONTENT, MEDIA_END, MEDIA_PAD, Segment
from .vocabulary_kimi_k3 import Vocabulary

# transformers passes these on its own, and there is nothing for them to change: no token is ever added, and text in
# a message is always kept apart from control tokens.
_WITHOUT_EFFECT = ("add_special_tokens", "sanitize_control_tokens", "return_token_type_ids")


@dataclasses.dataclass(frozen=True)
class BatchOptions:
    padding: bool | str = False
    padding_side: str | None = None
    pad_to_multiple_of: int | None = None
    truncation: bool | str | None = None
    max_length: int | None = None
    return_attention_mask: bool | None = None
    return_assistant_tokens_mask: bool = False

    @classmethod
    def pop_from(cls, kwargs: dict[str, Any]) -> "BatchOptions":
        """Take the padding and truncation options out of a call's keyword arguments."""
        options = {field.name: kwargs.pop(field.name, None) for field in dataclasses.fields(cls)}
        return cls(**{name: value for name, value in options.items() if value is not None})

    def check_output(self, returns_dict: bool) -> None:
        if self.return_assistant_tokens_mask and not returns_dict:
            raise ValueError("`return_assistant_tokens_mask=True` requires `tokenize=True` and `return_dict=True`.")


def refuse_others(kwargs: Mapping[str, Any]) -> None:
    refuse_unread(kwargs, _WITHOUT_EFFECT)


def encode_prompts(
    tokenizer: PreTrainedTokenizerBase,
    vocabulary: Vocabulary,
    prompts: Sequence[Sequence[Segment]],
    options: BatchOptions,
) -> dict[str, Any]:
    """`input_ids` and the masks that were asked for, each a list with one row for each prompt."""
    id_rows, assistant_rows = [], []
    for prompt in prompts:
        ids: list[int] = []
        by_assistant: list[int] = []
        for segment in prompt:
            ids += vocabulary.encode([segment])
            by_assistant += [int(segment.generated)] * (len(ids) - len(by_assistant))
        kept = _kept_span(ids, tokenizer, vocabulary, options)
        id_rows.append(ids[kept])
        assistant_rows.append(by_assistant[kept])

    rows = tokenizer.pad(
        {
            "input_ids": id_rows,
            "token_type_ids": assistant_rows,
        },  # `pad` fills only keys that it knows; this one with 0
        padding=options.padding,
        padding_side=options.padding_side,
        pad_to_multiple_of=options.pad_to_multiple_of,
        max_length=options.max_length,
        return_attention_mask=options.return_attention_mask,
        verbose=False,
    )
    assistant_masks = rows.pop("token_type_ids")
    return {**rows, "assistant_masks": assistant_masks} if options.return_assistant_tokens_mask else dict(rows)


def _kept_span(
    ids: list[int], tokenizer: PreTrainedTokenizerBase, vocabulary: Vocabulary, options: BatchOptions
) -> slice:
    limit = tokenizer.model_max_length if options.max_length is None else options.max_length
    if options.truncation in (None, False, "do_not_truncate") or len(ids) <= limit:
        return slice(None)
    if limit < 1:
        raise ValueError(f"`max_length` must be positive, not {limit}.")
    if tokenizer.truncation_side == "left":
        kept, dropped = slice(-limit, None), ids[:-limit]
    else:
        kept, dropped = slice(limit), ids[limit:]
    image_ids = {vocabulary.special_ids[name] for name in (MEDIA_BEGIN, MEDIA_CONTENT, MEDIA_PAD, MEDIA_END)}
    if not image_ids.isdisjoint(dropped):
        raise ValueError(
            f"Truncating a prompt of {len(ids)} tokens to {limit} would cut an image. "
            "Raise `max_length`, or lower `in_patch_limit` so that images take fewer tokens."
        )
    return kept
