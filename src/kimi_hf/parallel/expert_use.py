"""Estimates how many of a layer's experts a pass uses, how many are cold, and what falls to the busiest rank.

The constants are fitted to a simulation of K3's routing, which matches five published traces of the real model
(heyobi/LazyLora). `tests/parallel/test_expert_use.py` holds them to both.
"""

import math
from functools import cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

# With a share h of the experts hot, a share Φ(Φ⁻¹(1 - h) - shift) of the choices is cold. Even routing has no shift.
_HOT_SHARES = (0.0, 0.05, 0.3, 0.6, 0.9)
_SHIFTS_FOR_ITS_TEXT = np.array([1.10, 1.65, 1.56, 1.40, 1.16])  # for a hot set that has followed this text alone
_SHIFTS_FOR_A_NEW_TEXT = np.array([0.14, 0.57, 0.57, 0.45, 0.37])
_DILUTION = 0.2  # one that follows n texts keeps n ** -0.2 of the difference
# Neighbouring tokens repeat each other's choices, so n tokens of a text count as n ** power. Once the hot set has
# followed the text, that is 1 - sqrt(an expert's chance), since those that repeat have become the hot ones.
_NEW_TEXT_POWER = 0.72


class Use(NamedTuple):
    """The means for one pass through one layer."""

    hot: float  # experts that are used and on the devices
    cold: float
    cold_share: float  # of the tokens' choices


def expert_use(
    experts: int, top_k: int, hot_share: float, texts: int, tokens: int, *, followed: bool = True, even: bool = False
) -> Use:
    """Gives the experts' use by `tokens` of each text. The hot set has `followed` texts in decoding, not in prefill."""
    shares = np.full(experts, 1 / experts) if even else _shares(experts, texts if followed else math.inf)
    chances = _capped(shares * top_k)
    power = 1 if even else 1 - np.sqrt(chances) if followed else _NEW_TEXT_POWER
    used = 1 - (1 - chances) ** (texts * float(tokens) ** power)
    cold = np.clip(np.arange(1, experts + 1) - hot_share * experts, 0, 1)
    return Use(float(used @ (1 - cold)), float(used @ cold), float(chances @ cold) / top_k)


@cache
def _shares(experts: int, texts: float) -> np.ndarray:
    """Gives each expert's share of the choices, in the order in which they would become hot."""
    normal, hot = NormalDist(), np.arange(1, experts) / experts
    shifts = _SHIFTS_FOR_A_NEW_TEXT + (_SHIFTS_FOR_ITS_TEXT - _SHIFTS_FOR_A_NEW_TEXT) / texts**_DILUTION
    pairs = zip(hot, np.interp(hot, _HOT_SHARES, shifts), strict=True)
    return -np.diff([1, *(normal.cdf(normal.inv_cdf(1 - share) - shift) for share, shift in pairs), 0])


def _capped(chances: np.ndarray) -> np.ndarray:
    """Caps the chances at 1, since no token chooses an expert twice. The excess goes to the other experts."""
    while (excess := np.maximum(chances - 1, 0).sum()) > 1e-9 and (others := chances[chances < 1].sum()):
        chances = np.where(chances < 1, chances * (1 + excess / others), 1)
    return np.minimum(chances, 1)


def counts_on_a_rank(used: float, among: float, ranks: int) -> tuple[np.ndarray, np.ndarray]:
    """Gives the counts of `used` experts that one rank may hold, if it has its share of `among`, and their chances."""
    most = math.ceil(max(among, used) / ranks - 1e-9)
    if not most or not 0 < (chance := used / ranks / most) < 1:
        return np.array([used / ranks]), np.ones(1)
    counts = np.arange(most + 1)
    ways = np.append(0, np.log((most - counts[:-1]) / counts[1:]).cumsum())
    chances = np.exp(ways + counts * math.log(chance) + (most - counts) * math.log1p(-chance))
    return counts[chances > 1e-12], chances[chances > 1e-12]


def mean_of_largest(values: np.ndarray, chances: np.ndarray, ranks: int) -> float:
    """Gives the mean of the largest value, when each of so many ranks draws one with these chances."""
    order = np.argsort(values, axis=None)
    at_most = chances.ravel()[order].cumsum() / chances.sum()
    return float(values.ravel()[order] @ np.diff(at_most**ranks, prepend=0))
