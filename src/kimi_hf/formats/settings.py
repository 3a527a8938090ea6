"""Finds a checkpoint's format from its `quantization_config`. Settings that kimi-hf would misread are refused."""

from collections.abc import Iterable
from typing import Any

from ..ops.packed_products import GROUP_SIZE
from .base import ConfiguredFormat
from .fp8 import BlockFp8
from .int4 import INT4_NAME, Int4
from .mxfp4 import MXFP4_NAME, Mxfp4

_FOREIGN_TENSORS = {"weight_global_scale": "NVFP4", "weight_scale_2": "NVFP4", "biases": "MLX", "scales": "MLX"}


def configured_format(settings: Any) -> ConfiguredFormat:
    if not isinstance(settings, dict):
        raise ValueError(f"`quantization_config` is {settings!r}; it must be an object")
    if (name := _foreign_format(settings)) is not None:
        raise unread_format(f"`quantization_config` is for {name}")
    _require(settings, "quant_method", "compressed-tensors", "fp8")
    return _block_fp8(settings) if settings["quant_method"] == "fp8" else _compressed_tensors(settings)


def unread_format(found: str) -> ValueError:
    return ValueError(f"{found}, which kimi-hf does not read. Use the model's release, or a ModelSlim conversion of it")


def refuse_foreign_tensors(names: Iterable[str]) -> None:
    """Refuses NVFP4 and MLX by their tensors. NVFP4 has `weight_packed` too, and may keep the release's settings."""
    for name in names:
        if (found := _FOREIGN_TENSORS.get(name.rpartition(".")[2])) is not None:
            raise unread_format(f"{name} belongs to {found}")


def _foreign_format(settings: dict[str, Any]) -> str | None:
    method, packing = str(settings.get("quant_method")), str(settings.get("format"))
    if method.startswith("modelopt") or "quant_algo" in settings:
        return "NVIDIA ModelOpt's NVFP4 or FP8"
    if "quant_method" not in settings and {"bits", "group_size"} <= settings.keys():
        return "MLX"
    return {"nvfp4-pack-quantized": "NVFP4", "float-quantized": "compressed-tensors' FP8"}.get(packing)


def _block_fp8(settings: dict[str, Any]) -> BlockFp8:
    _require(settings, "fmt", "e4m3", None)
    _require(settings, "activation_scheme", "dynamic", None)
    size = settings.get("weight_block_size")
    if not isinstance(size, list | tuple) or len(size) != 2 or not all(map(_is_count, size)):
        raise ValueError(f"`weight_block_size` in `quantization_config` is {size!r}; it must be two positive integers")
    return BlockFp8((size[0], size[1]))


def _compressed_tensors(settings: dict[str, Any]) -> ConfiguredFormat:
    _require(settings, "format", MXFP4_NAME, INT4_NAME)
    _require(settings, "transform_config", None, {})  # rotations at run time
    _require(settings, "sparsity_config", None, {})
    integer, groups = settings["format"] == INT4_NAME, settings.get("config_groups")
    groups = list(groups.values()) if isinstance(groups, dict) else []
    schemes: list[Any] = [group.get("weights") if isinstance(group, dict) else None for group in groups]
    if not schemes or not all(isinstance(weights, dict) for weights in schemes):
        raise ValueError("`config_groups` in `quantization_config` must describe the `weights` of each group")
    size = schemes[0].get("group_size") if integer else GROUP_SIZE
    for weights in schemes:
        _require(weights, "num_bits", 4)
        _require(weights, "type", "int" if integer else "float")
        _require(weights, "strategy", "group")
        _require(weights, "symmetric", True, None)
        _require(weights, "actorder", None, False, "weight", "static")  # the others permute the inputs
        _require(weights, "group_size", size)
    if not _is_count(size) or size % 8:
        raise ValueError(f"`group_size` in `quantization_config` is {size!r}; it must be a multiple of 8")
    return Int4(size) if integer else Mxfp4()


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _require(settings: dict[str, Any], key: str, *values: Any) -> None:
    if (value := settings.get(key)) not in values:
        raise ValueError(
            f"`{key}` in `quantization_config` is {value!r}; kimi-hf implements {' or '.join(map(repr, values))}"
        )
