"""A step's residual mixture. With few rows only latency counts, so a task asks for all of its sources at once."""

from __future__ import annotations

from functools import wraps
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..common import residual_mix as common
from . import target
from .primitives import exp

_FEW_ROWS = 64


@triton.jit
def _by_warp(x, WARPS: tl.constexpr):
    """Gives each warp's sum, which needs no exchange between warps. A warp holds 256 neighbours at a time."""
    if x.shape[0] >= 256 * WARPS:
        return tl.sum(tl.sum(tl.reshape(x, (x.shape[0] // (256 * WARPS), WARPS, 256)), 0), 1)
    else:
        return tl.sum(tl.reshape(x, (WARPS, x.shape[0] // WARPS)), 1)


@triton.jit(do_not_specialize=["tasks"])
def _mix_at_once(
    tasks, STREAM, UPDATE, B0, B1, B2, B3, B4, B5, B6, B7, SCORE_NORM, SCORE_PROJ, WEIGHT, SUMMED, OUT, eps,
    BANKED: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, WARPS: tl.constexpr,
):  # fmt: skip
    column = tl.arange(0, BLOCK)
    inside, at = column < WIDTH, tl.program_id(0) * WIDTH + column
    stream, gain = tl.load(STREAM + at, inside, 0.0), tl.load(WEIGHT + column, inside, 0.0)
    bank = ()
    for index in tl.static_range(BANKED):
        bank += (tl.load((B0, B1, B2, B3, B4, B5, B6, B7)[index] + at, inside, 0.0),)
    if BANKED > 0:
        query = tl.load(SCORE_NORM + column, inside, 0.0).to(tl.float32)
        query *= tl.load(SCORE_PROJ + column, inside, 0.0).to(tl.float32)
    if UPDATE is not None:
        stream = (stream.to(tl.float32) + tl.load(UPDATE + at, inside, 0.0).to(tl.float32)).to(SUMMED.dtype.element_ty)
        tl.store(SUMMED + at, stream, inside)

    mixture = stream.to(tl.float32)
    if BANKED > 0:
        sources, place = bank + (stream,), tl.arange(0, 16)  # noqa: RUF005 (Triton 3.6 has no star)
        sums = tl.zeros((WARPS, 16, 2), tl.float32)
        for index in tl.static_range(BANKED + 1):
            source = sources[index].to(tl.float32)
            both = tl.join(_by_warp(source * query, WARPS), _by_warp(source * source, WARPS))
            sums = tl.where(place[None, :, None] == index, both[:, None, :], sums)
        products, squares = tl.split(tl.sum(sums, 0))
        scores = tl.where(place <= BANKED, products * tl.rsqrt(squares * (1 / WIDTH) + eps), -float("inf"))
        shares = exp(scores - tl.max(scores))
        shares /= tl.sum(shares)
        mixture = tl.zeros((BLOCK,), tl.float32)
        for index in tl.static_range(BANKED + 1):
            mixture += sources[index].to(tl.float32) * tl.sum(tl.where(place == index, shares, 0.0))
    mixture *= tl.rsqrt(tl.sum(mixture * mixture) / WIDTH + eps)
    tl.store(OUT + at, (mixture * gain.to(tl.float32)).to(OUT.dtype.element_ty), inside)


@wraps(common.residual_mix)
def residual_mix(stream: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    if stream.numel() > _FEW_ROWS * stream.shape[-1]:
        return common.residual_mix(stream, *others)
    return common.launch_mix(_mix_at_once, target.step_mix_tiles, stream, *others)
