"""Text that remembers which of its parts may hold control tokens."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, SupportsIndex

OPEN = "<|open|>"
CLOSE = "<|close|>"
SEP = "<|sep|>"
END_OF_MESSAGE = "<|end_of_msg|>"
MEDIA_BEGIN = "<|media_begin|>"
MEDIA_CONTENT = "<|media_content|>"
MEDIA_END = "<|media_end|>"
MEDIA_PAD = "<|media_pad|>"
IMAGE_PLACEHOLDER = "<|kimi_image_placeholder|>"  # not a token: it stands where an image block will go

_SURROGATE = re.compile("[\ud800-\udfff]")


def well_formed(text: str) -> str:
    """Replaces half a surrogate pair, which JSON can hold and UTF-8 cannot, by U+FFFD as Moonshot's tokenizer does."""
    if text.isascii() or not _SURROGATE.search(text):
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Returns the number of items with which both sequences start."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (x, y) in pairs if x != y), min(len(first), len(second)))


class Segment(NamedTuple):
    """A stretch of a prompt. It is encoded alone, so no merge crosses its borders."""

    text: str
    control: bool = False  # whether the spellings of special tokens become their ids
    generated: bool = False  # whether the assistant wrote it
    image_part: Mapping[str, Any] | None = None  # the content part that a placeholder stands for


class SegmentedText(str):
    """A string that keeps its segments when it is sliced or added to.

    transformers passes prompts and replies around as strings, in which a marker looks the same as its spelling in
    someone's text. This class carries the difference from one call to the next.
    """

    segments: tuple[Segment, ...]
    ending: tuple[int, ...] | None = None  # of a decoded reply: the ids that were left off its end

    def __new__(cls, segments: Iterable[Segment]) -> "SegmentedText":
        kept = tuple(Segment(well_formed(segment.text), segment.control) for segment in segments if segment.text)
        text = super().__new__(cls, "".join(segment.text for segment in kept))
        text.segments = kept
        return text

    def __getnewargs__(self) -> tuple[Any]:
        return (self.segments,)

    def __getitem__(self, key: SupportsIndex | slice) -> str:
        if not isinstance(key, slice) or key.step not in (None, 1):
            return super().__getitem__(key)
        start, stop, _ = key.indices(len(self))
        kept, offset = [], 0
        for segment in self.segments:
            kept.append(segment._replace(text=segment.text[max(start - offset, 0) : max(stop - offset, 0)]))
            offset += len(segment.text)
        text = SegmentedText(kept)
        text.ending = self.ending if stop == len(self) else None
        return text

    def __add__(self, other: str) -> str:
        return SegmentedText(self.segments + segments_of(other)) if isinstance(other, str) else NotImplemented

    def __radd__(self, other: str) -> str:
        return SegmentedText(segments_of(other) + self.segments) if isinstance(other, str) else NotImplemented


def segments_of(text: str) -> tuple[Segment, ...]:
    """Gives the segments of a string. An ordinary string is raw text, in which special spellings count."""
    # Not isinstance: a checkpoint's copy of this module has a class of its own.
    return getattr(text, "segments", (Segment(text, control=True),))
