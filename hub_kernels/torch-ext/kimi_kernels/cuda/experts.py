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
from ..common.addresses import entry_of, for_down, placeholders
from ..common.decoding import code_values, repeat_columns, scale_values
from ..common.launch import cdiv, launch, require_float, to_planes
from ..common.routing import cut_into_tiles, read_tile, weighted_sum
from . import target
from .primitives import finished, halves, in_both_halves, int4_factors, mxfp4_factors, unpack_planes
from .row_products import row_product
from .sorting import sort_by_expert
from .token_experts import token_experts

_PAIRS_AT_ONCE = 1 << 18  # bounds the scratch memory, which is 13 KB a pair for K3
_FLOATS = {torch.float16: "float16", torch.bfloat16: "bfloat16"}
_PTX_SCALES = {"e2m1": {torch.uint8: "uint8"}, "int4": _FLOATS, "int4_rows": {**_FLOATS, torch.float32: "float32"}}
_PLANES = {"e2m1": 4, "int4": 4, "int4_rows": 2}  # inputs in a word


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
def _scaled_by_group(
    x, present, CODES, SCALES, row, row_exists, INPUTS: tl.constexpr, CODING: tl.constexpr, PTX: tl.constexpr,
    PACK: tl.constexpr, PRECISION: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Gives the products [rows, pairs] of a matrix whose words have four inputs. `x` and `row` are columns."""
    plane: tl.constexpr = INPUTS // 4
    per_scale: tl.constexpr = 8 * PACK  # words to an element of SCALES
    word, group = tl.arange(0, DEPTH), tl.arange(0, DEPTH // per_scale)
    x, codes, scales = x + word[None, :], CODES + row * plane + word, SCALES + row * (plane // per_scale) + group
    total = tl.zeros((row.shape[0], x.shape[0]), tl.float32)
    for step in tl.range(0, (plane + DEPTH - 1) // DEPTH, num_stages=STAGES):
        k, g = step * DEPTH, step * (DEPTH // per_scale)
        wanted, coded, scaled = present, row_exists, row_exists
        if plane % DEPTH:
            wanted &= word[None, :] < plane - k
            coded &= word < plane - k
            scaled &= group < plane // per_scale - g
        packed, powers = tl.load(codes + k, coded, 0), tl.load(scales + g, scaled, 0)
        x0, x1 = tl.load(x + k, wanted, 0.0), tl.load(x + k + plane, wanted, 0.0)
        x2, x3 = tl.load(x + k + 2 * plane, wanted, 0.0), tl.load(x + k + 3 * plane, wanted, 0.0)
        w0, w1, w2, w3 = planes(packed, group_factors(powers, PTX), x0.dtype, CODING, PTX)
        total = tl.dot(w0, tl.trans(x0), total, input_precision=PRECISION)
        total = tl.dot(w1, tl.trans(x1), total, input_precision=PRECISION)
        total = tl.dot(w2, tl.trans(x2), total, input_precision=PRECISION)
        total = finished(tl.dot(w3, tl.trans(x3), total, input_precision=PRECISION))
    return rescale(total, PTX)


@triton.jit
def _scaled_by_output(
    x, present, CODES, SCALES, row, row_exists, INPUTS: tl.constexpr, PTX: tl.constexpr, PRECISION: tl.constexpr,
    DEPTH: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Does the same for "int4_rows", where a word has two inputs of two outputs. It gives [2 * rows, pairs]."""
    plane: tl.constexpr = INPUTS // 2
    word = tl.arange(0, DEPTH)[None, :]
    x, codes = x + word, CODES + row * plane + word
    ones = tl.full((row.shape[0], DEPTH // 8), 1 if PTX is None else 0x3F803F80, tl.int32)
    even, odd = tl.zeros((row.shape[0], x.shape[0]), tl.float32), tl.zeros((row.shape[0], x.shape[0]), tl.float32)
    for k in tl.range(0, plane, DEPTH, num_stages=STAGES):
        wanted, coded = present, row_exists
        if plane % DEPTH:
            wanted &= word < plane - k
            coded &= word < plane - k
        packed = tl.load(codes + k, coded, 0) ^ -0x7778  # with each nibble's top bit flipped, they are "int4"'s
        x0, x1 = tl.load(x + k, wanted, 0.0), tl.load(x + k + plane, wanted, 0.0)
        w0, w1, w2, w3 = planes(packed, ones, x0.dtype, "int4", PTX)
        even = tl.dot(w0, tl.trans(x0), even, input_precision=PRECISION)
        odd = tl.dot(w1, tl.trans(x0), odd, input_precision=PRECISION)
        even = tl.dot(w2, tl.trans(x1), even, input_precision=PRECISION)
        odd = tl.dot(w3, tl.trans(x1), odd, input_precision=PRECISION)
        even, odd = finished(even), finished(odd)
    even *= tl.load(SCALES + 2 * row, row_exists, 0.0).to(tl.float32)
    odd *= tl.load(SCALES + 2 * row + 1, row_exists, 0.0).to(tl.float32)
    return tl.reshape(tl.permute(tl.join(even, odd), (0, 2, 1)), (2 * row.shape[0], x.shape[0]))


@triton.jit
def _tile(
    X, CODES, SCALES, ORDER, OUT, start, count, block,
    FIRST: tl.constexpr, TOP_K: tl.constexpr, HALF: tl.constexpr, INPUTS: tl.constexpr,
    CODING: tl.constexpr, PTX: tl.constexpr, PACK: tl.constexpr, PRECISION: tl.constexpr,
    BETA: tl.constexpr, LINEAR_BETA: tl.constexpr, APPROXIMATE: tl.constexpr,
    PAIRS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr, RUNS: tl.constexpr,
):  # fmt: skip
    run: tl.constexpr = HALF // RUNS
    run_blocks: tl.constexpr = (run + ROWS - 1) // ROWS
    member, output = tl.arange(0, PAIRS), block % run_blocks * ROWS + tl.arange(0, ROWS)
    present = member < count
    if ORDER is None:
        pair, token = start + member, member
    else:
        pair = tl.load(ORDER + start + member, present, 0)
        token = pair // TOP_K
    x = X + (token if FIRST else start + member)[:, None] * INPUTS

    if CODING == "int4_rows":  # half as many rows of codes, twice as deep
        held = block * (ROWS // 2) + tl.arange(0, ROWS // 2)
        row, place = in_both_halves(held, HALF // 2), output % 2 * (HALF // 2) + output // 2
        exists = in_both_halves(held, 0) < HALF // 2 if run % ROWS else tl.full(row.shape, True, tl.int1)
        total = _scaled_by_output(
            x, present[:, None], CODES, SCALES, row, exists, INPUTS, PTX, PRECISION, 2 * DEPTH, STAGES
        )
    else:
        row, place = in_both_halves(output * RUNS + block // run_blocks, HALF), block // run_blocks * run + output
        exists = in_both_halves(output, 0) < run if run % ROWS else tl.full(row.shape, True, tl.int1)
        total = _scaled_by_group(
            x, present[:, None], CODES, SCALES, row, exists, INPUTS, CODING, PTX, PACK, PRECISION, DEPTH, STAGES
        )

    upper, lower = halves(total)
    written = present[:, None] & (output[None, :] < run)
    if FIRST:
        hidden = situ(upper, lower, BETA, LINEAR_BETA, APPROXIMATE).to(OUT.dtype.element_ty)
        tl.store(OUT + (start + member)[:, None] * HALF + place[None, :], tl.trans(hidden), written)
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
    PAIRS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr, RUNS: tl.constexpr,
):  # fmt: skip
    """A task is one tile of an expert's (token, slot) pairs, against the same ROWS rows of both halves of its weight.

    In the first product the halves are gate and up. It reads tokens, and writes sorted pairs in plane order.
    The second reads those, and writes pairs in their original order. Without TILES, there is one token.
    A task's rows are RUNS apart.
    """
    blocks: tl.constexpr = RUNS * ((HALF // RUNS + ROWS - 1) // ROWS)
    scales_in_row: tl.constexpr = 1 if CODING == "int4_rows" else INPUTS // (32 * PACK)
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        tile, block = task // blocks, task % blocks
        if TILES is None:
            expert = tl.load(EXPERTS + tile)
            start, count = tile, tl.minimum(held - expert, 1)
        else:
            expert, start, count = read_tile(TILES, tile)
        if count > 0:
            codes = entry_of(CODES, TABLE, table_stride, expert, 0, HALF * INPUTS // 2)
            scales = entry_of(SCALES, TABLE, table_stride, expert, 1, 2 * HALF * scales_in_row)
            _tile(
                X, codes, scales, ORDER, OUT, start, count, block, FIRST, TOP_K, HALF, INPUTS,
                CODING, PTX, PACK, PRECISION, BETA, LINEAR_BETA, APPROXIMATE, PAIRS, ROWS, DEPTH, STAGES, RUNS,
            )  # fmt: skip


def operands(x: Tensor, matrix: list[Tensor], coding: str) -> tuple[list[Tensor], dict[str, object]]:
    """Gives one matrix's codes and scales as the kernel reads them, and its constants.

    An int32 is wide enough to be fetched ahead like the codes. A slice's rows of six exponents are read as bytes.
    """
    (codes, scales), whole = matrix, matrix[1].shape[2] % 4 == 0
    takes_ptx = target.HAS_PTX and x.dtype == torch.bfloat16 and (whole or coding != "int4")
    ptx = _PTX_SCALES[coding].get(scales.dtype) if takes_ptx else None
    views = [codes.view(torch.int16), scales.view(torch.int32) if ptx and whole else scales]
    pack = scales.shape[2] // views[1].shape[2]
    return views, {"CODING": coding, "PTX": ptx, "PACK": pack, "PRECISION": target.precision(x.dtype)}


def _four_bit_product(x: Tensor, codes: Tensor, scales: Tensor, ends: Tensor, coding: str) -> Tensor:
    """Multiplies sorted rows by one matrix of each expert, with the kernel of the second product."""
    require_float(x)
    (rows, inputs), (count, outputs, _) = x.shape, scales.shape
    tensors, constants = operands(x, [codes, scales], coding)
    sizes = target.expert_tiles(rows, count, bool(constants["PTX"]), inputs, outputs)
    tiles, out = cut_into_tiles(ends, rows, sizes["PAIRS"]), x.new_empty(rows, outputs)
    launch(
        _product, len(tiles) * cdiv(outputs // 2, sizes["ROWS"]), to_planes(x, _PLANES[coding]), *tensors,
        None, None, None, tiles, out, count, 0, False, 1, outputs // 2, inputs,
        BETA=None, LINEAR_BETA=None, APPROXIMATE=False, RUNS=1, **constants, **sizes,
    )  # fmt: skip
    return out


def packed_linear(
    x: Tensor, codes: Tensor, scales: Tensor, ends: Tensor | None, coding: str, block: list[int], transposed: bool
) -> Tensor:
    (_, outputs, groups), (rows, inputs) = scales.shape, x.shape
    by_output = coding in ("int8", "int4_rows") and groups == block[0] == 1
    if by_output and ends is None and not transposed and target.goes_by_rows(rows, outputs):
        return row_product([x], [codes[0]], x.dtype, scales.contiguous())
    covered = coding in _PLANES and list(block) == [1, inputs if coding == "int4_rows" else 32]
    covered = covered and outputs % (8 // _PLANES[coding]) == inputs % 32 == 0
    if covered and ends is not None and not transposed and (rows + 256) * max(outputs, inputs) < 2**31:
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
    (tokens, width), top_k, inner = x.shape, experts.shape[1], matrices[1].shape[1] // 2
    count, stride = (len(matrices[0]), 0) if table is None else (len(table) - 1, table.stride(0))
    (gate_up, first), (down, second) = operands(x, matrices[:2], coding), operands(x, matrices[2:], coding)
    ptx = bool(first["PTX"] and second["PTX"])
    first.update(activation, **target.expert_tiles(tokens * top_k, count, ptx, width, 2 * inner))
    second.update(activation, **target.expert_tiles(tokens * top_k, count, ptx, inner, width))
    order, tiles = sort_by_expert(experts, count, first["PAIRS"]) if tokens > 1 else (None, None)
    tile_count, choices = top_k if tiles is None else len(tiles), (experts, order, tiles)
    runs = 1 if coding == "int4_rows" else 4  # where they can, tasks take the rows that make one plane
    hidden, pairs = x.new_empty(tokens * top_k, inner), x.new_empty(tokens * top_k, width)
    launch(
        _product, tile_count * runs * cdiv(inner // runs, first["ROWS"]), to_planes(x, _PLANES[coding]),
        *gate_up, table, *choices, hidden, count, stride, True, top_k, inner, width, RUNS=runs, **first,
    )  # fmt: skip
    launch(
        _product, tile_count * cdiv(width // 2, second["ROWS"]), hidden,
        *down, for_down(table), *choices, pairs, count, stride, False, top_k, width // 2, inner, RUNS=1, **second,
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
    if len(x) == 1 and matrices[1].shape[1] // 2 <= target.WIDEST_SLICE:
        views = [matrix if index % 2 else matrix.view(torch.int32) for index, matrix in enumerate(matrices)]
        return token_experts(x, experts, weights, views, table, held, coding, constants)
    return weighted_sum(products(x, experts, matrices, coding, constants), weights, experts, held)


def experts_at(
    x: Tensor, experts: Tensor, weights: Tensor, table: Tensor, like: list[Tensor], coding: str, *activation: Any
) -> Tensor:
    """Does what the coding's `..._experts` does, for four stacks `like` these, by the addresses in `table`.

    Each matrix has half of the table's columns, with its codes and scales first. The last row stands for no expert.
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
    (tokens, width), top_k, inner = x.shape, experts.shape[1], gate_up_scales.shape[1] // 2
    at_once = min(
        _PAIRS_AT_ONCE // top_k, (2**31 - 1) // (top_k * max(width, inner)) - 256
    )  # offsets of pairs are int32
    if tokens > at_once:
        rest = gate_up, gate_up_scales, down, down_scales, activation, beta, linear_beta
        pieces = zip(x.split(at_once), experts.split(at_once), weights.split(at_once))
        return torch.cat([routed_experts(products, coding, *piece, *rest) for piece in pieces])

    matrices = [matrix.contiguous() for matrix in (gate_up, gate_up_scales, down, down_scales)]
    return _summed(products, x, experts, weights, matrices, None, coding, (activation, beta, linear_beta))


# For ModelSlim's W4A8 with a scale for each output. An NPU has an operator of its own for those products.
int4_rows_experts = partial(routed_experts, products, "int4_rows")
