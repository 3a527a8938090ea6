"""What every chat format asks of a request: sound messages, known options, and JSON of bounded depth."""

import dataclasses
import inspect
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ..upstream.transformers_internals import template_variables
from .limits import pop_limits

MAX_JSON_DEPTH = 100

_TOO_DEEP = f"JSON in tools, tool arguments and schemas may be nested at most {MAX_JSON_DEPTH} levels deep."
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]', re.DOTALL)


def check_depth(value: Any, depth: int = 1) -> None:
    if isinstance(value, Mapping | list | tuple):
        if depth > MAX_JSON_DEPTH:
            raise ValueError(_TOO_DEEP)
        for child in value.values() if isinstance(value, Mapping) else value:
            check_depth(child, depth + 1)


def check_text_depth(text: str) -> None:
    """Check the first value in `text` before the recursive decoder sees it."""
    depth = 0
    for token in _STRING_OR_BRACKET.finditer(text):
        depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
        if depth > MAX_JSON_DEPTH:
            raise ValueError(_TOO_DEEP)
        if depth <= 0:
            return


REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_READ_KEYS = {
    **dict.fromkeys(("system", "developer"), ("content", "tools")),
    "user": ("content",),
    "assistant": ("content", "tool_calls", *REASONING_KEYS),
    "tool": ("content", "tool"),
}
_ABOUT_A_MESSAGE = ("role", "name", "id", "tool_call_id", "tool_name", "finish_reason", "stop_reason")
# Other keys, such as a time or a score, are the caller's own. These would be missed in the prompt.
_SAYS_SOMETHING = re.compile(
    r"(?i)^(content|text|value|partial|prefix|refusal|parts)$|^(reasoning|thinking|thought|tool|function)|"
    r"^(image|video|audio|file|attachment|document)s?(_urls?|_paths?)?$"
)


def split_batch(conversation: Any) -> tuple[list[Sequence[Any]], bool]:
    """A list of conversations, and whether the caller gave a batch of them."""
    conversation = getattr(conversation, "messages", conversation)
    if not isinstance(conversation, list | tuple):
        raise ValueError(f"A conversation must be a list of messages, not {type(conversation).__name__}.")
    items: list[Any] = [getattr(item, "messages", item) for item in conversation]
    is_batch = bool(items) and all(isinstance(item, list | tuple) for item in items)
    return (items, True) if is_batch else ([conversation], False)


def read_message(message: Any, roles: Sequence[str]) -> Mapping[str, Any]:
    if hasattr(message, "model_dump"):  # a pydantic model, as the OpenAI client returns
        message = message.model_dump(exclude_none=True)
    elif dataclasses.is_dataclass(message) and not isinstance(message, type):
        message = dataclasses.asdict(message)
    if not isinstance(message, Mapping):
        raise ValueError(f"A message must be a dict with a `role`, not {type(message).__name__}.")
    message = _in_todays_names(message, roles)
    if message.get("role") not in roles:
        raise ValueError(f"A message's `role` must be one of {roles}, not {message.get('role')!r:.60}.")
    _check_keys(message)
    calls = message.get("tool_calls") or []
    if not isinstance(calls, list | tuple) or not all(isinstance(call, Mapping) for call in calls):
        raise ValueError("A message's `tool_calls` must be a list of dicts.")
    return message


def _in_todays_names(message: Mapping[str, Any], roles: Sequence[str]) -> Mapping[str, Any]:
    """OpenAI's older and newer spellings."""
    renamed = dict(message)
    if (role := message.get("role")) in ("developer", "function") and role not in roles:
        renamed["role"] = "system" if role == "developer" else "tool"
    if message.get("function_call") and not message.get("tool_calls"):
        renamed["tool_calls"] = [{"type": "function", "function": renamed.pop("function_call")}]
    if message.get("refusal") and not message.get("content"):
        renamed["content"] = renamed.pop("refusal")
    return renamed


def _check_keys(message: Mapping[str, Any]) -> None:
    role, read = message["role"], _READ_KEYS[message["role"]]
    others = [key for key in message if key not in (*read, *_ABOUT_A_MESSAGE) and _has_value(message[key])]
    if others and message.get("content") is None and not any(_has_value(message.get(key)) for key in read[1:]):
        raise ValueError(f"A message from the {role} needs `content`. This one has the keys {list(message)!r:.200}.")
    for key in others:
        if _SAYS_SOMETHING.search(str(key)):
            raise ValueError(f"The prompt has no place for `{key}` in a message from the {role}.")


def _has_value(value: Any) -> bool:
    return value is not None and value is not False and not (isinstance(value, str | list | tuple | dict) and not value)


def name_and_arguments(call: Mapping[str, Any]) -> tuple[str, Any]:
    function = call.get("function") or call
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError("A tool call needs a `name`, either in its `function` or in the call itself.")
    return function["name"], function.get("arguments")


# A request has these beside its prompt's options.
FOR_DECODING = (
    *("model", "max_tokens", "max_completion_tokens", "temperature", "top_p", "n", "seed", "stop", "stream", "user"),
    *("stream_options", "logprobs", "top_logprobs", "frequency_penalty", "presence_penalty"),
)
_NEUTRAL = {"tool_choice": "auto", "response_format": {"type": "text"}, "parallel_tool_calls": True}


def pop_thinking(options: dict[str, Any]) -> tuple[bool | None, dict[str, Any]]:
    """Whether to think, if the options say, and `thinking_effort` if they give one."""
    switches, efforts = [], []
    for name in ("thinking", "enable_thinking"):
        if isinstance(value := options.pop(name, None), Mapping):  # as in Moonshot's API
            efforts += [value["effort"]] if value.get("effort") else []
            value = {"enabled": True, "disabled": False}.get(value.get("type", "enabled"), value)
        if value is not None and value not in (True, False):
            raise ValueError(f"`{name}` must be True or False, not {value!r}.")
        switches += [] if value is None else [bool(value)]
    if (effort := options.pop("reasoning_effort", None)) == "none":
        switches.append(False)
    elif effort is not None:
        efforts.append(effort)
    efforts += [options.pop("thinking_effort")] if "thinking_effort" in options else []
    if len(set(switches)) > 1:
        raise ValueError('`thinking`, `enable_thinking` and `reasoning_effort="none"` are the same option, and differ.')
    if any(effort != efforts[0] for effort in efforts):
        raise ValueError("`reasoning_effort` and `thinking_effort` are the same option, and differ.")
    return (switches[0] if switches else None), {"thinking_effort": efforts[0]} if efforts else {}


def refuse_unread(options: Mapping[str, Any], read: Collection[str] = ()) -> None:
    if limits := pop_limits(dict(options)):
        raise ValueError(
            f"A call cannot set `{min(limits)}`. Give it to `from_pretrained`, or set it on the processor."
        )
    for name, value in options.items():
        if not (
            value is None or name in read or name in FOR_DECODING or (name in _NEUTRAL and value == _NEUTRAL[name])
        ):
            raise ValueError(f"This model's prompts have no option `{name}`.")


def for_template(options: dict[str, Any], chats: list[Any], template: str, method: Any) -> dict[str, Any]:
    """Takes the template's options out of `options`, under its names. What stays is for `method`, or for encoding."""
    variables = template_variables(template) - inspect.signature(method).parameters.keys()
    if "reasoning_effort" in variables and options.get("reasoning_effort") not in (None, "none"):
        own = {"reasoning_effort": options.pop("reasoning_effort")}
    else:
        own = {}
    thinking, effort = pop_thinking(options)
    switches = variables & {"thinking", "enable_thinking"}
    reasons = options.get("add_generation_prompt") or any(x.get("reasoning_content") for chat in chats for x in chat)
    if thinking is False and reasons and not switches:
        raise ValueError("This model's chat template has no switch that turns thinking off.")
    if effort.get("thinking_effort") is not None and "thinking_effort" not in variables:
        raise ValueError('This model has no levels of effort. It takes `thinking=False`, or `reasoning_effort="none"`.')
    own |= {name: options.pop(name) for name in variables & options.keys()}
    for name in (*FOR_DECODING, *(name for name in _NEUTRAL if options.get(name) in (None, _NEUTRAL[name]))):
        options.pop(name, None)
    own |= effort if "thinking_effort" in variables else {}
    return own if thinking is None else own | dict.fromkeys(switches, thinking)
