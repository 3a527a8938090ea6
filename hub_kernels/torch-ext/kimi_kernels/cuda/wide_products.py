"""Products with 4-bit experts that each have many rows, in either direction, on Hopper.

The rows are sorted by expert, so the copy engine (TMA) fetches them. Weights are decoded plane by plane within each
group of 32, so an axis that meets their inputs is in *group order*: its first plane, then its second, and so on.
The first matrix writes that order for the second.

Triton's blocks are powers of two, but K3's experts have about 146 rows of a long prompt each. So a tile may have a
second, smaller part, Y beside X, which shares the decoded weights.

Each step has two products. The first is waited for, and the second runs on into the next step. Its weights must be
decoded after the first in the source, or they would overwrite registers that it is still reading: see `finished`.
The compiler keeps that order for the PTX only.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..common.activations import situ
from ..common.decoding import code_values, scale_values
from ..common.launch import block_for, cdiv, launch
from ..common.routing import read_tile
from . import target
from .experts import group_factors, operands, planes, rescale
from .primitives import finished, unpack_plane

SIDE = 128  # of a step's inputs. Both axes of a matrix are multiples of it, and so are a task's RESULTS.
_SIDE, _HALF = tl.constexpr(SIDE), tl.constexpr(SIDE // 2)
_READERS = 4  # of a tile's most rows, and of a half, a quarter and an eighth


@triton.jit
def natural_place(index):
    """Gives the natural place of the element at `index` in group order."""
    return index // 32 * 32 + index % 8 * 4 + index // 8 % 4


@triton.jit
def _weights(codes, factors, DTYPE: tl.constexpr, CODING: tl.constexpr, PTX: tl.constexpr):
    """Decodes two groups of each row, [rows, 64], in group order."""
    w0, w1, w2, w3 = planes(codes, factors, DTYPE, CODING, PTX)
    joined = tl.reshape(tl.join(tl.join(w0, w1), tl.join(w2, w3)), (codes.shape[0], 2, 8, 2, 2))
    return tl.reshape(tl.permute(joined, (0, 1, 4, 3, 2)), (codes.shape[0], _HALF))


@triton.jit
def _left_and_right(x):
    return tl.split(tl.permute(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def _zero_sums(X, Y, RESULTS: tl.constexpr):
    """Gives zeros for the sums of a tile's two parts. A tile with no second part leaves its second sum unused."""
    rest: tl.constexpr = 16 if Y is None else Y.block_shape[0]
    return tl.zeros((RESULTS, tl.constexpr(X.block_shape[0])), tl.float32), tl.zeros((RESULTS, rest), tl.float32)


@triton.jit
def _forward_sum(
    X, Y, CODES, SCALES, start, row, INPUTS: tl.constexpr,
    CODING: tl.constexpr, PTX: tl.constexpr, PACK: tl.constexpr, PRECISION: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    per_load: tl.constexpr = 32 * PACK  # inputs
    codes = CODES + row[:, None] * (INPUTS // 4) + tl.arange(0, _SIDE // 4)[None, :]
    scales = SCALES + row[:, None] * (INPUTS // per_load) + tl.arange(0, _SIDE // per_load)[None, :]
    total, rest = _zero_sums(X, Y, row.shape[0])
    for step in tl.range(0, INPUTS // _SIDE, num_stages=STAGES):
        codes0, codes1 = _left_and_right(tl.load(codes + step * (_SIDE // 4)))
        factors0, factors1 = _left_and_right(group_factors(tl.load(scales + step * (_SIDE // per_load)), PTX))
        x0, x1 = X.load([start, step * _SIDE]), X.load([start, step * _SIDE + _HALF])
        if Y is not None:
            y0 = Y.load([start + X.block_shape[0], step * _SIDE])
            y1 = Y.load([start + X.block_shape[0], step * _SIDE + _HALF])
        w0 = _weights(codes0, factors0, x0.dtype, CODING, PTX)
        if Y is not None:  # first, so that the longer product is the one that runs on
            rest = tl.dot(w0, tl.trans(y0), rest, PRECISION)
        total = tl.dot(w0, tl.trans(x0), total, PRECISION)
        w1 = _weights(codes1, factors1, x0.dtype, CODING, PTX)
        if Y is not None:
            rest = tl.dot(w1, tl.trans(y1), rest, PRECISION)
        total = tl.dot(w1, tl.trans(x1), total, PRECISION)
        if PTX is None:
            total, rest = finished(total), finished(rest)
    return total, rest


@triton.jit
def _transposed_weights(codes, factors, shifts, DTYPE: tl.constexpr, CODING: tl.constexpr, PTX: tl.constexpr):
    """Decodes words [4 groups, 64 outputs, 1, 8] into [SIDE inputs in group order, 64 outputs]."""
    codes = tl.reshape(tl.permute(tl.broadcast_to(codes, (4, _HALF, 4, 8)), (0, 2, 3, 1)), (_SIDE, _HALF))
    if PTX is not None:  # two to an int32, which is wide enough to be fetched ahead
        factors = tl.join(factors.to(tl.int16), (factors >> 16).to(tl.int16))
    factors = tl.reshape(tl.broadcast_to(tl.reshape(factors, (4, 1, _HALF)), (4, 32, _HALF)), (_SIDE, _HALF))
    if PTX is None:
        return (code_values(codes.to(tl.int32) >> shifts, CODING) * factors).to(DTYPE)
    else:
        return unpack_plane(codes, factors, shifts, CODING)


@triton.jit
def _transposed_sum(
    X, Y, CODES, FACTORS, SHIFTS, start, block, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, FIRST: tl.constexpr,
    CODING: tl.constexpr, PTX: tl.constexpr, PACK: tl.constexpr, PRECISION: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    group, output = block * 4 + tl.arange(0, 4), tl.arange(0, _HALF)
    row = natural_place(output) if FIRST else output
    # Four axes, or Triton would not fetch the words ahead.
    codes = CODES + tl.arange(0, 8)[None, None, None, :] + row[None, :, None, None] * (INPUTS // 4)
    codes += group[:, None, None, None] * 8
    factors = FACTORS + group[:, None] * (OUTPUTS // PACK) + tl.arange(0, _HALF // PACK)[None, :]
    # Loaded, because computing them would send the decoded weights through shared memory.
    shifts = tl.load(SHIFTS + tl.arange(0, _SIDE)[:, None] // 8 % 4)
    total, rest = _zero_sums(X, Y, _SIDE)
    for step in tl.range(0, OUTPUTS // _SIDE, num_stages=STAGES):
        k0, k1 = step * _SIDE, step * _SIDE + _HALF
        codes0, codes1 = tl.load(codes + k0 * (INPUTS // 4)), tl.load(codes + k1 * (INPUTS // 4))
        factors0, factors1 = tl.load(factors + k0 // PACK), tl.load(factors + k1 // PACK)
        x0, x1 = X.load([start, k0]), X.load([start, k1])
        if Y is not None:
            y0, y1 = Y.load([start + X.block_shape[0], k0]), Y.load([start + X.block_shape[0], k1])
        w0 = _transposed_weights(codes0, factors0, shifts, x0.dtype, CODING, PTX)
        total = tl.dot(w0, tl.trans(x0), total, PRECISION)
        if Y is not None:
            rest = tl.dot(w0, tl.trans(y0), rest, PRECISION)
        w1 = _transposed_weights(codes1, factors1, shifts, x0.dtype, CODING, PTX)
        total = tl.dot(w1, tl.trans(x1), total, PRECISION)
        if Y is not None:
            rest = tl.dot(w1, tl.trans(y1), rest, PRECISION)
        if PTX is None:
            total, rest = finished(total), finished(rest)
    return total, rest


@triton.jit
def _add_low_rank(total, factor, reduced, present, RANK: tl.constexpr, STRIDE: tl.constexpr, PRECISION: tl.constexpr):
    """`factor` points to a column for `total`'s rows, and `reduced` to one for its columns."""
    step: tl.constexpr = 16 if RANK % 32 else 32
    for first in range(0, RANK, step):
        rank = first + tl.arange(0, step)[None, :]
        left, right = tl.load(factor + rank * STRIDE), tl.load(reduced + rank, present, 0.0)
        total = tl.dot(left, tl.trans(right), total, PRECISION)
    return total


@triton.jit
def _store(
    total, ORDER, REDUCED, FACTOR, OUT, GATE_UP, expert, start, count, block, result,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, FIRST: tl.constexpr, TRANSPOSED: tl.constexpr, RANK: tl.constexpr,
    PRECISION: tl.constexpr, BETA: tl.constexpr, LINEAR_BETA: tl.constexpr, APPROXIMATE: tl.constexpr,
):  # fmt: skip
    """Stores one part of a tile, with its adapter's term and its activation."""
    half: tl.constexpr = total.shape[0] // 2
    pairs: tl.constexpr = total.shape[1]
    written: tl.constexpr = INPUTS if TRANSPOSED else OUTPUTS
    dtype: tl.constexpr = OUT.dtype.element_ty
    member = tl.arange(0, pairs)[:, None]
    place, present = tl.cast(start, tl.int64) + member, member < count
    if RANK:
        factor = FACTOR + tl.cast(expert, tl.int64) * (written * RANK) + result[:, None] * (1 if TRANSPOSED else RANK)
        total = _add_low_rank(
            total, factor, REDUCED + place * RANK, present, RANK, written if TRANSPOSED else 1, PRECISION
        )

    if FIRST and not TRANSPOSED:
        gate, up = tl.split(
            tl.reshape(tl.permute(tl.reshape(total, (half // 8, 2, 8, pairs)), (3, 0, 2, 1)), (pairs, half, 2))
        )
        column = block * half + tl.arange(0, half)[None, :]
        if GATE_UP is not None:
            tl.store(GATE_UP + place * OUTPUTS + column, gate.to(dtype), present)
            tl.store(GATE_UP + place * OUTPUTS + OUTPUTS // 2 + column, up.to(dtype), present)
        hidden = situ(gate, up, BETA, LINEAR_BETA, APPROXIMATE)
        tl.store(OUT + place * (OUTPUTS // 2) + column, hidden.to(dtype), present)
    else:
        out = tl.trans(total.to(dtype))
        if FIRST:  # back to the tokens' own order of columns
            out = tl.reshape(tl.permute(tl.reshape(out, (pairs, 4, 4, 8)), (0, 1, 3, 2)), (pairs, _SIDE))
        if ORDER is not None:
            place = tl.load(ORDER + place, present, 0).to(tl.int64)
        tl.store(OUT + place * written + result[None, :], out, present)


@triton.jit
def _tile(
    X, Y, CODES, SCALES, SHIFTS, ORDER, REDUCED, FACTOR, OUT, GATE_UP, expert, start, count, block,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, FIRST: tl.constexpr, RANK: tl.constexpr,
    CODING: tl.constexpr, PTX: tl.constexpr, PACK: tl.constexpr, PRECISION: tl.constexpr,
    BETA: tl.constexpr, LINEAR_BETA: tl.constexpr, APPROXIMATE: tl.constexpr, STAGES: tl.constexpr,
    RESULTS: tl.constexpr,
):  # fmt: skip
    transposed: tl.constexpr = SHIFTS is not None
    lane = tl.arange(0, RESULTS)
    if FIRST and not transposed:  # gate and up take turns by eight rows, so that one thread holds both
        result = lane // 8 % 2 * (OUTPUTS // 2) + block * (RESULTS // 2) + lane // 16 * 8 + lane % 8
    else:
        result = block * RESULTS + lane
    groups = tl.cast(expert, tl.int64) * (OUTPUTS * INPUTS // 32)
    codes, scales = CODES + groups * 8, SCALES + groups // PACK
    if transposed:
        sums = _transposed_sum(
            X, Y, codes, scales, SHIFTS, start, block, OUTPUTS, INPUTS, FIRST, CODING, PTX, PACK, PRECISION, STAGES
        )
    else:
        row = natural_place(result) if FIRST else result
        sums = _forward_sum(X, Y, codes, scales, start, row, INPUTS, CODING, PTX, PACK, PRECISION, STAGES)
    for part in tl.static_range(1 if Y is None else 2):
        before = part * X.block_shape[0]
        _store(
            rescale(sums[part], PTX), ORDER, REDUCED, FACTOR, OUT, GATE_UP, expert, start + before, count - before,
            block, result, OUTPUTS, INPUTS, FIRST, transposed, RANK, PRECISION, BETA, LINEAR_BETA, APPROXIMATE,
        )  # fmt: skip


@triton.jit(do_not_specialize=["tasks"])
def _wide_product(
    tasks, CODES, SCALES, SHIFTS, X0, X1, X2, X3, TILES, ORDER, REDUCED, FACTOR, OUT, GATE_UP,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, FIRST: tl.constexpr, RANK: tl.constexpr,
    CODING: tl.constexpr, PTX: tl.constexpr, PACK: tl.constexpr, PRECISION: tl.constexpr,
    BETA: tl.constexpr, LINEAR_BETA: tl.constexpr, APPROXIMATE: tl.constexpr, STAGES: tl.constexpr,
    SHAPES: tl.constexpr, RESULTS: tl.constexpr,
):  # fmt: skip
    """A task is a tile of an expert's rows against RESULTS results. X0 to X3 read ever fewer of the same rows.

    A tile takes the smallest of SHAPES that holds it. Each is the rows that it is for, more than the first number and
    up to the second, and the readers of its two parts.
    """
    blocks: tl.constexpr = (OUTPUTS if SHIFTS is None else INPUTS) // RESULTS
    task = tl.program_id(0)
    expert, start, count = read_tile(TILES, task // blocks)
    for shape in tl.static_range(len(SHAPES)):
        if (count > SHAPES[shape][0]) & (count <= SHAPES[shape][1]):
            _tile(
                (X0, X1, X2, X3)[SHAPES[shape][2]], (X0, X1, X2, X3, None)[SHAPES[shape][3]],
                CODES, SCALES, SHIFTS, ORDER, REDUCED, FACTOR, OUT, GATE_UP,
                expert, start, count, task % blocks,
                OUTPUTS, INPUTS, FIRST, RANK, CODING, PTX, PACK, PRECISION, BETA, LINEAR_BETA, APPROXIMATE, STAGES,
                RESULTS,
            )  # fmt: skip


@triton.jit(do_not_specialize=["tasks"])
def _transpose_scales(
    tasks, SCALES, OUT, OUTPUTS: tl.constexpr, GROUPS: tl.constexpr, BLOCK: tl.constexpr, FIRST: tl.constexpr,
    PTX: tl.constexpr,
):  # fmt: skip
    """Turns scales into the factors that `_transposed_sum` reads, [experts, groups, outputs]."""
    blocks: tl.constexpr = OUTPUTS // _HALF.value
    group = tl.arange(0, BLOCK)[:, None]
    task = tl.program_id(0)
    start = tl.cast(task // blocks, tl.int64) * (OUTPUTS * GROUPS)
    output = task % blocks * _HALF + tl.arange(0, _HALF)[None, :]
    row = natural_place(output) if FIRST else output
    factors = scale_values(tl.load(SCALES + start + row * GROUPS + group, group < GROUPS, 0))
    if PTX == "uint8":
        factors *= 2.0**62  # as in `mxfp4_factors`
    tl.store(OUT + start + group * OUTPUTS + output, factors.to(OUT.dtype.element_ty), group < GROUPS)


class Sorted(NamedTuple):
    """The pairs' order and their tiles, as `sort_by_expert` gives them."""

    order: Tensor
    tiles: Tensor


@cache
def _shapes(heights: tuple[int, ...]) -> tuple[tuple[tuple[int, int, int, int], ...], list[int | None]]:
    """Gives `_wide_product`'s SHAPES for these rising numbers of rows, and the rows of each reader that they use."""
    readers, shapes = [1 << heights[-1].bit_length() - 1 >> index for index in range(_READERS)], []
    for fewer, rows in zip((0, *heights), heights):
        first = 1 << rows.bit_length() - 1
        shapes.append((fewer, rows, readers.index(first), [*readers, 0].index(rows - first)))
    used = {index for shape in shapes for index in shape[2:]}
    assert min(readers[index] for index in used - {_READERS}) >= 16, "a part of 8 rows gives wrong sums on Hopper"
    return tuple(shapes), [rows if index in used else None for index, rows in enumerate(readers)]


class Matrix(NamedTuple):
    """One matrix of every expert."""

    codes: Tensor
    scales: Tensor
    coding: str
    first: bool  # gate and up, as opposed to down


_NO_ACTIVATION = {"BETA": None, "LINEAR_BETA": None, "APPROXIMATE": False}


def wide_product(
    x: Tensor,
    matrix: Matrix,
    pairs: Sorted,
    out: Tensor,
    *,
    transposed: bool = False,
    low_rank: tuple[Tensor, Tensor] | None = None,
    activation: dict[str, object] = _NO_ACTIVATION,
    gate_up: Tensor | None = None,
) -> Tensor:
    """Fills `out` from sorted rows. Results as wide as the tokens go back to the order of the pairs and their columns.

    The first matrix applies `activation`, and keeps what went into it in `gate_up`. `low_rank` is the rows through one
    factor of an adapter, and the other factor: [experts, outputs, rank], or transposed, [experts, rank, inputs].
    """
    count, outputs, groups = matrix.scales.shape
    (codes, scales), constants = operands(x, [matrix.codes, matrix.scales], matrix.coding)
    ptx, shifts, sizes = constants["PTX"], None, target.wide_tiles(len(x) / count, x.dtype)
    if transposed:
        factors = x.new_empty(count, groups, outputs, dtype=x.dtype if ptx else torch.float32)
        launch(
            _transpose_scales, count * cdiv(2 * outputs, SIDE), matrix.scales, factors,
            outputs, groups, block_for(groups), matrix.first, ptx,
        )  # fmt: skip
        scales, constants["PACK"] = (factors.view(torch.int32), 2) if ptx else (factors, 1)
        shifts = torch.arange(0, 16, 4, dtype=torch.int32, device=x.device)
        sizes["num_warps"] = 8  # fewer would spill registers
    if transposed or outputs % sizes["RESULTS"]:
        sizes["RESULTS"] = SIDE
    (shapes, heights), (reduced, factor) = _shapes(sizes.pop("PAIRS")), low_rank or (None, None)
    readers = [rows and TensorDescriptor.from_tensor(x, [rows, SIDE // 2]) for rows in heights]
    launch(
        _wide_product, len(pairs.tiles) * (groups * 32 if transposed else outputs) // sizes["RESULTS"],
        codes, scales, shifts, *readers, pairs.tiles, pairs.order if matrix.first == transposed else None,
        reduced, factor, out, gate_up, outputs, groups * 32, matrix.first, reduced.shape[1] if low_rank else 0,
        SHAPES=shapes, **constants, **activation, **sizes,
    )  # fmt: skip
    return out
