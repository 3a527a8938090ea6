"""Conversations become a batch whose labels are the assistant's tokens."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import ProcessorMixin

from ..layers.loss import IGNORED
from ..processing.batches import Sample, in_one_row, padded
from .layouts import in_our_layout
from .records import Message, is_image, is_learnt, is_plain_text, media_parts_of, messages_of, options_of

_THINKING_OPTIONS = {"thinking", "enable_thinking", "reasoning_effort"}  # a record's own replaces any of them
_AS_TENSORS = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "return_assistant_tokens_mask": True}


class ConversationCollator:
    """A `data_collator` for records with `messages` and, optionally, `tools`, `images` and `chat_template_kwargs`.

    Args:
        processor: The model's processor, or its tokenizer if there are no images.
        max_length: A longer conversation ends at the last assistant token that fits. Later images are dropped whole.
        padding_free: Joins the conversations into one row, kept apart by `position_ids`. Otherwise rows are padded.
        skip_logits: Tells the model to return the loss alone. Turn it off for `compute_metrics`.
        **chat_template_kwargs: For `apply_chat_template`, such as `thinking=False`. A record's own come first.
    """

    def __init__(
        self,
        processor: ProcessorMixin,
        *,
        max_length: int | None = None,
        padding_free: bool = False,
        skip_logits: bool = True,
        **chat_template_kwargs: Any,
    ) -> None:
        if max_length is not None and max_length < 1:
            raise ValueError(f"`max_length` must be positive, not {max_length}.")
        self.processor, self.max_length = processor, max_length
        self.padding_free, self.skip_logits = padding_free, skip_logits
        self.chat_template_kwargs = chat_template_kwargs

    def __call__(self, records: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        if not records:
            raise ValueError("A batch needs at least one record.")
        samples = [self._encode_record(record) for record in records]
        pad_id = getattr(self.processor, "tokenizer", self.processor).pad_token_id
        batch: dict[str, Any] = in_one_row(samples) if self.padding_free else padded(samples, pad_id)
        return batch | {"skip_logits": True} if self.skip_logits else batch

    def _encode_record(self, record: Mapping[str, Any]) -> Sample:
        try:
            if is_plain_text(ours := in_our_layout(record)):
                return self._encode_text(ours["text"])
            messages, own = messages_of(ours), options_of(ours)
            replaced = _THINKING_OPTIONS if own.keys() & _THINKING_OPTIONS else ()
            shared = {key: x for key, x in self.chat_template_kwargs.items() if key not in replaced}
            return self._fit(messages, shared | own)
        except (ValueError, TypeError, OSError) as error:
            if source := getattr(record, "source", ""):
                raise ValueError(f"{source}: {error}") from error
            raise

    def _encode_text(self, text: str) -> Sample:
        """All of it is learnt, with the token that ends it. A special token's spelling stays text."""
        tokenizer = getattr(self.processor, "tokenizer", self.processor)
        whole = [*tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True), tokenizer.eos_token_id]
        ids = torch.tensor(whole[: self.max_length])
        return Sample({"input_ids": ids, "labels": F.pad(ids[1:], (1, 0), value=IGNORED)}, {}, len(ids) < len(whole))

    def _fit(self, messages: list[Message], options: dict[str, Any]) -> Sample:
        sample = self._encode(messages, options)
        ids, labels = sample.tokens["input_ids"], sample.tokens["labels"]
        if not len(trained := (labels != IGNORED).nonzero().flatten()):
            raise ValueError("The conversation has no assistant message in the loss, so there is nothing to train on.")
        if self.max_length is None or len(ids) <= self.max_length:
            return sample
        if trained[0] >= self.max_length:
            raise ValueError(
                f"The assistant starts at token {int(trained[0]) + 1}, beyond `max_length` ({self.max_length}). "
                "Raise that, or lower `in_patch_limit` so that images take fewer tokens."
            )
        end = int(trained[trained < self.max_length][-1]) + 1  # not inside an image, which has no labels
        slots = [getattr(self.processor, f"{kind}_token_id", None) or -1 for kind in ("image", "video", "audio")]
        inside = torch.isin(ids[end - 1 :], torch.tensor(slots))
        if not (lost := int((inside[1:] & ~inside[:-1]).sum())):
            return Sample({name: row[:end] for name, row in sample.tokens.items()}, sample.media, truncated=True)
        if not all(is_image(part) for message in messages for part in media_parts_of(message)):
            lost = 1  # a video has several runs of tokens
        return self._fit(_before_last_media(messages, lost), options)._replace(truncated=True)

    def _encode(self, messages: list[Message], options: dict[str, Any]) -> Sample:
        if not hasattr(self.processor, "tokenizer") and any(map(media_parts_of, messages)):
            raise ValueError("The conversation has images, so the collator needs the processor, not the tokenizer.")
        encoded = dict(
            self.processor.apply_chat_template(messages, add_generation_prompt=False, **_AS_TENSORS, **options)
        )
        encoded.pop("attention_mask", None)
        ids = encoded["input_ids"]
        encoded["labels"] = ids.masked_fill(~_learnt_tokens(encoded.pop("assistant_masks"), messages), IGNORED)
        encoded["labels"][:, 0] = IGNORED  # in a joined row, the conversation before would be asked to predict it
        return Sample.of(encoded)


def _learnt_tokens(mask: Tensor, messages: list[Message]) -> Tensor:
    """Each answer is one run of the assistant's mask, [1, length]."""
    learnt, mask = torch.tensor([is_learnt(x) for x in messages if x.get("role") == "assistant"]), mask != 0
    if learnt.all():
        return mask
    runs = (mask & ~F.pad(mask, (1, 0))[:, :-1]).cumsum(1)
    if runs.max() != len(learnt):
        raise ValueError("An answer is left out of the loss, and the answers cannot be told apart: one holds an image.")
    return mask & learnt[runs - 1]


def _before_last_media(messages: list[Message], parts: int) -> list[Message]:
    """The conversation up to the last assistant message before its last `parts` images, videos or sounds."""
    kept = list(messages)
    while kept and (parts > 0 or kept[-1].get("role") != "assistant"):
        parts -= len(media_parts_of(kept.pop()))
    if not kept:
        raise ValueError("`max_length` would cut an image in the first assistant message.")
    return kept
