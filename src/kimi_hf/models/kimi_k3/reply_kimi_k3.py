"""Reads K3's replies from their ids, so that a marker is never confused with its spelling."""

import codecs
import dataclasses
import difflib
import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from transformers.generation.streamers import BaseStreamer

from ...processing.segments import CLOSE, END_OF_MESSAGE, OPEN, SEP
from ...processing.vocabulary import Vocabulary
from .chat_kimi_k3 import parse_json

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
    """Splits a reply into text and tags. Each call gives those that it completes, in order."""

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
        """Passes on what is held, at a marker or where the reply is `cut`, perhaps within a tag's name."""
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


_VERBATIM = {"content": "text", "content_args": {"strip": False}}
_OPEN, _CLOSE, _SEP = map(re.escape, (OPEN, CLOSE, SEP))

# The pipelines call `parse_response` only for a tokenizer that has a template. This one is read by transformers' own
# `get_response_parser`, which matches text, and knows neither escapes in attributes nor the `json` element.
RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": f'{OPEN}message role="assistant"{SEP}',
    "fields": {
        "reasoning_content": {"open": f"{OPEN}think{SEP}", "close": f"{CLOSE}think{SEP}", **_VERBATIM},
        "content": {"open": f"{OPEN}response{SEP}", "close": f"{CLOSE}response{SEP}", **_VERBATIM},
        "tool_calls": {
            "open_pattern": rf'{_OPEN}call tool="(?P<name>[^"]*)" index="\d+"{_SEP}',
            "close": f"{CLOSE}call{SEP}",
            "repeats": True,
            "content": "xml-inline",
            "content_args": {
                "tag_pattern": rf'{_OPEN}argument key="(?P<key>[^"]*)" type="(?P<type>\w+)"{_SEP}'
                rf"(?P<value>.*?){_CLOSE}argument{_SEP}",
                "value_parser": {"name": "json", "args": {"allow_non_json": True}},
                "value_parser_by": {"group": "type", "parsers": {"string": {"name": "text", "args": {"strip": False}}}},
            },
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
    },
}


@dataclasses.dataclass
class _Call:
    """A tool call that is still open."""

    name: str | None
    arguments: dict[str, Any] | str = dataclasses.field(default_factory=dict)
    element: Tag | None = None  # the `argument` or `json` that is open
    body: list[str] = dataclasses.field(default_factory=list)  # of that element, or since the last one
    stray: list[str] = dataclasses.field(default_factory=list)  # text whose key is lost
    writer: "_JsonWriter | None" = None  # if the call is streamed
    has_json_element: bool = False

    def end_element(self) -> None:
        body, tag, self.body, self.element = "".join(self.body), self.element, [], None
        if tag is not None and tag.name == "json":
            self.has_json_element = True
            self.arguments = value if isinstance(value := _json_or_text(body), dict) else body
        elif tag is not None and "key" in tag.attributes and isinstance(self.arguments, dict):
            is_string = tag.attributes.get("type", "string") == "string"
            self.arguments[tag.attributes["key"]] = body if is_string else _json_or_text(body)
        elif body.strip():
            self.stray.append(body)

    def as_text(self) -> str:
        """Gives the arguments as text, so that ones which are not all there cannot pass for whole."""
        known = self.arguments
        texts = [known] if isinstance(known, str) else [f"{key}: {value}" for key, value in known.items()]
        return "\n".join([*texts, *self.stray])


class _JsonWriter:
    """Spells a call's arguments as JSON while they are read. Only a call that is whole gets its closing brace."""

    def __init__(self) -> None:
        self._members = 0
        self._kind: str | None = None  # of the argument that is open
        self._in_string = self._after_backslash = self._damaged = False

    def open(self, element: Tag) -> str:
        if element.name != "argument" or "key" not in element.attributes:
            return ""
        self._kind, self._members = element.attributes.get("type", "string"), self._members + 1
        start = f"{'{' if self._members == 1 else ', '}{_as_json(element.attributes['key'])}: "
        return start + '"' * (self._kind == "string")

    def text(self, text: str) -> str:
        if self._kind == "string":
            return _as_json(text)[1:-1]
        return "".join(map(self._strict, text)) if self._kind in ("array", "object") else ""

    def _strict(self, character: str) -> str:
        """Escapes a control character inside a string. The model may write a line break there, and JSON has none."""
        if self._in_string and character < " ":
            return _as_json(character)[1:-1]
        self._in_string ^= character == '"' and not self._after_backslash
        self._after_backslash = character == "\\" and not self._after_backslash
        return character

    def close(self, body: str) -> str:
        kind, self._kind = self._kind, None
        if kind in ("array", "object"):
            self._damaged |= _json_or_text(body) is body
            return ""
        return "" if kind is None else '"' if kind == "string" else _as_json(_json_or_text(body))

    def end(self, arguments: dict[str, Any] | str, has_json_element: bool) -> str:
        whole = arguments if isinstance(arguments, str) else _as_json(arguments)
        if not self._members:
            return whole
        return f"\n{whole}" if self._damaged or has_json_element or isinstance(arguments, str) else "}"


class ReplyParser:
    """Takes a reply's ids as they come, and builds the assistant's message. A damaged tag loses no text.

    The prompt says which element is open at the start. Without one, the reply starts as reasoning.
    With `streams_calls` there are two more channels: "call" has a call's name, and "arguments" continues its JSON.
    """

    def __init__(self, vocabulary: Vocabulary, prompt: Sequence[int] = (), streams_calls: bool = False) -> None:
        self._vocabulary, self._reader, self._streams_calls = vocabulary, TagReader(), streams_calls
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._channel: str | None = "reasoning"  # None between elements, and within a call
        self._texts: dict[str, list[str]] = {"reasoning": [], "content": []}
        self._pieces: list[tuple[str, str]] = []  # not yet given to the caller
        self._calls: list[dict[str, Any]] = []
        self._call: _Call | None = None
        self._thought = self._ended = self._whole = False

        end_id = vocabulary.special_ids[END_OF_MESSAGE]
        start = next((index for index in range(len(prompt), 0, -1) if prompt[index - 1] == end_id), 0)
        if vocabulary.special_ids[OPEN] in prompt[start:]:
            self.feed(prompt[start:])
            self.flush()
        self._ended = self._whole = False

    @property
    def is_reasoning(self) -> bool:
        return self._channel == "reasoning"

    def feed(self, ids: Iterable[int]) -> list[tuple[str, str]]:
        """Reads more ids, and returns the (channel, text) pieces that they complete."""
        for index in ids:
            if self._ended:
                break
            is_marker = index in self._vocabulary.special_range
            text = self._utf8.decode(b"" if is_marker else self._vocabulary.bytes_of(index), final=is_marker)
            in_argument = bool(self._call and self._call.writer and self._call.element)
            self._read(self._reader.text(text, streams=in_argument or self._channel is not None) if text else [])
            if is_marker:
                self._read_marker(self._vocabulary.spellings[index])
        pieces, self._pieces = self._pieces, []
        return pieces

    def flush(self) -> list[tuple[str, str]]:
        """Ends the reply, and gives up on a character or a tag whose rest has not come."""
        self._read(self._reader.text(self._utf8.decode(b"", final=True), streams=False))
        self._read(self._reader.flush(cut=True))
        return self.feed(())

    def message(self, has_its_end: bool) -> dict[str, Any]:
        """Builds the message. `has_its_end` is false for text, from which decoding may have dropped the last marker."""
        self.flush()
        message: dict[str, Any] = {"role": "assistant"}
        if reasoning := "".join(self._texts["reasoning"]):
            message["reasoning_content"] = reasoning
        message["content"] = "".join(self._texts["content"])
        if self._calls:
            message["tool_calls"] = [{"type": "function", "function": call} for call in self._calls]
        if not self._ended and (self._channel == "reasoning" or (has_its_end and not self._whole)):
            message["finish_reason"] = "length"
        return message

    def _read_marker(self, marker: str) -> None:
        if marker in (OPEN, CLOSE):
            self._read(self._reader.start(marker))
        elif marker == SEP:
            self._read(self._reader.end())
        elif marker in (END_OF_MESSAGE, "[EOS]"):
            self._read(self._reader.flush())
            self._end_call(complete=self._call is None or self._call.element is None)
            self._ended = True

    def _read(self, items: list[str | Tag]) -> None:
        for item in items:
            if isinstance(item, Tag):
                self._read_tag(item)
            elif self._call is not None:
                self._call.body.append(item)
                if self._call.writer:
                    self._add_arguments(self._call.writer.text(item))
            elif item and (self._channel or item.strip()):
                self._add(self._channel or "content", item)

    def _add(self, channel: str, text: str) -> None:
        self._texts[channel].append(text)
        self._pieces.append((channel, text))

    def _add_arguments(self, text: str) -> None:
        self._pieces += [("arguments", text)] if text else []

    def _end_element(self, call: _Call) -> None:
        if call.writer:
            self._add_arguments(call.writer.close("".join(call.body)))
        call.end_element()

    def _read_tag(self, tag: Tag) -> None:
        call = self._call
        innermost = {"reasoning": "think", "content": "response"}.get(self._channel or "", "")
        if call is not None:
            innermost = call.element.name if call.element else "call"
        name = tag.name or (innermost if not tag.opens else "")
        if name in ("call", "argument", "json"):  # only their opening tags have attributes
            opens = bool(tag.attributes) or (bool(tag.opens) and name != innermost)
        else:
            opens = name != innermost if tag.opens is None else tag.opens
        self._whole = not opens and name == "message"

        if name in ("argument", "json"):
            self._channel, self._call = None, call or _Call(None)
            self._end_element(self._call)
            self._call.element = tag._replace(name=name) if opens else None
            if self._call.writer and self._call.element:
                self._add_arguments(self._call.writer.open(self._call.element))
        elif name == "message" and opens:  # the prompt's
            self._end_call()
        elif name:
            self._end_call()
            self._switch(name, opens)
            self._call = _Call(tag.attributes.get("tool")) if name == "call" and opens else None
            if self._streams_calls and self._call and self._call.name:
                self._call.writer = _JsonWriter()
                self._pieces.append(("call", self._call.name))

    def _switch(self, name: str, opens: bool) -> None:
        thinking, self._thought = self._channel == "reasoning", self._thought or (name == "think" and not opens)
        if name == "think":
            self._channel = "reasoning" if opens and not self._texts["content"] else "content"
        elif name == "response" and opens:
            self._channel = "content"
        else:
            if name == "response" and thinking and not self._thought and self._texts["reasoning"]:
                # It never left `think`, and has closed an answer. A stream has had that text already.
                self._texts = {"reasoning": [], "content": self._texts["content"] + self._texts["reasoning"]}
            self._channel = None

    def _end_call(self, complete: bool = True) -> None:
        """Closes the open tool call. One that is cut short never gets here: it lacks arguments, and could do harm."""
        if (call := self._call) is None:
            return
        self._call = None
        self._end_element(call)
        if call.name:
            arguments = call.arguments if complete and not call.stray else call.as_text()
            self._calls.append({"name": call.name, "arguments": arguments})
            if call.writer:
                self._add_arguments(call.writer.end(arguments, call.has_json_element))
        elif text := call.as_text():
            self._add("content", text)


class ReplyStreamer(BaseStreamer):
    """A streamer for `generate` that calls `on_text(channel, text)` with the reply's reasoning and content."""

    def __init__(self, vocabulary: Vocabulary, on_text: Callable[[str, str], object]) -> None:
        self._vocabulary = vocabulary
        self._on_text = on_text
        self._parser: ReplyParser | None = None

    def put(self, value: Any) -> None:
        if value.ndim > 1 and len(value) > 1:
            raise ValueError("A reply can be streamed for one prompt at a time, not for a batch.")
        ids = value.reshape(-1).tolist()
        if self._parser is None:  # `generate` sends the prompt first
            self._parser = ReplyParser(self._vocabulary, ids)
        else:
            self._emit(self._parser.feed(ids))

    def end(self) -> None:
        parser, self._parser = self._parser, None
        if parser is not None:
            self._emit(parser.flush())

    def _emit(self, pieces: list[tuple[str, str]]) -> None:
        for channel, text in pieces:
            self._on_text(channel, text)


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _json_or_text(body: str) -> Any:
    try:
        return parse_json(body)
    except ValueError:
        return body
