"""`glu` in tiles of several rows. A slice of an expert is so narrow that starting instructions would dominate."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from ..common.activations import glu_constants, situ
from ..common.launch import as_rows, cdiv, empty_like, launch, require_float
from . import target
from .primitives import sigmoid

_VALUES, _STEP_VALUES = 3072, 512  # in a tile. A step's are small, so that several cores share them.


@triton.jit(do_not_specialize=["tasks", "rows"])
def _glu(
    tasks, GATE, UP, OUT, rows, gate_stride, up_stride, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
    BETA: tl.constexpr, LINEAR_BETA: tl.constexpr, APPROXIMATE: tl.constexpr, PLAIN: tl.constexpr,
):  # fmt: skip
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = tl.arange(0, ROWS)[:, None]
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        first, column = tl.cast(task // blocks, tl.int64) * ROWS, task % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
        inside = (row < rows - task // blocks * ROWS) & (column < WIDTH)
        gate = tl.load(GATE + first * gate_stride + row * gate_stride + column, inside, 0.0).to(tl.float32)
        up = tl.load(UP + first * up_stride + row * up_stride + column, inside, 0.0).to(tl.float32)
        out = sigmoid(gate) * up if PLAIN else situ(gate, up, BETA, LINEAR_BETA, APPROXIMATE)
        tl.store(OUT + first * WIDTH + row * WIDTH + column, out.to(OUT.dtype.element_ty), inside)


def glu(gate: Tensor, up: Tensor, activation: str, beta: float | None, linear_beta: float | None) -> Tensor:
    require_float(gate)
    constants = glu_constants(gate, activation, beta, linear_beta)
    out, gate, up = empty_like(gate), as_rows(gate), as_rows(up)
    rows, width = gate.shape
    values = _VALUES if rows > target.cores(gate, cube=False) else _STEP_VALUES
    block = target.extent(cdiv(cdiv(width, cdiv(width, values)), 16) * 16)
    tall = target.extent(max(1, values // block))
    launch(
        _glu, cdiv(rows, tall) * cdiv(width, block), gate, up, out, rows, gate.stride(0), up.stride(0), width, block,
        tall, **constants,
    )  # fmt: skip
    return out
