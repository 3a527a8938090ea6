"""The options of a chat request, under the names that clients give them. None that has a meaning is passed over."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any

from transformers.utils.chat_template_utils import _get_template_variables as template_variables

from ..media.media_limits import pop_limits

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
