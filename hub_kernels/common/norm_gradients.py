"""Backward of the RMS norms and of the residual mix.

A whole row and its gradient do not fit Ascend's on-chip memory, so each tile of rows is walked twice: for its sums,
and to write. A task writes its share of a weight's gradient to a row of its own, because atomic adds would vary.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import target
from .launch import block_for, cdiv, empty_like, launch, require, require_float
from .primitives import exp, sigmoid
from .residual_mix import unnormalized_mixture


@triton.jit
def _read(X, at, inside):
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
            x, grad = _read(X + start, at, inside), _read(GRAD + start, at, inside)
            if GATE is not None:
                grad *= sigmoid(_read(GATE + start, at, inside))
            squares += tl.sum(x * x, 1)
            product += tl.sum(x * grad * _read(WEIGHT, column, column < WIDTH)[None, :], 1)

        scale = tl.rsqrt(squares / WIDTH + eps)
        pull = product * scale * scale / WIDTH
        for first in range(0, WIDTH, BLOCK):
            column = first + lane
            at, inside = row * WIDTH + column[None, :], present & (column[None, :] < WIDTH)
            unit, grad = _read(X + start, at, inside) * scale[:, None], _read(GRAD + start, at, inside)
            weight = _read(WEIGHT, column, column < WIDTH)[None, :]
            if GATE is not None:
                opening = sigmoid(_read(GATE + start, at, inside))
                grad *= opening
                gate_grad = grad * weight * unit * (1 - opening)
                tl.store(GATE_GRAD + start + at, gate_grad.to(GATE_GRAD.dtype.element_ty), inside)
            tl.store(SHARES + tl.cast(task, tl.int64) * WIDTH + column, tl.sum(grad * unit, 0), column < WIDTH)
            x_grad = grad * weight * scale[:, None] - unit * pull[:, None]
            tl.store(X_GRAD + start + at, x_grad.to(X_GRAD.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["tasks", "rows"])
def _source_backward(
    tasks, X, GRAD, QUERY, LOG_TOTAL, EXPECTED, X_GRAD, SHARES, rows, eps,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """One source of a mixture, whose gradient is GRAD. EXPECTED is GRAD's product with the whole mixture."""
    row, lane = tl.arange(0, ROWS), tl.arange(0, BLOCK)
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        start, present = tl.cast(task, tl.int64) * (ROWS * WIDTH), row < rows - task * ROWS
        squares, score, product = (
            tl.zeros((ROWS,), tl.float32),
            tl.zeros((ROWS,), tl.float32),
            tl.zeros((ROWS,), tl.float32),
        )
        for first in range(0, WIDTH, BLOCK):
            column = first + lane
            at, inside = row[:, None] * WIDTH + column[None, :], present[:, None] & (column[None, :] < WIDTH)
            x = _read(X + start, at, inside)
            squares += tl.sum(x * x, 1)
            score += tl.sum(x * _read(QUERY, column, column < WIDTH)[None, :], 1)
            product += tl.sum(x * _read(GRAD + start, at, inside), 1)

        scale = tl.rsqrt(squares / WIDTH + eps)
        share = exp(score * scale - _read(LOG_TOTAL + task * ROWS, row, present))
        towards_query = share * (product - _read(EXPECTED + task * ROWS, row, present)) * scale
        pull = towards_query * score * scale * scale / WIDTH
        for first in range(0, WIDTH, BLOCK):
            column = first + lane
            at, inside = row[:, None] * WIDTH + column[None, :], present[:, None] & (column[None, :] < WIDTH)
            x, query = _read(X + start, at, inside), _read(QUERY, column, column < WIDTH)[None, :]
            query_grad = tl.sum(x * towards_query[:, None], 0)
            tl.store(SHARES + tl.cast(task, tl.int64) * WIDTH + column, query_grad, column < WIDTH)
            x_grad = (
                _read(GRAD + start, at, inside) * share[:, None] + query * towards_query[:, None] - x * pull[:, None]
            )
            tl.store(X_GRAD + start + at, x_grad.to(X_GRAD.dtype.element_ty), inside)


def _walk(
    kernel: Any, x: Tensor, grad: Tensor, tensors: tuple[Tensor | None, ...], eps: float
) -> tuple[Tensor, Tensor]:
    """The gradient of `x`, and the float32 gradient of the vector that every row meets."""
    require_float(x)
    width = x.shape[-1]
    rows, tiles = x.numel() // width, target.gradient_tiles(block_for(width))
    x_grad, shares = empty_like(x), x.new_empty(cdiv(rows, tiles["ROWS"]), width, dtype=torch.float32)
    launch(kernel, len(shares), x.contiguous(), grad.contiguous(), *tensors, x_grad, shares, rows, eps, width, **tiles)
    return x_grad, shares.sum(0)


def rms_norm_backward(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> list[Tensor]:
    x_grad, weight_grad = _walk(_norm_backward, x, grad, (None, weight, None), eps)
    return [x_grad, weight_grad.to(weight.dtype)]


def gated_rms_norm_backward(grad: Tensor, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> list[Tensor]:
    gate_grad = empty_like(gate)
    x_grad, weight_grad = _walk(_norm_backward, x, grad, (gate.contiguous(), weight, gate_grad), eps)
    return [x_grad, gate_grad, weight_grad.to(weight.dtype)]


def residual_mix_backward(
    stream_grad: Tensor,
    grad: Tensor,
    stream: Tensor,
    update: Tensor | None,
    bank: list[Tensor],
    score_norm: Tensor | None,
    score_proj: Tensor | None,
    weight: Tensor,
    eps: float,
) -> list[Tensor]:
    scorer = [] if score_norm is None else [score_norm, score_proj]
    require(bool(scorer) or not bank, "a scorer for its bank")
    summed = stream if update is None else stream + update
    if bank:
        mixture, log_total = unnormalized_mixture(summed, bank, score_norm, score_proj, eps)
        grad, weight_grad = rms_norm_backward(grad, mixture, weight, eps)
        tensors = score_norm.float() * score_proj[0].float(), log_total, mixture.mul_(grad).sum(-1)
        del mixture
        (summed_grad, *bank_grads), shares = zip(
            *(_walk(_source_backward, x, grad, tensors, eps) for x in (summed, *bank))
        )
        query_grad = sum(shares)
        scorer_grads = [(query_grad * other).view(own.shape).to(own.dtype) for own, other in (scorer, scorer[::-1])]
    else:
        summed_grad, weight_grad = rms_norm_backward(grad, summed, weight, eps)
        bank_grads, scorer_grads = [], [torch.zeros_like(tensor) for tensor in scorer]
    summed_grad += stream_grad
    return [
        *(summed_grad.to(x.dtype) for x in (stream, update) if x is not None),
        *bank_grads,
        *scorer_grads,
        weight_grad,
    ]
