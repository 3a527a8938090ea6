"""`generate` with `devices=`. Every rank runs the loop. The first runs the user's code, and shares its verdicts."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import GenerationMixin, LogitsProcessorList, PreTrainedModel, StoppingCriteriaList

from ..parallel.mirror import Follower, Leader, leader_of
from ..parallel.mirrored_model import call_on_all_ranks

_USERS_CODE = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "streamer", "stop_strings")


def generate_on_all_ranks(model: PreTrainedModel, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    names = list(inspect.signature(GenerationMixin.generate).parameters)[1:]
    options, leader = dict(zip(names, args, strict=False), **kwargs), leader_of(model)
    settings = options.get("generation_config") or model.generation_config
    for name in ("custom_generate", "token_healing"):
        if options.get(name, getattr(settings, name, None)):
            raise ValueError(f"`{name}` is not available with `devices=`")
    if options.get("cache_implementation") == "paged":
        raise ValueError('With `devices=`, call `generate_batch` in place of `cache_implementation="paged"`')
    assert leader is not None
    sent = options | dict.fromkeys((*_USERS_CODE, "_on_prefill"))
    if options.get("assistant_tokenizer") is None:
        sent.pop("tokenizer", None)
    if (streamer := options.get("streamer")) is not None:
        options["streamer"] = _GuardedStreamer(leader, streamer)
    return call_on_all_ranks(model, _run, model, leader, sent, here=lambda: _run(model, leader, options))


def _run(model: PreTrainedModel, link: Leader | Follower, options: Mapping[str, Any]) -> Any:
    def between_chunks(read: int, total: int) -> None:
        if isinstance(link, Leader) and (report := options["_on_prefill"]) is not None:
            _guarded(link, None, report, read, total)
        link.checkpoint()

    settings = options.get("generation_config") or model.generation_config
    samples = options.get("do_sample", settings.do_sample or model.generation_config.do_sample)
    sharing = Sharing(link, options.get("logits_processor") or (), bool(samples))
    return model.generate(**{**options, "_on_prefill": between_chunks}, _sharing=sharing)


def _guarded(leader: Leader, otherwise: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Runs the user's code. After an error, which is raised only at the loop's end, this gives `otherwise`."""
    leader.check()
    if leader.pending is not None:
        return otherwise
    kind, leader.forbids_calls = leader.device.type, True
    try:
        with torch.random.fork_rng([] if kind == "cpu" else [leader.device], leader.draws_alike, device_type=kind):
            return function(*args, **kwargs)
    except Exception as error:
        leader.pending = error
        return otherwise
    finally:
        leader.forbids_calls = False


class _GuardedStreamer:
    def __init__(self, leader: Leader, streamer: Any) -> None:
        self._leader, self._streamer = leader, streamer

    def put(self, tokens: Tensor) -> None:
        _guarded(self._leader, None, self._streamer.put, tokens)

    def end(self) -> None:
        _guarded(self._leader, None, self._streamer.end)


class Sharing:
    """Keeps one rank's decoding loop in step with the first's."""

    def __init__(self, link: Leader | Follower, users_processors: Iterable[Any], samples: bool) -> None:
        self._link, self._users, self._samples = link, [*map(id, users_processors)], samples

    def lists(self, processors: Any, criteria: Any, shares_scores: bool) -> tuple[Any, Any]:
        """Gives the decoding loop's logits processors and stopping criteria.

        `shares_scores` is for beams and a draft's guesses, which depend on the scores, and not only on the tokens.
        """
        self._link.checkpoint()
        if isinstance(self._link, Leader):  # otherwise the first rank's tokens replace whatever the others draw
            self._link.draws_alike = shares_scores and self._samples
        wrapped = (_SharedScores if shares_scores else LogitsProcessorList)(map(self._wrapped, processors))
        return wrapped, _SharedVerdict(criteria, self._link)

    def _wrapped(self, processor: Any) -> Any:
        """Wraps a logits processor for the ranks.

        A draft applies the processors that it knows, so it may know only those that every rank has.
        """
        link, name = self._link, type(processor).__name__
        if isinstance(link, Leader) and (id(processor) in self._users or name == "PrefixConstrainedLogitsProcessor"):
            return lambda ids, scores: _guarded(link, scores, processor, ids, scores)
        return processor if name.endswith("Warper") else lambda ids, scores: processor(ids, scores)


class _SharedScores(LogitsProcessorList):
    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> Tensor:
        dist.broadcast(scores := super().__call__(input_ids, scores, **kwargs).float().contiguous(), 0)
        return scores


class _SharedVerdict(StoppingCriteriaList):
    """Gives every rank the first one's newest tokens, in place, and whether each row stops."""

    def __init__(self, criteria: Iterable[Any], link: Leader | Follower) -> None:
        super().__init__(criteria)
        self._link = link

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        link, stops = self._link, input_ids.new_ones(len(input_ids), dtype=torch.bool)
        if isinstance(link, Leader):
            stops = _guarded(link, stops, super().__call__, input_ids, scores, **kwargs)
        shared = torch.stack([input_ids[:, -1], stops]).to(link.device, torch.int32)
        dist.broadcast(shared, 0)
        input_ids[:, -1] = shared[0]
        return shared[1].to(input_ids.device, torch.bool)
