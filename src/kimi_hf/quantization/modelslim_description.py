"""ModelSlim's description file: a tag for each tensor, among a few settings. config.json has no sign of it."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch

from .disk_formats import Header, float_type
from .modelslim_formats import ModelSlimFormat, W4A8Dynamic, W4A8Mxfp, W8A8Dynamic, W8A8Mxfp8, W8A8Static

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
        """The one format of the named matrices, whose tensors are like `headers`. None if they are floats."""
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
    """The description of a folder, from the format of each of its tensors."""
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
    """Tools disagree on the prefix of the language model, even between the description and the tensors."""
    while name.startswith(("language_model.", "model.")):
        name = name.partition(".")[2]
    return name


def _eight_bits_first(tag: str) -> tuple[bool, str]:
    """ModelSlim names a mixture after its W8 layers."""
    return not tag.startswith("W8"), tag


def _columns(header: Header | None) -> int:
    return max(1, header.shape[1]) if header is not None and len(header.shape) == 2 else 1


def _type_of(name: str, header: Header | None) -> torch.dtype:
    if name == "quant_bias":
        return torch.int32
    if header is not None and ("offset" in name or (name, header.dtype) == ("deq_scale", torch.int64)):
        return header.dtype
    return float_type(header, torch.float32)
