"""Ascend ModelSlim's checkpoints. Their description file gives each matrix a tag, which names its format."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from ..ops.packed_products import GROUP_SIZE, decode
from .base import E4M3_LARGEST, DiskFormat, Header, Layout, float_type, round_to_e4m3, round_to_integers
from .mxfp4 import pack_mxfp4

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
    """The format with one code a byte. The other integer formats are variations on it."""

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

    def split_axes(self, outputs: int, inputs: int, dim: int, ranks: int) -> dict[str, int] | None:
        axes = super().split_axes(outputs, inputs, dim, ranks)
        if axes and dim == 1 and self._has("scale_bias") and self.bias_columns % ranks == 0:
            axes["scale_bias"] = 1  # held whole, it would make a sixteenth of an expert a fifth larger
        return axes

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
    """Packs two codes a byte, along the outputs. Before version 1.0.0, the tag's files had `W8A8Dynamic`'s layout."""

    coding = "int4_rows"

    tag: str = "W4A8_DYNAMIC"
    companions: Companions = (*_CHANNEL_SCALES, ("scale_bias", torch.float32))

    def stored_operands(self) -> tuple[str, str, str | None]:
        two_levels = self._has("weight_scale_second")
        return ("weight", "weight_scale_second", "weight_scale") if two_levels else ("weight", "weight_scale", None)


@dataclass(frozen=True)
class W8A8Static(W8A8Dynamic):
    """A format calibrated for int8 activations. `quant_bias` corrects for their offset, so a float product omits it."""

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
        """Quantises anew, but keeps the activations' calibration and whatever bias is folded into `quant_bias`."""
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
    """Gives the weight's scale times the input's, in float32. A float16 model keeps it in an int64's low half."""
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


DESCRIPTION_NAME = "quant_model_description.json"
WEIGHTS_STEM = "quant_model_weights"
ROTATION_FILE, ROTATION = "optional/quarot.safetensors", "global_rotation"
FLOAT = "FLOAT"

_PACKED_VERSION = "1.0.0"
_CACHE_TAG = "FAQuant"  # scales for an 8-bit attention cache. Ours is in floats, and needs none.
_CACHE_SETTINGS = ("kv_cache_type", "kv_quant_type", "fa_quant_type")
_MX_FORMATS = {"W4A8_MXFP": W4A8Mxfp, "W4A4_MXFP4": W4A8Mxfp, "W8A8_MXFP8": W8A8Mxfp8}
_STATIC = ("input_scale", "input_offset", "deq_scale", "quant_bias")
_SECOND = ("weight_scale_second", "weight_offset_second")
# For each integer tag, the tensors that a matrix must have, and those that it may.
_COMPANIONS = {
    "W4A8_DYNAMIC": (("weight_scale",), ("weight_offset", *_SECOND, "scale_bias")),
    "W8A8_DYNAMIC": (("weight_scale",), ("weight_offset",)),
    "W8A8": (_STATIC, ("weight_scale", "weight_offset")),
    "W8A8_MIX": ((*_STATIC, "weight_scale"), ("weight_offset",)),
}
TAGS = (FLOAT, *_COMPANIONS, *_MX_FORMATS, _CACHE_TAG)
_RUN_TIME_STEP = re.compile(r"(^|\.)(heads_rotation|kronecker_rotation_\w*|div\.mul_scale)(\.|$)")


@dataclass(frozen=True)
class Description:
    tags: Mapping[str, str]  # by `bare_name`
    settings: Mapping[str, Any]

    @classmethod
    def parse(cls, entries: Mapping[str, Any]) -> Self:
        """Raises ValueError, naming the entry, for anything that kimi-hf would not run as it was meant."""
        tags: dict[str, str] = {}
        for name, tag in entries.items():
            if "." not in name or name.endswith(".quant_type"):
                continue
            if tag not in TAGS:
                raise ValueError(f"{name} has the tag {tag!r}; kimi-hf implements {', '.join(TAGS)}")
            if _RUN_TIME_STEP.search(name):
                raise ValueError(f"{name} calls for a step at run time that kimi-hf does not implement")
            if tags.setdefault(bare_name(name), tag) != tag:
                raise ValueError(f"{name} has the tag {tag}, but also {tags[bare_name(name)]} under another prefix")
        settings = {key: value for key, value in entries.items() if "." not in key and key not in _CACHE_SETTINGS}
        if not isinstance(settings.get("version"), str | None):
            raise ValueError(f"`version` is {settings['version']!r}; it must be a string")
        description = cls(tags, settings)
        if not isinstance(description.rotation_file, str | None):
            raise ValueError(f"`{ROTATION}` is {description.rotation_file!r}; it must be a file's name")
        return description

    @property
    def rotated(self) -> bool:
        return self._optional("quarot") is not None

    @property
    def rotation_file(self) -> Any:
        return self._optional("quarot", "rotation_map", ROTATION)

    def tag_of(self, key: str) -> str | None:
        return self.tags.get(bare_name(key))

    def is_for_cache(self, key: str) -> bool:
        return self.tag_of(key) == _CACHE_TAG

    def format_of(self, matrices: Iterable[str], headers: Mapping[str, Header], inputs: int) -> ModelSlimFormat | None:
        """Gives the one format of the named matrices, whose tensors are like `headers`, or None if they are floats."""
        tagged = {self.tag_of(f"{matrix}.weight") or FLOAT: matrix for matrix in matrices}
        if len(tagged) > 1:
            (tag, matrix), (other_tag, other), *_ = tagged.items()
            raise ValueError(f"{matrix} is {tag}, but {other} is {other_tag}. They are stacked, and must be alike")
        tag, matrix = next(iter(tagged.items()), (FLOAT, ""))
        if tag in _MX_FORMATS:
            return _MX_FORMATS[tag](tag)
        if tag not in _COMPANIONS:
            return None

        needed, allowed = _COMPANIONS[tag]
        names = [*needed, *(name for name in allowed if name in headers or self.tag_of(f"{matrix}.{name}"))]
        companions = tuple((name, _type_of(name, headers.get(name))) for name in names)
        groups = _columns(headers.get("weight_scale_second") or headers.get("weight_scale"))
        group = inputs // groups if groups > 1 and not inputs % groups else 0
        packed = tag == "W4A8_DYNAMIC" and self.settings.get("version") == _PACKED_VERSION
        kind = W8A8Static if "deq_scale" in needed else W4A8Dynamic if packed else W8A8Dynamic
        return kind(tag, group, companions=companions, bias_columns=_columns(headers.get("scale_bias")))

    def _optional(self, *path: str) -> Any:
        found: Any = self.settings.get("optional")
        for key in path:
            if not isinstance(found, dict | None):
                raise ValueError(f"`optional` has {found!r} where an object with `{key}` belongs")
            found = (found or {}).get(key)
        return found


def describe(formats: Mapping[str, ModelSlimFormat | None], rotation_saved: bool = False) -> dict[str, Any]:
    """Gives the description of a folder, from the format of each of its tensors."""
    used = {form for form in formats.values() if form is not None}
    four_bit = [form for form in used if isinstance(form, W8A8Dynamic) and form.tag == "W4A8_DYNAMIC"]
    if len(packings := {form.coding for form in four_bit}) > 1:
        raise ValueError("One folder cannot hold W4A8_DYNAMIC both packed and unpacked")
    groups = [form.block(0)[1] for form in four_bit or used]
    return {name: FLOAT if form is None else form.tag for name, form in formats.items()} | {
        **({} if packings == {"int8"} else {"version": _PACKED_VERSION}),
        "model_quant_type": min((form.tag for form in used), key=_eight_bits_first, default=FLOAT),
        "metadata": {},
        "group_size": max(groups, default=0),
        "optional": {"quarot": {"rotation_map": {ROTATION: ROTATION_FILE}}} if rotation_saved else {},
    }


def bare_name(name: str) -> str:
    """Strips the language model's prefix, on which tools disagree, even between the description and the tensors."""
    while name.startswith(("language_model.", "model.")):
        name = name.partition(".")[2]
    return name


def _eight_bits_first(tag: str) -> tuple[bool, str]:
    """Sorts W8 tags first, since ModelSlim names a mixture after its W8 layers."""
    return not tag.startswith("W8"), tag


def _columns(header: Header | None) -> int:
    return max(1, header.shape[1]) if header is not None and len(header.shape) == 2 else 1


def _type_of(name: str, header: Header | None) -> torch.dtype:
    if name == "quant_bias":
        return torch.int32
    if header is not None and ("offset" in name or (name, header.dtype) == ("deq_scale", torch.int64)):
        return header.dtype
    return float_type(header, torch.float32)
