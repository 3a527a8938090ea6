"""`residual_mix`. A row takes one core, so a step's few rows are spread over the cores in two launches.

The first finds the product of each source with the query and with each other source. Those give the softmax and the
mixture's norm, so the second can write each part of a row by itself.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.launch import cdiv, empty_like, launch, require_float
from ..common.residual_mix import _residual_mix, bank_slots, launch_mix, slot
from . import target

_FEW_ROWS, _FEW_BANKED = 2, 2  # with more rows, or no more banked states, one launch is sooner done
_PART = 512
_SIDE = tl.constexpr(16)  # of a row's table of products. The last two lines have the squares, and the query's products.


@triton.jit
def _summed(STREAM, UPDATE, SUMMED, at, inside):
    """Gives the stream with its update, rounded as it is stored."""
    stream = tl.load(STREAM + at, inside, 0.0).to(tl.float32)
    if UPDATE is not None:
        stream = (stream + tl.load(UPDATE + at, inside, 0.0).to(tl.float32)).to(SUMMED.dtype.element_ty)
    return stream.to(tl.float32)


@triton.jit
def _source(index, STREAM, UPDATE, SUMMED, B0, B1, B2, B3, B4, B5, B6, B7, at, inside):
    """Loads one of the mixture's sources, of which the stream is number 0."""
    if index == 0:
        source = _summed(STREAM, UPDATE, SUMMED, at, inside)
    else:
        source = tl.load(slot(index - 1, B0, B1, B2, B3, B4, B5, B6, B7) + at, inside, 0.0).to(tl.float32)
    return source


@triton.jit(do_not_specialize=["tasks", "sources"])
def _source_products(
    tasks, STREAM, UPDATE, SUMMED, B0, B1, B2, B3, B4, B5, B6, B7, PRODUCTS, SCORE_NORM, SCORE_PROJ, sources,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A task is one source against the one that is `lag` after it in a circle, or for the last lag, the query."""
    column, lags = tl.arange(0, BLOCK), sources // 2 + 2
    inside = column < WIDTH
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        row, lag, index = task // (lags * sources), task // sources % lags, task % sources
        other, table, at = (index + lag) % sources, PRODUCTS + row * (_SIDE * _SIDE), row * WIDTH + column
        source = _source(index, STREAM, UPDATE, SUMMED, B0, B1, B2, B3, B4, B5, B6, B7, at, inside)
        if lag == lags - 1:
            query = tl.load(SCORE_NORM + column, inside, 0.0).to(tl.float32)
            query *= tl.load(SCORE_PROJ + column, inside, 0.0).to(tl.float32)
            tl.store(table + (_SIDE - 1) * _SIDE + index, tl.sum(source * query))
        else:
            source *= _source(other, STREAM, UPDATE, SUMMED, B0, B1, B2, B3, B4, B5, B6, B7, at, inside)
            product = tl.sum(source)
            tl.store(table + index * _SIDE + other, product)
            tl.store(table + tl.where(lag == 0, _SIDE - 2, other) * _SIDE + index, product)


@triton.jit(do_not_specialize=["tasks", "sources"])
def _mix_parts(
    tasks, STREAM, UPDATE, SUMMED, B0, B1, B2, B3, B4, B5, B6, B7, PRODUCTS, WEIGHT, OUT, sources, eps,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A task is BLOCK channels of a row."""
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    place = tl.arange(0, _SIDE)
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        row, column = task // blocks, task % blocks * BLOCK + tl.arange(0, BLOCK)
        table, exists = PRODUCTS + row * (_SIDE * _SIDE), place < sources
        at, inside = row * WIDTH + column, column < WIDTH
        squares = tl.load(table + (_SIDE - 2) * _SIDE + place, exists, 1.0)
        scores = tl.load(table + (_SIDE - 1) * _SIDE + place, exists, -1e30) * tl.rsqrt(squares * (1 / WIDTH) + eps)
        shares = tl.exp(scores - tl.max(scores))
        shares /= tl.sum(shares)
        pairs = (place[:, None] < sources) & (place[None, :] < sources)
        products = tl.load(table + place[:, None] * _SIDE + place[None, :], pairs, 0.0)
        size = tl.abs(tl.sum(tl.sum(products * shares[None, :], 1) * shares, 0, keep_dims=True))  # the mixture's square
        shares *= tl.rsqrt(size * (1 / WIDTH) + eps)

        mixture = _summed(STREAM, UPDATE, SUMMED, at, inside)
        if UPDATE is not None:
            tl.store(SUMMED + at, mixture.to(SUMMED.dtype.element_ty), inside)
        mixture *= tl.sum(tl.where(place.to(tl.float32) == 0, shares, 0.0))
        for index in range(1, sources):
            source = tl.load(slot(index - 1, B0, B1, B2, B3, B4, B5, B6, B7) + at, inside, 0.0).to(tl.float32)
            mixture += source * tl.sum(tl.where(place.to(tl.float32) == index, shares, 0.0))
        mixture *= tl.load(WEIGHT + column, inside, 0.0).to(tl.float32)
        tl.store(OUT + at, mixture.to(OUT.dtype.element_ty), inside)


def residual_mix(
    stream: Tensor,
    update: Tensor | None,
    bank: list[Tensor],
    score_norm: Tensor | None,
    score_proj: Tensor | None,
    weight: Tensor,
    eps: float,
) -> tuple[Tensor, Tensor]:
    width, sources, summed = stream.shape[-1], len(bank) + 1, stream
    rows, block = stream.numel() // width, target.extent(cdiv(width, 16) * 16)
    if score_norm is None or rows > _FEW_ROWS or len(bank) <= _FEW_BANKED:
        arguments = stream, update, bank, score_norm, score_proj, weight, eps
        return launch_mix(_residual_mix, lambda *_: target.mix_tiles(block, rows), *arguments)
    require_float(stream)
    if update is not None:
        update = update.contiguous()
        summed = stream.new_empty(stream.shape, dtype=torch.promote_types(stream.dtype, update.dtype))
    out, products = empty_like(summed), stream.new_empty(rows, _SIDE.value**2, dtype=torch.float32)
    shared = stream.contiguous(), update, summed, *bank_slots(bank, width), products
    launch(
        _source_products, rows * sources * (sources // 2 + 2), *shared, score_norm, score_proj, sources, width, block
    )
    launch(_mix_parts, rows * cdiv(width, _PART), *shared, weight, out, sources, eps, width, _PART)
    return summed, out
