"""Choosing each token's experts, tiling their rows, and summing their results. Nothing is read back to the host."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import target
from .launch import block_for, cdiv, launch, require, require_float


@triton.jit
def _first_largest(values, index):
    """Gives the place of the first largest value. Indices are floats, which Ascend compares as vectors."""
    return tl.min(tl.where(values == tl.max(values), index, float("inf")))


@triton.jit
def _within_best_groups(biased, expert, GROUPS: tl.constexpr, SIZE: tl.constexpr, TOP_GROUPS: tl.constexpr):
    """Gives `biased`, with -inf outside the groups whose two best scores add up to the most."""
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


@triton.jit
def biased_scores(
    LOGITS, BIAS, lane, COUNT: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, SOFTMAX: tl.constexpr
):  # fmt: skip
    """Gives one token's scores, and the biased ones that decide its choice, with -inf for experts it cannot choose."""
    logits, expert = tl.load(LOGITS + lane, lane < COUNT, -float("inf")), lane.to(tl.float32)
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
    return scores, biased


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
        scores, biased = biased_scores(LOGITS + token * COUNT, BIAS, lane, COUNT, GROUPS, TOP_GROUPS, SOFTMAX)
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


def choose(kernel: Any, tiles: dict[str, int], logits: Tensor, *choice: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Runs `route` from its logits on, with a `kernel` that takes the arguments of `_choose`."""
    bias, top_k, groups, top_groups, softmax, renormalize, scale = choice
    tokens, count = logits.shape
    require(count <= 2048, "at most 2,048 experts")
    experts, weights = logits.new_empty(tokens, top_k, dtype=torch.int32), logits.new_empty(tokens, top_k)
    launch(
        kernel, tokens, logits, bias, experts, weights, scale, count, block_for(count), top_k, block_for(top_k),
        groups, top_groups, softmax, renormalize and top_k > 1, **tiles,
    )  # fmt: skip
    return logits, experts, weights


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
    choice = bias, top_k, groups, top_groups, softmax, renormalize, scale
    return choose(_choose, target.CHOOSE_TILES, target.float32_product(x, weight.T), *choice)


@triton.jit
def _first_tile(expert, before, TILE: tl.constexpr):
    """Gives an upper bound on the tiles of earlier experts, which needs only the number of their pairs."""
    return tl.minimum(before, expert + before // TILE)


@triton.jit
def list_tiles(TILES, expert, start, end, TILE: tl.constexpr):
    base = _first_tile(expert, start, TILE)
    for tile in range(base, _first_tile(expert + 1, end, TILE)):
        pair, field = start + (tile - base) * TILE, tl.arange(0, 8).to(tl.float32)
        count = tl.minimum(tl.maximum(end - pair, 0), TILE)
        tl.store(TILES + tile * 8 + tl.arange(0, 8), tl.where(field == 0, expert, tl.where(field == 1, pair, count)))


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
        list_tiles(TILES, group, start, end, TILE)


def empty_tiles(like: Tensor, groups: int, rows: int, tile: int) -> Tensor:
    return like.new_zeros(min(rows, groups + rows // tile), 8, dtype=torch.int32)


def cut_into_tiles(ends: Tensor, rows: int, tile: int) -> Tensor:
    """Gives (group, first row, rows) for each tile of sorted rows, padded to 32 bytes. Some tiles are empty."""
    tiles = empty_tiles(ends, len(ends), rows, tile)
    launch(_cut, len(ends), ends.contiguous(), tiles, tile, **target.CHOOSE_TILES)
    return tiles


@triton.jit(do_not_specialize=["tasks", "held"])
def _weighted_sum(
    tasks, PAIRS, WEIGHTS, EXPERTS, OUT, held,
    TOP_K: tl.constexpr, SLOTS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Sums in a pass of its own, since atomic adds in the product would make the result vary from run to run."""
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    slot = tl.arange(0, SLOTS)[:, None]
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        start, column = tl.cast(task // blocks, tl.int64) * WIDTH, task % blocks * BLOCK + tl.arange(0, BLOCK)
        inside, choice = (slot < TOP_K) & (column[None, :] < WIDTH), task // blocks * TOP_K + slot
        pairs = tl.load(PAIRS + start * TOP_K + slot * WIDTH + column[None, :], inside, 0.0).to(tl.float32)
        if EXPERTS is not None:
            experts = tl.load(EXPERTS + choice, slot < TOP_K, 0).to(tl.float32)
            pairs = tl.where(tl.broadcast_to(experts, (SLOTS, BLOCK)) < held, pairs, 0.0)
        total = tl.sum(pairs * tl.load(WEIGHTS + choice, slot < TOP_K, 0.0), 0)
        tl.store(OUT + start + column, total.to(OUT.dtype.element_ty), column < WIDTH)


def weighted_sum(pairs: Tensor, weights: Tensor, experts: Tensor | None = None, held: int = 0) -> Tensor:
    """Gives each token's weighted sum. Pairs whose `experts` are not among the `held` are unwritten, and left out."""
    (tokens, top_k), width = weights.shape, pairs.shape[1]
    out, block = pairs.new_empty(tokens, width), min(block_for(width), 512)
    launch(
        _weighted_sum, tokens * cdiv(width, block), pairs, weights.contiguous(), experts, out, held,
        top_k, block_for(top_k, 1), width, block, **target.SUM_TILES,
    )  # fmt: skip
    return out
