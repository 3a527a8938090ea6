"""MXFP4 and INT4 weights on the vector cores: their codes as floats, and whole matrices expanded for the cube.

A kernel that unpacks and then calls `tl.dot` sends each tile through global memory, waits for the other kind of core,
and leaves half of the vector cores idle. Codes stay in int16 until they are floats, since an instruction's time is its
bytes. A word has four codes, and eight words share a scale.
"""

from __future__ import annotations

from functools import cache
from math import gcd
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.decoding import repeat_columns, scale_values
from ..common.launch import cdiv, launch
from . import target

_START = 4096  # words that could be done in the time that a tile's instructions take to start
_EXPANDED_WORDS = 4608  # the most in a tile


class Tiling(NamedTuple):
    """How a matrix is cut, as a kernel's last constants. A line is `fold` rows, and a tile is whole lines."""

    outputs: int
    words: int  # of a row
    fold: int
    lines: int  # of a tile
    depth: int  # the words of a line, or in the interpreter the power of two that covers them

    @property
    def tiles(self) -> int:
        return cdiv(self.outputs, self.fold * self.lines)


@cache
def tiling(outputs: int, words: int, most: int, matrices: int, cores: int) -> Tiling:
    """Chooses tiles of at most `most` words, with which the busiest of the `cores` finishes the `matrices` soonest.

    Short rows are folded into lines that fill an instruction's 128 lanes.
    """
    fold = gcd(128 // gcd(words, 128), outputs)
    fold = fold if target.has_any_extent() and fold * words <= most else 1
    depth, height = target.extent(fold * words), outputs // fold
    sizes = [lines for lines in range(1, min(height, max(1, most // depth)) + 1) if lines == target.extent(lines)]
    sizes = [lines for lines in sizes if 2 * lines * depth >= _START] or sizes[-1:]  # a step may have many rows
    lines = min(sizes, key=lambda lines: cdiv(matrices * cdiv(height, lines), cores) * (lines * depth + _START))
    return Tiling(outputs, words, fold, lines, depth)


@triton.jit
def first_row(tile, OUTPUTS: tl.constexpr, ROWS: tl.constexpr):
    """Gives a tile's first row. The last tile overlaps the one before, with the same values, so none needs a mask."""
    return tl.minimum(tile * ROWS, OUTPUTS - ROWS)


@triton.jit
def read_lines(START, LINES: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr):
    """Loads [LINES, DEPTH] from lines of WIDTH that follow one another."""
    column = tl.arange(0, DEPTH)[None, :]
    at = START + tl.arange(0, LINES)[:, None] * WIDTH + column
    return tl.load(at) if WIDTH == DEPTH else tl.load(at, column < WIDTH, 0)


@triton.jit
def plane_values(words, PLANE: tl.constexpr, CODING: tl.constexpr, DTYPE: tl.constexpr):
    """Gives the value of one code of each word. E2M1 comes out 2^14 times too small."""
    if CODING == "int4":
        low = words >> 4 * PLANE if PLANE else words
        return ((low & 15).to(tl.float16) - 8).to(DTYPE)
    else:  # its bits become a float16's sign, lowest two of the exponent, and highest of the mantissa
        top = words << 12 - 4 * PLANE if PLANE < 3 else words
        return ((top >> 3) & -0x7200).to(tl.float16, bitcast=True).to(DTYPE)


@triton.jit(do_not_specialize=["tasks"])
def _expand(
    tasks, CODES, SCALES, EXPERTS, OUT, CODING: tl.constexpr,
    OUTPUTS: tl.constexpr, WORDS: tl.constexpr, FOLD: tl.constexpr, LINES: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A task is a tile of one of the listed EXPERTS."""
    rows: tl.constexpr = FOLD * LINES
    tiles: tl.constexpr = (OUTPUTS + rows - 1) // rows
    row, word = tl.arange(0, rows)[:, None], tl.arange(0, DEPTH // FOLD)[None, :]
    inside = word < WORDS if FOLD * WORDS < DEPTH else None
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        entry, first = task // tiles, first_row(task % tiles, OUTPUTS, rows)
        source = tl.cast(tl.load(EXPERTS + entry), tl.int64) * OUTPUTS + first
        words = read_lines(CODES + source * WORDS, LINES, FOLD * WORDS, DEPTH)
        factors = scale_values(read_lines(SCALES + source * (WORDS // 8), LINES, FOLD * WORDS // 8, DEPTH // 8))
        factors = factors * 2.0**14 if CODING == "e2m1" else factors
        # Without the casts, the compiler merges the repeat into each product, which then uses 8 lanes of 64.
        factors = repeat_columns(factors.to(tl.int32, bitcast=True), 8).to(tl.float32, bitcast=True)
        out = OUT + (tl.cast(entry, tl.int64) * OUTPUTS + first) * (4 * WORDS) + row * (4 * WORDS) + word
        for plane in tl.static_range(4):
            weights = (plane_values(words, plane, CODING, tl.float32) * factors).to(OUT.dtype.element_ty)
            tl.store(out + plane * WORDS, tl.reshape(weights, out.shape), inside)


def expanded(experts: Tensor, codes: Tensor, scales: Tensor, coding: str, dtype: torch.dtype) -> Tensor:
    """Gives the matrices of `experts`, [experts, outputs, inputs], with the inputs in four planes."""
    words = codes.view(torch.int16)
    cut = tiling(*words.shape[1:], _EXPANDED_WORDS, 8, target.cores(codes, cube=False))
    out = torch.empty(len(experts), cut.outputs, 4 * cut.words, dtype=dtype, device=codes.device)
    launch(_expand, len(experts) * cut.tiles, words, scales, experts, out, coding, *cut)
    return out
