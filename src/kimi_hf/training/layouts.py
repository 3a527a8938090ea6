"""Records as LLaMA-Factory, ms-swift and TRL write them become `messages`, or stay plain `text`."""

import json
from collections.abc import Mapping
from typing import Any

from ..processing.requests import check_text_depth

Message = dict[str, Any]

# The keys of a question and of its answer.
_PAIRS = (
    *(("instruction", "output"), ("instruction", "response"), ("query", "response"), ("question", "answer")),
    *(("prompt", "completion"), ("prompt", "response"), ("input", "output")),
)
_CHATS = ("messages", "conversations", "conversation")
_JSON_COLUMNS = (*_CHATS, "history", "images", "videos", "audios", "chat_template_kwargs")  # text, in a CSV file
_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "assistant"), "assistant"),
    **dict.fromkeys(("observation", "tool", "tool_response", "function_response"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "tool_call"),
    "system": "system",
}


def in_our_layout(record: Any) -> Any:
    """What is no record at all is left for `messages_of` to describe."""
    if not isinstance(record, Mapping) or not record:
        return record
    columns = _columns(record)
    chats, pairs = [key for key in _CHATS if key in columns], [keys for keys in _PAIRS if {*keys} <= columns.keys()]
    pairs = pairs[:-1] if pairs[:1] == [_PAIRS[0]] and "input" in columns else pairs  # Alpaca's `input` is no question
    if len(chats) > 1 or (not chats and len(pairs) > 1):
        found = " and ".join(f"`{x}`" for x in chats or map("`/`".join, pairs))
        raise ValueError(f"The record has both {found}. Keep the one to train on.")
    if chats and isinstance(chat := columns.pop(chats[0]), list | tuple):
        messages = _from_chat(chat, chats[0] == "messages")
        for _, key in {_PAIRS[0]} & {*pairs}:  # many data sets repeat their last turn
            if not messages or not isinstance(messages[-1], Mapping) or columns[key] != messages[-1].get("content"):
                raise ValueError(f"The record has `{chats[0]}`, and another answer in `{key}`.")
            del columns[key]
    elif chats:
        raise ValueError(f"A record needs a list of `{chats[0]}`, not {type(chat).__name__}.")
    elif pairs:
        messages = _from_pair(columns, *pairs[0])
    elif "text" in columns:
        return _plain_text(columns)
    else:
        named = {str(key).strip().lower() for key in record}
        if empty := [key for keys in _PAIRS if {*keys} <= named for key in keys if key not in columns]:
            raise ValueError(f"The record's `{empty[0]}` is empty.")
        return record
    if chats != ["messages"]:
        _check_tags(messages, columns)
        columns |= {"tools": _wrapped_tools(columns["tools"])} if "tools" in columns else {}
    return columns | {"messages": messages}


def _columns(record: Mapping[Any, Any]) -> dict[str, Any]:
    """Without a table's gaps, and whatever the letter case of its heading."""
    columns: dict[str, Any] = {}
    for given, value in record.items():
        if value is None or (isinstance(value, str) and not value):
            continue
        if (key := str(given).strip().lower()) in columns:
            raise ValueError(f"The record has `{key}` twice, in different letter cases.")
        is_json = key in _JSON_COLUMNS and isinstance(value, str) and value.lstrip().startswith(("[", "{"))
        columns[key] = _parsed(value, f"`{key}`") if is_json else value
    return columns


def _parsed(text: Any, what: str) -> Any:
    if not isinstance(text, str):
        return text
    check_text_depth(text)
    try:
        return json.loads(text)
    except ValueError as error:
        raise ValueError(f"{what} is text, but not JSON: {error}") from None


def _plain_text(columns: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(columns["text"], str):
        raise ValueError(f"`text` must be a string, not {type(columns['text']).__name__}.")
    said = {key for keys in _PAIRS for key in keys} | {"system", "tools", "label", "chosen", "rejected", "history"}
    for key, value in columns.items():
        if (key in said or key.removesuffix("s") in ("image", "video", "audio")) and value != []:
            raise ValueError(f"The record has plain `text`, and `{key}`, which training would leave out.")
    return {"text": columns["text"]}


def _from_pair(columns: dict[str, Any], asked: str, answered: str) -> list[Message]:
    question, answer, earlier = columns.pop(asked), columns.pop(answered), columns.pop("history", [])
    if isinstance(question, list) and isinstance(answer, list) and not earlier:  # as in TRL, the prompt is not learnt
        prompt = [x | {"loss": False} if isinstance(x, dict) and x.get("role") == "assistant" else x for x in question]
        return [*prompt, *answer]
    further = columns.pop("input", "") if asked == "instruction" else ""
    if not all(isinstance(text, str) for text in (question, further, answer)):
        raise ValueError(f"`{asked}` and `{answered}` must both be strings, or both lists of messages.")
    if lost := [key for key in ("input", "context", "choices", "options") if columns.get(key)]:
        raise ValueError(f"The record has `{lost[0]}`, which training would leave out. Put it into `{asked}`.")
    if not isinstance(earlier, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in earlier):
        raise ValueError("`history` must be a list of pairs, each a question and its answer.")
    turns = [*earlier, (f"{question}\n{further}" if further else question, answer)]
    return [{"role": role, "content": x} for turn in turns for role, x in zip(("user", "assistant"), turn, strict=True)]


def _from_chat(turns: Any, are_messages: bool) -> list[Any]:
    messages: list[Any] = []
    calls_go_on = False
    for turn in turns:
        if isinstance(turn, Mapping) and {"human", "assistant"} <= turn.keys():  # ms-swift's earlier ShareGPT
            messages += [
                {"role": "user", "content": turn["human"]},
                {"role": "assistant", "content": turn["assistant"]},
            ]
            continue
        message = _as_message(turn, are_messages)
        if not (isinstance(message, dict) and message.get("role") == "tool_call"):
            messages.append(message)
            calls_go_on = isinstance(message, dict) and message.get("role") == "assistant"
            continue
        thought, calls = _calls_in(message.pop("content", None))
        if not calls_go_on or thought:  # otherwise they belong to the text or the calls before them
            messages.append(message | {"role": "assistant", "content": thought})
        messages[-1]["tool_calls"], calls_go_on = [*(messages[-1].get("tool_calls") or ()), *calls], True
    return messages


def _as_message(turn: Any, is_message: bool) -> Any:
    if not isinstance(turn, Mapping):
        return turn
    keys = {str(key).lower(): key for key, value in turn.items() if value is not None}
    if not {"from", "value"} <= keys.keys() or "role" in keys:
        role = turn.get("role")
        renames = isinstance(role, str) and (not is_message or role in ("tool_call", "tool_response"))
        return {**turn, "role": _ROLES.get(role.lower(), role)} if renames and isinstance(role, str) else dict(turn)
    if (role := _ROLES.get(str(turn[keys["from"]]).lower())) is None:
        raise ValueError(f"A turn is `from` {turn[keys['from']]!r:.60}, which is none of {', '.join(_ROLES)}.")
    others = {key: value for key, value in turn.items() if key not in (keys["from"], keys["value"])}
    return others | {"role": role, "content": turn[keys["value"]]}


def _calls_in(value: Any) -> tuple[str, list[dict[str, Any]]]:
    """Any reasoning with its tags, and the calls after it."""
    thought = ""
    if isinstance(value, str) and value.lstrip().startswith("<think>"):
        reasoning, end, value = value.partition("</think>")
        thought = reasoning + end
    calls = found if isinstance(found := _parsed(value, "A tool call"), list) else [found]
    if not calls or not all(isinstance(call, dict) and isinstance(call.get("name"), str) for call in calls):
        raise ValueError("A tool call must be an object with `name` and `arguments`, or a list of those.")
    if any(unread := call.keys() - {"name", "arguments", "id", "type"} for call in calls):
        raise ValueError(f"A tool call has `{min(unread)}`. It takes `name` and `arguments`.")
    functions = ({"name": call["name"], "arguments": call.get("arguments", {})} for call in calls)
    return thought, [{"type": "function", "function": function} for function in functions]


def _wrapped_tools(tools: Any) -> Any:
    """LLaMA-Factory lists the functions themselves."""
    if not isinstance(tools := _parsed(tools, "`tools`"), list):
        return tools
    return [{"type": "function", "function": x} if isinstance(x, dict) and "name" in x else x for x in tools]


def _check_tags(messages: list[Any], columns: Mapping[str, Any]) -> None:
    texts = [text for x in messages if isinstance(x, Mapping) and isinstance(text := x.get("content"), str)]
    for kind in ("image", "video", "audio"):
        if any(f"<{kind}>" in text for text in texts) and all(columns.get(key, []) == [] for key in (kind, f"{kind}s")):
            raise ValueError(f"The text has <{kind}>, but the record has no `{kind}s`.")
