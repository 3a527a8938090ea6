"""Reads conversations, and finds what is wrong with them before a model is loaded."""

import os
from bisect import bisect
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

from transformers.utils import logging

from ..terminal import plain
from .collator import ConversationCollator
from .layouts import read_record
from .media_files import MediaFiles
from .records import Record
from .tables import Table, open_tables

_MOST_PROBLEMS = 20


class Conversations(Sequence[Record]):
    """A data set for Trainer. A record is read from disk when it is asked for."""

    def __init__(self, tables: list[Table], media: MediaFiles, ignored: set[str], lenient: bool) -> None:
        self._tables, self._media, self._ignored, self._lenient = tables, media, ignored, lenient
        self._starts = [0, *accumulate(len(table.rows) for table in tables)]

        # `check` finds these.
        self.tokens = self.longest = 0
        self.left_out: Counter[str] = Counter()  # the number of records with each key that is not read
        self.modes: Counter[str] = Counter()  # the number of conversations that are taught in each mode of thinking

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(place := range(len(self))[index], range):
            return [self[each] for each in place]
        table = self._tables[at := bisect(self._starts, place) - 1]
        source = plain(table.place(row := place - self._starts[at]))
        try:
            fields, left_out = read_record(table.record(row, self._lenient), self._ignored, self._lenient)
            return Record(self._media.in_record(fields, table.folder), source, left_out, self._lenient)
        except (ValueError, TypeError, OSError) as error:
            raise ValueError(f"{source}: {plain(error)}") from None

    def check(self, name: str, collator: ConversationCollator, may_cut: bool = True) -> None:
        """Raises a ValueError that lists the bad records. Unless it `may_cut` them, those that are too long are bad."""
        problems: list[str] = []
        cut: list[str] = []
        self._media.refreshes = True
        for index in logging.tqdm(range(len(self)), desc=f"Checking {plain(Path(name).name)}", unit=" records"):
            if len(problems) == _MOST_PROBLEMS:
                problems.append("The rest of the file was not checked.")
                break
            try:
                sample = collator._encode_record(record := self[index])
            except ValueError as error:
                problems.append(str(error))
                continue
            if sample.truncated and not may_cut:
                problems.append(
                    f"{record.source}: The record has more than {collator.max_length:,} tokens. Give a --max_length: "
                    "a larger one to keep its end, or any other to cut it there."
                )
            cut += [record.source] * sample.truncated
            self.tokens += (length := len(sample.tokens["labels"]))
            self.longest = max(self.longest, length)
            mode, drops_reasoning = collator._thinking_of(record)
            self.modes.update([mode] if mode else [])
            self.left_out.update({*map(str, record.left_out), *["reasoning_content"] * drops_reasoning})
        self._media.refreshes = False
        if problems or not self:
            raise ValueError("\n".join(problems) or f"{plain(name)} has no records.")
        if cut:
            logging.get_logger("transformers").warning(
                f"{len(cut)} of {len(self)} records are cut to `max_length` ({collator.max_length}). "
                f"The first is {cut[0]}."
            )


def open_conversations(
    name: str | os.PathLike[str],
    root: str | os.PathLike[str] | None,
    split: str,
    processor: Any = None,
    ignored: Iterable[str] = (),
    lenient: bool = False,
) -> Conversations:
    """No record is read yet. `processor` has the limits for URLs, and `lenient` is as in `Record`."""
    tables = open_tables(name, split)
    root = root or (name if os.path.isdir(name) else tables[0].folder if tables else None)
    limits = getattr(getattr(processor, "image_processor", None), "_limits", None)
    media = MediaFiles(None if root is None else Path(os.path.abspath(root)), limits, follows_links=not lenient)
    keys = {key.strip().lower() for key in ([ignored] if isinstance(ignored, str) else ignored)}
    return Conversations(tables, media, keys, lenient)


def read_conversations(
    path: str | os.PathLike[str],
    collator: ConversationCollator,
    *,
    image_root: str | os.PathLike[str] | None = None,
    split: str = "train",
    ignore_columns: Iterable[str] = (),
) -> Conversations:
    """The records of a JSONL, JSON, CSV or Parquet file, a folder of those, or a data set on the Hub.

    Each is put through `collator`, which opens its images. A ValueError lists the bad ones by line or row. Image paths
    are relative to their file, and must lie inside `image_root`, by default the data's folder. A record is bad if it
    has text or media that training would not read, unless `ignore_columns` names the key.
    """
    records = open_conversations(path, image_root, split, collator.processor, ignore_columns)
    records.check(str(path), collator)
    return records
