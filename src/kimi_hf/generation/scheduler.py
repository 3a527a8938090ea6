"""Decides which rows and which chunk of a prompt go into the next pass, and chooses each row's tokens.

Nothing here depends on timing, so ranks that are given the same requests make the same passes.
"""

import copy
import itertools
import weakref
from collections import Counter, deque
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.distributed.fsdp import is_fsdp_managed_module

from ..cache.paged_rows import pages_for
from ..cache.prefix_tree import shared_length
from ..cache.seen_tokens import token_keys
from ..experts.cold_routes import FEW_TOKENS
from ..parallel.memory import PREFILL_CHUNK
from ..parallel.mirror import check_ranks, on_all_ranks
from ..parallel.mirrored_model import make_alike
from ..parallel.ranks import generate_lock
from ..parallel.supervisor import RanksEnded
from ..upstream.transformers_internals import meshes_of
from .batch import Batch, NewRow
from .prompts import checked_row, message_ends, readable_from
from .token_choice import (
    BadLogits,
    Sampler,
    TokenLogprob,
    are_usable,
    checked_logits,
    choose,
    derived_seed,
    token_logprobs,
)

MOST_ROWS = 32
_SHORT = 1024  # tokens of a prompt that costs little more beside others, since a pass fetches the cold experts once
_SCORED_AT_ONCE = 2048  # tokens, whose logits take 2 GB
_LONGEST_CHUNK = 4 * PREFILL_CHUNK  # since a request that comes meanwhile waits for it
_TOKENS_A_STEP = 256  # after a chunk, the other rows get a step for each so many of its tokens
_WORTH_A_SNAPSHOT = 32  # tokens that prompts share
_AHEAD = 16  # tokens for which a row needs room before a step
_LOOKED_AT = 256  # waiting requests, in each turn
_OVERTAKEN = 64  # times that a request which does not fit lets others go first
_SMALL = 1 / 128  # of the budget. A row within it never waits for pages, since a larger one makes way.


@dataclass(eq=False)
class Request:
    """A prompt, and how to answer it. The scheduler calls the methods, and an error in one fails this request alone."""

    inputs: Mapping[str, Tensor]  # a processor's output for one row
    max_new_tokens: int
    _: KW_ONLY
    sampler: Sampler = field(default_factory=Sampler)
    seed: int = 0
    ends: Collection[int] = ()
    top_logprobs: int | None = None  # None for no log-probabilities at all
    scores_prompt: bool = False
    salt: Hashable = None  # requests with different ones share no prompt
    kept: bool = False  # whether a later prompt may go on from it, as in a conversation
    cancelled: bool = False  # any thread may set it
    tokens: list[int] = field(default_factory=list)
    counts: Counter[int] = field(default_factory=Counter)  # of those tokens
    cached_tokens: int = 0  # of the prompt, that were not read for it

    def adjust(self, scores: Tensor) -> Tensor:
        """Gives the next token's scores [1, vocabulary] for the sampler. A subclass may change them."""
        return scores

    def on_progress(self, read: int, total: int) -> None:
        """Receives how many of the prompt's tokens have been read, before its first chunk and after each."""

    def on_prompt(self, scored: list[TokenLogprob]) -> None:
        """Receives the logprobs of the prompt's tokens after the first, if `scores_prompt` is set."""

    def on_token(self, token: int, logprob: TokenLogprob | None) -> bool:
        """Receives a token, and says whether the reply stops. The logprob is the model's, before any adjustment."""
        return False

    def on_end(self, error: Exception | None) -> None:
        """Receives the request's end, once, even after a cancellation. It must not raise."""


@dataclass(eq=False)
class _Row:
    number: int
    request: Request
    inputs: dict[str, Tensor]
    keys: np.ndarray
    overtaken: int = 0
    over: bool = False
    error: Exception | None = None

    @property
    def pages(self) -> int:
        return pages_for(len(self.keys) + len(self.request.tokens) + _AHEAD)

    def has_prompt_of(self, other: "_Row") -> bool:
        scored = self.request.scores_prompt or other.request.scores_prompt
        return self.request.salt == other.request.salt and not scored and np.array_equal(self.keys, other.keys)


@dataclass(eq=False)
class _Prompt:
    """A prompt that is being prefilled, once for all of its rows."""

    number: int
    first: _Row
    rows: list[_Row]
    cached: int
    position: int
    snapshots: set[int]
    together: bool  # whether it is read whole, in one pass with others

    @property
    def left(self) -> int:
        return len(self.first.keys) - self.position


class Scheduler:
    """Batches requests continuously. One thread calls `turn` while it is `busy`, and any thread may `submit`."""

    def __init__(
        self,
        model: PreTrainedModel,
        draft: Any = None,
        cache_size: int | None = None,  # host memory for prompts that have been read; by default a share of the free
        most_rows: int = MOST_ROWS,
        most_tokens: int | None = None,  # in all rows together; by default what the devices can spare
    ) -> None:
        if is_fsdp_managed_module(model) or (meshes_of(model) and model.config.distributed_config.pp_size > 1):
            raise ValueError("Continuous batching runs with neither FSDP nor pipeline stages. Use `generate`")
        if not 1 <= most_rows <= FEW_TOKENS:
            raise ValueError(f"A step has 1 to {FEW_TOKENS} rows, not {most_rows}")
        if draft is not None:
            draft.config.check_target(model.config)
        self._model, self._drafts, self._most_rows, self._most_tokens = model, draft is not None, most_rows, most_tokens
        with generate_lock:
            make_alike(model, draft)
            self._batch = on_all_ranks(model, Batch, draft, cache_size, local=("match",))
        self._numbers, self._family = itertools.count(), weakref.WeakSet[Scheduler]()
        self._start_empty()

    def _start_empty(self) -> None:
        self._family.add(self)
        self._submitted = deque[Request]()
        self._waiting, self._parked = deque[_Row](), deque[_Row]()
        self._reading, self._decoding = list[_Prompt](), list[_Row]()
        self._most_pages: int | None = None  # None until the model has been looked at
        self._steps_due, self._oldest_next = 0, False

    def sibling(self) -> Self:
        """Gives a scheduler for other requests that shares this one's memory. The model may change between turns."""
        (other := copy.copy(self))._start_empty()
        return other

    def submit(self, request: Request) -> None:
        self._submitted.append(request)

    @property
    def running(self) -> int:
        return len(self._decoding) + sum(len(prompt.rows) for prompt in self._reading)

    @property
    def waiting(self) -> int:
        return len(self._submitted) + len(self._waiting) + len(self._parked)

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting)

    def model_may_have_changed(self) -> None:
        self._most_pages = None

    def turn(self) -> None:
        """Retires and admits rows, and then runs at most one pass."""
        with generate_lock:
            if self._most_pages is None:
                make_alike(self._model)
                budget = self._batch.refresh()
                self._most_pages = budget if self._most_tokens is None else pages_for(self._most_tokens)
            self._retire()
            self._admit()
            due = [x for x in self._reading if x.left <= _TOKENS_A_STEP or not (self._decoding and self._steps_due > 0)]
            if due:  # the shortest and the oldest take turns, so that neither waits for ever
                self._oldest_next = not self._oldest_next
                self._read(due[0] if self._oldest_next else min(due, key=lambda x: x.left))
            elif self._decoding:
                self._step()
            self._retire()
            if not self.busy:
                self.model_may_have_changed()

    def close(self, error: Exception | None = None) -> None:
        """Ends every request, and frees what it holds."""
        with generate_lock:
            while self._submitted:
                self._submitted.popleft().on_end(error)
            for row in self._rows():
                row.over, row.error, row.request.kept = True, error, False
            with suppress(RanksEnded):
                self._retire()

    def _rows(self) -> Iterable[_Row]:
        return itertools.chain(self._waiting, self._parked, self._running())

    def _running(self) -> Iterable[_Row]:
        return itertools.chain(self._decoding, *(x.rows for x in self._reading))

    @contextmanager
    def _failing(self, rows: Iterable[_Row]) -> Iterator[None]:
        """Catches an error, and ends these rows alone with it."""
        try:
            yield
        except RanksEnded:
            raise
        except Exception as error:
            if isinstance(error, BadLogits):  # what has been kept may hold NaNs too
                self._batch.forget_prompts()
            for row in rows:
                row.over, row.error = True, row.error or error

    def _retire(self) -> None:
        ended = [row for row in self._rows() if row.over or row.request.cancelled]
        if not ended:
            return
        seated = {*self._decoding, *self._parked}.intersection(ended)
        self._waiting, self._parked = (deque(_without(rows, ended)) for rows in (self._waiting, self._parked))
        self._decoding = _without(self._decoding, ended)
        for prompt in self._reading:
            prompt.rows = _without(prompt.rows, ended)
        dropped, self._reading = [x for x in self._reading if not x.rows], [x for x in self._reading if x.rows]
        for row in ended:  # first, since keeping a row takes a while
            row.request.on_end(row.error)
        for row in (row for row in ended if row in seated):
            keys = np.append(row.keys, np.array(row.request.tokens, np.int64))
            with self._failing([]):  # if there is no memory to keep it, it is merely read again
                self._batch.retire(row.number, keys if row.request.kept and row.error is None else None)
        for prompt in dropped:
            with self._failing([]):
                self._batch.drop(prompt.number, prompt.first.request.kept and prompt.first.error is None)

    def _admit(self) -> None:
        while self._submitted and len(self._waiting) < _LOOKED_AT:
            self._take(self._submitted.popleft())
        assert self._most_pages is not None
        pages = self._most_pages - sum(row.pages for member in self._family for row in member._running())
        small = _SMALL * self._most_pages

        def fits(row: _Row) -> bool:  # the only large one may try, whatever its size
            return row.pages <= pages or all(x.pages <= small for x in self._running())

        while pages < 0 and len(large := [x for x in self._decoding if x.pages > small]) > 1:
            with self._failing([row := large[-1]]):  # the rows have outgrown the budget, so the newest waits
                self._batch.park(row.number)
            self._decoding.remove(row)
            self._parked.appendleft(row)
            pages += row.pages
        while self._parked and not self._parked[0].over and fits(self._parked[0]):
            with self._failing([row := self._parked.popleft()]):
                self._batch.resume(row.number)
            self._decoding.append(row)
            pages -= row.pages
        room = self._most_rows - self.running - len(self._parked)
        if not self._waiting or room <= 0:
            return
        if len(self._waiting) > room < self._most_rows // 4 and self._goes_with_others(self._waiting[0]):
            return  # until enough rows are free for their prompts to share a pass
        passed: list[_Row] = []
        for row in list(self._waiting):
            if self.running + len(self._parked) >= self._most_rows:
                break
            if row.pages > small and (self._parked or (passed and passed[0].overtaken >= _OVERTAKEN) or not fits(row)):
                passed.append(row)
            elif self._begin(row):
                self._waiting.remove(row)
                pages -= row.pages
                for other in passed:
                    other.overtaken += 1

    def _take(self, request: Request) -> None:
        try:
            inputs = checked_row(self._model, request.inputs)
            keys = token_keys(self._model.config, inputs["input_ids"], inputs)[0].numpy()
        except Exception as error:
            return request.on_end(error)
        room = self._model.config.get_text_config().max_position_embeddings - len(keys)
        request.max_new_tokens = min(request.max_new_tokens, max(1, room))
        self._waiting.append(_Row(next(self._numbers), request, inputs, keys))

    def _goes_with_others(self, row: _Row) -> bool:
        plain = len(row.inputs) == 1 and not (row.request.kept or row.request.scores_prompt or self._drafts)
        return plain and len(row.keys) <= _SHORT

    def _begin(self, row: _Row) -> bool:
        """Starts a row's prefill, or gives False if another prompt is about to leave a snapshot that serves it."""
        request, keys = row.request, row.keys
        if (same := next((x for x in self._reading if row.has_prompt_of(x.first)), None)) is not None:
            same.rows.append(row)
            return True
        prompt = _Prompt(row.number, row, [row], 0, 0, set(), self._goes_with_others(row))
        if not prompt.together and not request.scores_prompt:
            usable, shared = self._batch.match(request.salt, keys)
            for other in self._reading:
                parting = _parting(row, other.first)
                if not other.together and parting >= max(usable + _WORTH_A_SNAPSHOT, other.position + 1):
                    other.snapshots.add(parting)
                    return False
            prompt.position = prompt.cached = usable if readable_from(self._model, row.inputs, usable) else 0
            partings = {shared, *(_parting(row, other) for other in self._waiting if not other.has_prompt_of(row))}
            partings = {x for x in partings if x >= usable + _WORTH_A_SNAPSHOT}
            prompt.snapshots = {min(partings), max(partings)} if partings else set()
            prompt.snapshots |= {*message_ends(self._model, row.inputs["input_ids"][0])} if request.kept else set()
        if not prompt.together:
            with self._failing([row]):  # now, while the tree still has what it matched
                self._batch.start(prompt.number, row.inputs, keys, request.salt, prompt.cached)
        self._reading.append(prompt)
        return True

    def _read(self, prompt: _Prompt) -> None:
        if all(row.over for row in prompt.rows):
            return
        if prompt.together:
            return self._read_together(prompt)
        start, length, scores = prompt.position, len(prompt.first.keys), prompt.first.request.scores_prompt
        with self._failing(prompt.rows):
            end = self._end_of_chunk(prompt)
            if start == prompt.cached:
                self._report(prompt)
            due = sorted(x for x in prompt.snapshots if start < x <= end)
            logits = self._batch.read(prompt.number, end, due, scores)
            prompt.position, self._steps_due = end, (end - start) // _TOKENS_A_STEP
            self._report(prompt)
            if scores and len(following := prompt.first.inputs["input_ids"][0, start + 1 : end + 1]):
                request = prompt.first.request
                request.on_prompt(
                    token_logprobs(checked_logits(logits[: len(following)]), following, request.top_logprobs or 0)
                )
            if end == length:
                rows = self._to_decoding(prompt)
                self._batch.enter(prompt.number, [NewRow(x.number, x.request.sampler, x.request.seed) for x in rows])
                self._choose(rows, logits[-1:].expand(len(rows), -1))

    def _end_of_chunk(self, prompt: _Prompt) -> int:
        start, size, length = prompt.position, PREFILL_CHUNK, len(prompt.first.keys)
        if prompt.first.request.scores_prompt:
            size = _SCORED_AT_ONCE
        elif prompt.left > size and self.running == len(prompt.rows):  # each chunk fetches the cold experts again
            size = min(self._batch.largest_chunk(length, prompt.left), _LONGEST_CHUNK)
        ends = [start + -(-prompt.left // -(-prompt.left // size))]
        ends += [] if self._batch.snapshots_within_a_pass else prompt.snapshots
        return min(
            (x for x in ends if x > start and readable_from(self._model, prompt.first.inputs, x)), default=length
        )

    def _report(self, prompt: _Prompt) -> None:
        for row in prompt.rows:
            with self._failing([row]):
                row.request.on_progress(prompt.position - prompt.cached, len(row.keys) - prompt.cached)

    def _read_together(self, first: _Prompt) -> None:
        prompts = [first]
        for other in sorted(self._reading, key=lambda x: abs(x.left - first.left)):
            padded = (len(prompts) + 1) * max(x.left for x in (*prompts, other))
            if other.together and other is not first and padded <= PREFILL_CHUNK:
                prompts.append(other)
        groups = [self._to_decoding(prompt) for prompt in prompts]
        with self._failing(rows := [row for group in groups for row in group]):
            numbers = [[row.number for row in group] for group in groups]
            logits = self._batch.read_together([x.first.keys for x in prompts], numbers)
            self._choose(rows, torch.cat([x.expand(len(group), -1) for x, group in zip(logits, groups, strict=True)]))

    def _to_decoding(self, prompt: _Prompt) -> list[_Row]:
        self._reading.remove(prompt)
        self._decoding += prompt.rows
        for row in prompt.rows:  # of the others' prompt, the first has read all
            row.request.cached_tokens = prompt.cached if row is prompt.rows[0] else len(row.keys)
        return prompt.rows

    def _step(self) -> None:
        self._steps_due -= 1
        with self._failing(rows := list(self._decoding)):
            numbers, newest = [row.number for row in rows], [row.request.tokens[-1] for row in rows]
            guesses = self._batch.guess(numbers, newest) if self._drafts else [[] for _ in rows]
            before = [len(row.request.tokens) for row in rows]
            blocks = [
                [token, *guessed[: min(row.request.max_new_tokens - count, _AHEAD) - 1]]
                for row, token, guessed, count in zip(rows, newest, guesses, before, strict=True)
            ]
            logits, going = self._batch.step(numbers, blocks), list(range(len(rows)))
            for place in range(logits.shape[1]):
                self._choose(
                    [rows[x] for x in going], logits[:, place] if len(going) == len(rows) else logits[going, place]
                )
                right = (
                    x for x in going if not rows[x].over and blocks[x][place + 1 :][:1] == rows[x].request.tokens[-1:]
                )
                if not (going := list(right)):
                    break
            if self._drafts:
                self._batch.accept(numbers, [row.request.tokens[x:] for row, x in zip(rows, before, strict=True)])

    def _choose(self, rows: Sequence[_Row], logits: Tensor) -> None:
        """Gives each row its next token, from logits [rows, vocabulary]."""
        scores = logits.to(torch.float32, copy=True)
        for place, row in enumerate(rows):
            row.over |= len(row.request.tokens) >= row.request.max_new_tokens
            with self._failing([row]):
                if not row.over and (adjusted := row.request.adjust(own := scores[place : place + 1])) is not own:
                    own.copy_(adjusted)
        seeds = [derived_seed(row.request.seed, len(row.keys) + len(row.request.tokens)) for row in rows]
        chosen = choose(scores, [row.request.sampler for row in rows], seeds)
        tokens = torch.where(are_usable(logits) & are_usable(scores), chosen, -1).tolist()
        counts = [row.request.top_logprobs for row in rows if row.request.top_logprobs is not None]
        scored = token_logprobs(logits, chosen, max(counts)) if counts else []
        check_ranks(self._model)
        for place, (row, token) in enumerate(zip(rows, tokens, strict=True)):
            request = row.request
            with self._failing([row]):
                if row.over:
                    continue
                if token < 0:
                    raise BadLogits
                request.tokens.append(token)
                request.counts[token] += 1
                count = request.top_logprobs
                logprob = None if count is None else scored[place]._replace(top=scored[place].top[:count])
                stops = request.on_token(token, logprob)
                row.over = stops or token in request.ends or len(request.tokens) >= request.max_new_tokens


def _parting(row: _Row, other: _Row) -> int:
    """Counts the tokens that `row` could take from the other's prompt."""
    return shared_length(row.keys[:-1], other.keys) if row.request.salt == other.request.salt else 0


def _without(rows: Iterable[_Row], others: Collection[_Row]) -> list[_Row]:
    return [row for row in rows if row not in others]
