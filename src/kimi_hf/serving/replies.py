"""A reply's tokens become text as they come, and a message at their end."""

import re
from collections.abc import Sequence
from typing import Any, Protocol

from tokenizers.decoders import DecodeStream
from transformers import PreTrainedTokenizerBase

from ..models.kimi_k3.reply_kimi_k3 import ReplyParser
from ..models.kimi_k3.tokenization_kimi_k3 import KimiK3Tokenizer

Pieces = list[tuple[str, str]]  # each a channel, "reasoning" or "content", and text

THINK, THINK_END = "<think>", "</think>"
CALLS, CALLS_END = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"  # K2.5's
CALL, ARGUMENTS, CALL_END = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"


class Reader(Protocol):
    @property
    def is_reasoning(self) -> bool: ...

    def feed(self, ids: Sequence[int]) -> Pieces: ...

    def flush(self) -> Pieces: ...

    def message(self, has_its_end: bool) -> dict[str, Any]: ...


class TextReader:
    """For a plain completion, and for K3's relatives, whose `markers` are tokens that open and close the parts."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, prompt: Sequence[int] = (), markers: Sequence[str] = ()
    ) -> None:
        self._backend, self._stream = tokenizer.backend_tokenizer, DecodeStream(skip_special_tokens=True)
        added = tokenizer.get_added_vocab()
        self._markers = {added[marker]: marker for marker in markers if marker in added}
        last = next((self._markers[token] for token in prompt[:-4:-1] if token in self._markers), None)
        self._part = "reasoning" if last == THINK else "content"
        self._texts = dict.fromkeys(("reasoning", "content", "name", "arguments"), "")
        self._held: list[int] = []  # tokens that end inside a character
        self._calls: list[dict[str, Any]] = []

    @property
    def is_reasoning(self) -> bool:
        return self._part == "reasoning"

    def feed(self, ids: Sequence[int]) -> Pieces:
        pieces = []
        for token in ids:
            if (marker := self._markers.get(token)) is not None:
                pieces += self.flush()
                self._switch(marker)
            elif text := self._stream.step(self._backend, token):
                self._held = []
                pieces += self._add(text)
            else:
                self._held.append(token)
        return pieces

    def _add(self, text: str) -> Pieces:
        self._texts[self._part] += text
        return [(self._part, text)] if text and self._part in ("reasoning", "content") else []

    def _switch(self, marker: str) -> None:
        if marker in (CALL_END, CALL, CALLS_END) and self._part == "arguments":  # the first may be missing
            name = re.sub(r"^functions\.|:\d+$", "", self._texts["name"].strip())
            self._calls.append({"type": "function", "function": {"name": name, "arguments": self._texts["arguments"]}})
        if marker == CALL:
            self._texts |= {"name": "", "arguments": ""}
        self._part = {THINK: "reasoning", CALL: "name", ARGUMENTS: "arguments"}.get(marker, "content")

    def flush(self) -> Pieces:
        text, self._held, self._stream = self._backend.decode(self._held), [], DecodeStream(skip_special_tokens=True)
        return self._add(text)

    def message(self, has_its_end: bool) -> dict[str, Any]:
        optional = {"reasoning_content": self._texts["reasoning"], "tool_calls": self._calls}
        return {"role": "assistant", "content": self._texts["content"]} | {key: x for key, x in optional.items() if x}


def reads_tool_calls(tokenizer: PreTrainedTokenizerBase) -> bool:
    return isinstance(tokenizer, KimiK3Tokenizer) or ARGUMENTS in tokenizer.get_added_vocab()


def chat_reader(tokenizer: PreTrainedTokenizerBase, prompt: Sequence[int]) -> Reader:
    if isinstance(tokenizer, KimiK3Tokenizer):
        return ReplyParser(tokenizer._vocabulary, prompt)
    for_calls = (CALLS, CALLS_END, CALL, ARGUMENTS, CALL_END) if reads_tool_calls(tokenizer) else ()
    return TextReader(tokenizer, prompt, (THINK, THINK_END, *for_calls))


class Reply:
    """Ends its content before the first of the `stops`. The reasoning may have them."""

    def __init__(self, reader: Reader, stops: Sequence[str] = ()) -> None:
        self._reader, self._stops = reader, stops
        self._content, self._held = "", ""  # the second may be the start of a stop
        self._reasoning: list[str] = []
        self.stopped = False

    def add(self, token: int) -> Pieces:
        return self._before_stop(self._reader.feed([token]))

    def end(self) -> tuple[Pieces, dict[str, Any]]:
        pieces = [] if self.stopped else self._before_stop(self._reader.flush())
        pieces += [("content", self._held)] if self._held else []
        message = self._reader.message(has_its_end=True)
        message.pop("finish_reason", None)
        content = self._content + self._held
        if self._reasoning and "reasoning_content" not in message:  # it was an answer that never left `think`
            content = "".join(self._reasoning) + content
            content = content[: self._first_stop(content)]
        return pieces, message | {"content": content}

    def _first_stop(self, text: str) -> int | None:
        return min((at for stop in self._stops if (at := text.find(stop)) >= 0), default=None)

    def _before_stop(self, pieces: Pieces) -> Pieces:
        passed = []
        for channel, text in pieces:
            if self.stopped:
                break
            if channel == "content":
                text, self._held = self._held + text, ""
                if (end := self._first_stop(text)) is not None:
                    text, self.stopped = text[:end], True
                else:
                    starts = range(max(0, len(text) - max(map(len, self._stops), default=0)), len(text))
                    at = next((x for x in starts if any(stop.startswith(text[x:]) for stop in self._stops)), len(text))
                    text, self._held = text[:at], text[at:]
                self._content += text
            else:
                self._reasoning.append(text)
            passed += [(channel, text)] if text else []
        return passed
