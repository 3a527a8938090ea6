"""Sorts the tokens' choices by expert. Nothing is read back to the host."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from ..common.launch import block_for, launch
from ..common.routing import empty_tiles, list_tiles
from . import target
from .primitives import store_kept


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

        list_tiles(TILES, expert, start, end, TILE)


def sort_by_expert(experts: Tensor, count: int, tile: int) -> tuple[Tensor, Tensor]:
    """Sorts the (token, slot) pairs of `experts`, and cuts each expert's run into tiles of at most `tile` pairs.

    Returns the pairs' flat indices in sorted order, and a row (expert, first pair, pairs) per tile, padded to 32 bytes.
    The number of tiles depends on the shapes alone, so some are empty. A token must not choose an expert twice.
    Choices of `count` or more are left out, and the order then ends with as many entries of `tokens * top_k`.
    """
    (tokens, top_k), pairs = experts.shape, experts.numel()
    order, tiles = experts.new_full((pairs,), pairs), empty_tiles(experts, count, pairs, tile)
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
        **target.sort_tiles(tile),
    )
    return order, tiles
