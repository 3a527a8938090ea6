"""Conversations become a batch whose labels are the assistant's tokens."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import ProcessorMixin

from ..layers.loss import IGNORED
from ..models.kimi_k3.chat_kimi_k3 import K31_EFFORTS
from ..processing.batches import Sample, in_one_row, padded
from ..processing.requests import REASONING_KEYS
from ..processing.segments import well_formed
from ..processing.thinking_mode import (
    SWITCHES,
    asks_to_think,
    effort_in,
    empty_reasoning,
    has_blank_reasoning,
    has_reasoning,
    has_thinking_switch,
    is_empty_reasoning,
    leaves_thinking_open,
)
from ..terminal import plain
from .answers import check_answers
from .layouts import read_record
from .records import (
    MEDIA_KINDS,
    Batch,
    Message,
    Record,
    is_image,
    is_learnt,
    is_plain_text,
    media_parts_of,
    messages_of,
    options_of,
)

_THINKING_OPTIONS = {*SWITCHES, "reasoning_effort"}  # a record's own replaces any of them
_UNSEEN = "\ue000"  # a character of private use, with which no answer starts
_TAGS = tuple(f"<{kind}>" for kind in MEDIA_KINDS)
_AS_TENSORS = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "return_assistant_tokens_mask": True}


class BatchShape(NamedTuple):
    """What a method makes of the records of a filled batch."""

    pads: bool = False  # whether each takes the room of the longest
    fewest: int = 1  # records
    cost: float = 1.0  # of a step, against a supervised one of as many tokens
    generates: bool = False


class Measure(NamedTuple):
    length: int  # the tokens that a record brings to a batch
    truncated: bool
    mode: str | None  # of thinking, as `kimi-hf chat --thinking` names it
    drops_reasoning: bool


@contextmanager
def naming(record: Any) -> Iterator[None]:
    """Starts an error's message with the record's file and line, if it has them."""
    try:
        yield
    except (ValueError, TypeError, OSError) as error:
        if source := getattr(record, "source", ""):
            raise ValueError(f"{source}: {plain(error)}") from None
        raise


def records_in(items: Sequence[Any]) -> list[Any]:
    if not items:
        raise ValueError("A batch needs at least one record.")
    return [record for item in items for record in (item if isinstance(item, Batch) else [item])]


class ConversationCollator:
    """A `data_collator` for records with `messages` and, optionally, `tools`, `images` and `chat_template_kwargs`.

    Args:
        processor: The model's processor, or its tokenizer if there are no images.
        max_length: A longer conversation ends at the last assistant token that fits. Later images are dropped whole.
        padding_free: Joins the conversations into one row, kept apart by `position_ids`. Otherwise rows are padded.
        skip_logits: Tells the model to return the loss alone. Turn it off for `compute_metrics`.
        **chat_template_kwargs: For `apply_chat_template`, such as `thinking=False`. A record's own come first.
            Unless one of them says otherwise, a record with no reasoning is taught with thinking off.
    """

    _batch_shape = BatchShape()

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
        self.chat_template_kwargs = {
            key: value for key, value in chat_template_kwargs.items() if value is not None or key == "thinking_effort"
        }

    def __call__(self, records: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        samples = [self._encode_record(record) for record in records_in(records)]
        joins = self.padding_free or isinstance(records[0], Batch)
        batch: dict[str, Any] = in_one_row(samples) if joins else padded(samples, self._pad_id)
        return batch | {"skip_logits": True} if self.skip_logits else batch

    @property
    def _pad_id(self) -> int:
        return getattr(self.processor, "tokenizer", self.processor).pad_token_id

    def _measure(self, record: Record) -> Measure:
        sample = self._encode_record(record)
        return Measure(len(sample.tokens["labels"]), sample.truncated, *self._thinking_of(record))

    def _shown(self, record: Record) -> dict[str, Sample]:
        """Gives a record's conversations, by their titles."""
        return {"": Sample.of({key: x for key, x in self([record]).items() if key in ("input_ids", "labels")})}

    def _encode_record(self, record: Mapping[str, Any], rivals: Sequence[Message] = (), is_good: bool = True) -> Sample:
        """Encodes a record, with thinking on also if the `rivals` that it is compared with have reasoning.

        Unless it `is_good`, it is an example of what not to write, and may be malformed.
        """
        from_file, lenient = isinstance(record, Record), getattr(record, "lenient", False)
        with naming(record):
            # A file's record has been read already, and any tag that it still has was named as text.
            ours = record if lenient else read_record(record, _TAGS if from_file else ())[0]
            if is_plain_text(ours):
                return self._encode_text(ours["text"])
            messages = messages_of(ours)
            options = self._options(ours, [*messages, *rivals])
            sample = self._fit(messages if lenient else list(map(_without_blank_reasoning, messages)), options, lenient)
            if is_good and not lenient:
                check_answers(messages, bool(options.get("tools")))
            return sample

    def _given_options(self, record: Mapping[str, Any]) -> dict[str, Any]:
        own = options_of(record)
        replaced = _THINKING_OPTIONS if own.keys() & _THINKING_OPTIONS else ()
        return {key: x for key, x in self.chat_template_kwargs.items() if key not in replaced} | own

    def _options(self, record: Mapping[str, Any], messages: list[Message]) -> dict[str, Any]:
        options = self._given_options(record)
        turns_off = leaves_thinking_open(messages, options) and self._has_switch
        return options | {"thinking": False} if turns_off else options

    def _thinking_of(self, record: Mapping[str, Any], rivals: Sequence[Message] = ()) -> tuple[str | None, bool]:
        """Returns a record's mode, as `kimi-hf chat --thinking` names it, and whether that drops its reasoning."""
        if is_plain_text(record):
            return None, False
        messages = [*record["messages"], *rivals]
        if (effort := effort_in(self._options(record, messages))) == "none" and self._has_switch:
            return "off", has_reasoning(messages)
        return effort if effort in K31_EFFORTS else "max", False

    @cached_property
    def _has_switch(self) -> bool:
        return has_thinking_switch(self.processor)

    @cached_property
    def _empty_reasoning(self) -> list[int]:
        return empty_reasoning(self.processor)

    def _answer_start(self, messages: list[Message], options: dict[str, Any], ids: Tensor) -> int:
        """Finds where the first learnt answer starts, in any format: where the ids part from another answer's."""
        at = next(at for at, x in enumerate(messages) if x.get("role") == "assistant" and is_learnt(x))
        changed = [*messages[:at], _with_another_answer(messages[at]), *messages[at + 1 :]]
        others = self._encode(changed, options, learns_empty_reasoning=True).tokens["input_ids"]
        length = min(len(ids), len(others))
        return int((ids[:length] == others[:length]).cumprod(0).sum())

    def _encode_text(self, text: str) -> Sample:
        """Encodes a text that is all learnt, with the token that ends it. A special token's spelling stays text."""
        tokenizer = getattr(self.processor, "tokenizer", self.processor)
        text = well_formed(text)
        whole = [*tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True), tokenizer.eos_token_id]
        ids = torch.tensor(whole[: self.max_length])
        return Sample({"input_ids": ids, "labels": F.pad(ids[1:], (1, 0), value=IGNORED)}, {}, len(ids) < len(whole))

    def _fit(self, messages: list[Message], options: dict[str, Any], lenient: bool) -> Sample:
        sample = self._encode(messages, options, learns_empty_reasoning=asks_to_think(options) or lenient)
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
        if not lenient and (start := self._answer_start(messages, options, ids)) >= self.max_length:
            raise ValueError(
                f"The answer starts at token {start + 1}, after its reasoning and beyond `max_length` "
                f"({self.max_length}), so none of it would be learnt. Raise that, or remove the record."
            )
        end = int(trained[trained < self.max_length][-1]) + 1  # not inside an image, which has no labels
        slots = [getattr(self.processor, f"{kind}_token_id", None) or -1 for kind in ("image", "video", "audio")]
        inside = torch.isin(ids[end - 1 :], torch.tensor(slots))
        if not (lost := int((inside[1:] & ~inside[:-1]).sum())):
            return Sample({name: row[:end] for name, row in sample.tokens.items()}, sample.media, truncated=True)
        if not all(is_image(part) for message in messages for part in media_parts_of(message)):
            lost = 1  # a video has several runs of tokens
        return self._fit(_before_last_media(messages, lost), options, lenient)._replace(truncated=True)

    def _encode(self, messages: list[Message], options: dict[str, Any], learns_empty_reasoning: bool) -> Sample:
        if not hasattr(self.processor, "tokenizer") and any(map(media_parts_of, messages)):
            raise ValueError("The conversation has images, so the collator needs the processor, not the tokenizer.")
        encoded = dict(
            self.processor.apply_chat_template(messages, add_generation_prompt=False, **_AS_TENSORS, **options)
        )
        encoded.pop("attention_mask", None)
        ids = encoded["input_ids"]
        learnt = _learnt_tokens(encoded.pop("assistant_masks"), messages)
        if not learns_empty_reasoning:
            learnt &= ~is_empty_reasoning(ids[0], self._empty_reasoning)
        encoded["labels"] = ids.masked_fill(~learnt, IGNORED)
        encoded["labels"][:, 0] = IGNORED  # in a joined row, the conversation before would be asked to predict it
        return Sample.of(encoded)


def _learnt_tokens(mask: Tensor, messages: list[Message]) -> Tensor:
    """Gives the assistant's mask [1, length] for only the answers that are learnt. Each answer is one run of it."""
    learnt, mask = torch.tensor([is_learnt(x) for x in messages if x.get("role") == "assistant"]), mask != 0
    if learnt.all():
        return mask
    runs = (mask & ~F.pad(mask, (1, 0))[:, :-1]).cumsum(1)
    if runs.max() != len(learnt):
        raise ValueError("An answer is left out of the loss, and the answers cannot be told apart: one holds an image.")
    return mask & learnt[runs - 1]


def _without_blank_reasoning(message: Message) -> Message:
    is_blank = has_blank_reasoning([message]) and not has_reasoning([message])
    return {key: x for key, x in message.items() if key not in REASONING_KEYS} if is_blank else message


def _with_another_answer(message: Message) -> Message:
    if not message.get("content") and not message.get("refusal"):
        calls = message.get("tool_calls") or [{"type": "function", "function": message.get("function_call")}]
        first = {"type": "function", "function": {"name": _UNSEEN, "arguments": {}}}
        return message | {"tool_calls": [first, *calls], "function_call": None}
    if isinstance(content := message.get("content") or "", str):
        return message | {"content": _UNSEEN + content, "refusal": None}
    return message | {"content": [{"type": "text", "text": _UNSEEN}, *content]}


def _before_last_media(messages: list[Message], parts: int) -> list[Message]:
    """Gives the conversation up to the last assistant message before its last `parts` images, videos or sounds."""
    kept = list(messages)
    while kept and (parts > 0 or kept[-1].get("role") != "assistant"):
        parts -= len(media_parts_of(kept.pop()))
    if not kept:
        raise ValueError("`max_length` would cut an image in the first assistant message.")
    return kept
