"""Anthropic's Messages API, as a translation of a chat request and of its reply."""

from typing import Any

from .fields import BadRequest, Refusal, parse_json, refuse_others, typed
from .lengths import TooLong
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
MESSAGES_FIELD_NAMES = {"stop": "stop_sequences", "response_format": "output_config.format", "partial": "messages"}

_FIELDS = ("messages", "system", "max_tokens", "stop_sequences", "tools", "tool_choice", "thinking", "output_config")
_HINTS = ("cache_control", "context_management")  # for saving tokens, which the prefix cache does unasked
_TOOL_FIELDS = ("type", "name", "description", "input_schema", "strict")
_TOOL_HINTS = ("cache_control", "defer_loading", "eager_input_streaming")
# Claude Code starts its system prompt with this line, which changes from request to request and would spoil the cache.
_BILLING = "x-anthropic-billing-header:"
_ERRORS = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 413: "request_too_large"}
_ERRORS |= {429: "rate_limit_error", 500: "api_error", 503: "overloaded_error"}
_DELTAS = {"reasoning": ("thinking_delta", "thinking"), "content": ("text_delta", "text")}
_DELTAS |= {"call": ("input_json_delta", "partial_json")}


def messages_as_chat(body: Any) -> dict[str, Any]:
    chat = common_fields(body, (*_FIELDS, *_HINTS))
    chat |= {"messages": _messages(body), "max_tokens": body.get("max_tokens"), "stop": body.get("stop_sequences")}
    chat["tools"] = [_tool(tool) for tool in objects(body.get("tools") or [], "tools")] or None
    return chat | _tool_choice(typed(body, "tool_choice", dict)) | _thinking(body) | _output(body)


def _messages(body: dict[str, Any]) -> list[dict[str, Any]]:
    conversation = Conversation()
    system = [_part(block) for block in _blocks(body.get("system") or [], "system")]
    if any(part["type"] != "text" for part in system):
        raise BadRequest("system", "must be text")
    if texts := [part["text"] for part in system if not part["text"].startswith(_BILLING)]:
        conversation.add("system", [text_part("\n\n".join(texts))])
    for message in objects(body.get("messages"), "messages"):
        if (role := message.get("role")) not in ("user", "assistant", "system"):
            raise BadRequest("messages", f"has the role {role!r:.60}, which is not user, assistant or system")
        parts = []
        for block in _blocks(message.get("content"), "content"):
            match role, block:
                case "assistant", {"type": "thinking", "thinking": str(text)}:
                    conversation.add_reasoning(text)
                case "assistant", {"type": "redacted_thinking"}:  # another server's, which only that one can read
                    pass
                case "assistant", {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(given)}:
                    conversation.add_call(call_id, name, given)
                case "assistant", _:
                    conversation.add(role, [_part(block)])
                case "user", {"type": "tool_result", "tool_use_id": str(call_id)}:
                    result = [_part(inner) for inner in _blocks(block.get("content") or [], "content")]
                    mark = [text_part("Error: ")] if block.get("is_error") else []
                    conversation.add("tool", mark + result, tool_call_id=call_id)
                case _:
                    parts.append(_part(block))
        if parts:
            conversation.add(role, parts)
    messages = conversation.finished()
    if messages and messages[-1]["role"] == "assistant":
        messages[-1]["partial"] = True
    return messages


def _blocks(content: Any, name: str) -> list[dict[str, Any]]:
    return [text_part(content)] if isinstance(content, str) else objects(content, name)


def _part(block: dict[str, Any]) -> dict[str, Any]:
    match block:
        case {"type": "text", "text": str(text)}:
            return text_part(text)
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            paragraphs = typed(block, "title", str), typed(block, "context", str), text
            return text_part("".join(f"{x}\n\n" for x in paragraphs if x))
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return image_part(f"data:image/*;base64,{data}")  # the format is recognised by content
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return image_part(url)
    problem = f"has a block of the type {block.get('type')!r:.60} that is incomplete, misplaced or not implemented"
    raise BadRequest("messages", f"{problem}. Text, images, thinking, and tools' uses and results are read")


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    if tool.get("type") not in (None, "custom"):
        raise BadRequest("tools", f"has one of the type {tool['type']!r:.60}. Only the client's own are implemented")
    refuse_others(tool, (*_TOOL_FIELDS, *_TOOL_HINTS), "tools.")
    return function_tool(tool.get("name"), tool, typed(tool, "input_schema", dict))


def _tool_choice(given: dict[str, Any] | None) -> dict[str, Any]:
    choice: Any
    match given:
        case None:
            return {}
        case {"type": "auto" | "none" as choice}:
            pass
        case {"type": "any"}:
            choice = "required"
        case {"type": "tool", "name": str(name)}:
            choice = {"type": "function", "function": {"name": name}}
        case _:
            raise BadRequest("tool_choice", "must be of the type auto, any or none, or tool with a `name`")
    return {"tool_choice": choice, "parallel_tool_calls": not typed(given, "disable_parallel_tool_use", bool)}


def _thinking(body: dict[str, Any]) -> dict[str, Any]:
    if (given := typed(body, "thinking", dict)) is None:
        return {}
    refuse_others(given, ("type", "budget_tokens", "display"), "thinking.")
    kind = "enabled" if given.get("type") == "adaptive" else given.get("type")
    return {"thinking": {"type": kind, "budget_tokens": given.get("budget_tokens")}}


def _output(body: dict[str, Any]) -> dict[str, Any]:
    refuse_others(given := typed(body, "output_config", dict) or {}, ("effort", "format"), "output_config.")
    form = typed(given, "format", dict)
    schema = form and {"type": form.get("type"), "json_schema": {"schema": form.get("schema")}}
    return {"reasoning_effort": given.get("effort"), "response_format": schema}


class MessageResponse(PartsResponse):
    @staticmethod
    def error(refusal: Refusal) -> Event:
        # Claude Code shortens its conversation when it sees these words.
        message = f"prompt is too long: {refusal.message}" if refusal.code == TooLong.code else refusal.message
        return {
            "type": "error",
            "error": {"type": _ERRORS.get(refusal.status, "invalid_request_error"), "message": message},
        }

    def opening(self) -> list[Event]:
        return [{"type": "message_start", "message": self.whole()}]

    def part_opened(self, part: Part) -> list[Event]:
        return [{"type": "content_block_start", "index": part.index, "content_block": self._block(part)}]

    def part_extended(self, part: Part, text: str) -> list[Event]:
        kind, key = _DELTAS[part.channel]
        return [{"type": "content_block_delta", "index": part.index, "delta": {"type": kind, key: text}}]

    def part_closed(self, part: Part) -> list[Event]:
        is_cut = not part.is_whole and self.ends[0].finish_reason == "length"
        if part.channel == "call" and not is_cut and _input(part) is None:  # clients would mend it, and run the tool
            raise RuntimeError(f"The model's call of {part.name!r:.100} has arguments that are not a JSON object")
        signature = {"type": "signature_delta", "signature": part.id}
        signing = [{"type": "content_block_delta", "index": part.index, "delta": signature}]
        return [*(signing if part.channel == "reasoning" else []), {"type": "content_block_stop", "index": part.index}]

    def empty(self) -> Event:
        return self.part_extended(self.parts[-1], "")[0] if self.parts else {"type": "ping"}

    def closing(self) -> list[Event]:
        return [{"type": "message_delta", "delta": self._stop(), "usage": self._usage()}, {"type": "message_stop"}]

    def whole(self) -> dict[str, Any]:
        head = {"id": f"msg_{self.id}", "type": "message", "role": "assistant", "model": self.name}
        return head | {"content": list(map(self._block, self.parts)), **self._stop(), "usage": self._usage()}

    def _block(self, part: Part) -> dict[str, Any]:
        if part.channel == "content":
            return text_part(part.text)
        if part.channel == "reasoning":  # clients send back only thinking that has a signature, which is never checked
            return {"type": "thinking", "thinking": part.text, "signature": part.id if part.texts else ""}
        given = {"invalid_json": part.text} if (given := _input(part)) is None else given
        return {"type": "tool_use", "id": part.call_id, "name": part.name, "input": given}

    def _stop(self) -> dict[str, Any]:
        reasons = {
            "length": "max_tokens",
            "tool_calls": "tool_use",
            "stop": "stop_sequence" if self.reply.stopped else "end_turn",
        }
        reason = reasons[self.ends[0].finish_reason] if self.ends else None
        return {"stop_reason": reason, "stop_sequence": self.reply.stop if reason == "stop_sequence" else None}

    def _usage(self) -> dict[str, Any]:
        """Gives the usage as Anthropic counts it: `input_tokens` are only those that were not cached."""
        counts = self.counts()
        return {
            "input_tokens": counts.prompt - counts.cached,
            "cache_read_input_tokens": counts.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": counts.completion,
            "output_tokens_details": {"thinking_tokens": counts.reasoning},
        }


def _input(call: Part) -> dict[str, Any] | None:
    try:
        return given if isinstance(given := parse_json(call.text or "{}"), dict) else None
    except ValueError:
        return None
