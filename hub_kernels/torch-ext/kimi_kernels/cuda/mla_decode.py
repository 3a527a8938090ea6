"""A decoding step's attention over the latent cache, split along the sequence.

All rows' tiles form one line, which is cut into equal runs. Where a run meets a row, that is a part, and a second
kernel merges each row's parts. The slots in use are read from the device, so the unused end of a static cache costs
nothing. Each token of a block is a row of queries. For one token, `tokens` is None, and blocks are compiled away.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..common.launch import block_for, cdiv, launch, require, require_float
from . import target
from .primitives import exp, in_registers, prefetch

_NOTHING = tl.constexpr(-1e30)  # a finite stand-in for -inf, so that rows which see no key stay free of NaN


@triton.jit
def _tiling(LENGTH, slots, rows, runs, KEYS: tl.constexpr):
    """The slots in use, a row's tiles, and a run's."""
    used = slots if LENGTH is None else tl.minimum(tl.load(LENGTH).to(tl.int32), slots)
    tiles = tl.maximum(tl.cdiv(used, KEYS), 1)
    return used, tiles, tl.cdiv(rows * tiles, runs)


@triton.jit(do_not_specialize=["tasks", "slots", "room", "rows", "runs", "visible_stride", "tokens"])
def _attend(
    tasks, Q_LATENT, Q_SHARED, READER, LATENTS, SHARED, LENGTH, VISIBLE, PARTS, LOG_SUMS, slots, room, rows, runs,
    scale, latent_batch_stride, latent_head_stride, shared_batch_stride, shared_head_stride, visible_stride, tokens,
    PRECISION: tl.constexpr, HEADS: tl.constexpr, RANK: tl.constexpr, DIM: tl.constexpr, DIM_BLOCK: tl.constexpr,
    GROUP: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """A task is GROUP heads over one run. Heads are the products' columns, so any number of them fits.

    READER has the copy engine fetch the latents, with no mask. So a row's last tile ends at the last slot in use,
    and its first starts before slot 0, where it reads zeros.
    """
    groups: tl.constexpr = (HEADS + GROUP - 1) // GROUP
    ranks: tl.constexpr = READER.block_shape[2]
    key, rank, dim = tl.arange(0, KEYS), tl.arange(0, ranks)[None, :], tl.arange(0, DIM_BLOCK)[None, :]
    run, head = tl.program_id(0) // groups, tl.program_id(0) % groups * GROUP + tl.arange(0, GROUP)
    used, tiles, share = _tiling(LENGTH, slots, rows, runs, KEYS)
    start, stop = run * share, tl.minimum((run + 1) * share, rows * tiles)
    # Hoisting the products' descriptors out of the loops would spill registers.
    for query in tl.range(start // tiles, tl.cdiv(stop, tiles), num_stages=1, disable_licm=True):
        exists = head[:, None] < HEADS
        q_latent = Q_LATENT + tl.cast(query, tl.int64) * latent_batch_stride + head[:, None] * latent_head_stride + rank
        q_shared = Q_SHARED + tl.cast(query, tl.int64) * shared_batch_stride + head[:, None] * shared_head_stride + dim
        q_latent = tl.trans(tl.load(q_latent, exists & (rank < RANK), 0.0))
        q_shared = tl.trans(tl.load(q_shared, exists & (dim < DIM), 0.0))

        begin = used + (tl.maximum(start - query * tiles, 0) - tiles) * KEYS
        end, row = used + (tl.minimum(stop - query * tiles, tiles) - tiles) * KEYS, query
        if tokens is not None:  # from the queries' row to the cache's, without the block's later tokens
            end, row = tl.minimum(end, used - (tokens - 1 - query % tokens)), query // tokens
        peak, totals = tl.full((GROUP,), _NOTHING, tl.float32), tl.zeros((KEYS, GROUP), tl.float32)
        out = tl.zeros((ranks, GROUP), tl.float32)
        for first in tl.range(begin, end, KEYS, num_stages=1, disable_licm=True):
            slot, seen = tl.cast(row, tl.int64) * room + first, (first + key >= 0) & (first + key < end)
            if VISIBLE is not None:
                seen = tl.load(VISIBLE + tl.cast(row, tl.int64) * visible_stride + first + key, seen, 0) != 0
            latents = tl.reshape(READER.load([row, first, 0]), (KEYS, ranks))
            if first + 2 * KEYS <= end:
                prefetch(LATENTS + (slot + KEYS) * RANK, KEYS * RANK)
                prefetch(SHARED + (slot + KEYS) * DIM, KEYS * DIM)

            scores = tl.dot(latents, q_latent, input_precision=PRECISION)
            shared = tl.load(SHARED + slot * DIM + key[:, None] * DIM + dim, seen[:, None] & (dim < DIM), 0.0)
            scores = tl.dot(in_registers(shared), q_shared, scores, input_precision=PRECISION) * scale
            new_peak = tl.maximum(peak, tl.max(tl.where(seen[:, None], scores, _NOTHING), 0))
            kept, shares = exp(peak - new_peak), tl.where(seen[:, None], exp(scores - new_peak[None, :]), 0.0)
            peak, totals = new_peak, totals * kept[None, :] + shares  # summed afterwards, since that spans warps
            out = tl.dot(tl.trans(latents), shares.to(latents.dtype), out * kept[None, :], input_precision=PRECISION)

        total = tl.maximum(tl.sum(totals, 0), 1e-30)
        part = tl.cast(run + query, tl.int64) * HEADS
        out = tl.trans(out / total[None, :])
        tl.store(PARTS + part * RANK + head[:, None] * RANK + rank, out, exists & (rank < RANK))
        tl.store(LOG_SUMS + part + head, peak + tl.log(total), head < HEADS)


@triton.jit(do_not_specialize=["tasks", "slots", "rows", "runs"])
def _merge(
    tasks, PARTS, LOG_SUMS, LENGTH, OUT, slots, rows, runs,
    HEADS: tl.constexpr, RANK: tl.constexpr, BLOCK: tl.constexpr, KEYS: tl.constexpr, MOST_PARTS: tl.constexpr,
):  # fmt: skip
    """A task is BLOCK channels of one head of one row."""
    blocks: tl.constexpr = (RANK + BLOCK - 1) // BLOCK
    task, part = tl.program_id(0), tl.arange(0, MOST_PARTS)
    row, head, rank = task // (blocks * HEADS), task // blocks % HEADS, task % blocks * BLOCK + tl.arange(0, BLOCK)
    _, tiles, share = _tiling(LENGTH, slots, rows, runs, KEYS)
    run = row * tiles // share
    first, written = tl.cast(run + row, tl.int64) * HEADS + head, run + part <= ((row + 1) * tiles - 1) // share
    log_sums = tl.load(LOG_SUMS + first + part * HEADS, written, 2 * _NOTHING)
    shares = exp(log_sums - tl.max(log_sums))
    at = part[:, None] * (HEADS * RANK) + rank[None, :]
    parts = tl.load(PARTS + first * RANK + at, written[:, None] & (rank[None, :] < RANK), 0.0)
    out = tl.sum(parts * shares[:, None], 0) / tl.sum(shares)
    tl.store(OUT + tl.cast(task // blocks, tl.int64) * RANK + rank, out.to(OUT.dtype.element_ty), rank < RANK)


def _reader(latents: Tensor, keys: int) -> TensorDescriptor:
    """The copy engine wants rows that start at multiples of 16 bytes, as those of any real model's cache do."""
    rank, unit = latents.shape[2], 16 // latents.element_size()
    if latents.storage_offset() % unit or rank % unit:
        latents = F.pad(latents, (0, unit - rank % unit))[..., :rank]
    return TensorDescriptor.from_tensor(latents, [1, keys, block_for(rank)])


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
    if not q_latent.dtype == q_shared.dtype == shared_keys.dtype == latents.dtype:
        q_latent, q_shared, shared_keys = (x.to(latents.dtype) for x in (q_latent, q_shared, shared_keys))
    if q_latent.stride(2) != 1 or q_shared.stride(2) != 1:
        q_latent, q_shared = q_latent.contiguous(), q_shared.contiguous()
    visible = None if visible is None else visible.contiguous().view(torch.uint8)

    room = latents.stride(0) // rank  # a growing cache has spare slots
    if (latents.stride(), shared_keys.stride()) != ((room * rank, rank, 1), (room * dim, dim, 1)):
        copies = (x.clone(memory_format=torch.contiguous_format) for x in (latents, shared_keys))
        (latents, shared_keys), room = copies, slots

    tiles = target.decode_tiles(latents.dtype)
    groups = cdiv(heads, tiles["GROUP"])
    runs = min(max(1, target.DECODE_TASKS // groups), batch * min(target.MAX_SPLITS, cdiv(slots, tiles["KEYS"])))
    parts = latents.new_empty(runs + batch, heads, rank, dtype=torch.float32)
    log_sums, out = parts.new_empty(runs + batch, heads), latents.new_empty(batch, heads, rank)
    launch(
        _attend, runs * groups, q_latent, q_shared, _reader(latents, tiles["KEYS"]), latents, shared_keys,
        length, visible, parts, log_sums, slots, room, batch, runs, scale,
        *q_latent.stride()[:2], *q_shared.stride()[:2], 0 if visible is None else visible.stride(0), tokens,
        target.precision(latents.dtype), heads, rank, dim, block_for(dim), **tiles,
    )  # fmt: skip
    most_parts = block_for(cdiv(runs, batch) + 1, 8)
    block = min(block_for(rank), 512 if most_parts == 8 else 128)
    launch(
        _merge, batch * heads * cdiv(rank, block), parts, log_sums, length, out, slots, batch, runs, heads, rank, block,
        tiles["KEYS"], most_parts,
    )  # fmt: skip
    return out if tokens is None else out.view(shape)
