"""Keeps answers that have no reasoning from teaching the model not to reason.

A conversation with none at all is taught with thinking off. In any other, the empty reasoning stays out of the loss.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .requests import REASONING_KEYS
from .segments import shared_length

SWITCHES = ("thinking", "enable_thinking")
THINKING_OPTIONS = frozenset({*SWITCHES, "reasoning_effort", "thinking_effort"})
_QUESTION = [{"role": "user", "content": "?"}]


def has_reasoning(messages: Iterable[Any]) -> bool:
    """Tells whether a message has reasoning that is more than white space."""
    return any(x and str(x).strip() for x in _reasonings(messages))


def has_blank_reasoning(messages: Iterable[Any]) -> bool:
    """Tells whether a message has only white space for reasoning, as other models write with thinking off."""
    return any(isinstance(x, str) and x.isspace() for x in _reasonings(messages))


def _reasonings(messages: Iterable[Any]) -> Iterable[Any]:
    return (message.get(key) for message in messages if isinstance(message, Mapping) for key in REASONING_KEYS)


def leaves_thinking_open(messages: Iterable[Any], options: Mapping[str, Any]) -> bool:
    """Tells whether neither the conversation nor its options for `apply_chat_template` call for a mode."""
    return not has_reasoning(messages) and not options.keys() & THINKING_OPTIONS


def asks_to_think(options: Mapping[str, Any]) -> bool:
    """Tells whether the options switch thinking on in so many words. Only then is empty reasoning learnt."""
    return any(options.get(key) is True for key in SWITCHES)


def effort_in(options: Mapping[str, Any]) -> Any:
    """Returns the effort that the options name, which is "none" if they switch thinking off."""
    is_off = False in map(options.get, SWITCHES)
    return "none" if is_off else options.get("thinking_effort") or options.get("reasoning_effort")


def names_a_mode(options: Mapping[str, Any]) -> bool:
    """Tells whether the options switch thinking on or off, rather than leaving that to the conversation."""
    return asks_to_think(options) or effort_in(options) == "none"


def has_thinking_switch(processor: Any) -> bool:
    """Tells whether thinking can be switched off. A checkpoint's chat template may have no switch."""
    try:
        processor.apply_chat_template(_QUESTION, add_generation_prompt=True, tokenize=False, thinking=False)
    except ValueError:
        return False
    return True


def check_preference(chosen: Sequence[Any], rejected: Sequence[Any], options: Mapping[str, Any]) -> None:
    """Refuses a pair that prefers no reasoning to some. No mask helps, since the rejected reasoning is unlearnt."""
    shared = shared_length(chosen, rejected)
    if has_reasoning(rejected[shared:]) and not has_reasoning(chosen[shared:]) and not names_a_mode(options):
        raise ValueError(
            "`rejected` has reasoning and `chosen` has none, which would teach the model not to reason. To compare "
            'the answers alone, give the record `"chat_template_kwargs": {"thinking": false}`, or `kimi-hf finetune` '
            "`--thinking False`. With true, it is taught as it stands."
        )


def empty_reasoning(processor: Any) -> list[int]:
    """Returns the control token that ends a prompt with thinking on, and the ids that then close the reasoning."""

    def ids(*answers: str) -> list[int]:
        messages = [*_QUESTION, *({"role": "assistant", "content": answer} for answer in answers)]
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "add_generation_prompt": not answers}
        return processor.apply_chat_template(messages, **options)["input_ids"][0].tolist()

    answered, controls = ids("A"), getattr(processor, "tokenizer", processor).added_tokens_decoder
    start, end = (
        max((at for at in range(shared_length(answered, others)) if answered[at] in controls), default=0)
        for others in (ids(), ids("B"))
    )
    return answered[start : end + 1]


def is_empty_reasoning(ids: Tensor, pattern: Sequence[int]) -> Tensor:
    """Marks in `ids`, [length], each `empty_reasoning` but for its first token. The last may be cut short."""
    marks = torch.zeros(len(ids) + len(pattern), dtype=torch.bool)
    if len(pattern) > 1:
        windows = F.pad(ids, (0, len(pattern)), value=-1).unfold(0, len(pattern), 1)[: len(ids)]
        starts = ((windows == torch.tensor(pattern)) | (windows == -1)).all(1).nonzero()
        marks[starts + torch.arange(1, len(pattern))] = True
    return marks[: len(ids)]
