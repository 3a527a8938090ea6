"""Attention over chosen tokens, which reads only their latents, and the scores by which they are chosen.

Attention is two products with the scores in memory between them. So no tile holds a whole latent, whatever its rank,
and one query already gives enough tasks to fill a device.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import target
from .launch import block_for, cdiv, launch, require, require_float, with_whole_rows
from .primitives import exp

_UNSEEN = tl.constexpr(-1e30)  # finite, so that a query which sees no key stays free of NaN


@triton.jit(do_not_specialize=["tasks", "queries", "slots"])
def _index(
    tasks, Q, WEIGHTS, KEYS, LENGTH, OUT, queries, slots, batch_stride, slot_stride,
    PRECISION: tl.constexpr, HEADS: tl.constexpr, HEAD_BLOCK: tl.constexpr, DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr, SLOTS: tl.constexpr, RUN: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """A task is one query against RUN slots. Those after the query's own are neither read nor written."""
    head, dim, member = tl.arange(0, HEAD_BLOCK), tl.arange(0, DIM_BLOCK)[None, :], tl.arange(0, SLOTS)
    used = slots if LENGTH is None else tl.minimum(tl.load(LENGTH).to(tl.int32), slots)
    runs = tl.cdiv(slots, RUN)
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        begin = task % runs * RUN
        end = tl.minimum(begin + RUN, used - queries + task // runs % queries + 1)
        if begin < end:
            row = tl.cast(task // runs, tl.int64)
            q = tl.load(Q + row * (HEADS * DIM) + head[:, None] * DIM + dim, (head[:, None] < HEADS) & (dim < DIM), 0.0)
            q, weights = tl.trans(q), tl.load(WEIGHTS + row * HEADS + head, head < HEADS, 0.0)
            for first in tl.range(begin, end, SLOTS, num_stages=STAGES):
                start = KEYS + row // queries * batch_stride + tl.cast(first, tl.int64) * slot_stride
                filled = member < end - first
                keys = tl.load(start + member[:, None] * slot_stride + dim, filled[:, None] & (dim < DIM), 0.0)
                products = tl.maximum(tl.dot(keys, q, input_precision=PRECISION), 0.0)
                tl.store(OUT + row * slots + first + member, tl.sum(products * weights[None, :], 1), filled)


@triton.jit
def _products(
    total, Q, KEYS, head, key_offsets, PRECISION: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    DEPTH: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Adds the products of the keys at `key_offsets` and the queries of `head` to `total`, [keys, heads]."""
    channel = tl.arange(0, DEPTH)[None, :]
    for first in tl.range(0, WIDTH, DEPTH, num_stages=STAGES):
        inside = channel < WIDTH - first
        q = tl.load(Q + first + head[:, None] * WIDTH + channel, (head[:, None] < HEADS) & inside, 0.0)
        keys = tl.load(KEYS + first + key_offsets[:, None] + channel, inside, 0.0)
        total = tl.dot(keys, tl.trans(q), total, input_precision=PRECISION)
    return total


@triton.jit(do_not_specialize=["tasks", "queries", "count"])
def _score(
    tasks, Q_LATENT, Q_SHARED, LATENTS, SHARED, CHOSEN, SCORES, queries, count, scale,
    latent_batch_stride, latent_stride, shared_batch_stride, shared_stride,
    PRECISION: tl.constexpr, HEADS: tl.constexpr, RANK: tl.constexpr, DIM: tl.constexpr,
    GROUP: tl.constexpr, SLOTS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """A task is GROUP heads of one query against SLOTS of its keys. SCORES is [rows, count, heads]."""
    groups: tl.constexpr = (HEADS + GROUP - 1) // GROUP
    member, tiles = tl.arange(0, SLOTS), tl.cdiv(count, SLOTS)
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        row, first = tl.cast(task // (groups * tiles), tl.int64), task // groups % tiles * SLOTS
        head, listed = task % groups * GROUP + tl.arange(0, GROUP), member < count - first
        slot = tl.maximum(tl.load(CHOSEN + row * count + first + member, listed, 0), 0)  # -1 reads slot 0, unused
        total = _products(
            tl.zeros((SLOTS, GROUP), tl.float32), Q_LATENT + row * (HEADS * RANK),
            LATENTS + row // queries * latent_batch_stride, head, slot * latent_stride,
            PRECISION, HEADS, RANK, DEPTH, STAGES,
        )  # fmt: skip
        total = _products(
            total, Q_SHARED + row * (HEADS * DIM), SHARED + row // queries * shared_batch_stride, head,
            slot * shared_stride, PRECISION, HEADS, DIM, DEPTH, STAGES,
        )  # fmt: skip
        out = SCORES + (row * count + first) * HEADS + member[:, None] * HEADS + head[None, :]
        tl.store(out, total * scale, listed[:, None] & (head[None, :] < HEADS))


@triton.jit(do_not_specialize=["tasks", "queries", "count"])
def _mix(
    tasks, SCORES, LATENTS, CHOSEN, OUT, queries, count, batch_stride, slot_stride,
    PRECISION: tl.constexpr, HEADS: tl.constexpr, RANK: tl.constexpr,
    GROUP: tl.constexpr, SLOTS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """A task is DEPTH channels of GROUP heads of one query: the softmax of its scores, times its latents."""
    groups: tl.constexpr = (HEADS + GROUP - 1) // GROUP
    blocks: tl.constexpr = (RANK + DEPTH - 1) // DEPTH
    member = tl.arange(0, SLOTS)
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        row = tl.cast(task // (groups * blocks), tl.int64)
        head = task // blocks % groups * GROUP + tl.arange(0, GROUP)
        channel = (task % blocks * DEPTH + tl.arange(0, DEPTH))[None, :]
        peak, total = tl.full((GROUP,), _UNSEEN, tl.float32), tl.zeros((GROUP,), tl.float32)
        out = tl.zeros((DEPTH, GROUP), tl.float32)
        for first in tl.range(0, count, SLOTS, num_stages=STAGES):
            listed = member < count - first
            slot = tl.load(CHOSEN + row * count + first + member, listed, -1)
            seen = tl.minimum(slot.to(tl.float32) + 1, 1.0)[:, None]
            at = (row * count + first) * HEADS + member[:, None] * HEADS + head[None, :]
            scores = tl.load(SCORES + at, listed[:, None] & (head[None, :] < HEADS), 0.0) * seen + (1 - seen) * _UNSEEN
            higher = tl.maximum(peak, tl.max(scores, 0))
            shrink, shares = exp(peak - higher), exp(scores - higher[None, :]) * seen
            peak, total = higher, total * shrink + tl.sum(shares, 0)
            rows = LATENTS + row // queries * batch_stride + (tl.maximum(slot, 0) * slot_stride)[:, None]
            values = tl.trans(tl.load(rows + channel, channel < RANK, 0.0))
            out = tl.dot(values, shares.to(values.dtype), out * shrink[None, :], input_precision=PRECISION)
        out = tl.trans(out / tl.maximum(total, 1e-30)[None, :]).to(OUT.dtype.element_ty)
        tl.store(
            OUT + row * (HEADS * RANK) + head[:, None] * RANK + channel, out, (head[:, None] < HEADS) & (channel < RANK)
        )


def index_scores(q: Tensor, weights: Tensor, keys: Tensor, length: Tensor | None) -> Tensor:
    require_float(q)
    (batch, queries, heads, dim), slots = q.shape, keys.shape[1]
    require(heads <= 64 and dim <= 128, "at most 64 index heads of at most 128 channels")
    keys, out = with_whole_rows(keys), weights.new_full((batch, queries, slots), -torch.inf, dtype=torch.float32)
    tiles = target.index_tiles(keys.dtype, batch * queries)
    launch(
        _index, batch * queries * cdiv(slots, tiles["RUN"]), q.to(keys.dtype).contiguous(), weights.contiguous(), keys,
        length, out, queries, slots, *keys.stride()[:2], target.precision(keys.dtype), heads, block_for(heads, 32),
        dim, block_for(dim), **tiles,
    )  # fmt: skip
    return out


def sparse_mla(
    q_latent: Tensor, q_shared: Tensor, latents: Tensor, shared_keys: Tensor, chosen: Tensor, scale: float
) -> Tensor:
    require_float(q_latent)
    (batch, queries, heads, rank), count, dtype = q_latent.shape, chosen.shape[2], latents.dtype
    latents, shared_keys = with_whole_rows(latents), with_whole_rows(shared_keys.to(dtype))
    scores = latents.new_empty(batch * queries, count, heads, dtype=torch.float32)
    chosen, out = chosen.contiguous(), q_latent.new_empty(q_latent.shape)
    tiles = target.sparse_tiles(dtype, batch * queries)
    groups = batch * queries * cdiv(heads, tiles["GROUP"])
    launch(
        _score, groups * cdiv(count, tiles["SLOTS"]), q_latent.to(dtype).contiguous(), q_shared.to(dtype).contiguous(),
        latents, shared_keys, chosen, scores, queries, count, scale, *latents.stride()[:2], *shared_keys.stride()[:2],
        target.precision(dtype), heads, rank, shared_keys.shape[2], **tiles,
    )  # fmt: skip
    launch(
        _mix, groups * cdiv(rank, tiles["DEPTH"]), scores, latents, chosen, out, queries, count, *latents.stride()[:2],
        target.precision(dtype), heads, rank, **tiles,
    )  # fmt: skip
    return out
