"""A step's routed experts on the vector cores, where each pair of a token and an expert reads that expert's codes.

For bfloat16 inputs the four products of a word, and their sum, are in float16, which has twice the lanes. Each row of
inputs is first scaled to the top of its range. All later sums are in float32.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.activations import situ, situ_constants
from ..common.addresses import entry_of, for_down
from ..common.decoding import scale_values
from ..common.launch import as_rows, empty_like, launch, require
from . import target
from .four_bit import first_row, plane_values, read_lines, tiling

_WORDS = {torch.float16: 12288, torch.float32: 4608}  # the most in a tile
_NO_GLU = {"BETA": None, "LINEAR_BETA": None, "APPROXIMATE": False}


@triton.jit(do_not_specialize=["tasks", "held"])
def _scale_rows(
    tasks, X, WEIGHTS, EXPERTS, PLANES, FACTORS, held, stride, CODING: tl.constexpr,
    WORDS: tl.constexpr, FOLD: tl.constexpr, BLOCK: tl.constexpr,
    BETA: tl.constexpr, LINEAR_BETA: tl.constexpr, APPROXIMATE: tl.constexpr,
):  # fmt: skip
    """A task is a row: its four planes, each FOLD times over, and the factor that its products need.

    With WEIGHTS, the row is a pair's: the activation of X's two halves, with its weight in the factor. That of a pair
    beyond the `held` experts was never written, and is left out.
    """
    top: tl.constexpr = 2.0**15 if CODING == "e2m1" else 2.0**10  # the sum of four products stays within float16
    word = tl.arange(0, BLOCK)
    for row in range(tl.program_id(0), tasks, tl.num_programs(0)):
        if True if WEIGHTS is None else tl.load(EXPERTS + row) < held:
            start = X + tl.cast(row, tl.int64) * stride
            x = read_lines(start, 1, 4 * WORDS, 4 * BLOCK).to(tl.float32)
            factor = (2.0**14 if CODING == "e2m1" else 1.0) / top
            if WEIGHTS is not None:
                x = situ(x, read_lines(start + 4 * WORDS, 1, 4 * WORDS, 4 * BLOCK), BETA, LINEAR_BETA, APPROXIMATE)
                factor *= tl.load(WEIGHTS + row).to(tl.float32)
            peak = tl.max(tl.abs(x), 1) + 1e-33
            tl.store(FACTORS + row + tl.arange(0, 1), peak * factor)
            even, odd = tl.split(tl.reshape((x * (top / peak)[:, None]).to(PLANES.dtype.element_ty), (2 * BLOCK, 2)))
            first, third = tl.split(tl.reshape(even, (BLOCK, 2)))
            second, fourth = tl.split(tl.reshape(odd, (BLOCK, 2)))
            for copy in range(FOLD):
                out, inside = PLANES + (row * 4 * FOLD + copy) * WORDS + word, word < WORDS
                tl.store(out, first, inside)
                tl.store(out + FOLD * WORDS, second, inside)
                tl.store(out + 2 * FOLD * WORDS, third, inside)
                tl.store(out + 3 * FOLD * WORDS, fourth, inside)


@triton.jit
def _row_sums(groups, FOLD: tl.constexpr):
    """Sums each of a line's FOLD rows. A reshape into rows of under 32 bytes would move each value by itself."""
    if FOLD == 1:
        return tl.sum(groups, 1)
    else:
        row = tl.floor((tl.arange(0, groups.shape[1]).to(tl.float32) + 0.5) * (FOLD / groups.shape[1]))
        own = tl.where(row[None, :] == tl.arange(0, FOLD).to(tl.float32)[:, None], 1.0, 0.0)
        return tl.ravel(tl.sum(groups[:, None, :] * own[None, :, :], 2))


@triton.jit
def _group_sums(
    PLANES, CODES, SCALES, CODING: tl.constexpr, SPAN: tl.constexpr, LINES: tl.constexpr, DEPTH: tl.constexpr
):  # fmt: skip
    """Gives the scaled sum of each group's products, for LINES lines of SPAN words."""
    words = read_lines(CODES, LINES, SPAN, DEPTH)
    if SPAN == DEPTH:  # as one run, which needs no padding
        scales = tl.load(SCALES + tl.arange(0, LINES * DEPTH // 8))
    else:
        scales = tl.ravel(read_lines(SCALES, LINES, SPAN // 8, DEPTH // 8))
    for plane in tl.static_range(4):
        x = read_lines(PLANES + plane * SPAN, 1, SPAN, DEPTH)
        products = plane_values(words, plane, CODING, x.dtype) * x
        sums = sums + products if plane else products  # noqa: F821
    return tl.sum(tl.reshape(sums.to(tl.float32), (LINES * DEPTH // 8, 8)), 1) * scale_values(scales)


@triton.jit(do_not_specialize=["tasks", "held"])
def _row_products(
    tasks, PLANES, FACTORS, CODES, SCALES, TABLE, EXPERTS, OUT, held, table_stride,
    SHARING: tl.constexpr, TERMS: tl.constexpr, CODING: tl.constexpr,
    OUTPUTS: tl.constexpr, WORDS: tl.constexpr, FOLD: tl.constexpr, LINES: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A task is a tile of outputs, summed over TERMS pairs. Pairs beyond the `held` experts add nothing.

    SHARING pairs read the same row of inputs. If those are several, such a pair's own row stays unwritten.
    """
    rows: tl.constexpr = FOLD * LINES
    tiles: tl.constexpr = (OUTPUTS + rows - 1) // rows
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        result, first = task // tiles, first_row(task % tiles, OUTPUTS, rows)
        if True if SHARING == 1 else tl.load(EXPERTS + result) < held:
            total = tl.zeros((LINES * DEPTH // 8,), tl.float32)
            for term in range(TERMS):
                pair = result * TERMS + term
                expert, source = tl.load(EXPERTS + pair), pair // SHARING
                if True if SHARING > 1 else expert < held:
                    codes = entry_of(CODES, TABLE, table_stride, expert, 0, OUTPUTS * WORDS) + first * WORDS
                    scales = entry_of(SCALES, TABLE, table_stride, expert, 1, OUTPUTS * WORDS // 8)
                    planes, scales = PLANES + source * (4 * FOLD * WORDS), scales + first * (WORDS // 8)
                    sums = _group_sums(planes, codes, scales, CODING, FOLD * WORDS, LINES, DEPTH)
                    total += sums * tl.load(FACTORS + source)
            out = _row_sums(tl.reshape(total, (LINES, DEPTH // 8)), FOLD)
            tl.store(OUT + result * OUTPUTS + first + tl.arange(0, rows), out.to(OUT.dtype.element_ty))


def _products(
    x: Tensor,
    weights: Tensor | None,
    glu: dict[str, object],
    experts: Tensor,  # int32 [tokens, top_k]
    codes: Tensor,
    scales: Tensor,
    table: Tensor | None,
    coding: str,
    dtype: torch.dtype,  # of the model
    out: Tensor,
) -> Tensor:
    """Fills `out` with the products. `out` and `x` each have a row for every pair, or for every token."""
    held, stride = (len(codes), 0) if table is None else (len(table) - 1, table.stride(0))
    words, dtype = codes.view(torch.int16), torch.float16 if dtype == torch.bfloat16 else torch.float32
    sharing, terms = experts.numel() // len(x), experts.numel() // len(out)
    cut = tiling(*words.shape[1:], _WORDS[dtype], sharing, target.cores(x, cube=False))
    planes = x.new_empty(len(x), 4, cut.fold * cut.words, dtype=dtype)
    factors = x.new_empty(len(x), dtype=torch.float32)
    launch(
        _scale_rows, len(x), x, weights, experts, planes, factors, held, x.stride(0), coding, cut.words, cut.fold,
        cut.depth // cut.fold, **glu,
    )  # fmt: skip
    launch(
        _row_products, len(out) * cut.tiles, planes, factors, words, scales, table, experts, out, held, stride,
        sharing, terms, coding, *cut,
    )  # fmt: skip
    return out


def row_products(x: Tensor, experts: Tensor, codes: Tensor, scales: Tensor, coding: str) -> Tensor:
    """Multiplies each row by the matrix of its own entry in the int32 `experts`."""
    out = x.new_empty(len(x), codes.shape[1])
    return _products(as_rows(x), None, _NO_GLU, experts, codes, scales, None, coding, x.dtype, out)


def takes_widths(width: int, inner: int) -> bool:
    """Says whether the on-chip buffer holds a row, and an activation's terms."""
    return max(width, 2 * inner) <= target.WIDEST_ROW


def by_rows(
    x: Tensor, experts: Tensor, weights: Tensor, matrices: list[Tensor], table: Tensor | None, coding: str, *glu: Any
) -> Tensor:
    """Gives the weighted sum of each token's experts. A choice beyond the last expert adds nothing.

    A `table` has the addresses of each expert's four `matrices`, and a last row that stands for no expert.
    """
    require(takes_widths(x.shape[1], matrices[0].shape[1] // 2), "narrower experts")
    experts, both = experts.int().contiguous(), x.new_empty(experts.numel(), matrices[0].shape[1], dtype=torch.float32)
    first, second = (*matrices[:2], table), (*matrices[2:], for_down(table))
    _products(as_rows(x), None, _NO_GLU, experts, *first, coding, x.dtype, both)
    activated = both, weights.contiguous(), situ_constants(x, *glu)
    return _products(*activated, experts, *second, coding, x.dtype, empty_like(x))
