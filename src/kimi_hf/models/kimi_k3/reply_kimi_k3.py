"""Reads K3's replies from their ids, so that a marker is never confused with its spelling."""

import codecs
import dataclasses
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from transformers.generation.streamers import BaseStreamer

from .json_kimi_k3 import parse_json
from .segments_kimi_k3 import CLOSE, END_OF_MESSAGE, OPEN, SEP
from .vocabulary_kimi_k3 import Vocabulary

_ATTRIBUTE = re.compile(r'\s([^\s="]+)="([^"]*)"')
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
class _Element:
    """An `argument` or `json` element that is still open."""

    tag: str
    attributes: dict[str, str]
    body: list[str] = dataclasses.field(default_factory=list)


class ReplyParser:
    """Takes a reply's ids as they come, and builds the assistant's message.

    The prompt says which element is open at the start. Without one, the reply starts as reasoning.
    """

    def __init__(self, vocabulary: Vocabulary, prompt: Sequence[int] = ()) -> None:
        self._vocabulary = vocabulary
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._marker: str | None = None  # OPEN or CLOSE, while inside a tag
        self._tag: list[str] = []
        self._channel: str | None = "reasoning"
        self._texts: dict[str, list[str]] = {"reasoning": [], "content": []}
        self._calls: list[dict[str, Any]] = []
        self._call: dict[str, Any] | None = None
        self._element: _Element | None = None
        self._saw_think = self._prompt_opened_think = self._ended = False

        end_id = vocabulary.special_ids[END_OF_MESSAGE]
        start = next((index for index in range(len(prompt), 0, -1) if prompt[index - 1] == end_id), 0)
        if vocabulary.special_ids[OPEN] in prompt[start:]:
            self.feed(prompt[start:])
        self._prompt_opened_think = self._saw_think
        self._saw_think = self._ended = False

    def feed(self, ids: Iterable[int]) -> list[tuple[str, str]]:
        """Read more ids, and return the (channel, text) pieces that they complete."""
        pieces = []
        for index in ids:
            if self._ended:
                break
            if index in self._vocabulary.special_range:
                pieces += self.flush()
                self._read_marker(self._vocabulary.spellings[index])
            else:
                pieces += self._read_text(self._utf8.decode(self._vocabulary.bytes_of(index)))
        return pieces

    def flush(self) -> list[tuple[str, str]]:
        """Give up on a character whose last bytes have not come."""
        return self._read_text(self._utf8.decode(b"", final=True))

    def message(self) -> dict[str, Any]:
        self.flush()
        message: dict[str, Any] = {"role": "assistant"}
        if reasoning := "".join(self._texts["reasoning"]):
            message["reasoning_content"] = reasoning
        message["content"] = "".join(self._texts["content"])
        if self._calls:
            message["tool_calls"] = [{"type": "function", "function": call} for call in self._calls]
        return message

    def _read_text(self, text: str) -> list[tuple[str, str]]:
        if self._marker is not None:
            self._tag.append(text)
        elif self._element is not None:
            self._element.body.append(text)
        elif self._channel is not None and text:
            self._texts[self._channel].append(text)
            return [(self._channel, text)]
        return []

    def _read_marker(self, marker: str) -> None:
        if marker == END_OF_MESSAGE:
            self._ended = True
        elif marker in (OPEN, CLOSE):
            self._marker, self._tag = marker, []
        elif marker == SEP and self._marker is not None:
            tag = "".join(self._tag).strip()
            name = re.split(r"\s", tag, maxsplit=1)[0]
            if self._marker == OPEN:
                self._open(name, {key: _unescape(value) for key, value in _ATTRIBUTE.findall(tag)})
            else:
                self._close(name)
            self._marker = None

    def _open(self, tag: str, attributes: dict[str, str]) -> None:
        if self._channel == "reasoning":
            if tag == "think":
                self._saw_think = True
            elif tag == "response" and not self._saw_think:
                self._channel, self._texts["reasoning"] = "content", []
        elif tag == "response":
            self._channel, self._element = "content", None
        elif tag == "think" and not self._texts["content"] and self._channel == "content":
            self._channel, self._saw_think = "reasoning", True
        elif tag == "tools":
            self._channel = None
        elif tag == "call":
            self._channel, self._element = None, None
            self._call = {"name": attributes.get("tool"), "arguments": {}}
        elif tag in ("argument", "json") and self._call is not None:
            self._element = _Element(tag, attributes)

    def _close(self, tag: str) -> None:
        if self._channel == "reasoning":
            if tag == "think":
                self._channel = "content"
            elif tag == "response" and not self._saw_think and not self._prompt_opened_think:
                # No prompt was given, and this was a reply with thinking off.
                self._channel, self._texts = None, {"reasoning": [], "content": self._texts["reasoning"]}
        elif tag in ("response", "message"):
            self._channel = None
        elif self._call is not None and self._element is not None and tag == self._element.tag:
            _add_element(self._call, self._element)
            self._element = None
        elif self._call is not None and tag == "call":
            # Only now: a call that was cut short lacks arguments, and running it could do harm.
            if self._call["name"]:
                self._calls.append(self._call)
            self._call = self._element = None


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


def _unescape(value: str) -> str:
    return value.replace("&quot;", '"').replace("&amp;", "&")


def _add_element(call: dict[str, Any], element: _Element) -> None:
    body = "".join(element.body)
    if element.tag == "json":
        call["arguments"] = value if isinstance(value := _json_or_text(body), dict) else body
    elif "key" in element.attributes and isinstance(call["arguments"], dict):
        is_string = element.attributes.get("type", "string") == "string"
        call["arguments"][element.attributes["key"]] = body if is_string else _json_or_text(body)


def _json_or_text(body: str) -> Any:
    try:
        return parse_json(body)
    except ValueError:
        return body
