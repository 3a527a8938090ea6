"""The limit on nesting in tools, tool arguments and schemas, which recursive code reads."""

import re
from collections.abc import Mapping
from typing import Any

MAX_JSON_DEPTH = 100

_TOO_DEEP = f"JSON in tools, tool arguments and schemas may be nested at most {MAX_JSON_DEPTH} levels deep."
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]', re.DOTALL)


def check_depth(value: Any, depth: int = 1) -> None:
    if isinstance(value, Mapping | list | tuple):
        if depth > MAX_JSON_DEPTH:
            raise ValueError(_TOO_DEEP)
        for child in value.values() if isinstance(value, Mapping) else value:
            check_depth(child, depth + 1)


def check_text_depth(text: str) -> None:
    """Check the first value in `text` before the recursive decoder sees it."""
    depth = 0
    for token in _STRING_OR_BRACKET.finditer(text):
        depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
        if depth > MAX_JSON_DEPTH:
            raise ValueError(_TOO_DEEP)
        if depth <= 0:
            return
