"""The matrices of Ascend ModelSlim's checkpoints. The description file gives each a tag, which names its format."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..ops.codings import GROUP_SIZE, decode
from .disk_formats import DiskFormat
from .mxfp4_format import pack_mxfp4
from .rounding import E4M3_LARGEST, round_to_e4m3, round_to_integers
from .weight_formats import Layout

# The tensors beside a matrix's integer codes, by name, with their types.
Companions = tuple[tuple[str, torch.dtype], ...]
_CHANNEL_SCALES: Companions = (("weight_scale", torch.float32), ("weight_offset", torch.float32))


@dataclass(frozen=True)
class ModelSlimFormat(DiskFormat):
    tag: str

    def __str__(self) -> str:
        return self.tag


@dataclass(frozen=True)
class W8A8Dynamic(ModelSlimFormat):
    """One code a byte. The other integer formats are variations on it."""

    coding = "int8"

    tag: str = "W8A8_DYNAMIC"
    group: int = 0  # inputs to a scale; 0 for all
    companions: Companions = _CHANNEL_SCALES
    bias_columns: int = 1  # of `scale_bias`

    def layout(self, outputs: int, inputs: int) -> Layout:
        groups = (outputs, inputs // self.group if self.group else 1)
        first = (outputs, 1) if self._has("weight_scale_second") else groups
        shapes = {
            **dict.fromkeys(("weight_scale", "weight_offset"), first),
            **dict.fromkeys(("weight_scale_second", "weight_offset_second"), groups),
            **dict.fromkeys(("input_scale", "input_offset"), (1,)),
            **dict.fromkeys(("deq_scale", "quant_bias"), (outputs,)),
            "scale_bias": (outputs, self.bias_columns),
        }
        codes = (outputs // 2 if self.coding == "int4_rows" else outputs, inputs)
        return {"weight": (codes, torch.int8)} | {name: (shapes[name], dtype) for name, dtype in self.companions}

    def block(self, inputs: int) -> list[int]:
        return [1, self.group or inputs]

    def operands(self, tensors: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        if self._has("weight_scale_second"):
            return tensors["weight"], tensors["weight_scale"].float() * tensors["weight_scale_second"].float()
        return tensors["weight"], tensors["weight_scale"]

    def quantize(self, weight: Tensor) -> dict[str, Tensor]:
        (outputs, inputs), types = weight.shape, dict(self.companions)
        holder = "weight_scale_second" if self._has("weight_scale_second") else "weight_scale"
        bits = 4 if self.tag.startswith("W4") else 8
        codes, scales = round_to_integers(weight, bits, self.group or inputs, types[holder])
        layout = self.layout(outputs, inputs)
        tensors = {name: weight.new_zeros(layout[name][0], dtype=dtype) for name, dtype in self.companions}
        tensors["weight_scale"].fill_(1)
        tensors[holder] = scales
        if self._has("scale_bias"):  # for the NPU's kernel, which shifts activations by 8. It is no part of the weight.
            values = decode(codes, scales, "int8", self.block(inputs), torch.float32)
            tensors["scale_bias"].copy_((8 * values).unflatten(1, (self.bias_columns, -1)).sum(-1))
        if self.coding == "int4_rows":
            codes = codes[1::2] * 16 + (codes[::2] & 15)
        return {"weight": codes} | tensors

    def with_codes(self, tensors: Mapping[str, Tensor], codes: Tensor) -> dict[str, Tensor]:
        changed = super().with_codes(tensors, codes)
        if self._has("scale_bias"):
            after, before = (self.expand(x, codes.shape[1], torch.float32) for x in (changed, tensors))
            shift = (8 * (after - before)).unflatten(1, (self.bias_columns, -1)).sum(-1)
            changed["scale_bias"] = (tensors["scale_bias"] + shift).to(tensors["scale_bias"].dtype)
        if self._has("quant_bias"):
            shift = tensors["input_offset"].float() * (codes.sum(1) - tensors["weight"].sum(1))
            changed["quant_bias"] = tensors["quant_bias"] - shift.round().to(tensors["quant_bias"].dtype)
        return changed

    def _has(self, tensor: str) -> bool:
        return any(name == tensor for name, _ in self.companions)


@dataclass(frozen=True)
class W4A8Dynamic(W8A8Dynamic):
    """Two codes a byte, along the outputs. Before version 1.0.0, the tag's files had `W8A8Dynamic`'s layout."""

    coding = "int4_rows"

    tag: str = "W4A8_DYNAMIC"
    companions: Companions = (*_CHANNEL_SCALES, ("scale_bias", torch.float32))

    def stored_operands(self) -> tuple[str, str, str | None]:
        two_levels = self._has("weight_scale_second")
        return ("weight", "weight_scale_second", "weight_scale") if two_levels else ("weight", "weight_scale", None)


@dataclass(frozen=True)
class W8A8Static(W8A8Dynamic):
    """Calibrated for int8 activations. `quant_bias` corrects for their offset, so a float product leaves it out."""

    tag: str = "W8A8"
    companions: Companions = field(kw_only=True)

    def operands(self, tensors: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        if self._has("weight_scale"):
            return super().operands(tensors)
        products, input_scales = scale_products(tensors["deq_scale"]), tensors["input_scale"]
        # A stack of gates and up projections has an input scale for each of the two.
        scales = products.unflatten(-1, (input_scales.shape[-1], -1)) / input_scales.float().unsqueeze(-1)
        return tensors["weight"], scales.flatten(-2).unsqueeze(-1)

    def quantize(self, weight: Tensor) -> dict[str, Tensor]:
        raise ValueError(f"{self.tag} cannot be made from a weight alone: its activations' scales need calibration")

    def requantize(self, weight: Tensor, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Keeps the activations' calibration, and whatever bias is folded into `quant_bias`."""
        types, offset = dict(self.companions), tensors["input_offset"].float()
        codes, scales = round_to_integers(weight, 8, weight.shape[1], types.get("weight_scale", torch.float32))
        products = scales.flatten().float() * tensors["input_scale"].float()
        bias = (tensors["quant_bias"] + offset * tensors["weight"].sum(1)) * scale_products(tensors["deq_scale"])
        made = {
            "weight": codes,
            "weight_scale": scales,
            "deq_scale": products.view(torch.int32) if types["deq_scale"] == torch.int64 else products,
            "quant_bias": (bias / products - offset * codes.sum(1)).round(),
        }
        return {name: made.get(name, tensor).to(tensor.dtype) for name, tensor in tensors.items()}


def scale_products(deq_scale: Tensor) -> Tensor:
    """The weight's scale times the input's, in float32. A float16 model keeps it in the low half of an int64."""
    return deq_scale.contiguous().view(torch.float32)[..., ::2] if deq_scale.dtype == torch.int64 else deq_scale.float()


@dataclass(frozen=True)
class W4A8Mxfp(ModelSlimFormat):
    coding = "e2m1"

    tag: str = "W4A8_MXFP"

    def layout(self, outputs: int, inputs: int) -> Layout:
        return {
            "weight": ((outputs, inputs // 2 if self.coding == "e2m1" else inputs), torch.uint8),
            "weight_scale": ((outputs, -(-inputs // GROUP_SIZE)), torch.uint8),
        }

    def block(self, inputs: int) -> list[int]:
        return [1, GROUP_SIZE]

    def operands(self, tensors: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        return tensors["weight"], tensors["weight_scale"]

    def stored_operands(self) -> tuple[str, str, None] | None:
        return ("weight", "weight_scale", None) if self.coding == "e2m1" else None

    def quantize(self, weight: Tensor) -> dict[str, Tensor]:
        return dict(zip(("weight", "weight_scale"), pack_mxfp4(weight), strict=True))


@dataclass(frozen=True)
class W8A8Mxfp8(W4A8Mxfp):
    coding = "e4m3"

    tag: str = "W8A8_MXFP8"

    def quantize(self, weight: Tensor) -> dict[str, Tensor]:
        groups = weight.float().unflatten(-1, (-1, GROUP_SIZE))
        exponents = (groups.abs().amax(-1, keepdim=True) / E4M3_LARGEST).log2().ceil().clamp(-126, 127)
        codes = round_to_e4m3(groups / exponents.exp2()).flatten(-2)
        return {"weight": codes, "weight_scale": (exponents.squeeze(-1) + 127).to(torch.uint8)}
