"""Products with integer weights, on torch_npu's weight-only operators. They read the codes as they are stored."""

from __future__ import annotations

import torch
from torch import Tensor

from .launch import require

_MAX_AXIS = 65535
_ROWS_AT_ONCE = 16384  # bounds the scratch memory of 4-bit products, which is about 90 KB a row for K3


def packed_linear(
    x: Tensor, codes: Tensor, scales: Tensor, ends: Tensor | None, coding: str, block: list[int], transposed: bool
) -> Tensor:
    require(coding in ("int8", "int4_rows") and scales.is_floating_point(), "signed integer codes and float scales")
    require(x.dtype == torch.bfloat16, "bfloat16 inputs: the scales take their type, and float16 would lose small ones")
    (groups, stored_rows, inputs), four_bit = codes.shape, coding == "int4_rows"
    require(groups <= 1024, "at most 1,024 groups")
    require(max(stored_rows, inputs * (1 + four_bit)) <= _MAX_AXIS, "at most 65,535 rows and codes to a row")
    if list(block) != [1, inputs]:
        plain = ends is None and not four_bit and not transposed
        fits = block[0] == 1 and block[1] % 32 == 0 and block[1] < inputs
        require(
            plain and fits, "a scale for each output; only one 8-bit matrix, forward, may have groups of 32n inputs"
        )
        return _product(x, codes.contiguous().mT, scales.to(x.dtype).contiguous().mT, None, block[1])

    codes, scales = codes.contiguous(), scales.squeeze(2)
    if not four_bit:
        if transposed:  # the scales lie along the axis that is summed, where the operators take none
            return _unscaled(_scaled(x, scales, ends), codes, ends, inputs)
        return _product(x, codes.mT, scales.to(x.dtype).contiguous(), ends)

    whole_words = inputs % 4 == codes.storage_offset() % 4 == 0
    require(whole_words and inputs > 4 and stored_rows > 1, "rows of whole words, and over one of each")
    product, pieces = _four_bit_transposed if transposed else _four_bit, []
    for start in range(0, len(x), _ROWS_AT_ONCE):
        rows = x[start : start + _ROWS_AT_ONCE]
        within = ends if ends is None or len(rows) == len(x) else (ends - start).clamp(0, len(rows))
        pieces.append(product(rows, codes.view(torch.int32), scales, within))
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


# The operators pack along a stored row, and ModelSlim packs two outputs into a byte. So to them, row r is one output of
# twice the inputs, alternately those of outputs 2r and 2r + 1. Each row of `x` goes in twice, once for either half.
# That doubles the arithmetic, but the weights are read once, and are not repacked.


def _four_bit(x: Tensor, words: Tensor, scales: Tensor, ends: Tensor | None) -> Tensor:
    zeros = torch.zeros_like(x)
    spread = torch.stack([torch.stack([x, zeros], -1), torch.stack([zeros, x], -1)], 1)  # [rows, 2, inputs, 2]
    halves = _unscaled(spread.view(2 * len(x), -1), words.mT, _doubled(ends), words.shape[1])
    return _scaled(halves.view(len(x), 2, -1).mT.flatten(1), scales, ends)


def _four_bit_transposed(x: Tensor, words: Tensor, scales: Tensor, ends: Tensor | None) -> Tensor:
    halves = _scaled(x, scales, ends).view(len(x), -1, 2).mT.reshape(2 * len(x), -1)
    spread = _unscaled(halves, words, _doubled(ends), 8 * words.shape[2]).view(len(x), 2, -1, 2)
    return spread[:, 0, :, 0] + spread[:, 1, :, 1]


def _doubled(ends: Tensor | None) -> Tensor | None:
    return None if ends is None else 2 * ends


def _scaled(x: Tensor, scales: Tensor, ends: Tensor | None) -> Tensor:
    """Each row times its group's entry of `scales`, [groups, width]. Nothing is read back to the host."""
    if ends is not None:
        rows = torch.arange(len(x), device=x.device)
        scales = scales.index_select(0, torch.searchsorted(ends.float(), rows.float(), right=True))
    return (x * scales).to(x.dtype).contiguous()


def _unscaled(x: Tensor, weight: Tensor, ends: Tensor | None, outputs: int) -> Tensor:
    return _product(x, weight, x.new_ones(len(weight), outputs), ends)


def _product(x: Tensor, weight: Tensor, scales: Tensor, ends: Tensor | None, group_size: int = 0) -> Tensor:
    """`weight` is [groups, K, N]. `scales` are [groups, N], or with a `group_size`, [1, K / size, N]."""
    if ends is None:
        return torch.ops.npu.npu_weight_quant_batchmatmul(
            x.contiguous(), weight[0], scales[0], antiquant_group_size=group_size
        )
    return torch.ops.npu.npu_grouped_matmul(
        [x.contiguous()],
        [weight],
        antiquant_scale=[scales],
        antiquant_offset=[torch.zeros_like(scales)],  # the documentation has no form without it
        group_list=ends.long(),
        split_item=2,
        group_type=0,
        group_list_type=0,
    )[0]
