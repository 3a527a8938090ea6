"""What the Responses and Messages APIs share: both become a chat request, and both give a reply as a row of parts."""

import secrets
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..processing.text_replies import Pieces
from .engine import Delta, End, Job
from .fields import BadRequest, refuse_others
from .lengths import check_structure
from .requests import ABOUT_THE_CALLER, COMMON_FIELDS
from .responses import ApiResponse, Event, with_text

Message = dict[str, Any]


def common_fields(body: Any, own: Collection[str]) -> dict[str, Any]:
    """Gives the fields that a chat request shares, and refuses any that is neither common nor the API's `own`."""
    if not isinstance(body, dict):
        raise ValueError("The body must be a JSON object")
    check_structure(body)
    refuse_others(body, (*COMMON_FIELDS, *ABOUT_THE_CALLER, *own))
    return {name: body[name] for name in COMMON_FIELDS if name in body}


def objects(value: Any, name: str) -> list[dict[str, Any]]:
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise BadRequest(name, "must be a list of objects")
    return value


def function_tool(name: Any, tool: dict[str, Any], parameters: Any) -> dict[str, Any]:
    function = {"name": name, "description": tool.get("description"), "parameters": parameters}
    function["strict"] = tool.get("strict")
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def image_part(url: str) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": url}}


class Conversation:
    """Builds a chat's messages. The assistant's reasoning, text and calls come one by one, and join in a turn."""

    def __init__(self) -> None:
        self.messages: list[Message] = []

    def add(self, role: str, parts: list[dict[str, Any]], **others: Any) -> None:
        if role == "assistant":
            self._turn()["content"] += parts
        else:
            self.messages.append({"role": role, "content": parts, **others})

    def add_reasoning(self, text: str) -> None:
        turn = self._turn(
            is_new=bool(self.messages and (self.messages[-1]["content"] or "tool_calls" in self.messages[-1]))
        )
        turn["reasoning_content"] = turn.get("reasoning_content", "") + text

    def add_call(self, call_id: str, name: str, arguments: Any) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn().setdefault("tool_calls", []).append(call)

    def _turn(self, is_new: bool = False) -> Message:
        if is_new or not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": []})
        return self.messages[-1]

    def finished(self) -> list[Message]:
        """Gives the messages. A lone text becomes a string, which every chat template takes."""
        for message in self.messages:
            match message["content"]:
                case []:
                    message["content"] = ""
                case [{"type": "text", "text": text}]:
                    message["content"] = text
        return self.messages


@dataclass
class Part:
    """A reply's reasoning, its content, or one of its calls."""

    channel: str
    index: int
    name: str = ""  # of a call's function
    call_id: str = ""
    is_whole: bool = True
    texts: list[str] = field(default_factory=list)
    id: str = field(default_factory=lambda: secrets.token_hex(12))

    @property
    def text(self) -> str:
        return "".join(self.texts)


class PartsResponse(ApiResponse):
    """A response in parts. A stream opens a part, adds to it and closes it, before it opens the next."""

    def __init__(self, name: str, tokenizer: PreTrainedTokenizerBase, jobs: list[Job], body: dict[str, Any]) -> None:
        super().__init__(name, tokenizer, jobs, body)
        self.id, self.reply, self.parts = secrets.token_hex(12), jobs[0].reply, list[Part]()
        self._calls = 0

    def events(self, index: int, event: Delta | End) -> list[Event]:
        if isinstance(event, Delta):
            return self._add(event.pieces) if self.body.get("stream") else []
        self.ends[index], calls = event, event.message.get("tool_calls", ())
        if not self.body.get("stream"):  # the message lacks a call that was cut short, which a stream has begun
            pieces = [("reasoning", event.message.get("reasoning_content")), ("content", event.message["content"])]
            self._add([(channel, text) for channel, text in pieces if text])
            for function in (with_text(call["function"]) for call in calls):
                self._add([("call", function["name"]), ("arguments", function["arguments"])])
        for part in self.parts[-1:]:
            part.is_whole = self._calls == len(calls) if part.channel == "call" else event.finish_reason != "length"
        return [*self._close_last(), *self.closing()] if self.body.get("stream") else []

    def _add(self, pieces: Pieces) -> list[Event]:
        events = []
        for channel, text in pieces:
            if channel == "call" or (channel != "arguments" and [x.channel for x in self.parts[-1:]] != [channel]):
                events += self._close_last()
                self.parts.append(part := Part(channel, len(self.parts)))
                if channel == "call":
                    part.name, part.call_id = text, self.reply.call_id(self._calls)
                    self._calls += 1
                events += self.part_opened(part)
            if channel != "call":
                self.parts[-1].texts.append(text)
                events += self.part_extended(self.parts[-1], text)
        return events

    def _close_last(self) -> list[Event]:
        return self.part_closed(self.parts[-1]) if self.parts and self.body.get("stream") else []

    def part_opened(self, part: Part) -> list[Event]:
        raise NotImplementedError

    def part_extended(self, part: Part, text: str) -> list[Event]:
        raise NotImplementedError

    def part_closed(self, part: Part) -> list[Event]:
        raise NotImplementedError

    def closing(self) -> list[Event]:
        raise NotImplementedError
