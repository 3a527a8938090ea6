"""K3's byte-level BPE: the ranks of a `tiktoken.model` file, followed by 256 special ids."""

import base64
import itertools
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

import tiktoken

from .segments import Segment

NUM_SPECIAL_IDS = 256
_WINDOW_LENGTH = 400_000
_RUN_LENGTH = 25_000

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PRE_TOKENIZER_PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+{_CONTRACTION}",
        rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)


class Vocabulary:
    """Turns segments into ids and back."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.ranks = read_ranks(Path(path))
        self.special_range = range(len(self.ranks), len(self.ranks) + NUM_SPECIAL_IDS)
        self._pieces = sorted(self.ranks, key=self.ranks.__getitem__)
        self._bpe = tiktoken.Encoding(
            "kimi_k3", pat_str=PRE_TOKENIZER_PATTERN, mergeable_ranks=self.ranks, special_tokens={}
        )
        self.name_special_ids({})

    def name_special_ids(self, names: Mapping[int, str], words: Collection[str] = ()) -> None:
        """Set the spellings of the ids beyond the ranks. The special ids left out are reserved.

        `words` are those that were added as ordinary tokens, and so count in anyone's text.
        """
        self.spellings = {index: f"<|reserved_token_{index}|>" for index in self.special_range} | dict(names)
        self.special_ids = {spelling: index for index, spelling in self.spellings.items()}
        self._special_pattern, self._word_pattern = _any_of(self.special_ids), _any_of(words)

    def encode(self, segments: Iterable[Segment]) -> list[int]:
        ids: list[int] = []
        for segment in segments:
            for text in _cut_long_text(segment.text):
                for part in self.isolate_specials([Segment(text, segment.control)]):
                    ids += [self.special_ids[part.text]] if part.control else self._bpe.encode_ordinary(part.text)
        return ids

    def isolate_specials(self, segments: Iterable[Segment]) -> Iterator[Segment]:
        """Split segments, so that each control segment that is left is a single added token."""
        for segment in segments:
            parts = (self._special_pattern if segment.control else self._word_pattern).split(segment.text)
            yield from (Segment(part, control=index % 2 == 1) for index, part in enumerate(parts) if part)

    def decode(self, ids: Iterable[int]) -> list[Segment]:
        return [
            Segment(b"".join(map(self.bytes_of, run)).decode(errors="replace"), control)
            for control, run in itertools.groupby(ids, key=lambda index: index >= len(self.ranks))
        ]

    def bytes_of(self, index: int) -> bytes:
        if 0 <= index < len(self._pieces):
            return self._pieces[index]
        if index not in self.spellings:
            raise ValueError(f"Token id {index} is outside the vocabulary, whose ids are 0 to {max(self.spellings)}.")
        return self.spellings[index].encode()

    def write(self, path: Path) -> None:
        path.write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(p), rank) for rank, p in enumerate(self._pieces)))


def _any_of(spellings: Collection[str]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, sorted(spellings, key=len, reverse=True))) or '(?!)'})")


def read_ranks(path: Path) -> dict[bytes, int]:
    # tiktoken's own reader caches by path, and so returns stale ranks for a file that was rewritten.
    contents = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
    if contents.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer, not a vocabulary. Run `git lfs pull`.")
    ranks = {}
    for number, line in enumerate(contents.splitlines(), start=1):
        if not line.strip():
            continue
        try:
            piece, rank = line.split()
            ranks[base64.b64decode(piece, validate=True)] = int(rank)
        except ValueError:
            raise ValueError(f"{path}, line {number}: expected a token in base64, a space and its rank.") from None
    if sorted(ranks.values()) != list(range(len(ranks))):
        raise ValueError(f"{path}: the ranks must run from 0 with no gaps, and no token or rank may repeat.")
    if missing := [byte for byte in range(256) if bytes([byte]) not in ranks]:
        raise ValueError(f"{path}: every single byte needs a rank, and byte {missing[0]} has none.")
    return ranks


def _cut_long_text(text: str) -> Iterator[str]:
    """Cut where Moonshot's tokenizer does. The cuts change the ids, and keep the pre-tokenizer within its stack."""
    if len(text) <= _RUN_LENGTH:
        yield text
        return
    for offset in range(0, len(text), _WINDOW_LENGTH):
        window, start = text[offset : offset + _WINDOW_LENGTH], 0
        for run in re.finditer(r"\s+|\S+", window):
            for cut in range(run.start() + _RUN_LENGTH, run.end(), _RUN_LENGTH):
                yield window[start:cut]
                start = cut
        yield window[start:]
