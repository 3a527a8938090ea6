"""A step's choice of experts. With few tokens only latency counts, so all of a task's warps sort one token's scores."""

from __future__ import annotations

from functools import wraps
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common import routing
from ..common.launch import block_for, require_float
from ..common.routing import biased_scores
from . import target
from .row_products import row_product

_FEW_TOKENS = 64


@triton.jit(do_not_specialize=["tasks"])
def _choose_by_sorting(
    tasks, LOGITS, BIAS, EXPERTS, WEIGHTS, scale, COUNT: tl.constexpr, BLOCK: tl.constexpr,
    TOP_K: tl.constexpr, SLOTS: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr,
    SOFTMAX: tl.constexpr, RENORMALIZE: tl.constexpr,
):  # fmt: skip
    token, lane, slot = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, SLOTS)
    scores, biased = biased_scores(LOGITS + token * COUNT, BIAS, lane, COUNT, GROUPS, TOP_GROUPS, SOFTMAX)
    bits = biased.to(tl.int32, bitcast=True)
    keys = (bits ^ (bits >> 31 & 0x7FFFFFFF)).to(tl.int64) << 32 | (BLOCK - 1 - lane)  # of equal ones, the first wins
    best = tl.sort(keys, descending=True) if SLOTS == BLOCK else tl.topk(keys, SLOTS)
    chosen = tl.minimum(BLOCK - 1 - (best & (BLOCK - 1)).to(tl.int32), COUNT - 1)
    weights = tl.where(slot < TOP_K, tl.gather(scores, chosen, 0), 0.0)
    if RENORMALIZE:
        weights /= tl.sum(weights) + 1e-20
    tl.store(EXPERTS + token * TOP_K + slot, chosen, slot < TOP_K)
    tl.store(WEIGHTS + token * TOP_K + slot, weights * scale, slot < TOP_K)


@wraps(routing.route)
def route(x: Tensor, weight: Tensor, *choice: Any) -> tuple[Tensor, Tensor, Tensor]:
    require_float(x)
    if len(x) > _FEW_TOKENS:
        return routing.route(x, weight, *choice)
    logits = row_product([x], [weight], torch.float32) if len(x) == 1 else target.float32_product(x, weight.T)
    return routing.choose(_choose_by_sorting, target.top_k_tiles(block_for(len(weight))), logits, *choice)
