"""What every API's response has in common, and the responses of OpenAI's chats and completions."""

import codecs
import json
import secrets
import time
from collections import deque
from functools import cached_property
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from ..processing.vocabulary import token_bytes
from .engine import Delta, End, Job, TokenLogprob
from .fields import Refusal
from .requests import choices_of

_KEYS = {"reasoning": "reasoning_content", "content": "content"}
Choice = dict[str, Any]
Event = dict[str, Any]  # of a stream


class Usage(NamedTuple):
    prompt: int
    cached: int
    completion: int
    reasoning: int


class ApiResponse:
    """Turns its jobs' events into those of a stream, and at their end gives the whole."""

    last_line = ""  # of a stream

    def __init__(self, name: str, tokenizer: PreTrainedTokenizerBase, jobs: list[Job], body: dict[str, Any]) -> None:
        self.name, self.tokenizer, self.jobs, self.body = name, tokenizer, jobs, body
        self.ends: dict[int, End] = {}  # by the job's index

    @staticmethod
    def error(refusal: Refusal) -> Event:
        kind = "invalid_request_error" if refusal.status < 500 else "server_error"
        return {"error": {"message": refusal.message, "type": kind, "param": refusal.field, "code": refusal.code}}

    def opening(self) -> list[Event]:
        raise NotImplementedError

    def events(self, index: int, event: Delta | End) -> list[Event]:
        """Takes the next event of the job with this index, and gives the events to stream for it."""
        raise NotImplementedError

    def empty(self) -> Event:
        """Gives an empty event that keeps a silent stream alive. A comment would not reset a client's time-out."""
        raise NotImplementedError

    def failure(self, refusal: Refusal) -> Event:
        return self.error(refusal)

    def whole(self) -> dict[str, Any]:
        raise NotImplementedError

    def counts(self) -> Usage:
        """Counts the tokens so far. A prompt counts once, however many choices it has."""
        firsts = range(0, len(self.jobs), n := choices_of(self.body))
        cached = ([self.ends[at].cached_tokens for at in range(x, x + n) if at in self.ends] for x in firsts)
        return Usage(
            sum(self.jobs[first].prompt_tokens for first in firsts),
            sum(min(counts, default=0) for counts in cached),
            sum(job.reply.tokens for job in self.jobs),
            sum(job.reply.reasoning_tokens for job in self.jobs),
        )


class _WithChoices(ApiResponse):
    kinds: tuple[str, str]  # of the whole, and of a chunk
    last_line = "data: [DONE]\n\n"

    def __init__(self, name: str, tokenizer: PreTrainedTokenizerBase, jobs: list[Job], body: dict[str, Any]) -> None:
        super().__init__(name, tokenizer, jobs, body)
        self.head = {"id": f"cmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": name}
        self.choices: list[Choice] = []
        self.usage_comes_apart = bool((body.get("stream_options") or {}).get("include_usage"))

    def opening(self) -> list[Event]:
        return [self.chunk([choice]) for job in self.jobs for choice in self.start(job)]

    def events(self, index: int, event: Delta | End) -> list[Event]:
        chunks = [self.chunk([choice]) for choice in self.add(event, index)]
        if self.usage_comes_apart and len(self.ends) == len(self.jobs):
            chunks.append(self.chunk([], usage=self.usage()))
        return chunks

    def empty(self) -> Event:
        return self.chunk([self._choice(next(index for index in range(len(self.jobs)) if index not in self.ends))])

    def chunk(self, choices: list[Choice], **others: Any) -> Event:
        return self.head | {"object": self.kinds[1], "choices": choices, **others}

    def whole(self) -> dict[str, Any]:
        return self.head | {"object": self.kinds[0], "choices": self.choices, "usage": self.usage()}

    def usage(self) -> dict[str, Any]:
        counts = self.counts()
        return {
            "prompt_tokens": counts.prompt,
            "completion_tokens": counts.completion,
            "total_tokens": counts.prompt + counts.completion,
            "prompt_tokens_details": {"cached_tokens": counts.cached},
            "completion_tokens_details": {"reasoning_tokens": counts.reasoning},
        }

    def start(self, job: Job) -> list[Choice]:
        """Starts the next job's choice. Like `add`, it gives the choices of the chunks to send."""
        raise NotImplementedError

    def add(self, event: Delta | End, index: int = 0) -> list[Choice]:
        raise NotImplementedError

    def _choice(self, index: int) -> Choice:
        raise NotImplementedError

    def _ending(self, index: int, event: End) -> Choice:
        """Ends a choice. Where a stream has no chunk for the usage, its last choice has it, as in Moonshot's API."""
        self.ends[index], self.choices[index]["finish_reason"] = event, event.finish_reason
        has_usage = len(self.ends) == len(self.jobs) and not self.usage_comes_apart
        return (
            self._choice(index)
            | {"finish_reason": event.finish_reason}
            | ({"usage": self.usage()} if has_usage else {})
        )

    @cached_property
    def _added(self) -> dict[int, Any]:
        return self.tokenizer.backend_tokenizer.get_added_tokens_decoder()

    def _bytes(self, token: int) -> bytes:
        """Gives a token's bytes, which may be part of a character, or none for a head's rows beyond the vocabulary."""
        if token in self._added:
            return self._added[token].content.encode()
        return token_bytes(self.tokenizer.backend_tokenizer.id_to_token(token) or "")

    def _text(self, token: int) -> str:
        return self._bytes(token).decode(errors="replace")


class ChatResponse(_WithChoices):
    kinds = "chat.completion", "chat.completion.chunk"

    def __init__(self, name: str, tokenizer: PreTrainedTokenizerBase, jobs: list[Job], body: dict[str, Any]) -> None:
        super().__init__(name, tokenizer, jobs, body)
        self._calls: dict[int, int] = {}  # how many each choice has begun, from its first token on

    def start(self, job: Job) -> list[Choice]:
        logprobs: Any = None if job.work.top_logprobs is None else {"content": []}
        self.choices.append({"index": len(self.choices), "logprobs": logprobs})
        return []

    def add(self, event: Delta | End, index: int = 0) -> list[Choice]:
        choice = self._choice(index)
        opening = [] if index in self._calls else [choice | {"delta": {"role": "assistant", "content": ""}}]
        self._calls.setdefault(index, 0)
        if isinstance(event, End):
            calls = [call | {"function": with_text(call["function"])} for call in event.message.get("tool_calls", ())]
            self.choices[index]["message"] = event.message | ({"tool_calls": calls} if calls else {})
            return [*opening, self._ending(index, event)]

        choices = [choice | {"delta": self._delta(index, *piece)} for piece in event.pieces]
        if event.logprobs:
            entries = [
                self._entry(x.token, x.logprob) | {"top_logprobs": [self._entry(*y) for y in x.top]}
                for x in event.logprobs
            ]
            self.choices[index]["logprobs"]["content"] += entries
            choices[:1] = [(choices or [choice])[0] | {"logprobs": {"content": entries}}]
        return opening + choices

    def _delta(self, index: int, channel: str, text: str) -> dict[str, Any]:
        if channel in _KEYS:
            return {_KEYS[channel]: text}
        if channel == "arguments":
            return {"tool_calls": [{"index": self._calls[index] - 1, "function": {"arguments": text}}]}
        number, function = self._calls[index], {"name": text, "arguments": ""}
        self._calls[index] += 1
        call = {"index": number, "id": self.jobs[index].reply.call_id(number), "type": "function", "function": function}
        return {"tool_calls": [call]}

    def _choice(self, index: int) -> Choice:
        return {"index": index, "delta": {}, "logprobs": None, "finish_reason": None}

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        return {"token": self._text(token), "logprob": logprob, "bytes": list(self._bytes(token))}


def with_text(function: dict[str, Any]) -> dict[str, Any]:
    """Gives a call's function, with its arguments as a string."""
    given = function["arguments"]
    return function | {"arguments": given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)}


class _Offsets:
    """Counts the characters of a text that comes as bytes."""

    def __init__(self, start: int) -> None:
        self._characters, self._utf8 = start, codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, data: bytes) -> int:
        """Takes the next bytes, and gives the index of the character that the first of them belongs to."""
        self._characters += len(self._utf8.decode(data[:1]))
        index = self._characters - (bool(data) and not self._utf8.getstate()[0])
        self._characters += len(self._utf8.decode(data[1:]))
        return index


class CompletionResponse(_WithChoices):
    kinds = "text_completion", "text_completion"

    def __init__(self, name: str, tokenizer: PreTrainedTokenizerBase, jobs: list[Job], body: dict[str, Any]) -> None:
        super().__init__(name, tokenizer, jobs, body)
        # For each choice. Offsets count from the prompt's start, whether or not it is echoed.
        self._in_prompt: list[deque[int]] = []
        self._in_reply: list[_Offsets] = []

    def start(self, job: Job) -> list[Choice]:
        ids, has_logprobs = job.work.inputs["input_ids"][0].tolist(), job.work.top_logprobs is not None
        pieces = list(map(self._bytes, ids)) if has_logprobs or self.body.get("echo") else []
        prompt, index = b"".join(pieces).decode(errors="replace"), len(self.choices)
        self._in_prompt.append(deque(map(_Offsets(0).add, pieces) if job.work.scores_prompt else ()))
        self._in_reply.append(_Offsets(len(prompt)))
        self.choices.append(self._choice(index) | {"logprobs": self._logprobs(index, []) if has_logprobs else None})
        if not self.body.get("echo"):
            return []
        unscored = {"token_logprobs": [None], "top_logprobs": [None]}
        logprobs = self._logprobs(index, [TokenLogprob(ids[0], 0.0, [])]) | unscored if has_logprobs else None
        return self._extend(index, prompt, logprobs)

    def add(self, event: Delta | End, index: int = 0) -> list[Choice]:
        if isinstance(event, End):
            return [self._ending(index, event)]
        logprobs = self._logprobs(index, event.logprobs) if event.logprobs else None
        return self._extend(index, "".join(text for _, text in event.pieces), logprobs)

    def _offset(self, index: int, token: int) -> int:
        if self._in_prompt[index]:
            return self._in_prompt[index].popleft()
        is_left_out = token in self._added and self._added[token].special
        return self._in_reply[index].add(b"" if is_left_out else self._bytes(token))

    def _choice(self, index: int) -> Choice:
        return {"index": index, "text": "", "logprobs": None, "finish_reason": None}

    def _extend(self, index: int, text: str, logprobs: dict[str, list[Any]] | None) -> list[Choice]:
        self.choices[index]["text"] += text
        for key, values in (logprobs or {}).items():
            self.choices[index]["logprobs"][key] += values
        return [self._choice(index) | {"text": text, "logprobs": logprobs}] if text or logprobs else []

    def _logprobs(self, index: int, logprobs: list[TokenLogprob]) -> dict[str, list[Any]]:
        # Tokens may share a spelling, and then the likelier stands.
        top = [{self._text(token): value for token, value in reversed(logprob.top)} for logprob in logprobs]
        return {
            "tokens": [self._text(x.token) for x in logprobs],
            "token_logprobs": [x.logprob for x in logprobs],
            "top_logprobs": top,
            "text_offset": [self._offset(index, x.token) for x in logprobs],
        }
