"""The routed experts' two products on 4-bit weights, with SiTU after the first and the weighted sum after the second.

The weights are each product's left operand, which the matrix units take straight from where it was unpacked.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import target
from .activations import situ, situ_constants
from .launch import block_for, cdiv, launch, require_float
from .mxfp4 import planes, rescale
from .routing import sort_by_expert

_TOKENS_AT_ONCE = 16384  # bounds the scratch memory, which is 213 KB a token for K3


@triton.jit
def _accumulate(total, codes, scales, x0, x1, x2, x3, PTX: tl.constexpr, PRECISION: tl.constexpr):
    w0, w1, w2, w3 = planes(codes, scales, x0.dtype, PTX)
    total = tl.dot(w0, tl.trans(x0), total, input_precision=PRECISION)
    total = tl.dot(w1, tl.trans(x1), total, input_precision=PRECISION)
    total = tl.dot(w2, tl.trans(x2), total, input_precision=PRECISION)
    return tl.dot(w3, tl.trans(x3), total, input_precision=PRECISION)


@triton.jit
def _joined(total, codes, scales, x, PTX: tl.constexpr, PRECISION: tl.constexpr):
    w0, w1, w2, w3 = planes(codes, scales, x.dtype, PTX)
    w = tl.reshape(tl.permute(tl.join(tl.join(w0, w1), tl.join(w2, w3)), (0, 3, 2, 1)), (w0.shape[0], 4 * w0.shape[1]))
    return tl.dot(w, tl.trans(x), total, input_precision=PRECISION)


@triton.jit
def _tile(
    X,
    CODES,
    SCALES,
    ORDER,
    TILES,
    OUT,
    expert,
    start,
    count,
    block,
    FIRST: tl.constexpr,
    TOP_K: tl.constexpr,
    HALF: tl.constexpr,
    INPUTS: tl.constexpr,
    PTX: tl.constexpr,
    PRECISION: tl.constexpr,
    BETA: tl.constexpr,
    LINEAR_BETA: tl.constexpr,
    APPROXIMATE: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    MODE: tl.constexpr,
):
    plane: tl.constexpr = INPUTS // 4
    per_scale: tl.constexpr = 32 if PTX else 8
    run: tl.constexpr = HALF // 4 if FIRST else HALF  # outputs whose weight rows are evenly spaced
    run_blocks: tl.constexpr = (run + ROWS - 1) // ROWS
    member, word, group = tl.arange(0, PAIRS), tl.arange(0, DEPTH)[None, :], tl.arange(0, DEPTH // per_scale)[None, :]
    present = member < count
    pair = start + member if TILES is None else tl.load(ORDER + start + member, present, 0)
    if not FIRST:
        source = start + member
    elif TILES is None:
        source = member
    else:
        source = pair // TOP_K
    output = block % run_blocks * ROWS + tl.arange(0, ROWS)
    if MODE >= 2:
        both = tl.arange(0, 2 * ROWS)
        row = block % run_blocks * ROWS + both % ROWS
        exists = (row < run if run % ROWS else tl.full((2 * ROWS,), True, tl.int1))[:, None]
        row = ((row * 4 + block // run_blocks if FIRST else row) + both // ROWS * HALF)[:, None]
        total = tl.zeros((2 * ROWS, PAIRS), tl.float32)
    else:
        row = (output * 4 + block // run_blocks if FIRST else output)[:, None]
        exists = (output < run if run % ROWS else tl.full((ROWS,), True, tl.int1))[:, None]
        upper, lower = tl.zeros((ROWS, PAIRS), tl.float32), tl.zeros((ROWS, PAIRS), tl.float32)

    first_row = tl.cast(expert, tl.int64) * (2 * HALF)
    codes = CODES + first_row * plane + row * plane + word
    scales = SCALES + first_row * (plane // per_scale) + row * (plane // per_scale) + group
    x = X + source[:, None] * INPUTS + word
    if MODE % 2:
        wide = tl.arange(0, 4 * DEPTH)[None, :]
        x = X + source[:, None] * INPUTS + (wide // DEPTH * plane + wide % DEPTH)
    for step in tl.range(0, (plane + DEPTH - 1) // DEPTH, num_stages=STAGES):
        k, g = step * DEPTH, step * (DEPTH // per_scale)
        wanted, inside, scaled = present[:, None], exists, exists
        if plane % DEPTH:
            wanted, inside = wanted & (word < plane - k), inside & (word < plane - k)
            scaled &= group < plane // per_scale - g
        a, a_scales = tl.load(codes + k, inside, 0), tl.load(scales + g, scaled, 0)
        if MODE < 2:
            b = tl.load(codes + k + HALF * plane, inside, 0)
            b_scales = tl.load(scales + g + HALF * (plane // per_scale), scaled, 0)
        if MODE % 2:
            xs = tl.load(x + k, wanted, 0.0)
            if MODE == 3:
                total = _joined(total, a, a_scales, xs, PTX, PRECISION)
            else:
                upper = _joined(upper, a, a_scales, xs, PTX, PRECISION)
                lower = _joined(lower, b, b_scales, xs, PTX, PRECISION)
        else:
            x0, x1 = tl.load(x + k, wanted, 0.0), tl.load(x + k + plane, wanted, 0.0)
            x2, x3 = tl.load(x + k + 2 * plane, wanted, 0.0), tl.load(x + k + 3 * plane, wanted, 0.0)
            if MODE == 2:
                total = _accumulate(total, a, a_scales, x0, x1, x2, x3, PTX, PRECISION)
            else:
                upper = _accumulate(upper, a, a_scales, x0, x1, x2, x3, PTX, PRECISION)
                lower = _accumulate(lower, b, b_scales, x0, x1, x2, x3, PTX, PRECISION)

    if MODE >= 2:
        upper, lower = tl.split(tl.permute(tl.reshape(total, (2, ROWS, PAIRS)), (1, 2, 0)))
    upper, lower = rescale(upper, PTX), rescale(lower, PTX)
    written = present[:, None] & (output[None, :] < run)
    if FIRST:
        out = OUT + (start + member)[:, None] * HALF + block // run_blocks * run + output[None, :]
        tl.store(out, tl.trans(situ(upper, lower, BETA, LINEAR_BETA, APPROXIMATE).to(OUT.dtype.element_ty)), written)
    else:
        out = OUT + pair[:, None] * (2 * HALF) + output[None, :]
        tl.store(out, tl.trans(upper.to(OUT.dtype.element_ty)), written)
        tl.store(out + HALF, tl.trans(lower.to(OUT.dtype.element_ty)), written)


@triton.jit(do_not_specialize=["tasks"])
def _product(
    tasks,
    X,
    CODES,
    SCALES,
    EXPERTS,
    ORDER,
    TILES,
    OUT,
    FIRST: tl.constexpr,
    TOP_K: tl.constexpr,
    HALF: tl.constexpr,
    INPUTS: tl.constexpr,
    PTX: tl.constexpr,
    PRECISION: tl.constexpr,
    BETA: tl.constexpr,
    LINEAR_BETA: tl.constexpr,
    APPROXIMATE: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    MODE: tl.constexpr,
    SIZES: tl.constexpr,
):
    """A task is one tile of an expert's pairs, against the same ROWS rows of both halves of its weight.

    In the first product the halves are gate and up. It reads tokens, and writes sorted pairs in plane order.
    The second reads those, and writes pairs in their original order. Without TILES, there is one token.
    """
    blocks: tl.constexpr = 4 * ((HALF // 4 + ROWS - 1) // ROWS) if FIRST else (HALF + ROWS - 1) // ROWS
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        tile, block = task // blocks, task % blocks
        if TILES is None:
            expert, start, count = tl.load(EXPERTS + tile), tile, 1
        else:
            expert, start, count = (
                tl.load(TILES + tile * 8),
                tl.load(TILES + tile * 8 + 1),
                tl.load(TILES + tile * 8 + 2),
            )
        for size in tl.static_range(SIZES):  # an expert's last tile takes the smallest size that holds it
            if (count <= PAIRS >> size) & (count > (PAIRS >> size + 1 if size + 1 < SIZES else 0)):
                _tile(
                    X,
                    CODES,
                    SCALES,
                    ORDER,
                    TILES,
                    OUT,
                    expert,
                    start,
                    count,
                    block,
                    FIRST,
                    TOP_K,
                    HALF,
                    INPUTS,
                    PTX,
                    PRECISION,
                    BETA,
                    LINEAR_BETA,
                    APPROXIMATE,
                    PAIRS >> size,
                    ROWS,
                    DEPTH,
                    STAGES,
                    MODE,
                )


@triton.jit(do_not_specialize=["tasks"])
def _weighted_sum(
    tasks, PAIRS, WEIGHTS, OUT, TOP_K: tl.constexpr, SLOTS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    """A pass of its own: atomic adds in the product would make the result vary from run to run."""
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    slot = tl.arange(0, SLOTS)[:, None]
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        start, column = tl.cast(task // blocks, tl.int64) * WIDTH, task % blocks * BLOCK + tl.arange(0, BLOCK)
        inside = (slot < TOP_K) & (column[None, :] < WIDTH)
        pairs = tl.load(PAIRS + start * TOP_K + slot * WIDTH + column[None, :], inside, 0.0)
        weights = tl.load(WEIGHTS + task // blocks * TOP_K + slot, slot < TOP_K, 0.0)
        tl.store(
            OUT + start + column, tl.sum(pairs.to(tl.float32) * weights, 0).to(OUT.dtype.element_ty), column < WIDTH
        )


def mxfp4_experts(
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
    at_once = min(_TOKENS_AT_ONCE, (2**31 - 1) // (top_k * max(width, inner)) - 256)  # offsets of pairs are int32
    if tokens > at_once:
        rest = gate_up, gate_up_scales, down, down_scales, activation, beta, linear_beta
        pieces = zip(x.split(at_once), experts.split(at_once), weights.split(at_once))
        return torch.cat([mxfp4_experts(*piece, *rest) for piece in pieces])

    constants = situ_constants(x, activation, beta, linear_beta)
    ptx = target.HAS_PTX and x.dtype == torch.bfloat16 and width % 128 == inner % 128 == 0
    scale_type = torch.int32 if ptx else torch.uint8
    constants.update(PTX=ptx, PRECISION=target.precision(x.dtype))
    first, second = target.expert_tiles(tokens, tokens * top_k / len(gate_up), x.dtype)
    experts, order, tiles = experts.to(torch.int32).contiguous(), None, None
    if tokens > 1:
        order, tiles = sort_by_expert(experts, len(gate_up), first["PAIRS"])
    count, plan = top_k if tiles is None else len(tiles), (experts, order, tiles)

    x = x.unflatten(1, (-1, 4)).transpose(1, 2).contiguous()
    hidden, pairs, out = (
        x.new_empty(tokens * top_k, inner),
        x.new_empty(tokens * top_k, width),
        x.new_empty(tokens, width),
    )
    launch(
        _product, count * 4 * cdiv(inner // 4, first["ROWS"]), x, gate_up.contiguous().view(torch.int16),
        gate_up_scales.contiguous().view(scale_type), *plan, hidden, True, top_k, inner, width, **constants, **first,
    )  # fmt: skip
    launch(
        _product, count * cdiv(width // 2, second["ROWS"]), hidden, down.contiguous().view(torch.int16),
        down_scales.contiguous().view(scale_type), *plan, pairs, False, top_k, width // 2, inner, **constants, **second,
    )  # fmt: skip
    block = min(block_for(width), 512)
    launch(
        _weighted_sum,
        tokens * cdiv(width, block),
        pairs,
        weights.contiguous(),
        out,
        top_k,
        block_for(top_k, 1),
        width,
        block,
        **target.SUM_TILES,
    )
    return out
