"""Backward of the residual mix: a pass over whole rows for their sums, and a pass over tiles that writes.

One pass would not fit Ascend's on-chip memory. A task writes its share of a weight's gradient to a row of its own.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import target
from .launch import block_for, cdiv, empty_like, launch, require, require_float
from .norm_gradients import read, rms_norm_backward
from .primitives import exp, two_sums
from .residual_mix import bank_slots, mix, slot


@triton.jit
def _weigh_source(x, grad, query, log_total, expected, OUT, rows, eps, WIDTH: tl.constexpr):
    """Stores the weights of the three terms of a source's gradient: the mixture's gradient, the query and itself."""
    score, squares = two_sums(x * query, x * x)
    scale = tl.rsqrt(squares / WIDTH + eps)
    share = exp(score * scale - log_total)
    towards_query = share * (tl.sum(x * grad) - expected) * scale
    tl.store(OUT, share)
    tl.store(OUT + rows, towards_query)
    tl.store(OUT + 2 * rows, -towards_query * score * scale * scale / WIDTH)


@triton.jit(do_not_specialize=["rows"])
def _mix_sums(
    rows, STREAM, B0, B1, B2, B3, B4, B5, B6, B7, SCORE_NORM, SCORE_PROJ, WEIGHT, GRAD, NORM, TERMS, eps,
    BANKED: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """NORM is [2, rows], for the norm after the mixture. TERMS is [sources, 3, rows], the stream's first."""
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        start = tl.cast(row, tl.int64) * WIDTH
        mixture, log_total = mix(
            read(STREAM + start, column, inside), B0, B1, B2, B3, B4, B5, B6, B7, SCORE_NORM, SCORE_PROJ, start, column,
            eps, BANKED, WIDTH, STAGES,
        )  # fmt: skip
        grad = read(GRAD + start, column, inside) * read(WEIGHT, column, inside)
        product, squares = two_sums(grad * mixture, mixture * mixture)
        scale = tl.rsqrt(squares / WIDTH + eps)
        pull = product * scale * scale / WIDTH
        tl.store(NORM + row, scale)
        tl.store(NORM + rows + row, pull)
        grad, expected = (grad - mixture * pull) * scale, pull * WIDTH * eps * scale  # its product with the mixture

        query = read(SCORE_NORM, column, inside) * read(SCORE_PROJ, column, inside)
        x = read(STREAM + start, column, inside)
        _weigh_source(x, grad, query, log_total, expected, TERMS + row, rows, eps, WIDTH)
        for index in tl.range(0, BANKED, num_stages=STAGES):
            x = read(slot(index, B0, B1, B2, B3, B4, B5, B6, B7) + start, column, inside)
            _weigh_source(x, grad, query, log_total, expected, TERMS + (index + 1) * 3 * rows + row, rows, eps, WIDTH)


@triton.jit
def _source_gradient(x, grad, query, TERMS, row, present, rows):
    """Gives a source's gradient, and its part of the query's gradient."""
    towards_query = read(TERMS + rows, row, present)
    own = grad * read(TERMS, row, present) + query * towards_query + x * read(TERMS + 2 * rows, row, present)
    return own, x * towards_query


@triton.jit(do_not_specialize=["tasks", "rows"])
def _mix_backward(
    tasks, STREAM, B0, B1, B2, B3, B4, B5, B6, B7, QUERY, WEIGHT, GRAD, CARRIED, NORM, TERMS,
    STREAM_GRAD, BANK_GRAD, QUERY_SHARES, WEIGHT_SHARES, rows,
    BANKED: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """CARRIED is the gradient that reaches the stream past the mixture."""
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    member = tl.arange(0, ROWS)[:, None]
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        tile, column = task // blocks, task % blocks * BLOCK + tl.arange(0, BLOCK)
        start, row = tl.cast(tile, tl.int64) * (ROWS * WIDTH), tile * ROWS + member
        at, present = member * WIDTH + column[None, :], member < rows - tile * ROWS
        inside, shares = present & (column[None, :] < WIDTH), tl.cast(tile, tl.int64) * WIDTH + column

        stream = read(STREAM + start, at, inside)
        mixture = stream * read(TERMS, row, present)
        for index in tl.static_range(BANKED):
            x = read(slot(index, B0, B1, B2, B3, B4, B5, B6, B7) + start, at, inside)
            mixture += x * read(TERMS + (index + 1) * 3 * rows, row, present)
        grad = read(GRAD + start, at, inside) * read(NORM, row, present)
        tl.store(WEIGHT_SHARES + shares, tl.sum(grad * mixture, 0), column < WIDTH)
        pull = read(NORM, row, present) * read(NORM + rows, row, present)
        grad = grad * read(WEIGHT, column, column < WIDTH)[None, :] - mixture * pull

        query = read(QUERY, column, column < WIDTH)[None, :]
        own, query_grad = _source_gradient(stream, grad, query, TERMS, row, present, rows)
        own += read(CARRIED + start, at, inside)
        tl.store(STREAM_GRAD + start + at, own.to(STREAM_GRAD.dtype.element_ty), inside)
        for index in tl.static_range(BANKED):
            x = read(slot(index, B0, B1, B2, B3, B4, B5, B6, B7) + start, at, inside)
            own, part = _source_gradient(x, grad, query, TERMS + (index + 1) * 3 * rows, row, present, rows)
            out = BANK_GRAD + tl.cast(index, tl.int64) * rows * WIDTH + start
            tl.store(out + at, own.to(BANK_GRAD.dtype.element_ty), inside)
            query_grad += part
        tl.store(QUERY_SHARES + shares, tl.sum(query_grad, 0), column < WIDTH)


def _mixture_backward(
    carried: Tensor, grad: Tensor, stream: Tensor, bank: list[Tensor], scorer: list[Tensor], weight: Tensor, eps: float
) -> list[Tensor]:
    """Gives the gradients of the stream, the bank's states, the scorer's two tensors and the weight."""
    require_float(stream)
    width, stream, grad = stream.shape[-1], stream.contiguous(), grad.contiguous()
    rows, slots = stream.numel() // width, bank_slots(bank, width)
    norm, terms = (stream.new_empty(count, rows, dtype=torch.float32) for count in (2, 3 * (len(bank) + 1)))
    launch(
        _mix_sums, rows, stream, *slots, *scorer, weight, grad, norm, terms, eps, len(bank), width,
        **target.mix_tiles(block_for(width), rows),
    )  # fmt: skip

    sizes = target.mix_gradient_tiles(block_for(width))
    stream_grad, bank_grad = empty_like(stream), bank[0].new_empty(len(bank), *stream.shape)
    shares = norm.new_empty(2, cdiv(rows, sizes["ROWS"]), width)
    launch(
        _mix_backward, shares.shape[1] * cdiv(width, sizes["BLOCK"]), stream, *slots,
        scorer[0].float() * scorer[1][0].float(), weight, grad, carried.contiguous(), norm, terms,
        stream_grad, bank_grad, *shares, rows, len(bank), width, **sizes,
    )  # fmt: skip
    query_grad, weight_grad = shares.sum(1)
    scorer_grads = [(query_grad * other).view(own.shape).to(own.dtype) for own, other in (scorer, scorer[::-1])]
    return [stream_grad, *bank_grad, *scorer_grads, weight_grad.to(weight.dtype)]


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
        summed_grad, *others = _mixture_backward(stream_grad, grad, summed, bank, scorer, weight, eps)
    else:
        summed_grad, weight_grad = rms_norm_backward(grad, summed, weight, eps)
        summed_grad, others = summed_grad.add_(stream_grad), [*map(torch.zeros_like, scorer), weight_grad]
    return [*(summed_grad.to(x.dtype) for x in (stream, update) if x is not None), *others]
