"""The steps of a feed-forward layer: activations, routing, and products of rows that are sorted by expert.

A pair is one of a token's choices.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# By their names in transformers.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "swish": F.silu,
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "mish": F.mish,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


def linear_sum(x: Tensor, weights: list[Tensor], others: list[Tensor]) -> Tensor:
    """Sums the products of `x` and the `others`, each [rows, inputs], with a weight [outputs, inputs] of its own."""
    out = x @ weights[0].T
    for rows, weight in zip(others, weights[1:], strict=True):
        out.addmm_(rows, weight.T)
    return out


def glu(gate: Tensor, up: Tensor, activation: str, beta: float | None, linear_beta: float | None) -> Tensor:
    """Gives `activation(gate) * up`. "situ" is SiLU with the gate softly capped at `beta`, `up` at `linear_beta`."""
    dtype, gate, up = gate.dtype, gate.float(), up.float()
    if activation == "situ":
        return (_soft_cap(gate, beta) * gate.sigmoid() * _soft_cap(up, linear_beta)).to(dtype)
    return (ACTIVATIONS[activation](gate) * up).to(dtype)


def _soft_cap(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else cap * torch.tanh(x / cap)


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
    """Gives float32 logits [tokens, experts], the int32 chosen experts [tokens, top_k] and their float32 weights."""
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
    """Gives the weights that `route` would, for choices that are already made."""
    return _weights(_scores(logits, softmax), experts.long(), renormalize, scale)


def _weights(scores: Tensor, experts: Tensor, renormalize: bool, scale: float) -> Tensor:
    weights = scores.gather(-1, experts)
    if renormalize and experts.shape[1] > 1:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return weights * scale


def sort_rows(
    x: Tensor,  # [tokens, width]
    experts: Tensor,  # [tokens, top_k]
    count: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Gives a row for each pair, sorted by expert; where each expert's rows end; and each pair's row, in int32.

    It counts and sorts floats: an NPU leaves integers, and `searchsorted`, to its slow AI CPU.
    """
    chosen, order = experts.flatten().float().sort(stable=True)
    ends = chosen.new_zeros(count).index_add_(0, chosen.int(), torch.ones_like(chosen)).cumsum(0).long()
    places = order.float().argsort()
    return _Reorder.apply(x, ((order.float() + 0.5) / experts.shape[1]).int(), places), ends, places.int()


def sum_rows(
    rows: Tensor,  # [pairs, width], sorted by expert
    places: Tensor,  # [pairs]
    weights: Tensor,  # [tokens, top_k]
) -> Tensor:
    """Gives the weighted sum of each token's rows, [tokens, width]."""
    by_token = rows.index_select(0, places).unflatten(0, weights.shape)
    return (weights.to(rows.dtype).unsqueeze(1) @ by_token).squeeze(1)


class _Reorder(torch.autograd.Function):
    """Gives `x[sources]`. `places` lists where each row's copies go, so backward needs no atomic adds, which vary."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sources: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        ctx.copies = len(sources) // max(1, len(x))
        return x.index_select(0, sources)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        grad = grad.index_select(0, *ctx.saved_tensors)
        return grad.unflatten(0, (-1, ctx.copies)).sum(1) if ctx.copies > 1 else grad, None, None


def split_groups(x: Tensor, ends: Tensor) -> list[tuple[int, Tensor]]:
    """Lists the groups that have rows, each with its number."""
    groups = x.split([end - start for start, end in pairwise([0, *ends.tolist()])])
    return [(group, rows) for group, rows in enumerate(groups) if len(rows)]


def grouped_linear(
    x: Tensor,  # [rows, inputs], sorted by group
    weight: Tensor,  # [groups, outputs, inputs]
    ends: Tensor,  # [groups], where each group's rows end; the last is `rows`
) -> Tensor:
    """Multiplies each group's rows by its weight, giving [rows, outputs]."""
    matrices = weight.unbind()
    products = [rows @ matrices[group].T for group, rows in split_groups(x, ends)]
    return torch.cat(products) if products else x @ matrices[0].T


def grouped_outer(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """Gives each group's `left.T @ right`, [groups, left width, right width]: `grouped_linear`'s weight gradient."""
    out = left.new_zeros(len(ends), left.shape[1], right.shape[1])
    for (group, left_rows), (_, right_rows) in zip(split_groups(left, ends), split_groups(right, ends), strict=True):
        out[group] = left_rows.T @ right_rows
    return out
