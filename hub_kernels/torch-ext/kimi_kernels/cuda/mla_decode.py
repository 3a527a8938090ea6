"""A decoding step's attention over the latent cache, split along the sequence.

All rows' tiles form one line, which is cut into equal runs. Where a run meets a row, that is a part, and a second
kernel merges each row's parts. The slots in use are read from the device, so the unused end of a static cache or of a
page table costs nothing. The queries of a block's tokens stand side by side, as further heads.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..common.launch import block_for, cdiv, launch, require, require_float
from ..common.pages import locate, slots_in_use, slots_of
from . import target
from .primitives import exp, in_registers, prefetch

_NOTHING = tl.constexpr(-1e30)  # a finite stand-in for -inf, so that rows which see no key stay free of NaN


@triton.jit
def _tiling(LENGTH, slots, rows, runs, KEYS: tl.constexpr, ROWS: tl.constexpr):
    """Counts a row's tiles and a run's. With ROWS, each row has its own length, and the first count is a vector."""
    if ROWS is None:
        tiles = tl.maximum(tl.cdiv(slots_in_use(LENGTH, 0, 0, slots), KEYS), 1)
        return tiles, tl.cdiv(rows * tiles, runs)
    else:
        listed = tl.arange(0, ROWS) < rows
        used = tl.minimum(tl.load(LENGTH + tl.arange(0, ROWS), listed, 0).to(tl.int32), slots)
        tiles = tl.where(listed, tl.maximum(tl.cdiv(used, KEYS), 1), 0)
        return tiles, tl.cdiv(tl.sum(tiles), runs)


@triton.jit
def _tiles_before(tiles, row, ROWS: tl.constexpr):
    return row * tiles if ROWS is None else tl.sum(tl.where(tl.arange(0, ROWS) < row, tiles, 0))


@triton.jit
def _row_of(tiles, tile, ROWS: tl.constexpr):
    return tile // tiles if ROWS is None else tl.sum(((tl.cumsum(tiles) <= tile) & (tiles > 0)).to(tl.int32))


@triton.jit(do_not_specialize=["tasks", "slots", "room", "rows", "runs", "visible_stride", "tokens"])
def _attend(
    tasks, Q_LATENT, Q_SHARED, READER, LATENTS, SHARED, LENGTH, PAGES, VISIBLE, PARTS, LOG_SUMS, slots, room, rows,
    runs, scale, latent_batch_stride, latent_head_stride, shared_batch_stride, shared_head_stride, visible_stride,
    tokens, PRECISION: tl.constexpr, HEADS: tl.constexpr, RANK: tl.constexpr, DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr, ROWS: tl.constexpr, GROUP: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """A task is GROUP heads over one run. Heads are the products' columns, so any number of them fits.

    READER has the copy engine fetch the latents, with no mask. So a row's last tile ends at the last slot in use,
    and its first starts before slot 0, where it reads zeros. Pages are read whole, and must hold no NaN.
    For one token, `tokens` is None, and blocks are compiled away.
    """
    heads = HEADS if tokens is None else tokens * HEADS
    groups = (heads + GROUP - 1) // GROUP
    ranks: tl.constexpr = READER.block_shape[2]
    key, rank, dim = tl.arange(0, KEYS), tl.arange(0, ranks)[None, :], tl.arange(0, DIM_BLOCK)[None, :]
    run, head = tl.program_id(0) // groups, tl.program_id(0) % groups * GROUP + tl.arange(0, GROUP)
    tiles, share = _tiling(LENGTH, slots, rows, runs, KEYS, ROWS)
    start, stop = run * share, tl.minimum((run + 1) * share, _tiles_before(tiles, rows, ROWS))
    last = tl.where(start < stop, _row_of(tiles, stop - 1, ROWS), -1)
    # Hoisting the products' descriptors out of the loops would spill registers.
    for row in tl.range(_row_of(tiles, start, ROWS), last + 1, num_stages=1, disable_licm=True):
        exists = head[:, None] < heads
        q_latent = Q_LATENT + tl.cast(row, tl.int64) * latent_batch_stride + head[:, None] * latent_head_stride + rank
        q_shared = Q_SHARED + tl.cast(row, tl.int64) * shared_batch_stride + head[:, None] * shared_head_stride + dim
        q_latent = tl.trans(tl.load(q_latent, exists & (rank < RANK), 0.0))
        q_shared = tl.trans(tl.load(q_shared, exists & (dim < DIM), 0.0))

        used, before = slots_in_use(LENGTH, 0 if ROWS is None else 1, row, slots), _tiles_before(tiles, row, ROWS)
        origin = used - tl.maximum(tl.cdiv(used, KEYS), 1) * KEYS if PAGES is None else 0
        begin, end = origin + tl.maximum(start - before, 0) * KEYS, tl.minimum(origin + (stop - before) * KEYS, used)
        peak, totals = tl.full((GROUP,), _NOTHING, tl.float32), tl.zeros((KEYS, GROUP), tl.float32)
        out = tl.zeros((ranks, GROUP), tl.float32)
        for first in tl.range(begin, end, KEYS, num_stages=1, disable_licm=True):
            part, within = locate(PAGES, row, first, slots)
            slot, seen = part * room + within, (first + key >= 0) & (first + key < end)
            if VISIBLE is not None:
                seen = tl.load(VISIBLE + tl.cast(row, tl.int64) * visible_stride + first + key, seen, 0) != 0
            latents = tl.reshape(READER.load([part.to(tl.int32), within.to(tl.int32), 0]), (KEYS, ranks))
            if first + 2 * KEYS <= end:
                next_part, next_within = locate(PAGES, row, first + KEYS, slots)
                prefetch(LATENTS + (next_part * room + next_within) * RANK, KEYS * RANK)
                prefetch(SHARED + (next_part * room + next_within) * DIM, KEYS * DIM)

            scores = tl.dot(latents, q_latent, input_precision=PRECISION)
            shared = tl.load(SHARED + slot * DIM + key[:, None] * DIM + dim, seen[:, None] & (dim < DIM), 0.0)
            scores = tl.dot(in_registers(shared), q_shared, scores, input_precision=PRECISION) * scale
            sees = seen[:, None]
            if tokens is not None:  # without the block's later tokens
                sees = sees & (first + key[:, None] <= used - tokens + head[None, :] // HEADS)
            new_peak = tl.maximum(peak, tl.max(tl.where(sees, scores, _NOTHING), 0))
            kept, shares = exp(peak - new_peak), tl.where(sees, exp(scores - new_peak[None, :]), 0.0)
            peak, totals = new_peak, totals * kept[None, :] + shares  # summed afterwards, since that spans warps
            out = tl.dot(tl.trans(latents), shares.to(latents.dtype), out * kept[None, :], input_precision=PRECISION)

        total = tl.maximum(tl.sum(totals, 0), 1e-30)
        place = tl.cast(run + row, tl.int64) * heads
        out = tl.trans(out / total[None, :])
        tl.store(PARTS + place * RANK + head[:, None] * RANK + rank, out, exists & (rank < RANK))
        tl.store(LOG_SUMS + place + head, peak + tl.log(total), head < heads)


@triton.jit(do_not_specialize=["tasks", "slots", "rows", "runs", "heads"])
def _merge(
    tasks, PARTS, LOG_SUMS, LENGTH, OUT, slots, rows, runs, heads,
    RANK: tl.constexpr, BLOCK: tl.constexpr, KEYS: tl.constexpr, MOST_PARTS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """A task is BLOCK channels of one head of one row."""
    blocks: tl.constexpr = (RANK + BLOCK - 1) // BLOCK
    task, part = tl.program_id(0), tl.arange(0, MOST_PARTS)
    row, head, rank = task // (blocks * heads), task // blocks % heads, task % blocks * BLOCK + tl.arange(0, BLOCK)
    tiles, share = _tiling(LENGTH, slots, rows, runs, KEYS, ROWS)
    run, last = _tiles_before(tiles, row, ROWS) // share, (_tiles_before(tiles, row + 1, ROWS) - 1) // share
    first, written = tl.cast(run + row, tl.int64) * heads + head, run + part <= last
    log_sums = tl.load(LOG_SUMS + first + part * heads, written, 2 * _NOTHING)
    shares = exp(log_sums - tl.max(log_sums))
    at = part[:, None] * heads * RANK + rank[None, :]
    parts = tl.load(PARTS + first * RANK + at, written[:, None] & (rank[None, :] < RANK), 0.0)
    out = tl.sum(parts * shares[:, None], 0) / tl.sum(shares)
    tl.store(OUT + tl.cast(task // blocks, tl.int64) * RANK + rank, out.to(OUT.dtype.element_ty), rank < RANK)


def _reader(latents: Tensor, keys: int) -> TensorDescriptor:
    """Describes the latents to the copy engine. Rows must start at multiples of 16 bytes, as any real model's do."""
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
    pages: Tensor | None = None,
) -> Tensor:
    require_float(q_latent)
    shape, tokens = q_latent.shape, q_latent.shape[1] if q_latent.dim() == 4 else None
    if tokens is not None:
        q_latent, q_shared = q_latent.flatten(1, 2), q_shared.flatten(1, 2)
    (batch, heads, rank), slots, dim = q_latent.shape, slots_of(latents, pages), shared_keys.shape[2]
    by_row = block_for(batch) if length is not None and length.numel() > 1 else None
    require(rank <= 512 and dim <= 128, "a latent of at most 512 and a shared key of at most 128")
    if not q_latent.dtype == q_shared.dtype == shared_keys.dtype == latents.dtype:
        q_latent, q_shared, shared_keys = (x.to(latents.dtype) for x in (q_latent, q_shared, shared_keys))
    if q_latent.stride(2) != 1 or q_shared.stride(2) != 1:
        q_latent, q_shared = q_latent.contiguous(), q_shared.contiguous()
    visible = None if visible is None else visible.contiguous().view(torch.uint8)

    room = latents.stride(0) // rank  # a growing cache has spare slots
    if (latents.stride(), shared_keys.stride()) != ((room * rank, rank, 1), (room * dim, dim, 1)):
        copies = (x.clone(memory_format=torch.contiguous_format) for x in (latents, shared_keys))
        (latents, shared_keys), room = copies, latents.shape[1]

    tiles = target.decode_tiles(latents.dtype)
    groups = cdiv(heads, tiles["GROUP"])
    # A page table's width changes with its pool, and must not call for another form of the kernels.
    splits = target.MAX_SPLITS if pages is not None else min(target.MAX_SPLITS, cdiv(slots, tiles["KEYS"]))
    runs = min(max(1, target.DECODE_TASKS // groups), batch * splits)
    parts = latents.new_empty(runs + batch, heads, rank, dtype=torch.float32)
    log_sums, out = parts.new_empty(runs + batch, heads), latents.new_empty(batch, heads, rank)
    launch(
        _attend, runs * groups, q_latent, q_shared, _reader(latents, tiles["KEYS"]), latents, shared_keys,
        length, pages, visible, parts, log_sums, slots, room, batch, runs, scale,
        *q_latent.stride()[:2], *q_shared.stride()[:2], 0 if visible is None else visible.stride(0), tokens,
        target.precision(latents.dtype), shape[-2], rank, dim, block_for(dim), by_row, **tiles,
    )  # fmt: skip
    most_parts = block_for(runs if by_row else cdiv(runs, batch) + 1, 8)
    block = min(block_for(rank), 512 if most_parts == 8 else 128, 16384 // most_parts)
    launch(
        _merge, batch * heads * cdiv(rank, block), parts, log_sums, length, out, slots, batch, runs, heads, rank, block,
        tiles["KEYS"], most_parts, by_row,
    )  # fmt: skip
    return out.view(shape)
