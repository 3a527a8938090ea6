"""Wrappers that keep empty reasoning out of the loss of TRL's SFT, DPO and KTO trainers, as our own collators do."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..layers.loss import IGNORED
from .requests import LOSS_KEYS
from .thinking_mode import asks_to_think, check_preference, empty_reasoning, is_empty_reasoning

Record = Mapping[str, Any]
# TRL's collators of tokenised preferences have no tokenizer, so each row brings them its `empty_reasoning`.
UNLEARNT_COLUMN = "unlearnt_ids"


def is_ours(processor: Any) -> bool:
    """Tells a processor or a tokenizer of kimi-hf's, but not by class: a checkpoint has its own copy of this code."""
    tokenizer = getattr(processor, "tokenizer", processor)
    return hasattr(tokenizer, "_vocabulary") or hasattr(tokenizer, "_keeps_messages_plain")


def _unlearnt(record: Record, pattern: list[int]) -> list[int]:
    """Returns the ids to mask in a record, and refuses one that TRL would teach wrongly even so."""
    options = record.get("chat_template_kwargs") or {}
    turns = [x for key in ("messages", "completion") if isinstance(record.get(key), list) for x in record[key]]
    answers = [x for x in turns if x.get("role") == "assistant" and "chosen" not in record]
    if flag := next((key for x in answers for key in LOSS_KEYS if x.get(key) not in (None, 1)), None):
        raise ValueError(
            f"An answer has `{flag}`, and TRL would train on it all the same. Use `kimi_hf.ConversationCollator`, or "
            "put what is not to be learnt into a `prompt`."
        )
    if isinstance(record.get("chosen"), list) and isinstance(record.get("rejected"), list):
        check_preference(record["chosen"], record["rejected"], options)
    return pattern[:1] if asks_to_think(options) else pattern  # an empty list would leave the column without a type


def masking_tables(prepare: Callable[..., Any]) -> Callable[..., Any]:
    """Has SFT label the records, masks those labels, and only then lets it cut and pack them."""

    def run(trainer: Any, table: Any, processor: Any, settings: Any, packing: bool, formatter: Any, name: str) -> Any:
        if not is_ours(processor) or "labels" in next(iter(table), {}):  # the caller's own have the last word
            return prepare(trainer, table, processor, settings, packing, formatter, name)
        whole, pattern = copy.copy(settings), empty_reasoning(processor)
        whole.max_length, whole.shuffle_dataset = None, False

        def masked(record: Record) -> dict[str, list[int]]:
            marks = is_empty_reasoning(torch.as_tensor(record["input_ids"]), _unlearnt(record, pattern))
            return {"labels": torch.as_tensor(record["labels"]).masked_fill(marks, IGNORED).tolist()}

        labelled = prepare(trainer, table, processor, whole, False, formatter, name)
        return prepare(trainer, labelled.map(masked), processor, settings, packing, None, name)

    return run


def marking_tables(prepare: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the column that `masking_batches` reads to the tables of DPO and KTO."""

    def run(trainer: Any, table: Any, processor: Any, *args: Any) -> Any:
        table = prepare(trainer, table, processor, *args)
        if not is_ours(processor):
            return table
        pattern = empty_reasoning(processor)
        return table.map(lambda record: {UNLEARNT_COLUMN: _unlearnt(record, pattern)})

    return run


def masking_batches(collate: Callable[..., Any]) -> Callable[..., Any]:
    """Masks a collator's batch, which has a row for each record, or for DPO one for each side of it."""

    def run(collator: Any, records: list[Record]) -> Any:
        if is_ours(processor := getattr(collator, "processor", None)):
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
