"""Keeps what TRL would drop from a record with images: its tools and options, and for a reward model the images. Keeps
it from teaching a table's gaps as arguments, and a record with no reasoning as a reason not to think.

TRL has no hook for these, so a few of its functions are wrapped as it is imported. They pass other models' calls on.
"""

import copy
import functools
import inspect
import json
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoProcessor, AutoTokenizer

from ..upstream.methods import GroupTraining, PreferenceTraining, SupervisedTraining, TrlData
from ..upstream.patches import Wrappers
from ..upstream.transformers_internals import keep_columns
from .batches import Sample, padded
from .table_rows import as_written, has_gaps
from .text_replies import marked_reader
from .thinking_mode import has_thinking_switch, leaves_thinking_open
from .trl_labels import UNLEARNT_COLUMN, Record, is_ours, marking_tables, masking_batches, masking_tables

_OPTION_COLUMNS = ("tools", "chat_template_kwargs")
_SIDES = ("chosen", "rejected")
_ANSWER_COLUMNS = ("messages", "completion", *_SIDES)
_CHAT_COLUMNS = ("prompt", *_ANSWER_COLUMNS)


def _options_of(record: Record, processor: Any) -> dict[str, Any]:
    """Gives a record's options for the chat template, as TRL reads them from a record without images."""
    tools = json.loads(tools) if isinstance(tools := record.get("tools"), str) else tools
    return ({"tools": tools} if tools else {}) | _template_options(record, lambda: has_thinking_switch(processor))


def _template_options(record: Record, has_switch: Callable[[], bool]) -> dict[str, Any]:
    options = record.get("chat_template_kwargs") or {}
    chats = {key: record[key] for key in _CHAT_COLUMNS if isinstance(record.get(key), list)}
    is_open = leaves_thinking_open((message for chat in chats.values() for message in chat), options)
    return options | {"thinking": False} if chats.keys() - {"prompt"} and is_open and has_switch() else options


def _rendering_options(render: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps TRL's rendering of a record with a prompt, so that it follows the record's tools and options."""

    def run(record: Record, processor: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_ours(processor) or args:
            return render(record, processor, *args, **kwargs)
        rest = {key: value for key, value in record.items() if key not in _OPTION_COLUMNS}
        return render(rest, processor, **_options_of(record, processor) | kwargs)

    return run


def _collating_options(collate: Callable[..., Any]) -> Callable[..., Any]:
    """Has TRL's collator follow each record's options. It would encode all records with `messages` in one call."""

    def run(collator: Any, records: list[Record]) -> Any:
        if not (is_ours(collator.processor) and "messages" in records[0]):
            return collate(collator, records)
        if not any(options := [_options_of(record, collator.processor) for record in records]):
            return collate(collator, records)
        samples, own = [], copy.copy(collator)
        for record, its_options in zip(records, options, strict=True):
            own.processor = copy.copy(collator.processor)
            own.processor.apply_chat_template = functools.partial(collator.processor.apply_chat_template, **its_options)
            samples.append(Sample.of(collate(own, [record])))
        return padded(samples, collator.processor.tokenizer.pad_token_id)

    return masking_batches(run)


def _refusing_media(tokenize: Callable[..., Any]) -> Callable[..., Any]:
    """Has TRL refuse media in a table with no column of images, of whose records it would keep only the ids."""

    def run(processor: Any, messages: Any, **options: Any) -> Any:
        contents = [x.get("content") for x in messages] if is_ours(processor) and isinstance(messages, list) else []
        parts = (part for content in contents if isinstance(content, list) for part in content)
        if any(isinstance(part, Mapping) and re.search("image|video|audio", str(part.get("type"))) for part in parts):
            raise ValueError(
                "A message holds an image or other media, which TRL would drop. Put images in an `images` column, or "
                "use `kimi_hf.ConversationCollator`."
            )
        return tokenize(processor, messages, **options)

    return run


def _keeping_options(choose_columns: Callable[..., None]) -> Callable[..., None]:
    def run(trainer: Any) -> None:
        choose_columns(trainer)
        if is_ours(trainer.processing_class):
            keep_columns(trainer, _OPTION_COLUMNS, beside="images")
            keep_columns(trainer, [UNLEARNT_COLUMN], beside="prompt_ids")

    return run


@dataclass
class _PairCollator:
    """A reward model's collator, whose batch has all chosen conversations, and then all rejected ones."""

    processor: Any
    multiple: int | None

    def __call__(self, records: Sequence[Record]) -> dict[str, Any]:
        samples = [self.encode(record, side) for side in _SIDES for record in records]
        batch = padded(samples, self.processor.tokenizer.pad_token_id, self.multiple)
        return batch | ({"margin": torch.tensor([x["margin"] for x in records])} if "margin" in records[0] else {})

    def encode(self, record: Record, side: str) -> Sample:
        images = record["images"] if "images" in record else [record["image"]]
        if isinstance(record[side], str):
            raise ValueError("A reward model takes images only with conversations, and not with plain text")
        with_images = sys.modules["trl.data_utils"].prepare_multimodal_messages
        messages = with_images([*(record.get("prompt") or ()), *record[side]], images)
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"} | _options_of(record, self.processor)
        return Sample.of(self.processor.apply_chat_template(messages, **options))

    def ids(self, record: Record) -> dict[str, list[int]]:
        """Gives both sides' token ids, from which TRL takes a record to be tokenised, and knows its length."""
        return {f"{side}_ids": self.encode(record, side).tokens["input_ids"].tolist() for side in _SIDES}


def _showing_images(initialize: Callable[..., None]) -> Callable[..., None]:
    def run(*args: Any, **kwargs: Any) -> None:
        given = inspect.signature(initialize).bind(*args, **kwargs).arguments
        processor: Any = given.get("processing_class")
        table, model = given.get("train_dataset"), given["model"]
        source = model if isinstance(model, str) else model.config.name_or_path
        has_images = table is not None and bool({"image", "images"} & next(iter(table), {}).keys())
        if has_images and processor is None:
            processor = AutoTokenizer.from_pretrained(source)
        if not is_ours(processor):
            return initialize(**given)

        given["processing_class"] = getattr(processor, "tokenizer", processor)
        if not has_images or given.get("data_collator") is not None:
            return initialize(**given)
        if not hasattr(processor, "image_processor"):
            processor = AutoProcessor.from_pretrained(processor.name_or_path or source, tokenizer=processor)
        given["data_collator"] = collator = _PairCollator(processor, None)
        for name in ("train_dataset", "eval_dataset"):
            if isinstance(tables := given.get(name), dict):
                given[name] = {key: table.map(collator.ids) for key, table in tables.items()}
            elif tables is not None:
                given[name] = tables.map(collator.ids)
        initialize(**given)
        settings = given["self"].args
        settings.remove_unused_columns, collator.multiple = False, settings.pad_to_multiple_of

    return run


def _restoring_tables(initialize: Callable[..., None]) -> Callable[..., None]:
    def run(*args: Any, **kwargs: Any) -> None:
        given = inspect.signature(initialize).bind(*args, **kwargs).arguments
        if (processor := _our_encoder(given)) is None:
            return initialize(*args, **kwargs)
        # A collator of the caller's own has the last word on thinking.
        chooses_mode = given.get("data_collator") is None and has_thinking_switch(processor)
        for name in ("train_dataset", "eval_dataset"):
            if isinstance(tables := given.get(name), dict):
                given[name] = {key: _restored(table, chooses_mode) for key, table in tables.items()}
            elif tables is not None:
                given[name] = _restored(tables, chooses_mode)
        initialize(**given)

    return run


def _for_reward_models(initialize: Callable[..., None]) -> Callable[..., None]:
    return _restoring_tables(functools.wraps(initialize)(_showing_images(initialize)))


def _our_encoder(given: Mapping[str, Any]) -> Any:
    """Returns the tokenizer or the processor of a trainer with these arguments, if its model is one of ours."""
    if (processor := given.get("processing_class")) is None:
        if not isinstance(model := given.get("model"), str) and not hasattr(model, "_base_record"):
            return None
        with suppress(OSError, ValueError):  # TRL will say so itself
            source = model if isinstance(model, str) else model.config.name_or_path  # type: ignore[union-attr]
            processor = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    return processor if is_ours(processor) else None


def _restored(table: Any, chooses_mode: bool) -> Any:
    """Gives the table with its rows as they were written, and if it `chooses_mode`, with their thinking modes.

    The columns that change become JSON, which has no gaps. With images, each record's mode is chosen later.
    """
    if not (features := getattr(table, "features", None)) or getattr(table, "format", {}).get("type") is not None:
        return table
    read = [name for name in (*_CHAT_COLUMNS, *_OPTION_COLUMNS) if name in features]
    changed = [name for name in read if has_gaps(features[name], name)]
    has_answers = any(name in _ANSWER_COLUMNS and hasattr(features[name], "feature") for name in read)
    if chooses_mode := chooses_mode and has_answers and not {"image", "images"} & features.keys():
        changed.append("chat_template_kwargs")
    if not changed:
        return table

    def restore(*values: Any) -> dict[str, Any]:
        row = as_written(dict(zip(read, values, strict=True)), features, decoded=True)
        row["chat_template_kwargs"] = _template_options(row, lambda: chooses_mode)
        return {name: row[name] for name in changed}

    library = sys.modules["datasets"]
    exact = {
        name: library.Json() if name == "chat_template_kwargs" else library.List(library.Json()) for name in changed
    }
    return table.map(restore, input_columns=read, features=library.Features({**features, **exact}))


def _parsing_replies(generate: Callable[..., Any]) -> Callable[..., Any]:
    """Parses replies for reward functions. Without a `response_template`, TRL would leave reasoning in the answer."""

    def run(trainer: Any, prompts: list[Any]) -> Any:
        results, processor = generate(trainer, prompts), trainer.processing_class
        tokenizer = getattr(processor, "tokenizer", processor)
        if is_ours(tokenizer) and tokenizer.response_template is None and isinstance(prompts[0], list):
            prompt_ids, completion_ids, *others = results
            replies = next(x for x in others if isinstance(x, list) and isinstance(x[0][0], Mapping))
            for prompt, ids, turns in zip(prompt_ids, completion_ids, replies, strict=True):
                (reader := marked_reader(tokenizer, prompt)).feed(ids)
                reader.flush()
                turns[:] = [reader.message(has_its_end=True)]
        return results

    return run


_FOR_TEXT = {TrlData.tokenize.name: _refusing_media}
_FOR_BOTH = _FOR_TEXT | {"apply_chat_template": _rendering_options}
_CHOOSE_COLUMNS, _PREPARE_DATA = SupervisedTraining.choose_columns.name, PreferenceTraining.prepare_data.name


def _for_preferences(trainer: str, data: str) -> dict[str, Callable[..., Any]]:
    return _FOR_BOTH | {
        f"{trainer}.__init__": _restoring_tables,
        f"{trainer}.{_CHOOSE_COLUMNS}": _keeping_options,
        f"{trainer}.{_PREPARE_DATA}": marking_tables,
        f"DataCollatorFor{data}.torch_call": masking_batches,
        f"DataCollatorForVision{data}.torch_call": masking_batches,
    }


def _for_rewards(trainer: str) -> dict[str, Callable[..., Any]]:
    return {f"{trainer}.__init__": _restoring_tables, f"{trainer}.{GroupTraining.generate.name}": _parsing_replies}


TRL_WRAPPERS: Wrappers = {
    "trl.trainer.sft_trainer": {
        **_FOR_BOTH,
        "DataCollatorForVisionLanguageModeling.torch_call": _collating_options,
        "SFTTrainer.__init__": _restoring_tables,
        f"SFTTrainer.{_CHOOSE_COLUMNS}": _keeping_options,
        f"SFTTrainer.{SupervisedTraining.prepare_data.name}": masking_tables,
    },
    "trl.trainer.dpo_trainer": _for_preferences("DPOTrainer", "Preference"),
    "trl.trainer.kto_trainer": _for_preferences("KTOTrainer", "UnpairedPreference"),
    "trl.trainer.grpo_trainer": _for_rewards("GRPOTrainer"),
    "trl.trainer.rloo_trainer": _for_rewards("RLOOTrainer"),
    "trl.trainer.reward_trainer": {**_FOR_TEXT, "RewardTrainer.__init__": _for_reward_models},
}
