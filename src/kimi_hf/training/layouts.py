"""Records as LLaMA-Factory, ms-swift and TRL write them become `messages`, or stay plain `text`."""

import json
import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from ..processing.requests import REASONING_KEYS, check_text_depth
from ..processing.table_rows import as_written, shows_gaps
from ..processing.thinking_mode import has_reasoning
from .records import MEDIA_KINDS, Cell, Message, is_learnt, kind_of, parts_of, typed, unlearnt
from .unread import READ_COLUMNS, accounted, refuse_preferences

# The keys of a question and of its answer.
_PAIRS = (
    *(("instruction", "output"), ("instruction", "response"), ("query", "response"), ("question", "answer")),
    *(("prompt", "completion"), ("prompt", "response"), ("input", "output")),
)
# These count only in a record that has no `text` and none of the pairs above, and the first that it has is taken.
_OTHER_PAIRS = (("question", "response"), ("problem", "solution"), ("problem", "answer"), ("question", "solution"))
_QUESTIONS = tuple(dict.fromkeys(asked for asked, _ in sorted((*_PAIRS, *_OTHER_PAIRS), key=lambda x: x[0] == "input")))
_CHATS = ("messages", "conversations", "conversation")
_JSON_COLUMNS = (*_CHATS, "history", "images", "videos", "audios", "chat_template_kwargs")  # text, in a CSV file
_TEXT_OR_CHAT = ("prompt", "completion", "chosen", "rejected")  # in a CSV file, a chat if it has a `_TURN`
_TURN = re.compile(r"""\s*[\[{].*['"](?:role|from)['"]: ?['"](?:user|human|assistant|gpt)['"]""", re.DOTALL)
_KNOWN = {*_JSON_COLUMNS, *READ_COLUMNS, *REASONING_KEYS, "text", *(x for xs in (*_PAIRS, *_OTHER_PAIRS) for x in xs)}
_KNOWN |= {"chosen", "rejected", "rejected_response", "label", "kto_tag", "ground_truth"}
_SWITCHES = ("enable_thinking", *REASONING_KEYS)  # which hold reasoning, or say whether there is any
_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "assistant"), "assistant"),
    **dict.fromkeys(("observation", "tool", "tool_response", "function_response"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "tool_call"),
    "system": "system",
}
_TAGS = {kind: rf"<\|?{kind}(?:[ _-]?\d+|_pad|_placeholder)?\|?>" for kind in MEDIA_KINDS}  # as models spell them
_TAGS["image"] += "|<img>[^<>]+</img>"


def read_record(record: Any, ignored: Collection[str] = (), lenient: bool = False) -> tuple[Any, list[str]]:
    """Returns the record in our layout, and the keys that are left out. `ignored` names are in lower case.

    What is no record at all is left for `messages_of` to describe.
    """
    if not isinstance(record, Mapping) or not record:
        return record, []
    columns, named = read_columns(record, ignored, lenient)
    if not lenient:
        refuse_preferences(columns)
        columns = as_written(columns, {}) if shows_gaps(columns.get("messages"), columns.get("tools")) else columns
    if (ours := _in_our_layout(columns, lenient)) is None:
        keys = {str(key).strip().lower() for key in record if key not in named}
        if empty := [key for pair in (*_PAIRS, *_OTHER_PAIRS) if {*pair} <= keys for key in pair if key not in columns]:
            raise ValueError(f"The record's `{empty[0]}` is empty.")
        raise ValueError(f"A record needs a list of `messages`. This one has the keys {list(record)!r:.200}.")
    if lenient:
        return {key: value for key, value in ours.items() if key != "thinking"}, []
    _check_tags(ours, ignored)
    ours, left_out = accounted(ours, ignored)
    return ours, [*named, *left_out]


def read_columns(record: Any, ignored: Collection[str], lenient: bool = False) -> tuple[dict[str, Any], list[str]]:
    """Returns the columns that have a value, with known names in lower case, and the keys that are `ignored`."""
    if not isinstance(record, Mapping):
        raise ValueError(f"A record must be an object, not {type(record).__name__}.")
    named = [key for key in record if str(key).strip().lower() in ignored]
    return _columns({key: value for key, value in record.items() if key not in named}, lenient), named


def renamed(record: Any, new_names: Mapping[str, str]) -> Any:
    """Renames a record's columns. `new_names` maps them, in lower case, to the names under which they are read."""
    if not (new_names and isinstance(record, Mapping)):
        return record
    columns: dict[Any, Any] = {}
    for key, value in record.items():
        if _is_gap(columns.get(name := new_names.get(str(key).strip().lower(), key))):
            columns[name] = value
        elif not _is_gap(value):
            raise ValueError(f"The record has `{name}` twice, once its columns are renamed. Rename the other too.")
    return columns


def pop_prompt(columns: dict[str, Any]) -> tuple[str, list[Any]]:
    """Takes the chat or the question out of a record's columns. Returns a key for a chat, and the turns."""
    if chat := next((key for key in _CHATS if isinstance(columns.get(key), list)), None):
        return chat, columns.pop(chat)
    if (asked := next((key for key in _QUESTIONS if key in columns), None)) is None:
        return "messages", []
    if isinstance(columns[asked], list):
        return "messages", columns.pop(asked)
    if not isinstance(as_text(columns[asked]), str):
        raise ValueError(f"`{asked}` must be a string, or a list of messages.")
    if "tools" in columns:
        columns["tools"] = _wrapped_tools(columns["tools"])
    columns["an answer"] = "?"
    return "messages", _from_pair(columns, asked, "an answer")[:-1]


def is_answer(turn: Any) -> bool:
    """Says whether the assistant wrote a turn, in any layout."""
    role = turn.get("role") or turn.get("from") if isinstance(turn, Mapping) else None
    return _ROLES.get(str(role).lower()) in ("assistant", "tool_call")


def as_text(answer: Any) -> Any:
    """Spells out a question or an answer that is a number."""
    is_number = isinstance(answer, int | float) and not isinstance(answer, bool) and math.isfinite(answer)
    return str(answer) if is_number else answer


def _in_our_layout(columns: dict[str, Any], lenient: bool) -> dict[str, Any] | None:
    chats, pairs = [key for key in _CHATS if key in columns], [keys for keys in _PAIRS if {*keys} <= columns.keys()]
    pairs = pairs[:-1] if pairs[:1] == [_PAIRS[0]] and "input" in columns else pairs  # Alpaca's `input` is no question
    if not pairs and "text" not in columns:
        pairs = [keys for keys in _OTHER_PAIRS if {*keys} <= columns.keys()][:1]
    if len(chats) > 1 or (not chats and len(pairs) > 1):
        found = " and ".join(f"`{x}`" for x in chats or map("`/`".join, pairs))
        raise ValueError(f"The record has both {found}. Keep the one to train on.")
    if chats and isinstance(chat := columns.pop(chats[0]), list | tuple):
        messages = _from_chat(chat, chats[0] == "messages", lenient)
    elif chats:
        raise ValueError(f"A record needs a list of `{chats[0]}`, not {type(chat).__name__}.")
    elif pairs:
        messages = _from_pair(columns, *pairs[0])
        reasoning = next((key for key in REASONING_KEYS if isinstance(columns.get(key), str)), None)
        if reasoning and not lenient and isinstance(messages[-1], Mapping) and not has_reasoning(messages[-1:]):
            messages[-1] = {**messages[-1], "reasoning_content": columns.pop(reasoning)}
    elif "text" in columns:
        if not isinstance(columns["text"], str):
            raise ValueError(f"`text` must be a string, not {type(columns['text']).__name__}.")
        return columns
    else:
        return None
    if chats != ["messages"] and "tools" in columns:
        columns["tools"] = _wrapped_tools(columns["tools"])
    return columns | {"messages": messages} if messages else None


def _columns(record: Mapping[Any, Any], lenient: bool) -> dict[str, Any]:
    """Gives a record's columns without a table's gaps, with known names in lower case and JSON text parsed."""
    columns: dict[str, Any] = {}
    for given, value in record.items():
        if _is_gap(value):
            continue
        name = str(given).strip()
        if (key := name.lower() if name.lower() in _KNOWN else name) in columns:
            raise ValueError(f"The record has `{key}` twice, in different letter cases.")
        is_json = key in _JSON_COLUMNS and isinstance(value, str) and value.lstrip().startswith(("[", "{"))
        is_json |= key in _TEXT_OR_CHAT and isinstance(value, Cell) and bool(_TURN.match(value)) and not lenient
        columns[key] = _parsed(value, f"`{key}`") if is_json else typed(value) if key in _SWITCHES else value
    return columns


def _is_gap(value: Any) -> bool:
    is_nan = isinstance(value, float) and math.isnan(value)  # as pandas has an empty cell
    return value is None or is_nan or (isinstance(value, str | list) and not value)


def _parsed(text: Any, what: str) -> Any:
    if not isinstance(text, str):
        return text
    check_text_depth(text)
    try:
        return json.loads(text)
    except ValueError as error:
        raise ValueError(f"{what} is text, but not JSON: {error}") from None


def _from_pair(columns: dict[str, Any], asked: str, answered: str) -> list[Message]:
    question, answer = as_text(columns.pop(asked)), as_text(columns.pop(answered))
    earlier = columns.pop("history", [])
    if isinstance(question, list) and isinstance(answer, list) and not earlier:  # as in TRL, the prompt is not learnt
        return [*unlearnt(question), *answer]
    further = as_text(columns.pop("input", "")) if asked == "instruction" else ""
    if not all(isinstance(text, str) for text in (question, further, answer)):
        raise ValueError(f"`{asked}` and `{answered}` must both be strings, or both lists of messages.")
    if not isinstance(earlier, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in earlier):
        raise ValueError("`history` must be a list of pairs, each a question and its answer.")
    turns = [*earlier, (f"{question}\n{further}" if further else question, answer)]
    return [{"role": role, "content": x} for turn in turns for role, x in zip(("user", "assistant"), turn, strict=True)]


def _from_chat(turns: Any, are_messages: bool, lenient: bool) -> list[Any]:
    messages: list[Any] = []
    calls_go_on = False
    for turn in turns:
        if isinstance(turn, Mapping) and {"human", "assistant"} <= turn.keys():  # ms-swift's earlier ShareGPT
            others = {key: value for key, value in turn.items() if key not in ("human", "assistant")}
            messages.append({"role": "user", "content": turn["human"]})
            messages.append(_with_content(others, "assistant", turn["assistant"], lenient))
            continue
        message = _as_message(turn, are_messages, lenient)
        message = _from_value_parts(message) if isinstance(message, dict) and not lenient else message
        if not (isinstance(message, dict) and message.get("role") == "tool_call"):
            messages.append(message)
            calls_go_on = isinstance(message, dict) and message.get("role") == "assistant"
            continue
        thought, calls = _calls_in(message.pop("content", None))
        if not calls_go_on or thought or (has_reasoning([message]) and not lenient):
            messages.append(message | {"role": "assistant", "content": thought})
        elif not lenient:  # they belong to the text or the calls before them
            if is_learnt(message) != is_learnt(messages[-1]):
                raise ValueError(
                    "A tool call and the turn before it are one answer, and only one of them is left out of the loss. "
                    "An answer is trained on in full, or not at all."
                )
            messages[-1] = message | {key: value for key, value in messages[-1].items() if value is not None}
        messages[-1]["tool_calls"], calls_go_on = [*(messages[-1].get("tool_calls") or ()), *calls], True
    return messages


def _as_message(turn: Any, is_message: bool, lenient: bool) -> Any:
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
    return _with_content(others, role, turn[keys["value"]], lenient)


def _from_value_parts(message: Message) -> Message:
    """Converts a message from LLaMA-Factory's newer layout, with a `value` in each part and a `loss_weight`."""
    if (weight := message.pop("loss_weight", None)) not in (None, 0, 1):
        raise ValueError(
            f"A message's `loss_weight` is {weight!r:.60}. An answer is trained on in full, or not at all."
        )
    answers = is_answer(message)
    if weight is not None and bool(weight) != answers:
        message["loss"] = bool(weight)
    if answers and "content" in message:
        message["content"] = as_text(message["content"])
    if not any(part.get("value") is not None for part in parts_of(message)):
        return message
    content = []
    for part in message["content"]:
        if not isinstance(part, dict) or (value := part.get("value")) is None:
            content.append(part)
            continue
        others = {key: x for key, x in part.items() if key not in ("type", "value") and x is not None}
        if (kind := part.get("type")) == "text" or kind_of(part):
            key = kind_of(part) or "text"
            if key in others:
                raise ValueError(f"A part has both `{key}` and `value`. Keep one layout.")
            content.append(others | {"type": key, key: as_text(value)})
        elif others or not answers or kind not in ("reasoning", "tool_call", "tool_calls"):
            raise ValueError(f"A part of the type {kind!r:.60} has no place in this message, or has unknown keys.")
        elif kind == "reasoning":
            message["reasoning_content"] = (message.get("reasoning_content") or "") + value
        else:
            message["tool_calls"] = [*(message.get("tool_calls") or ()), *_calls_in(value)[1]]
    return message | {"content": content or ""}


def _with_content(others: dict[str, Any], role: str, content: Any, lenient: bool) -> Message:
    message = {"role": role, "content": content}
    for key, value in message.items():
        if others.get(key) not in (None, "", value) and not lenient:
            raise ValueError(f"A turn has `{key}` too, which training would leave out. Keep one layout.")
    return others | message


def _calls_in(value: Any) -> tuple[str, list[dict[str, Any]]]:
    """Parses a tool-call turn, and gives any reasoning with its tags, and the calls after it."""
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
    """Wraps bare functions, which LLaMA-Factory lists, as OpenAI's tools."""
    if not isinstance(tools := _parsed(tools, "`tools`"), list):
        return tools
    return [{"type": "function", "function": x} if isinstance(x, dict) and "name" in x else x for x in tools]


def _check_tags(record: Mapping[str, Any], ignored: Collection[str]) -> None:
    """Refuses a media tag with no media, as those were lost. An answer may have HTML's tags for video and sound."""
    messages = [dict(message) for message in record.get("messages", ()) if isinstance(message, Mapping)]
    given = {kind_of(part) for message in messages for part in parts_of(message)}
    given |= {kind for kind in MEDIA_KINDS if any(record.get(key, []) != [] for key in (kind, f"{kind}s"))}
    for kind in (kind for kind in MEDIA_KINDS if kind not in given and f"<{kind}>" not in ignored):
        for message in (x for x in messages if kind == "image" or x.get("role") != "assistant"):
            texts = message.get("content"), *(part.get("text") for part in parts_of(message))
            if any(isinstance(text, str) and re.search(_TAGS[kind], text) for text in texts):
                raise ValueError(
                    f"The text has <{kind}>, but the record has no `{kind}s`. If the tag is plain text, name "
                    f"'<{kind}>' in `--ignore_columns`."
                )
