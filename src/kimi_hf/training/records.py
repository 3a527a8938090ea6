"""A training record: `messages` and, optionally, `tools`, `images` and `chat_template_kwargs`, as TRL names them."""

import json
import re
from collections import UserDict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from ..processing.requests import FOR_DECODING, LOSS_KEYS, REASONING_KEYS
from ..processing.thinking_mode import THINKING_OPTIONS

Message = dict[str, Any]

MEDIA_KINDS = ("image", "video", "audio")
MOVED_COLUMNS = ("system", *MEDIA_KINDS, *(f"{kind}s" for kind in MEDIA_KINDS))  # by `messages_of`, into the messages
OPTION_COLUMNS = ("tools", "tool_choice", "response_format", *sorted(THINKING_OPTIONS))
# `apply_chat_template` takes these too. With them a record could turn its text into control tokens, or lose it.
_NOT_FOR_A_RECORD = (
    *("chat_template", "sanitize_control_tokens", "images", "processor_kwargs", "continue_final_message"),
    *("truncation", "max_length", "padding", *FOR_DECODING),
)
_THINKING = re.compile(r"\s*<think>(?P<reasoning>.*?)(?:(?P<end></think>)\n*|\Z)", re.DOTALL)


class Record(UserDict[str, Any]):
    """A record that knows its file and line. It is no dict, so Trainer does not remove its keys as unused columns.

    A `lenient` one belongs to a run of format version 2, which resumes with the ids and labels that it began with.
    """

    def __init__(
        self,
        fields: Mapping[str, Any] | None = None,
        source: str = "",
        left_out: Sequence[str] = (),
        lenient: bool = False,
    ) -> None:
        super().__init__(fields)
        self.source, self.left_out, self.lenient = source, left_out, lenient


class Batch(list[Record]):
    """The records of a filled batch, which a data set hands to the collator as one item."""


class Cell(str):
    """A value from a CSV file, which is text whatever it stands for."""


def typed(value: Any) -> Any:
    """Returns the number or the truth value that a cell spells, and any other value as it is."""
    if not isinstance(value, Cell):
        return value
    with suppress(ValueError):
        return int(number) if (number := float(value)).is_integer() else number
    return {"true": True, "false": False}.get(value.strip().lower(), value)


def messages_of(record: Any) -> list[Message]:
    """Gives a copy of the messages, in which each image part holds its image."""
    if not isinstance(record, Mapping):
        raise ValueError(f"A record must be an object with `messages`, not {type(record).__name__}.")
    if not record:
        raise ValueError("The record is empty. If Trainer emptied it, set `remove_unused_columns=False`.")
    if not isinstance(messages := record.get("messages"), list | tuple) or not messages:
        raise ValueError(f"A record needs a list of `messages`. This one has the keys {list(record)!r:.200}.")
    messages = [_copy(message) for message in messages]
    if system := record.get("system"):
        if messages[0].get("role") not in ("system", "developer"):
            messages.insert(0, {"role": "system", "content": system})
        elif messages[0].get("content") != system:
            raise ValueError("The record has a `system` column, and another system message.")
    for kind in MEDIA_KINDS:
        if _given(record.get(f"{kind}s")) and _given(record.get(kind)):
            raise ValueError(f"A record has either `{kind}` or `{kind}s`, not both.")
        _place_media(messages, kind, _given(record.get(f"{kind}s")) or _given(record.get(kind)))
    return messages


def is_plain_text(record: Any) -> bool:
    return isinstance(record, Mapping) and "text" in record and "messages" not in record


def has_answer(message: Mapping[str, Any]) -> bool:
    return any(message.get(key) for key in ("content", "tool_calls", "function_call", "refusal"))


def is_learnt(message: Mapping[str, Any]) -> bool:
    """Says whether a message counts in the loss. Data sets have several ways to leave an answer out."""
    for key in LOSS_KEYS:
        if message.get(key) not in (None, 0, 1):
            raise ValueError(
                f"A message's `{key}` is {message[key]!r}. An answer is trained on in full, or not at all."
            )
    return all(message.get(key) != 0 for key in LOSS_KEYS)


def last_turn_start(messages: Sequence[Message]) -> int:
    """Gives the index after the user's last message. What follows is an answer, with any tool calls and results."""
    return max((at + 1 for at, message in enumerate(messages) if message.get("role") == "user"), default=0)


def unlearnt(messages: Sequence[Any]) -> list[Any]:
    """Takes the answers among these messages out of the loss."""
    return [x | {"loss": False} if isinstance(x, dict) and x.get("role") == "assistant" else x for x in messages]


def with_last_turn_only(record: dict[str, Any]) -> dict[str, Any]:
    start = last_turn_start(messages := record["messages"])
    return record | {"messages": [*unlearnt(messages[:start]), *messages[start:]]}


def _given(column: Any) -> list[Any]:
    if isinstance(column, list | tuple):
        return list(column)
    return [] if column is None or (isinstance(column, str) and not column) else [column]


def options_of(record: Mapping[str, Any]) -> dict[str, Any]:
    """Gives the record's arguments for `apply_chat_template`."""
    if not isinstance(options := record.get("chat_template_kwargs") or {}, Mapping):
        raise ValueError("`chat_template_kwargs` must be an object, such as {'thinking': false}.")
    if isinstance(tools := record.get("tools") or None, str):  # so that a table needs no column for each parameter
        try:
            tools = json.loads(tools)
        except ValueError as error:
            raise ValueError(f"`tools` is a string, but not JSON: {error}") from None
    columns = {key: record[key] for key in OPTION_COLUMNS if record.get(key) is not None}
    columns, options = _without_gaps(columns | {"tools": tools}), _without_gaps(options)
    for key in options:
        if key in _NOT_FOR_A_RECORD:
            raise ValueError(f"A record's `chat_template_kwargs` cannot set `{key}`.")
        if columns.get(key, options[key]) != options[key]:
            raise ValueError(f"The record has `{key}`, and another in `chat_template_kwargs`.")
    return columns | options


def parts_of(message: Message) -> list[dict[str, Any]]:
    content = message.get("content")
    return [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []


def media_parts_of(message: Message) -> list[dict[str, Any]]:
    return [part for part in parts_of(message) if not isinstance(part.get("text"), str) or is_image(part)]


def kind_of(part: Mapping[str, Any]) -> str | None:
    """Returns the kind of media that a content part holds, or None for text."""
    kind = str(part.get("type")).removesuffix("_url").removeprefix("input_")
    return kind if kind in MEDIA_KINDS else None


def is_image(part: dict[str, Any]) -> bool:
    return part.get("type") in ("image", "image_url")


def _copy(message: Any) -> Message:
    if not isinstance(message, Mapping):
        raise ValueError(f"A message must be an object with a `role`, not {type(message).__name__}.")
    copy = dict(message)
    if isinstance(content := message.get("content"), list | tuple):
        copy["content"] = [_without_gaps(part) if isinstance(part, Mapping) else part for part in content]
    if copy.get("role") == "assistant":
        if any(part.get("type") in REASONING_KEYS for part in parts_of(copy)):
            raise ValueError("An answer has its reasoning in a content part. Move that to `reasoning_content`.")
        _split_reasoning(copy)
        if is_learnt(copy) and not has_answer(copy):
            raise ValueError(f"An assistant message has no answer in `content`. Its keys are {list(message)!r:.200}.")
    elif any(copy.get(key) for key in LOSS_KEYS if key != "weight"):
        raise ValueError(f"A message from the {copy.get('role')} asks to be trained on, and only the assistant's are.")
    return copy


def _split_reasoning(message: Message) -> None:
    """Moves reasoning between <think> tags, as other models' data has it, from the text to `reasoning_content`."""
    holder, key = next(((part, "text") for part in parts_of(message)[:1]), (message, "content"))
    if not isinstance(text := holder.get(key), str) or not (match := _THINKING.match(text)):
        return
    if match["end"] is None or (match["reasoning"].strip() and any(message.get(name) for name in REASONING_KEYS)):
        raise ValueError("An answer starts with <think>, but never closes it, or has `reasoning_content` as well.")
    holder[key] = text[match.end() :]
    if reasoning := match["reasoning"].strip("\n"):
        message["reasoning_content"] = reasoning


def _without_gaps(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the None that a table has for other rows' keys. A `thinking_effort` of None has a meaning, and stays."""
    return {key: value for key, value in fields.items() if value is not None or key == "thinking_effort"}


def _place_media(messages: list[Message], kind: str, items: list[Any]) -> None:
    """Puts each of the media into its empty part, or else in place of its tag in the text, such as `<image>`."""

    def own_parts() -> list[dict[str, Any]]:
        return [x for message in messages for x in parts_of(message) if x.get("type") in (kind, f"{kind}_url")]

    if items and not own_parts():
        for message in messages:
            _split_at_tags(message, kind)
    first = next((message for message in messages if message.get("role") == "user"), {})
    if items and not own_parts() and isinstance(text := first.get("content"), str):  # as TRL does
        first["content"] = [*({"type": kind} for _ in items), {"type": "text", "text": text}]
    empty = [part for part in own_parts() if part.keys() <= {"type", "text", "index"}]
    if len(empty) != len(items):
        raise ValueError(f"{len(empty)} {kind} part(s) hold no {kind}, but `{kind}s` has {len(items)}.")
    for part, item in zip(empty, items, strict=True):
        part.update({"type": kind, kind: item})


def _split_at_tags(message: Message, kind: str) -> None:
    tag, content = f"<{kind}>", message.get("content")
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content or []
    split: list[Any] = []
    for part in parts:
        if not (isinstance(part, dict) and tag in str(part.get("text"))):
            split.append(part)
            continue
        pieces = filter(None, re.split(f"({tag})", part["text"]))
        split += [{"type": kind} if piece == tag else {"type": "text", "text": piece} for piece in pieces]
    if split != parts:
        message["content"] = split
