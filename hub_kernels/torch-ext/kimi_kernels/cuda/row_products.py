"""A row through dense matrices. It reads them at the memory's rate with no second launch, where cuBLAS needs one."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.launch import cdiv, launch
from . import target


@triton.jit
def _add_term(total, X, WEIGHT, row, exists, INPUTS: tl.constexpr, DEPTH: tl.constexpr, NIBBLES: tl.constexpr):
    column, start = tl.arange(0, DEPTH)[None, :], WEIGHT + (row // 2 if NIBBLES else row) * INPUTS
    for first in tl.range(0, INPUTS, DEPTH, loop_unroll_factor=min(7, (INPUTS + DEPTH - 1) // DEPTH)):
        inside = column < INPUTS - first if INPUTS % DEPTH else column >= 0
        weights = tl.load(start + first + column, exists & inside, 0, eviction_policy="evict_first")
        if NIBBLES:
            weights = weights.to(tl.int32) << (28 - 4 * (row % 2).to(tl.int32)) >> 28
        total += weights.to(tl.float32) * tl.load(X + first + column, inside, 0.0).to(tl.float32)
    return total


@triton.jit(do_not_specialize=["tasks", "tokens"])
def _row_product(
    tasks, OUT, XS, WEIGHTS, SCALES, tokens,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, NIBBLES: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """A task is ROWS outputs, summed over all the matrices. With `tokens`, neighbours share weights through L2."""
    block, token = tl.program_id(0), 0
    if tokens is not None:
        block, token = block // tokens, block % tokens
    row = block * ROWS + tl.arange(0, ROWS)
    terms, exists = tl.zeros((ROWS, DEPTH), tl.float32), row < OUTPUTS
    for term in tl.static_range(len(INPUTS)):
        x = XS[term] + token * INPUTS[term]
        terms = _add_term(
            terms, x, WEIGHTS[term], row.to(tl.int64)[:, None], exists[:, None], INPUTS[term], DEPTH, NIBBLES
        )
    total = tl.sum(terms, 1)
    if SCALES is not None:
        total *= tl.load(SCALES + row, exists, 0.0).to(tl.float32)
    tl.store(OUT + token * OUTPUTS + row, total.to(OUT.dtype.element_ty), exists)


def row_product(xs: list[Tensor], weights: list[Tensor], dtype: torch.dtype, scales: Tensor | None = None) -> Tensor:
    """Sums each row of `xs` through its matrix, times a scale for each output, giving [rows, outputs].

    A matrix with half as many rows as scales is coded as "int4_rows".
    """
    outputs, inputs = len(weights[0]) if scales is None else scales.numel(), tuple(x.shape[1] for x in weights)
    out, tiles = xs[0].new_empty(len(xs[0]), outputs, dtype=dtype), target.row_tiles(outputs, max(inputs))
    tensors = tuple(x.contiguous() for x in xs), tuple(weight.contiguous() for weight in weights)
    tasks, tokens = len(out) * cdiv(outputs, tiles["ROWS"]), len(out) if len(out) > 1 else None
    launch(_row_product, tasks, out, *tensors, scales, tokens, outputs, inputs, outputs > len(weights[0]), **tiles)
    return out


def linear_sum(x: Tensor, weights: list[Tensor], others: list[Tensor]) -> Tensor:
    if len(x) == 1 and x.dtype != torch.float64:
        return row_product([x, *others], weights, x.dtype)
    out = torch.mm(x, weights[0].T, out=x.new_empty(len(x), len(weights[0])))  # which autocast leaves alone
    for rows, weight in zip(others, weights[1:]):
        out.addmm_(rows, weight.T)
    return out
