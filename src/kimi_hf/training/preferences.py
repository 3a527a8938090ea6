"""Preferences, as TRL, LLaMA-Factory and ms-swift write them, become batches for TRL's DPO and KTO trainers.

Each answer is read and encoded as a supervised conversation, so it has the same layouts, checks, media and ids.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from ..layers.loss import IGNORED
from ..processing.batches import Sample, padded
from ..processing.segments import shared_length
from ..processing.thinking_mode import check_preference
from .collator import BatchShape, ConversationCollator, Measure, naming, records_in
from .data import ReadConversation
from .layouts import as_text, is_answer, pop_prompt, read_columns
from .records import Record, is_plain_text, last_turn_start, media_parts_of, typed, unlearnt, with_last_turn_only

_SIDES = ("chosen", "rejected")
_LABELS = ("label", "kto_tag")
_FORWARD = 1 / 3.9  # of a training step


def _pop_first(columns: dict[str, Any], keys: Sequence[str]) -> Any:
    return next((columns.pop(key) for key in keys if key in columns), None)


def _turns(answer: Any) -> list[Any]:
    if isinstance(answer := as_text(answer), str):
        return [{"role": "assistant", "content": answer}]
    if isinstance(answer, Mapping | list):
        return answer if isinstance(answer, list) else [answer]
    raise ValueError(f"An answer must be a string, a message or a list of messages, not {type(answer).__name__}.")


def _both_sides(columns: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the chosen and the rejected conversation, each as a record with all the other columns."""
    chosen, rejected = (_pop_first(columns, (x, f"{x}_messages", f"{x}_response")) for x in _SIDES)
    own_media = {x: columns.pop(f"rejected_{x}") for x in ("images", "videos", "audios") if f"rejected_{x}" in columns}
    if rejected is None:
        hint = " With a `label` for each answer, use --method kto." * any(key in columns for key in _LABELS)
        raise ValueError(f"The record's `rejected` is missing or empty, and --method dpo compares two answers.{hint}")
    chat, prompt = pop_prompt(columns)
    rejected = _turns(rejected)
    if chosen is not None and prompt and is_answer(prompt[-1]) and is_answer(rejected[0]):
        raise ValueError("The prompt ends with an answer, which `chosen` and `rejected` would follow. Remove it.")
    if chosen is None and prompt and is_answer(prompt[-1]):  # ms-swift has it at the end of the chat
        asked = [at for at, turn in enumerate(prompt) if isinstance(turn, Mapping) and turn.get("role") == "user"]
        start = asked[-1] + 1 if len(rejected) > 1 and asked else -1
        prompt, chosen = (prompt[:start], prompt[start:]) if is_answer(rejected[0]) else ([], prompt)
    if chosen is None and (chosen := _pop_first(columns, ("response", "output"))) is None:
        raise ValueError("The record's `chosen` is missing or empty.")
    chosen = _turns(chosen)

    def whole(turns: list[Any]) -> list[Any]:
        if is_answer(turns[0]) and not prompt:
            raise ValueError("The record has answers, and no `prompt`.")
        if not is_answer(turns[0]) and not all(turn in turns or turn in chosen for turn in prompt):
            raise ValueError("`chosen` or `rejected` is a whole conversation, and the record has another prompt.")
        return [*prompt, *turns] if is_answer(turns[0]) else turns

    return [columns | {chat: whole(chosen)}, columns | own_media | {chat: whole(rejected)}]


def _for_trl(samples: Sequence[Sample], pad_id: int) -> dict[str, Any]:
    batch = padded(samples, pad_id)
    batch["completion_mask"] = (batch.pop("labels") != IGNORED).long()
    return batch


class PairCollator(ConversationCollator):
    """A collator for DPO, whose batch has all chosen conversations, and then all rejected ones."""

    _batch_shape = BatchShape(pads=True, cost=1 + _FORWARD)

    def __call__(self, records: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        return _for_trl([self._side(record, side) for side in _SIDES for record in records_in(records)], self._pad_id)

    def _read_example(self, record: Any, ignored: Collection[str], read: ReadConversation) -> tuple[Any, list[str]]:
        columns, named = read_columns(record, ignored)
        (chosen, left_out), (rejected, others) = map(read, _both_sides(columns))
        chats = chosen["messages"], rejected["messages"]
        if chats[0] == chats[1]:
            raise ValueError("`chosen` and `rejected` are the same, so there is nothing to prefer.")
        check_preference(*chats, self._given_options(chosen))
        shared = shared_length(*chats)
        sides = [
            x | {"messages": [*unlearnt(x["messages"][:shared]), *x["messages"][shared:]]} for x in (chosen, rejected)
        ]
        return dict(zip(_SIDES, sides, strict=True)), [*named, *left_out, *others]

    def _side(self, record: Record, side: str) -> Sample:
        # The two are compared after the same prompt, which says whether to think.
        rivals = record["rejected" if side == "chosen" else "chosen"]["messages"]
        return self._encode_record(Record(record[side], f"{record.source} ({side})"), rivals, side == "chosen")

    def _measure(self, record: Record) -> Measure:
        samples = [self._side(record, side) for side in _SIDES]
        ids = [sample.tokens["input_ids"] for sample in samples]
        if (truncated := any(sample.truncated for sample in samples)) and torch.equal(*ids):
            raise ValueError(f"{record.source}: The two answers differ only beyond `max_length` ({self.max_length}).")
        thinking = self._thinking_of(record["chosen"], record["rejected"]["messages"])
        return Measure(2 * max(map(len, ids)), truncated, *thinking)

    def _shown(self, record: Record) -> dict[str, Sample]:
        return {f"{side.title()}: ": self._side(record, side) for side in _SIDES}


class LabelCollator(ConversationCollator):
    """A collator for KTO. Its batch also has each prompt with another record's answer, to estimate KL divergence."""

    _batch_shape = BatchShape(pads=True, fewest=2, cost=1 + 3 * _FORWARD)

    def __call__(self, records: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        samples = [self._answer(record) for record in records_in(records)]
        starts = [int((sample.tokens["labels"] != IGNORED).nonzero()[0]) for sample in samples]
        mismatched = [
            {key: torch.cat([x[: starts[at]], samples[at - 1].tokens[key][starts[at - 1] :]]) for key, x in own.items()}
            for at, (own, *_) in enumerate(samples)
        ]
        others = _for_trl([Sample(tokens, {}) for tokens in mismatched], self._pad_id)
        labels = torch.tensor([record["label"] for record in records_in(records)])
        return _for_trl(samples, self._pad_id) | {f"KL_{key}": x for key, x in others.items()} | {"label": labels}

    def _read_example(self, record: Any, ignored: Collection[str], read: ReadConversation) -> tuple[Any, list[str]]:
        columns, named = read_columns(record, ignored)
        if (label := typed(_pop_first(columns, _LABELS))) not in (True, False):
            hint = " With `chosen` and `rejected`, use --method dpo." * any("rejected" in str(key) for key in columns)
            found = f"The record has the keys {list(record)!r:.200}" if label is None else f"It is {label!r:.60}"
            raise ValueError(f"--method kto needs a `label` that is true or false. {found}.{hint}")
        fields, left_out = read(columns)
        if is_plain_text(fields):
            raise ValueError("--method kto needs a prompt and an answer, not plain `text`.")
        if any(map(media_parts_of, fields["messages"][last_turn_start(fields["messages"]) :])):
            raise ValueError("--method kto takes no media after the user's last message.")
        return {"conversation": with_last_turn_only(fields), "label": bool(label)}, [*named, *left_out]

    def _answer(self, record: Record) -> Sample:
        with naming(record):
            return self._encode_record(Record(record["conversation"]), is_good=record["label"])

    def _measure(self, record: Record) -> Measure:
        sample = self._answer(record)
        return Measure(len(sample.tokens["labels"]), sample.truncated, *self._thinking_of(record["conversation"]))

    def _shown(self, record: Record) -> dict[str, Sample]:
        return {"Desirable: " if record["label"] else "Undesirable: ": self._answer(record)}
