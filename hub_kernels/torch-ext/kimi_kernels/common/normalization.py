"""RMS norms."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from ..backend import target
from .launch import as_rows, block_for, cdiv, empty_like, launch, require, require_float
from .primitives import sigmoid


@triton.jit(do_not_specialize=["tasks", "rows"])
def _rms_norm(
    tasks, X, GATE, WEIGHT, OUT, rows, x_stride, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr
):
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        first = tl.cast(task, tl.int64) * ROWS
        inside = (row < rows - task * ROWS) & (column < WIDTH)
        x = tl.load(X + first * x_stride + row * x_stride + column, inside, 0.0).to(tl.float32)
        x *= tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None]
        x *= tl.load(WEIGHT + column, column < WIDTH, 0.0).to(tl.float32)
        if GATE is not None:
            x *= sigmoid(tl.load(GATE + first * WIDTH + row * WIDTH + column, inside, 0.0).to(tl.float32))
        tl.store(OUT + first * WIDTH + row * WIDTH + column, x.to(OUT.dtype.element_ty), inside)


def _normalize(x: Tensor, gate: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    require_float(x)
    out, rows = empty_like(x), as_rows(x)
    count, width = rows.shape
    require(width <= target.WIDEST_ROW, f"rows of at most {target.WIDEST_ROW}")
    tiles = target.norm_tiles(block_for(width))
    launch(_rms_norm, cdiv(count, tiles["ROWS"]), rows, gate, weight, out, count, rows.stride(0), eps, width, **tiles)
    return out


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _normalize(x, None, weight, eps)


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _normalize(x, gate.contiguous(), weight, eps)
