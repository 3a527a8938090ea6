"""The routed experts on `wide_product`, with adapters and a backward pass. Every intermediate is in group order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ..common.activations import situ_constants, situ_slopes
from ..common.grouped_products import grouped_linear, grouped_outer
from ..common.launch import block_for, cdiv, launch, require
from ..common.routing import weighted_sum
from . import target
from .experts import products, routed_experts
from .sorting import sort_by_expert
from .wide_products import SIDE, Matrix, Sorted, natural_place, wide_product

Adapter = tuple[str, Tensor, Tensor, float]  # as in `kimi_hf.experts.spec`


@triton.jit(do_not_specialize=["tasks"])
def _spread(
    tasks, X, PLACES, OUT, TOP_K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, GROUPED: tl.constexpr
):
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    task = tl.program_id(0)
    token, column = tl.cast(task // blocks, tl.int64), task % blocks * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + token * WIDTH + (natural_place(column) if GROUPED else column), column < WIDTH)
    for slot in tl.static_range(TOP_K):
        place = tl.load(PLACES + token * TOP_K + slot)
        tl.store(OUT + place.to(tl.int64) * WIDTH + column, x, column < tl.where(place < 0, 0, WIDTH))


def _sorted_rows(x: Tensor, order: Tensor, grouped: bool) -> Tensor:
    """Gives each token once for each of its experts. A token is read once, and written to all its places."""
    places = order.new_full((len(order) + 1,), -1)  # the last takes the entries of `order` that list no pair
    places[order] = torch.arange(len(order), dtype=order.dtype, device=order.device)
    (tokens, width), rows, block = x.shape, x.new_empty(len(order), x.shape[1]), target.ELEMENTWISE_BLOCK
    launch(
        _spread, tokens * cdiv(width, block), x.contiguous(), places, rows, len(order) // tokens, width, block, grouped
    )
    return rows


@triton.jit(do_not_specialize=["tasks"])
def _weighted_glu_backward(
    tasks, GRAD, GATE_UP, ORDER, WEIGHTS, GATE_UP_GRAD, WEIGHT_GRAD,
    INNER: tl.constexpr, BLOCK: tl.constexpr, BETA: tl.constexpr, LINEAR_BETA: tl.constexpr,
):  # fmt: skip
    """GRAD lacks the pair's routing weight. So its product with the activation is that weight's gradient."""
    task = tl.program_id(0)
    start, pair = tl.cast(task, tl.int64) * INNER, tl.load(ORDER + task)
    weight, product = tl.load(WEIGHTS + pair).to(tl.float32), tl.zeros((BLOCK,), tl.float32)
    for first in range(0, INNER, BLOCK):
        column = first + tl.arange(0, BLOCK)
        at, inside = 2 * start + column, column < INNER
        grad = tl.load(GRAD + start + column, inside, 0.0).to(tl.float32)
        gate, up = tl.load(GATE_UP + at, inside, 0.0), tl.load(GATE_UP + INNER + at, inside, 0.0)
        hidden, by_gate, by_up = situ_slopes(gate.to(tl.float32), up.to(tl.float32), BETA, LINEAR_BETA)
        product += grad * hidden
        tl.store(GATE_UP_GRAD + at, (grad * weight * by_gate).to(gate.dtype), inside)
        tl.store(GATE_UP_GRAD + INNER + at, (grad * weight * by_up).to(gate.dtype), inside)
    tl.store(WEIGHT_GRAD + pair, tl.sum(product).to(WEIGHT_GRAD.dtype.element_ty))


def _suits(x: Tensor, experts: Tensor, matrices: Sequence[Tensor]) -> bool:
    count, outputs, _ = matrices[0].shape
    return target.goes_wide(experts.numel() / count) and x.shape[1] % SIDE == outputs // 2 % SIDE == 0


def _prepare(x: Tensor, experts: Tensor, matrices: Sequence[Tensor], coding: str) -> tuple[Matrix, Matrix, Sorted]:
    count = len(matrices[0])
    pairs = Sorted(*sort_by_expert(experts, count, target.wide_tiles(experts.numel() / count, x.dtype)["PAIRS"][-1]))
    return Matrix(*matrices[:2], coding, True), Matrix(*matrices[2:], coding, False), pairs


def _products(x: Tensor, experts: Tensor, matrices: list[Tensor], coding: str, activation: dict[str, object]) -> Tensor:
    if not _suits(x, experts, matrices):
        return products(x, experts, matrices, coding, activation)
    first, second, pairs = _prepare(x, experts, matrices, coding)
    rows, hidden = _sorted_rows(x, pairs.order, True), x.new_empty(experts.numel(), first.codes.shape[1] // 2)
    wide_product(rows, first, pairs, hidden, activation=activation)
    return wide_product(hidden, second, pairs, rows)


mxfp4_experts, int4_experts = partial(routed_experts, _products, "e2m1"), partial(routed_experts, _products, "int4")


class _Trainable(torch.autograd.Function):
    """`a1` and `b1` adapt the first matrix, and `a2` and `b2` the second. A pair may be None."""

    @staticmethod
    def forward(ctx: Any, settings: Any, x: Tensor, experts: Tensor, weights: Tensor, *tensors: Any) -> Tensor:
        (coding, activation, kept_for_backward), (*matrices, a1, b1, a2, b2) = settings, tensors
        first, second, pairs = _prepare(x, experts, matrices, coding)
        numbers = torch.arange(len(first.codes), dtype=experts.dtype, device=x.device)
        ends = torch.searchsorted(experts.flatten()[pairs.order], numbers, right=True)
        rows, hidden = _sorted_rows(x, pairs.order, True), x.new_empty(experts.numel(), first.codes.shape[1] // 2)
        gate_up = x.new_empty(len(hidden), 2 * hidden.shape[1]) if any(ctx.needs_input_grad) else None

        reduced1 = None if a1 is None else grouped_linear(rows, a1, ends)
        low_rank = None if a1 is None else (reduced1, b1)
        wide_product(rows, first, pairs, hidden, low_rank=low_rank, activation=activation, gate_up=gate_up)
        reduced2 = None if a2 is None else grouped_linear(hidden, a2, ends)

        ctx.coding, ctx.caps = coding, (activation["BETA"], activation["LINEAR_BETA"])
        ctx.save_for_backward(
            *matrices, *pairs, ends, weights, gate_up,
            None if a1 is None else rows, reduced1, a1, b1, None if a2 is None else hidden, reduced2, a2, b2,
        )  # fmt: skip
        down = partial(wide_product, hidden, second, pairs, low_rank=None if a2 is None else (reduced2, b2))
        return kept_for_backward(lambda: weighted_sum(down(torch.empty_like(rows)), weights))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *matrices, order, tiles, ends, weights, gate_up, rows, reduced1, a1, b1, hidden, reduced2, a2, b2 = (
            ctx.saved_tensors
        )
        first, second = Matrix(*matrices[:2], ctx.coding, True), Matrix(*matrices[2:], ctx.coding, False)
        back = partial(wide_product, pairs=Sorted(order, tiles), transposed=True)
        x_grad, factor_grads, inner = None, [None] * 4, gate_up.shape[1] // 2

        grads, low_rank = _sorted_rows(grad, order, False), None
        if a2 is not None:
            low_rank, weight = (grouped_linear(grads, b2.mT, ends), a2), weights.flatten()[order, None]
            factor_grads[2] = grouped_outer((low_rank[0] * weight).to(grad.dtype), hidden, ends)
            factor_grads[3] = grouped_outer(grads, (reduced2 * weight).to(grad.dtype), ends)
        grads = back(grads, second, out=grad.new_empty(len(order), inner), low_rank=low_rank)

        gate_up_grad, weights_grad = torch.empty_like(gate_up), torch.empty_like(weights)
        block = min(block_for(inner), target.ELEMENTWISE_BLOCK)
        launch(
            _weighted_glu_backward, len(order), grads, gate_up, order, weights, gate_up_grad, weights_grad,
            inner, block, *ctx.caps,
        )  # fmt: skip
        del grads

        low_rank = None if a1 is None else (grouped_linear(gate_up_grad, b1.mT, ends), a1)
        if a1 is not None:
            factor_grads[:2] = grouped_outer(low_rank[0], rows, ends), grouped_outer(gate_up_grad, reduced1, ends)
        if ctx.needs_input_grad[1]:
            by_pair = back(gate_up_grad, first, out=grad.new_empty(len(order), grad.shape[1]), low_rank=low_rank)
            x_grad = weighted_sum(by_pair, torch.ones_like(weights))
        return None, x_grad, None, weights_grad, *[None] * len(matrices), *factor_grads


def _in_group_order(factor: Tensor, axis: int, dtype: torch.dtype) -> Tensor:
    planes = factor.unflatten(axis, (-1, 8, 4)).transpose(axis + 1, axis + 2)
    return planes.to(dtype, memory_format=torch.contiguous_format).flatten(axis, axis + 2)


def _joined(adapters: Sequence[Adapter], names: tuple[str, ...], dtype: torch.dtype) -> list[Tensor | None]:
    """Joins the adapters of the matrices `names`, whose outputs follow each other. The rank is a multiple of 16."""
    a_parts, b_parts = [], []
    for name, a, b, scale in adapters:
        if name in names:
            a_parts.append(_in_group_order(a, 2, dtype))
            b, part = (b.to(dtype) if name == "w2" else _in_group_order(b, 1, dtype)) * scale, names.index(name)
            b_parts.append(F.pad(b, (0, 0, part * b.shape[1], (len(names) - 1 - part) * b.shape[1])))
    if not a_parts:
        return [None, None]
    if spare := -sum(a.shape[1] for a in a_parts) % 16:
        a_parts[-1], b_parts[-1] = F.pad(a_parts[-1], (0, 0, 0, spare)), F.pad(b_parts[-1], (0, spare))
    return [torch.cat(a_parts, 1), torch.cat(b_parts, 2)]


def trainable_experts(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    matrices: Sequence[Tensor],
    coding: str,
    activation: tuple[str, float | None, float | None],
    adapters: Sequence[Adapter],
    kept_for_backward: Callable[[Callable[[], Tensor]], Tensor],
) -> Tensor:
    """Does `Products.multiply`, differentiably, for the 4-bit `matrices` of `mxfp4_experts` or `int4_experts`.

    Backward does not need the second product, so that is run through `kept_for_backward`, which may know its result.
    """
    require(_suits(x, experts, matrices) and x.dtype != torch.float64, f"many rows, and widths in whole {SIDE}s")
    factors = *_joined(adapters, ("w1", "w3"), x.dtype), *_joined(adapters, ("w2",), x.dtype)
    tensors = x, experts.int().contiguous(), weights.contiguous(), *(matrix.contiguous() for matrix in matrices)
    return _Trainable.apply((coding, situ_constants(x, *activation), kept_for_backward), *tensors, *factors)
