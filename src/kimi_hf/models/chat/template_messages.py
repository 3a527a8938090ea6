"""Checks a conversation before a checkpoint's Jinja template sees it, and sets its media apart from its text."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from transformers.utils import get_json_schema

from ..media.media_sources import source_in
from ..media.video_loading import Frames
from .json_depth import check_depth, check_text_depth
from .message_checks import REASONING_KEYS, name_and_arguments, read_message

_ROLES = ("system", "user", "assistant", "tool")  # some templates build a control token from the role
_READS_TOOLS = re.compile(r"""\w(\.|\[["']|\.get\(["'])tools\b""")
_MEDIA_TYPES = {
    spelling: kind for kind in ("image", "video", "audio") for spelling in (kind, f"{kind}_url", f"input_{kind}")
}


class Media:
    """Stands in a content part for its image, video or sound. Nothing that walks through messages looks inside."""

    def __init__(self, kind: str, source: Any) -> None:
        self.source = Frames(source) if kind == "video" and isinstance(source, list | tuple) else source


def template_messages(
    conversation: Sequence[Any], template: str, kinds: Collection[str], with_soundtracks: bool
) -> list[Any]:
    """Copies of the messages, in which each media part is {"type": kind, kind: Media}. `kinds` are those allowed."""
    if not conversation:
        raise ValueError("The conversation is empty.")
    roles = (*_ROLES, "developer") if "developer" in template else _ROLES
    messages = [dict(read_message(message, roles)) for message in conversation]
    for message in messages:
        if message.get("tools") and not _READS_TOOLS.search(template):
            raise ValueError("This model's chat template takes no `tools` in a message. Pass them as `tools=`.")
        if reasoning := next(filter(None, map(message.get, REASONING_KEYS)), None):
            message["reasoning_content"] = reasoning
        content = message.get("content")
        if isinstance(content, list | tuple):
            parts = [_part(part, kinds) for part in content]
            message["content"] = _add_soundtracks(parts) if with_soundtracks else parts
        elif not isinstance(content, str | None):
            raise ValueError(
                f"A message's `content` must be a string or a list of parts, not {type(content).__name__}."
            )
        if message.get("tool_calls"):
            message["tool_calls"] = [_call(call) for call in message["tool_calls"]]
        check_depth(message, -3)  # so that a tool call's arguments are level 1
    return messages


def json_tools(tools: Sequence[Any] | None) -> Any:
    return tools and [get_json_schema(tool) if callable(tool) else tool for tool in tools]


def media_in(messages: Sequence[Mapping[str, Any]], kind: str) -> list[Any]:
    """The sources of one kind that `template_messages` set apart, in order."""
    return [media.source for media in _media(messages, kind) if media.source is not None]


def fill_image_parts(chats: Sequence[Sequence[Mapping[str, Any]]], images: Sequence[Any]) -> None:
    parts = [media for messages in chats for media in _media(messages, "image")]
    if images and any(media.source is not None for media in parts):
        raise ValueError("Either every image part holds its image, or none does and they all come from `images`.")
    if images and len(parts) != len(images):
        raise ValueError(f"The messages have {len(parts)} image placeholders, but {len(images)} images were given.")
    for media, image in zip(parts, images, strict=False):
        media.source = image


def _media(messages: Sequence[Mapping[str, Any]], kind: str) -> list[Media]:
    contents = [message["content"] for message in messages if isinstance(message.get("content"), list)]
    return [part[kind] for content in contents for part in content if part["type"] == kind]


def _call(call: Mapping[str, Any]) -> Mapping[str, Any]:
    name, arguments = name_and_arguments(call)
    if isinstance(arguments, str):
        check_text_depth(arguments)
    return call if call.get("function") else {**call, "function": {"name": name, "arguments": arguments or {}}}


def _part(part: Any, kinds: Collection[str]) -> dict[str, Any]:
    if not isinstance(part, Mapping):
        raise ValueError(f"A content part must be a dict such as {{'type': 'text', 'text': ...}}, not {part!r:.60}.")
    kind = _MEDIA_TYPES.get(str(part.get("type")))
    if kind is not None and kind in kinds:
        return {"type": kind, kind: Media(kind, source_in(part, kind))}
    if kind is None and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    taken = f"This model takes `text` and {', '.join(kinds)}."
    raise ValueError(f"A content part of type {part.get('type')!r:.60} cannot be used. {taken}")


def _add_soundtracks(parts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Follow each video with its sound, in place of an empty audio part if the caller put one there."""
    result: list[dict[str, Any]] = []
    for previous, part in zip([{"type": None}, *parts], parts, strict=False):
        if not (previous["type"] == "video" and part["type"] == "audio" and part["audio"].source is None):
            result.append(part)
        if part["type"] == "video":
            result.append({"type": "audio", "audio": Media("audio", part["video"].source)})
    return result
