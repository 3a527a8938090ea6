"""Wrappers that keep empty reasoning out of the loss of TRL's SFT, DPO and KTO trainers, as our own collators do."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..layers.loss import IGNORED
from .requests import LOSS_KEYS
from .thinking_mode import (
    asks_to_think,
    check_preference,
    empty_reasoning,
    has_blank_reasoning,
    has_reasoning,
    is_empty_reasoning,
    names_a_mode,
)

Record = Mapping[str, Any]
# TRL's collators of tokenised preferences have no tokenizer, so each row brings them its `empty_reasoning`.
UNLEARNT_COLUMN = "unlearnt_ids"
_DEFAULT_LENGTH = 1024  # TRL's `max_length`


def is_ours(processor: Any) -> bool:
    """Says whether a processor or tokenizer is kimi-hf's. Its class cannot tell: a checkpoint has its own copy."""
    tokenizer = getattr(processor, "tokenizer", processor)
    return hasattr(tokenizer, "_vocabulary") or hasattr(tokenizer, "_keeps_messages_plain")


def _unlearnt(record: Record, pattern: list[int]) -> list[int]:
    """Returns the ids to mask in a record, and refuses one that TRL would teach wrongly even so."""
    options = record.get("chat_template_kwargs") or {}
    prompt, chosen, rejected = (_turns(record, key) for key in ("prompt", "chosen", "rejected"))
    taught = chosen or _turns(record, "completion") or _turns(record, "messages")
    answers = [] if chosen else [x for x in taught if x.get("role") == "assistant"]
    if flag := next((key for x in answers for key in LOSS_KEYS if x.get(key) not in (None, 1)), None):
        raise ValueError(
            f"An answer has `{flag}`, and TRL would train on it all the same. Use `kimi_hf.ConversationCollator`, or "
            "put what is not to be learnt into a `prompt`."
        )
    if has_blank_reasoning(taught) and has_reasoning([*prompt, *taught, *rejected]) and not names_a_mode(options):
        raise ValueError("An answer's reasoning is only white space, which would teach the model not to reason.")
    check_preference(chosen, rejected, options)
    return pattern[:1] if asks_to_think(options) else pattern  # an empty list would leave the column without a type


def _turns(record: Record, key: str) -> list[Record]:
    turns = record.get(key)
    return [x for x in turns if isinstance(x, Mapping)] if isinstance(turns, list) else []


def _check_cut(ids: list[int], start: int, pattern: list[int], settings: Any) -> None:
    """Refuses a record that TRL's default length would cut within its first reasoning from `start` on."""
    limit, closing = settings.max_length, pattern[1:]
    if not closing or limit != type(settings).max_length or len(ids) <= (limit or len(ids)):
        return
    ends = (at + len(closing) for at in range(start, len(ids)) if ids[at : at + len(closing)] == closing)
    if (end := next(ends, 0)) >= limit:
        raise ValueError(
            f"An answer starts at token {end + 1}, after its reasoning, and TRL would cut the record at {limit}. "
            "Set a larger `max_length`, or None."
        )


def masking_tables(prepare: Callable[..., Any]) -> Callable[..., Any]:
    """Has SFT label the records, masks those labels, and only then lets it cut and pack them."""

    def run(trainer: Any, table: Any, processor: Any, settings: Any, packing: bool, formatter: Any, name: str) -> Any:
        if not is_ours(processor) or "labels" in next(iter(table), {}):  # the caller's own have the last word
            return prepare(trainer, table, processor, settings, packing, formatter, name)
        whole, pattern = copy.copy(settings), empty_reasoning(processor)
        whole.max_length, whole.shuffle_dataset = None, False

        def masked(record: Record) -> dict[str, list[int]]:
            ids, labels = torch.as_tensor(record["input_ids"]), torch.as_tensor(record["labels"])
            _check_cut(ids.tolist(), int((labels != IGNORED).int().argmax()), pattern, settings)
            return {"labels": labels.masked_fill(is_empty_reasoning(ids, _unlearnt(record, pattern)), IGNORED).tolist()}

        labelled = prepare(trainer, table, processor, whole, False, formatter, name)
        return prepare(trainer, labelled.map(masked), processor, settings, packing, None, name)

    return run


def marking_tables(prepare: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the column that `masking_batches` reads to the tables of DPO and KTO."""

    def run(trainer: Any, table: Any, processor: Any, settings: Any, name: str) -> Any:
        table = prepare(trainer, table, processor, settings, name)
        if not is_ours(processor):
            return table
        pattern = empty_reasoning(processor)

        def marked(record: Record) -> dict[str, list[int]]:
            for key in record.keys() & {"chosen_ids", "rejected_ids", "completion_ids"}:
                _check_cut([*record["prompt_ids"], *record[key]], len(record["prompt_ids"]), pattern, settings)
            return {UNLEARNT_COLUMN: _unlearnt(record, pattern)}

        return table.map(marked)

    return run


def masking_batches(collate: Callable[..., Any]) -> Callable[..., Any]:
    """Masks a collator's batch, which has a row for each record, or for DPO one for each side of it."""

    def run(collator: Any, records: list[Record]) -> Any:
        if is_ours(processor := getattr(collator, "processor", None)):
            if collator.max_length == _DEFAULT_LENGTH:  # one picture may fill it, and a refusal would come in mid-run
                (collator := copy.copy(collator)).max_length = None
            pattern = empty_reasoning(processor)
            patterns = [_unlearnt(record, pattern) for record in records]
        else:
            patterns = [record.get(UNLEARNT_COLUMN, ()) for record in records]
        batch = collate(collator, records)
        if not any(patterns):
            return batch
        for prefix, name, fill in (("", "labels", IGNORED), ("", "completion_mask", 0), ("KL_", "completion_mask", 0)):
            for at, row in enumerate(batch.get(prefix + name, ())):
                row[is_empty_reasoning(batch[f"{prefix}input_ids"][at], patterns[at % len(patterns)])] = fill
        return batch

    return run
