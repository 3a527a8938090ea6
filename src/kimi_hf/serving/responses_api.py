"""OpenAI's Responses API, as a translation of a chat request and of its reply. No response is stored."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedTokenizerBase

from .engine import Job
from .fields import BadRequest, Refusal, refuse_others, typed
from .responses import Event
from .translations import (
    Conversation,
    Part,
    PartsResponse,
    common_fields,
    function_tool,
    image_part,
    objects,
    text_part,
)

# What a chat request's fields are called here.
RESPONSES_FIELD_NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text.format"}

_FIELDS = ("input", "instructions", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls", "text")
_FIELDS_OF_STATE = ("previous_response_id", "conversation", "background")
_OTHERS = ("reasoning", "include", "truncation", "top_logprobs", "store", "stream_options", "client_metadata")
_EVENTS = {"reasoning": "reasoning_text", "content": "output_text", "call": "function_call_arguments"}
_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}


def responses_as_chat(body: Any) -> dict[str, Any]:
    chat = common_fields(body, (*_FIELDS, *_FIELDS_OF_STATE, *_OTHERS))
    for name in filter(body.get, _FIELDS_OF_STATE):
        raise BadRequest(name, "needs stored responses, and this server keeps none. Send the whole conversation")
    if body.get("truncation") not in (None, "disabled"):
        raise BadRequest("truncation", 'must be "disabled"')
    if body.get("top_logprobs") or "message.output_text.logprobs" in (typed(body, "include", list) or ()):
        raise BadRequest("top_logprobs", "is not implemented here. /v1/chat/completions has log-probabilities")
    refuse_others(reasoning := typed(body, "reasoning", dict) or {}, ("effort", "summary", "context"), "reasoning.")
    tools = [function_tool(name, tool, tool.get("parameters")) for name, _, tool in _functions(body)]
    return chat | {
        "messages": _messages(body),
        "max_tokens": body.get("max_output_tokens"),
        "tools": tools or None,
        "tool_choice": _tool_choice(body.get("tool_choice")),
        "parallel_tool_calls": body.get("parallel_tool_calls"),
        "reasoning_effort": reasoning.get("effort"),
        "preserve_thinking": False if reasoning.get("context") == "current_turn" else None,
        "response_format": _format(typed(body, "text", dict) or {}),
    }


def _messages(body: dict[str, Any]) -> list[dict[str, Any]]:
    conversation, given = Conversation(), body.get("input")
    if instructions := typed(body, "instructions", str):
        conversation.add("system", [text_part(instructions)])
    for item in [{"role": "user", "content": given}] if isinstance(given, str) else objects(given, "input"):
        match item.get("type") or "message", item:
            case "message", {"role": "system" | "developer" | "user" | "assistant" as role}:
                conversation.add(role, _parts(item.get("content"), "content"))
            case "reasoning", _:  # a summary is not what the model wrote, and encrypted content is another server's
                parts = _parts(item.get("content") or [], "content")
                conversation.add_reasoning("".join(part.get("text", "") for part in parts))
            case "function_call", {"call_id": str(call_id), "name": str(), "arguments": str(arguments)}:
                conversation.add_call(call_id, _full_name(item.get("namespace"), item), arguments)
            case "function_call_output", {"call_id": str(call_id)}:
                conversation.add("tool", _parts(item.get("output"), "output"), tool_call_id=call_id)
            case kind, _:
                problem = f"has an item of the type {kind!r:.60} that is incomplete or not implemented"
                raise BadRequest("input", f"{problem}. Messages, reasoning, and functions' calls and outputs are read")
    return conversation.finished()


def _parts(content: Any, name: str) -> list[dict[str, Any]]:
    return [text_part(content)] if isinstance(content, str) else list(map(_part, objects(content, name)))


def _part(part: dict[str, Any]) -> dict[str, Any]:
    match part:
        case {"type": "input_text" | "output_text" | "reasoning_text" | "text", "text": str(text)}:
            return text_part(text)
        case {"type": "refusal", "refusal": str(text)}:
            return text_part(text)
        case {"type": "input_image", "image_url": str(url)}:
            return image_part(url)
    raise BadRequest("input", f"has a part of the type {part.get('type')!r:.60}, with neither text nor an `image_url`")


def _functions(body: dict[str, Any]) -> Iterator[tuple[Any, str | None, dict[str, Any]]]:
    """Yields each function's name in the prompt, its namespace, and the function."""
    for outer in objects(body.get("tools") or [], "tools"):
        namespace = typed(outer, "name", str) if outer.get("type") == "namespace" else None
        for tool in objects(outer.get("tools"), "tools") if namespace else [outer]:
            if tool.get("type") != "function":
                raise BadRequest(
                    "tools", f"has one of the type {tool.get('type')!r:.60}. Only functions are implemented"
                )
            yield _full_name(namespace, tool), namespace, tool


def _full_name(namespace: Any, function: dict[str, Any]) -> Any:
    name = typed(function, "name", str)
    return f"{namespace}__{name}" if namespace and name else name


def _tool_choice(choice: Any) -> Any:
    if isinstance(choice, dict) and choice.get("type") == "function":
        return {"type": "function", "function": {"name": _full_name(choice.get("namespace"), choice)}}
    return choice


def _format(text: dict[str, Any]) -> dict[str, Any] | None:
    refuse_others(text, ("format", "verbosity"), "text.")
    if text.get("verbosity") not in (None, "medium"):
        raise BadRequest("text.verbosity", 'must be "medium"')
    form = typed(text, "format", dict)
    return {"type": "json_schema", "json_schema": form} if form and form.get("type") == "json_schema" else form


class ResponsesResponse(PartsResponse):
    def __init__(self, name: str, tokenizer: PreTrainedTokenizerBase, jobs: list[Job], body: dict[str, Any]) -> None:
        super().__init__(name, tokenizer, jobs, body)
        self._created, self._numbers = int(time.time()), itertools.count()
        self._names = {full: {"name": x["name"], "namespace": space} for full, space, x in _functions(body) if space}

    def opening(self) -> list[Event]:
        return [self._event("created", response=self._response("in_progress", [])), self.empty()]

    def part_opened(self, part: Part) -> list[Event]:
        item = self._item(part) | {"status": "in_progress"}
        if part.channel != "call":
            item["content"] = []
        events = [self._event("output_item.added", output_index=part.index, item=item)]
        if part.channel != "call":
            events.append(self._about(part, "content_part.added", part=_content(part)))
        return events

    def part_extended(self, part: Part, text: str) -> list[Event]:
        return [self._about(part, f"{_EVENTS[part.channel]}.delta", delta=text, **_logprobs(part))]

    def part_closed(self, part: Part) -> list[Event]:
        done = f"{_EVENTS[part.channel]}.done"
        if part.channel != "call":
            events = [self._about(part, done, text=part.text, **_logprobs(part))]
            events.append(self._about(part, "content_part.done", part=_content(part)))
        elif part.is_whole:
            events = [self._about(part, done, name=self._item(part)["name"], arguments=part.text)]
        else:  # clients run a call as soon as it is done
            return []
        return [*events, self._event("output_item.done", output_index=part.index, item=self._item(part))]

    def empty(self) -> Event:
        if self.parts:
            return self.part_extended(self.parts[-1], "")[0]
        return self._event("in_progress", response=self._response("in_progress", []))

    def closing(self) -> list[Event]:
        return [self._event((whole := self.whole())["status"], response=whole)]

    def failure(self, refusal: Refusal) -> Event:
        error = {"code": "invalid_prompt" if refusal.status < 500 else "server_error", "message": refusal.message}
        return self._event("failed", response=self._response("failed", []) | {"error": error})

    def whole(self) -> dict[str, Any]:
        counts, is_cut = self.counts(), self.ends[0].finish_reason == "length"
        items = [self._item(part) for part in self.parts if part.is_whole or part.channel != "call"]
        usage = {
            "input_tokens": counts.prompt,
            "input_tokens_details": {"cached_tokens": counts.cached, "cache_write_tokens": 0},
            "output_tokens": counts.completion,
            "output_tokens_details": {"reasoning_tokens": counts.reasoning},
            "total_tokens": counts.prompt + counts.completion,
        }
        details = {"reason": "max_output_tokens"} if is_cut else None
        response = self._response("incomplete" if is_cut else "completed", items)
        return response | {"incomplete_details": details, "usage": usage}

    def _response(self, status: str, output: list[dict[str, Any]]) -> dict[str, Any]:
        body, sampling = self.body, self.jobs[0].work.sampling
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self._created,
            "model": self.name,
            "status": status,
            "output": output,
            "store": False,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "tools": body.get("tools") or [],
            "tool_choice": body.get("tool_choice") or "auto",
            "parallel_tool_calls": body.get("parallel_tool_calls") is not False,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **{name: body.get(name) for name in ("instructions", "max_output_tokens", "metadata", "reasoning", "text")},
        }

    def _item(self, part: Part) -> dict[str, Any]:
        item = {"id": _id(part), "status": "completed" if part.is_whole else "incomplete"}
        if part.channel == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_content(part)]}
        if part.channel == "content":
            return item | {"type": "message", "role": "assistant", "content": [_content(part)]}
        names = self._names.get(part.name, {"name": part.name})
        return item | {"type": "function_call", "call_id": part.call_id, **names, "arguments": part.text}

    def _about(self, subject: Part, kind: str, **fields: Any) -> Event:
        place = {} if subject.channel == "call" else {"content_index": 0}
        return self._event(kind, item_id=_id(subject), output_index=subject.index, **place, **fields)

    def _event(self, kind: str, **fields: Any) -> Event:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def _id(part: Part) -> str:
    return f"{_ID_PREFIXES[part.channel]}_{part.id}"


def _content(part: Part) -> dict[str, Any]:
    notes: dict[str, Any] = {"annotations": []} if part.channel == "content" else {}
    return {"type": _EVENTS[part.channel], "text": part.text, **notes}


def _logprobs(part: Part) -> dict[str, Any]:
    return {"logprobs": []} if part.channel == "content" else {}
