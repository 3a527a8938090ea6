"""The experts' products on Hopper when each expert has hundreds of tokens, and arithmetic is the limit.

Activations are in plane order within each 128, so that one step's inputs are one contiguous box.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from . import target
from .activations import situ
from .launch import launch
from .mxfp4 import planes, rescale
from .primitives import halves
from .routing import read_tile, sort_by_expert

_FIRST = {"PAIRS": 256, "ROWS": 64, "STAGES": 3, "JOIN": 0, "TMA": 0, "SIZES": 4, "num_warps": 8}
_SECOND = {"PAIRS": 256, "ROWS": 64, "STAGES": 3, "JOIN": 0, "TMA": 0, "SIZES": 4, "num_warps": 8}


@triton.jit
def _tile(
    X, CODES, SCALES, ORDER, OUT, expert, start, count, block,
    FIRST: tl.constexpr, TOP_K: tl.constexpr, HALF: tl.constexpr, INPUTS: tl.constexpr,
    BETA: tl.constexpr, LINEAR_BETA: tl.constexpr, APPROXIMATE: tl.constexpr,
    PAIRS: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr, JOIN: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    member, both = tl.arange(0, PAIRS), tl.arange(0, 2 * ROWS)
    present = member < count
    pair = tl.load(ORDER + start + member, present, 0)
    output = block * ROWS + both % ROWS
    row = (output // 128 * 128 + output % 32 * 4 + output % 128 // 32 if FIRST else output) + both // ROWS * HALF
    first_row = tl.cast(expert, tl.int64) * (2 * HALF)
    codes = CODES + first_row * (INPUTS // 4) + row[:, None] * (INPUTS // 4) + tl.arange(0, 32)[None, :]
    ptx: tl.constexpr = SCALES.dtype.element_ty == tl.int32  # false only in the interpreter
    per_step: tl.constexpr = 1 if ptx else 4
    scales = SCALES + first_row * (INPUTS // 128 * per_step) + row[:, None] * (INPUTS // 128 * per_step)
    scales += tl.arange(0, per_step)[None, :]
    dtype: tl.constexpr = OUT.dtype.element_ty
    if not TMA:
        x = (
            X
            + (pair // TOP_K if FIRST else start + member)[:, None] * INPUTS
            + tl.arange(0, 128 if JOIN else 32)[None, :]
        )
        wanted = present[:, None]

    total = tl.zeros((2 * ROWS, PAIRS), tl.float32)
    for step in tl.range(0, INPUTS // 128, num_stages=STAGES):
        w0, w1, w2, w3 = planes(tl.load(codes + step * 32), tl.load(scales + step * per_step), dtype, ptx)
        k = step * 128
        if JOIN:
            inputs = X.load([start, k]) if TMA else tl.load(x + k, wanted, 0.0)
            weights = tl.reshape(tl.permute(tl.join(tl.join(w0, w1), tl.join(w2, w3)), (0, 3, 2, 1)), (2 * ROWS, 128))
            total = tl.dot(weights, tl.trans(inputs), total)
        else:
            if TMA:
                x0, x1, x2, x3 = (
                    X.load([start, k]),
                    X.load([start, k + 32]),
                    X.load([start, k + 64]),
                    X.load([start, k + 96]),
                )
            else:
                x0, x1 = tl.load(x + k, wanted, 0.0), tl.load(x + k + 32, wanted, 0.0)
                x2, x3 = tl.load(x + k + 64, wanted, 0.0), tl.load(x + k + 96, wanted, 0.0)
            total = tl.dot(w0, tl.trans(x0), total)
            total = tl.dot(w1, tl.trans(x1), total)
            total = tl.dot(w2, tl.trans(x2), total)
            total = tl.dot(w3, tl.trans(x3), total)

    total = rescale(total, ptx)
    if FIRST:
        gate, up = halves(total)
        hidden = situ(gate, up, BETA, LINEAR_BETA, APPROXIMATE).to(dtype)
        out = OUT + (start + member)[:, None] * HALF + block * ROWS + tl.arange(0, ROWS)[None, :]
        tl.store(out, tl.trans(hidden), present[:, None])
    else:
        tl.store(OUT + pair[:, None] * (2 * HALF) + row[None, :], tl.trans(total.to(dtype)), present[:, None])


@triton.jit(do_not_specialize=["tasks"])
def _wide_product(
    tasks, CODES, SCALES, X0, X1, X2, X3, ORDER, TILES, OUT,
    FIRST: tl.constexpr, TOP_K: tl.constexpr, HALF: tl.constexpr, INPUTS: tl.constexpr,
    BETA: tl.constexpr, LINEAR_BETA: tl.constexpr, APPROXIMATE: tl.constexpr,
    PAIRS: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr, JOIN: tl.constexpr, TMA: tl.constexpr,
    SIZES: tl.constexpr,
):  # fmt: skip
    """Tasks are as in `_product`, one to a program. An expert's last tile takes the smallest size that holds it."""
    blocks: tl.constexpr = HALF // ROWS
    expert, start, count = read_tile(TILES, tl.program_id(0) // blocks)
    for size in tl.static_range(SIZES):
        if (count <= PAIRS >> size) & (count > (PAIRS >> size + 1 if size + 1 < SIZES else 0)):
            _tile(
                X0 if size == 0 else X1 if size == 1 else X2 if size == 2 else X3,
                CODES, SCALES, ORDER, OUT, expert, start, count, tl.program_id(0) % blocks, FIRST, TOP_K, HALF, INPUTS,
                BETA, LINEAR_BETA, APPROXIMATE, PAIRS >> size, ROWS, STAGES, JOIN, TMA,
            )  # fmt: skip


def suit(pairs_per_expert: float, width: int) -> bool:
    return pairs_per_expert > 128 and width % 256 == 0 and target.is_hopper()


def products(
    x: Tensor,
    experts: Tensor,
    gate_up: Tensor,
    gate_up_scales: Tensor,
    down: Tensor,
    down_scales: Tensor,
    activation: dict[str, object],
) -> Tensor:
    """Each pair's output, [tokens * top_k, width]."""
    top_k, sorts = experts.shape[1], {}
    x = x.unflatten(1, (-1, 32, 4)).transpose(2, 3).flatten(1)
    for first, codes, scales, sizes in ((True, gate_up, gate_up_scales, _FIRST), (False, down, down_scales, _SECOND)):
        if sizes["PAIRS"] not in sorts:
            sorts[sizes["PAIRS"]] = sort_by_expert(experts, len(codes), sizes["PAIRS"])
        order, tiles = sorts[sizes["PAIRS"]]
        if first and sizes["TMA"]:
            x = x.index_select(0, torch.div(order, top_k, rounding_mode="floor"))
        boxes = [x] * 4
        if sizes["TMA"]:
            boxes = [
                TensorDescriptor.from_tensor(x, [sizes["PAIRS"] >> size, 128 if sizes["JOIN"] else 32])
                for size in range(4)
            ]
        half, inputs = codes.shape[1] // 2, x.shape[1]
        x = x.new_empty(len(order), half if first else 2 * half)
        launch(
            _wide_product, len(tiles) * half // sizes["ROWS"], codes, scales, *boxes, order, tiles, x,
            first, top_k, half, inputs, **activation, **sizes,
        )  # fmt: skip
    return x
