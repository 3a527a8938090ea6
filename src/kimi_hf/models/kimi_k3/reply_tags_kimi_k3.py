"""Cuts a reply into text and tags. K3 sometimes leaves out one of a tag's three parts, so each is optional."""

import difflib
import re
from typing import NamedTuple

from .segments_kimi_k3 import OPEN

_NAMES = ("think", "response", "tools", "call", "argument", "json", "message")
_NAME = "|".join(_NAMES)
_ATTRIBUTES = r'(?:\s+[^\s="]+="[^"]*+")*+'
_ATTRIBUTE = re.compile(r'\s([^\s="]+)="([^"]*)"')
_WHOLE = re.compile(rf'\s*([^\s="]{{0,24}})({_ATTRIBUTES})\s*')
_AT_START = re.compile(rf"\s*({_NAME})({_ATTRIBUTES})")
_AT_END = re.compile(rf"({_NAME})({_ATTRIBUTES})\Z")
_BY_ATTRIBUTE = {"tool": "call", "key": "argument", "role": "message", "type": "json"}
_LONGEST_PLAIN = 24  # characters, of a tag that has no attributes


class Tag(NamedTuple):
    name: str  # empty if nothing shows which it is
    opens: bool | None  # None if its first marker is missing
    attributes: dict[str, str]


class TagReader:
    """Each call gives the text and the tags that it completes, in order."""

    def __init__(self) -> None:
        self._opens: bool | None = None  # set while inside a tag
        self._held: list[str] = []

    def text(self, text: str, streams: bool) -> list[str | Tag]:
        """Text that `streams` is passed on at once, but for an end that may turn out to be a tag's name."""
        self._held.append(text)
        if self._opens is not None:
            if len(self._held) != _LONGEST_PLAIN or not "".join(self._held).startswith(("think", "response")):
                return []
            return self._end_tag()  # its last marker is missing, and the rest is text
        if not streams:
            return []
        held = "".join(self._held)
        ends = (held[-size:] for size in range(min(len(held), 8), 0, -1))
        kept = next((end for end in ends if any(name.startswith(end) for name in _NAMES)), "")
        self._held = [kept]
        return [held.removesuffix(kept)]

    def start(self, marker: str) -> list[str | Tag]:
        items = self.flush()
        self._opens = marker == OPEN
        return items

    def end(self) -> list[str | Tag]:
        held = "".join(self._held)
        if self._opens is not None and (match := _WHOLE.fullmatch(f" {held}" if held.startswith('"') else held)):
            tag, self._opens, self._held = _tag(match, self._opens), None, []
            return [tag]
        items = [] if self._opens is None else self._end_tag()
        held, self._held = "".join(self._held), []
        return [*items, held[: match.start()], _tag(match, None)] if (match := _AT_END.search(held)) else [*items, held]

    def flush(self, cut: bool = False) -> list[str | Tag]:
        """At a marker, or where the reply is `cut`, perhaps within a tag's name."""
        if cut and self._opens is not None and any(name.startswith("".join(self._held)) for name in _NAMES):
            self._held, self._opens = [], None
        items = [] if self._opens is None else self._end_tag()
        held, self._held = "".join(self._held), []
        return [*items, held]

    def _end_tag(self) -> list[str | Tag]:
        held, opens, self._opens = "".join(self._held), self._opens, None
        if match := _AT_START.match(held) or re.match(
            rf'()((?=\s+(?:{"|".join(_BY_ATTRIBUTE)})="){_ATTRIBUTES})', held
        ):
            self._held = [held[match.end() :]]
            return [_tag(match, opens)]
        self._held = [held]
        return []


def _tag(match: re.Match[str], opens: bool | None) -> Tag:
    attributes = {key: x.replace("&quot;", '"').replace("&amp;", "&") for key, x in _ATTRIBUTE.findall(match[2])}
    if (name := match[1]) not in _NAMES:
        guesses = [kind for key, kind in _BY_ATTRIBUTE.items() if key in attributes]
        name = next(iter(guesses or difflib.get_close_matches(name, _NAMES, 1)), "")
    return Tag(name, opens, attributes)
