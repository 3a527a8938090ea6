"""A decoding step of KDA in one launch: the convolutions, the delta rule and the gated norm. A task is a head.

The tokens of a block go one after another, with the arithmetic of single steps. For one token, `tokens` is None, and
the loop is compiled away.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from ..backend import NAME, target
from .kda_math import log_decay, unit_length
from .launch import as_rows, block_for, empty_like, launch, require, require_float
from .primitives import exp, sigmoid


@triton.jit
def _convolve(X, WEIGHT, WINDOW, channel, inside):
    """Gives the activation, and the window moved on by one token."""
    tap = tl.arange(0, 4)[None, :]
    at = channel[:, None] * 4 + tap
    moved = tl.load(WINDOW + 1 + at, inside[:, None] & (tap < 3), 0.0).to(tl.float32)
    moved += tl.load(X + channel, inside, 0.0).to(tl.float32)[:, None] * tl.maximum(tap.to(tl.float32) - 2, 0.0)
    out = tl.sum(moved * tl.load(WEIGHT + at, inside[:, None], 0.0).to(tl.float32), 1)
    return out * sigmoid(out), moved.to(WINDOW.dtype.element_ty)


if NAME == "cann":
    from ..cann.taps import convolve as _convolve


@triton.jit(do_not_specialize=["tasks", "tokens", "beta_stride"])
def _kda_step(
    tasks, Q, K, V, FORGET, BETA, GATE, Q_CONV, K_CONV, V_CONV, A_LOG, DT_BIAS, NORM, WINDOW, STATE, REAL, OUT, eps,
    SLOTS, tokens, q_stride, k_stride, v_stride, forget_stride, beta_stride, gate_stride,
    LOWER_BOUND: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    lane = tl.arange(0, BLOCK)
    inside = lane < DIM
    tiles: tl.constexpr = BLOCK // ROWS
    count = 1 if tokens is None else tokens
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        batch, head = tl.cast(task // HEADS, tl.int64), task % HEADS
        slot = batch if SLOTS is None else tl.load(SLOTS + batch).to(tl.int64)
        for token in range(count):
            row, channel = batch * count + token, head * DIM + lane
            if True if REAL is None else tl.load(REAL + row) != 0:
                state_at = STATE + (slot * HEADS + head) * (DIM * DIM)
                state_at += tl.arange(0, ROWS)[:, None] * DIM + lane[None, :]
                ahead = tl.load(state_at, (tl.arange(0, ROWS)[:, None] < DIM) & inside[None, :], 0.0)

                q_window = WINDOW + slot * (HEADS * DIM) * 12
                k_window, v_window = q_window + HEADS * DIM * 4, q_window + HEADS * DIM * 8
                q, q_moved = _convolve(Q + row * q_stride, Q_CONV, q_window, channel, inside)
                k, k_moved = _convolve(K + row * k_stride, K_CONV, k_window, channel, inside)
                v, v_moved = _convolve(V + row * v_stride, V_CONV, v_window, channel, inside)
                q, k, v = unit_length(q) * DIM**-0.5, unit_length(k), tl.reshape(v, (tiles, ROWS))
                z = tl.load(FORGET + row * forget_stride + channel, inside, 0.0).to(tl.float32)
                z += tl.load(DT_BIAS + channel, inside, 0.0)
                survival = exp(log_decay(z, exp(tl.load(A_LOG + head).to(tl.float32)), LOWER_BOUND))
                beta = sigmoid(tl.load(BETA + row * beta_stride + head).to(tl.float32))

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
                    tl.store(state_at + tile * ROWS * DIM, state, covered)

                normed = tl.reshape(out, (BLOCK,))
                normed *= tl.rsqrt(tl.sum(normed * normed) / DIM + eps) * tl.load(NORM + lane, inside, 0.0).to(
                    tl.float32
                )
                normed *= sigmoid(tl.load(GATE + row * gate_stride + channel, inside, 0.0).to(tl.float32))
                tl.store(OUT + row * (HEADS * DIM) + channel, normed.to(OUT.dtype.element_ty), inside)

                tl.debug_barrier()  # no thread may still be reading the old windows
                taps = channel[:, None] * 4 + tl.arange(0, 4)[None, :]
                tl.store(q_window + taps, q_moved, inside[:, None])
                tl.store(k_window + taps, k_moved, inside[:, None])
                tl.store(v_window + taps, v_moved, inside[:, None])
                if tokens is not None:
                    tl.debug_barrier()  # the next token reads what this one stored
            else:
                tl.store(OUT + row * (HEADS * DIM) + channel, tl.zeros((BLOCK,), OUT.dtype.element_ty), inside)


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
    slots: Tensor | None = None,
) -> Tensor:
    require_float(q)
    batch, (_, heads, dim, _) = len(q), state.shape
    require(window.shape[-1] == 4, "a convolution of four taps")
    require(dim <= 128, "heads of at most 128")
    require(window.is_contiguous() and state.is_contiguous(), "a contiguous cache")
    out = empty_like(q)
    inputs, taps = (
        [as_rows(x) for x in (q, k, v, forget, beta, gate)],
        [x.contiguous() for x in (q_conv, k_conv, v_conv)],
    )
    launch(
        _kda_step, batch * heads, *inputs, *taps, a_log, dt_bias, norm_weight, window, state,
        None if real is None else real.contiguous(), out, eps, slots, q.shape[1] if q.dim() == 3 else None,
        *(x.stride(0) for x in inputs), lower_bound,
        heads, dim, **target.step_tiles(block_for(dim)),
    )  # fmt: skip
    return out
