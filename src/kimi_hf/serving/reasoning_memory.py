"""K3 is trained to see its earlier reasoning, which many clients drop. The server puts back what it wrote itself."""

import hashlib
import json
import threading
from collections import OrderedDict
from typing import Any, NamedTuple

from ..processing.requests import REASONING_KEYS

Message = dict[str, Any]

_OWN_REASONING = (*REASONING_KEYS, "thinking_blocks", "reasoning_details")
_MOST_CHARACTERS = 2**25
_OVERHEAD = 500  # a reply's keys and objects, counted as characters
_MOST_REPLIES = 32  # to one conversation


class History(NamedTuple):
    """The key of one caller's conversation."""

    salt: str
    digest: str


class _Reply(NamedTuple):
    content: str
    call_id: str | None  # of its first call
    reasoning: str


class ReasoningMemory:
    """Finds a reply by the id of its first call, or by its text and all that came before. The least used go first."""

    def __init__(self, most_characters: int = _MOST_CHARACTERS) -> None:
        self._replies: OrderedDict[tuple[str, str], list[_Reply]] = OrderedDict()
        self._room, self._lock = most_characters, threading.Lock()

    def restore(self, messages: list[Message], salt: str) -> tuple[list[Message], History]:
        """Gives the messages with their reasoning, and the name under which to `remember` the reply to them."""
        digest, restored = hashlib.sha256(), []
        for message in messages:
            text, reasoning = _text(message), None
            if message.get("role") == "assistant":
                reasoning = self._find(History(salt, digest.hexdigest()), text, _first_call(message))
            has_its_own = any(str(message.get(key) or "").strip() for key in _OWN_REASONING)
            restored.append(message | {"reasoning_content": reasoning} if reasoning and not has_its_own else message)
            media = (
                [x for x in content if x["type"] != "text"]
                if isinstance(content := message.get("content"), list)
                else []
            )
            digest.update(json.dumps([message.get("role"), text, media, _first_call(message)]).encode())
        return restored, History(salt, digest.hexdigest())

    def remember(self, history: History, message: Message) -> None:
        if not message.get("reasoning_content"):
            return
        reply = _Reply(_text(message), _first_call(message), message["reasoning_content"])
        with self._lock:
            for key in [history, *([(history.salt, reply.call_id)] if reply.call_id else [])]:
                replies = self._replies.setdefault(key, [])
                self._replies.move_to_end(key)
                # Of two with one text the first stays, or a conversation's prompt would change under its cache.
                if all(reply[:2] != other[:2] for other in replies):
                    replies.append(reply)
                    self._room -= _size(reply)
                    self._room += _size(replies.pop(0)) if len(replies) > _MOST_REPLIES else 0
            while self._room < 0:
                self._room += sum(map(_size, self._replies.popitem(last=False)[1]))

    def _find(self, history: History, text: str, call_id: str | None) -> str | None:
        key = (history.salt, call_id) if call_id else history
        with self._lock:
            if key not in self._replies:
                return None
            self._replies.move_to_end(key)
            # smolagents adds to a reply's text, and spells its calls there.
            found = [x for x in self._replies[key] if call_id or (x.call_id in text if x.call_id else _begins(text, x))]
        return max(found, key=lambda reply: len(reply.content)).reasoning if found else None


def _begins(text: str, reply: _Reply) -> bool:
    return text.startswith(reply.content) if reply.content else not text


def _size(reply: _Reply) -> int:
    return len(reply.content) + len(reply.reasoning) + _OVERHEAD


def _text(message: Message) -> str:
    if isinstance(content := message.get("content"), list):
        content = "".join(part["text"] for part in content if part["type"] == "text")
    return content.strip() if isinstance(content, str) else ""


def _first_call(message: Message) -> str | None:
    match message.get("tool_calls"):
        case [{"id": str(call_id)}, *_]:
            return call_id
    return None
