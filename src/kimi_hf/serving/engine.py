"""Gives the model to one request at a time. Under several ranks, the first has the queue and tells the others."""

import json
import logging
import queue
import threading
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields
from datetime import timedelta
from typing import Any, NamedTuple

import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor
from transformers import LogitsProcessorList, PreTrainedModel, StoppingCriteriaList

from ..cache.prefixes import PrefixCache
from ..context_values import holding
from ..generation.prompts import prompt_progress
from .grammars import Grammars
from .replies import Pieces, Reply
from .sampling import BadLogits, Sampling, checked_logits

_HEARTBEAT = 2.0  # seconds. Between two, the other ranks wait for work, and run no handler of a signal.
_RANKS_LOAD_WITHIN = timedelta(days=7)  # no limit, in effect: the launcher sees a rank that has died
_RANKS_AGREE_WITHIN = timedelta(minutes=2)
_SCORED_AT_ONCE = 2048  # tokens, whose logits take 2 GB

logger = logging.getLogger("kimi_hf.serving")


@dataclass(frozen=True)
class Work:
    """All that the ranks need to know."""

    inputs: dict[str, Tensor]
    max_new_tokens: int
    seed: int
    sampling: Sampling
    grammar: str | None = None
    reasoning_budget: int | None = None  # in tokens; it needs a grammar
    top_logprobs: int | None = None  # None for no log-probabilities at all
    scores_prompt: bool = False
    ignores_end: bool = False

    def to_bytes(self) -> bytes:
        """JSON and then safetensors. Reading a pickle from a socket would run whatever was sent there."""
        settings = {x.name: getattr(self, x.name) for x in fields(self) if x.name != "inputs"}
        tensors = {name: x.clone(memory_format=torch.contiguous_format) for name, x in self.inputs.items()}
        return json.dumps(settings, default=asdict).encode() + b"\n" + safetensors.torch.save(tensors)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Work":
        line, _, tensors = data.partition(b"\n")
        settings = json.loads(line)
        return cls(safetensors.torch.load(tensors), **settings | {"sampling": Sampling(**settings["sampling"])})


class Chance(NamedTuple):
    token: int
    logprob: float
    top: list[tuple[int, float]]


class Delta(NamedTuple):
    pieces: Pieces
    chances: list[Chance]


class End(NamedTuple):
    message: dict[str, Any]
    finish_reason: str
    tokens: int
    cached_tokens: int


@dataclass(eq=False)
class Job:
    work: Work
    reply: Reply
    prompt_tokens: int
    events: "queue.SimpleQueue[Delta | End | Exception]" = field(default_factory=queue.SimpleQueue)
    wake: Callable[[], object] = lambda: None  # called after each event, from the engine's thread
    progress: Callable[[int, int], object] = lambda *_: None
    cancelled: bool = False

    def emit(self, event: Delta | End | Exception) -> None:
        self.events.put(event)
        self.wake()


class _Cancelled(Exception):
    pass


def _host_group(timeout: timedelta) -> dist.ProcessGroup | None:
    """A group of all ranks for tensors on the host, or None for one process."""
    return dist.new_group(backend="gloo", timeout=timeout) if dist.is_initialized() else None


def wait_for_ranks() -> None:
    """Their loads may end hours apart, and the model's own collectives would not wait so long."""
    dist.all_reduce(torch.zeros(1), group=(group := _host_group(_RANKS_LOAD_WITHIN)))
    dist.destroy_process_group(group)


class Engine:
    def __init__(self, model: PreTrainedModel, draft: Any, grammars: Grammars, cache_size: int) -> None:
        self.model, self.draft, self.grammars, self.ends = model, draft, grammars, grammars.ends
        self.cache = PrefixCache(model.config, cache_size)
        self._jobs: deque[Job] = deque()
        self._changed, self._closed = threading.Condition(), False
        self._peers, self._after_failure = _host_group(_RANKS_LOAD_WITHIN), _host_group(_RANKS_AGREE_WITHIN)

    def submit(self, job: Job) -> None:
        with self._changed:
            self._jobs.append(job)
            self._changed.notify()

    def cancel(self, job: Job) -> None:
        with self._changed:
            job.cancelled = True
            if job in self._jobs:
                self._jobs.remove(job)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def run(self) -> None:
        """Until it is closed. Every rank calls it."""
        while self._take_turn():
            pass

    def _take_turn(self) -> bool:
        job = None
        if self._peers is None or dist.get_rank() == 0:
            with self._changed:
                self._changed.wait_for(lambda: self._jobs or self._closed, _HEARTBEAT)
                job = self._jobs.popleft() if self._jobs else None
        closed, work = self._share(self._closed, None if job is None else job.work)
        if closed or work is None:
            return not closed
        try:
            self._answer(work, job)
        except _Cancelled:
            pass
        except Exception as error:  # it is this request's alone
            if isinstance(error, BadLogits):  # the cached states may hold NaNs too
                self.cache.reset()
            if job is not None:  # as a new one, which keeps none of the model's tensors alive
                job.emit((ValueError if isinstance(error, ValueError) else RuntimeError)(str(error)))
            self._meet_after(error)
            if not isinstance(error, ValueError):
                logger.error("A request failed: %r", error, exc_info=not isinstance(error, BadLogits))
        return True

    def _share(self, closed: bool, work: Work | None) -> tuple[bool, Work | None]:
        """Gives every rank the first one's arguments."""
        if self._peers is None:
            return closed, work
        data = bytearray(b"" if work is None else work.to_bytes())
        dist.broadcast(header := torch.tensor([closed, len(data)]), 0, self._peers)
        if size := int(header[1]):
            data = data or bytearray(size)
            dist.broadcast(torch.frombuffer(data, dtype=torch.uint8), 0, self._peers)
            work = work or Work.from_bytes(bytes(data))
        return bool(header[0]), work

    def _meet_after(self, error: Exception) -> None:
        """A rank that failed alone has left the others waiting in a collective. Its error then ends the server."""
        if self._peers is not None:
            try:
                dist.all_reduce(torch.zeros(1), group=self._after_failure)
            except RuntimeError:
                raise error from None

    def _agree(self, flag: bool) -> bool:
        if self._peers is None:
            return flag
        dist.broadcast(shared := torch.tensor([flag], dtype=torch.uint8), 0, self._peers)
        return bool(shared)

    @torch.no_grad()
    def _answer(self, work: Work, job: Job | None) -> None:
        def between_pieces(read: int, total: int) -> None:
            if self._agree(job is not None and job.cancelled):
                raise _Cancelled
            if job is not None:
                job.progress(read, total)

        inputs, cache = {name: x.to(self.model.device) for name, x in work.inputs.items()}, self.cache
        if work.scores_prompt:
            self._score(inputs["input_ids"], cache := PrefixCache(self.model.config, 0), work, job, between_pieces)
        steps = _Steps(self, work, job)
        if work.max_new_tokens:
            torch.manual_seed(work.seed)
            with holding(prompt_progress, between_pieces):
                self.model.generate(
                    **inputs,
                    **work.sampling.for_generate(),
                    cache=cache,
                    max_new_tokens=work.max_new_tokens,
                    eos_token_id=None if work.ignores_end else self.ends,
                    assistant_model=None if work.scores_prompt else self.draft,
                    logits_processor=LogitsProcessorList([steps.adjust]),
                    stopping_criteria=StoppingCriteriaList([steps.add]),
                )
        if steps.failure is not None:  # on the first rank alone, so it only stopped the loop
            logger.error("A reply could not be read", exc_info=steps.failure)
        if job is not None:
            job.emit(steps.failure or steps.end(cache.cached_tokens if steps.tokens and not work.scores_prompt else 0))

    def _score(
        self, ids: Tensor, cache: PrefixCache, work: Work, job: Job | None, between_pieces: Callable[[int, int], None]
    ) -> None:
        """The chance of each token but the first. The cache then lacks only the last."""
        for start in range(0, ids.shape[1] - 1, _SCORED_AT_ONCE):
            between_pieces(start, ids.shape[1])
            piece = ids[:, start : start + _SCORED_AT_ONCE + 1]
            logits = self.model(input_ids=piece[:, :-1], cache=cache).logits[0]
            chances = _chances(checked_logits(logits).float().log_softmax(-1), piece[0, 1:], work.top_logprobs or 0)
            if job is not None:
                job.emit(Delta([], chances))


def _chances(logprobs: Tensor, tokens: Tensor, count: int) -> list[Chance]:
    """`logprobs` are [tokens, vocabulary]. JSON has no infinity, so that is -9999, as in OpenAI's API."""
    logprobs = logprobs.clamp_min_(-9999.0)
    own, top = logprobs.gather(1, tokens.to(logprobs.device).unsqueeze(1)).flatten(), logprobs.topk(count)
    rows = zip(tokens.tolist(), own.tolist(), top.indices.tolist(), top.values.tolist(), strict=True)
    return [Chance(token, value, list(zip(ids, values, strict=True))) for token, value, ids, values in rows]


class _Steps:
    """What `generate` calls before and after it chooses each token."""

    def __init__(self, engine: Engine, work: Work, job: Job | None) -> None:
        self.engine, self.work, self.job = engine, work, job
        self.constraint = None if work.grammar is None else engine.grammars.start(work.grammar, work.reasoning_budget)
        self.tokens: list[int] = []
        self.counts: Counter[int] = Counter()
        self.failure: Exception | None = None

    def adjust(self, ids: Tensor, scores: Tensor) -> Tensor:
        """Log-probabilities are the model's own, before penalties, constraints and temperature."""
        checked_logits(scores)
        self.logprobs = None if self.work.top_logprobs is None else scores.log_softmax(-1)
        scores = self.work.sampling.penalised(scores, ids, self.counts)
        return scores if self.constraint is None else self.constraint.mask(scores)

    def add(self, ids: Tensor, _: Any, **__: Any) -> Tensor:
        self.tokens.append(token := int(ids[0, -1]))
        self.counts[token] += 1
        if self.constraint is not None:
            self.constraint.add(token)
        if (job := self.job) is not None:
            try:
                chances = (
                    [] if self.logprobs is None else _chances(self.logprobs, ids[0, -1:], self.work.top_logprobs or 0)
                )
                job.emit(Delta(job.reply.add(token), chances))
            except Exception as error:
                self.failure = RuntimeError(str(error))
        stops = job is not None and (job.cancelled or job.reply.stopped or self.failure is not None)
        return torch.tensor([self.engine._agree(stops)], device=ids.device)

    def end(self, cached: int) -> End:
        assert self.job is not None
        pieces, message = self.job.reply.end()
        self.job.emit(Delta(pieces, []))
        ended = self.job.reply.stopped or (
            not self.work.ignores_end and bool({*self.tokens[-1:]} & {*self.engine.ends})
        )
        reason = "length" if not ended else "tool_calls" if message.get("tool_calls") else "stop"
        return End(message, reason, len(self.tokens), min(cached, self.job.prompt_tokens))
