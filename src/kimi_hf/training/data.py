"""Reads a file of conversations, and finds what is wrong with it before a model is loaded."""

import json
import os
import re
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from transformers.utils import logging

from .collator import ConversationCollator
from .records import MEDIA_KINDS, MOVED_COLUMNS, Record, messages_of, parts_of

_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined have a byte order mark in the middle
_COMMA = re.compile(r"\s*(?:,\s*|(?=\]))")


def numbered_values(path: Path) -> Iterator[tuple[int, Any]]:
    """Values may span lines, and an array stands for its items. Raises ValueError at the first that is not JSON."""
    text, decoder = _read_text(path), json.JSONDecoder()
    at, line, counted, in_array = 0, 1, 0, False
    while (at := _after(_SPACE, text, at)) < len(text):
        line, counted = line + text.count("\n", counted, at), at
        if text[at] == "[]"[in_array]:
            at, in_array = at + 1, not in_array
            continue
        try:
            value, at = decoder.raw_decode(text, at)
            if in_array and not _COMMA.match(text, at):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
        except json.JSONDecodeError as error:
            where = f"line {error.lineno}, column {error.colno}"
            raise ValueError(f"{path}:{line}: Not valid JSON. {error.msg.removesuffix(' at')} at {where}.") from None
        except RecursionError:
            raise ValueError(f"{path}:{line}: The record is nested too deeply.") from None
        at = _after(_COMMA, text, at) if in_array else at
        yield line, value
    if in_array:
        raise ValueError(f"{path}:{line}: The file ends inside its array.")


def _after(pattern: re.Pattern[str], text: str, at: int) -> int:
    return match.end() if (match := pattern.match(text, at)) else at


def _read_text(path: Path) -> str:
    data = path.read_bytes()
    encoding = json.detect_encoding(data)  # PowerShell writes UTF-16
    try:
        return re.sub(r"\r\n?", "\n", data.decode(encoding))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise ValueError(f"{path}:{line}: The text is not {error.encoding.upper()}. Save the file as UTF-8.") from None


_MOST_PROBLEMS = 20
_SOURCE_KEY = re.compile(r"(input_)?(image|video|audio)(_url)?|url|path|bytes")


def read_conversations(
    path: str | os.PathLike[str],
    collator: ConversationCollator,
    *,
    image_root: str | os.PathLike[str] | None = None,
) -> list[Record]:
    """The records of a JSONL file or a JSON array, as a data set for Trainer.

    Each is put through `collator`, which opens its images. A ValueError lists the bad ones by line. Image paths are
    relative to the file, and must lie inside `image_root`, by default the file's folder.
    """
    path = Path(path)
    folder = Path(os.path.abspath(path)).parent
    locate = partial(_locate, folder=folder, root=Path(os.path.abspath(image_root or folder)))
    records, problems, truncated = [], [], []
    for line, value in logging.tqdm(list(numbered_values(path)), desc=f"Checking {path.name}", unit=" records"):
        try:
            records.append(record := Record(_with_full_paths(value, locate), f"{path}:{line}"))
            truncated += [line] * collator._encode_record(record.data).truncated
        except (ValueError, TypeError, OSError) as error:
            problems.append(f"{path}:{line}: {error}")
            if len(problems) == _MOST_PROBLEMS:
                problems.append("The rest of the file was not checked.")
                break
    if problems or not records:
        raise ValueError("\n".join(problems) or f"{path} has no records.")
    if truncated:
        logging.get_logger("transformers").warning(
            f"{len(truncated)} of {len(records)} records in {path} are cut to `max_length` ({collator.max_length}). "
            f"The first is on line {truncated[0]}."
        )
    return records


def _with_full_paths(value: Any, locate: Callable[[str], str]) -> dict[str, Any]:
    if value == {}:
        raise ValueError("A record needs a list of `messages`.")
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
    if not isinstance(source, str | Mapping):
        raise ValueError(f"An image, video or sound must be a path, a URL or a data URL, not {type(source).__name__}.")
    return locate(source) if isinstance(source, str) else _located(source, locate)


def _locate(source: str, folder: Path, root: Path) -> str:
    if source.lower().startswith(("http://", "https://", "data:")):
        return source
    name = urllib.request.url2pathname(source[len("file://") :]) if source.lower().startswith("file://") else source
    if not os.path.exists(folder / name):  # the file may have been written on Windows
        name = name.replace("\\", "/")
    # Links are not followed: the Hub's cache keeps a data set's files as links to another folder.
    if not (path := Path(os.path.abspath(folder / name))).is_relative_to(root):
        raise ValueError(f"{source!r:.200} lies outside {root}. To allow it, set `image_root` to a folder above both.")
    return str(path)
