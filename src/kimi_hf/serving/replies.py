"""A reply's tokens become text as they come, and a message at their end."""

import secrets
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from transformers import PreTrainedTokenizerBase

from ..models.kimi_k3.reply_kimi_k3 import ReplyParser
from ..models.kimi_k3.tokenization_kimi_k3 import KimiK3Tokenizer
from ..processing.text_replies import Pieces, has_call_markers, marked_reader


class Reader(Protocol):
    @property
    def is_reasoning(self) -> bool: ...

    def feed(self, ids: Sequence[int]) -> Pieces: ...

    def flush(self) -> Pieces: ...

    def message(self, has_its_end: bool) -> dict[str, Any]: ...


def reads_tool_calls(tokenizer: PreTrainedTokenizerBase) -> bool:
    return isinstance(tokenizer, KimiK3Tokenizer) or has_call_markers(tokenizer)


def chat_reader(tokenizer: PreTrainedTokenizerBase, prompt: Sequence[int], streams_calls: bool = False) -> Reader:
    if isinstance(tokenizer, KimiK3Tokenizer):
        return ReplyParser(tokenizer._vocabulary, prompt, streams_calls)
    return marked_reader(tokenizer, prompt, streams_calls)


class Reply:
    """A reply whose content ends before the first of the `stops`. They do not end its reasoning."""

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
