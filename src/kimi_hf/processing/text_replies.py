"""Reads the replies of K2.5 and Dots3-Note, and plain completions, token by token."""

import re
from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import DecodeStream
from transformers import PreTrainedTokenizerBase

# Each is a channel and text. The channels are "reasoning" and "content". Where calls are streamed, "call" has a
# call's name, and "arguments" continues its JSON.
Pieces = list[tuple[str, str]]

THINK, THINK_END = "<think>", "</think>"
CALLS, CALLS_END = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"  # K2.5's
CALL, ARGUMENTS, CALL_END = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"


class TextReader:
    """Reads a plain completion, or that of a K3 relative, whose `markers` are tokens that open and close its parts."""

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


def has_call_markers(tokenizer: PreTrainedTokenizerBase) -> bool:
    return ARGUMENTS in tokenizer.get_added_vocab()


def marked_reader(tokenizer: PreTrainedTokenizerBase, prompt: Sequence[int], streams_calls: bool = False) -> TextReader:
    """Returns a reader for the reply to a chat's prompt, with the markers that the tokenizer has."""
    for_calls = (CALLS, CALLS_END, CALL, ARGUMENTS, CALL_END) if has_call_markers(tokenizer) else ()
    return TextReader(tokenizer, prompt, (THINK, THINK_END, *for_calls), streams_calls)
