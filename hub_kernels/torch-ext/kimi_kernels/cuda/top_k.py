"""The indexer's best slots, found in registers.

A longer row than those hold is cut into groups. Its best values lie in the groups with the best maxima, which are found
in the same way. So a score is read about once, where torch's top-k reads it for each digit.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common import indexer
from ..common.launch import block_for, cdiv, launch

_GROUP = 8  # values, which is one sector of memory
_MOST_CHOSEN = 4096
_MAXIMA_AT_ONCE = 512
_LOWEST = tl.constexpr(-0x7F800000)  # the key of the lowest finite float32


@triton.jit(do_not_specialize=["tasks", "size"])
def _maxima(tasks, VALUES, OUT, size, GROUP: tl.constexpr, BLOCK: tl.constexpr):
    groups = tl.cdiv(size, GROUP)
    task, blocks = tl.program_id(0), tl.cdiv(groups, BLOCK)
    row, group = tl.cast(task // blocks, tl.int64), task % blocks * BLOCK + tl.arange(0, BLOCK)
    place = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    values = tl.load(VALUES + row * size + place, place < size, -float("inf"))
    tl.store(OUT + row * groups + group, tl.max(values, 1), group < groups)


@triton.jit(do_not_specialize=["tasks", "size", "count"])
def _select(tasks, VALUES, GROUPS, OUT, size, count, GROUP: tl.constexpr, BLOCK: tl.constexpr):
    """A task is a row: all of it, or the `count` groups that GROUPS lists. Of equal values, the first win."""
    row, lane = tl.cast(tl.program_id(0), tl.int64), tl.arange(0, BLOCK)
    place = lane
    if GROUPS is not None:
        group = tl.load(GROUPS + row * count + lane // GROUP, lane < count * GROUP, -1)
        place = tl.where(group < 0, size, group * GROUP + lane % GROUP)
    values = tl.load(VALUES + row * size + place, place < size, -float("inf"))
    bits = tl.where(values == 0, 0, values.to(tl.int32, bitcast=True))  # -0 ties with 0
    keys = bits ^ (bits >> 31 & 0x7FFFFFFF)  # integers in the floats' order

    # Bisects for a threshold that `count` values reach, or for the value that too many share.
    low, high, reaching = tl.full((), _LOWEST, tl.int32), tl.max(keys), tl.sum((keys >= _LOWEST).to(tl.int32))
    while (reaching > count) & (low < high):
        middle = (low >> 1) + (high >> 1) + ((low | high) & 1)
        found = tl.sum((keys >= middle).to(tl.int32))
        enough = found >= count
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle - 1)
        reaching = tl.where(enough, found, reaching)

    kinds = tl.where(keys > low, 1 << 16, (keys == low).to(tl.int32))  # two counts in one sum
    ranks, for_equal = tl.cumsum(kinds), count - (tl.sum(kinds) >> 16)
    taken = (keys > low) | ((keys == low) & (ranks & 0xFFFF <= for_equal))
    tl.store(OUT + row * count + (ranks >> 16) + tl.minimum(ranks & 0xFFFF, for_equal) - 1, place, taken)
    rest = tl.arange(0, BLOCK // GROUP)
    tl.store(OUT + row * count + rest, -1, (rest >= reaching) & (rest < count))


def _best(values: Tensor, count: int, block: int) -> Tensor:
    """Gives the places of each row's `count` highest values that are not -inf, rising, and filled up with -1."""
    (rows, size), groups = values.shape, None
    if size > block:
        maxima = values.new_empty(rows, cdiv(size, _GROUP))
        launch(_maxima, rows * cdiv(maxima.shape[1], _MAXIMA_AT_ONCE), values, maxima, size, _GROUP, _MAXIMA_AT_ONCE)
        groups = _best(maxima, count, block)
    out = values.new_empty(rows, count, dtype=torch.int32)
    launch(_select, rows, values, groups, out, size, count, _GROUP, block, num_warps=max(1, block // 1024))
    return out


def choose_tokens(
    q: Tensor,
    weights: Tensor,
    keys: Tensor,
    length: Tensor | None,
    visible: Tensor | None,
    count: int,
    pages: Tensor | None = None,
) -> Tensor:
    if count > _MOST_CHOSEN:
        return indexer.choose_tokens(q, weights, keys, length, visible, count, pages)
    scores = indexer.index_scores(q, weights, keys, length, visible, pages)
    best = _best(scores.flatten(0, 1), min(count, scores.shape[2]), _GROUP * block_for(count, 4))
    return best.unflatten(0, q.shape[:2])
