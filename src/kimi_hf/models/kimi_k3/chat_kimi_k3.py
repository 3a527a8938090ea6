"""Writes a conversation in K3's chat format, as segments. Only the format's own markers are control segments."""

import dataclasses
import itertools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from transformers.utils import get_json_schema

from ...processing.requests import (
    REASONING_KEYS,
    check_depth,
    check_text_depth,
    name_and_arguments,
    pop_thinking,
    read_message,
    without_earlier_reasoning,
)
from ...processing.segments import CLOSE, END_OF_MESSAGE, IMAGE_PLACEHOLDER, OPEN, SEP, Segment

_SPACE = r"[ \t\n\r]*"
_OBJECT_START = re.compile(rf"{_SPACE}\{{{_SPACE}")
_COLON = re.compile(rf"{_SPACE}:{_SPACE}")
_MEMBER_END = re.compile(rf"{_SPACE}([,}}]){_SPACE}")
# Numbers are copied from the source and only their type matters, so Python's limit on digits need not apply.
_MEMBER_DECODER = json.JSONDecoder(strict=False, parse_int=float)


class Argument(NamedTuple):
    key: str
    type: str
    body: str


def compact_json(value: Any) -> str:
    check_depth(value)
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=True)


def parse_json(text: str) -> Any:
    check_text_depth(text)
    return json.loads(text, strict=False)


def arguments_from_mapping(arguments: Mapping[str, Any]) -> list[Argument]:
    check_depth(arguments)
    return [_argument(str(key), value, json.dumps(value, ensure_ascii=False)) for key, value in arguments.items()]


def arguments_from_text(text: str) -> list[Argument] | None:
    """Gives the members of the JSON object that `text` starts with, as typed, or None if it starts with none."""
    if not (start := _OBJECT_START.match(text)):
        return None
    check_text_depth(text)
    position = start.end()
    if text.startswith("}", position):
        return []
    arguments = []
    try:
        while text.startswith('"', position):
            key, position = _MEMBER_DECODER.raw_decode(text, position)
            if not (colon := _COLON.match(text, position)):
                return None
            value, position = _MEMBER_DECODER.raw_decode(text, colon.end())
            arguments.append(_argument(key, value, text[colon.end() : position]))
            if not (end := _MEMBER_END.match(text, position)):
                return None
            if end[1] == "}":
                return arguments
            position = end.end()
    except json.JSONDecodeError:
        return None
    return None


def _argument(key: str, value: Any, source: str) -> Argument:
    match value:
        case str():
            return Argument(key, "string", value)
        case None:
            return Argument(key, "null", source)
        case bool():
            return Argument(key, "boolean", source)
        case int() | float():
            return Argument(key, "number", source)
        case list() | tuple():
            return Argument(key, "array", source)
    return Argument(key, "object", source)


Message = Mapping[str, Any]

_ROLES = ("system", "user", "assistant", "tool")


def read_messages(conversation: Sequence[Any]) -> list[Message]:
    """Gives the messages in prompt order.

    Each tool result has its `tool` and `index` set; the input is left as it is.
    """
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
    """Sorts results by call, and names them after it.

    Ids never reach the prompt, so order is all that the model has.
    """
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


# A Jinja template yields one string, which cannot keep a user's text apart from the markers. This one says so to
# whoever renders it, and its generation block tells training tools that assistant masks are available.
CHAT_TEMPLATE = (
    "{{ raise_exception('Kimi K3 prompts are built in code: call apply_chat_template.') }}"
    "{% generation %}{% endgeneration %}"
)

_TOOLS_NOTE = "# Tools\nHere are the available tools, described in JSONSchema.\n\n```json\n{}\n```"
_NEW_TOOLS_NOTE = (
    "## New Tools Available\nThe system dynamically extends the toolset via lazy-loading.\n"
    "You have access to all existing and extended tools.\nHere are the specs for the extended tools.\n\n"
    "```json\n{}\n```"
)
_EFFORT_NOTE = (
    "`thinking_effort` guides on how much to think in your thinking channel (not including the response channel), "
    "supported values include `low`, `medium`, `high`, and `max`.\nNow the system is invoked with `thinking_effort={}`."
)
_TOOL_CHOICE_NOTES = {
    "required": "The system is invoked with `tool_choice=required`.\nYou MUST call tools in the next message.",
    "none": "The system is invoked with `tool_choice=none`.\nYou MUST NOT call any tools in the next message.",
}
_NAMED_TOOL_NOTE = "\nThe tool to call is `{}`."  # ours: Moonshot's encoder has no note for that
_FORMAT_NOTE = (
    "The system is invoked with `response_format={}`.\n"
    "Your response must be raw JSON data without markdown code blocks (```json) or any additional formatting."
)
_SCHEMA_NOTE = "\nThe JSON data must match the following schema:\n```json\n{}\n```"
K3_EFFORTS = ("low", "high", "max")  # Moonshot's encoder refuses "medium", although its note names it
K31_EFFORTS = ("low", "medium", "high", "max")


@dataclasses.dataclass(frozen=True)
class ChatOptions:
    tools: Sequence[Mapping[str, Any] | Callable[..., Any]] | None = None
    thinking: bool = True
    thinking_effort: str | None = "max"
    preserve_thinking: bool = True
    tool_choice: Any = None
    response_format: Any = None
    response_schema: Any = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | str = False

    def __post_init__(self) -> None:
        if self.continue_final_message and self.add_generation_prompt:
            raise ValueError("`continue_final_message` and `add_generation_prompt` cannot both be set.")
        if self.continue_final_message not in (None, False, True, "content", *REASONING_KEYS):
            raise ValueError("`continue_final_message` must be True, 'content' or 'reasoning_content'.")
        if self.continues_reasoning and not self.thinking:
            raise ValueError("Reasoning cannot be continued with thinking off.")

    @property
    def continues_reasoning(self) -> bool:
        return self.continue_final_message in REASONING_KEYS

    @classmethod
    def pop_from(cls, kwargs: dict[str, Any], efforts: Sequence[str]) -> "ChatOptions":
        """Takes the chat options out of a call's keyword arguments."""
        thinking, effort, preserved = pop_thinking(kwargs, efforts)
        if thinking is not False and (level := effort.get("thinking_effort")) not in (*efforts, None):
            raise ValueError(f"`thinking_effort` must be one of {tuple(efforts)} or None, not {level!r}.")
        options = {field.name: kwargs.pop(field.name) for field in dataclasses.fields(cls) if field.name in kwargs}
        return cls(thinking=thinking is not False, preserve_thinking=preserved is not False, **effort, **options)


def check_chat_template(chat_template: object) -> None:
    if chat_template not in (None, CHAT_TEMPLATE):
        raise ValueError("Kimi K3's chat format is built in, and cannot be replaced by a Jinja `chat_template`.")


def render_chat(conversation: Sequence[Any], options: ChatOptions) -> list[Segment]:
    """Gives the prompt for one conversation. Each image is a placeholder segment that holds its content part."""
    messages = read_messages(conversation)
    if not options.preserve_thinking:
        messages = without_earlier_reasoning(messages)
    unfinished = None
    if options.continue_final_message:
        if not messages:
            raise ValueError("`continue_final_message` is set, but the conversation is empty.")
        unfinished = messages.pop()

    segments = _opening_notes(options)
    for message in messages:
        segments += _message(message, options.thinking)
    segments += _closing_notes(options)

    add_generation_prompt = options.add_generation_prompt
    if add_generation_prompt is None:
        add_generation_prompt = not messages or messages[-1]["role"] != "assistant"
    if unfinished is not None:
        segments += _unfinished_message(unfinished, options)
    elif add_generation_prompt:
        segments += _assistant_start({"role": "assistant"}, options.thinking)
    return segments


def _opening_notes(options: ChatOptions) -> list[Segment]:
    segments = []
    if options.tools:
        segments += _note("tool-declare", _TOOLS_NOTE.format(_tool_schemas(options.tools)))
    if options.thinking and options.thinking_effort is not None:
        segments += _note("thinking-effort", _EFFORT_NOTE.format(options.thinking_effort))
    return segments


def _closing_notes(options: ChatOptions) -> list[Segment]:
    choice, segments = options.tool_choice, []
    if isinstance(choice, Mapping) and choice.get("type", "function") == "function":
        name = name_and_arguments(choice)[0]
        segments += _note("tool-choice", _TOOL_CHOICE_NOTES["required"] + _NAMED_TOOL_NOTE.format(name))
    elif isinstance(choice, str) and choice in _TOOL_CHOICE_NOTES:
        segments += _note("tool-choice", _TOOL_CHOICE_NOTES[choice])
    elif choice not in (None, "auto"):
        raise ValueError(f'`tool_choice` must be "auto", "required", "none" or a function, not {choice!r:.60}.')
    response_format = options.response_format
    if not isinstance(response_format, Mapping):
        response_format = {"type": response_format}
    if (kind := response_format.get("type")) == "json_object":
        segments += _note("response-format", _FORMAT_NOTE.format(kind))
    elif kind == "json_schema":
        schema = options.response_schema
        if schema is None and isinstance(schema := response_format.get("json_schema"), Mapping):
            schema = schema.get("schema", schema.get("json_schema", schema))
        segments += _note("response-format", _FORMAT_NOTE.format(kind) + _SCHEMA_NOTE.format(compact_json(schema)))
    elif kind not in (None, "text") or (kind is None and options.response_format not in (None, {})):
        raise ValueError(f'`response_format` must be "text", "json_object" or "json_schema", not {kind!r:.60}.')
    if options.response_schema is not None and kind != "json_schema":
        raise ValueError('`response_schema` needs `response_format="json_schema"`.')
    return segments


def _tool_schemas(tools: Any) -> str:
    if not isinstance(tools, list | tuple) or not all(isinstance(tool, Mapping) or callable(tool) for tool in tools):
        raise ValueError("`tools` must be a list of JSON schemas, or of functions with type hints and a docstring.")
    return compact_json([get_json_schema(tool) if callable(tool) else tool for tool in tools])


def _message(message: Message, thinking: bool) -> list[Segment]:
    if message["role"] == "system" and message.get("tools"):
        text = _header(message) + _content(message) + _end_of_message() if message.get("content") else []
        return text + _note("tool-declare", _NEW_TOOLS_NOTE.format(_tool_schemas(message["tools"])))
    if message["role"] != "assistant":
        return _header(message) + _content(message) + _end_of_message()
    body = _assistant_text(message, thinking) + _close("response") + _tool_calls(message) + _end_of_message()
    # Training covers what the model itself would write: all that follows the generation prompt, images aside.
    generated = [segment._replace(generated=segment.image_part is None) for segment in body]
    return _assistant_start(message, thinking) + generated


def _unfinished_message(message: Message, options: ChatOptions) -> list[Segment]:
    if message.get("tool_calls") or message.get("tools"):
        raise ValueError("A message that calls or declares tools cannot be continued. Add what follows it instead.")
    if message["role"] != "assistant":
        if options.continues_reasoning:
            raise ValueError("Only an assistant message has reasoning to continue.")
        return _header(message) + _content(message)
    start = _assistant_start(message, options.thinking)
    if not options.continues_reasoning:
        return start + _assistant_text(message, options.thinking)
    if message.get("content"):
        raise ValueError("Reasoning cannot be continued in a message that already has content.")
    return [*start, _reasoning(message)]


def _header(message: Message) -> list[Segment]:
    if message["role"] == "tool":
        return _open("message", role="tool", tool=message["tool"], index=message["index"])
    name = {"name": message["name"]} if message.get("name") else {}
    return _open("message", role=message["role"], **name)


def _assistant_start(message: Message, thinking: bool) -> list[Segment]:
    return _header(message) + _open("think" if thinking else "response")


def _assistant_text(message: Message, thinking: bool) -> list[Segment]:
    reasoning = [_reasoning(message), *_close("think"), *_open("response")] if thinking else []
    return reasoning + _content(message)


def _reasoning(message: Message) -> Segment:
    reasoning = next((message[field] for field in REASONING_KEYS if message.get(field)), "")
    if not isinstance(reasoning, str):
        raise ValueError(f"A message's reasoning must be a string, not {type(reasoning).__name__}.")
    return Segment(reasoning)


def _content(message: Message) -> list[Segment]:
    content = message.get("content")
    if content is None or isinstance(content, str):
        return [Segment(content or "")]
    if not isinstance(content, list | tuple):
        raise ValueError(f"A message's `content` must be a string or a list of parts, not {type(content).__name__}.")
    return [_content_part(part) for part in content]


def _content_part(part: Any) -> Segment:
    if not isinstance(part, Mapping):
        raise ValueError(f"A content part must be a dict such as {{'type': 'text', 'text': ...}}, not {part!r:.60}.")
    kind = part.get("type")
    if kind in ("image", "image_url"):
        return Segment(IMAGE_PLACEHOLDER, control=True, image_part=part)
    if isinstance(part.get("text"), str):
        return Segment(part["text"])
    if kind in ("video", "video_url"):
        raise ValueError("Kimi K3 takes text and images, not video. Pass some of the frames as images instead.")
    raise ValueError(f"A content part of type {kind!r:.60} has no `text` string. Kimi K3 takes text and images.")


def _tool_calls(message: Message) -> list[Segment]:
    if not message.get("tool_calls"):
        return []
    segments = _open("tools")
    for index, call in enumerate(message["tool_calls"], start=1):
        name, arguments = name_and_arguments(call)
        segments += _open("call", tool=name, index=index) + _arguments(arguments) + _close("call")
    return segments + _close("tools")


def _arguments(given: Any) -> list[Segment]:
    if given is None or given == "":
        return []
    if not isinstance(given, Mapping | str):
        raise ValueError(f"A tool call's `arguments` must be a dict or a JSON string, not {type(given).__name__}.")
    arguments = arguments_from_text(given) if isinstance(given, str) else arguments_from_mapping(given)
    if arguments is None:
        return [*_open("json", type="object"), Segment(str(given)), *_close("json")]
    segments = []
    for argument in arguments:
        segments += [*_open("argument", key=argument.key, type=argument.type), Segment(argument.body)]
        segments += _close("argument")
    return segments


def _note(kind: str, text: str) -> list[Segment]:
    return [*_open("message", role="system", type=kind), Segment(text), *_end_of_message()]


def escape_attribute(value: str) -> str:
    return value.replace("&", "&amp;").replace('"', "&quot;")


def _open(tag: str, **attributes: object) -> list[Segment]:
    texts = [tag]
    for key, value in attributes.items():
        texts += [f" {key}", '="', escape_attribute(str(value)), '"']
    return [Segment(OPEN, control=True), *map(Segment, texts), Segment(SEP, control=True)]


def _close(tag: str) -> list[Segment]:
    return [Segment(CLOSE, control=True), Segment(tag), Segment(SEP, control=True)]


def _end_of_message() -> list[Segment]:
    return [*_close("message"), Segment(END_OF_MESSAGE, control=True)]
