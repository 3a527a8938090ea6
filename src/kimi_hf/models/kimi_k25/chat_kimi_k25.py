"""The part of K2.5's prompt that Moonshot's tokenizer does in Python, and what training needs of its template."""

from typing import Any

from ..chat.chat_options import template_variables
from .tools_kimi_k25 import declare_tools, name_calls, sorted_keys

_NO_REASONING, _OPENS, _CLOSES = "<think></think>", "<think>", "</think>"


def add_tools(chats: list[list[dict[str, Any]]], options: dict[str, Any], template: str) -> None:
    """Before the text is made safe."""
    for messages in chats:
        name_calls(messages)
    if options.get("tools"):
        options["tools"] = sorted_keys(options["tools"])
        if "tools_ts_str" in template_variables(template):
            options.setdefault("tools_ts_str", declare_tools(options["tools"]))


def keep_reasoning(chats: list[list[dict[str, Any]]], options: dict[str, Any], template: str) -> str:
    """The template blanks the reasoning of finished turns, even of the answer that is being learnt or continued.

    So that reasoning goes in at the start of the content, and the template that is returned drops its blank before it.
    With assistant masks every turn is learnt, and otherwise the last.
    """
    thinks = options.get("thinking") is not False and options.get("continue_final_message") in (None, False, True)
    if not thinks or _NO_REASONING not in template or "endgeneration" in template:
        return template
    moved = False
    for messages in chats:
        if options.get("return_assistant_tokens_mask"):
            learnt = messages
        elif messages[-1]["role"] == "assistant" and not options.get("add_generation_prompt"):
            answers = [at for at, x in enumerate(messages[:-1]) if x["role"] == "assistant" and not x.get("tool_calls")]
            learnt = messages[max(answers, default=-1) + 1 :]
        else:
            continue
        for message in learnt:
            if message["role"] == "assistant" and message.get("reasoning_content"):
                start, content = f"{_OPENS}{message['reasoning_content']}{_CLOSES}", message.get("content") or ""
                message["content"] = (
                    start + content if isinstance(content, str) else [{"type": "text", "text": start}, *content]
                )
                message["reasoning_content"], moved = "", True
    if not moved:
        return template
    body = template.removesuffix("\n")  # Jinja drops one at the very end
    return f"{{% filter replace('{_NO_REASONING}{_OPENS}', '{_OPENS}') %}}{body}{{% endfilter %}}"
