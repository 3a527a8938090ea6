"""MXFP4 and INT4 weights on the vector cores alone: multiplied with one row, or expanded for the cube.

A kernel that unpacks and then calls `tl.dot` sends each tile through global memory, waits for the other kind of core,
and leaves half of the vector cores idle. Codes stay in int16 until they are floats, since a call's time is its bytes.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.addresses import entry_of
from ..common.decoding import repeat_columns, scale_values
from ..common.launch import block_for, cdiv, launch, to_planes

_WORDS = 4096  # of four codes, in a tile


@triton.jit
def _plane(words, PLANE: tl.constexpr, CODING: tl.constexpr):
    """One code of each word, in float32. E2M1 comes out 2^14 times too small."""
    if CODING == "int4":
        low = words >> 4 * PLANE if PLANE else words
        return ((low & 15) - 8).to(tl.float32)
    else:  # its bits become a float16's sign, lowest two of the exponent, and highest of the mantissa
        top = words << 12 - 4 * PLANE if PLANE < 3 else words
        return ((top >> 3) & -0x7200).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _tile(
    CODES, SCALES, first_row, step, OUTPUTS_LEFT,
    WORDS: tl.constexpr, RAGGED: tl.constexpr, CODING: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """[ROWS, DEPTH] words of rows of WORDS, and what each one's `_plane`s must be multiplied by."""
    row, word, group = tl.arange(0, ROWS)[:, None], tl.arange(0, DEPTH)[None, :], tl.arange(0, DEPTH // 8)[None, :]
    codes = CODES + first_row * WORDS + step * DEPTH + row * WORDS + word
    scales = SCALES + first_row * (WORDS // 8) + step * (DEPTH // 8) + row * (WORDS // 8) + group
    if RAGGED:
        words = tl.load(codes, (row < OUTPUTS_LEFT) & (word < WORDS - step * DEPTH), 0)
        factors = tl.load(scales, (row < OUTPUTS_LEFT) & (group < WORDS // 8 - step * (DEPTH // 8)), 0)
    else:
        words, factors = tl.load(codes), tl.load(scales)
    return words, scale_values(factors)


@triton.jit(do_not_specialize=["tasks", "held"])
def _row_products(
    tasks, X, CODES, SCALES, TABLE, EXPERTS, OUT, held, table_stride,
    SHARING: tl.constexpr, OUTPUTS: tl.constexpr, WORDS: tl.constexpr, RAGGED: tl.constexpr, CODING: tl.constexpr,
    ROWS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A task is ROWS outputs of one pair. SHARING pairs read the same row of X, which is float32 in plane order."""
    blocks: tl.constexpr = (OUTPUTS + ROWS - 1) // ROWS
    word = tl.arange(0, DEPTH)
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        pair, first = task // blocks, task % blocks * ROWS
        expert = tl.load(EXPERTS + pair)
        if expert < held:
            total = tl.zeros((ROWS, DEPTH), tl.float32)
            codes = entry_of(CODES, TABLE, table_stride, expert, 0, OUTPUTS * WORDS)
            scales = entry_of(SCALES, TABLE, table_stride, expert, 1, OUTPUTS * WORDS // 8)
            for step in range((WORDS + DEPTH - 1) // DEPTH):
                words, factors = _tile(codes, scales, first, step, OUTPUTS - first, WORDS, RAGGED, CODING, ROWS, DEPTH)
                for plane in tl.static_range(4):
                    at = X + (pair // SHARING * 4 + plane) * WORDS + step * DEPTH + word
                    x = tl.load(at, word < WORDS - step * DEPTH, 0.0) if RAGGED else tl.load(at)
                    term = _plane(words, plane, CODING) * x[None, :]
                    sums = sums + term if plane else term  # noqa: F821
                total += sums * repeat_columns(factors, 8)
            out, row = tl.sum(total, 1) * (2.0**14 if CODING == "e2m1" else 1.0), tl.arange(0, ROWS)
            tl.store(OUT + pair * OUTPUTS + first + row, out.to(OUT.dtype.element_ty), row < OUTPUTS - first)


@triton.jit(do_not_specialize=["tasks"])
def _expand(
    tasks, CODES, SCALES, EXPERTS, OUT,
    OUTPUTS: tl.constexpr, WORDS: tl.constexpr, RAGGED: tl.constexpr, CODING: tl.constexpr,
    ROWS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A task is ROWS rows of one of the listed EXPERTS."""
    blocks: tl.constexpr = (OUTPUTS + ROWS - 1) // ROWS
    row, word = tl.arange(0, ROWS)[:, None], tl.arange(0, DEPTH)[None, :]
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        entry, first = task // blocks, task % blocks * ROWS
        source = tl.cast(tl.load(EXPERTS + entry), tl.int64) * OUTPUTS + first
        out = OUT + (tl.cast(entry, tl.int64) * OUTPUTS + first) * (4 * WORDS) + row * (4 * WORDS) + word
        for step in range((WORDS + DEPTH - 1) // DEPTH):
            words, factors = _tile(CODES, SCALES, source, step, OUTPUTS - first, WORDS, RAGGED, CODING, ROWS, DEPTH)
            factors = repeat_columns(factors * 2.0**14 if CODING == "e2m1" else factors, 8)
            inside = (row < OUTPUTS - first) & (word < WORDS - step * DEPTH) if RAGGED else None
            for plane in tl.static_range(4):
                weights = (_plane(words, plane, CODING) * factors).to(OUT.dtype.element_ty)
                tl.store(out + plane * WORDS + step * DEPTH, weights, inside)


def _constants(words: Tensor, coding: str) -> tuple[int, tuple[object, ...]]:
    """The tasks for one matrix, and the constants that both kernels end with."""
    outputs, width = words.shape[1:]
    depth = min(block_for(width), 128)
    rows = min(block_for(outputs), _WORDS // depth)
    return cdiv(outputs, rows), (outputs, width, bool(outputs % rows or width % depth), coding, rows, depth)


def row_products(
    x: Tensor, experts: Tensor, codes: Tensor, scales: Tensor, coding: str, table: Tensor | None, held: int
) -> Tensor:
    """[pairs, outputs], from a row for each token or each pair. Pairs beyond the `held` experts stay unwritten.

    The first two columns of a `table` have the addresses of each expert's codes and scales.
    """
    words, pairs = codes.view(torch.int16), experts.numel()
    (blocks, constants), out = _constants(words, coding), x.new_empty(pairs, codes.shape[1])
    launch(
        _row_products, pairs * blocks, to_planes(x.float(), 4), words, scales, table, experts, out, held,
        0 if table is None else table.stride(0), pairs // len(x), *constants,
    )  # fmt: skip
    return out


def expanded(experts: Tensor, codes: Tensor, scales: Tensor, coding: str, dtype: torch.dtype) -> Tensor:
    """The matrices of `experts`, [experts, outputs, inputs], with the inputs in four planes."""
    words = codes.view(torch.int16)
    blocks, constants = _constants(words, coding)
    out = torch.empty(len(experts), words.shape[1], 4 * words.shape[2], dtype=dtype, device=codes.device)
    launch(_expand, len(experts) * blocks, words, scales, experts, out, *constants)
    return out
