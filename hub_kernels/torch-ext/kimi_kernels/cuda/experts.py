"""The routed experts' two products on 4-bit weights, with SiTU after the first and the weighted sum after the second.

The weights are each product's left operand, which the matrix units take straight from where it was unpacked.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common import grouped_products
from ..common.activations import situ, situ_constants
from ..common.addresses import entry_of, placeholders
from ..common.decoding import code_values, repeat_columns, scale_values
from ..common.launch import cdiv, launch, require_float, to_planes
from ..common.routing import cut_into_tiles, read_tile, weighted_sum
from . import target
from .primitives import finished, halves, in_both_halves, int4_factors, mxfp4_factors, unpack_planes
from .row_products import row_product
from .sorting import sort_by_expert
from .token_experts import token_experts

_PAIRS_AT_ONCE = 1 << 18  # bounds the scratch memory, which is 13 KB a pair for K3
_PTX_SCALES = {"e2m1": {torch.uint8: "uint8"}, "int4": {torch.float16: "float16", torch.bfloat16: "bfloat16"}}


@triton.jit
def group_factors(scales, PTX: tl.constexpr):
    """Gives the factors for `planes`, [rows, groups]. With PTX, which names their type, scales may come as int32."""
    if PTX == "uint8":
        return mxfp4_factors(scales)
    elif PTX is not None:
        return int4_factors(scales, PTX)
    else:
        return scale_values(scales)


@triton.jit
def planes(codes, factors, DTYPE: tl.constexpr, CODING: tl.constexpr, PTX: tl.constexpr):
    """Decodes int16 words of four codes, [rows, 8 * groups], into four such planes, whose products need `rescale`."""
    factors = repeat_columns(factors, 8)
    if PTX is not None:
        return unpack_planes(codes, factors, CODING)
    else:
        wide = codes.to(tl.int32)
        return (
            (code_values(wide, CODING) * factors).to(DTYPE),
            (code_values(wide >> 4, CODING) * factors).to(DTYPE),
            (code_values(wide >> 8, CODING) * factors).to(DTYPE),
            (code_values(wide >> 12, CODING) * factors).to(DTYPE),
        )


@triton.jit
def rescale(total, PTX: tl.constexpr):
    return total * 2.0**64 if PTX == "uint8" else total


@triton.jit
def _tile(
    X, CODES, SCALES, ORDER, OUT, start, count, block,
    FIRST: tl.constexpr, TOP_K: tl.constexpr, HALF: tl.constexpr, INPUTS: tl.constexpr,
    CODING: tl.constexpr, PTX: tl.constexpr, PACK: tl.constexpr, PRECISION: tl.constexpr,
    BETA: tl.constexpr, LINEAR_BETA: tl.constexpr, APPROXIMATE: tl.constexpr,
    PAIRS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    plane: tl.constexpr = INPUTS // 4
    per_scale: tl.constexpr = 8 * PACK  # words to an element of SCALES
    run: tl.constexpr = HALF // 4 if FIRST else HALF  # outputs whose weight rows are evenly spaced
    run_blocks: tl.constexpr = (run + ROWS - 1) // ROWS
    member, word, group = tl.arange(0, PAIRS), tl.arange(0, DEPTH), tl.arange(0, DEPTH // per_scale)
    present = member < count
    if ORDER is None:
        pair, token = start + member, member
    else:
        pair = tl.load(ORDER + start + member, present, 0)
        token = pair // TOP_K
    x = X + (token if FIRST else start + member)[:, None] * INPUTS + word[None, :]

    output = block % run_blocks * ROWS + tl.arange(0, ROWS)
    row = in_both_halves(output * 4 + block // run_blocks if FIRST else output, HALF)
    row_exists = in_both_halves(output, 0) < run if run % ROWS else tl.full(row.shape, True, tl.int1)
    codes, scales = CODES + row * plane + word, SCALES + row * (plane // per_scale) + group

    total = tl.zeros((2 * ROWS, PAIRS), tl.float32)
    for step in tl.range(0, (plane + DEPTH - 1) // DEPTH, num_stages=STAGES):
        k, g = step * DEPTH, step * (DEPTH // per_scale)
        wanted, coded, scaled = present[:, None], row_exists, row_exists
        if plane % DEPTH:
            wanted &= word[None, :] < plane - k
            coded &= word < plane - k
            scaled &= group < plane // per_scale - g
        packed = tl.reshape(tl.load(codes + k, coded, 0), (2 * ROWS, DEPTH))
        powers = tl.reshape(tl.load(scales + g, scaled, 0), (2 * ROWS, DEPTH // per_scale))
        x0, x1 = tl.load(x + k, wanted, 0.0), tl.load(x + k + plane, wanted, 0.0)
        x2, x3 = tl.load(x + k + 2 * plane, wanted, 0.0), tl.load(x + k + 3 * plane, wanted, 0.0)
        w0, w1, w2, w3 = planes(packed, group_factors(powers, PTX), x0.dtype, CODING, PTX)
        total = tl.dot(w0, tl.trans(x0), total, input_precision=PRECISION)
        total = tl.dot(w1, tl.trans(x1), total, input_precision=PRECISION)
        total = tl.dot(w2, tl.trans(x2), total, input_precision=PRECISION)
        total = finished(tl.dot(w3, tl.trans(x3), total, input_precision=PRECISION))

    upper, lower = halves(rescale(total, PTX))
    written = present[:, None] & (output[None, :] < run)
    if FIRST:
        hidden = situ(upper, lower, BETA, LINEAR_BETA, APPROXIMATE).to(OUT.dtype.element_ty)
        out = OUT + (start + member)[:, None] * HALF + block // run_blocks * run + output[None, :]
        tl.store(out, tl.trans(hidden), written)
    else:
        out = OUT + pair[:, None] * (2 * HALF) + output[None, :]
        tl.store(out, tl.trans(upper.to(OUT.dtype.element_ty)), written)
        tl.store(out + HALF, tl.trans(lower.to(OUT.dtype.element_ty)), written)


@triton.jit(do_not_specialize=["tasks", "held"])
def _product(
    tasks, X, CODES, SCALES, TABLE, EXPERTS, ORDER, TILES, OUT, held, table_stride,
    FIRST: tl.constexpr, TOP_K: tl.constexpr, HALF: tl.constexpr, INPUTS: tl.constexpr,
    CODING: tl.constexpr, PTX: tl.constexpr, PACK: tl.constexpr, PRECISION: tl.constexpr,
    BETA: tl.constexpr, LINEAR_BETA: tl.constexpr, APPROXIMATE: tl.constexpr,
    PAIRS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """A task is one tile of an expert's (token, slot) pairs, against the same ROWS rows of both halves of its weight.

    In the first product the halves are gate and up. It reads tokens, and writes sorted pairs in plane order.
    The second reads those, and writes pairs in their original order. Without TILES, there is one token.
    """
    blocks: tl.constexpr = 4 * ((HALF // 4 + ROWS - 1) // ROWS) if FIRST else (HALF + ROWS - 1) // ROWS
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        tile, block = task // blocks, task % blocks
        if TILES is None:
            expert = tl.load(EXPERTS + tile)
            start, count = tile, tl.minimum(held - expert, 1)
        else:
            expert, start, count = read_tile(TILES, tile)
        if count > 0:
            codes = entry_of(CODES, TABLE, table_stride, expert, 0 if FIRST else 2, HALF * INPUTS // 2)
            scales = entry_of(SCALES, TABLE, table_stride, expert, 1 if FIRST else 3, HALF * INPUTS // (16 * PACK))
            _tile(
                X, codes, scales, ORDER, OUT, start, count, block, FIRST, TOP_K, HALF, INPUTS,
                CODING, PTX, PACK, PRECISION, BETA, LINEAR_BETA, APPROXIMATE, PAIRS, ROWS, DEPTH, STAGES,
            )  # fmt: skip


def operands(x: Tensor, matrix: list[Tensor], coding: str) -> tuple[list[Tensor], dict[str, object]]:
    """Gives one matrix's codes and scales as the kernel reads them, and its constants.

    An int32 is wide enough to be fetched ahead like the codes. A slice's rows of six exponents are read as bytes.
    """
    (codes, scales), whole = matrix, matrix[1].shape[2] % 4 == 0
    takes_ptx = target.HAS_PTX and x.dtype == torch.bfloat16 and (whole or coding == "e2m1")
    ptx = _PTX_SCALES[coding].get(scales.dtype) if takes_ptx else None
    views = [codes.view(torch.int16), scales.view(torch.int32) if ptx and whole else scales]
    pack = scales.shape[2] // views[1].shape[2]
    return views, {"CODING": coding, "PTX": ptx, "PACK": pack, "PRECISION": target.precision(x.dtype)}


def _four_bit_product(x: Tensor, codes: Tensor, scales: Tensor, ends: Tensor, coding: str) -> Tensor:
    """Multiplies sorted rows by one matrix of each expert, with the kernel of the second product."""
    require_float(x)
    (rows, inputs), (count, outputs, _) = x.shape, codes.shape
    tensors, constants = operands(x, [codes, scales], coding)
    sizes = target.expert_tiles(rows, count, bool(constants["PTX"]), inputs, outputs)
    tiles, out = cut_into_tiles(ends, rows, sizes["PAIRS"]), x.new_empty(rows, outputs)
    launch(
        _product, len(tiles) * cdiv(outputs // 2, sizes["ROWS"]), to_planes(x, 4), *tensors, None, None, None, tiles,
        out, count, 0, False, 1, outputs // 2, inputs, BETA=None, LINEAR_BETA=None, APPROXIMATE=False,
        **constants, **sizes,
    )  # fmt: skip
    return out


def packed_linear(
    x: Tensor, codes: Tensor, scales: Tensor, ends: Tensor | None, coding: str, block: list[int], transposed: bool
) -> Tensor:
    if coding == "int8" and ends is None and len(x) == scales.shape[2] == block[0] == 1 and not transposed:
        return row_product([x], [codes[0]], x.dtype, scales.contiguous())
    if coding in ("e2m1", "int4") and ends is not None and list(block) == [1, 32] and not transposed:
        (_, outputs, _), (rows, inputs) = codes.shape, x.shape
        if outputs % 2 == inputs % 32 == 0 and (rows + 256) * max(outputs, inputs) < 2**31:
            return _four_bit_product(x, codes.contiguous(), scales.contiguous(), ends, coding)
    return grouped_products.packed_linear(x, codes, scales, ends, coding, block, transposed)


def products(
    x: Tensor,
    experts: Tensor,
    matrices: list[Tensor],
    coding: str,
    activation: dict[str, object],
    table: Tensor | None = None,
) -> Tensor:
    """Gives each pair's output, [tokens * top_k, width]. With a `table` of addresses, `matrices` are placeholders."""
    (tokens, width), top_k, inner = x.shape, experts.shape[1], matrices[0].shape[1] // 2
    count, stride = (len(matrices[0]), 0) if table is None else (len(table) - 1, table.stride(0))
    (gate_up, first), (down, second) = operands(x, matrices[:2], coding), operands(x, matrices[2:], coding)
    ptx = bool(first["PTX"] and second["PTX"])
    first.update(activation, **target.expert_tiles(tokens * top_k, count, ptx, width, 2 * inner))
    second.update(activation, **target.expert_tiles(tokens * top_k, count, ptx, inner, width))
    order, tiles = sort_by_expert(experts, count, first["PAIRS"]) if tokens > 1 else (None, None)
    tile_count, choices = top_k if tiles is None else len(tiles), (table, experts, order, tiles)
    hidden, pairs = x.new_empty(tokens * top_k, inner), x.new_empty(tokens * top_k, width)
    launch(
        _product, tile_count * 4 * cdiv(inner // 4, first["ROWS"]), to_planes(x, 4),
        *gate_up, *choices, hidden, count, stride, True, top_k, inner, width, **first,
    )  # fmt: skip
    launch(
        _product, tile_count * cdiv(width // 2, second["ROWS"]),
        hidden, *down, *choices, pairs, count, stride, False, top_k, width // 2, inner, **second,
    )  # fmt: skip
    return pairs


def _summed(
    products: Callable[..., Tensor],
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    matrices: list[Tensor],
    table: Tensor | None,
    coding: str,
    activation: tuple[str, float | None, float | None],
) -> Tensor:
    constants, experts = situ_constants(x, *activation), experts.int().contiguous()
    held = len(matrices[0]) if table is None else len(table) - 1
    if len(x) == 1 and matrices[0].shape[1] // 2 <= target.WIDEST_SLICE:
        views = [matrix if index % 2 else matrix.view(torch.int32) for index, matrix in enumerate(matrices)]
        return token_experts(x, experts, weights, views, table, held, coding, constants)
    return weighted_sum(products(x, experts, matrices, coding, constants), weights, experts, held)


def experts_at(
    x: Tensor, experts: Tensor, weights: Tensor, table: Tensor, like: list[Tensor], coding: str, *activation: Any
) -> Tensor:
    """Does what `mxfp4_experts` or `int4_experts` does, for four stacks `like` these, by the addresses in `table`.

    The table's last row stands for no expert.
    """
    matrices = placeholders(like, x.device)
    return _summed(partial(products, table=table), x, experts, weights, matrices, table, coding, activation)


def routed_experts(
    products: Callable[..., Tensor],
    coding: str,
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    gate_up_scales: Tensor,
    down: Tensor,
    down_scales: Tensor,
    activation: str,
    beta: float | None,
    linear_beta: float | None,
) -> Tensor:
    require_float(x)
    (tokens, width), top_k, inner = x.shape, experts.shape[1], gate_up.shape[1] // 2
    at_once = min(
        _PAIRS_AT_ONCE // top_k, (2**31 - 1) // (top_k * max(width, inner)) - 256
    )  # offsets of pairs are int32
    if tokens > at_once:
        rest = gate_up, gate_up_scales, down, down_scales, activation, beta, linear_beta
        pieces = zip(x.split(at_once), experts.split(at_once), weights.split(at_once))
        return torch.cat([routed_experts(products, coding, *piece, *rest) for piece in pieces])

    matrices = [matrix.contiguous() for matrix in (gate_up, gate_up_scales, down, down_scales)]
    return _summed(products, x, experts, weights, matrices, None, coding, (activation, beta, linear_beta))
