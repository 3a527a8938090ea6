"""Keeps what people write from becoming control tokens, through a Jinja template that yields one string.

A breaker goes inside each spelling of a control token. The tokenizer looks for added tokens first, finds none there,
and only then removes the breaker. So the text gets the ids of plain text, and offsets, which masks need, still hold.
transformers' `sanitize_control_tokens` gives no masks, and misses dict keys and a spelling split over two parts.
"""

import functools
import re
from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, normalizers

_BREAKER = "\ufdd0"  # a noncharacter: Unicode reserves it for a program's internal use


def drop_breakers_when_encoding(tokenizer: Any) -> None:
    """Safe to repeat."""
    if not getattr(tokenizer, "is_fast", False):
        raise ValueError(f"This processor needs a tokenizer from the `tokenizers` library, not {type(tokenizer)}.")
    backend = tokenizer.backend_tokenizer
    # A `normalized` token would be looked for after the breaker is gone.
    late = [token for token in _control_tokens(tokenizer) if token.normalized]
    flags = ("single_word", "lstrip", "rstrip", "special")
    backend.add_tokens([AddedToken(t.content, normalized=False, **{f: getattr(t, f) for f in flags}) for t in late])
    if backend.normalizer is None:
        backend.normalizer = normalizers.Replace(_BREAKER, "")
    elif backend.normalizer.normalize_str(_BREAKER):
        backend.normalizer = normalizers.Sequence([normalizers.Replace(_BREAKER, ""), backend.normalizer])


class PlainText:
    """Puts breakers into every string of a message, a tool or a template's option, keys included."""

    def __init__(self, tokenizer: Any) -> None:
        self._pattern = _spelling_starts(tuple(token.content for token in _control_tokens(tokenizer)))

    def __call__(self, value: Any) -> Any:
        if isinstance(value, str):
            # JSON can hold half of a surrogate pair, which the tokenizer cannot.
            whole = value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
            return self._pattern.sub(rf"\g<0>{_BREAKER}", whole)
        if isinstance(value, Mapping):
            return {self(key): self(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self(item) for item in value]
        return value


def _control_tokens(tokenizer: Any) -> list[AddedToken]:
    """Tags such as `<think>` are often not flagged as special. What users add comes after them, and stays a word."""
    tokens, template = tokenizer.added_tokens_decoder, f"{tokenizer.chat_template}<think></think>"
    tags = {index for index, token in tokens.items() if token.content.startswith(("<", "["))}
    own = (index for index in tags if tokens[index].content in template or index == tokenizer.pad_token_id)
    last = max(own, default=max(tags, default=0))
    return [token for index, token in tokens.items() if token.special or (index in tags and index <= last)]


@functools.lru_cache(maxsize=8)
def _spelling_starts(spellings: tuple[str, ...]) -> re.Pattern[str]:
    """Matches the first character of a spelling, or of a start of one that the next string could complete."""
    tree: dict[str, Any] = {}
    for spelling in spellings:
        functools.reduce(lambda node, character: node.setdefault(character, {}), spelling, tree)[""] = {}

    def rest(node: dict[str, Any]) -> str:
        if "" in node:
            return ""
        # Spaces at the end may be trimmed by the template.
        return f"(?:{'|'.join(re.escape(character) + rest(child) for character, child in node.items())}|\\s*+\\Z)"

    return re.compile("|".join(f"{re.escape(first)}(?={rest(node)})" for first, node in tree.items()) or "(?!)")
