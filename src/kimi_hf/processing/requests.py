"""What every chat format asks of a request: sound messages, known options, and JSON of bounded depth."""

import dataclasses
import inspect
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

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
    """Checks the depth of the first value in `text` before the recursive decoder sees it."""
    depth = 0
    for token in _STRING_OR_BRACKET.finditer(text):
        depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
        if depth > MAX_JSON_DEPTH:
            raise ValueError(_TOO_DEEP)
        if depth <= 0:
            return


REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
# With any of these, a training record leaves a message out of the loss.
LOSS_KEYS = ("loss", "weight", "train", "training", "trainable", "loss_mask", "loss_scale", "step_loss_mask")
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
    """Gives a list of conversations, and whether the caller gave a batch of them."""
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
    """Renames OpenAI's older and newer spellings, and other clients', to the ones that the templates read."""
    renamed = dict(message)
    if (role := message.get("role")) in ("developer", "function") and role not in roles:
        renamed["role"] = "system" if role == "developer" else "tool"
    if message.get("function_call") and not message.get("tool_calls"):
        renamed["tool_calls"] = [{"type": "function", "function": renamed.pop("function_call")}]
    if message.get("refusal") and not message.get("content"):
        renamed["content"] = renamed.pop("refusal")
    for key in ("thinking_blocks", "reasoning_details"):  # LiteLLM's and OpenRouter's copies of the reasoning
        if role == "assistant" and isinstance(message.get(key), list | tuple):
            text = "".join(map(_block_text, renamed.pop(key)))
            if text and not any(map(renamed.get, REASONING_KEYS)):
                renamed["reasoning_content"] = text
    return renamed


def _block_text(block: Any) -> str:
    """Gives a reasoning block's text, which is empty if its maker has encrypted it."""
    if not isinstance(block, Mapping):
        raise ValueError("`thinking_blocks` and `reasoning_details` must be lists of dicts.")
    return next((block[key] for key in ("thinking", "text", "summary") if isinstance(block.get(key), str)), "")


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
_NEUTRAL |= {"processor_kwargs": {"padding": False}}  # which TRL 1.21 gives a tokenizer too


# OpenAI's levels of effort, and the nearest that K3 has.
NEAREST_EFFORTS = {"minimal": "low", "low": "low", "medium": "high", "high": "high", "xhigh": "max", "max": "max"}


class Thinking(NamedTuple):
    """Each field is None or empty where the options do not say."""

    enabled: bool | None
    effort: dict[str, Any]  # holds `thinking_effort`, which may itself be None
    preserved: bool | None  # whether finished turns keep their reasoning


def pop_thinking(options: dict[str, Any], levels: Collection[str]) -> Thinking:
    """Takes all spellings of the thinking options out. An API's effort becomes the nearest of `levels`, if any."""
    settings = {}
    if isinstance(options.get("thinking"), Mapping):
        settings = _moonshots_thinking(options.pop("thinking"))
    switches = [options.pop("thinking", None), options.pop("enable_thinking", None), settings.get("enabled")]
    asked = options.pop("reasoning_effort", None)
    if (asked := settings.get("effort", asked)) == "none":
        switches, asked = [*switches, False], None
    enabled = _agreed(switches, '`thinking`, `enable_thinking` and `reasoning_effort="none"`')
    keeping = [options.pop("preserve_thinking", None), settings.get("preserved")]

    effort = {"thinking_effort": options.pop("thinking_effort")} if "thinking_effort" in options else {}
    if asked is not None and asked not in tuple(NEAREST_EFFORTS):
        raise ValueError(f"`reasoning_effort` must be one of none, {', '.join(NEAREST_EFFORTS)}, not {asked!r:.60}.")
    if asked is not None and levels:
        level = asked if asked in levels else NEAREST_EFFORTS[asked]
        if effort.setdefault("thinking_effort", level) != level:
            raise ValueError("`reasoning_effort` and `thinking_effort` are the same option, and differ.")
    return Thinking(enabled, effort, _agreed(keeping, "`preserve_thinking` and `thinking.keep`"))


def _moonshots_thinking(given: Mapping[str, Any]) -> dict[str, Any]:
    given = {key: value for key, value in given.items() if value is not None}
    if unread := [key for key in given if key not in ("type", "effort", "keep")]:
        raise ValueError(f"A prompt has no place for `thinking.{unread[0]:.60}`. It takes `type`, `effort` and `keep`.")
    if given.get("type") not in (None, "enabled", "disabled"):
        raise ValueError(f'`thinking.type` must be "enabled" or "disabled", not {given["type"]!r:.60}.')
    if given.get("type") == "disabled":  # Moonshot's API then ignores the others
        return {"enabled": False}
    if given.get("keep", "all") != "all":
        raise ValueError(f'`thinking.keep` must be "all", not {given["keep"]!r:.60}.')
    return given | {"enabled": "type" in given or None, "preserved": "keep" in given or None}


def _agreed(values: list[Any], names: str) -> bool | None:
    given = [value for value in values if value is not None]
    if wrong := [value for value in given if value not in (True, False)]:
        raise ValueError(f"{names} are one switch, which must be True or False, not {wrong[0]!r:.60}.")
    if len(set(given)) > 1:
        raise ValueError(f"{names} are the same option, and differ.")
    return bool(given[0]) if given else None


def without_earlier_reasoning(messages: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Drops the reasoning before the last user message. What follows keeps it, as the steps of a tool loop need to."""
    last = max((at for at, message in enumerate(messages) if message["role"] == "user"), default=0)
    return [*({key: x[key] for key in x if key not in REASONING_KEYS} for x in messages[:last]), *messages[last:]]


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
    own: dict[str, Any] = {}
    if "reasoning_effort" in variables and options.get("reasoning_effort") not in (None, "none"):
        own["reasoning_effort"] = options.pop("reasoning_effort")
    thinking, effort, preserved = pop_thinking(options, NEAREST_EFFORTS if "thinking_effort" in variables else ())
    if preserved is False:
        chats[:] = map(without_earlier_reasoning, chats)
    own |= {} if preserved is None else {"preserve_thinking": preserved}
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
