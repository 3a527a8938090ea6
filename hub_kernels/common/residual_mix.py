"""The residual add, the softmax mixture of the stream and the bank, and the norm after it, reading each source once."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import target
from .launch import block_for, launch, require, require_float
from .primitives import exp, two_sums

_BANK_SLOTS = 8  # K3's deepest bank. Each state has a pointer of its own, so the bank is never copied.


@triton.jit
def _slot(INDEX: tl.constexpr, B0, B1, B2, B3, B4, B5, B6, B7):
    if INDEX < 4:
        return (B0 if INDEX == 0 else B1) if INDEX < 2 else (B2 if INDEX == 2 else B3)
    else:
        return (B4 if INDEX == 4 else B5) if INDEX < 6 else (B6 if INDEX == 6 else B7)


@triton.jit
def _score(source, query, eps, WIDTH: tl.constexpr):
    product, squares = two_sums(source * query, source * source, WIDTH > 1024)
    return product * tl.rsqrt(squares * (1 / WIDTH) + eps)


@triton.jit(do_not_specialize=["tasks"])
def _residual_mix(
    tasks, STREAM, UPDATE, B0, B1, B2, B3, B4, B5, B6, B7, SCORE_NORM, SCORE_PROJ, WEIGHT, SUMMED, OUT, eps,
    BANKED: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    for row in range(tl.program_id(0), tasks, tl.num_programs(0)):
        start = tl.cast(row, tl.int64) * WIDTH
        mixture = tl.load(STREAM + start + column, inside, 0.0).to(tl.float32)
        if BANKED > 0:
            ahead = tl.load(B0 + start + column, inside, 0.0)
        if UPDATE is not None:
            summed = (mixture + tl.load(UPDATE + start + column, inside, 0.0).to(tl.float32)).to(SUMMED.dtype.element_ty)
            tl.store(SUMMED + start + column, summed, inside)
            mixture = summed.to(tl.float32)

        if BANKED > 0:
            query = tl.load(SCORE_NORM + column, inside, 0.0).to(tl.float32)
            query *= tl.load(SCORE_PROJ + column, inside, 0.0).to(tl.float32)
            best, total = _score(mixture, query, eps, WIDTH), 1.0
            for index in tl.static_range(BANKED):
                source = ahead.to(tl.float32)
                if index + 1 < BANKED:  # on its way while this one is reduced
                    ahead = tl.load(_slot(index + 1, B0, B1, B2, B3, B4, B5, B6, B7) + start + column, inside, 0.0)
                score = _score(source, query, eps, WIDTH)
                peak = tl.maximum(best, score)
                kept, share = exp(best - peak), exp(score - peak)
                mixture, total, best = mixture * kept + source * share, total * kept + share, peak
            mixture *= 1.0 / total

        mixture *= tl.rsqrt(tl.sum(mixture * mixture) / WIDTH + eps)
        mixture *= tl.load(WEIGHT + column, inside, 0.0).to(tl.float32)
        tl.store(OUT + start + column, mixture.to(OUT.dtype.element_ty), inside)


def residual_mix(
    stream: Tensor,
    update: Tensor | None,
    bank: list[Tensor],
    score_norm: Tensor | None,
    score_proj: Tensor | None,
    weight: Tensor,
    eps: float,
) -> tuple[Tensor, Tensor]:
    require_float(stream)
    width, summed = stream.shape[-1], stream
    require(len(bank) <= _BANK_SLOTS, f"at most {_BANK_SLOTS} banked states")
    require(width <= target.WIDEST_ROW, f"rows of at most {target.WIDEST_ROW}")
    if update is not None:
        update = update.contiguous()
        summed = stream.new_empty(stream.shape, dtype=torch.promote_types(stream.dtype, update.dtype))
    out, rows = summed.new_empty(summed.shape), stream.numel() // width
    slots = [state.contiguous() for state in bank] + [None] * (_BANK_SLOTS - len(bank))
    banked = 0 if score_norm is None else len(bank)
    launch(
        _residual_mix, rows, stream.contiguous(), update, *slots, score_norm, score_proj, weight, summed, out, eps,
        banked, width, **target.mix_tiles(block_for(width), rows),
    )  # fmt: skip
    return summed, out
