"""The choice of experts."""

import torch
from torch import Tensor


def route(
    x: Tensor,  # [tokens, width]
    weight: Tensor,  # [experts, width]
    bias: Tensor,  # [experts], steers the choice and not the weights
    top_k: int,
    groups: int,
    top_groups: int,
    softmax: bool,
    renormalize: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """float32 logits [tokens, experts], the int32 experts chosen [tokens, top_k] and their float32 weights."""
    logits = x.float() @ weight.float().T
    scores = _scores(logits, softmax)
    biased = scores.detach() + bias
    if groups > top_groups:
        grouped = biased.unflatten(-1, (groups, -1))
        group_scores = grouped.topk(min(2, grouped.shape[-1])).values.sum(-1)
        kept = torch.zeros_like(group_scores).scatter(-1, group_scores.topk(top_groups).indices, 1.0)
        biased = grouped.masked_fill(kept.unsqueeze(-1) == 0, -torch.inf).flatten(-2)
    experts = biased.topk(top_k).indices
    return logits, experts.int(), _weights(scores, experts, renormalize, scale)


def _scores(logits: Tensor, softmax: bool) -> Tensor:
    return logits.softmax(-1) if softmax else logits.sigmoid()


def choice_weights(logits: Tensor, experts: Tensor, softmax: bool, renormalize: bool, scale: float) -> Tensor:
    """The weights that `route` gives, for choices that are already made."""
    return _weights(_scores(logits, softmax), experts.long(), renormalize, scale)


def _weights(scores: Tensor, experts: Tensor, renormalize: bool, scale: float) -> Tensor:
    weights = scores.gather(-1, experts)
    if renormalize and experts.shape[1] > 1:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return weights * scale
