"""The passes that a scheduler asks for, with the caches that they need. Every rank runs the same calls.

Prompts and rows go by numbers. A prompt is read into a cache of its own, and its rows then decode in the runner's pool.
"""

import copy
import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedModel

from ..cache.interface import adopt, reserve, taking_snapshots
from ..cache.paged_rows import RowStep, Seat, pages_for
from ..cache.pages import CachedState
from ..cache.prefix_tree import Match, PrefixTree
from ..cache.row_states import RowState, fill, on_host, row_of
from ..cache.weight_marks import Mark, weights_mark
from ..experts.cold_routes import FEW_TOKENS
from ..experts.memory_budget import reporting_host_faults
from ..parallel.memory import advising_on_memory, available_on_host, prefill_chunk_size
from ..parallel.ranks import peers_of
from .block_lengths import token_cost
from .pool_sizes import most_pages
from .prompts import PromptInputs
from .runner import runner_of
from .token_choice import Sampler, derived_seed

_ROW_COUNTS = (1, 2, 4, 8, 12, 16, 24, 32, 48, FEW_TOKENS)  # a step is filled up to the next, which has a graph
PREFIX_CACHE_SHARE = 1 / 4  # of the host's free memory
_DRAFT_COST = 1 / 16  # of a step, for each row after the first: every row's draft runs by itself


class NewRow(NamedTuple):
    number: int
    sampler: Sampler
    seed: int


@dataclass
class _Reading:
    inputs: PromptInputs
    keys: np.ndarray
    scope: tuple[Hashable, int]  # its salt, and the edition of the weights
    cache: Cache
    proposer: Any
    position: int | None  # None if a pass broke off


@dataclass
class _Row:
    held: Seat | RowState  # a `RowState` while it waits in host memory
    scope: Hashable
    proposer: Any


class Batch:
    def __init__(self, model: PreTrainedModel, draft: Any, cache_size: int | None) -> None:
        """`cache_size` is the host memory for prompts that have been read, over all ranks."""
        self._model, self._decoder, self._draft, self._peers = model, model.get_decoder(), draft, peers_of(model)
        layout = runner_of(model).layout()
        self._has_windows = any(not isinstance(x, CachedState) and x.window for x, _ in layout.layers)
        size = int(PREFIX_CACHE_SHARE * available_on_host()) if cache_size is None else cache_size
        size //= math.prod(mesh.size() for mesh in self._peers.meshes)
        if cache_size is None:
            size = self._peers.smallest(size >> 20) << 20
        self._tree = PrefixTree(size)
        self._readings: dict[int, _Reading] = {}
        self._rows: dict[int, _Row] = {}
        self._editions: dict[Mark, int] = {}  # a number for each state of the weights, the same on all ranks
        self._numbers, self._edition, self._token_cost, self._most_pages = itertools.count(), 0, 0.0, 0
        self._checked: tuple[RowStep, Any] | None = None  # the step that waits for `accept`, and its output

    @contextmanager
    def _pass(self) -> Iterator[None]:
        layers = [experts.hot for experts in self._decoder._offloaded]
        with torch.no_grad(), advising_on_memory(self._peers), reporting_host_faults(layers):
            yield

    def refresh(self) -> int:
        """Takes note of changes to the model since the last pass, and says how many pages its rows may take."""
        with self._pass():
            if adapters := self._decoder._adapters:
                adapters.look()
            mark = weights_mark(self._model)
            (runner := runner_of(self._model)).refresh(lambda: mark, lasting=True)
            known = self._editions.get(mark, -1)
            newest, oldest = self._peers.largest([known, -known])
            self._edition = self._editions[mark] = known if newest == -oldest >= 0 else next(self._numbers)
            self._token_cost = 0.0 if self._draft is None else token_cost(self._model)
            self._most_pages = most_pages(self._decoder, runner.layout(), runner.kept_on, self._peers)
        return self._most_pages

    def match(self, salt: Hashable, keys: np.ndarray) -> Match:
        """Says how much of a prompt has been read before. Its last token is always read, for the logits."""
        return self._tree.match((salt, self._edition), keys[:-1])

    def forget_prompts(self) -> None:
        self._tree.clear()

    def start(self, prompt: int, inputs: Mapping[str, Tensor], keys: np.ndarray, salt: Hashable, cached: int) -> None:
        """Begins a prompt, of which `match` has found `cached` tokens or more."""
        with self._pass():
            cache, scope = adopt(DynamicCache(), self._model.config), (salt, self._edition)
            reserve(cache, len(keys))
            runner_of(self._model).prompts[cache] = pages_for(len(keys))
            if cached:
                devices = [device for _, device in runner_of(self._model).layout().layers]
                fill(cache, self._tree.get(scope, keys[:cached]), devices)
            proposer = (
                None if self._draft is None else self._draft._proposer(self._model, False, (), {"cache": cache}, 0.0)
            )
            chunks = PromptInputs(self._model, inputs, torch.from_numpy(keys)[None], cached)
            self._readings[prompt] = _Reading(chunks, keys, scope, cache, proposer, cached)

    def largest_chunk(self, length: int, left: int) -> int:
        return self._peers.smallest(prefill_chunk_size(self._decoder, 1, length, left))

    @property
    def snapshots_within_a_pass(self) -> bool:
        """Says whether a snapshot can fall inside a forward pass. A sliding window is known only at the end of one."""
        return not self._has_windows

    def read(self, prompt: int, end: int, snapshots: Sequence[int], all_logits: bool) -> Tensor:
        """Reads a prompt up to `end`, and keeps it up to the last snapshot. Gives logits [tokens, vocabulary]."""
        reading = self._readings[prompt]
        start, reading.position = reading.position or 0, None
        if reading.scope[1] != self._edition:  # the weights have changed halfway, so it serves no other prompt
            reading.scope = object(), self._edition
        asked = {} if reading.proposer is None else reading.proposer.prefill_arguments
        within = {place - start: place for place in snapshots if place < end}
        with self._pass():
            with taking_snapshots(reading.cache, within):
                logits = self._logits(reading.inputs.chunk(start, end) | asked, reading.cache, all_logits)[0]
            reading.position = end
            if snapshots:
                self._tree.add_cache(reading.scope, reading.keys[: max(snapshots)], reading.cache)
        return logits

    def _logits(self, inputs: Mapping[str, Any], cache: Cache, all_logits: bool = False) -> Tensor:
        return self._run_model(**inputs, cache=cache, logits_to_keep=int(not all_logits)).logits

    def _run_model(self, **inputs: Any) -> Any:
        return self._model(**inputs, return_dict=True, _remember=False)  # the tree knows the tokens and the weights

    def drop(self, prompt: int, keep: bool) -> None:
        """Ends a prompt that gets no rows. If it is to `keep` what was read, a later one can go on from there."""
        if (reading := self._readings.pop(prompt, None)) is not None and keep and reading.position:
            with self._pass():
                self._tree.add_cache(reading.scope, reading.keys[: reading.position], reading.cache)

    def enter(self, prompt: int, rows: Sequence[NewRow]) -> None:
        """Ends a prompt that has been read, and starts each of these rows from it."""
        reading = self._readings.pop(prompt)
        with self._pass():
            for row in rows:
                proposer = reading.proposer and reading.proposer.for_row(partial(_as_sampled, row))
                self._rows[row.number] = _Row(self._seat(row_of(reading.cache)), reading.scope, proposer)

    def read_together(self, prompts: Sequence[np.ndarray], rows: Sequence[Sequence[int]]) -> Tensor:
        """Reads short texts in one pass, and starts these rows from each. Gives logits [prompts, vocabulary]."""
        width = max(map(len, prompts))
        ids, mask = np.zeros((2, len(prompts), width), np.int64)
        for row, prompt in enumerate(prompts):  # the padding repeats a token, so that it meets few cold experts
            ids[row], ids[row, -len(prompt) :], mask[row, -len(prompt) :] = prompt[0], prompt, 1
        given = {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clip(0)}
        with self._pass():
            cache = adopt(DynamicCache(), self._model.config)
            logits = self._logits(
                {name: torch.from_numpy(x).to(self._model.device) for name, x in given.items()}, cache
            )
            for index, (prompt, numbers) in enumerate(zip(prompts, rows, strict=True)):
                for number in numbers:
                    self._rows[number] = _Row(self._seat(row_of(cache, index, width - len(prompt))), None, None)
        return logits[:, 0]

    def _seat(self, state: RowState) -> Seat:
        return runner_of(self._model).rows_with_room(1, pages_for(state.length), self._most_pages).add(state)

    def guess(self, numbers: Sequence[int], tokens: Sequence[int]) -> list[list[int]]:
        """Gives the guesses that are worth checking after each row's newest token."""
        rows, guesses = len(numbers), []
        cost = max(rows * self._token_cost / (1 + (rows - 1) * self._token_cost), (rows - 1) * _DRAFT_COST)
        most = 1 << (FEW_TOKENS // _filled_up(rows)).bit_length() - 1  # more would leave the kernels for few tokens
        with self._pass():
            for number, token in zip(numbers, tokens, strict=True):
                proposer = self._rows[number].proposer
                proposer.lengths.token_cost = cost
                guessed, _ = proposer.propose(torch.tensor([[token]], device=self._model.device), None)
                guesses.append(guessed[0, : most - 1].tolist())
        return guesses

    def step(self, numbers: Sequence[int], blocks: Sequence[Sequence[int]]) -> Tensor:
        """Runs each row's newest token and any guesses. Gives logits [rows, tokens, vocabulary].

        With a draft, `accept` must follow.
        """
        runner, size = runner_of(self._model), 1 << (max(map(len, blocks)) - 1).bit_length()
        seats: list[Any] = [self._rows[number].held for number in numbers]
        ids, real = np.zeros((2, _filled_up(len(seats)), size), np.int64)
        for row, block in enumerate(blocks):
            ids[row, : len(block)], real[row, : len(block)] = block, 1
        asked = {"output_hidden_states": False} if self._draft is None else self._draft.config.target_arguments
        with self._pass():
            lacking = sum(max(0, pages_for(seat.length + size) - len(seat.pages)) for seat in seats)
            (rows := runner.rows_with_room(0, lacking, self._most_pages)).extend(seats, size)
            mask = None if ids.size == 1 else torch.from_numpy(real).bool().squeeze(1)
            step = RowStep(rows.pool, seats + [rows.filler] * (len(ids) - len(seats)), size, mask)
            given = torch.from_numpy(ids).to(self._model.device)
            out = self._run_model(input_ids=given, cache=step, output_router_logits=False, **asked)
        if self._draft is None:
            for seat in seats:
                seat.length += 1
        else:
            self._checked = step, out
        return out.logits[: len(seats)]

    def accept(self, numbers: Sequence[int], chosen: Sequence[Sequence[int]]) -> None:
        """Takes the tokens that were chosen from the step's logits. As many of the step's own stay in each row."""
        assert self._checked is not None
        (step, out), self._checked = self._checked, None
        with self._pass():
            if step.tokens > 1:
                step.commit([*map(len, chosen), *[0] * (len(step.seats) - len(chosen))])
            for row, (number, tokens) in enumerate(zip(numbers, chosen, strict=True)):
                step.seats[row].length += len(tokens)
                if tokens:
                    (own := copy.copy(out)).hidden_states = [
                        x if x is None else x[row, None] for x in out.hidden_states
                    ]
                    ids = torch.tensor([tokens], device=self._model.device)
                    self._rows[number].proposer.observe(ids, own, len(tokens))

    def park(self, number: int) -> None:
        """Moves a row to host memory, so that its pages serve others."""
        row, rows = self._rows[number], runner_of(self._model).rows
        seat = row.held
        assert isinstance(seat, Seat) and rows is not None  # noqa: PT018
        with self._pass():
            row.held = RowState(seat.length, rows.tokens(seat, 0, seat.length), on_host(rows.states(seat)))
        rows.remove(seat)

    def resume(self, number: int) -> None:
        row = self._rows[number]
        assert isinstance(row.held, RowState)
        with self._pass():
            row.held = self._seat(row.held)

    def retire(self, number: int, keys: np.ndarray | None) -> None:
        """Ends a row. With the `keys` of its tokens, the row is kept for a prompt that goes on from it."""
        runner = runner_of(self._model)
        if (row := self._rows.pop(number, None)) is None or not isinstance(seat := row.held, Seat):
            return
        rows = runner.rows
        assert rows is not None
        try:
            if keys is not None and self._tree.max_size:
                with self._pass():
                    snapshots = {seat.length: on_host(rows.states(seat))}
                    self._tree.add(row.scope, keys[: seat.length], partial(rows.tokens, seat), snapshots)
        finally:
            runner.leave(seat)


def _filled_up(rows: int) -> int:
    return next(count for count in _ROW_COUNTS if count >= rows)


def _as_sampled(row: NewRow, position: int, scores: Tensor) -> Tensor:
    return row.sampler.perturbed(scores, [derived_seed(row.seed, position)])
