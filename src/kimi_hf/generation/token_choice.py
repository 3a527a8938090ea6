"""Chooses the next token of many rows at once. A row's draw depends only on its scores, seed and position."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

COLDEST = 1e-5  # below it, dividing by the temperature would overflow


class BadLogits(RuntimeError):
    """The error for NaN or infinite logits, since a token chosen from them would pass for an answer."""

    def __init__(self) -> None:
        super().__init__(
            "The model's logits are NaN or infinite. Its weights or its adapter may be damaged, which "
            "`kimi-hf verify --deep` finds, or an operator may be faulty, which `kimi-hf doctor` finds"
        )


def are_usable(logits: Tensor) -> Tensor:
    """Says for each row of logits [..., vocabulary] whether its maximum is finite. Other entries may be -inf."""
    return logits.amax(-1).abs() < math.inf


def checked_logits(logits: Tensor) -> Tensor:
    if not are_usable(logits).all():
        raise BadLogits
    return logits


def derived_seed(*numbers: int) -> int:
    return int.from_bytes(hashlib.blake2b(repr(numbers).encode(), digest_size=7).digest())


@dataclass(frozen=True)
class Sampler:
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is no limit
    top_p: float = 1.0
    min_p: float = 0.0

    def perturbed(self, scores: Tensor, seeds: Sequence[int]) -> Tensor:
        """Adds Gumbel noise to scores [rows, vocabulary], so that the largest of each row is a draw from it.

        A draft that guesses with the same noise tends to draw the same token, and changes no reply.
        """
        if self.temperature < COLDEST:
            return scores
        scores = scores / self.temperature
        scores = TopKLogitsWarper(self.top_k)(None, scores) if self.top_k > 0 else scores
        scores = TopPLogitsWarper(self.top_p)(None, scores) if self.top_p < 1 else scores
        scores = MinPLogitsWarper(self.min_p)(None, scores) if self.min_p else scores
        noise, generator = torch.empty_like(scores), torch.Generator(scores.device)
        for row, seed in zip(noise, seeds, strict=True):
            row.exponential_(generator=generator.manual_seed(seed))
        return scores - noise.clamp_min_(torch.finfo(noise.dtype).tiny).log_()


def choose(scores: Tensor, samplers: Sequence[Sampler], seeds: Sequence[int]) -> Tensor:
    """Gives a token for each row of scores [rows, vocabulary]. Rows with the same sampler share its launches."""
    groups: dict[Sampler, list[int]] = defaultdict(list)
    for row, sampler in enumerate(samplers):
        groups[sampler].append(row)
    if len(groups) == 1:
        return samplers[0].perturbed(scores, seeds).argmax(-1)
    tokens = scores.new_empty(len(scores), dtype=torch.int64)
    for sampler, rows in groups.items():
        places = torch.tensor(rows, device=scores.device)
        chosen = sampler.perturbed(scores.index_select(0, places), [seeds[row] for row in rows]).argmax(-1)
        tokens.index_copy_(0, places, chosen)
    return tokens


class TokenLogprob(NamedTuple):
    token: int
    logprob: float
    top: list[tuple[int, float]]


def token_logprobs(logits: Tensor, tokens: Tensor, count: int) -> list[TokenLogprob]:
    """Gives the tokens' logprobs from logits [tokens, vocabulary]. JSON has no -inf, so it is -9999, as at OpenAI."""
    logprobs = logits.float().log_softmax(-1).clamp_min_(-9999.0)
    own, top = logprobs.gather(1, tokens.to(logprobs.device).unsqueeze(1)).flatten(), logprobs.topk(count)
    rows = zip(tokens.tolist(), own.tolist(), top.indices.tolist(), top.values.tolist(), strict=True)
    return [TokenLogprob(token, value, list(zip(ids, values, strict=True))) for token, value, ids, values in rows]
