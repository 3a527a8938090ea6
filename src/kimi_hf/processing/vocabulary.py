"""Kimi's byte-level BPE: the ranks of a `tiktoken.model` file, followed by 256 special ids."""

import base64
import itertools
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Encoding, Tokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter, bytes_to_unicode

from .segments import Segment, well_formed

NUM_SPECIAL_IDS = 256
_WINDOW_LENGTH = 400_000
RUN_LENGTH = 25_000
_ENCODED = ("ids", "tokens", "words", "offsets")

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


# Tokens are bytes. As strings they are spelled in GPT-2's alphabet, which has a printable character for each byte.
_CHARACTER_TO_BYTE = {ord(character): byte for byte, character in bytes_to_unicode().items()}


def token_bytes(token: str) -> bytes:
    return token.translate(_CHARACTER_TO_BYTE).encode("latin-1")


class _Converter(TikTokenConverter):
    @staticmethod
    def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
        return read_ranks(Path(tiktoken_url))


def read_bpe(path: str | os.PathLike[str]) -> Tokenizer:
    """Reads the BPE, without special tokens. transformers would split by GPT-4's pattern, and give other ids."""
    return _Converter(os.fspath(path), PRE_TOKENIZER_PATTERN).converted()


def add_special_ids(backend: Tokenizer, named: Mapping[int, AddedToken], reserved_are_special: bool) -> None:
    """Fills the ids after the ranks. Those that are not `named` are reserved."""
    ids = range(first := backend.get_vocab_size(), first + NUM_SPECIAL_IDS)
    reserved = {
        index: AddedToken(reserved_name(index), special=reserved_are_special, normalized=False) for index in ids
    }
    backend.add_tokens([token for _, token in sorted((reserved | dict(named)).items())])


def reserved_name(index: int) -> str:
    return f"<|reserved_token_{index}|>"


class Vocabulary:
    """Turns segments into ids and back, with a backend's BPE. The backend itself would find markers in any text."""

    def __init__(self, backend: Tokenizer) -> None:
        self._plain: Any = Tokenizer(backend.model)
        self._plain.pre_tokenizer = backend.pre_tokenizer
        self.special_range = range(ranks := self._plain.get_vocab_size(), ranks + NUM_SPECIAL_IDS)
        self.follow(backend)

    def follow(self, backend: Tokenizer) -> None:
        """Takes over the backend's added tokens. Any that a user added as ordinary ones count in anyone's text."""
        added = backend.get_added_tokens_decoder()
        self.spellings = {index: token.content for index, token in added.items() if index >= self.special_range.start}
        self.special_ids = {spelling: index for index, spelling in self.spellings.items()}
        words = [x.content for index, x in added.items() if index >= self.special_range.stop and not x.special]
        self._special_pattern, self._word_pattern = _any_of(self.special_ids), _any_of(words)

    def encode(self, segments: Iterable[Segment]) -> list[int]:
        ids: list[int] = []
        for part in self._parts(segments):
            ids += [self.special_ids[part.text]] if part.control else self._plain.encode(part.text).ids
        return ids

    def encoding(self, segments: Iterable[Segment]) -> Encoding:
        """Encodes segments with their offsets and words, which count through all segments."""
        rows: list[tuple[int, str, int, tuple[int, int]]] = []
        start = 0
        for part in self._parts(segments):
            first = rows[-1][2] + 1 if rows else 0
            if part.control:
                rows.append((self.special_ids[part.text], part.text, first, (start, start + len(part.text))))
            else:
                own = self._plain.encode(part.text)
                found = zip(own.ids, own.tokens, own.word_ids, own.offsets, strict=True)
                rows += [(index, token, first + word, (start + a, start + b)) for index, token, word, (a, b) in found]
            start += len(part.text)
        state: dict[str, object] = {key: [row[at] for row in rows] for at, key in enumerate(_ENCODED)}
        state |= {
            "type_ids": [0] * len(rows),
            "special_tokens_mask": [0] * len(rows),
            "attention_mask": [1] * len(rows),
        }
        encoding = Encoding()  # `Encoding.merge` would count each part's words from 0
        encoding.__setstate__(json.dumps(state | {"overflowing": [], "sequence_ranges": {}}).encode())
        return encoding

    def _parts(self, segments: Iterable[Segment]) -> Iterator[Segment]:
        cut = (Segment(well_formed(text), x.control) for x in segments for text in _cut_long_text(x.text))
        return self.isolate_specials(cut)

    def isolate_specials(self, segments: Iterable[Segment]) -> Iterator[Segment]:
        """Splits segments, so that each control segment that is left is a single added token."""
        for segment in segments:
            parts = (self._special_pattern if segment.control else self._word_pattern).split(segment.text)
            yield from (Segment(part, control=index % 2 == 1) for index, part in enumerate(parts) if part)

    def decode(self, ids: Iterable[int]) -> list[Segment]:
        return [
            Segment(b"".join(map(self.bytes_of, run)).decode(errors="replace"), control)
            for control, run in itertools.groupby(ids, key=lambda index: index >= self.special_range.start)
        ]

    def bytes_of(self, index: int) -> bytes:
        if 0 <= index < self.special_range.start:
            return token_bytes(self._plain.id_to_token(index))
        if index not in self.spellings:
            raise ValueError(f"Token id {index} is outside the vocabulary, whose ids are 0 to {max(self.spellings)}.")
        return self.spellings[index].encode()

    def write(self, path: Path) -> None:
        ranks = range(self.special_range.start)
        path.write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(self.bytes_of(rank)), rank) for rank in ranks))


def _any_of(spellings: Collection[str]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, sorted(spellings, key=len, reverse=True))) or '(?!)'})")


def read_ranks(path: Path) -> dict[bytes, int]:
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
    """Cuts text where Moonshot's tokenizer does. The cuts change the ids, and keep the pre-tokenizer in its stack."""
    if len(text) <= RUN_LENGTH:
        yield text
        return
    for offset in range(0, len(text), _WINDOW_LENGTH):
        window, start = text[offset : offset + _WINDOW_LENGTH], 0
        for run in re.finditer(r"\s+|\S+", window):
            for cut in range(run.start() + RUN_LENGTH, run.end(), RUN_LENGTH):
                yield window[start:cut]
                start = cut
        yield window[start:]
