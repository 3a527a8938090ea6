"""SiTU, SiLU as SiTU with no caps, and the plain sigmoid that gates attention's output."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import target
from .launch import as_rows, block_for, cdiv, empty_like, launch, require, require_float
from .primitives import approximate_tanh, sigmoid


@triton.jit
def _tanh(x, APPROXIMATE: tl.constexpr):
    if APPROXIMATE:
        return approximate_tanh(x)
    else:
        # The sigmoid form cancels near zero, where three terms of the series are exact in float32.
        square = x * x
        return tl.where(square < 0.01, x + x * square * (square * (2 / 15) - 1 / 3), 2 * sigmoid(2 * x) - 1)


@triton.jit
def situ(gate, up, BETA: tl.constexpr, LINEAR_BETA: tl.constexpr, APPROXIMATE: tl.constexpr):
    opening = 0.5 + 0.5 * approximate_tanh(0.5 * gate) if APPROXIMATE else sigmoid(gate)
    if BETA is not None:
        gate = BETA * _tanh(gate * (1 / BETA), APPROXIMATE)
    if LINEAR_BETA is not None:
        up = LINEAR_BETA * _tanh(up * (1 / LINEAR_BETA), APPROXIMATE)
    return gate * opening * up


def situ_constants(x: Tensor, activation: str, beta: float | None, linear_beta: float | None) -> dict[str, object]:
    require(activation in ("situ", "silu", "swish"), "SiTU or SiLU")
    if activation != "situ":
        beta = linear_beta = None
    return {"BETA": beta, "LINEAR_BETA": linear_beta, "APPROXIMATE": target.HAS_PTX and x.dtype == torch.bfloat16}


@triton.jit(do_not_specialize=["tasks"])
def _glu(
    tasks, GATE, UP, OUT, gate_stride, up_stride,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, BETA: tl.constexpr, LINEAR_BETA: tl.constexpr, APPROXIMATE: tl.constexpr,
    PLAIN: tl.constexpr,
):  # fmt: skip
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        row, column = tl.cast(task // blocks, tl.int64), task % blocks * BLOCK + tl.arange(0, BLOCK)
        gate = tl.load(GATE + row * gate_stride + column, column < WIDTH, 0.0).to(tl.float32)
        up = tl.load(UP + row * up_stride + column, column < WIDTH, 0.0).to(tl.float32)
        out = sigmoid(gate) * up if PLAIN else situ(gate, up, BETA, LINEAR_BETA, APPROXIMATE)
        tl.store(OUT + row * WIDTH + column, out.to(OUT.dtype.element_ty), column < WIDTH)


def glu_constants(x: Tensor, activation: str, beta: float | None, linear_beta: float | None) -> dict[str, object]:
    plain = activation == "sigmoid"
    return {**situ_constants(x, "silu" if plain else activation, beta, linear_beta), "PLAIN": plain}


def glu(gate: Tensor, up: Tensor, activation: str, beta: float | None, linear_beta: float | None) -> Tensor:
    require_float(gate)
    constants = glu_constants(gate, activation, beta, linear_beta)
    out, gate, up = empty_like(gate), as_rows(gate), as_rows(up)
    rows, width = gate.shape
    block = min(block_for(width), target.ELEMENTWISE_BLOCK)
    launch(_glu, rows * cdiv(width, block), gate, up, out, gate.stride(0), up.stride(0), width, block, **constants)
    return out


@triton.jit
def _capped(x, CAP: tl.constexpr):
    """Gives `x` under its soft cap, and the slope there."""
    if CAP is None:
        return x, 1.0
    else:
        share = _tanh(x * (1 / CAP), False)
        return CAP * share, 1 - share * share


@triton.jit
def situ_slopes(gate, up, BETA: tl.constexpr, LINEAR_BETA: tl.constexpr):
    """Gives the activation, and its slopes by the gate and by up."""
    opening = sigmoid(gate)
    gate, gate_slope = _capped(gate, BETA)
    up, up_slope = _capped(up, LINEAR_BETA)
    return gate * opening * up, opening * up * (gate_slope + gate * (1 - opening)), gate * opening * up_slope


@triton.jit(do_not_specialize=["tasks"])
def _glu_backward(
    tasks, GRAD, GATE, UP, GATE_GRAD, UP_GRAD, gate_stride, up_stride,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, BETA: tl.constexpr, LINEAR_BETA: tl.constexpr, PLAIN: tl.constexpr,
):  # fmt: skip
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        row, column = tl.cast(task // blocks, tl.int64), task % blocks * BLOCK + tl.arange(0, BLOCK)
        inside = column < WIDTH
        gate = tl.load(GATE + row * gate_stride + column, inside, 0.0).to(tl.float32)
        up = tl.load(UP + row * up_stride + column, inside, 0.0).to(tl.float32)
        grad = tl.load(GRAD + row * WIDTH + column, inside, 0.0).to(tl.float32)
        if PLAIN:
            by_up = sigmoid(gate)
            by_gate = by_up * (1 - by_up) * up
        else:
            _, by_gate, by_up = situ_slopes(gate, up, BETA, LINEAR_BETA)
        tl.store(GATE_GRAD + row * WIDTH + column, (grad * by_gate).to(GATE_GRAD.dtype.element_ty), inside)
        tl.store(UP_GRAD + row * WIDTH + column, (grad * by_up).to(UP_GRAD.dtype.element_ty), inside)


def glu_backward(
    grad: Tensor, gate: Tensor, up: Tensor, activation: str, beta: float | None, linear_beta: float | None
) -> list[Tensor]:
    require_float(gate)
    constants = glu_constants(gate, activation, beta, linear_beta)
    grads, gate, up = [empty_like(gate), empty_like(up)], as_rows(gate), as_rows(up)
    rows, width = gate.shape
    block = min(block_for(width), target.ELEMENTWISE_BLOCK)
    launch(
        _glu_backward, rows * cdiv(width, block), grad.contiguous(), gate, up, *grads, gate.stride(0), up.stride(0),
        width, block, constants["BETA"], constants["LINEAR_BETA"], constants["PLAIN"],
    )  # fmt: skip
    return grads
