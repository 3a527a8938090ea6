"""INT4 as compressed-tensors stores it: eight codes to an int32 along the inputs, and a float scale for each group."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..ops.packed_products import GROUP_SIZE
from .base import ConfiguredFormat, Header, Layout, compressed_tensors_settings, float_type, round_to_integers

INT4_NAME = "pack-quantized"


@dataclass(frozen=True)
class Int4(ConfiguredFormat):
    coding = "int4"
    marks = ("weight_packed", "weight_scale")

    group: int = GROUP_SIZE
    scale_type: torch.dtype = torch.bfloat16

    def __str__(self) -> str:
        return "INT4"

    def layout(self, outputs: int, inputs: int) -> Layout:
        return {
            "weight_packed": ((outputs, inputs // 8), torch.int32),
            "weight_scale": ((outputs, -(-inputs // self.group)), self.scale_type),
        }

    def block(self, inputs: int) -> list[int]:
        return [1, self.group]

    def operands(self, tensors: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        return tensors["weight_packed"], tensors["weight_scale"]

    def stored_operands(self) -> tuple[str, str, None]:
        return "weight_packed", "weight_scale", None

    def quantize(self, weight: Tensor) -> dict[str, Tensor]:
        codes, scales = round_to_integers(weight, 4, self.group, self.scale_type)
        low, high = (codes + 8).to(torch.uint8).unflatten(-1, (-1, 2)).unbind(-1)
        return {"weight_packed": (low + 16 * high).contiguous().view(torch.int32), "weight_scale": scales}

    def constants(self, outputs: int, inputs: int) -> dict[str, Tensor]:
        return {"weight_shape": torch.tensor([outputs, inputs], dtype=torch.int32, device="cpu")}

    def settings(self) -> dict[str, Any]:
        return compressed_tensors_settings(INT4_NAME, {"type": "int", "group_size": self.group, "symmetric": True})

    def as_stored(self, headers: Mapping[str, Header]) -> ConfiguredFormat | None:
        scale_type = float_type(headers.get("weight_scale"), self.scale_type)
        return super().as_stored(headers) and replace(self, scale_type=scale_type)


@dataclass(frozen=True)
class RepackedInt4(Int4):
    """The same weights as torch_npu takes them: signed codes, paired along the outputs, and bfloat16 scales."""

    coding = "int4_rows"

    @property
    def on_disk(self) -> Int4:
        return Int4(self.group, self.scale_type)

    def layout(self, outputs: int, inputs: int) -> Layout:
        scales = super().layout(outputs, inputs)["weight_scale"][0]
        return {"weight_packed": ((outputs // 2, inputs), torch.int8), "weight_scale": (scales, torch.bfloat16)}

    def quantize(self, weight: Tensor) -> dict[str, Tensor]:
        return {name: self.as_read(name, tensor) for name, tensor in Int4(self.group).quantize(weight).items()}

    def as_read(self, name: str, tensor: Tensor) -> Tensor:
        if name == "weight_scale":
            return tensor.bfloat16()
        even_and_odd = tensor.view(torch.uint8).unflatten(-2, (-1, 2)).unbind(-2)
        return (torch.stack(_crossed(*even_and_odd), -1).flatten(-2) ^ 0x88).view(torch.int8)

    def as_written(self, name: str, tensor: Tensor) -> Tensor:
        if name == "weight_scale":
            return tensor.to(self.scale_type)
        even_and_odd = (tensor.view(torch.uint8) ^ 0x88).unflatten(-1, (-1, 2)).unbind(-1)
        return torch.stack(_crossed(*even_and_odd), -2).flatten(-3, -2).contiguous().view(torch.int32)


def _crossed(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Gives bytes of the two low nibbles, and of the two high ones. It avoids shifts, which an NPU's AI CPU runs."""
    return (a & 15) + (b & 15) * 16, a // 16 + (b & 240)
