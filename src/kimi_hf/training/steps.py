"""Fills each step with records. A step fetches the cold experts twice, however few tokens it has."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from .collator import BatchShape
from .data import Conversations
from .records import Batch

FEWEST_UPDATES = 100  # that filling leaves a small data set
_SIZES = [size << shift for shift in range(10, 18) for size in (2, 3)]  # of a batch, in tokens
_FAST_ENOUGH = 0.9  # of the best rate. A smaller batch gives more updates.


class Batches(Sequence[Batch]):
    """A data set for Trainer, each of whose items is the records of a whole batch. The collator keeps them apart."""

    def __init__(self, records: Conversations, tokens: int, shape: BatchShape, seed: int | None) -> None:
        """Without a `seed`, the records keep their order. One that has more than `tokens` has a batch to itself."""
        if seed is not None:
            records = records.selected(np.random.RandomState(seed).permutation(len(records)))
        self.records, self._starts = records, [0]
        total = longest = 0
        for place, length in enumerate(records.lengths.tolist()):
            count, total, longest = place - self._starts[-1], total + length, max(longest, length)
            if count >= shape.fewest and ((count + 1) * longest if shape.pads else total) > tokens:
                self._starts.append(place)
                total = longest = length
        self._starts.append(len(records))
        parts = (records.lengths[start:end] for start, end in pairwise(self._starts))
        self.sizes = [int(len(part) * part.max() if shape.pads else part.sum()) for part in parts]  # in tokens

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(place := range(len(self))[index], range):
            return [self[each] for each in place]
        return Batch(self.records[self._starts[place] : self._starts[place + 1]])


def tokens_for_enough_updates(records: Conversations, epochs: float, batches_a_step: int) -> int:
    """Gives the most tokens in a batch that leave the run `FEWEST_UPDATES`, and each epoch at least one step."""
    return max(1, math.floor(records.tokens * min(epochs / FEWEST_UPDATES, 1) / batches_a_step))


def fastest_tokens(seconds: Callable[[int], float | None], least: int) -> int:
    """Gives the smallest batch that trains about as fast as any that fits. `seconds` is None for one that does not."""
    rates = {}
    for tokens in (least, *(size for size in _SIZES if size > least)):
        if (time := seconds(tokens)) is None:
            break
        rates[tokens] = tokens / time
    return next((tokens for tokens, rate in rates.items() if rate >= _FAST_ENOUGH * max(rates.values())), least)
