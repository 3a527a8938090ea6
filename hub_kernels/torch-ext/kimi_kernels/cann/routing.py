"""`route` with the vector core's own search for the largest value and its place."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from ..common.launch import require_float
from ..common.routing import biased_scores, choose
from . import target


@triton.jit(do_not_specialize=["tasks"])
def _choose(
    tasks, LOGITS, BIAS, EXPERTS, WEIGHTS, scale, COUNT: tl.constexpr, BLOCK: tl.constexpr,
    TOP_K: tl.constexpr, SLOTS: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr,
    SOFTMAX: tl.constexpr, RENORMALIZE: tl.constexpr,
):  # fmt: skip
    lane, slot = tl.arange(0, BLOCK), tl.arange(0, SLOTS)
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        token = tl.cast(task, tl.int64)
        logits = LOGITS + token * COUNT
        scores, biased = biased_scores(logits, BIAS, lane, COUNT, GROUPS, TOP_GROUPS, SOFTMAX)
        chosen, picked = tl.zeros((SLOTS,), tl.float32), tl.full((SLOTS,), -float("inf"), tl.float32)
        for rank in range(TOP_K):
            best, here = tl.minimum(tl.argmax(biased, 0), COUNT - 1), slot.to(tl.float32) == rank
            chosen, picked = tl.where(here, best.to(tl.float32), chosen), tl.where(here, tl.load(logits + best), picked)
            biased = tl.where(lane.to(tl.float32) == best.to(tl.float32), -float("inf"), biased)
        if SOFTMAX:  # measured from the largest logit and its score
            weights = tl.exp(picked - tl.max(tl.load(logits + lane, lane < COUNT, -float("inf")))) * tl.max(scores)
        else:
            weights = tl.where(slot.to(tl.float32) < TOP_K, tl.sigmoid(picked), 0.0)
        if RENORMALIZE:
            weights /= tl.sum(weights) + 1e-20
        tl.store(EXPERTS + token * TOP_K + slot, chosen.to(tl.int32), slot < TOP_K)
        tl.store(WEIGHTS + token * TOP_K + slot, weights * scale, slot < TOP_K)


def route(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    top_k: int,
    groups: int,
    top_groups: int,
    softmax: bool,
    renormalize: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    require_float(x)
    logits = target.float32_product(x, weight.T)
    return choose(_choose, {}, logits, bias, top_k, groups, top_groups, softmax, renormalize, scale)
