"""Routed experts in MXFP4 and INT4. A step's few rows go through the vector cores, and a prompt's through the cube."""

from __future__ import annotations

from functools import partial
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..common import grouped_products
from ..common.activations import situ_constants
from ..common.addresses import placeholders
from ..common.launch import cdiv, from_planes, launch, require, require_float, to_planes
from . import target, vendor
from .activations import glu
from .four_bit import expanded
from .row_products import by_rows, row_products, takes_widths
from .vendor_experts import by_sorted_rows
from .waves import WEIGHTS_AT_ONCE, groups_of_rows, in_waves, is_a_step

_FEW_ROWS = 64  # or two for each expert: expanding one, writing it and reading it again costs about two products


def packed_linear(
    x: Tensor, codes: Tensor, scales: Tensor, ends: Tensor | None, coding: str, block: list[int], transposed: bool
) -> Tensor:
    require(codes.is_contiguous(), "codes as they are stored")
    inputs = codes.shape[2] * codes.element_size() * 2
    if coding not in ("e2m1", "int4") or ends is None or list(block) != [1, 32] or inputs % 32:
        return grouped_products.packed_linear(x, codes, scales, ends, coding, block, transposed)
    require_float(x)
    scales = scales.contiguous()
    if transposed:
        return from_planes(_on_the_cube(x, codes, scales, ends, coding, True), 4)
    if is_a_step(x, ends) and takes_widths(inputs, 0):
        return row_products(x, groups_of_rows(x, ends), codes, scales, coding)
    return _on_the_cube(to_planes(x, 4), codes, scales, ends, coding, False)


def _on_the_cube(x: Tensor, codes: Tensor, scales: Tensor, ends: Tensor, coding: str, transposed: bool) -> Tensor:
    """Does `packed_linear` on the cube. The axis that meets the matrices' inputs is in plane order."""
    multiply = vendor.grouped_linear if x.device.type == "npu" else grouped_products.grouped_linear

    def product(rows: Tensor, groups: Tensor, ends: Tensor) -> Tensor:
        weights = expanded(groups, codes, scales, coding, x.dtype)
        return multiply(rows, weights.mT if transposed else weights, ends)

    return in_waves(x, ends, WEIGHTS_AT_ONCE // (2 * codes[0].nbytes), product)


@triton.jit(do_not_specialize=["tasks"])
def _sum_rows(tasks, ROWS, PLACES, WEIGHTS, OUT, TOP_K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """A task is BLOCK channels of a token, whose rows are read where they lie."""
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        token, column = task // blocks, task % blocks * BLOCK + tl.arange(0, BLOCK)
        total = tl.zeros((BLOCK,), tl.float32)
        for choice in range(TOP_K):
            place, weight = tl.load(PLACES + token * TOP_K + choice), tl.load(WEIGHTS + token * TOP_K + choice)
            total += tl.load(ROWS + place * WIDTH + column, column < WIDTH, 0.0).to(tl.float32) * weight.to(tl.float32)
        tl.store(OUT + tl.cast(token, tl.int64) * WIDTH + column, total.to(OUT.dtype.element_ty), column < WIDTH)


def _add_up(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    (tokens, top_k), width = weights.shape, rows.shape[1]
    out, block = rows.new_empty(tokens, width), target.extent(min(width, 4096))
    launch(_sum_rows, tokens * cdiv(width, block), rows, places, weights.contiguous(), out, top_k, width, block)
    return out


def _experts(
    coding: str,
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    gate_up_scales: Tensor,
    down: Tensor,
    down_scales: Tensor,
    activation: str,
    beta: float | None,
    linear_beta: float | None,
) -> Tensor:
    require_float(x)
    situ_constants(x, activation, beta, linear_beta)
    matrices = [matrix.contiguous() for matrix in (gate_up, gate_up_scales, down, down_scales)]
    few = len(x) <= _FEW_ROWS or experts.numel() <= 2 * len(gate_up)
    if few and takes_widths(x.shape[1], gate_up.shape[1] // 2):
        return by_rows(x, experts, weights, matrices, None, coding, activation, beta, linear_beta)

    def products(rows: Tensor, ends: Tensor) -> Tensor:
        gate, up = _on_the_cube(rows, *matrices[:2], ends, coding, False).chunk(2, 1)
        rows = to_planes(glu(gate, up, activation, beta, linear_beta), 4)
        return _on_the_cube(rows, *matrices[2:], ends, coding, False)

    return by_sorted_rows(products, _add_up, to_planes(x, 4), experts, weights, len(gate_up))


def experts_at(
    x: Tensor, experts: Tensor, weights: Tensor, table: Tensor, like: list[Tensor], coding: str, *activation: Any
) -> Tensor:
    """Does what `mxfp4_experts` or `int4_experts` does, for four stacks `like` these, by the addresses in `table`.

    Each pair reads its expert, so with more than one token a cold one may cross the link several times.
    """
    return by_rows(x, experts, weights, placeholders(like, x.device), table, coding, *activation)


mxfp4_experts, int4_experts = partial(_experts, "e2m1"), partial(_experts, "int4")
