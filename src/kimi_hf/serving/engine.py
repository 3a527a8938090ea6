"""Runs the server's jobs together, on the scheduler, and turns their tokens into events."""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor
from transformers import PreTrainedModel

from ..experts.cold_routes import FEW_TOKENS
from ..generation.scheduler import MOST_ROWS, Request, Scheduler
from ..generation.token_choice import BadLogits, TokenLogprob
from ..parallel.mirror import check_ranks
from ..parallel.supervisor import RanksEnded
from ..processing.text_replies import Pieces
from .grammars import Grammars
from .replies import Reply
from .sampling import Sampling
from .served_adapters import AdapterFiles, ServedAdapters

_HEARTBEAT = 0.5  # seconds between two looks at the other ranks, while there is no work
_MOST_FURTHER = FEW_TOKENS - MOST_ROWS  # rows beyond each request's own, so that MOST_ROWS requests all find theirs

logger = logging.getLogger("kimi_hf.serving")


@dataclass(frozen=True)
class Work:
    inputs: dict[str, Tensor]
    max_new_tokens: int
    seed: int
    sampling: Sampling
    grammar: str | None = None
    reasoning_budget: int | None = None  # in tokens; it needs a grammar
    top_logprobs: int | None = None  # None for no log-probabilities at all
    scores_prompt: bool = False
    ignores_end: bool = False
    salt: str = ""  # jobs with different ones share no prompt
    adapter: str | None = None  # a name from `set_adapters`, or None for the model as it was loaded


class Delta(NamedTuple):
    pieces: Pieces
    logprobs: list[TokenLogprob]


class End(NamedTuple):
    message: dict[str, Any]
    finish_reason: str
    tokens: int
    cached_tokens: int


class Status(NamedTuple):
    running: int
    waiting: int
    stalled: float  # seconds for which the present pass has run
    cold_share: float  # of the routers' choices since the load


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


class EngineEnded(RuntimeError):
    """An error that ends every job at once, and so is not logged for each."""


@dataclass
class _Choices:
    """The jobs of one request."""

    held: deque["_Answer"]
    begun: list[Job] = field(default_factory=list)


class Engine:
    def __init__(
        self, model: PreTrainedModel, draft: Any, grammars: Grammars, cache_size: int | None, offline: bool = False
    ) -> None:
        """`cache_size` is the host memory for the prefix cache, from which later turns of a conversation go on.

        If the engine is `offline`, no later turn comes and nobody waits for a row.
        """
        self._model = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._grammars, self._keeps = grammars, not offline
        rows = MOST_ROWS if offline else MOST_ROWS + _MOST_FURTHER
        self._adapters = ServedAdapters(model, Scheduler(self._model, draft, cache_size, rows))
        self._answers: dict[Job, _Answer] = {}
        self._requests: list[_Choices] = []
        self._arrived: list[_Choices] = []  # from other threads, as are the updates
        self._updates = deque[tuple[dict[str, AdapterFiles], Future[dict[str, Exception]]]]()
        self._changed, self._closed = threading.Condition(), False
        self._since: float | None = None
        self._ended: str | None = None  # why it runs no more

    @contextmanager
    def _taking_work(self) -> Iterator[None]:
        """Raises if the engine has ended. Work that is added within it is answered, if only by that error."""
        with self._changed:
            if self._ended is not None:
                raise EngineEnded(self._ended)
            yield
            self._changed.notify()

    def submit(self, *jobs: Job) -> None:
        """Queues the jobs of one request."""
        answers = {job: _Answer(job, self._grammars, self._keeps, self._answers.pop) for job in jobs}
        with self._taking_work():
            self._answers |= answers
            self._arrived.append(_Choices(deque(answers.values())))

    def cancel(self, job: Job) -> None:
        job.cancelled = True
        if (answer := self._answers.get(job)) is not None:
            answer.cancelled = True

    def set_adapters(self, wanted: Mapping[str, AdapterFiles]) -> Future[dict[str, Exception]]:
        """Loads, reloads and drops adapters between two steps. The result has the errors of those that did not load."""
        with self._taking_work():
            self._updates.append((dict(wanted), done := Future[dict[str, Exception]]()))
        return done

    def status(self) -> Status:
        running, since = self._adapters.running, self._since
        hot_sets = {x.hot.budget.hot_set for x in self._model.get_decoder()._offloaded}
        hits, misses = sum(x.hits for x in hot_sets), sum(x.misses for x in hot_sets)
        stalled = 0.0 if since is None else time.monotonic() - since
        return Status(running, max(0, len(self._answers) - running), stalled, misses / max(1, hits + misses))

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def run(self) -> None:
        """Runs jobs until the engine is closed, and raises if the ranks have ended."""
        cause = "The model has been closed"
        try:
            while self._turn():
                check_ranks(self._model)
        except Exception as error:
            cause = str(error)
            raise
        finally:
            with self._changed:
                self._since, self._ended = None, cause
            for answer in list(self._answers.values()):
                answer.on_end(EngineEnded(cause))
            for _, done in self._updates:
                if not done.done():
                    done.set_exception(EngineEnded(cause))
        self._adapters.close()

    def _turn(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._updates or self._answers or self._closed, _HEARTBEAT)
            self._requests, self._arrived = self._requests + self._arrived, []
        if self._closed:
            return False
        self._since = time.monotonic()
        while self._updates:
            wanted, done = self._updates[0]  # which stays there for `run` to answer, if this raises
            done.set_result(self._adapters.update(wanted))
            self._updates.popleft()
        self._release_held()
        self._adapters.turn()
        self._forget_ended()
        self._since = None
        return True

    def _forget_ended(self) -> None:
        for request in self._requests:
            request.begun = [job for job in request.begun if job in self._answers]
        self._requests = [x for x in self._requests if x.held or x.begun]

    def _release_held(self) -> None:
        """Submits held jobs while there are rows. Each request has its own row, where its choices can run in turn."""
        further = sum(len(x.begun[1:]) for x in self._requests)
        for request in self._requests:
            while request.held and (not request.begun or further < _MOST_FURTHER or request.held[0].cancelled):
                further += bool(request.begun)
                request.begun.append(job := (answer := request.held.popleft()).job)
                self._adapters.submit(job.work.adapter, answer)


class _Answer(Request):
    """A job, as the scheduler sees it."""

    def __init__(self, job: Job, grammars: Grammars, keeps: bool, forget: Callable[[Job, None], object]) -> None:
        work = job.work
        super().__init__(
            work.inputs,
            work.max_new_tokens,
            sampler=work.sampling.sampler,
            seed=work.seed,
            ends=() if work.ignores_end else grammars.ends,
            top_logprobs=work.top_logprobs,
            scores_prompt=work.scores_prompt,
            salt=work.salt,
            kept=keeps and not work.scores_prompt,
            cancelled=job.cancelled,
        )
        self.job, self._grammars, self._forget = job, grammars, forget
        self._constraint: Any = None

    def adjust(self, scores: Tensor) -> Tensor:
        work = self.job.work
        if work.grammar is not None and self._constraint is None:
            self._constraint = self._grammars.start(work.grammar, work.reasoning_budget)
        scores = work.sampling.penalised(scores, work.inputs["input_ids"], self.counts)
        return scores if self._constraint is None else self._constraint.mask(scores)

    def on_progress(self, read: int, total: int) -> None:
        self.job.progress(read, total)

    def on_prompt(self, scored: list[TokenLogprob]) -> None:
        self.job.emit(Delta([], scored))

    def on_token(self, token: int, logprob: TokenLogprob | None) -> bool:
        if self._constraint is not None:
            self._constraint.add(token)
        try:
            pieces = self.job.reply.add(token)
        except Exception as error:  # a fault of ours, whatever its type
            raise RuntimeError(str(error)) from error
        self.job.emit(Delta(pieces, [] if logprob is None else [logprob]))
        return self.job.reply.stopped

    def on_end(self, error: Exception | None) -> None:
        if self._forget(job := self.job, None) is None or job.cancelled:
            return
        try:
            if error is None:
                return job.emit(self._end())
        except Exception as raised:
            error = RuntimeError(str(raised))
        if not isinstance(error, ValueError | RanksEnded | EngineEnded):
            logger.error("A request failed: %r", error, exc_info=None if isinstance(error, BadLogits) else error)
        with suppress(RuntimeError):  # the server's loop has closed
            # As a new error, which keeps none of the model's tensors alive.
            job.emit(next((x for x in (ValueError, EngineEnded) if isinstance(error, x)), RuntimeError)(str(error)))

    def _end(self) -> End:
        job = self.job
        pieces, message = job.reply.end()
        job.emit(Delta(pieces, []))
        ended = job.reply.stopped or any(token in self.ends for token in self.tokens[-1:])
        reason = "length" if not ended else "tool_calls" if message.get("tool_calls") else "stop"
        return End(message, reason, len(self.tokens), min(self.cached_tokens, job.prompt_tokens))
