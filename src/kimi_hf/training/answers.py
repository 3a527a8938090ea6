"""Refuses answers that can be encoded, but that a model should not learn to write."""

import json
from collections.abc import Sequence

from ..processing.requests import check_text_depth, name_and_arguments
from .records import Message, is_learnt, media_parts_of, parts_of


def check_answers(messages: Sequence[Message], has_tools: bool) -> None:
    """Raises ValueError if an answer in the loss is blank, follows a blank question, or is in another model's form."""
    for before, message in zip([{}, *messages], messages, strict=False):
        if message.get("role") != "assistant" or not is_learnt(message):
            continue
        calls, text = message.get("tool_calls") or [*filter(None, [message.get("function_call")])], _text(message)
        if before.get("role") == "user" and _is_blank(before):
            raise ValueError("A user's message is empty, so its answer would be taught without a question.")
        if _is_blank(message) and not calls and not message.get("refusal"):
            raise ValueError("An assistant message has only white space in `content`.")
        if "</think>" in text and "<think>" not in text:
            raise ValueError("An answer has </think> and no <think>. If it starts with reasoning, put <think> first.")
        if has_tools and "<tool_call>" in text:
            raise ValueError("An answer spells a call as <tool_call>, which is another model's form. Use `tool_calls`.")
        for name, arguments in map(name_and_arguments, calls):
            if isinstance(arguments, str) and arguments.strip() and not _is_json_object(arguments):
                raise ValueError(f"The `arguments` of a call of {name!r:.60} are not a JSON object: {arguments!r:.60}")


def _text(message: Message) -> str:
    content = message.get("content")
    return content if isinstance(content, str) else "".join(str(part.get("text") or "") for part in parts_of(message))


def _is_blank(message: Message) -> bool:
    return not _text(message).strip() and not media_parts_of(message)


def _is_json_object(text: str) -> bool:
    check_text_depth(text)
    try:
        return isinstance(json.loads(text, strict=False, parse_int=str), dict)
    except ValueError:
        return False
