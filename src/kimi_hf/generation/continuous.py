"""transformers' names for continuous batching, `generate_batch` and its manager, on our scheduler."""

import asyncio
import copy
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedModel, StopStringCriteria
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus
from transformers.utils import logging

from ..parallel.mirror import leader_of
from ..parallel.ranks import generate_lock, peers_of
from ..upstream.methods import Generation
from .scheduler import MOST_ROWS, Request, Scheduler
from .token_choice import Sampler, TokenLogprob, derived_seed

Prompt = Sequence[int] | Tensor | Mapping[str, Any]  # ids, or a processor's output for one conversation

# Settings that a row alone cannot follow, with the values at which they are off.
_UNAVAILABLE = {"num_beams": 1, "typical_p": 1, "guidance_scale": 1, "epsilon_cutoff": 0, "eta_cutoff": 0}
_UNAVAILABLE |= dict.fromkeys(
    ("top_h", "penalty_alpha", "watermarking_config", "max_time", "prompt_lookup_num_tokens"), 0
)

logger = logging.get_logger("transformers.kimi_hf")


class _Reply(Request):
    """Collects a request's output, and gives it to `deliver` at its end, or when `streaming` after each token."""

    def follow(
        self, output: GenerationOutput, deliver: Callable[[GenerationOutput], object], streaming: bool, rules: "_Rules"
    ) -> None:
        self._output, self._deliver, self._streaming, self._rules = output, deliver, streaming, rules

    def adjust(self, scores: Tensor) -> Tensor:
        return self._rules.adjust(scores)

    def on_token(self, token: int, logprob: TokenLogprob | None) -> bool:
        out, now = self._output, time.perf_counter()
        out.status, out.lifespan = RequestStatus.DECODING, (now if len(self.tokens) == 1 else out.lifespan[0], -1)
        out.generated_tokens.append(token)
        out.logprobs += [] if logprob is None else [logprob.logprob]
        if out.timestamps is not None:
            out.timestamps.append(now)
        stops = self._rules.add(token)
        if self._streaming and not (stops or token in self.ends or len(self.tokens) >= self.max_new_tokens):
            lists = {name: copy.copy(getattr(out, name)) for name in ("generated_tokens", "logprobs", "timestamps")}
            self._deliver(replace(out, **lists))
        return stops

    def on_end(self, error: Exception | None) -> None:
        out = self._output
        out.error = _cause(error) if error else "The request was cancelled" if self.cancelled else None
        out.status = RequestStatus.FAILED if out.error else RequestStatus.FINISHED
        out.lifespan = out.lifespan[0], time.perf_counter()
        self._deliver(out)


class _Rules:
    """transformers' logits processors and stop strings for one row. They see its ids, as in `generate`."""

    def __init__(self, processors: Any, stop: Any, prompt: Sequence[int]) -> None:
        self._processors, self._stop, self._prompt = processors, stop, prompt
        self._ids: Tensor | None = None

    def adjust(self, scores: Tensor) -> Tensor:
        if self._ids is None and (self._processors or self._stop):
            # K2.5's video token lies outside its vocabulary.
            self._ids = torch.tensor([self._prompt], device=scores.device).clamp_max(scores.shape[1] - 1)
        return self._processors(self._ids, scores) if self._processors else scores

    def add(self, token: int) -> bool:
        if self._ids is not None:
            self._ids = torch.cat([self._ids, self._ids.new_tensor([[token]])], 1)
        return self._stop is not None and bool(self._stop(self._ids, None))


class BatchingManager:
    """Has the methods of transformers' `ContinuousBatchingManager`. A prompt may also be a processor's output."""

    warmed_up = True  # `model.warm_up()` does that

    def __init__(
        self,
        model: PreTrainedModel,
        generation_config: GenerationConfig | None,
        batching: ContinuousBatchingConfig | None,
        assistant_model: Any = None,
        **options: Any,
    ) -> None:
        batching = batching or ContinuousBatchingConfig(disable_nccl_graph_mixing=False)  # prompts run outside graphs
        self.model, self.continuous_batching_config, self._tokenizer = model, batching, options.pop("tokenizer", None)
        filled, _ = Generation.prepare_config.of(model)(generation_config)
        if all(x is None or x.max_length is None for x in (generation_config, model.generation_config)):
            filled.max_length = None  # transformers' default of 20 would cut every reply short
        self.generation_config = self._settings(filled, options)
        if assistant_model is not None and not hasattr(assistant_model, "_proposer"):
            raise ValueError("In a batch, `assistant_model` must be a DSpark draft")
        rows, blocks = min(batching.max_requests_per_batch or MOST_ROWS, 2 * MOST_ROWS), batching.num_blocks
        size = None if batching.allow_block_sharing else 0
        self._scheduler = Scheduler(model, assistant_model, size, rows, blocks and blocks * batching.page_size)
        self._seed = int(torch.randint(1 << 30, ())) if batching.seed is None else batching.seed
        self._is_alone = peers_of(model).alone or leader_of(model) is not None
        if not self._is_alone and batching.seed is None:  # under torchrun, each rank runs a scheduler of its own
            self._seed = peers_of(model).largest([self._seed])[0]
        self._names, self._seeds, self._replies = itertools.count(), itertools.count(), dict[str, _Reply]()
        self._results, self._handlers = deque[GenerationOutput](), dict[str, Callable[[GenerationOutput], object]]()
        self._changed = threading.Condition()  # which is taken after `generate_lock`, and never before
        self._stopping: str | None = None  # why it takes no more requests
        self._thread: threading.Thread | None = None
        self._pausing: threading.Thread | None = None

    def _settings(self, given: GenerationConfig, options: Mapping[str, Any]) -> GenerationConfig:
        if unknown := (settings := copy.deepcopy(given)).update(**options):
            raise ValueError(f"Continuous batching does not take the argument `{min(unknown)}`")
        for name, off in _UNAVAILABLE.items():
            if getattr(settings, name, None) not in (None, off):
                raise ValueError(f"Continuous batching does not implement `{name}`. Use `generate`")
        if settings.stop_strings and self._tokenizer is None:
            raise ValueError("`stop_strings` need the `tokenizer` too")
        if settings.max_new_tokens is not None and settings.max_new_tokens < 1:
            raise ValueError(f"`max_new_tokens` must be positive, not {settings.max_new_tokens}")
        if settings.do_sample and not (settings.temperature is None or settings.temperature >= 0):
            raise ValueError(f"`temperature` must be 0 or more, not {settings.temperature}")
        if settings.do_sample and not all(x is None or 0 <= x <= 1 for x in (settings.top_p, settings.min_p)):
            raise ValueError("`top_p` and `min_p` must be from 0 to 1")
        return settings

    def add_request(
        self,
        input_ids: Prompt,
        request_id: str | None = None,
        max_new_tokens: int | None = None,
        streaming: bool = False,
        record_timestamps: bool = False,
        eos_token_id: int | list[int] | None = None,
        seed: int | None = None,
        **options: Any,
    ) -> str:
        """Queues a request, and gives its id. Further options replace those of the generation config for it alone."""
        given = {"max_new_tokens": max_new_tokens, "eos_token_id": eos_token_id} | options
        given = {name: value for name, value in given.items() if value is not None}
        settings = self._settings(self.generation_config, given) if given else self.generation_config
        name = f"req_{next(self._names)}" if request_id is None else request_id
        seed = derived_seed(self._seed, next(self._seeds)) if seed is None else seed
        with self._changed:
            if self._stopping or name in self._replies:
                raise ValueError(self._stopping or f"{name} has not ended yet")
            for copy_number, own in enumerate(_names_of(name, settings)):
                output = GenerationOutput(own, timestamps=[] if record_timestamps else None)
                try:
                    reply, rules = self._reply(input_ids, output, settings, derived_seed(seed, copy_number))
                except (ValueError, TypeError, RuntimeError, KeyError) as error:
                    self._deliver(
                        replace(output, error=f"The prompt cannot be read: {error}", status=RequestStatus.FAILED)
                    )
                    continue
                reply.follow(output, self._deliver, streaming, rules)
                self._replies[own] = reply
                self._scheduler.submit(reply)
            self._changed.notify_all()
        return name

    def _reply(
        self, prompt: Prompt, output: GenerationOutput, settings: GenerationConfig, seed: int
    ) -> tuple[_Reply, _Rules]:
        inputs: dict[str, Any] = dict(prompt) if isinstance(prompt, Mapping) else {"input_ids": prompt}
        ids, mask = (inputs.get(name) for name in ("input_ids", "attention_mask"))
        ids = torch.as_tensor(ids).flatten().cpu()
        output.prompt_ids = (ids if mask is None else ids[torch.as_tensor(mask).flatten().bool().cpu()]).tolist()
        length, own = len(output.prompt_ids), copy.copy(settings)
        if (count := settings.max_new_tokens) is None:
            context = self.model.config.get_text_config().max_position_embeddings
            count = max(1, (settings.max_length or context) - length)
        own.do_sample, own.max_length = False, length + count
        Generation.prepare_tokens.of(self.model)(own, True, self.model.device)
        own_ids = torch.tensor([output.prompt_ids]) if own.encoder_no_repeat_ngram_size else None
        processors = Generation.logits_processors.of(self.model)(own, length, own_ids, device=self.model.device)
        stop = StopStringCriteria(self._tokenizer, own.stop_strings) if own.stop_strings else None
        ends = own.eos_token_id
        reply = _Reply(
            inputs,
            count,
            sampler=_sampler(settings),
            seed=seed,
            ends={ends} if isinstance(ends, int) else {*(ends or ())},
            top_logprobs=0 if self.continuous_batching_config.return_logprobs else None,
        )
        return reply, _Rules(processors, stop, output.prompt_ids)

    def add_requests(self, inputs: Sequence[Prompt], max_new_tokens: int | None = None, **options: Any) -> list[str]:
        return [self.add_request(prompt, max_new_tokens=max_new_tokens, **options) for prompt in inputs]

    def cancel_request(self, request_id: str) -> None:
        with self._changed:
            for name, reply in self._replies.items():
                reply.cancelled |= name == request_id or name.startswith(f"{request_id}__child#")

    def _deliver(self, output: GenerationOutput) -> None:
        with self._changed:
            handler = self._handlers.get(output.request_id, self._results.append)
            if output.is_finished():
                self._replies.pop(output.request_id, None)
                self._handlers.pop(output.request_id, None)
            handler(output)
            self._changed.notify_all()

    def register_result_handler(self, request_id: str, callback: Callable[[GenerationOutput], object]) -> None:
        """Has the callback run on the present event loop, for each of the request's results."""
        loop = asyncio.get_running_loop()

        def handler(output: GenerationOutput) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(callback, output)

        with self._changed:
            self._handlers[request_id] = handler
            for output in [x for x in self._results if x.request_id == request_id]:  # those that were quicker
                self._results.remove(output)
                self._deliver(output)

    def get_result(self, request_id: str | None = None, timeout: float | None = None) -> GenerationOutput | None:
        """Gives the next result, or None if there is none within the time, or the manager has stopped."""

        def found() -> GenerationOutput | None:
            return next((x for x in self._results if request_id in (None, x.request_id)), None)

        with self._changed:
            self._changed.wait_for(lambda: found() or not self.is_running(), timeout)
            if (output := found()) is not None:
                self._results.remove(output)
            return output

    def __iter__(self) -> Iterator[GenerationOutput]:
        return iter(self.get_result, None)

    def request_id_iter(self, request_id: str) -> Iterator[GenerationOutput]:
        for output in iter(partial(self.get_result, request_id), None):
            yield output
            if output.is_finished():
                return

    def is_running(self) -> bool:
        return self._thread is not None

    def warmup(self) -> None:
        self.model.warm_up(batched=True)

    def start(self) -> None:
        if not self._is_alone:
            raise ValueError("Under torchrun the ranks' threads would not agree. Use `generate_batch`, or `devices=`")
        with self._changed:
            self._stopping = None  # a thread that has not ended yet then goes on
            if self._thread is None:
                (thread := threading.Thread(target=self._serve, daemon=True)).start()
                self._thread = thread  # only now can it be joined

    def _serve(self) -> None:
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._scheduler.busy or self._stopping)
                    if not self._scheduler.busy:
                        return self._end_thread()
                self._scheduler.turn()
        except BaseException as error:
            with generate_lock, self._changed:  # or a request that is being added would never be answered
                self._stopping = f"The manager has failed: {_cause(error)}"
                try:
                    self._scheduler.close(RuntimeError(_cause(error)))
                finally:
                    self._end_thread()

    def _end_thread(self) -> None:
        self._thread = None
        self._changed.notify_all()

    def stop(
        self,
        block: bool = True,
        timeout: float | None = None,
        keep_for_next_session: bool = False,
        hard_stop: bool = False,
    ) -> None:
        """Stops taking requests. Those that were taken are finished, or with `hard_stop` cancelled."""
        if block and self.is_running() and self._pausing is threading.current_thread():
            raise RuntimeError("Leave the `pause` before `stop`, which would wait for it for ever")
        with self._changed:
            self._stopping = self._stopping or "The manager has been stopped"
            for reply in self._replies.values():
                reply.cancelled |= hard_stop
            self._changed.notify_all()
        if block:
            self.join(0, timeout)

    def join(self, stop_trigger_time: float = 0, timeout: float | None = None) -> None:
        if (thread := self._thread) is not None:
            thread.join(timeout)

    def destroy(self) -> None:
        self.stop()

    @contextmanager
    def pause(self, release_memory: bool = False) -> Iterator[None]:
        """Holds all steps back, so that the model may be changed. Rows then go on from what they have read."""
        if release_memory:
            raise ValueError("Continuous batching does not implement `release_memory`")
        with generate_lock:
            before, self._pausing = self._pausing, threading.current_thread()
            try:
                yield
            finally:
                self._pausing = before
                self._scheduler.model_may_have_changed()

    def answer_all(
        self, inputs: Sequence[Prompt], record_timestamps: bool, progress_bar: bool
    ) -> dict[str, GenerationOutput]:
        """Answers all prompts in this thread, so that Ctrl-C and autocast apply, and ranks under torchrun agree."""
        settings, prompts, results = self.generation_config, iter(inputs), dict[str, GenerationOutput]()
        names, count = list[str](), len(inputs) * (settings.num_return_sequences or 1)
        try:
            with logging.tqdm(total=count, unit="reply", disable=not progress_bar) as bar:
                while len(results) < count:
                    for prompt in itertools.islice(prompts, max(0, 8 * MOST_ROWS - self._scheduler.waiting)):
                        names += _names_of(self.add_request(prompt, record_timestamps=record_timestamps), settings)
                    self._scheduler.turn()
                    while self._results:
                        output = self._results.popleft()
                        results[output.request_id] = output
                        bar.update()
        finally:
            self._scheduler.close()
        if failed := [results[name] for name in names if results[name].error]:
            logger.error("%d of %d requests failed. %s: %s", len(failed), count, failed[0].request_id, failed[0].error)
        return {name: results[name] for name in names}


def _cause(error: BaseException) -> str:
    return str(error) or repr(error)  # an empty `error` would pass for success


def _names_of(name: str, settings: GenerationConfig) -> list[str]:
    return [*(f"{name}__child#{number}" for number in range((settings.num_return_sequences or 1) - 1)), name]


def _sampler(settings: GenerationConfig) -> Sampler:
    if not settings.do_sample:
        return Sampler()
    temperature, top_p = (1.0 if x is None else x for x in (settings.temperature, settings.top_p))
    return Sampler(temperature, int(settings.top_k or 0), top_p, settings.min_p or 0.0)
