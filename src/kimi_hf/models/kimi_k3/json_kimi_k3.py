"""JSON as K3's prompts and replies hold it."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..chat.json_depth import check_depth, check_text_depth

_SPACE = r"[ \t\n\r]*"
_OBJECT_START = re.compile(rf"{_SPACE}\{{{_SPACE}")
_COLON = re.compile(rf"{_SPACE}:{_SPACE}")
_MEMBER_END = re.compile(rf"{_SPACE}([,}}]){_SPACE}")
# Numbers are copied from the source and only their type matters, so Python's limit on digits need not apply.
_MEMBER_DECODER = json.JSONDecoder(strict=False, parse_int=float)


class Argument(NamedTuple):
    key: str
    type: str
    body: str


def compact_json(value: Any) -> str:
    check_depth(value)
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=True)


def parse_json(text: str) -> Any:
    check_text_depth(text)
    return json.loads(text, strict=False)


def arguments_from_mapping(arguments: Mapping[str, Any]) -> list[Argument]:
    check_depth(arguments)
    return [_argument(str(key), value, json.dumps(value, ensure_ascii=False)) for key, value in arguments.items()]


def arguments_from_text(text: str) -> list[Argument] | None:
    """The members of the JSON object that `text` starts with, as they were typed. None if it starts with none."""
    if not (start := _OBJECT_START.match(text)):
        return None
    check_text_depth(text)
    position = start.end()
    if text.startswith("}", position):
        return []
    arguments = []
    try:
        while text.startswith('"', position):
            key, position = _MEMBER_DECODER.raw_decode(text, position)
            if not (colon := _COLON.match(text, position)):
                return None
            value, position = _MEMBER_DECODER.raw_decode(text, colon.end())
            arguments.append(_argument(key, value, text[colon.end() : position]))
            if not (end := _MEMBER_END.match(text, position)):
                return None
            if end[1] == "}":
                return arguments
            position = end.end()
    except json.JSONDecodeError:
        return None
    return None


def _argument(key: str, value: Any, source: str) -> Argument:
    match value:
        case str():
            return Argument(key, "string", value)
        case None:
            return Argument(key, "null", source)
        case bool():
            return Argument(key, "boolean", source)
        case int() | float():
            return Argument(key, "number", source)
        case list() | tuple():
            return Argument(key, "array", source)
    return Argument(key, "object", source)
