"""A reply's tokens become text as they come, and a message at their end."""

import re
import secrets
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from tokenizers.decoders import DecodeStream
from transformers import PreTrainedTokenizerBase

from ..models.kimi_k3.reply_kimi_k3 import ReplyParser
from ..models.kimi_k3.tokenization_kimi_k3 import KimiK3Tokenizer

# Each is a channel and text. The channels are "reasoning" and "content". Where calls are streamed, "call" has a
# call's name, and "arguments" continues its JSON.
Pieces = list[tuple[str, str]]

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
        self,
        tokenizer: PreTrainedTokenizerBase,
        prompt: Sequence[int] = (),
        markers: Sequence[str] = (),
        streams_calls: bool = False,
    ) -> None:
        self._backend, self._stream = tokenizer.backend_tokenizer, DecodeStream(skip_special_tokens=True)
        added = tokenizer.get_added_vocab()
        self._markers = {added[marker]: marker for marker in markers if marker in added}
        last = next((self._markers[token] for token in reversed(prompt) if token in self._markers), None)
        self._part = "reasoning" if last == THINK else "content"
        self._texts = dict.fromkeys(("reasoning", "content", "name", "arguments"), "")
        self._held: list[int] = []  # tokens that end inside a character
        self._calls: list[dict[str, Any]] = []
        self._streamed = ("reasoning", "content", "arguments") if streams_calls else ("reasoning", "content")

    @property
    def is_reasoning(self) -> bool:
        return self._part == "reasoning"

    def feed(self, ids: Sequence[int]) -> Pieces:
        pieces = []
        for token in ids:
            if (marker := self._markers.get(token)) is not None:
                pieces += self.flush()
                if marker == ARGUMENTS and self._part != "arguments" and "arguments" in self._streamed:
                    pieces.append(("call", self._name()))
                self._switch(marker)
            elif text := self._stream.step(self._backend, token):
                self._held = []
                pieces += self._add(text)
            else:
                self._held.append(token)
        return pieces

    def _add(self, text: str) -> Pieces:
        self._texts[self._part] += text
        return [(self._part, text)] if text and self._part in self._streamed else []

    def _name(self) -> str:
        return re.sub(r"^functions\.|:\d+$", "", self._texts["name"].strip())

    def _switch(self, marker: str) -> None:
        if marker in (CALL_END, CALL, CALLS_END) and self._part == "arguments":  # the first may be missing
            function = {"name": self._name(), "arguments": self._texts["arguments"]}
            self._calls.append({"type": "function", "function": function})
        if marker in (CALL_END, CALL):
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


def chat_reader(tokenizer: PreTrainedTokenizerBase, prompt: Sequence[int], streams_calls: bool = False) -> Reader:
    if isinstance(tokenizer, KimiK3Tokenizer):
        return ReplyParser(tokenizer._vocabulary, prompt, streams_calls)
    for_calls = (CALLS, CALLS_END, CALL, ARGUMENTS, CALL_END) if reads_tool_calls(tokenizer) else ()
    return TextReader(tokenizer, prompt, (THINK, THINK_END, *for_calls), streams_calls)


class Reply:
    """Ends its content before the first of the `stops`. The reasoning may have them."""

    def __init__(
        self, reader: Reader, stops: Sequence[str] = (), on_end: Callable[[dict[str, Any]], None] | None = None
    ) -> None:
        self._reader, self._stops, self._on_end = reader, stops, on_end
        self._content, self._held = "", ""  # the second may be the start of a stop
        self._reasoning: list[str] = []
        self._id = secrets.token_hex(10)
        self.stop: str | None = None  # the one that was met
        self.tokens = self.reasoning_tokens = 0

    @property
    def stopped(self) -> bool:
        return self.stop is not None

    def call_id(self, index: int) -> str:
        return f"call_{self._id}{index:04x}"

    def add(self, token: int) -> Pieces:
        self.tokens += 1
        self.reasoning_tokens += self._reader.is_reasoning
        return self._before_stop(self._reader.feed([token]))

    def end(self) -> tuple[Pieces, dict[str, Any]]:
        pieces = [] if self.stopped else self._before_stop(self._reader.flush())
        pieces += [("content", self._held)] if self._held else []
        message = self._reader.message(has_its_end=True)
        message.pop("finish_reason", None)
        content, has_reasoning = self._content + self._held, "reasoning_content" in message
        if self._reasoning and not has_reasoning:  # it was an answer that never left `think`
            content = "".join(self._reasoning) + content
            content = content[: self._first_stop(content)[0]]
        message.pop("reasoning_content", None)  # the reader's has the start that the prompt gave it
        if self._reasoning and has_reasoning:
            message["reasoning_content"] = "".join(self._reasoning)
        for index, call in enumerate(message.get("tool_calls", ())):
            call["id"] = self.call_id(index)
        message["content"] = content
        if self._on_end is not None:
            self._on_end(message)
        return pieces, message

    def _first_stop(self, text: str) -> tuple[int, str] | tuple[None, None]:
        return min(((at, stop) for stop in self._stops if (at := text.find(stop)) >= 0), default=(None, None))

    def _before_stop(self, pieces: Pieces) -> Pieces:
        passed = []
        for channel, text in pieces:
            if self.stopped:
                break
            if channel == "content":
                text, self._held = self._held + text, ""
                end, self.stop = self._first_stop(text)
                if self.stopped:
                    text = text[:end]
                else:
                    starts = range(max(0, len(text) - max(map(len, self._stops), default=0)), len(text))
                    at = next((x for x in starts if any(stop.startswith(text[x:]) for stop in self._stops)), len(text))
                    text, self._held = text[:at], text[at:]
                self._content += text
            elif channel == "reasoning":
                self._reasoning.append(text)
            elif self._held:  # a call has ended the content
                passed.append(("content", self._held))
                self._content, self._held = self._content + self._held, ""
            passed += [(channel, text)] if text or channel == "call" else []
        return passed
