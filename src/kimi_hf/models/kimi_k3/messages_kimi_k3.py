"""Checks a conversation, and puts its tool results in the order, and under the names, that K3 expects."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

Message = Mapping[str, Any]

_ROLES = ("system", "user", "assistant", "tool")


def split_batch(conversation: Any) -> tuple[list[Sequence[Any]], bool]:
    """A list of conversations, and whether the caller gave a batch of them."""
    conversation = getattr(conversation, "messages", conversation)
    if not isinstance(conversation, list | tuple):
        raise ValueError(f"A conversation must be a list of messages, not {type(conversation).__name__}.")
    items: list[Any] = [getattr(item, "messages", item) for item in conversation]
    is_batch = bool(items) and all(isinstance(item, list | tuple) for item in items)
    return (items, True) if is_batch else ([conversation], False)


def read_messages(conversation: Sequence[Any]) -> list[Message]:
    """The messages in prompt order. Each tool result has its `tool` and `index` set; the input is left as it is."""
    messages: list[Message] = []
    calls: Sequence[Message] = []
    num_results = 0
    for role, run in itertools.groupby(map(_read_message, conversation), key=lambda message: message["role"]):
        if role != "tool":
            messages += run
            if role == "assistant":
                calls, num_results = messages[-1].get("tool_calls") or [], 0
            continue
        for result in _match_results(list(run), calls):
            num_results += 1
            messages.append({**result, "tool": _result_name(result, calls, num_results), "index": num_results})
    return messages


def name_and_arguments(call: Message) -> tuple[str, Any]:
    function = call.get("function") or call
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError("A tool call needs a `name`, either in its `function` or in the call itself.")
    return function["name"], function.get("arguments")


def _read_message(message: Any) -> Message:
    if hasattr(message, "model_dump"):  # a pydantic model, as the OpenAI client returns
        message = message.model_dump(exclude_none=True)
    elif dataclasses.is_dataclass(message) and not isinstance(message, type):
        message = dataclasses.asdict(message)
    if not isinstance(message, Mapping):
        raise ValueError(f"A message must be a dict with a `role`, not {type(message).__name__}.")
    if message.get("role") not in _ROLES:
        raise ValueError(f"A message's `role` must be one of {_ROLES}, not {message.get('role')!r:.60}.")
    calls = message.get("tool_calls") or []
    if not isinstance(calls, list | tuple) or not all(isinstance(call, Mapping) for call in calls):
        raise ValueError("A message's `tool_calls` must be a list of dicts.")
    return message


def _match_results(results: list[Message], calls: Sequence[Message]) -> list[Message]:
    """Sort results by call, and name them after it. Ids never reach the prompt, so order is all that the model has."""
    positions: dict[str, int] = {}
    for position, call in enumerate(calls):
        if call.get("id") is not None:
            positions.setdefault(str(call["id"]), position)
    matched = []
    for result in results:
        call_id = result.get("tool_call_id", result.get("id"))
        if call_id is None or str(call_id) not in positions:
            return results
        matched.append((positions[str(call_id)], result))
    matched.sort(key=lambda pair: pair[0])
    return [{**result, "tool": name_and_arguments(calls[position])[0]} for position, result in matched]


def _result_name(result: Message, calls: Sequence[Message], index: int) -> str:
    if (name := result.get("tool", result.get("name"))) is not None:
        return name
    if index > len(calls):
        raise ValueError(f"Tool result {index} answers no call of the latest assistant message, and has no `name`.")
    return name_and_arguments(calls[index - 1])[0]
