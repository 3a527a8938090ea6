"""A decoding step of KDA in one launch: the convolutions, the delta rule and the gated norm. A task is a head.

The tokens of a block go one after another, with the arithmetic of single steps. For one token, `tokens` is None, and
the loop is compiled away.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from ..backend import target
from .kda_math import log_decay, unit_length
from .launch import block_for, empty_like, launch, require, require_float
from .primitives import exp, sigmoid


@triton.jit
def _convolve(X, WEIGHT, WINDOW, channel, inside):
    """The activation, and the window moved on by one token."""
    tap = tl.arange(0, 4)[None, :]
    at = channel[:, None] * 4 + tap
    moved = tl.load(WINDOW + 1 + at, inside[:, None] & (tap < 3), 0.0).to(tl.float32)
    moved += tl.load(X + channel, inside, 0.0).to(tl.float32)[:, None] * tl.maximum(tap.to(tl.float32) - 2, 0.0)
    out = tl.sum(moved * tl.load(WEIGHT + at, inside[:, None], 0.0).to(tl.float32), 1)
    return out * sigmoid(out), moved.to(WINDOW.dtype.element_ty)


@triton.jit(do_not_specialize=["tasks", "tokens"])
def _kda_step(
    tasks, Q, K, V, FORGET, BETA, GATE, Q_CONV, K_CONV, V_CONV, A_LOG, DT_BIAS, NORM, WINDOW, STATE, REAL, OUT, eps,
    tokens, LOWER_BOUND: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    lane = tl.arange(0, BLOCK)
    inside = lane < DIM
    tiles: tl.constexpr = BLOCK // ROWS
    count = 1 if tokens is None else tokens
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        batch, head = tl.cast(task // HEADS, tl.int64), task % HEADS
        for token in range(count):
            earlier = batch * (count - 1) + token  # how far this token's inputs lie beyond the row `batch`
            row, channel = (batch + earlier) * (HEADS * DIM), head * DIM + lane
            real = True if REAL is None else tl.load(REAL + batch + earlier) != 0
            state_at = STATE + tl.cast(task, tl.int64) * (DIM * DIM) + tl.arange(0, ROWS)[:, None] * DIM + lane[None, :]
            ahead = tl.load(state_at, (tl.arange(0, ROWS)[:, None] < DIM) & inside[None, :], 0.0)

            q_window = WINDOW + batch * (HEADS * DIM) * 12
            k_window, v_window = q_window + HEADS * DIM * 4, q_window + HEADS * DIM * 8
            q, q_moved = _convolve(Q + row, Q_CONV, q_window, channel, inside)
            k, k_moved = _convolve(K + row, K_CONV, k_window, channel, inside)
            v, v_moved = _convolve(V + row, V_CONV, v_window, channel, inside)
            q, k, v = unit_length(q) * DIM**-0.5, unit_length(k), tl.reshape(v, (tiles, ROWS))
            z = tl.load(FORGET + row + channel, inside, 0.0).to(tl.float32) + tl.load(DT_BIAS + channel, inside, 0.0)
            survival = exp(log_decay(z, exp(tl.load(A_LOG + head).to(tl.float32)), LOWER_BOUND))
            beta = sigmoid(tl.load(BETA + earlier * HEADS + task).to(tl.float32))

            out = tl.zeros((tiles, ROWS), tl.float32)
            for tile in tl.static_range(tiles):  # each value's row of the state updates on its own
                state = ahead * survival[None, :]
                covered = (tl.arange(0, ROWS)[:, None] < DIM - tile * ROWS) & inside[None, :]
                if tile + 1 < tiles:
                    following = (tl.arange(0, ROWS)[:, None] < DIM - (tile + 1) * ROWS) & inside[None, :]
                    ahead = tl.load(state_at + (tile + 1) * ROWS * DIM, following, 0.0)
                chosen = (tl.arange(0, tiles)[:, None] == tile).to(tl.float32)
                correction = beta * (tl.sum(v * chosen, 0) - tl.sum(state * k[None, :], 1))
                state += correction[:, None] * k[None, :]
                out += chosen * tl.sum(state * q[None, :], 1)[None, :]
                if real:
                    tl.store(state_at + tile * ROWS * DIM, state, covered)

            normed = tl.reshape(out, (BLOCK,))
            normed *= tl.rsqrt(tl.sum(normed * normed) / DIM + eps) * tl.load(NORM + lane, inside, 0.0).to(tl.float32)
            normed *= sigmoid(tl.load(GATE + row + channel, inside, 0.0).to(tl.float32))
            tl.store(OUT + row + channel, normed.to(OUT.dtype.element_ty), inside)

            tl.debug_barrier()  # no thread may still be reading the old windows
            if real:
                taps = channel[:, None] * 4 + tl.arange(0, 4)[None, :]
                tl.store(q_window + taps, q_moved, inside[:, None])
                tl.store(k_window + taps, k_moved, inside[:, None])
                tl.store(v_window + taps, v_moved, inside[:, None])
            if tokens is not None:
                tl.debug_barrier()  # the next token reads what this one stored


def kda_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    forget: Tensor,
    beta: Tensor,
    gate: Tensor,
    q_conv: Tensor,
    k_conv: Tensor,
    v_conv: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    window: Tensor,
    state: Tensor,
    real: Tensor | None,
    lower_bound: float | None,
    eps: float,
) -> Tensor:
    require_float(q)
    batch, heads, dim, _ = state.shape
    require(window.shape[-1] == 4, "a convolution of four taps")
    require(dim <= 128, "heads of at most 128")
    require(window.is_contiguous() and state.is_contiguous(), "a contiguous cache")
    out = empty_like(q)
    inputs = [x.contiguous() for x in (q, k, v, forget, beta, gate, q_conv, k_conv, v_conv)]
    launch(
        _kda_step, batch * heads, *inputs, a_log, dt_bias, norm_weight, window, state,
        None if real is None else real.contiguous(), out, eps, q.shape[1] if q.dim() == 3 else None, lower_bound,
        heads, dim, **target.step_tiles(block_for(dim)),
    )  # fmt: skip
    return out
