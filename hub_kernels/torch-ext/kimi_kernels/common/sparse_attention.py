"""Attention over chosen tokens, which reads only their latents, and its gradients.

Attention is two products with the scores in memory between them. So no tile holds a whole latent, whatever its rank,
and one query already gives enough tasks to fill a device.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ..backend import target
from .launch import block_for, cdiv, launch, require, require_float, with_whole_rows
from .primitives import ON_ASCEND, exp

_UNSEEN = tl.constexpr(-1e30)  # finite, so that a query which sees no key stays free of NaN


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
        if Q_SHARED is not None:  # the 950's compiler aborts on a tile that is deeper than these keys
            total = _products(
                total, Q_SHARED + row * (HEADS * DIM), SHARED + row // queries * shared_batch_stride, head,
                slot * shared_stride, PRECISION, HEADS, DIM, DEPTH // 2 if ON_ASCEND else DEPTH, STAGES,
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


@triton.jit(do_not_specialize=["tasks", "queries", "count"])
def _weigh(
    tasks, WEIGHTS, KEYS, CHOSEN, OUT, queries, count, batch_stride, slot_stride,
    PRECISION: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    GROUP: tl.constexpr, SLOTS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """A task is DEPTH channels of GROUP heads of one query: its keys, summed by WEIGHTS [rows, heads, count]."""
    groups: tl.constexpr = (HEADS + GROUP - 1) // GROUP
    blocks: tl.constexpr = (WIDTH + DEPTH - 1) // DEPTH
    member = tl.arange(0, SLOTS)
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        row = tl.cast(task // (groups * blocks), tl.int64)
        head = (task // blocks % groups * GROUP + tl.arange(0, GROUP))[:, None]
        channel = (task % blocks * DEPTH + tl.arange(0, DEPTH))[None, :]
        out = tl.zeros((GROUP, DEPTH), tl.float32)
        for first in tl.range(0, count, SLOTS, num_stages=STAGES):
            listed = member < count - first
            slot = tl.maximum(tl.load(CHOSEN + row * count + first + member, listed, 0), 0)  # -1 has no weight
            at = row * HEADS * count + first + head * count + member[None, :]
            weights = tl.load(WEIGHTS + at, (head < HEADS) & listed[None, :], 0.0)
            rows = KEYS + row // queries * batch_stride + (slot * slot_stride)[:, None]
            out = tl.dot(weights, tl.load(rows + channel, channel < WIDTH, 0.0), out, input_precision=PRECISION)
        exists = (head < HEADS) & (channel < WIDTH)
        tl.store(OUT + row * (HEADS * WIDTH) + head * WIDTH + channel, out.to(OUT.dtype.element_ty), exists)


@triton.jit(do_not_specialize=["tasks"])
def _sum_by_slot(tasks, PAIRS, ORDER, OFFSETS, OUT, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """A task is one slot: the rows of PAIRS that ORDER lists for it, added in turn, so that all runs agree."""
    channel = tl.arange(0, BLOCK)
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        total = tl.zeros((BLOCK,), tl.float32)
        for place in range(tl.load(OFFSETS + task), tl.load(OFFSETS + task + 1)):
            pair = tl.load(ORDER + place).to(tl.int64)
            total += tl.load(PAIRS + pair * WIDTH + channel, channel < WIDTH, 0.0).to(tl.float32)
        tl.store(OUT + tl.cast(task, tl.int64) * WIDTH + channel, total.to(OUT.dtype.element_ty), channel < WIDTH)


def _scores(
    q_latent: Tensor, q_shared: Tensor | None, latents: Tensor, shared_keys: Tensor, chosen: Tensor, scale: float
) -> Tensor:
    """Gives the chosen keys' scores, float32 [batch * queries, count, heads]."""
    (batch, queries, heads, rank), count, dtype = q_latent.shape, chosen.shape[2], latents.dtype
    scores = latents.new_empty(batch * queries, count, heads, dtype=torch.float32)
    tiles = target.score_tiles(dtype, batch * queries)
    launch(
        _score, batch * queries * cdiv(heads, tiles["GROUP"]) * cdiv(count, tiles["SLOTS"]),
        q_latent.to(dtype).contiguous(), None if q_shared is None else q_shared.to(dtype).contiguous(),
        latents, shared_keys, chosen, scores, queries, count, scale, *latents.stride()[:2], *shared_keys.stride()[:2],
        target.precision(dtype), heads, rank, shared_keys.shape[2], **tiles,
    )  # fmt: skip
    return scores


def _summed(kernel: Any, weights: Tensor, keys: Tensor, chosen: Tensor, like: Tensor) -> Tensor:
    """Sums each head's chosen keys by `_mix` or `_weigh`. `like` is [batch, queries, heads, the keys' width]."""
    (batch, queries, heads, width), out = like.shape, like.new_empty(like.shape)
    tiles = target.weigh_tiles(keys.dtype, batch * queries)
    tiles["DEPTH"] = min(tiles["DEPTH"], block_for(width, 64))
    launch(
        kernel, batch * queries * cdiv(heads, tiles["GROUP"]) * cdiv(width, tiles["DEPTH"]), weights, keys, chosen, out,
        queries, chosen.shape[2], *keys.stride()[:2], target.precision(keys.dtype), heads, width, **tiles,
    )  # fmt: skip
    return out


def sparse_mla(
    q_latent: Tensor, q_shared: Tensor, latents: Tensor, shared_keys: Tensor, chosen: Tensor, scale: float
) -> Tensor:
    require_float(q_latent)
    cached = with_whole_rows(latents), with_whole_rows(shared_keys.to(latents.dtype)), chosen.contiguous()
    return _summed(_mix, _scores(q_latent, q_shared, *cached, scale), cached[0], cached[2], q_latent)


def sparse_mla_backward(
    grad: Tensor, q_latent: Tensor, q_shared: Tensor, latents: Tensor, shared_keys: Tensor, chosen: Tensor, scale: float
) -> list[Tensor]:
    require_float(q_latent)
    (batch, slots, rank), dtype, dim = latents.shape, latents.dtype, shared_keys.shape[2]
    require(
        max(chosen.numel(), batch * slots) < 2**24, "fewer than 2^24 choices and slots"
    )  # they are sorted as floats
    require(rank + dim <= 2048, "latents and shared keys of at most 2,048 channels together")
    cached = with_whole_rows(latents), with_whole_rows(shared_keys.to(dtype)), chosen.contiguous()
    absent = (chosen < 0).flatten(0, 1).unsqueeze(1)  # [rows, 1, count]
    with torch.autocast(grad.device.type, enabled=False):
        scores = _scores(q_latent, q_shared, *cached, scale).mT
        shares = scores.masked_fill(absent, _UNSEEN.value).softmax(-1).masked_fill_(absent, 0)  # [rows, heads, count]
        slopes = _scores(grad, None, *cached, scale).mT
        slopes = (shares * (slopes - (shares * slopes).sum(-1, keepdim=True))).to(dtype).contiguous()
        # What each query adds to each of its keys: as a value, and through its score. [rows, count, rank + dim]
        factors = torch.cat(
            [F.pad(grad.to(dtype), (0, dim)), torch.cat([q_latent.to(dtype), q_shared.to(dtype)], 3)], 2
        )
        pairs = torch.cat([shares.to(dtype), slopes], 1).mT @ factors.flatten(0, 1)

    total = latents.new_empty(batch, slots, rank + dim)
    launch(_sum_by_slot, batch * slots, pairs, *_by_slot(chosen, slots), total, rank + dim, block_for(rank + dim))
    for_queries = (_summed(_weigh, slopes, keys, cached[2], q) for keys, q in zip(cached, (q_latent, q_shared)))
    return [*for_queries, total[..., :rank], total[..., rank:].to(shared_keys.dtype)]


def _by_slot(chosen: Tensor, slots: int) -> tuple[Tensor, Tensor]:
    """Gives the choices' numbers in the order of their slots, and each slot's range of those as offsets.

    It counts and sorts floats: an NPU leaves integers to its slow AI CPU.
    """
    rows = torch.arange(len(chosen), dtype=torch.float32, device=chosen.device).view(-1, 1, 1)
    places, order = (chosen.float() + 1 + rows * slots).masked_fill_(chosen < 0, 0).flatten().sort(stable=True)
    counts = places.new_zeros(1 + len(chosen) * slots).index_add_(0, places.int(), torch.ones_like(places))
    return order.int(), counts.cumsum(0).int()
