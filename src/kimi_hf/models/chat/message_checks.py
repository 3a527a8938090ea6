"""What every chat format asks of a conversation."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_READ_KEYS = {
    **dict.fromkeys(("system", "developer"), ("content", "tools")),
    "user": ("content",),
    "assistant": ("content", "tool_calls", *REASONING_KEYS),
    "tool": ("content", "tool"),
}
_ABOUT_A_MESSAGE = ("role", "name", "id", "tool_call_id", "tool_name", "finish_reason", "stop_reason")
# Other keys, such as a time or a score, are the caller's own. These would be missed in the prompt.
_SAYS_SOMETHING = re.compile(
    r"(?i)^(content|text|value|partial|prefix|refusal|parts)$|^(reasoning|thinking|thought|tool|function)|"
    r"^(image|video|audio|file|attachment|document)s?(_urls?|_paths?)?$"
)


def split_batch(conversation: Any) -> tuple[list[Sequence[Any]], bool]:
    """A list of conversations, and whether the caller gave a batch of them."""
    conversation = getattr(conversation, "messages", conversation)
    if not isinstance(conversation, list | tuple):
        raise ValueError(f"A conversation must be a list of messages, not {type(conversation).__name__}.")
    items: list[Any] = [getattr(item, "messages", item) for item in conversation]
    is_batch = bool(items) and all(isinstance(item, list | tuple) for item in items)
    return (items, True) if is_batch else ([conversation], False)


def read_message(message: Any, roles: Sequence[str]) -> Mapping[str, Any]:
    if hasattr(message, "model_dump"):  # a pydantic model, as the OpenAI client returns
        message = message.model_dump(exclude_none=True)
    elif dataclasses.is_dataclass(message) and not isinstance(message, type):
        message = dataclasses.asdict(message)
    if not isinstance(message, Mapping):
        raise ValueError(f"A message must be a dict with a `role`, not {type(message).__name__}.")
    message = _in_todays_names(message, roles)
    if message.get("role") not in roles:
        raise ValueError(f"A message's `role` must be one of {roles}, not {message.get('role')!r:.60}.")
    _check_keys(message)
    calls = message.get("tool_calls") or []
    if not isinstance(calls, list | tuple) or not all(isinstance(call, Mapping) for call in calls):
        raise ValueError("A message's `tool_calls` must be a list of dicts.")
    return message


def _in_todays_names(message: Mapping[str, Any], roles: Sequence[str]) -> Mapping[str, Any]:
    """OpenAI's older and newer spellings."""
    renamed = dict(message)
    if (role := message.get("role")) in ("developer", "function") and role not in roles:
        renamed["role"] = "system" if role == "developer" else "tool"
    if message.get("function_call") and not message.get("tool_calls"):
        renamed["tool_calls"] = [{"type": "function", "function": renamed.pop("function_call")}]
    if message.get("refusal") and not message.get("content"):
        renamed["content"] = renamed.pop("refusal")
    return renamed


def _check_keys(message: Mapping[str, Any]) -> None:
    role, read = message["role"], _READ_KEYS[message["role"]]
    others = [key for key in message if key not in (*read, *_ABOUT_A_MESSAGE) and _has_value(message[key])]
    if others and message.get("content") is None and not any(_has_value(message.get(key)) for key in read[1:]):
        raise ValueError(f"A message from the {role} needs `content`. This one has the keys {list(message)!r:.200}.")
    for key in others:
        if _SAYS_SOMETHING.search(str(key)):
            raise ValueError(f"The prompt has no place for `{key}` in a message from the {role}.")


def _has_value(value: Any) -> bool:
    return value is not None and value is not False and not (isinstance(value, str | list | tuple | dict) and not value)


def name_and_arguments(call: Mapping[str, Any]) -> tuple[str, Any]:
    function = call.get("function") or call
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError("A tool call needs a `name`, either in its `function` or in the call itself.")
    return function["name"], function.get("arguments")
