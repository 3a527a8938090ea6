"""Products with weights that stay quantised. No expanded weight is kept, for backward either.

A weight is its code's value times the scale of its block.

    e2m1       uint8 [outputs, inputs / 2]  4-bit floats, the even input in the low nibble
    int4       int32 [outputs, inputs / 8]  nibbles less 8, the first input lowest
    int4_rows  int8 [outputs / 2, inputs]   two's complement nibbles, the even output in the low one
    int8       int8 [outputs, inputs]
    e4m3       uint8 [outputs, inputs]      the bits of 8-bit floats, a type that NPUs lack

Scales are floats, or uint8 exponents with a bias of 127. A matrix's last blocks may be partial.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .moe import glu, split_groups

E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
GROUP_SIZE = 32  # inputs to a scale, in the formats that have a fused operator

_NIBBLES: dict[str, Sequence[float]] = {
    "e2m1": [sign * magnitude for sign in (1.0, -1.0) for magnitude in E2M1_MAGNITUDES],
    "int4": range(-8, 8),
    "int4_rows": [*range(8), *range(-8, 0)],
}
# The values that each of the 256 bytes holds.
_BYTES = {coding: [(low, high) for high in values for low in values] for coding, values in _NIBBLES.items()} | {
    "e4m3": torch.arange(256, dtype=torch.uint8, device="cpu").view(torch.float8_e4m3fn).unsqueeze(1).tolist()
}


def matrix_shape(codes: Tensor, coding: str) -> tuple[int, int]:
    """Gives the outputs and inputs of the matrices that `codes` hold."""
    rows, columns = codes.shape[-2:]
    return rows * (2 if coding == "int4_rows" else 1), columns * {"e2m1": 2, "int4": 8}.get(coding, 1)


def decode(codes: Tensor, scales: Tensor, coding: str, block: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Gives the weights, [..., outputs, inputs]. `block` is the outputs and inputs that share a scale."""
    values, (outputs, inputs) = code_values(codes, coding), matrix_shape(codes, coding)
    if scales.dtype == torch.uint8:  # a float32 exponent field. Zero stands for 2^-127, a subnormal.
        scales = (scales.int() * (1 << 23)).clamp_min(1 << 22).view(torch.float32)
    if block[0] > 1:
        scales = scales.unsqueeze(-2).expand(*scales.shape[:-1], block[0], -1).flatten(-3, -2)[..., :outputs, :]
    groups = (F.pad(values, (0, -inputs % block[1])) if inputs % block[1] else values).unflatten(-1, (-1, block[1]))
    return (groups * scales.float().unsqueeze(-1)).flatten(-2)[..., :inputs].to(dtype)


def code_values(codes: Tensor, coding: str) -> Tensor:
    """Gives the codes' values before scaling, as float32 [..., outputs, inputs]."""
    if coding == "int8":
        return codes.float()
    table = torch.tensor(_BYTES[coding], dtype=torch.float32, device=codes.device)
    values = F.embedding(codes.contiguous().view(torch.uint8).int(), table)
    return values.movedim(-1, -2).flatten(-3, -2) if coding == "int4_rows" else values.flatten(-2)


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
    """Multiplies each group's rows by its quantised weight, giving [rows, outputs].

    If `transposed`, it maps outputs to inputs, as backward does.
    """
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
    """Does `packed_linear` on inputs rounded to 8 bits: integers with a scale a row, or MXFP8 for MXFP4 weights."""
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
    """Gives the weighted sum of each token's experts, [tokens, width]."""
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
    """Does what `mxfp4_experts` does, for the coding "int4" with float scales."""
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
