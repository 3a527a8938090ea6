"""Reads conversations, and finds what is wrong with them before a model is loaded."""

import os
import re
import urllib.request
from bisect import bisect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from transformers.utils import logging

from .collator import ConversationCollator
from .layouts import in_our_layout
from .records import MEDIA_KINDS, MOVED_COLUMNS, Record, is_plain_text, messages_of, parts_of
from .tables import Table, open_tables

_MOST_PROBLEMS = 20
_SOURCE_KEY = re.compile(r"(input_)?(image|video|audio)(_url)?|url|path|bytes")


class Conversations(Sequence[Record]):
    """A data set for Trainer. A record is read from disk when it is asked for."""

    def __init__(self, tables: list[Table], root: Path | None) -> None:
        self._tables, self._root = tables, root
        self._starts = [0, *accumulate(len(table.rows) for table in tables)]
        self.tokens = self.longest = 0  # once they have been checked

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(place := range(len(self))[index], range):
            return [self[each] for each in place]
        table = self._tables[at := bisect(self._starts, place) - 1]
        source = table.place(row := place - self._starts[at])
        try:
            locate = partial(_locate, folder=table.folder or self._root, root=self._root)
            return Record(_with_full_paths(in_our_layout(table.record(row)), locate), source)
        except (ValueError, TypeError) as error:
            raise ValueError(f"{source}: {error}") from error


def open_conversations(name: str | os.PathLike[str], root: str | os.PathLike[str] | None, split: str) -> Conversations:
    tables = open_tables(name, split)
    root = root or (name if os.path.isdir(name) else tables[0].folder if tables else None)
    return Conversations(tables, None if root is None else Path(os.path.abspath(root)))


def read_conversations(
    path: str | os.PathLike[str],
    collator: ConversationCollator,
    *,
    image_root: str | os.PathLike[str] | None = None,
    split: str = "train",
) -> Conversations:
    """The records of a JSONL, JSON, CSV or Parquet file, a folder of those, or a data set on the Hub.

    Each is put through `collator`, which opens its images. A ValueError lists the bad ones by line or row. Image paths
    are relative to their file, and must lie inside `image_root`, by default the data's folder.
    """
    records, problems, truncated, first = open_conversations(path, image_root, split), [], 0, ""
    for index in logging.tqdm(range(len(records)), desc=f"Checking {Path(path).name}", unit=" records"):
        try:
            sample = collator._encode_record(record := records[index])
        except ValueError as error:
            problems.append(str(error))
            if len(problems) == _MOST_PROBLEMS:
                problems.append("The rest of the file was not checked.")
                break
            continue
        records.tokens += (length := len(sample.tokens["labels"]))
        records.longest, truncated = max(records.longest, length), truncated + sample.truncated
        first = first or record.source * sample.truncated
    if problems or not records:
        raise ValueError("\n".join(problems) or f"{path} has no records.")
    if truncated:
        logging.get_logger("transformers").warning(
            f"{truncated} of {len(records)} records are cut to `max_length` ({collator.max_length}). "
            f"The first is {first}."
        )
    return records


def _with_full_paths(value: Any, locate: Callable[[str], str]) -> dict[str, Any]:
    if value == {}:
        raise ValueError("A record needs a list of `messages`.")
    if is_plain_text(value):
        return dict(value)
    messages = messages_of(value)
    for part in (part for message in messages for part in parts_of(message)):
        part.update(_located(part, locate))
        kind = str(part.get("type")).removesuffix("_url")
        if kind in MEDIA_KINDS:  # its path has been checked, so it counts as the caller's own
            part.update({"type": kind} | ({kind: part.pop(f"{kind}_url")} if f"{kind}_url" in part else {}))
    return {key: item for key, item in value.items() if key not in MOVED_COLUMNS} | {"messages": messages}


def _located(fields: Mapping[str, Any], locate: Callable[[str], str]) -> dict[str, Any]:
    located = dict(fields)
    for key, source in fields.items():
        if key in ("base64", "data") and source is not None:
            # Without the prefix it would first be tried as a path.
            located[key] = source if str(source).startswith("data:") else f"data:;base64,{source}"
        elif _SOURCE_KEY.fullmatch(key) and source is not None:
            located[key] = _located_source(source, locate)
    return located


def _located_source(source: Any, locate: Callable[[str], str]) -> Any:
    if isinstance(source, list):  # a video's frames
        return [_located_source(frame, locate) for frame in source]
    if isinstance(data := source.get("bytes") if isinstance(source, Mapping) else source, bytes):  # from a table
        return data
    if not isinstance(source, str | Mapping):
        raise ValueError(f"An image, video or sound must be a path, a URL or a data URL, not {type(source).__name__}.")
    return locate(source) if isinstance(source, str) else _located(source, locate)


def _locate(source: str, folder: Path | None, root: Path | None) -> str:
    if source.lower().startswith(("http://", "https://", "data:")):
        return source
    if folder is None or root is None:
        raise ValueError(f"{source!r:.200} is a path. Set `image_root` to the folder that it starts from.")
    name = urllib.request.url2pathname(source[len("file://") :]) if source.lower().startswith("file://") else source
    if not os.path.exists(folder / name):  # the file may have been written on Windows
        name = name.replace("\\", "/")
    # Links are not followed: the Hub's cache keeps a data set's files as links to another folder.
    if not (path := Path(os.path.abspath(folder / name))).is_relative_to(root):
        raise ValueError(f"{source!r:.200} lies outside {root}. To allow it, set `image_root` to a folder above both.")
    return str(path)
