"""The indexer of K3.1 and Dots3-Note: each slot's score, without one for each head in memory, and the best slots."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import target
from ..reference.ops.attention import best_slots
from .launch import block_for, cdiv, launch, require, require_float, with_whole_rows
from .pages import length_and_stride, locate, slots_in_use, slots_of


@triton.jit(do_not_specialize=["tasks", "queries", "slots", "length_stride"])
def _index(
    tasks, Q, WEIGHTS, KEYS, LENGTH, PAGES, OUT, queries, slots, length_stride, batch_stride, slot_stride,
    PRECISION: tl.constexpr, HEADS: tl.constexpr, HEAD_BLOCK: tl.constexpr, DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr, QUERIES: tl.constexpr, SLOTS: tl.constexpr, RUN: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """A task is QUERIES queries against RUN slots, which the next tasks read too.

    No score is written for a slot after a query's own.
    """
    column, dim, member = tl.arange(0, QUERIES * HEAD_BLOCK), tl.arange(0, DIM_BLOCK)[None, :], tl.arange(0, SLOTS)
    head = column if HEADS == HEAD_BLOCK or QUERIES == 1 else column // HEAD_BLOCK * HEADS + column % HEAD_BLOCK
    tiles, runs = tl.cdiv(queries, QUERIES), tl.cdiv(slots, RUN)
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        query, begin = task % tiles * QUERIES, task // tiles % runs * RUN
        batch = tl.cast(task // (tiles * runs), tl.int64)
        used = slots_in_use(LENGTH, length_stride, batch, slots)
        count, own = tl.minimum(queries - query, QUERIES), used - queries + query
        end = tl.minimum(begin + RUN, own + count)
        if begin < end:
            row, exists = batch * queries + query, head < count * HEADS
            if HEADS < HEAD_BLOCK and QUERIES > 1:
                exists &= column % HEAD_BLOCK < HEADS
            q = tl.load(Q + row * (HEADS * DIM) + head[:, None] * DIM + dim, exists[:, None] & (dim < DIM), 0.0)
            q, weights = tl.trans(q), tl.load(WEIGHTS + row * HEADS + head, exists, 0.0)
            for first in tl.range(begin, end, SLOTS, num_stages=STAGES):
                part, within = locate(PAGES, batch, first, slots)
                start = KEYS + part * batch_stride + within * slot_stride
                filled = member < end - first
                keys = tl.load(start + member[:, None] * slot_stride + dim, filled[:, None] & (dim < DIM), 0.0)
                terms = tl.maximum(tl.dot(keys, q, input_precision=PRECISION), 0.0) * weights[None, :]
                out = OUT + row * slots + first
                if QUERIES == 1:
                    tl.store(out + member, tl.sum(terms, 1), filled)
                else:
                    later = tl.arange(0, QUERIES)[None, :]
                    seen = filled[:, None] & (later < count) & (member[:, None] <= own - first + later)
                    scores = tl.sum(tl.reshape(terms, (SLOTS, QUERIES, HEAD_BLOCK)), 2)
                    tl.store(out + later * slots + member[:, None], scores, seen)


def index_scores(
    q: Tensor, weights: Tensor, keys: Tensor, length: Tensor | None, visible: Tensor | None, pages: Tensor | None
) -> Tensor:
    """Gives the indexer's scores, float32 [batch, queries, slots], with -inf where a query does not see a slot."""
    require_float(q)
    (batch, queries, heads, dim), slots = q.shape, slots_of(keys, pages)
    length, length_stride = length_and_stride(length)
    require(heads <= 64 and dim <= 128, "at most 64 index heads of at most 128 channels")
    keys, scores = with_whole_rows(keys), weights.new_full((batch, queries, slots), -torch.inf, dtype=torch.float32)
    tiles = target.index_tiles(keys.dtype, queries, block_for(heads, 32))
    launch(
        _index, batch * cdiv(queries, tiles["QUERIES"]) * cdiv(slots, tiles["RUN"]), q.to(keys.dtype).contiguous(),
        weights.contiguous(), keys, length, pages, scores, queries, slots, length_stride, *keys.stride()[:2],
        target.precision(keys.dtype), heads, block_for(heads, 32), dim, block_for(dim), **tiles,
    )  # fmt: skip
    return scores if visible is None else scores.masked_fill_(~visible.unsqueeze(1), -torch.inf)


def choose_tokens(
    q: Tensor,
    weights: Tensor,
    keys: Tensor,
    length: Tensor | None,
    visible: Tensor | None,
    count: int,
    pages: Tensor | None = None,
) -> Tensor:
    return best_slots(index_scores(q, weights, keys, length, visible, pages), count)
