"""Checks a conversation, and puts its tool results in the order, and under the names, that K3 expects."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from ..chat.message_checks import name_and_arguments, read_message

Message = Mapping[str, Any]

_ROLES = ("system", "user", "assistant", "tool")


def read_messages(conversation: Sequence[Any]) -> list[Message]:
    """The messages in prompt order. Each tool result has its `tool` and `index` set; the input is left as it is."""
    messages: list[Message] = []
    calls: Sequence[Message] = []
    positions: dict[str, int] = {}
    num_results = 0
    checked = (read_message(message, _ROLES) for message in conversation)
    for role, run in itertools.groupby(checked, key=lambda message: message["role"]):
        if role != "tool":
            messages += run
            if role == "assistant":
                calls, num_results = messages[-1].get("tool_calls") or [], 0
                positions = _positions_by_id(calls)
            continue
        for result in _match_results(list(run), calls, positions):
            num_results += 1
            messages.append({**result, "tool": _result_name(result, calls, num_results), "index": num_results})
    return messages


def _positions_by_id(calls: Sequence[Message]) -> dict[str, int]:
    positions: dict[str, int] = {}
    for position, call in enumerate(calls):
        if call.get("id") is not None:
            positions.setdefault(str(call["id"]), position)
    return positions


def _match_results(results: list[Message], calls: Sequence[Message], positions: dict[str, int]) -> list[Message]:
    """Sort results by call, and name them after it. Ids never reach the prompt, so order is all that the model has."""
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
