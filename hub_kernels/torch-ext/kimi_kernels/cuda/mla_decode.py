"""A decoding step's attention over the latent cache, split along the sequence.

The splits share out the slots in use, read from the device, so the unused end of a static cache costs nothing.
Each token of a block is a row of queries. For one token, `tokens` is None, and what concerns blocks is compiled away.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.launch import block_for, cdiv, launch, require, require_float
from . import target
from .primitives import disposable, exp

_NOTHING = tl.constexpr(-1e30)  # a finite stand-in for -inf, so that rows which see no key stay free of NaN


@triton.jit
def _slots_per_split(LENGTH, slots, splits, KEYS: tl.constexpr):
    used = slots if LENGTH is None else tl.minimum(tl.load(LENGTH).to(tl.int32), slots)
    return used, tl.maximum(tl.cdiv(tl.cdiv(used, splits), KEYS), 1) * KEYS


@triton.jit(do_not_specialize=["tasks", "slots", "room", "splits", "visible_stride", "tokens"])
def _attend(
    tasks, Q_LATENT, Q_SHARED, LATENTS, SHARED, LENGTH, VISIBLE, PARTS, LOG_SUMS, slots, room, splits, scale,
    latent_batch_stride, latent_head_stride, shared_batch_stride, shared_head_stride, visible_stride, tokens,
    PRECISION: tl.constexpr, HEADS: tl.constexpr, RANK: tl.constexpr, RANK_BLOCK: tl.constexpr,
    DIM: tl.constexpr, DIM_BLOCK: tl.constexpr, GROUP: tl.constexpr, KEYS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """A task is GROUP heads over one split of one row. Heads are the products' columns, so any number of them fits."""
    groups: tl.constexpr = (HEADS + GROUP - 1) // GROUP
    key, rank, dim = tl.arange(0, KEYS), tl.arange(0, RANK_BLOCK)[None, :], tl.arange(0, DIM_BLOCK)[None, :]
    used, share = _slots_per_split(LENGTH, slots, splits, KEYS)
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        batch, begin = tl.cast(task // (groups * splits), tl.int64), task // groups % splits * share
        if begin < used:
            head = task % groups * GROUP + tl.arange(0, GROUP)
            exists = head[:, None] < HEADS
            q_latent = Q_LATENT + batch * latent_batch_stride + head[:, None] * latent_head_stride + rank
            q_shared = Q_SHARED + batch * shared_batch_stride + head[:, None] * shared_head_stride + dim
            q_latent = tl.trans(tl.load(q_latent, exists & (rank < RANK), 0.0))
            q_shared = tl.trans(tl.load(q_shared, exists & (dim < DIM), 0.0))

            end = tl.minimum(begin + share, used)
            if tokens is not None:  # from the queries' row to the cache's, without the block's later tokens
                end = tl.minimum(end, used - (tokens - 1 - task // (groups * splits) % tokens))
                batch = batch // tokens
            peak, total = tl.full((GROUP,), _NOTHING, tl.float32), tl.zeros((GROUP,), tl.float32)
            out = tl.zeros((RANK_BLOCK, GROUP), tl.float32)
            for first in tl.range(begin, end, KEYS, num_stages=STAGES):
                slot, filled = batch * room + first, key < end - first
                latents = tl.load(
                    LATENTS + slot * RANK + key[:, None] * RANK + rank, filled[:, None] & (rank < RANK), 0.0
                )
                shared = tl.load(SHARED + slot * DIM + key[:, None] * DIM + dim, filled[:, None] & (dim < DIM), 0.0)
                seen = tl.where(key.to(tl.float32) < end - first, 1.0, 0.0)
                if VISIBLE is not None:
                    seen = tl.load(VISIBLE + batch * visible_stride + first + key, filled, 0).to(tl.float32)

                scores = tl.dot(disposable(latents), q_latent, input_precision=PRECISION)
                scores = tl.dot(shared, q_shared, scores, input_precision=PRECISION) * scale
                scores = scores * seen[:, None] + ((1 - seen) * _NOTHING)[:, None]
                new_peak = tl.maximum(peak, tl.max(scores, 0))
                kept, shares = exp(peak - new_peak), exp(scores - new_peak[None, :]) * seen[:, None]
                peak, total = new_peak, total * kept + tl.sum(shares, 0)
                out = tl.dot(
                    tl.trans(latents), shares.to(latents.dtype), out * kept[None, :], input_precision=PRECISION
                )

            total = tl.maximum(total, 1e-30)
            part = tl.cast(task // groups, tl.int64) * HEADS
            out = tl.trans(out / total[None, :])
            tl.store(PARTS + part * RANK + head[:, None] * RANK + rank, out, exists & (rank < RANK))
            tl.store(LOG_SUMS + part + head, peak + tl.log(total), head < HEADS)


@triton.jit(do_not_specialize=["tasks", "slots", "splits"])
def _merge(
    tasks, PARTS, LOG_SUMS, LENGTH, OUT, slots, splits,
    HEADS: tl.constexpr, RANK: tl.constexpr, BLOCK: tl.constexpr, KEYS: tl.constexpr, MAX_SPLITS: tl.constexpr,
):  # fmt: skip
    blocks: tl.constexpr = (RANK + BLOCK - 1) // BLOCK
    split = tl.arange(0, MAX_SPLITS)
    used, share = _slots_per_split(LENGTH, slots, splits, KEYS)
    written = split < tl.cdiv(used, share)
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        row, rank = task // blocks, task % blocks * BLOCK + tl.arange(0, BLOCK)
        first = tl.cast(row // HEADS * splits, tl.int64) * HEADS + row % HEADS
        log_sums = tl.load(LOG_SUMS + first + split * HEADS, written, 2 * _NOTHING)
        shares = exp(log_sums - tl.max(log_sums))
        at = split[:, None] * (HEADS * RANK) + rank[None, :]
        parts = tl.load(PARTS + first * RANK + at, written[:, None] & (rank[None, :] < RANK), 0.0)
        out = tl.sum(parts * shares[:, None], 0) / tl.sum(shares)
        tl.store(OUT + tl.cast(row, tl.int64) * RANK + rank, out.to(OUT.dtype.element_ty), rank < RANK)


def mla_decode(
    q_latent: Tensor,
    q_shared: Tensor,
    latents: Tensor,
    shared_keys: Tensor,
    length: Tensor | None,
    visible: Tensor | None,
    scale: float,
) -> Tensor:
    require_float(q_latent)
    shape, tokens = q_latent.shape, q_latent.shape[1] if q_latent.dim() == 4 else None
    if tokens is not None:
        q_latent, q_shared = q_latent.flatten(0, 1), q_shared.flatten(0, 1)
    (batch, heads, rank), (_, slots, dim) = q_latent.shape, shared_keys.shape
    require(rank <= 512 and dim <= 128, "a latent of at most 512 and a shared key of at most 128")
    q_latent, q_shared = (q.to(latents.dtype) for q in (q_latent, q_shared))
    q_latent, q_shared = (q if q.stride(2) == 1 else q.contiguous() for q in (q_latent, q_shared))
    visible = None if visible is None else visible.contiguous().view(torch.uint8)

    shared_keys, room = shared_keys.to(latents.dtype), latents.stride(0) // rank  # a growing cache has spare slots
    if (latents.stride(), shared_keys.stride()) != ((room * rank, rank, 1), (room * dim, dim, 1)):
        latents, shared_keys, room = latents.contiguous(), shared_keys.contiguous(), slots

    tiles = target.decode_tiles(latents.dtype)
    groups = cdiv(heads, tiles["GROUP"])
    splits = max(1, min(target.DECODE_TASKS // (batch * groups), target.MAX_SPLITS, cdiv(slots, tiles["KEYS"])))
    parts = latents.new_empty(batch, splits, heads, rank, dtype=torch.float32)
    log_sums, out = parts.new_empty(batch, splits, heads), latents.new_empty(batch, heads, rank)
    launch(
        _attend, batch * splits * groups, q_latent, q_shared, latents, shared_keys,
        length, visible, parts, log_sums, slots, room, splits, scale,
        *q_latent.stride()[:2], *q_shared.stride()[:2], 0 if visible is None else visible.stride(0), tokens,
        target.precision(latents.dtype), heads, rank, block_for(rank), dim, block_for(dim), **tiles,
    )  # fmt: skip
    block = min(block_for(rank), 512 if splits <= 8 else 128)
    launch(
        _merge, batch * heads * cdiv(rank, block), parts, log_sums, length, out, slots, splits, heads, rank, block,
        tiles["KEYS"], block_for(splits, 8),
    )  # fmt: skip
    return out if tokens is None else out.view(shape)
