"""The residual add, the softmax mixture of the stream and the bank, and the norm after it, reading each source once."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import target
from .launch import block_for, empty_like, launch, require, require_float
from .primitives import address, exp, two_sums

_BANK_SLOTS = 8  # K3's deepest bank. Each state has a pointer of its own, so the bank is never copied.


@triton.jit
def _one_of_four(index, A, B, C, D):
    return tl.where(
        index < 2, tl.where(index == 0, address(A), address(B)), tl.where(index == 2, address(C), address(D))
    )


@triton.jit
def slot(index, B0, B1, B2, B3, B4, B5, B6, B7):
    """Chooses a banked state's pointer. That, unlike a choice among loads, needs one buffer and can be prefetched."""
    return tl.where(index < 4, _one_of_four(index, B0, B1, B2, B3), _one_of_four(index - 4, B4, B5, B6, B7)).to(
        B0.dtype
    )


@triton.jit
def _score(source, query, eps, WIDTH: tl.constexpr):
    product, squares = two_sums(source * query, source * source)
    return product * tl.rsqrt(squares * (1 / WIDTH) + eps)


@triton.jit
def mix(
    mixture, B0, B1, B2, B3, B4, B5, B6, B7, SCORE_NORM, SCORE_PROJ, start, column, eps,
    BANKED: tl.constexpr, WIDTH: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Gives a row of the stream mixed with the bank's, and the logarithm of the softmax's denominator."""
    inside = column < WIDTH
    query = tl.load(SCORE_NORM + column, inside, 0.0).to(tl.float32)
    query *= tl.load(SCORE_PROJ + column, inside, 0.0).to(tl.float32)
    best, total = _score(mixture, query, eps, WIDTH), 1.0
    for index in tl.range(0, BANKED, num_stages=STAGES):  # a running softmax
        source = tl.load(slot(index, B0, B1, B2, B3, B4, B5, B6, B7) + start + column, inside, 0.0)
        source = source.to(tl.float32)
        score = _score(source, query, eps, WIDTH)
        peak = tl.maximum(best, score)
        kept, share = exp(best - peak), exp(score - peak)
        mixture, total, best = mixture * kept + source * share, total * kept + share, peak
    return mixture * (1.0 / total), best + tl.log(total)


@triton.jit(do_not_specialize=["tasks"])
def _residual_mix(
    tasks, STREAM, UPDATE, B0, B1, B2, B3, B4, B5, B6, B7, SCORE_NORM, SCORE_PROJ, WEIGHT, SUMMED, OUT, eps,
    BANKED: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    for row in range(tl.program_id(0), tasks, tl.num_programs(0)):
        start = tl.cast(row, tl.int64) * WIDTH
        mixture = tl.load(STREAM + start + column, inside, 0.0).to(tl.float32)
        if UPDATE is not None:
            summed = (mixture + tl.load(UPDATE + start + column, inside, 0.0).to(tl.float32)).to(
                SUMMED.dtype.element_ty
            )
            tl.store(SUMMED + start + column, summed, inside)
            mixture = summed.to(tl.float32)

        if BANKED > 0:
            mixture, _ = mix(
                mixture, B0, B1, B2, B3, B4, B5, B6, B7, SCORE_NORM, SCORE_PROJ, start, column, eps,
                BANKED, WIDTH, STAGES,
            )  # fmt: skip

        mixture *= tl.rsqrt(tl.sum(mixture * mixture) / WIDTH + eps)
        mixture *= tl.load(WEIGHT + column, inside, 0.0).to(tl.float32)
        tl.store(OUT + start + column, mixture.to(OUT.dtype.element_ty), inside)


def bank_slots(bank: list[Tensor], width: int) -> list[Tensor | None]:
    require(len(bank) <= _BANK_SLOTS, f"at most {_BANK_SLOTS} banked states")
    require(all(state.dtype == bank[0].dtype for state in bank), "banked states of one type")
    require(width <= target.WIDEST_ROW, f"rows of at most {target.WIDEST_ROW}")
    slots = [state.contiguous() for state in bank]
    return slots + [slots[0] if slots else None] * (_BANK_SLOTS - len(bank))


def launch_mix(
    kernel: Any,
    tiles: Callable[[int, int], dict[str, int]],
    stream: Tensor,
    update: Tensor | None,
    bank: list[Tensor],
    score_norm: Tensor | None,
    score_proj: Tensor | None,
    weight: Tensor,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """Runs `residual_mix` on a `kernel` that takes the arguments of `_residual_mix`."""
    require_float(stream)
    width, summed = stream.shape[-1], stream
    banked = 0 if score_norm is None else len(bank)
    slots = bank_slots(bank[:banked], width)
    if update is not None:
        update = update.contiguous()
        summed = stream.new_empty(stream.shape, dtype=torch.promote_types(stream.dtype, update.dtype))
    out, rows = empty_like(summed), stream.numel() // width
    launch(
        kernel, rows, stream.contiguous(), update, *slots, score_norm, score_proj, weight, summed, out, eps,
        banked, width, **tiles(block_for(width), rows),
    )  # fmt: skip
    return summed, out


residual_mix = partial(launch_mix, _residual_mix, target.mix_tiles)
