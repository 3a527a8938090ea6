"""One token through slices of experts, without the matrix units.

A slice is so small that launches and latency outweigh arithmetic. So there are two launches, which read the token as
it is and end with the weighted sum, and each has all of its loads under way at once. Where experts may be in host
memory, the first also copies their down matrices, which the second reads in pieces too short for the link.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from ..common.activations import situ
from ..common.addresses import entry_of, for_down
from ..common.decoding import scale_values
from ..common.launch import block_for, cdiv, launch
from . import target
from .primitives import in_both_halves


@triton.jit
def _products(X, CODES, SCALES, row, exists, first, WORDS: tl.constexpr, DEPTH: tl.constexpr, CODING: tl.constexpr):
    """Gives the products of DEPTH words of eight codes in each row, by group of 32: [choices, rows, DEPTH / 4].

    The pointers are scalars or [choices, 1, 1], and `row` is [1, rows, 1].
    """
    word, group = first + tl.arange(0, DEPTH)[None, None, :], first // 4 + tl.arange(0, DEPTH // 4)[None, None, :]
    place = tl.arange(0, 8)[None, None, None, :]
    codes = tl.load(CODES + row * WORDS + word, exists & (word < WORDS), 0)[:, :, :, None]
    scales = tl.load(SCALES + row * (WORDS // 4) + group, exists & (group < WORDS // 4), 0)
    x = tl.load((X + word * 8)[:, :, :, None] + place, word[:, :, :, None] < WORDS, 0.0).to(tl.float32)
    if CODING == "e2m1":  # a code's bits become the sign and the lowest normal numbers: its value times 2^-126
        values = ((codes << (28 - 4 * place) >> 6) & -0x7E400000).to(tl.float32, bitcast=True)
        sums = tl.sum(values * (x * 2.0**90), 3) * 2.0**36
    else:
        sums = tl.sum((((codes >> 4 * place) & 15) - 8).to(tl.float32) * x, 3)
    return tl.sum(tl.reshape(sums, (sums.shape[0], sums.shape[1], DEPTH // 4, 4)), 3) * scale_values(scales)


@triton.jit
def _two_outputs(X, CODES, SCALES, row, exists, WORDS: tl.constexpr, DEPTH: tl.constexpr):
    """Gives whole rows' products for "int4_rows", whose words have four inputs of two outputs: [choices, rows, 2]."""
    place, even, odd = tl.arange(0, 4)[None, None, None, :], 0.0, 0.0
    scales = tl.load(SCALES + 2 * row + tl.arange(0, 2)[None, None, :], exists, 0.0).to(tl.float32)
    for first in tl.static_range(0, WORDS, DEPTH):
        word = first + tl.arange(0, DEPTH)[None, None, :]
        codes = tl.load(CODES + row * WORDS + word, exists & (word < WORDS), 0)[:, :, :, None]
        x = tl.load((X + word * 4)[:, :, :, None] + place, word[:, :, :, None] < WORDS, 0.0).to(tl.float32)
        even += tl.sum((codes << (28 - 8 * place) >> 28).to(tl.float32) * x, 3)
        odd += tl.sum((codes << (24 - 8 * place) >> 28).to(tl.float32) * x, 3)
    return tl.sum(tl.join(even, odd), 2) * scales


@triton.jit
def _copy_part(COPIES, source, pair, part, exists, SIZE: tl.constexpr, PARTS: tl.constexpr):
    size: tl.constexpr = (SIZE + PARTS - 1) // PARTS
    at = tl.arange(0, triton.next_power_of_2(size))
    inside, at = at < tl.where(exists, size, 0), part * size + at
    if SIZE % PARTS:
        inside &= at < SIZE
    tl.store(COPIES + pair * SIZE + at, tl.load(source + at, inside), inside)


@triton.jit(do_not_specialize=["tasks", "held"])
def _activate(
    tasks, X, CODES, SCALES, DOWN, DOWN_SCALES, TABLE, DOWN_TABLE, EXPERTS, OUT, held, table_stride,
    WIDTH: tl.constexpr, INNER: tl.constexpr, CODING: tl.constexpr, DOWN_GROUPS: tl.constexpr,
    BETA: tl.constexpr, LINEAR_BETA: tl.constexpr, APPROXIMATE: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A task is ROWS channels of one choice. With a TABLE, as many tasks more fill DOWN and DOWN_SCALES."""
    parts: tl.constexpr = INNER // ROWS
    task = tl.program_id(0) if TABLE is None else tl.program_id(0) // 2
    pair, first = task // parts, task % parts * ROWS
    expert = tl.load(EXPERTS + pair)
    used, expert = expert < held, tl.minimum(expert, held - 1)
    if TABLE is not None and tl.program_id(0) % 2 == 1:
        down = entry_of(DOWN, DOWN_TABLE, table_stride, expert, 0, 0)
        down_scales = entry_of(DOWN_SCALES, DOWN_TABLE, table_stride, expert, 1, 0)
        _copy_part(DOWN, down, pair, task % parts, used, WIDTH * INNER // 8, parts)
        _copy_part(DOWN_SCALES, down_scales, pair, task % parts, used, WIDTH * DOWN_GROUPS, parts)
        return
    codes = entry_of(CODES, TABLE, table_stride, expert, 0, 2 * INNER * WIDTH // 8)
    scales = entry_of(SCALES, TABLE, table_stride, expert, 1, 2 * INNER * (1 if CODING == "int4_rows" else WIDTH // 32))
    if CODING == "int4_rows":
        row = in_both_halves(first // 2 + tl.arange(0, ROWS // 2), INNER // 2)[None, :, :]
        total = _two_outputs(X, codes, scales, row, row < tl.where(used, INNER, 0), WIDTH // 4, DEPTH)
        gate, up = tl.split(tl.trans(tl.reshape(total, (2, ROWS))))
    else:
        lane = tl.arange(0, 2 * ROWS)
        row = (first + lane // 2 + lane % 2 * INNER)[None, :, None]
        exists = row < tl.where(used, 2 * INNER, 0)
        total = tl.zeros((1, 2 * ROWS, DEPTH // 4), tl.float32)
        for word in tl.static_range(0, WIDTH // 8, DEPTH):
            total += _products(X, codes, scales, row, exists, word, WIDTH // 8, DEPTH, CODING)
        gate, up = tl.split(tl.reshape(tl.sum(total, 2), (ROWS, 2)))
    hidden = situ(gate, up, BETA, LINEAR_BETA, APPROXIMATE)
    tl.store(OUT + pair * INNER + first + tl.arange(0, ROWS), hidden.to(OUT.dtype.element_ty))


@triton.jit(do_not_specialize=["tasks", "held"])
def _project_and_sum(
    tasks, HIDDEN, CODES, SCALES, EXPERTS, WEIGHTS, OUT, held,
    WIDTH: tl.constexpr, INNER: tl.constexpr, TOP_K: tl.constexpr, CODING: tl.constexpr, COPIED: tl.constexpr,
    GROUPS: tl.constexpr, SLOTS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A task is ROWS outputs of all choices."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    slot = tl.arange(0, SLOTS)
    pair = tl.minimum(slot, TOP_K - 1)
    expert, weights = tl.load(EXPERTS + pair), tl.load(WEIGHTS + pair).to(tl.float32)[:, None]
    outputs = tl.where((expert < held) & (slot < TOP_K), WIDTH, 0)[:, None, None]
    entry = (pair if COPIED else tl.minimum(expert, held - 1)).to(tl.int64)[:, None, None]
    codes, scales = CODES + entry * (WIDTH * INNER // 8), SCALES + entry * (WIDTH * GROUPS)
    hidden = HIDDEN + pair[:, None, None] * INNER
    if CODING == "int4_rows":
        at = tl.program_id(0) * (ROWS // 2) + tl.arange(0, ROWS // 2)[None, :, None]
        terms = _two_outputs(hidden, codes, scales, at, 2 * at < outputs, INNER // 4, 2 * DEPTH)
        terms = tl.reshape(terms, (SLOTS, ROWS))
    else:
        at = row[None, :, None]
        terms = tl.sum(_products(hidden, codes, scales, at, at < outputs, 0, INNER // 8, DEPTH, CODING), 2)
    tl.store(OUT + row, tl.sum(terms * weights, 0).to(OUT.dtype.element_ty), row < WIDTH)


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
    (_, width, groups), inner, top_k = matrices[3].shape, matrices[1].shape[1] // 2, experts.shape[1]
    hidden, out, (first, second) = x.new_empty(top_k, inner), x.new_empty(1, width), target.token_tiles()
    copies, stride = table is not None, 0 if table is None else table.stride(0)
    down = [matrix.new_empty(top_k, *matrix.shape[1:]) if copies else matrix for matrix in matrices[2:]]
    launch(
        _activate, (1 + copies) * top_k * inner // first["ROWS"], x.contiguous(), *matrices[:2], *down,
        table, for_down(table), experts, hidden, held, stride, width, inner, coding, groups, **activation, **first,
    )  # fmt: skip
    launch(
        _project_and_sum, cdiv(width, second["ROWS"]), hidden, *down, experts, weights.contiguous(), out, held,
        width, inner, top_k, coding, copies, groups, block_for(top_k, 1), DEPTH=block_for(inner // 8, 4), **second,
    )  # fmt: skip
    return out
