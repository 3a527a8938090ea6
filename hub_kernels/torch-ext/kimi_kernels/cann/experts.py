"""Routed experts in MXFP4 and INT4. A step's few rows go through the vector cores, and a prompt's through the cube."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor

from ..common import grouped_products
from ..common.activations import glu, situ_constants
from ..common.addresses import placeholders
from ..common.launch import from_planes, require, require_float, to_planes
from ..common.routing import weighted_sum
from . import vendor
from .four_bit import expanded, row_products
from .vendor_experts import by_sorted_rows
from .waves import WEIGHTS_AT_ONCE, in_waves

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
    multiply = vendor.grouped_linear if x.device.type == "npu" else grouped_products.grouped_linear

    def product(rows: Tensor, groups: Tensor, ends: Tensor) -> Tensor:
        weights = expanded(groups, codes, scales, coding, x.dtype)
        return multiply(rows, weights.mT if transposed else weights, ends)

    out = in_waves(x if transposed else to_planes(x, 4), ends, WEIGHTS_AT_ONCE // (codes.shape[1] * inputs), product)
    return from_planes(out, 4) if transposed else out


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
    if len(x) > _FEW_ROWS and experts.numel() > 2 * len(gate_up):
        return by_sorted_rows(packed_linear, glu, coding, x, experts, weights, *matrices, activation, beta, linear_beta)
    return _by_rows(x, experts, weights, matrices, None, len(gate_up), coding, activation, beta, linear_beta)


def _by_rows(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    matrices: list[Tensor],
    table: Tensor | None,
    held: int,
    coding: str,
    *activation: Any,
) -> Tensor:
    experts, second = experts.int().contiguous(), None if table is None else table[:, 2:]
    gate, up = row_products(x, experts, *matrices[:2], coding, table, held).chunk(2, 1)
    pairs = row_products(glu(gate, up, *activation), experts, *matrices[2:], coding, second, held)
    return weighted_sum(pairs, weights, experts, held)


def experts_at(
    x: Tensor, experts: Tensor, weights: Tensor, table: Tensor, like: list[Tensor], coding: str, *activation: Any
) -> Tensor:
    """As `mxfp4_experts` or `int4_experts`, for four stacks `like` these, whose entries' addresses are in `table`.

    Each pair reads its expert, so with more than one token a cold one may cross the link several times.
    """
    return _by_rows(x, experts, weights, placeholders(like, x.device), table, len(table) - 1, coding, *activation)


mxfp4_experts, int4_experts = partial(_experts, "e2m1"), partial(_experts, "int4")
