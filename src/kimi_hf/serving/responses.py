"""A job's events as OpenAI's objects: chunks of a stream, and the whole."""

import codecs
import json
import secrets
import time
from collections import deque
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..processing.vocabulary import token_bytes
from .engine import Chance, Delta, End, Job

_KEYS = {"reasoning": "reasoning_content", "content": "content"}
Choice = dict[str, Any]


class _Response:
    kinds: tuple[str, str]  # of the whole, and of a chunk

    def __init__(self, name: str, tokenizer: PreTrainedTokenizerBase, jobs: list[Job], body: dict[str, Any]) -> None:
        self.tokenizer, self.jobs, self.body = tokenizer, jobs, body
        self.head = {"id": f"cmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": name}
        self.ends: list[End] = []
        self.choices: list[Choice] = []
        self.usage_comes_apart = bool((body.get("stream_options") or {}).get("include_usage"))

    def chunk(self, choices: list[Choice], **others: Any) -> dict[str, Any]:
        return self.head | {"object": self.kinds[1], "choices": choices, **others}

    def whole(self) -> dict[str, Any]:
        return self.head | {"object": self.kinds[0], "choices": self.choices, "usage": self.usage()}

    def usage(self) -> dict[str, Any]:
        read, written = sum(job.prompt_tokens for job in self.jobs), sum(end.tokens for end in self.ends)
        cached = {"cached_tokens": sum(end.cached_tokens for end in self.ends)}
        counts = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        return counts | {"prompt_tokens_details": cached}

    def start(self, job: Job) -> list[Choice]:
        """Like `add`, the choices of the chunks to send."""
        raise NotImplementedError

    def add(self, event: Delta | End) -> list[Choice]:
        raise NotImplementedError

    def _ending(self, event: End) -> Choice:
        """Where a stream has no chunk for the usage, its last choice has it, as in Moonshot's API."""
        self.ends.append(event)
        has_usage = len(self.ends) == len(self.jobs) and not self.usage_comes_apart
        return {"finish_reason": event.finish_reason} | ({"usage": self.usage()} if has_usage else {})

    @cached_property
    def _added(self) -> dict[int, Any]:
        return self.tokenizer.backend_tokenizer.get_added_tokens_decoder()

    def _bytes(self, token: int) -> bytes:
        """Every family's tokens are bytes, which may be a part of a character. A head may have rows beyond them."""
        if token in self._added:
            return self._added[token].content.encode()
        return token_bytes(self.tokenizer.backend_tokenizer.id_to_token(token) or "")

    def _text(self, token: int) -> str:
        return self._bytes(token).decode(errors="replace")


class ChatResponse(_Response):
    kinds = "chat.completion", "chat.completion.chunk"

    def start(self, job: Job) -> list[Choice]:
        self.logprobs: Any = None if job.work.top_logprobs is None else {"content": []}
        return [self._choice({"role": "assistant", "content": ""})]

    def add(self, event: Delta | End) -> list[Choice]:
        if isinstance(event, Delta):
            delta = {
                key: text for name, key in _KEYS.items() if (text := "".join(x for at, x in event.pieces if at == name))
            }
            entries = [
                self._entry(x.token, x.logprob) | {"top_logprobs": [self._entry(*y) for y in x.top]}
                for x in event.chances
            ]
            if entries:
                self.logprobs["content"] += entries
            return [self._choice(delta, logprobs={"content": entries} if entries else None)] if delta or entries else []

        calls = [_call(call["function"]) for call in event.message.get("tool_calls", ())]
        message = event.message | ({"tool_calls": calls} if calls else {})
        self.choices.append(
            {"index": 0, "message": message, "logprobs": self.logprobs, "finish_reason": event.finish_reason}
        )
        numbered = (self._choice({"tool_calls": [{"index": index, **call}]}) for index, call in enumerate(calls))
        return [*numbered, self._choice({}, **self._ending(event))]

    def _choice(self, delta: dict[str, Any], **others: Any) -> Choice:
        return {"index": 0, "delta": delta, "logprobs": None, "finish_reason": None} | others

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        return {"token": self._text(token), "logprob": logprob, "bytes": list(self._bytes(token))}


def _call(function: dict[str, Any]) -> dict[str, Any]:
    arguments = given if isinstance(given := function["arguments"], str) else json.dumps(given, ensure_ascii=False)
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function | {"arguments": arguments}}


class _Offsets:
    """Counts the characters of a text that comes as bytes."""

    def __init__(self, start: int) -> None:
        self._characters, self._utf8 = start, codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, data: bytes) -> int:
        """The index of the character that the first of these bytes belongs to."""
        self._characters += len(self._utf8.decode(data[:1]))
        index = self._characters - (bool(data) and not self._utf8.getstate()[0])
        self._characters += len(self._utf8.decode(data[1:]))
        return index


class CompletionResponse(_Response):
    kinds = "text_completion", "text_completion"

    def start(self, job: Job) -> list[Choice]:
        ids, has_logprobs = job.work.inputs["input_ids"][0].tolist(), job.work.top_logprobs is not None
        pieces = list(map(self._bytes, ids)) if has_logprobs or self.body.get("echo") else []
        prompt = b"".join(pieces).decode(errors="replace")
        # Offsets count from the prompt's start, whether or not it is echoed.
        self._in_prompt = deque(map(_Offsets(0).add, pieces) if job.work.scores_prompt else ())
        self._in_reply = _Offsets(len(prompt))
        self.choices.append(self._choice("", self._logprobs([]) if has_logprobs else None))
        if not self.body.get("echo"):
            return []
        unscored = {"token_logprobs": [None], "top_logprobs": [None]}
        return self._extend(prompt, self._logprobs([Chance(ids[0], 0.0, [])]) | unscored if has_logprobs else None)

    def add(self, event: Delta | End) -> list[Choice]:
        if isinstance(event, Delta):
            logprobs = self._logprobs(event.chances) if event.chances else None
            return self._extend("".join(text for _, text in event.pieces), logprobs)
        self.choices[-1]["finish_reason"] = event.finish_reason
        return [self._choice("", None) | self._ending(event)]

    def _offset(self, token: int) -> int:
        if self._in_prompt:
            return self._in_prompt.popleft()
        is_left_out = token in self._added and self._added[token].special
        return self._in_reply.add(b"" if is_left_out else self._bytes(token))

    def _choice(self, text: str, logprobs: Any) -> Choice:
        return {"index": len(self.ends), "text": text, "logprobs": logprobs, "finish_reason": None}

    def _extend(self, text: str, logprobs: dict[str, list[Any]] | None) -> list[Choice]:
        self.choices[-1]["text"] += text
        for key, values in (logprobs or {}).items():
            self.choices[-1]["logprobs"][key] += values
        return [self._choice(text, logprobs)] if text or logprobs else []

    def _logprobs(self, chances: list[Chance]) -> dict[str, list[Any]]:
        # Tokens may share a spelling, and then the likelier stands.
        top = [{self._text(token): value for token, value in reversed(chance.top)} for chance in chances]
        return {
            "tokens": [self._text(x.token) for x in chances],
            "token_logprobs": [x.logprob for x in chances],
            "top_logprobs": top,
            "text_offset": [self._offset(x.token) for x in chances],
        }
