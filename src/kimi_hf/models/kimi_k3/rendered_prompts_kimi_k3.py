"""A rendered prompt that refuses to be copied into an ordinary string whose tokens would be different."""

from collections.abc import Iterable, Iterator
from itertools import zip_longest
from typing import Any

from .segments_kimi_k3 import IMAGE_PLACEHOLDER, Segment, SegmentedText
from .vocabulary_kimi_k3 import Vocabulary

_IMAGE = -1


class _FragileText(SegmentedText):
    """TRL joins a prompt together again character by character, and encodes the result as raw text."""

    safe: int  # characters before the first token that raw text would change

    def __iter__(self) -> Iterator[str]:
        yield from str.__getitem__(self, slice(self.safe))
        raise ValueError(
            f"This prompt cannot be copied as plain text, which would give other tokens at {self[self.safe :]!r:.60}. "
            "A message may spell a control token, or have two text parts in a row. Remove the spelling, or join the "
            "parts. TRL copies the prompts of DPO and prompt-completion records that have images."
        )


def guard_rendered(text: Any, vocabulary: Vocabulary) -> str:
    """`text` as it is if, as raw text, it gives the same tokens and images."""
    meant, raw = _pieces(text.segments, vocabulary), _pieces([Segment(str.__str__(text), control=True)], vocabulary)
    same = bytearray()
    for ours, theirs in zip_longest(meant, raw):
        if ours != theirs:
            fragile = _FragileText(text.segments)
            fragile.safe = len(same.decode(errors="ignore"))
            return fragile
        same += IMAGE_PLACEHOLDER.encode() if ours == _IMAGE else vocabulary.bytes_of(ours)
    return text


def _pieces(segments: Iterable[Segment], vocabulary: Vocabulary) -> Iterator[int]:
    """Ids, and `_IMAGE` for each image."""
    for segment in segments:
        for index, text in enumerate(segment.text.split(IMAGE_PLACEHOLDER) if segment.control else [segment.text]):
            yield from [_IMAGE] * bool(index) + vocabulary.encode([Segment(text, segment.control)])
