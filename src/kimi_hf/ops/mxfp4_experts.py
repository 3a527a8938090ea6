"""Routed experts whose weights stay in MXFP4."""

from typing import Any

import torch
from torch import Tensor

from .activations import glu

GROUP_SIZE = 32
E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def unpack_mxfp4(packed: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Expand codes [..., inputs / 2] and scales [..., inputs / 32] to [..., inputs]."""
    values = [sign * magnitude for sign in (1.0, -1.0) for magnitude in E2M1_MAGNITUDES]
    pairs = torch.tensor([(low, high) for high in values for low in values], device=packed.device)  # [256, 2]
    groups = torch.nn.functional.embedding(packed.int(), pairs).view(*scales.shape, GROUP_SIZE)
    # A scale is a float32 exponent field. Zero stands for 2^-127, the subnormal with only bit 22 set.
    powers = (scales.int() * (1 << 23)).clamp_min(1 << 22).view(torch.float32)
    return (groups * powers.unsqueeze(-1)).flatten(-2).to(dtype)


class _PackedLinear(torch.autograd.Function):
    """Unpacks the weight again for backward, where autograd would keep the expanded one."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
        ctx.save_for_backward(packed, scales)
        return x @ unpack_mxfp4(packed, scales, x.dtype).T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        packed, scales = ctx.saved_tensors
        return grad @ unpack_mxfp4(packed, scales, grad.dtype), None, None


def mxfp4_experts(
    x: Tensor,  # [tokens, width]
    experts: Tensor,  # [tokens, top_k]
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
    total = torch.zeros_like(x, dtype=torch.float32)
    counts = torch.bincount(experts.flatten(), minlength=len(gate_up)).tolist()
    for expert, pairs in enumerate(experts.flatten().argsort().split(counts)):
        if len(pairs):
            tokens = pairs // experts.shape[1]
            gate, up = _PackedLinear.apply(x[tokens], gate_up[expert], gate_up_scales[expert]).chunk(2, -1)
            out = _PackedLinear.apply(glu(gate, up, activation, beta, linear_beta), down[expert], down_scales[expert])
            total.index_add_(0, tokens, out.float() * weights.flatten()[pairs, None])
    return total.to(x.dtype)
