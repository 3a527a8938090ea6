"""`apply_chat_template` for K2.5's and Dots3-Note's tokenizers: the processor's prompt, for text."""

import inspect
from functools import partial
from typing import Any

from transformers import PreTrainedTokenizerBase

from .chat_options import for_template, refuse_unread
from .json_depth import check_depth
from .message_checks import split_batch
from .plain_text import PlainText, drop_breakers_when_encoding
from .template_messages import json_tools, template_messages


def apply_chat_template(
    tokenizer: Any,
    conversation: Any,
    tools: Any = None,
    documents: Any = None,
    chat_template: str | None = None,
    *,
    sanitize_control_tokens: bool | None = None,
    **kwargs: Any,
) -> Any:
    """Media parts become their placeholders. The tokenizer may have the hooks that `TemplatedProcessor` has."""
    render = partial(PreTrainedTokenizerBase.apply_chat_template, tokenizer)
    (conversations, is_batch), template = split_batch(conversation), tokenizer.get_chat_template(chat_template, tools)
    chats = [template_messages(messages, template, ("image", "video", "audio"), False) for messages in conversations]
    own = for_template(kwargs, chats, template, render)
    refuse_unread(kwargs | {"documents": documents}, inspect.signature(render).parameters.keys() - {"documents"})
    kwargs |= own | {"tools": json_tools(tools)}
    check_depth(kwargs, 0)
    if hasattr(tokenizer, "_before_escaping"):
        tokenizer._before_escaping(chats, kwargs, template)
    if tokenizer.sanitize_control_tokens if sanitize_control_tokens is None else sanitize_control_tokens:
        drop_breakers_when_encoding(tokenizer)
        chats, kwargs = PlainText(tokenizer)([chats, kwargs])
    if hasattr(tokenizer, "_after_escaping"):
        template = tokenizer._after_escaping(chats, kwargs, template)
    return render(chats if is_batch else chats[0], chat_template=template, sanitize_control_tokens=False, **kwargs)
