"""Refuses a prompt that is too long, after work that is bounded by the model's context and not by the request."""

from typing import Any

from transformers import PreTrainedTokenizerBase

from ..processing.requests import MAX_JSON_DEPTH
from ..processing.segments import well_formed
from .fields import BadRequest

_MOST_VALUES = 250_000
_PIECE = 20_000  # characters
_CUT_TOKENS = 8  # more than a cut between two pieces adds


class TooLong(BadRequest):
    """Agents shorten their conversation when they see this code, or the words "maximum context length"."""

    code = "context_length_exceeded"

    def __init__(self, field: str, context: int, tokens: str) -> None:
        limit = f"This model's maximum context length is {context} tokens"
        super().__init__(field, f"is too long. {limit}, with the reply's, but the prompt has {tokens} tokens")


def check_structure(body: dict[str, Any]) -> None:
    """Refuses too many or too deeply nested JSON values, since even a short message or part takes time to render."""
    level: list[Any] = [body]
    values = 0
    for _ in range(MAX_JSON_DEPTH):
        arguments = (x.get("arguments") for x in level if isinstance(x, dict))
        values += sum(map(len, level)) + sum(x.count('":') - x.count('\\":') for x in arguments if isinstance(x, str))
        if values > _MOST_VALUES:
            raise BadRequest("messages", f"and the other fields hold more than {_MOST_VALUES:,} JSON values")
        inside = (value for x in level for value in (x.values() if isinstance(x, dict) else x))
        if not (level := [value for value in inside if isinstance(value, dict | list)]):
            return
    raise ValueError(f"A request's JSON may be nested at most {MAX_JSON_DEPTH} levels deep")


def check_text(field: str, text: str, tokenizer: PreTrainedTokenizerBase, context: int) -> None:
    """Counts a long text's tokens piece by piece, and stops once they are surely too many."""
    if len(text) <= max(context, _PIECE):
        return
    text, tokens = str.__str__(text), 0  # without its segments, which each slice would go through
    for start in range(0, len(text), _PIECE):
        piece = well_formed(text[start : start + _PIECE])
        (encoded,) = tokenizer.backend_tokenizer.encode_batch_fast([piece], add_special_tokens=False)
        if (tokens := tokens + len(encoded) - _CUT_TOKENS) > context:
            raise TooLong(field, context, f"more than {tokens}")
