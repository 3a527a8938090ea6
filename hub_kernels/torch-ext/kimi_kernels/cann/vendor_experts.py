"""Routed experts as two grouped products, and torch_npu's operators that put the rows in order and back."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..common.launch import on_its_device, require
from ..reference.ops import moe
from .vendor_products import packed_linear

_PAIRS_AT_ONCE = 1 << 17  # bounds the scratch memory, which is 32 KB a pair for K3


@on_its_device
def sort_rows(x: Tensor, experts: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    require(count <= 10240 and x.dtype != torch.float64, "at most 10,240 experts")
    rows, places, counts, _ = torch.ops.npu.npu_moe_init_routing_v2(
        x.contiguous(),
        experts.int().contiguous(),
        active_num=experts.numel(),
        expert_num=count,
        active_expert_range=[0, count],
        expert_tokens_num_type=1,  # counts, since running totals are not supported
        expert_tokens_num_flag=True,
    )
    return rows, counts.float().cumsum(0).long(), places


@on_its_device
def sum_rows(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    require(rows.dtype == torch.bfloat16, "bfloat16 inputs")
    require(weights.shape[1] <= 512 and len(rows) < 2**24 - 1, "at most 512 choices a token, and under 2^24 in all")
    return torch.ops.npu.npu_moe_token_unpermute(rows, places, weights.to(rows.dtype))


def by_sorted_rows(
    products: Callable[[Tensor, Tensor], Tensor],
    add_up: Callable[[Tensor, Tensor, Tensor], Tensor],
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    count: int,
) -> Tensor:
    """Gives the weighted sum of each token's experts, by sorting the rows.

    `products(rows, ends)` takes sorted rows through their experts, and `add_up` is a `sum_rows`. A choice beyond the
    last of the `count` experts goes to the last, with a weight of zero.
    """
    top_k, sums = experts.shape[1], []
    weights, experts = weights.masked_fill(experts >= count, 0), experts.clamp_max(count - 1)
    for tokens, chosen, shares in zip(*(part.split(_PAIRS_AT_ONCE // top_k) for part in (x, experts, weights))):
        chosen, order = chosen.flatten().float().sort(stable=True)  # integers are sorted on the AI CPU
        ends = chosen.new_zeros(count).index_add_(0, chosen.int(), torch.ones_like(chosen)).cumsum(0).long()
        rows = products(tokens.index_select(0, ((order.float() + 0.5) / top_k).int()), ends)
        sums.append(add_up(rows, order.float().argsort(), shares))
    return sums[0] if len(sums) == 1 else torch.cat(sums)


def _experts(
    coding: str,
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    gate_up_scales: Tensor,
    down: Tensor,
    down_scales: Tensor,
    activation: str,
    beta: float | None,
    linear_beta: float | None,
) -> Tensor:
    require(activation in ("situ", "silu", "swish"), "SiTU or SiLU")

    def products(rows: Tensor, ends: Tensor) -> Tensor:
        gate, up = packed_linear(rows, gate_up, gate_up_scales, ends, coding, [1, 32], False).chunk(2, 1)
        rows = _glu(gate, up, activation, beta, linear_beta)
        return packed_linear(rows, down, down_scales, ends, coding, [1, 32], False)

    return by_sorted_rows(products, moe.sum_rows, x, experts, weights, len(gate_up))


def _glu(gate: Tensor, up: Tensor, activation: str, beta: float | None, linear_beta: float | None) -> Tensor:
    def capped(x: Tensor, cap: float | None) -> Tensor:
        return cap * torch.tanh(x.float() / cap) if cap and activation == "situ" else x.float()

    return (capped(gate, beta) * gate.float().sigmoid() * capped(up, linear_beta)).to(gate.dtype)


mxfp4_experts = on_its_device(partial(_experts, "e2m1"))
int4_experts = on_its_device(partial(_experts, "int4"))
