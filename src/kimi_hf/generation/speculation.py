"""Speculative decoding: a proposer guesses a block of tokens, and one pass of the model checks them all.

transformers' own loop cannot continue a cache or read the prompt in chunks, and runs past a stop string inside a block.
This one chooses, streams and stops token by token as plain decoding does. Only the logits come a block at a time.
"""

from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel, StoppingCriteriaList
from transformers.generation import GenerateDecoderOnlyOutput
from transformers.generation.streamers import BaseStreamer

from ..cache.interface import abandon_step, room_after, start_recording, stop_recording
from ..upstream.methods import Generation


@dataclass
class SpeculativeOutput(GenerateDecoderOnlyOutput):
    # For each pass after the prompt's, with the model's own token. Pipelines would take a tuple to hold tensors.
    accepted_tokens: list[int] | None = None
    mean_accepted_tokens: float | None = None


@dataclass
class Reply:
    """The growing sequence, with all that plain decoding does for each token."""

    ids: Tensor  # [1, tokens], with the prompt
    settings: GenerationConfig
    processors: LogitsProcessorList
    criteria: StoppingCriteriaList
    streamer: BaseStreamer
    finished: bool = False
    kept: dict[str, tuple[Any, ...]] = field(init=False)  # what the caller asked to be returned, by token

    def __post_init__(self) -> None:
        names = ("scores", "logits", "hidden_states") if self.settings.return_dict_in_generate else ()
        self.kept = {name: () for name in names if getattr(self.settings, f"output_{name}")}

    def extend(self, logits: Tensor, guesses: Tensor, guess_scores: Tensor | None) -> int:
        """Adds tokens up to the first that was not guessed, and counts them. `logits` has one row more."""
        for row in range(logits.shape[1]):
            raw = logits[:, row].to(self.ids.device, torch.float32, copy=True)
            scores = self.processors(self.ids, raw)
            guess = guesses[:, row : row + 1]
            if not self.settings.do_sample:
                token = scores.argmax(-1, keepdim=True)
            elif guess_scores is None or not guess.numel():
                token = scores.softmax(-1).multinomial(1)
            else:
                token = _keep_or_replace(guess, guess_scores[:, row].to(scores).softmax(-1), scores.softmax(-1))

            self.ids = torch.cat([self.ids, token], 1)
            self.keep(scores=scores, logits=raw)
            self.finished = bool(self.criteria(self.ids, self.kept.get("scores")))
            if self.streamer is not None:
                self.streamer.put(token[0].cpu())
            if self.finished or not torch.equal(token, guess):
                break
        return row + 1

    def keep(self, **values: Any) -> None:
        for name in values.keys() & self.kept.keys():
            self.kept[name] += (values[name],)


def _keep_or_replace(guess: Tensor, guessed: Tensor, wanted: Tensor) -> Tensor:
    """Draws from the distribution `wanted`, keeping `guess`, a draw from `guessed`, as often as it can."""
    stays = torch.rand(guess.shape, device=guess.device) * guessed.gather(1, guess) < wanted.gather(1, guess)
    excess = (wanted - guessed).clamp_min(0)
    return torch.where(stays, guess, torch.where(excess.any(), excess, wanted).multinomial(1))


class Proposer(Protocol):
    @property
    def block_size(self) -> int:
        """Gives the most guesses that the proposer makes as a rule."""

    @property
    def forward_arguments(self) -> dict[str, Any]:
        """Gives what the model must be asked for when it checks a block."""

    @property
    def prefill_arguments(self) -> dict[str, Any]:
        """Gives what the model must be asked for when it reads the prompt."""

    def propose(self, ids: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Gives guesses [1, tokens], and the scores [1, tokens, vocabulary] that they were drawn from, if any."""

    def observe(self, ids: Tensor, outputs: Any, accepted: int) -> None:
        """Notes that the first `accepted` tokens of the block behind `outputs` stay."""

    def finish(self) -> None: ...


class StockProposer:
    """Prompt lookup, or an ordinary assistant model, through transformers' candidate generators."""

    forward_arguments: dict[str, Any] = {}
    prefill_arguments: dict[str, Any] = {}

    def __init__(self, model: PreTrainedModel, settings: GenerationConfig, **sources: Any) -> None:
        self.model, self.settings, self.sources = model, settings, sources
        self.generator: Any = None

    def propose(self, ids: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if self.generator is None:
            # An assistant gets the ids alone, and builds its processors itself: the caller's may have a state.
            inputs = {"attention_mask": torch.ones_like(ids) if mask is None else mask[:, -ids.shape[1] :]}
            self.generator = Generation.candidate_generator.of(self.model)(
                self.settings, ids, ids, LogitsProcessorList(), inputs, **self.sources
            )
        candidates, scores = self.generator.get_candidates(ids)
        return candidates[:, ids.shape[1] :], scores

    @property
    def block_size(self) -> int:
        return self.generator.num_drafting_tokens

    def observe(self, ids: Tensor, outputs: Any, accepted: int) -> None:
        self.generator.update_candidate_strategy(ids, outputs.logits, accepted - 1)

    def finish(self) -> None:
        pass


def speculate(
    model: PreTrainedModel, proposer: Proposer, reply: Reply, model_kwargs: dict[str, Any]
) -> Tensor | SpeculativeOutput:
    settings, cache = reply.settings, model_kwargs["cache"]
    update_kwargs = Generation.update_kwargs.of(model)
    compiles = Generation.may_compile.of(model)(model_kwargs, settings)
    compiled = model.get_compiled_call(settings.compile_config) if compiles else model

    outputs = Generation.prefill.of(model)(reply.ids, settings, model_kwargs | proposer.prefill_arguments)
    model_kwargs.pop("_on_prefill", None)
    reply.keep(hidden_states=outputs.hidden_states)
    accepted, steps = reply.extend(outputs.logits[:, -1:], reply.ids[:, :0], None), []
    past = int(cache.get_seq_length())
    try:
        while not reply.finished:
            model_kwargs = update_kwargs(outputs, model_kwargs, num_new_tokens=accepted)
            guesses, guess_scores = proposer.propose(reply.ids, model_kwargs.get("attention_mask"))
            # A block also holds the newest token, and yields one of the model's own.
            count = min(guesses.shape[1], room_after(cache, past + 1), settings.max_length - reply.ids.shape[1] - 1)
            guesses = guesses[:, :count].to(reply.ids.device)
            inputs = model.prepare_inputs_for_generation(
                torch.cat([reply.ids[:, -1:], guesses], 1),
                **update_kwargs({}, dict(model_kwargs), num_new_tokens=count),
            )
            inputs |= proposer.forward_arguments | {"logits_to_keep": 0, "return_dict": True}

            start_recording(cache, max(count, proposer.block_size))
            # Each length would be compiled anew, so only the two usual ones are.
            usual = count == 0 or count == cache.get_recurrent_states_to_keep()
            try:
                outputs = (compiled if usual else model)(**inputs)
                accepted = reply.extend(outputs.logits, guesses, guess_scores)
            except BaseException:
                abandon_step(cache, past)
                raise
            cache.crop(accepted - count - 1)
            proposer.observe(reply.ids, outputs, accepted)
            past += accepted
            steps.append(accepted)
            for row in range(accepted if "hidden_states" in reply.kept else 0):
                reply.keep(hidden_states=tuple(_row(states, row) for states in outputs.hidden_states))
    finally:
        stop_recording(cache)
    proposer.finish()

    if reply.streamer is not None:
        reply.streamer.end()
    if not settings.return_dict_in_generate:
        return reply.ids
    usual_fields: dict[str, Any] = {"sequences": reply.ids, "cache": cache, **reply.kept}
    mean = sum(steps) / len(steps) if steps else 1.0
    return SpeculativeOutput(**usual_fields, accepted_tokens=steps, mean_accepted_tokens=mean)


def _row(states: Tensor | None, row: int) -> Tensor | None:
    return None if states is None else states[:, row : row + 1].clone()  # a captured graph overwrites its outputs
