"""RMS norms, and the mixture of attention residuals that ends in one. Statistics are in float32."""

import torch
from torch import Tensor


def _unit_rms(x: Tensor, eps: float) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return (_unit_rms(x, eps) * weight).to(x.dtype)


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    return (_unit_rms(x, eps) * weight * gate.float().sigmoid()).to(x.dtype)


def residual_mix(
    stream: Tensor,  # [..., width], the running sum
    update: Tensor | None,  # [..., width], a sub-layer's output that is not yet added to it
    bank: list[Tensor],  # each [..., width]
    score_norm: Tensor | None,  # [width]
    score_proj: Tensor | None,  # [1, width]
    weight: Tensor,  # [width], of the norm after the mixture
    eps: float,
) -> tuple[Tensor, Tensor]:
    """Gives the updated stream, and the normalised softmax mixture of it and the bank."""
    if update is not None:
        stream = stream + update
    if score_norm is None or score_proj is None:
        return stream, rms_norm(stream, weight, eps)
    return stream, rms_norm(mix_residuals(stream, bank, score_norm, score_proj, eps), weight, eps).to(stream.dtype)


def mix_residuals(stream: Tensor, bank: list[Tensor], score_norm: Tensor, score_proj: Tensor, eps: float) -> Tensor:
    """Gives the softmax mixture of the stream and the bank, before its norm and in float32."""
    sources = [*bank, stream]
    query = score_norm.float() * score_proj[0].float()
    shares = torch.stack([(_unit_rms(source, eps) * query).sum(-1) for source in sources], -1).softmax(-1)
    mixture = shares[..., -1:] * stream
    for index, source in enumerate(bank):
        mixture = mixture + shares[..., index, None] * source
    return mixture
