"""What every chat format asks of a conversation."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any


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
    if message.get("role") not in roles:
        raise ValueError(f"A message's `role` must be one of {roles}, not {message.get('role')!r:.60}.")
    if message["role"] == "user" and "content" not in message and message.keys() - {"role", "name"}:  # a misspelling
        raise ValueError(f"A user's message needs `content`. This one has the keys {list(message)!r:.200}.")
    calls = message.get("tool_calls") or []
    if not isinstance(calls, list | tuple) or not all(isinstance(call, Mapping) for call in calls):
        raise ValueError("A message's `tool_calls` must be a list of dicts.")
    return message


def name_and_arguments(call: Mapping[str, Any]) -> tuple[str, Any]:
    function = call.get("function") or call
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError("A tool call needs a `name`, either in its `function` or in the call itself.")
    return function["name"], function.get("arguments")
