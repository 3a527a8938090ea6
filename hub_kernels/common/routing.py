"""Choosing each token's experts, and sorting the choices by expert. Nothing is read back to the host."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import target
from .launch import block_for, launch, require, require_float
from .primitives import store_kept


@triton.jit
def _first_largest(values, index):
    """Where the largest value is. Indices are floats, which Ascend compares as vectors."""
    return tl.min(tl.where(values == tl.max(values), index, float("inf")))


@triton.jit
def _within_best_groups(biased, expert, GROUPS: tl.constexpr, SIZE: tl.constexpr, TOP_GROUPS: tl.constexpr):
    """`biased`, with -inf outside the groups whose two best scores add up to the most."""
    group, strength = tl.floor((expert + 0.5) / SIZE), tl.full(biased.shape, -float("inf"), tl.float32)
    for index in range(GROUPS):
        members = tl.where(group == index, biased, -float("inf"))
        pair = tl.max(members)
        if SIZE > 1:
            pair += tl.max(tl.where(expert == _first_largest(members, expert), -float("inf"), members))
        strength = tl.where(group == index, pair, strength)
    kept = tl.full(biased.shape, -float("inf"), tl.float32)
    for _ in range(TOP_GROUPS):
        winner = group == _first_largest(strength, group)
        kept, strength = tl.where(winner, biased, kept), tl.where(winner, -float("inf"), strength)
    return kept


@triton.jit(do_not_specialize=["tasks"])
def _choose(
    tasks, LOGITS, BIAS, EXPERTS, WEIGHTS, scale, COUNT: tl.constexpr, BLOCK: tl.constexpr,
    TOP_K: tl.constexpr, SLOTS: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr,
    SOFTMAX: tl.constexpr, RENORMALIZE: tl.constexpr,
):  # fmt: skip
    lane, slot = tl.arange(0, BLOCK), tl.arange(0, SLOTS)
    expert = lane.to(tl.float32)
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        token = tl.cast(task, tl.int64)
        logits = tl.load(LOGITS + token * COUNT + lane, lane < COUNT, -float("inf"))
        if SOFTMAX:
            scores = tl.exp(logits - tl.max(logits))
            scores /= tl.sum(scores)
        else:
            scores = tl.sigmoid(logits)
        biased = scores + tl.load(BIAS + lane, lane < COUNT, -float("inf")).to(tl.float32)
        # NaN would match nothing, and leave an index that points outside the weights.
        biased = tl.where(biased == biased, biased, -expert)
        if GROUPS > TOP_GROUPS:
            biased = _within_best_groups(biased, expert, GROUPS, COUNT // GROUPS, TOP_GROUPS)

        chosen, weights = tl.zeros((SLOTS,), tl.float32), tl.zeros((SLOTS,), tl.float32)
        for rank in range(TOP_K):
            best, here = _first_largest(biased, expert), slot.to(tl.float32) == rank
            chosen = tl.where(here, best, chosen)
            weights = tl.where(here, tl.sum(tl.where(expert == best, scores, 0.0)), weights)
            biased = tl.where(expert == best, -float("inf"), biased)
        if RENORMALIZE:
            weights /= tl.sum(weights) + 1e-20
        tl.store(EXPERTS + token * TOP_K + slot, tl.minimum(chosen, COUNT - 1).to(tl.int32), slot < TOP_K)
        tl.store(WEIGHTS + token * TOP_K + slot, weights * scale, slot < TOP_K)


def route(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    top_k: int,
    groups: int,
    top_groups: int,
    softmax: bool,
    renormalize: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    require_float(x)
    tokens, count = len(x), len(weight)
    require(count <= 2048, "at most 2,048 experts")
    logits = target.float32_product(x, weight.T)
    experts, weights = x.new_empty(tokens, top_k, dtype=torch.int32), logits.new_empty(tokens, top_k)
    launch(
        _choose, tokens, logits, bias, experts, weights, scale, count, block_for(count), top_k, block_for(top_k),
        groups, top_groups, softmax, renormalize and top_k > 1, **target.CHOOSE_TILES,
    )  # fmt: skip
    return logits, experts, weights


@triton.jit
def _first_tile(expert, before, TILE: tl.constexpr):
    """An upper bound on the tiles of earlier experts, which needs only the number of their pairs."""
    return tl.minimum(before, expert + before // TILE)


@triton.jit
def _list_tiles(TILES, expert, start, end, TILE: tl.constexpr):
    base = _first_tile(expert, start, TILE)
    for tile in range(base, _first_tile(expert + 1, end, TILE)):
        pair, field = start + (tile - base) * TILE, tl.arange(0, 8).to(tl.float32)
        count = tl.minimum(tl.maximum(end - pair, 0), TILE)
        tl.store(TILES + tile * 8 + tl.arange(0, 8), tl.where(field == 0, expert, tl.where(field == 1, pair, count)))


@triton.jit(do_not_specialize=["tasks", "tokens"])
def _sort(
    tasks, EXPERTS, ORDER, TILES, tokens, TOP_K: tl.constexpr, SLOTS: tl.constexpr, TILE: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """A task is an expert. It counts the pairs that come before its own, and then lists its own."""
    row, slot = tl.arange(0, BLOCK), tl.arange(0, SLOTS)
    at = row[:, None] * TOP_K + slot[None, :]
    for expert in range(tl.program_id(0), tasks, tl.num_programs(0)):
        earlier = tl.zeros((BLOCK, SLOTS), tl.float32)
        for first in range(0, tokens, BLOCK):
            inside = (row[:, None] < tokens - first) & (slot[None, :] < TOP_K)
            choices = tl.load(EXPERTS + first * TOP_K + at, inside, 1 << 20).to(tl.float32)
            earlier += tl.where(choices < expert, 1.0, 0.0)
        start = tl.sum(earlier).to(tl.int32)

        end = start
        for first in range(0, tokens, BLOCK):
            inside = (row[:, None] < tokens - first) & (slot[None, :] < TOP_K)
            choices = tl.load(EXPERTS + first * TOP_K + at, inside, 1 << 20).to(tl.float32)
            pairs = tl.min(tl.where(choices == expert, at.to(tl.float32), BLOCK * SLOTS), 1)  # at most one a token
            end += store_kept(ORDER + end, first * TOP_K + pairs, tl.where(pairs < BLOCK * SLOTS, 1.0, 0.0))

        _list_tiles(TILES, expert, start, end, TILE)


@triton.jit
def read_tile(TILES, tile):
    return tl.load(TILES + tile * 8), tl.load(TILES + tile * 8 + 1), tl.load(TILES + tile * 8 + 2)


@triton.jit
def group_bounds(ENDS, group):
    start = tl.load(ENDS + tl.maximum(group - 1, 0)).to(tl.int32)
    return tl.where(group > 0, start, 0), tl.load(ENDS + group).to(tl.int32)


@triton.jit(do_not_specialize=["tasks"])
def _cut(tasks, ENDS, TILES, TILE: tl.constexpr):
    for group in range(tl.program_id(0), tasks, tl.num_programs(0)):
        start, end = group_bounds(ENDS, group)
        _list_tiles(TILES, group, start, end, TILE)


def _empty_tiles(like: Tensor, groups: int, rows: int, tile: int) -> Tensor:
    return like.new_zeros(min(rows, groups + rows // tile), 8, dtype=torch.int32)


def cut_into_tiles(ends: Tensor, rows: int, tile: int) -> Tensor:
    """The tiles that `sort_by_expert` gives, for rows that are already sorted."""
    tiles = _empty_tiles(ends, len(ends), rows, tile)
    launch(_cut, len(ends), ends.contiguous(), tiles, tile, **target.CHOOSE_TILES)
    return tiles


def sort_by_expert(experts: Tensor, count: int, tile: int) -> tuple[Tensor, Tensor]:
    """Sorts the (token, slot) pairs of `experts`, and cuts each expert's run into tiles of at most `tile` pairs.

    Returns the pairs' flat indices in sorted order, and a row (expert, first pair, pairs) per tile, padded to 32 bytes.
    The number of tiles depends on the shapes alone, so some are empty. A token must not choose an expert twice.
    Choices of `count` or more are left out, and the order then ends with as many entries of `tokens * top_k`.
    """
    (tokens, top_k), pairs = experts.shape, experts.numel()
    order, tiles = experts.new_full((pairs,), pairs), _empty_tiles(experts, count, pairs, tile)
    launch(
        _sort,
        count,
        experts,
        order,
        tiles,
        tokens,
        top_k,
        block_for(top_k),
        tile,
        **target.sort_tiles(block_for(tokens)),
    )
    return order, tiles
