"""Prints a reply as it is written: the reasoning to standard error, and the answer to standard output."""

import sys

from torch import Tensor
from tqdm import tqdm
from transformers.generation.streamers import BaseStreamer

from ..parallel.memory import PREFILL_CHUNK
from ..processing.text_replies import Pieces
from ..serving.replies import Reader
from ..terminal import plain


class ReplyPrinter(BaseStreamer):
    def __init__(self, reader: Reader) -> None:
        self._reader, self._in_reply = reader, False
        self._channel: str | None = None

    def put(self, value: Tensor) -> None:
        if self._in_reply:  # `generate` sends the prompt first
            self._print(self._reader.feed(value.flatten().tolist()))
        self._in_reply = True

    def end(self) -> None:
        self._print([*self._reader.flush(), ("", "")])

    def _print(self, pieces: Pieces) -> None:
        for channel, text in pieces:
            if self._channel not in (None, channel):
                self._write("\n")
            self._channel = channel
            self._write(text)

    def _write(self, text: str) -> None:
        print(plain(text), end="", flush=True, file=sys.stderr if self._channel == "reasoning" else sys.stdout)


class PromptBar:
    """Shows a long prompt's prefill from the start, since its first chunk may take a minute."""

    def __init__(self) -> None:
        self._bar: tqdm | None = None

    def show(self, read: int, total: int) -> None:
        if not read:
            self._bar = tqdm(total=total, desc="Reading the prompt", unit=" tokens") if total > PREFILL_CHUNK else None
        elif self._bar is not None:
            self._bar.update(read - self._bar.n)
            if read == total:
                self._bar.close()
