"""Prints a reply as it is written: the reasoning to standard error, and the answer to standard output."""

import sys

from torch import Tensor
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase, TextStreamer

from ..parallel.memory import PROMPT_PIECE


class Printer:
    def __init__(self) -> None:
        self.channel: str | None = None

    def __call__(self, channel: str | None, text: str = "") -> None:
        if self.channel not in (None, channel):
            self._write("\n")
        self.channel = channel
        self._write(text)

    def _write(self, text: str) -> None:
        print(text, end="", flush=True, file=sys.stderr if self.channel == "reasoning" else sys.stdout)


class PromptBar:
    """For `prompt_progress`. It shows from the start for a long prompt, whose first piece may take a minute."""

    def __init__(self) -> None:
        self._bar: tqdm | None = None

    def __call__(self, read: int, total: int) -> None:
        if not read:
            self._bar = tqdm(total=total, desc="Reading the prompt", unit=" tokens") if total > PROMPT_PIECE else None
        elif self._bar is not None:
            self._bar.update(read - self._bar.n)
            if read == total:
                self._bar.close()


class ThinkStreamer(TextStreamer):
    """For K3's relatives, which reason between `<think>` and `</think>`. The prompt may have opened that."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, printer: Printer) -> None:
        super().__init__(tokenizer, skip_special_tokens=True)
        added, after = tokenizer.get_added_vocab(), {"<think>": "reasoning", "</think>": "content"}
        self._channel_after = {added[marker]: channel for marker, channel in after.items() if marker in added}
        self._printer, self._channel, self._in_reply = printer, "content", False

    def put(self, value: Tensor) -> None:
        for token in value.flatten():
            if (channel := self._channel_after.get(int(token))) is not None:
                self.end()  # prints what was held back
                self._channel = channel
            elif self._in_reply:
                super().put(token[None])
        self._in_reply = True

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if text:
            self._printer(self._channel, text)
