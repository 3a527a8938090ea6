"""Reads conversations, and finds what is wrong with them before a model is loaded."""

import copy
import os
from bisect import bisect
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, Self

import numpy as np
from transformers.utils import logging

from ..terminal import plain
from .collator import ConversationCollator
from .layouts import read_record, renamed
from .media_files import MediaFiles
from .records import Record, is_plain_text, with_last_turn_only
from .tables import Table, open_tables

MOST_PROBLEMS = 20
WAS_BAD = "The record was bad when the run began."

# Makes a conversation of a record in any layout, with its media in its messages. It also names the keys left out.
ReadConversation = Callable[[Any], tuple[dict[str, Any], list[str]]]
# Makes what a method trains on of a record, which may hold several conversations, but for the ignored keys.
ReadExample = Callable[[Any, Collection[str], ReadConversation], tuple[dict[str, Any], list[str]]]


@dataclass(frozen=True)
class Reading:
    """How a file's records are read."""

    ignored: Collection[str] = ()  # keys, in lower case
    lenient: bool = False  # as in `Record`
    new_names: Mapping[str, str] = field(default_factory=dict)  # of columns, by their own in lower case
    last_turn_only: bool = False
    skips_bad: bool = False
    example: ReadExample | None = None  # unless a record is one conversation

    def conversation(self, record: Any, media: MediaFiles, folder: Path | None) -> tuple[dict[str, Any], list[str]]:
        fields, left_out = read_record(record, self.ignored, self.lenient)
        fields = media.in_record(fields, folder)
        return with_last_turn_only(fields) if self.last_turn_only and not is_plain_text(fields) else fields, left_out


class Conversations(Sequence[Record]):
    """A data set for Trainer. A record is read from disk when it is asked for."""

    def __init__(self, tables: list[tuple[Table, MediaFiles]], reading: Reading) -> None:
        self._tables, self._reading = tables, reading
        self._starts = [0, *accumulate(len(table.rows) for table, _ in tables)]
        self.rows = np.arange(self._starts[-1])  # of the records, counted through all the tables

        # `check` finds these.
        self.lengths = np.zeros_like(self.rows)  # in tokens, with those of images
        self.left_out: Counter[str] = Counter()  # the number of records with each key that is not read
        self.modes: Counter[str] = Counter()  # the number of conversations that are taught in each mode of thinking
        self.skipped: list[str] = []  # each bad record's place and fault
        self.bad_rows: list[int] = []

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        whole = cls([table for part in parts for table in part._tables], parts[0]._reading)
        starts = [*accumulate((part.all_rows for part in parts[:-1]), initial=0)]
        whole.rows = np.concatenate([part.rows + start for part, start in zip(parts, starts, strict=True)])
        whole.lengths = np.concatenate([part.lengths for part in parts])
        for part, start in zip(parts, starts, strict=True):
            whole.bad_rows += [row + start for row in part.bad_rows]
            whole.left_out += part.left_out
            whole.modes += part.modes
            whole.skipped += part.skipped
        return whole

    def selected(self, places: np.ndarray | slice) -> Self:
        chosen = copy.copy(self)
        chosen.rows, chosen.lengths = self.rows[places], self.lengths[places]
        return chosen

    @property
    def all_rows(self) -> int:
        """Gives the number of records in the tables, selected or not."""
        return self._starts[-1]

    @property
    def tokens(self) -> int:
        return int(self.lengths.sum())

    @property
    def longest(self) -> int:
        return int(self.lengths.max(initial=0))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(place := range(len(self))[index], range):
            return [self[each] for each in place]
        table, media = self._tables[at := bisect(self._starts, number := int(self.rows[place])) - 1]
        source, reading = plain(table.place(row := number - self._starts[at])), self._reading
        conversation = partial(reading.conversation, media=media, folder=table.folder)
        try:
            record = renamed(table.record(row, reading.lenient), reading.new_names)
            example = reading.example
            fields, left_out = example(record, reading.ignored, conversation) if example else conversation(record)
            return Record(fields, source, left_out, reading.lenient)
        except (ValueError, TypeError, OSError) as error:
            raise ValueError(f"{source}: {plain(error)}") from None

    def check(
        self, name: str, collator: ConversationCollator, may_cut: bool = True, were_bad: Collection[int] = ()
    ) -> None:
        """Raises a ValueError that lists the bad records, unless they are to be skipped and there are good ones.

        Without `may_cut`, records that are too long are bad. The rows that `were_bad` stay so, since the steps of a
        resumed run would otherwise change.
        """
        problems: list[str] = []
        cut: list[str] = []
        self._refresh_media(True)
        for index in logging.tqdm(range(len(self)), desc=f"Checking {plain(Path(name).name)}", unit=" records"):
            if len(problems) == MOST_PROBLEMS and not self._reading.skips_bad:
                problems.append("The rest of the file was not checked.")
                break
            try:
                found = collator._measure(record := self[index])
            except ValueError as error:
                problems.append(str(error))
                continue
            if found.truncated and not may_cut:
                problems.append(
                    f"{record.source}: The record has more than {collator.max_length:,} tokens. Give a --max_length: "
                    "a larger one to keep its end, or any other to cut it there."
                )
                continue
            if self.rows[index] in were_bad:
                problems.append(f"{record.source}: {WAS_BAD}")
                continue
            cut += [record.source] * found.truncated
            self.lengths[index] = found.length
            self.modes.update([found.mode] if found.mode else [])
            self.left_out.update({*map(str, record.left_out), *["reasoning_content"] * found.drops_reasoning})
        self._refresh_media(False)
        if not (good := self.lengths > 0).any() or (problems and not self._reading.skips_bad):
            raise ValueError("\n".join(problems[: MOST_PROBLEMS + 1]) or f"{plain(name)} has no records.")
        self.skipped, self.bad_rows = problems, self.rows[~good].tolist()
        self.rows, self.lengths = self.rows[good], self.lengths[good]
        if cut:
            logging.get_logger("transformers").warning(
                f"{len(cut)} of {len(self)} records are cut to `max_length` ({collator.max_length}). "
                f"The first is {cut[0]}."
            )

    def _refresh_media(self, refreshes: bool) -> None:
        for _, media in self._tables:
            media.refreshes = refreshes


def open_conversations(
    name: str | os.PathLike[str],
    root: str | os.PathLike[str] | None,
    split: str,
    processor: Any = None,
    reading: Reading | None = None,
) -> Conversations:
    """Opens a data set without reading any record. `processor` has the limits for URLs."""
    reading = reading or Reading()
    tables = open_tables(name, split, keeps_broken_lines=reading.skips_bad)
    root = root or (name if os.path.isdir(name) else tables[0].folder if tables else None)
    limits = getattr(getattr(processor, "image_processor", None), "_limits", None)
    media = MediaFiles(None if root is None else Path(os.path.abspath(root)), limits, follows_links=not reading.lenient)
    return Conversations([(table, media) for table in tables], reading)


def read_conversations(
    path: str | os.PathLike[str],
    collator: ConversationCollator,
    *,
    image_root: str | os.PathLike[str] | None = None,
    split: str = "train",
    ignore_columns: Iterable[str] = (),
) -> Conversations:
    """Reads the records of a JSONL, JSON, CSV, text or Parquet file, a folder of those, or a data set on the Hub.

    Each is put through `collator`, which opens its images. A ValueError lists the bad ones by line or row. Image paths
    are relative to their file, and must lie inside `image_root`, by default the data's folder. A record is bad if it
    has text or media that training would not read, unless `ignore_columns` names the key.
    """
    keys = {key.strip().lower() for key in ([ignore_columns] if isinstance(ignore_columns, str) else ignore_columns)}
    records = open_conversations(path, image_root, split, collator.processor, Reading(keys))
    records.check(str(path), collator)
    return records
