"""One token through slices of experts, without the matrix units.

A slice is so small that launches and latency outweigh arithmetic. So there are two launches, which read the token as
it is and end with the weighted sum, and each has all of its loads under way at once.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from ..common.activations import situ
from ..common.addresses import entry_of
from ..common.decoding import repeat_columns, scale_values
from ..common.launch import block_for, cdiv, launch
from . import target


@triton.jit
def _products(
    X, CODES, SCALES, first, row, exists, WORDS: tl.constexpr, DEPTH: tl.constexpr, CODING: tl.constexpr
):  # fmt: skip
    """For DEPTH words of eight codes in each row, their products with X, [rows, DEPTH]."""
    word, group, place = first + tl.arange(0, DEPTH), first // 4 + tl.arange(0, DEPTH // 4), tl.arange(0, 8)
    codes = tl.load(CODES + row * WORDS + word[None, :], exists & (word[None, :] < WORDS), 0)[:, :, None]
    scales = tl.load(SCALES + row * (WORDS // 4) + group[None, :], exists & (group[None, :] < WORDS // 4), 0)
    x = tl.load(X + word[:, None] * 8 + place[None, :], word[:, None] < WORDS, 0.0).to(tl.float32)[None, :, :]
    if CODING == "e2m1":  # a code's bits become the sign and the lowest normal numbers: its value times 2^-126
        values = ((codes << (28 - 4 * place)[None, None, :] >> 6) & -0x7E400000).to(tl.float32, bitcast=True)
        sums = tl.sum(values * (x * 2.0**90), 2) * 2.0**36
    else:
        sums = tl.sum((((codes >> (4 * place)[None, None, :]) & 15) - 8).to(tl.float32) * x, 2)
    return sums * repeat_columns(scale_values(scales), 4)


@triton.jit(do_not_specialize=["tasks", "held"])
def _activate(
    tasks, X, CODES, SCALES, TABLE, EXPERTS, OUT, held, table_stride,
    WIDTH: tl.constexpr, INNER: tl.constexpr, CODING: tl.constexpr,
    BETA: tl.constexpr, LINEAR_BETA: tl.constexpr, APPROXIMATE: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A task is ROWS channels of one choice."""
    pair, first = tl.program_id(0) // (INNER // ROWS), tl.program_id(0) % (INNER // ROWS) * ROWS
    expert, lane = tl.load(EXPERTS + pair), tl.arange(0, 2 * ROWS)
    row = (first + lane // 2 + lane % 2 * INNER)[:, None]
    exists, expert = row < tl.where(expert < held, 2 * INNER, 0), tl.minimum(expert, held - 1)
    codes = entry_of(CODES, TABLE, table_stride, expert, 0, 2 * INNER * WIDTH // 8)
    scales = entry_of(SCALES, TABLE, table_stride, expert, 1, 2 * INNER * WIDTH // 32)
    total = tl.zeros((2 * ROWS, DEPTH), tl.float32)
    for word in tl.static_range(0, WIDTH // 8, DEPTH):
        total += _products(X, codes, scales, word, row, exists, WIDTH // 8, DEPTH, CODING)
    gate, up = tl.split(tl.reshape(tl.sum(total, 1), (ROWS, 2)))
    hidden = situ(gate, up, BETA, LINEAR_BETA, APPROXIMATE)
    tl.store(OUT + pair * INNER + first + tl.arange(0, ROWS), hidden.to(OUT.dtype.element_ty))


@triton.jit(do_not_specialize=["tasks", "held"])
def _project_and_sum(
    tasks, HIDDEN, CODES, SCALES, TABLE, EXPERTS, WEIGHTS, OUT, held, table_stride,
    WIDTH: tl.constexpr, INNER: tl.constexpr, TOP_K: tl.constexpr, CODING: tl.constexpr,
    ROWS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A task is ROWS outputs of all choices."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    total = tl.zeros((ROWS, DEPTH), tl.float32)
    for pair in tl.static_range(TOP_K):
        expert = tl.load(EXPERTS + pair)
        exists, expert = row[:, None] < tl.where(expert < held, WIDTH, 0), tl.minimum(expert, held - 1)
        codes = entry_of(CODES, TABLE, table_stride, expert, 2, WIDTH * INNER // 8)
        scales = entry_of(SCALES, TABLE, table_stride, expert, 3, WIDTH * INNER // 32)
        terms = _products(HIDDEN + pair * INNER, codes, scales, 0, row[:, None], exists, INNER // 8, DEPTH, CODING)
        total += terms * tl.load(WEIGHTS + pair).to(tl.float32)
    tl.store(OUT + row, tl.sum(total, 1).to(OUT.dtype.element_ty), row < WIDTH)


def token_experts(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    matrices: list[Tensor],
    table: Tensor | None,
    held: int,
    coding: str,
    activation: dict[str, object],
) -> Tensor:
    """`matrices` have their codes as int32, and with a `table` of addresses give only their shapes and types."""
    width, inner, top_k = x.shape[1], matrices[0].shape[1] // 2, experts.shape[1]
    hidden, out, (first, second) = x.new_empty(top_k, inner), x.new_empty(1, width), target.token_tiles()
    where = table, experts
    sizes = held, 0 if table is None else table.stride(0), width, inner
    launch(
        _activate, top_k * inner // first["ROWS"], x.contiguous(), *matrices[:2], *where, hidden, *sizes, coding,
        **activation, **first,
    )  # fmt: skip
    launch(
        _project_and_sum, cdiv(width, second["ROWS"]), hidden, *matrices[2:], *where, weights.contiguous(), out, *sizes,
        top_k, coding, DEPTH=block_for(inner // 8, 4), **second,
    )  # fmt: skip
    return out
