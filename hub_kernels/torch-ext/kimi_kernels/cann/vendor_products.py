"""Products with quantised weights, on torch_npu's operators.

Integers go to the weight-only operators as they lie. Other weights are first expanded, on the device.
"""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

from ..common.launch import from_planes, on_its_device, require, to_planes
from .waves import WEIGHTS_AT_ONCE, in_waves

_MAX_AXIS, _MAX_GROUPS = 65535, 1024
_BY_ROWS = {"split_item": 2, "group_type": 0}  # one output tensor, and groups of rows
_BFLOAT16 = {"output_dtype": torch.bfloat16}
_NZ = 29  # the cube's own layout
_E4M3, _E8M0, _E2M1 = 24, 293, 296  # torch_npu's numbers for these types


@on_its_device
def grouped_linear(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    require(x.dtype == weight.dtype != torch.float64, "inputs of one type")
    require(len(weight) <= _MAX_GROUPS and max(weight.shape[1:]) <= _MAX_AXIS, "at most 1,024 groups of 65,535 rows")
    weight = weight if weight.mT.is_contiguous() else weight.contiguous()
    return torch.ops.npu.npu_grouped_matmul([x.contiguous()], [weight.mT], group_list=ends.long(), **_BY_ROWS)[0]


@on_its_device
def packed_linear(
    x: Tensor, codes: Tensor, scales: Tensor, ends: Tensor | None, coding: str, block: list[int], transposed: bool
) -> Tensor:
    four_bit = coding == "int4_rows"
    inputs = codes.shape[2] * {"e2m1": 2, "int4": 8}.get(coding, 1)
    outputs, group = codes.shape[1] * (1 + four_bit), 0 if block[1] >= inputs else block[1]
    # The scales take the inputs' type, and float16 would lose small ones.
    as_they_lie = x.dtype == torch.bfloat16 and scales.is_floating_point() and block[0] == 1 and not transposed
    as_they_lie &= max(inputs, outputs) <= _MAX_AXIS and len(codes) <= _MAX_GROUPS and group % 32 == 0
    if four_bit:  # packed along the outputs, and with those last in memory; one matrix is cheap to turn
        as_they_lie &= (ends is None or codes.mT.is_contiguous()) and outputs % 8 == inputs % max(group, 1) == 0
    if as_they_lie and (four_bit or (coding == "int8" and (ends is None or not group))):
        weight = _as_words(codes) if four_bit else codes.contiguous().mT
        return _weight_only(x, weight, scales.to(x.dtype).mT.contiguous(), ends, group)

    require(outputs % block[0] == inputs % block[1] == 0 or block[1] > inputs, "whole blocks of weights")
    planes = 2 if coding in ("e2m1", "int4") else 1

    def product(rows: Tensor, groups: Tensor, ends: Tensor) -> Tensor:
        weights = _expanded(_chosen(codes, groups), _chosen(scales, groups), coding, x.dtype)
        return grouped_linear(rows, weights.mT if transposed else weights, ends)

    rows = x if transposed else to_planes(x, planes)
    if ends is None:
        weights = _expanded(codes, scales, coding, x.dtype)[0]
        out = rows @ (weights if transposed else weights.T)
    else:
        out = in_waves(rows, ends, WEIGHTS_AT_ONCE // 4 // (outputs * inputs), product)  # each step makes a copy
    return from_planes(out, planes) if transposed else out


def _as_words(codes: Tensor) -> Tensor:
    """Gives int32 [groups, inputs, outputs / 8]. CANN would read a view with an offset at an eighth of that offset."""
    turned = codes.mT.contiguous()
    return (turned.clone() if turned.storage_offset() else turned).view(torch.int32)


def _chosen(stack: Tensor, groups: Tensor) -> Tensor:
    return stack.mT.index_select(0, groups).mT if stack.mT.is_contiguous() else stack.index_select(0, groups)


def _weight_only(x: Tensor, weight: Tensor, scales: Tensor, ends: Tensor | None, group: int) -> Tensor:
    """`weight` is [groups, inputs, outputs], and `scales` [groups, groups of inputs, outputs]."""
    x, scales = x.contiguous(), scales if group else scales.squeeze(1)
    if ends is None:
        return torch.ops.npu.npu_weight_quant_batchmatmul(x, weight[0], scales[0], antiquant_group_size=group)
    offsets = _zeros(scales.shape, x.device) if group else torch.zeros_like(scales)  # no documented form lacks them
    return torch.ops.npu.npu_grouped_matmul(
        [x], [weight], antiquant_scale=[scales], antiquant_offset=[offsets], group_list=ends.long(), **_BY_ROWS
    )[0]


@cache
def _zeros(shape: torch.Size, device: torch.device) -> Tensor:
    """Gives zero offsets, which the layers share, since they are an eighth of a layer's experts in size."""
    return torch.zeros(shape, dtype=torch.bfloat16, device=device)


def _expanded(codes: Tensor, scales: Tensor, coding: str, dtype: torch.dtype) -> Tensor:
    """Gives the weights as [groups, outputs, inputs]. Inputs that share a byte are in two planes."""
    exact = dtype == torch.bfloat16 and scales.dtype in (torch.uint8, dtype)
    wide = dtype if exact else torch.float32
    if scales.dtype == torch.uint8:
        scales = (scales.int() * (1 << 23)).clamp_min(1 << 22).view(torch.float32)
    values = _values(codes, coding, wide)  # [groups, outputs, planes, inputs / planes]
    (groups, down, across), planes = scales.shape, values.shape[2]
    blocks = values.reshape(groups, down, -1, planes, across, values.shape[3] // across)
    return (blocks * scales.to(wide)[:, :, None, None, :, None]).to(dtype).view(groups, values.shape[1], -1)


def _values(codes: Tensor, coding: str, dtype: torch.dtype) -> Tensor:
    """Decodes by arithmetic on floats, which hold a byte exactly. Shifts would run on the AI CPU."""
    if coding == "int8":
        return codes.to(dtype).contiguous().unsqueeze(2)
    codes = codes.contiguous().view(torch.uint8)
    if coding == "e4m3":
        return _e4m3(codes.device).to(dtype).index_select(0, codes.flatten().int()).view(codes.shape).unsqueeze(2)
    whole = codes.to(dtype)
    high = (whole / 16).floor_()
    nibbles = torch.stack([whole.sub_(high, alpha=16), high], 2)
    if coding == "int4":
        return nibbles.sub_(8)
    negative = (nibbles / 8).floor_()
    if coding == "int4_rows":
        return nibbles.sub_(negative, alpha=16).flatten(1, 2).unsqueeze(2)
    size = nibbles.sub_(negative, alpha=8)  # stands for 0, 0.5, 1, 1.5, 2, 3, 4 or 6
    size = torch.maximum(size / 2, size - 2).maximum(2 * size - 8)
    return size.addcmul_(size, negative, value=-2)


@cache
def _e4m3(device: torch.device) -> Tensor:
    return torch.arange(256, dtype=torch.uint8, device="cpu").view(torch.float8_e4m3fn).float().to(device)


@on_its_device
def quantized_linear(
    x: Tensor, codes: Tensor, scales: Tensor, shifts: Tensor | None, ends: Tensor | None, coding: str
) -> Tensor:
    """Runs `quantized_linear` on torch_npu's products.

    4-bit weights must be in NZ, which experts that come and go cannot stay in. So a wave is cast at each call.
    """
    require(x.dtype == torch.bfloat16, "bfloat16 inputs")
    is_950, inputs = "950" in torch.npu.get_device_name(x.device), x.shape[1]
    require(is_950 == (coding == "e2m1") or coding == "int8", "MXFP4 on a 950, or INT4 on another chip")
    require(len(codes) <= _MAX_GROUPS and max(inputs, scales.shape[1]) <= _MAX_AXIS, "at most 1,024 groups of 65,535")
    if coding == "int8":
        rows, by_row = torch.ops.npu.npu_dynamic_quant(x.contiguous())
        weight, scales = codes.contiguous().mT, scales.squeeze(2).to(x.dtype)
        if ends is None:
            return torch.ops.npu.npu_quant_matmul(rows, weight[0], scales[0], pertoken_scale=by_row, **_BFLOAT16)
        return _grouped(rows, weight, ends, scale=[scales], per_token_scale=[by_row])

    def int4(rows: Tensor, groups: Tensor, ends: Tensor) -> Tensor:
        rows, by_row = torch.ops.npu.npu_dynamic_quant(rows.contiguous())
        weight = torch.ops.npu.npu_format_cast(_chosen(codes, groups).mT.contiguous(), _NZ).view(torch.int32)
        bits = _chosen(scales, groups).float().mT.contiguous().view(torch.int32).long()  # positive, so no sign spreads
        bias = _chosen(shifts, groups).float().sum(2)
        return _grouped(rows, weight, ends, scale=[bits], bias=[bias], per_token_scale=[by_row])

    def mxfp4(rows: Tensor, groups: Tensor, ends: Tensor) -> Tensor:
        rows, by_row = torch.ops.npu.npu_dynamic_mx_quant(rows.contiguous(), dst_type=_E4M3)
        weight = torch.ops.npu.npu_format_cast(_chosen(codes, groups), _NZ, customize_dtype=_E4M3, input_dtype=_E2M1)
        pairs = _chosen(scales, groups).unflatten(2, (-1, 2)).transpose(1, 2)
        types = {"weight_dtype": _E2M1, "per_token_scale_dtype": _E8M0}
        return _grouped(rows, weight.mT, ends, antiquant_scale=[pairs], per_token_scale=[by_row], **types)

    if coding == "e2m1":
        require(inputs % 64 == 0, "pairs of whole groups")
    else:
        require(shifts is not None and inputs <= 18432, "ModelSlim's `scale_bias`, and at most 18,432 inputs")
        require(scales.shape[1] % 8 == 0, "a multiple of 8 outputs")
    ends = torch.full((1,), len(x), device=x.device) if ends is None else ends
    return in_waves(x, ends, 2 * WEIGHTS_AT_ONCE // codes[0].numel(), mxfp4 if coding == "e2m1" else int4)


def _grouped(rows: Tensor, weight: Tensor, ends: Tensor, **options: object) -> Tensor:
    counts = ends.long() - torch.nn.functional.pad(ends.long(), (1, 0))[:-1]  # INT4 reads any list as counts
    return torch.ops.npu.npu_grouped_matmul(
        [rows], [weight], group_list=counts, group_list_type=1, **_BY_ROWS, **_BFLOAT16, **options
    )[0]
