"""A draft's part in one call of `generate`, or in one of a scheduler's rows."""

import copy
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import LogitsProcessorList, PreTrainedModel
from transformers.generation import logits_process

from ...generation.block_lengths import BlockLengths

# The draft's guesses go through these too. Others may have a state, which must not see a token that is then rejected.
_STATELESS = (
    logits_process.RepetitionPenaltyLogitsProcessor,
    logits_process.TemperatureLogitsWarper,
    logits_process.TopKLogitsWarper,
    logits_process.TopPLogitsWarper,
    logits_process.MinPLogitsWarper,
)


def moved(x: Tensor, device: torch.device) -> Tensor:
    """Moves a tensor to some weights' device.

    Offloaded weights are on `meta`, and accelerate moves their inputs itself.
    """
    return x if device.type == "meta" else x.to(device)


class DraftProposer:
    """A `Proposer` for the target's speculative loop."""

    def __init__(
        self,
        draft: Any,
        target: PreTrainedModel,
        samples: bool,
        processors: Sequence[Any],
        model_kwargs: dict[str, Any],
        cost: float,  # the share of the target's step that each further token adds
    ) -> None:
        self.draft, self.samples = draft, samples
        self.target, self.embed = target, target.get_input_embeddings()
        stateless = LogitsProcessorList(step for step in processors if type(step) in _STATELESS)
        self.processors: Callable[[Tensor, Tensor], Tensor] = stateless
        self.block_size = draft.config.tokens_per_block - draft.config.first_row
        self.lengths = BlockLengths(self.block_size, cost)
        self.mask_id = draft.config.setting("mask_token_id")
        self.target_ids = None if draft.d2t is None else draft.target_ids

        self.target_cache, self.mask = model_kwargs["cache"], model_kwargs.get("attention_mask")
        self.read = int(self.target_cache.get_seq_length())  # the target's tokens so far, with padding
        self.fresh: Tensor | None = None  # the states of those that are not yet in the draft's cache
        # The context rides on the target's cache from turn to turn. Without it the draft starts at the new tokens.
        owner, context = getattr(self.target_cache, "_draft_context", None) or (None, None)
        self.target_cache._draft_context = None
        self.cache: Any = context if owner == (id(draft), self.read) else draft.new_cache()

    def for_row(self, perturbed: Callable[[int, Tensor], Tensor]) -> Self:
        """Gives a copy for a row that starts from this prompt. `perturbed` takes a token's position and scores."""
        self._flush(keep_last=True)
        twin = copy.copy(self)
        twin.cache, twin.lengths, twin.target_cache = copy.deepcopy(self.cache), copy.copy(self.lengths), None
        row = weakref.proxy(twin)  # a cycle would keep the draft's cache past the row's end
        twin.processors = lambda ids, scores: perturbed(row.read + ids.shape[1], scores)
        return twin

    @property
    def forward_arguments(self) -> dict[str, Any]:
        return self.draft.config.target_arguments

    @property
    def prefill_arguments(self) -> dict[str, Any]:
        return self.forward_arguments | {"_on_hidden_states": self._read_prompt}

    def _read_prompt(self, hidden_states: tuple[Tensor | None, ...]) -> None:
        self._flush()
        states = self._joined(hidden_states)
        start, self.read = self.read, self.read + states.shape[1]
        self.fresh = (
            states if self.mask is None else states[:, self.mask[0, start : self.read].bool().to(states.device)]
        )

    def observe(self, ids: Tensor, outputs: Any, accepted: int) -> None:
        states, rested = self._joined(outputs.hidden_states)[:, :accepted], self.fresh is not None
        self.fresh = states if self.fresh is None else torch.cat([self.fresh, states], 1)
        self.read += accepted
        if self.lengths.token_cost and not rested:  # the model's own token judges one more guess, checked or not
            hits = ids[0, -accepted:][: self.block_size] == self.guesses[:accepted]
            self.lengths.observe(hits.tolist())

    def propose(self, ids: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if self.lengths.rests():
            return ids[:, :0], None
        config = self.draft.config
        block = F.pad(ids[:, -1:], (0, config.tokens_per_block - 1), value=self.mask_id)
        block = self.embed(moved(block, self.embed.weight.device))
        hidden = self.draft(self.fresh, block.to(self.fresh), cache=self.cache)[:, config.first_row :]
        self.fresh, start, all_scores = None, ids.shape[1], []
        for logits in self.draft.block_logits(hidden, self.target).unbind(1):
            scores = self._scores(logits, ids)
            guess = scores.softmax(-1).multinomial(1) if self.samples else scores.argmax(-1, keepdim=True)
            ids = torch.cat([ids, guess], 1)
            all_scores.append(scores)
        self.guesses, count = ids[0, start:], self.block_size
        if self.lengths.token_cost:
            confidence = self.draft.confidence(hidden[0], ids[0, start - 1 : -1])
            count = self.lengths.choose(None if confidence is None else confidence.nan_to_num().tolist())
        return ids[:, start : start + count], torch.stack(all_scores, 1) if self.samples else None

    def finish(self) -> None:
        self._flush()
        self.target_cache._draft_context = (id(self.draft), self.read), self.cache

    def _scores(self, logits: Tensor, ids: Tensor) -> Tensor:
        scores = logits.float()
        if self.draft.markov_head is not None:
            scores = scores + self.draft.markov_head(ids[:, -1].to(scores.device)).to(scores.device)
        if self.target_ids is not None:
            nothing = scores.new_full((1, self.draft.config.vocab_size), -torch.inf)
            scores = nothing.index_copy(1, self.target_ids.to(scores.device), scores)
        # A draft that overflows may guess badly, but must not stop the model.
        scores = scores.to(ids.device).nan_to_num(0.0, 1e4, -torch.inf)
        return self.processors(ids, scores)

    def _flush(self, keep_last: bool = False) -> None:
        if (fresh := self.fresh) is not None and fresh.shape[1] > keep_last:
            self.draft(fresh[:, : fresh.shape[1] - keep_last], cache=self.cache)
        self.fresh = fresh[:, -1:].clone() if keep_last and fresh is not None else None

    def _joined(self, hidden_states: tuple[Tensor | None, ...]) -> Tensor:
        *earlier, last = (x for x in hidden_states if x is not None)
        last = moved(last, self.draft.device).to(self.draft.dtype)
        return torch.cat([*(x.to(last) for x in earlier), last], -1)
