"""MXFP4 as compressed-tensors stores it: two E2M1 codes a byte along the inputs, one power-of-two scale per 32."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..ops.packed_products import E2M1_MAGNITUDES, GROUP_SIZE
from .base import ConfiguredFormat, Layout, compressed_tensors_settings

MXFP4_NAME = "mxfp4-pack-quantized"


@dataclass(frozen=True)
class Mxfp4(ConfiguredFormat):
    coding = "e2m1"
    marks = ("weight_packed", "weight_scale")

    def __str__(self) -> str:
        return "MXFP4"

    def layout(self, outputs: int, inputs: int) -> Layout:
        return {
            "weight_packed": ((outputs, inputs // 2), torch.uint8),
            "weight_scale": ((outputs, inputs // GROUP_SIZE), torch.uint8),
        }

    def block(self, inputs: int) -> list[int]:
        return [1, GROUP_SIZE]

    def operands(self, tensors: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        return tensors["weight_packed"], tensors["weight_scale"]

    def stored_operands(self) -> tuple[str, str, None]:
        return "weight_packed", "weight_scale", None

    def quantize(self, weight: Tensor) -> dict[str, Tensor]:
        return dict(zip(("weight_packed", "weight_scale"), pack_mxfp4(weight), strict=True))

    def settings(self) -> dict[str, Any]:
        return mxfp4_settings()


def mxfp4_settings() -> dict[str, Any]:
    """Gives the `quantization_config` of a checkpoint whose routed experts, and nothing else, are MXFP4."""
    weights = {"type": "float", "group_size": GROUP_SIZE, "symmetric": True, "scale_dtype": "torch.uint8"}
    return compressed_tensors_settings(MXFP4_NAME, weights)


def pack_mxfp4(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Rounds [..., inputs] to MXFP4: uint8 codes [..., inputs / 2] and uint8 scales [..., inputs / 32]."""
    groups = weight.float().unflatten(-1, (-1, GROUP_SIZE))
    sizes = groups.abs()

    def rounded(exponents: Tensor) -> tuple[Tensor, Tensor]:
        """Gives the codes of the magnitudes, and each group's squared error in units of its scale."""
        scaled = sizes / exponents.exp2()
        # E2M1 steps by 1/2 up to 2, by 1 up to 4, and then by 2.
        codes = torch.minimum(2 * scaled, torch.minimum(scaled + 2, scaled / 2 + 4)).round_().clamp_max_(7)
        values = torch.maximum(codes / 2, torch.maximum(codes - 2, 2 * codes - 8))
        return codes, values.sub_(scaled).square_().sum(-1, keepdim=True)

    # The smallest scale that clips nothing, or half of it where that comes closer: a value just over 6 would otherwise
    # coarsen its whole group. Values that already are MXFP4 stay unchanged.
    widest = (sizes.amax(-1, keepdim=True) / E2M1_MAGNITUDES[-1]).log2().ceil().clamp(-126, 127)
    (codes, error), (finer, finer_error) = rounded(widest), rounded(widest - 1)
    clipped = (finer_error < 4 * error) & (widest > -126)
    codes = torch.where(clipped, finer, codes).to(torch.uint8) + 8 * (groups < 0).to(torch.uint8)
    low, high = codes.flatten(-2).unflatten(-1, (-1, 2)).unbind(-1)
    return low + 16 * high, (widest + 127 - clipped.float()).squeeze(-1).to(torch.uint8)
