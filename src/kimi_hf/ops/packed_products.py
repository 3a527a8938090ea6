"""Products with weights that stay quantised. No expanded weight is kept, for backward either."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .activations import glu
from .codings import GROUP_SIZE, decode
from .grouped_linear import split_groups


class _Product(torch.autograd.Function):
    """Decodes the weight again for backward, where autograd would keep the expanded one."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, codes: Tensor, scales: Tensor, coding: str, block: Sequence[int], back: bool
    ) -> Any:
        ctx.save_for_backward(codes, scales)
        ctx.reverse = coding, block, not back
        weight = decode(codes, scales, coding, block, x.dtype)
        return x @ (weight if back else weight.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Product.apply(grad, *ctx.saved_tensors, *ctx.reverse), *[None] * 5


def packed_linear(
    x: Tensor,  # [rows, inputs], sorted by group
    codes: Tensor,  # [groups, ...], as `coding` packs [outputs, inputs]
    scales: Tensor,  # [groups, blocks of outputs, blocks of inputs]
    ends: Tensor | None,  # [groups], where each group's rows end; None for one group
    coding: str,
    block: list[int],
    transposed: bool,
) -> Tensor:
    """[rows, outputs]. Transposed, it maps outputs to inputs, as backward does."""
    groups = [(0, x)] if ends is None or not len(x) else split_groups(x, ends)
    return torch.cat([_Product.apply(rows, codes[at], scales[at], coding, block, transposed) for at, rows in groups])


def quantized_linear(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,  # one for each output, or MXFP4's
    shifts: Tensor | None,  # [groups, outputs, ...], ModelSlim's `scale_bias`, which only an NPU's operator needs
    ends: Tensor | None,
    coding: str,
) -> Tensor:
    """`packed_linear` of inputs that are rounded to 8 bits: integers with a scale a row, or for MXFP4, MXFP8."""
    groups = x.float().unflatten(1, (-1, GROUP_SIZE if coding == "e2m1" else x.shape[1]))
    peaks = groups.abs().amax(2, keepdim=True).clamp_min(2.0**-100)
    if coding == "e2m1":
        steps = (peaks.log2().floor() - 8).exp2()
        scaled = (groups / steps).clamp(-448, 448)
        spacing = (scaled.abs().clamp_min(2.0**-6).log2().floor() - 3).exp2()  # E4M3's, a type that NPUs lack
        rounded = (scaled / spacing).round() * spacing * steps
    else:
        rounded = (groups * (127 / peaks)).round() * (peaks / 127)
    return packed_linear(rounded.flatten(1), codes, scales, ends, coding, [1, groups.shape[2]], False).to(x.dtype)


def mxfp4_experts(
    x: Tensor,  # [tokens, width]
    experts: Tensor,  # [tokens, top_k]; a choice beyond the last expert is elsewhere, and adds nothing
    weights: Tensor,  # [tokens, top_k], float32
    gate_up: Tensor,  # [experts, 2 * inner, width / 2], the gate's rows first
    gate_up_scales: Tensor,  # [experts, 2 * inner, width / 32]
    down: Tensor,  # [experts, width, inner / 2]
    down_scales: Tensor,  # [experts, width, inner / 32]
    activation: str,
    beta: float | None,
    linear_beta: float | None,
) -> Tensor:
    """The weighted sum of each token's experts, [tokens, width]."""
    matrices = (gate_up, gate_up_scales), (down, down_scales)
    return _experts(x, experts, weights, matrices, "e2m1", (activation, beta, linear_beta))


def int4_experts(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    gate_up: Tensor,  # [experts, 2 * inner, width / 8]
    gate_up_scales: Tensor,
    down: Tensor,  # [experts, width, inner / 8]
    down_scales: Tensor,
    activation: str,
    beta: float | None,
    linear_beta: float | None,
) -> Tensor:
    """As `mxfp4_experts`, for the coding "int4" with float scales."""
    matrices = (gate_up, gate_up_scales), (down, down_scales)
    return _experts(x, experts, weights, matrices, "int4", (activation, beta, linear_beta))


def _experts(
    x: Tensor, experts: Tensor, weights: Tensor, matrices: Sequence[tuple[Tensor, Tensor]], coding: str, activation: Any
) -> Tensor:
    def product(rows: Tensor, matrix: int, expert: int) -> Tensor:
        codes, scales = matrices[matrix]
        return _Product.apply(rows, codes[expert], scales[expert], coding, (1, GROUP_SIZE), False)

    total = torch.zeros_like(x, dtype=torch.float32)
    held = len(matrices[0][0])
    counts = torch.bincount(experts.flatten(), minlength=held).tolist()
    for expert, pairs in enumerate(experts.flatten().argsort().split(counts)[:held]):
        if len(pairs):
            tokens = pairs // experts.shape[1]
            gate, up = product(x[tokens], 0, expert).chunk(2, -1)
            out = product(glu(gate, up, *activation), 1, expert)
            total.index_add_(0, tokens, out.float() * weights.flatten()[pairs, None])
    return total.to(x.dtype)
