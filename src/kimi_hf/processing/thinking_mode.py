"""A conversation with no reasoning is taught with thinking off. With it on, the model would learn never to reason."""

from collections.abc import Iterable, Mapping
from typing import Any

from .requests import REASONING_KEYS

THINKING_OPTIONS = frozenset({"thinking", "enable_thinking", "reasoning_effort", "thinking_effort"})


def has_reasoning(messages: Iterable[Any]) -> bool:
    return any(message.get(key) for message in messages if isinstance(message, Mapping) for key in REASONING_KEYS)


def leaves_thinking_open(messages: Iterable[Any], options: Mapping[str, Any]) -> bool:
    """Tells whether neither the conversation nor its options for `apply_chat_template` call for a mode."""
    return not has_reasoning(messages) and not options.keys() & THINKING_OPTIONS


def has_thinking_switch(processor: Any) -> bool:
    """A checkpoint's chat template may have none."""
    question = [{"role": "user", "content": "?"}]
    try:
        processor.apply_chat_template(question, add_generation_prompt=True, tokenize=False, thinking=False)
    except ValueError:
        return False
    return True
