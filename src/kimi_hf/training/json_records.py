"""The values in a JSONL or JSON file, each with its line number."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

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
