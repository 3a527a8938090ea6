"""Chooses how many of a draft's guesses are worth checking, where each checked token reads cold experts of its own.

Nothing here depends on timing, so the same call gives the same reply.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from transformers import PreTrainedModel

from ..experts.routed_experts import routed_experts
from ..experts.spec import expert_bytes
from ..layers.ranks import local
from ..upstream.transformers_internals import meshes_of

_SLOWER_OFF_DEVICE = 12  # a byte that the host reads, against one that a device does
_KEPT = 0.9  # of the evidence, from one step to the next
_RESTS = 3  # steps without the draft, between two in which a poor one may prove itself


def token_cost(model: PreTrainedModel) -> float:
    """Gives the share of a step that each further token adds, if it is routed evenly, or 0 without cold experts."""
    modules, decoder = routed_experts(model).values(), model.get_decoder()
    if not decoder._offloaded:
        return 0.0
    top_k, experts, cold = model.config.get_text_config().num_experts_per_token, 0.0, 0.0
    for module in modules:
        read = top_k * expert_bytes(module.stacks) * (module.hot.share if module.hot else 1)
        away = 1 - module.hot.count / len(module.own) if module.hot else 0
        experts, cold = experts + read * (1 - away), cold + read * away * _SLOWER_OFF_DEVICE
    routed = {parameter for module in modules for parameter in module.parameters()}
    dense = sum(local(parameter).nbytes for parameter in decoder.layers.parameters() if parameter not in routed)
    cost = (experts + cold) / (experts + cold + dense) if cold else 0.0
    if (meshes := meshes_of(model)) is not None:  # all ranks must check the same tokens
        dist.all_reduce(
            most := torch.tensor(cost, device=model.device), dist.ReduceOp.MAX, meshes.get_mesh("tp").get_group()
        )
        cost = float(most)
    return cost


class BlockLengths:
    """Chooses how many guesses to check. It trusts a confidence head only as far as earlier guesses bore it out."""

    def __init__(self, longest: int, token_cost: float) -> None:
        self.token_cost = token_cost
        self.lengths = sorted({min(size, longest) for size in (1, 3, longest)})
        self.claimed: Sequence[float] = ()
        self.hits, self.promised = 0.5, 1.0
        self._rested = 0

    def rests(self) -> bool:
        """Says whether this step goes without the draft, whose surest guess would be far from worth checking."""
        poor = self.hits / self.promised < self.token_cost / 2
        self._rested = self._rested + 1 if poor and self._rested < _RESTS else 0
        return bool(self._rested)

    def choose(self, confidence: Sequence[float] | None) -> int:
        """Gives the number of guesses to check. `confidence` has each one's chance if those before it are accepted.

        A guess's chance depends on the guess before it. So the decision to check a guess reads no later chance than
        its own, or sampling would no longer follow the model's distribution.
        """
        self.claimed = confidence or [1.0] * self.lengths[-1]
        chances = [min(1.0, x * self.hits / self.promised) for x in self.claimed]
        count, tokens, reached = 0, 1.0, 1.0
        for length in self.lengths:
            gain = reached * sum(chances[count] ** step for step in range(1, length - count + 1))
            if (tokens + gain) / (1 + length * self.token_cost) <= tokens / (1 + count * self.token_cost):
                break
            for chance in chances[count:length]:
                reached *= chance
                tokens += reached
            count = length
        return count

    def observe(self, hits: Sequence[bool]) -> None:
        """Notes whether each guess was the model's token, up to the first that was not."""
        self.hits = _KEPT * self.hits + sum(hits)
        self.promised = _KEPT * self.promised + sum(self.claimed[: len(hits)]) + 1e-6
