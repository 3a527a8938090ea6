"""A decoding step's attention over the latent cache, in three launches that each use one kind of core.

Fused, every few keys would cost three trips between the cube and the vector cores. Here the scores pass through global
memory once. Only the slots in use are read, and each token of a block is a row of queries.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.launch import block_for, cdiv, launch, require, require_float, with_whole_rows
from ..common.pages import length_and_stride, locate, slots_in_use, slots_of
from . import target

_NOTHING = tl.constexpr(-1e30)  # a finite stand-in for -inf, so that rows which see no key stay free of NaN
_SCORES_AT_ONCE = 1 << 26  # bounds the scratch memory, which is 6 bytes a score
_KEYS, _DEPTH, _RUN = 128, 128, 2048


@triton.jit
def _seen(LENGTH, length_stride, slots, row, tokens):
    """Counts the slots in use, without the block's tokens that follow this row's."""
    return slots_in_use(LENGTH, length_stride, row // tokens, slots) - (tokens - 1 - row % tokens)


@triton.jit
def _add_scores(
    total, Q, KEYS, filled, key_stride,
    PRECISION: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    head, key = tl.arange(0, total.shape[0])[:, None], tl.arange(0, total.shape[1])[:, None]
    channel = tl.arange(0, DEPTH)[None, :]
    for first in tl.static_range(0, WIDTH, DEPTH):
        inside = channel < WIDTH - first
        q = tl.load(Q + first + head * WIDTH + channel, (head < HEADS) & inside, 0.0)
        keys = tl.load(KEYS + first + key * key_stride + channel, (key < filled) & inside, 0.0)
        total = tl.dot(q, tl.trans(keys), total, input_precision=PRECISION)
    return total


@triton.jit(do_not_specialize=["tasks", "length_stride", "slots", "tokens", "first_row"])
def _score(
    tasks, Q_LATENT, Q_SHARED, LATENTS, SHARED, LENGTH, PAGES, SCORES, length_stride, slots, tokens, first_row,
    latent_batch_stride, shared_batch_stride, shared_stride,
    PRECISION: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, RANK: tl.constexpr, DIM: tl.constexpr,
    KEYS: tl.constexpr, DEPTH: tl.constexpr, DIM_DEPTH: tl.constexpr,
):  # fmt: skip
    """A task is all heads of one row against KEYS keys. SCORES is [rows, heads, slots], with whole tiles of slots."""
    tiles = tl.cdiv(slots, KEYS)
    head, key = tl.arange(0, GROUP)[:, None], tl.arange(0, KEYS)[None, :]
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        row, first = task // tiles, task % tiles * KEYS
        filled = _seen(LENGTH, length_stride, slots, first_row + row, tokens) - first
        if filled > 0:
            batch, start = locate(PAGES, (first_row + row) // tokens, first, slots)
            total = _add_scores(
                tl.zeros((GROUP, KEYS), tl.float32), Q_LATENT + row * (HEADS * RANK),
                LATENTS + batch * latent_batch_stride + start * RANK, filled, RANK, PRECISION, HEADS, RANK, DEPTH,
            )  # fmt: skip
            total = _add_scores(
                total, Q_SHARED + row * (HEADS * DIM), SHARED + batch * shared_batch_stride + start * shared_stride,
                filled, shared_stride, PRECISION, HEADS, DIM, DIM_DEPTH,
            )  # fmt: skip
            out = SCORES + tl.cast(row * HEADS, tl.int64) * (tiles * KEYS) + first
            tl.store(out + head * (tiles * KEYS) + key, total, head < HEADS)


@triton.jit
def _scaled_scores(SCORES, VISIBLE, first, end, scale, RUN: tl.constexpr):
    slot = tl.arange(0, RUN)
    scores = tl.load(SCORES + first + slot, slot < end - first, _NOTHING) * scale
    if VISIBLE is not None:
        seen = tl.load(VISIBLE + first + slot, slot < end - first, 0).to(tl.float32)
        scores = tl.where(seen > 0, scores, _NOTHING * scale)
    return scores


@triton.jit(do_not_specialize=["tasks", "length_stride", "slots", "width", "tokens", "first_row", "visible_stride"])
def _share_out(
    tasks, SCORES, LENGTH, VISIBLE, SHARES, SUMS, length_stride, slots, width, tokens, first_row, visible_stride, scale,
    HEADS: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """A task is one head of one row: its softmax, but for the division by the sum."""
    slot = tl.arange(0, RUN)
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        row, start = first_row + task // HEADS, tl.cast(task, tl.int64) * width
        end = _seen(LENGTH, length_stride, slots, row, tokens)
        visible = None if VISIBLE is None else VISIBLE + tl.cast(row // tokens, tl.int64) * visible_stride
        peak = _NOTHING * scale / 2  # far above a hidden slot's score, whose share is then zero
        for first in range(0, end, RUN):
            peak = tl.maximum(peak, tl.max(_scaled_scores(SCORES + start, visible, first, end, scale, RUN)))
        total = tl.zeros((RUN,), tl.float32)
        for first in range(0, end, RUN):
            shares = tl.exp(_scaled_scores(SCORES + start, visible, first, end, scale, RUN) - peak)
            tl.store(SHARES + start + first + slot, shares.to(SHARES.dtype.element_ty), slot < end - first)
            total += shares
        tl.store(SUMS + task, tl.sum(total) + 1e-30)


@triton.jit(do_not_specialize=["tasks", "length_stride", "slots", "width", "tokens", "first_row", "splits"])
def _mix(
    tasks, SHARES, LATENTS, LENGTH, PAGES, PARTS, length_stride, slots, width, tokens, first_row, splits,
    latent_batch_stride, PRECISION: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, RANK: tl.constexpr,
    KEYS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A task is DEPTH channels of all heads of one row, over one split of its slots."""
    blocks: tl.constexpr = (RANK + DEPTH - 1) // DEPTH
    head, key = tl.arange(0, GROUP)[:, None], tl.arange(0, KEYS)
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        row, channel = task // (blocks * splits), task % blocks * DEPTH + tl.arange(0, DEPTH)[None, :]
        used = _seen(LENGTH, length_stride, slots, first_row + row, tokens)
        share = tl.cdiv(tl.cdiv(used, splits), KEYS) * KEYS
        begin = task // blocks % splits * share
        if begin < used:
            end = tl.minimum(begin + share, used)
            shares = SHARES + tl.cast(row * HEADS, tl.int64) * width + head * width + key[None, :]
            total = tl.zeros((GROUP, DEPTH), tl.float32)
            for first in range(begin, end, KEYS):
                left = tl.load(shares + first, (head < HEADS) & (key[None, :] < end - first), 0.0)
                part, within = locate(PAGES, (first_row + row) // tokens, first, slots)
                at = LATENTS + part * latent_batch_stride + within * RANK + key[:, None] * RANK + channel
                right = tl.load(at, (key[:, None] < end - first) & (channel < RANK), 0.0)
                total = tl.dot(left, right, total, input_precision=PRECISION)
            out = PARTS + task // blocks * (HEADS * RANK) + head * RANK + channel
            tl.store(out, total, (head < HEADS) & (channel < RANK))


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
    shape, slots, dim, dtype = q_latent.shape, slots_of(latents, pages), shared_keys.shape[2], latents.dtype
    batch, (heads, rank), (length, length_stride) = shape[0], shape[-2:], length_and_stride(length)
    require(heads <= 128 and scale > 0, "at most 128 heads")
    q_latent, q_shared = (q.to(dtype).reshape(-1, *q.shape[-2:]).contiguous() for q in (q_latent, q_shared))
    latents = latents if latents[0].is_contiguous() else latents.contiguous()
    shared_keys, tokens = with_whole_rows(shared_keys.to(dtype)), len(q_latent) // batch
    visible = None if visible is None else visible.contiguous().view(torch.uint8)

    width, depth, outputs = cdiv(slots, _KEYS) * _KEYS, min(block_for(rank), _DEPTH), []
    sizes = target.precision(dtype), heads, block_for(heads), rank
    for first in range(0, len(q_latent), at_once := max(1, _SCORES_AT_ONCE // (heads * width))):
        rows, blocks = min(at_once, len(q_latent) - first), cdiv(rank, depth)
        splits = max(1, min(target.cores(q_latent, cube=True) // (rows * blocks), width // _KEYS))
        scores = latents.new_empty(rows, heads, width, dtype=torch.float32)
        shares, sums = torch.empty_like(scores, dtype=dtype), scores.new_empty(rows, heads, 1)
        parts = scores.new_zeros(rows, splits, heads, rank)
        launch(
            _score, rows * width // _KEYS, q_latent[first:], q_shared[first:], latents, shared_keys, length, pages,
            scores, length_stride, slots, tokens, first, latents.stride(0), *shared_keys.stride()[:2], *sizes, dim,
            _KEYS, depth, min(block_for(dim), _DEPTH),
        )  # fmt: skip
        launch(
            _share_out, rows * heads, scores, length, visible, shares, sums, length_stride, slots, width, tokens, first,
            0 if visible is None else visible.stride(0), scale, heads, _RUN,
        )  # fmt: skip
        launch(
            _mix, rows * splits * blocks, shares, latents, length, pages, parts, length_stride, slots, width, tokens,
            first, splits, latents.stride(0), *sizes, _KEYS, depth,
        )  # fmt: skip
        outputs.append((parts.sum(1) / sums).to(dtype))
    return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).view(shape)
