"""MXFP4 as compressed-tensors stores it: two E2M1 codes a byte along the inputs, one power-of-two scale per 32."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..ops.codings import E2M1_MAGNITUDES, GROUP_SIZE
from .disk_formats import ConfiguredFormat, compressed_tensors_settings
from .weight_formats import Layout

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

    def quantize(self, weight: Tensor) -> dict[str, Tensor]:
        return dict(zip(("weight_packed", "weight_scale"), pack_mxfp4(weight), strict=True))

    def settings(self) -> dict[str, Any]:
        return mxfp4_settings()


def mxfp4_settings() -> dict[str, Any]:
    """The `quantization_config` of a checkpoint whose routed experts, and nothing else, are MXFP4."""
    weights = {"type": "float", "group_size": GROUP_SIZE, "symmetric": True, "scale_dtype": "torch.uint8"}
    return compressed_tensors_settings(MXFP4_NAME, weights)


def pack_mxfp4(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Round [..., inputs] to MXFP4: uint8 codes [..., inputs / 2] and uint8 scales [..., inputs / 32]."""
    groups = weight.float().unflatten(-1, (-1, GROUP_SIZE))
    magnitudes = groups.new_tensor(E2M1_MAGNITUDES)
    # The smallest scale that clips nothing. It leaves values that already are MXFP4 unchanged.
    exponents = (groups.abs().amax(-1, keepdim=True) / magnitudes[-1]).log2().ceil().clamp(-126, 127)
    midpoints = (magnitudes[1:] + magnitudes[:-1]) / 2
    codes = torch.bucketize(groups.abs() / exponents.exp2(), midpoints) + 8 * (groups < 0)
    low, high = codes.flatten(-2).unflatten(-1, (-1, 2)).unbind(-1)
    return (low + 16 * high).to(torch.uint8), (exponents.squeeze(-1) + 127).to(torch.uint8)
