"""8-bit floats with a float scale for each block of outputs and inputs. The last blocks may be partial."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import E4M3_LARGEST, ConfiguredFormat, Header, Layout, float_type, round_to_e4m3


@dataclass(frozen=True)
class BlockFp8(ConfiguredFormat):
    coding = "e4m3"
    marks = ("weight_scale_inv",)  # despite its name, it multiplies

    size: tuple[int, int] = (128, 128)
    scale_type: torch.dtype = torch.float32

    def __str__(self) -> str:
        return "block FP8"

    def layout(self, outputs: int, inputs: int) -> Layout:
        blocks = -(-outputs // self.size[0]), -(-inputs // self.size[1])
        return {"weight": ((outputs, inputs), torch.uint8), "weight_scale_inv": (blocks, self.scale_type)}

    def block(self, inputs: int) -> list[int]:
        return list(self.size)

    def operands(self, tensors: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        return tensors["weight"], tensors["weight_scale_inv"]

    def quantize(self, weight: Tensor) -> dict[str, Tensor]:
        (outputs, inputs), (high, wide) = weight.shape, self.size
        padded = F.pad(weight.float(), (0, -inputs % wide, 0, -outputs % high))
        blocks = padded.unflatten(1, (-1, wide)).unflatten(0, (-1, high))
        scales = (blocks.abs().amax((1, 3)) / E4M3_LARGEST).clamp_min(torch.finfo(self.scale_type).tiny)
        scales = scales.to(self.scale_type)
        scaled = (blocks / scales[:, None, :, None]).view(padded.shape)[:outputs, :inputs]
        return {"weight": round_to_e4m3(scaled).contiguous(), "weight_scale_inv": scales}

    def settings(self) -> dict[str, Any]:
        block = list(self.size)
        return {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block}

    def as_stored(self, headers: Mapping[str, Header]) -> ConfiguredFormat | None:
        eight_bit = "weight" in headers and headers["weight"].dtype == torch.float8_e4m3fn
        scale_type = float_type(headers.get("weight_scale_inv"), self.scale_type)
        return replace(self, scale_type=scale_type) if eight_bit or super().as_stored(headers) else None
