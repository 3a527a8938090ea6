"""A training record: `messages` and, optionally, `tools`, `images` and `chat_template_kwargs`, as TRL names them."""

import json
from collections import UserDict
from collections.abc import Mapping
from typing import Any

Message = dict[str, Any]


class Record(UserDict[str, Any]):
    """A record that knows its file and line. It is no dict, so Trainer does not remove its keys as unused columns."""

    def __init__(self, fields: Mapping[str, Any] | None = None, source: str = "") -> None:
        super().__init__(fields)
        self.source = source


def messages_of(record: Any) -> list[Message]:
    """A copy of the messages, in which each image part holds its image."""
    if not isinstance(record, Mapping):
        raise ValueError(f"A record must be an object with `messages`, not {type(record).__name__}.")
    if not record:
        raise ValueError("The record is empty. If Trainer emptied it, set `remove_unused_columns=False`.")
    if not isinstance(messages := record.get("messages"), list | tuple) or not messages:
        raise ValueError(f"A record needs a list of `messages`. This one has the keys {list(record)!r:.200}.")
    messages = [_copy(message) for message in messages]
    if record.get("images") and record.get("image") is not None:
        raise ValueError("A record has either `image` or `images`, not both.")
    images = record.get("images") or record.get("image") or []
    _place_images(messages, list(images) if isinstance(images, list | tuple) else [images])
    return messages


def options_of(record: Mapping[str, Any]) -> dict[str, Any]:
    """The record's arguments for `apply_chat_template`."""
    if not isinstance(options := record.get("chat_template_kwargs") or {}, Mapping):
        raise ValueError("`chat_template_kwargs` must be an object, such as {'thinking': false}.")
    if isinstance(tools := record.get("tools") or None, str):  # so that a table needs no column for each parameter
        try:
            tools = json.loads(tools)
        except ValueError as error:
            raise ValueError(f"`tools` is a string, but not JSON: {error}") from None
    return _without_gaps({"tools": tools, **options})


def parts_of(message: Message) -> list[dict[str, Any]]:
    content = message.get("content")
    return [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []


def media_parts_of(message: Message) -> list[dict[str, Any]]:
    return [part for part in parts_of(message) if not isinstance(part.get("text"), str) or is_image(part)]


def is_image(part: dict[str, Any]) -> bool:
    return part.get("type") in ("image", "image_url")


def _copy(message: Any) -> Message:
    if not isinstance(message, Mapping):
        raise ValueError(f"A message must be an object with a `role`, not {type(message).__name__}.")
    if message.get("weight") not in (None, 1):
        raise ValueError("A message has a `weight`, but every assistant message is trained on alike.")
    if not isinstance(content := message.get("content"), list | tuple):
        return dict(message)
    return {**message, "content": [_without_gaps(part) if isinstance(part, Mapping) else part for part in content]}


def _without_gaps(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A table fills the keys that only other rows have with None. A `thinking_effort` of None has a meaning."""
    return {key: value for key, value in fields.items() if value is not None or key == "thinking_effort"}


def _place_images(messages: list[Message], images: list[Any]) -> None:
    parts = [part for message in messages for part in parts_of(message) if is_image(part)]
    first = next((message for message in messages if message.get("role") == "user"), {})
    if images and not parts and isinstance(text := first.get("content"), str):  # as TRL does
        parts = [{"type": "image"} for _ in images]
        first["content"] = [*parts, {"type": "text", "text": text}]
    empty = [part for part in parts if part.keys() <= {"type", "text", "index"}]
    if len(empty) != len(images):
        raise ValueError(f"{len(empty)} image part(s) hold no image, but `images` has {len(images)}.")
    for part, image in zip(empty, images, strict=True):
        part.update(type="image", image=image)
