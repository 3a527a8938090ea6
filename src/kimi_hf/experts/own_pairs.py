"""The pairs whose experts a rank holds. With whole experts they are few, and only they get a row for their result."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

_FEWEST_TO_PACK = 1024  # pairs. For fewer, the launches would cost more than the empty rows.


class OwnPairs(NamedTuple):
    """A rank's rows: one for every pair, or else in rounds of each token's first own pair, its second, and so on."""

    shape: tuple[int, int]  # tokens, top_k
    pairs: np.ndarray  # of each row, as an index into the flat choices
    experts: np.ndarray  # of each row
    rounds: list[int] | None  # the number of rows in each round

    @classmethod
    def of(cls, chosen: np.ndarray, count: int) -> Self:
        """Finds the rank's pairs in `chosen`, [tokens, top_k], where a choice from `count` on is another rank's."""
        (tokens, top_k), flat = chosen.shape, chosen.ravel()
        pairs = np.flatnonzero(flat < count)
        if len(flat) < _FEWEST_TO_PACK or len(pairs) > len(flat) // 3:
            return cls((tokens, top_k), np.arange(len(flat)), flat.copy(), None)
        pairs = pairs if len(pairs) else np.zeros(1, np.int64)  # there is always a row, if only of zeros
        counts = np.bincount(pairs // top_k)
        turns = (np.arange(len(pairs)) - np.repeat(counts.cumsum() - counts, counts)).astype(np.int16)
        pairs = pairs[np.argsort(turns, kind="stable")]
        return cls((tokens, top_k), pairs, flat[pairs], np.bincount(turns).tolist())

    def by_token(self, rows: Tensor, send: Callable[[np.ndarray], Tensor]) -> Tensor:
        """Sums each token's rows, in float32 at least. A round has no token twice, so no sum varies between runs."""
        dtype = torch.promote_types(rows.dtype, torch.float32)
        if self.rounds is None:
            return rows.unflatten(0, self.shape).sum(1, dtype=dtype)
        total, tokens = rows.new_zeros(self.shape[0], rows.shape[1], dtype=dtype), send(self.pairs // self.shape[1])
        for places, part in zip(tokens.split(self.rounds), rows.split(self.rounds), strict=True):
            total.index_add_(0, places, part.to(dtype))
        return total
