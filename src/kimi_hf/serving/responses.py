"""A job's events as OpenAI's objects: chunks of a stream, and the whole."""

import json
import secrets
import time
from typing import Any

from transformers import PreTrainedTokenizerBase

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

    def _text(self, token: int) -> str:
        return self.tokenizer.decode([token]) if token < len(self.tokenizer) else ""  # a head may have more rows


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
        self.ends.append(event)
        self.choices.append(
            {"index": 0, "message": message, "logprobs": self.logprobs, "finish_reason": event.finish_reason}
        )
        numbered = (self._choice({"tool_calls": [{"index": index, **call}]}) for index, call in enumerate(calls))
        return [*numbered, self._choice({}, finish_reason=event.finish_reason)]

    def _choice(self, delta: dict[str, Any], **others: Any) -> Choice:
        return {"index": 0, "delta": delta, "logprobs": None, "finish_reason": None} | others

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        text, vocabulary = self._text(token), getattr(self.tokenizer, "_vocabulary", None)
        data = vocabulary.bytes_of(token) if vocabulary and "\ufffd" in text else text.encode()  # a part of a character
        return {"token": text, "logprob": logprob, "bytes": list(data)}


def _call(function: dict[str, Any]) -> dict[str, Any]:
    arguments = given if isinstance(given := function["arguments"], str) else json.dumps(given, ensure_ascii=False)
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function | {"arguments": arguments}}


class CompletionResponse(_Response):
    kinds = "text_completion", "text_completion"

    def start(self, job: Job) -> list[Choice]:
        self.offset, ids = 0, job.work.inputs["input_ids"][0].tolist()
        self.choices.append(self._choice("", None if job.work.top_logprobs is None else self._logprobs([])))
        if not self.body.get("echo"):
            return []
        first = self._logprobs([Chance(ids[0], 0.0, [])]) | {"token_logprobs": [None], "top_logprobs": [None]}
        return self._extend(self.tokenizer.decode(ids), first if job.work.scores_prompt else None)

    def add(self, event: Delta | End) -> list[Choice]:
        if isinstance(event, Delta):
            logprobs = self._logprobs(event.chances) if event.chances else None
            return self._extend("".join(text for _, text in event.pieces), logprobs)
        last = self._choice("", None) | {"finish_reason": event.finish_reason}
        self.choices[-1]["finish_reason"] = event.finish_reason
        self.ends.append(event)
        return [last]

    def _choice(self, text: str, logprobs: Any) -> Choice:
        return {"index": len(self.ends), "text": text, "logprobs": logprobs, "finish_reason": None}

    def _extend(self, text: str, logprobs: dict[str, list[Any]] | None) -> list[Choice]:
        self.choices[-1]["text"] += text
        for key, values in (logprobs or {}).items():
            self.choices[-1]["logprobs"][key] += values
        return [self._choice(text, logprobs)] if text or logprobs else []

    def _logprobs(self, chances: list[Chance]) -> dict[str, list[Any]]:
        tokens, offsets = [self._text(chance.token) for chance in chances], []
        for token in tokens:
            offsets.append(self.offset)
            self.offset += len(token)
        # Tokens may share a spelling, and then the likelier stands.
        top = [{self._text(token): value for token, value in reversed(chance.top)} for chance in chances]
        return {
            "tokens": tokens,
            "token_logprobs": [x.logprob for x in chances],
            "top_logprobs": top,
            "text_offset": offsets,
        }
