"""Renders a conversation through a checkpoint's Jinja template, so that what people write stays plain text.

A breaker goes inside each spelling of a control token. The tokenizer looks for added tokens first, finds none there,
and only then removes the breaker. So the text gets the ids of plain text, and offsets, which masks need, still hold.
transformers' `sanitize_control_tokens` gives no masks, and misses dict keys and a spelling split over two parts.
"""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

from tokenizers import AddedToken, normalizers
from transformers import PreTrainedTokenizerBase, TokenizersBackend
from transformers.utils import get_json_schema
from transformers.utils.chat_template_utils import render_jinja_template

from ..upstream.methods import Tokenizing
from ..upstream.patches import override_methods
from ..upstream.transformers_internals import template_variables
from .requests import (
    REASONING_KEYS,
    check_depth,
    check_text_depth,
    for_template,
    name_and_arguments,
    read_message,
    refuse_unread,
    split_batch,
)
from .segments import shared_length, well_formed
from .sources import source_in
from .video import Frames

_BREAKER = "\ufdd0"  # a noncharacter: Unicode reserves it for a program's internal use


def drop_breakers_when_encoding(tokenizer: PreTrainedTokenizerBase) -> None:
    """Has the tokenizer remove breakers after it has looked for control tokens. It is safe to call again."""
    if not getattr(tokenizer, "is_fast", False):
        raise ValueError(f"This processor needs a tokenizer from the `tokenizers` library, not {type(tokenizer)}.")
    backend = tokenizer.backend_tokenizer
    # A `normalized` token would be looked for after the breaker is gone.
    late = [token for token in _control_tokens(tokenizer) if token.normalized]
    flags = ("single_word", "lstrip", "rstrip", "special")
    for t in late:
        backend.add_tokens([AddedToken(t.content, normalized=False, **{f: getattr(t, f) for f in flags})])
    if backend.normalizer is None:
        backend.normalizer = normalizers.Replace(_BREAKER, "")
    elif backend.normalizer.normalize_str(_BREAKER):
        backend.normalizer = normalizers.Sequence([normalizers.Replace(_BREAKER, ""), backend.normalizer])


class PlainText:
    """Puts breakers into every string of a message, a tool or a template's option, keys included."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._pattern = _spelling_starts(tuple(token.content for token in _control_tokens(tokenizer)))

    def __call__(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._pattern.sub(rf"\g<0>{_BREAKER}", well_formed(value))
        if isinstance(value, Mapping):
            return {self(key): self(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self(item) for item in value]
        return value


def _control_tokens(tokenizer: PreTrainedTokenizerBase) -> list[AddedToken]:
    """Lists the added tokens that plain text must not become.

    Tags such as `<think>` are often not flagged as special. What users add comes after them, and stays a word.
    """
    tokens, template = tokenizer.added_tokens_decoder, f"{tokenizer.chat_template}<think></think>"
    tags = {index for index, token in tokens.items() if token.content.startswith(("<", "["))}
    own = (index for index in tags if tokens[index].content in template or index == tokenizer.pad_token_id)
    last = max(own, default=max(tags, default=0))
    return [token for index, token in tokens.items() if token.special or (index in tags and index <= last)]


@functools.lru_cache(maxsize=8)
def _spelling_starts(spellings: tuple[str, ...]) -> re.Pattern[str]:
    """Matches the first character of a spelling, or of a start of one that the next string could complete."""
    tree: dict[str, Any] = {}
    for spelling in spellings:
        functools.reduce(lambda node, character: node.setdefault(character, {}), spelling, tree)[""] = {}

    def rest(node: dict[str, Any]) -> str:
        if "" in node:
            return ""
        # Spaces at the end may be trimmed by the template.
        return f"(?:{'|'.join(re.escape(character) + rest(child) for character, child in node.items())}|\\s*+\\Z)"

    return re.compile("|".join(f"{re.escape(first)}(?={rest(node)})" for first, node in tree.items()) or "(?!)")


_ROLES = ("system", "user", "assistant", "tool")  # some templates build a control token from the role
_READS_TOOLS = re.compile(r"""\w(\.|\[["']|\.get\(["'])tools\b""")
_MEDIA_TYPES = {
    spelling: kind for kind in ("image", "video", "audio") for spelling in (kind, f"{kind}_url", f"input_{kind}")
}


class Media:
    """Stands in a content part for its image, video or sound. Nothing that walks through messages looks inside."""

    def __init__(self, kind: str, source: Any) -> None:
        self.source = Frames(source) if kind == "video" and isinstance(source, list | tuple) else source


def template_messages(
    conversation: Sequence[Any], template: str, kinds: Collection[str], with_soundtracks: bool
) -> list[Any]:
    """Copies the messages, with each media part as {"type": kind, kind: Media}. `kinds` are the allowed kinds."""
    if not conversation:
        raise ValueError("The conversation is empty.")
    roles = (*_ROLES, "developer") if "developer" in template else _ROLES
    messages = [dict(read_message(message, roles)) for message in conversation]
    for message in messages:
        if message.get("tools") and not _READS_TOOLS.search(template):
            raise ValueError("This model's chat template takes no `tools` in a message. Pass them as `tools=`.")
        if reasoning := next(filter(None, map(message.get, REASONING_KEYS)), None):
            message["reasoning_content"] = reasoning
        content = message.get("content")
        if isinstance(content, list | tuple):
            parts = [_part(part, kinds) for part in content]
            message["content"] = _add_soundtracks(parts) if with_soundtracks else parts
        elif not isinstance(content, str | None):
            raise ValueError(
                f"A message's `content` must be a string or a list of parts, not {type(content).__name__}."
            )
        if message.get("tool_calls"):
            message["tool_calls"] = [_call(call) for call in message["tool_calls"]]
        check_depth(message, -3)  # so that a tool call's arguments are level 1
    return messages


def json_tools(tools: Sequence[Any] | None) -> Any:
    return tools and [get_json_schema(tool) if callable(tool) else tool for tool in tools]


def media_in(messages: Sequence[Mapping[str, Any]], kind: str) -> list[Any]:
    """Lists the sources of one kind that `template_messages` set apart, in order."""
    return [media.source for media in _media(messages, kind) if media.source is not None]


def fill_image_parts(chats: Sequence[Sequence[Mapping[str, Any]]], images: Sequence[Any]) -> None:
    parts = [media for messages in chats for media in _media(messages, "image")]
    if images and any(media.source is not None for media in parts):
        raise ValueError("Either every image part holds its image, or none does and they all come from `images`.")
    if images and len(parts) != len(images):
        raise ValueError(f"The messages have {len(parts)} image placeholders, but {len(images)} images were given.")
    for media, image in zip(parts, images, strict=False):
        media.source = image


def _media(messages: Sequence[Mapping[str, Any]], kind: str) -> list[Media]:
    contents = [message["content"] for message in messages if isinstance(message.get("content"), list)]
    return [part[kind] for content in contents for part in content if part["type"] == kind]


def _call(call: Mapping[str, Any]) -> Mapping[str, Any]:
    name, arguments = name_and_arguments(call)
    if isinstance(arguments, str):
        check_text_depth(arguments)
    return call if call.get("function") else {**call, "function": {"name": name, "arguments": arguments or {}}}


def _part(part: Any, kinds: Collection[str]) -> dict[str, Any]:
    if not isinstance(part, Mapping):
        raise ValueError(f"A content part must be a dict such as {{'type': 'text', 'text': ...}}, not {part!r:.60}.")
    kind = _MEDIA_TYPES.get(str(part.get("type")))
    if kind is not None and kind in kinds:
        return {"type": kind, kind: Media(kind, source_in(part, kind))}
    if kind is None and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    taken = f"This model takes `text` and {', '.join(kinds)}."
    raise ValueError(f"A content part of type {part.get('type')!r:.60} cannot be used. {taken}")


def _add_soundtracks(parts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Follows each video with its sound, in place of an empty audio part if the caller put one there."""
    result: list[dict[str, Any]] = []
    for previous, part in zip([{"type": None}, *parts], parts, strict=False):
        if not (previous["type"] == "video" and part["type"] == "audio" and part["audio"].source is None):
            result.append(part)
        if part["type"] == "video":
            result.append({"type": "audio", "audio": Media("audio", part["video"].source)})
    return result


_QUESTION = [{"role": "system", "content": "s"}, {"role": "user", "content": "u"}]
_ANSWER = "A sample answer"


@dataclasses.dataclass(frozen=True)
class AssistantTurns:
    """Finds the assistant's turns by their control ids, which is sound because no message's text yields one."""

    generation_prompt: list[int]
    opening: list[int]  # the shortest start of the generation prompt that opens no other turn
    end: int

    @classmethod
    def learn(cls, render: Callable[[list[Any], bool], str], tokenizer: PreTrainedTokenizerBase) -> "AssistantTurns":
        """Learns how turns open and close from samples, which `render(messages, add_generation_prompt)` makes."""

        def encode(text: str) -> list[int]:
            return tokenizer.encode(text, add_special_tokens=False)

        question, asked = encode(render(_QUESTION, False)), encode(render(_QUESTION, True))
        prompt = asked[shared_length(question, asked) :]
        starts = (prompt[:length] for length in range(1, len(prompt) + 1))
        opening = next((s for s in starts if all(question[i : i + len(s)] != s for i in range(len(question)))), None)
        closing = render([*_QUESTION, {"role": "assistant", "content": _ANSWER}], False).partition(_ANSWER)[2]
        controls = tokenizer.added_tokens_decoder
        end = next((index for index in encode(closing) if index in controls), None)
        if opening is None or opening[0] not in controls or end is None:
            raise ValueError(
                "The chat template does not open and close the assistant's turns with control tokens, so there are no "
                "assistant masks. Put `{% generation %}` and `{% endgeneration %}` around what the assistant writes."
            )
        return cls(prompt, opening, end)

    def mask(self, ids: list[int]) -> list[int]:
        """Gives 1 for all that follows a generation prompt, through the end of that turn."""
        mask, position = [0] * len(ids), 0
        while position < len(ids):
            if ids[position : position + len(self.opening)] != self.opening:
                position += 1
                continue
            position += shared_length(ids[position : position + len(self.generation_prompt)], self.generation_prompt)
            while position < len(ids) and not (mask[position - 1] and ids[position - 1] == self.end):
                mask[position] = 1
                position += 1
        return mask


def check_preserving(chats: list[Any], options: dict[str, Any], template: str) -> str:
    """Refuses `preserve_thinking` where the template would drop the reasoning all the same. Returns the template."""
    if options.get("preserve_thinking") and "preserve_thinking" not in template_variables(template):
        sample = [*_QUESTION, {"role": "assistant", "reasoning_content": _ANSWER, "content": "a"}, _QUESTION[1]]
        if _ANSWER not in render_jinja_template([sample], chat_template=template)[0][0]:
            raise ValueError("This model's chat template drops earlier reasoning, and has no `preserve_thinking`.")
    return template


def apply_chat_template(
    tokenizer: PreTrainedTokenizerBase,
    conversation: Any,
    tools: Any = None,
    documents: Any = None,
    chat_template: str | None = None,
    *,
    sanitize_control_tokens: bool | None = None,
    **kwargs: Any,
) -> Any:
    """Renders messages as plain text, in which media parts become their placeholders.

    The tokenizer may have the hooks that `TemplatedProcessor` has.
    """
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
    template = getattr(tokenizer, "_after_escaping", check_preserving)(chats, kwargs, template)
    return render(chats if is_batch else chats[0], chat_template=template, sanitize_control_tokens=False, **kwargs)


def encode_well_formed(tokenizer: PreTrainedTokenizerBase, text: Any, text_pair: Any = None, **kwargs: Any) -> Any:
    """Encodes text after mending half surrogate pairs, which the backend refuses."""

    def mended(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(mended, value))
        return well_formed(value) if isinstance(value, str) else value

    return Tokenizing.encode.of(TokenizersBackend)(tokenizer, mended(text), mended(text_pair), **kwargs)


def keep_messages_plain(tokenizer: PreTrainedTokenizerBase) -> None:
    """Gives `encode_well_formed` and `apply_chat_template` to a tokenizer, which may be of transformers' own class."""
    encode, render = partial(encode_well_formed, tokenizer), partial(apply_chat_template, tokenizer)
    override_methods(tokenizer, {Tokenizing.encode.name: encode, "apply_chat_template": render})
    tokenizer.sanitize_control_tokens = tokenizer._keeps_messages_plain = True
    tokenizer.init_kwargs.pop("sanitize_control_tokens", None)  # would reach every call, and drop its offsets
