"""Backward of the RMS norms.

A whole row and its gradient do not fit Ascend's on-chip memory, so each tile of rows is walked twice: for its sums,
and to write. A task writes its share of a weight's gradient to a row of its own, because atomic adds would vary.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import target
from .launch import block_for, cdiv, empty_like, launch, require_float
from .primitives import sigmoid


@triton.jit
def read(X, at, inside):
    return tl.load(X + at, inside, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["tasks", "rows"])
def _norm_backward(
    tasks, X, GRAD, GATE, WEIGHT, GATE_GRAD, X_GRAD, SHARES, rows, eps,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    row, lane = tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        start, present = tl.cast(task, tl.int64) * (ROWS * WIDTH), row < rows - task * ROWS
        squares, product = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
        for first in range(0, WIDTH, BLOCK):
            column = first + lane
            at, inside = row * WIDTH + column[None, :], present & (column[None, :] < WIDTH)
            x, grad = read(X + start, at, inside), read(GRAD + start, at, inside)
            if GATE is not None:
                grad *= sigmoid(read(GATE + start, at, inside))
            squares += tl.sum(x * x, 1)
            product += tl.sum(x * grad * read(WEIGHT, column, column < WIDTH)[None, :], 1)

        scale = tl.rsqrt(squares / WIDTH + eps)
        pull = product * scale * scale / WIDTH
        for first in range(0, WIDTH, BLOCK):
            column = first + lane
            at, inside = row * WIDTH + column[None, :], present & (column[None, :] < WIDTH)
            unit, grad = read(X + start, at, inside) * scale[:, None], read(GRAD + start, at, inside)
            weight = read(WEIGHT, column, column < WIDTH)[None, :]
            if GATE is not None:
                opening = sigmoid(read(GATE + start, at, inside))
                grad *= opening
                gate_grad = grad * weight * unit * (1 - opening)
                tl.store(GATE_GRAD + start + at, gate_grad.to(GATE_GRAD.dtype.element_ty), inside)
            tl.store(SHARES + tl.cast(task, tl.int64) * WIDTH + column, tl.sum(grad * unit, 0), column < WIDTH)
            x_grad = grad * weight * scale[:, None] - unit * pull[:, None]
            tl.store(X_GRAD + start + at, x_grad.to(X_GRAD.dtype.element_ty), inside)


def _gradients(
    grad: Tensor, x: Tensor, weight: Tensor, eps: float, gate: Tensor | None = None, gate_grad: Tensor | None = None
) -> list[Tensor]:
    """Gives the gradients of `x` and `weight`."""
    require_float(x)
    width = x.shape[-1]
    rows, tiles = x.numel() // width, target.gradient_tiles(block_for(width))
    x_grad, shares = empty_like(x), x.new_empty(cdiv(rows, tiles["ROWS"]), width, dtype=torch.float32)
    launch(
        _norm_backward, len(shares), x.contiguous(), grad.contiguous(), gate, weight, gate_grad, x_grad, shares, rows,
        eps, width, **tiles,
    )  # fmt: skip
    return [x_grad, shares.sum(0).to(weight.dtype)]


def rms_norm_backward(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> list[Tensor]:
    return _gradients(grad, x, weight, eps)


def gated_rms_norm_backward(grad: Tensor, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> list[Tensor]:
    gate_grad = empty_like(gate)
    x_grad, weight_grad = _gradients(grad, x, weight, eps, gate.contiguous(), gate_grad)
    return [x_grad, gate_grad, weight_grad]
