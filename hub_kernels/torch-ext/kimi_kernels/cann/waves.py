"""Grouped products with weights that must first be made ready, a bounded number of experts at a time."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

_FEW_ROWS = 64
WEIGHTS_AT_ONCE = 1 << 28  # 512 MB once they are expanded


def is_a_step(x: Tensor, ends: Tensor) -> bool:
    """Says whether the sorted rows are so few that each should read its group's weights by itself."""
    return len(x) <= max(len(ends), _FEW_ROWS)


def groups_of_rows(x: Tensor, ends: Tensor) -> Tensor:
    """Gives the int32 group of each sorted row. `searchsorted` would run on the AI CPU."""
    return (ends.float() <= torch.arange(len(x), device=x.device).float().unsqueeze(1)).float().sum(1).int()


def in_waves(x: Tensor, ends: Tensor, at_once: int, product: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Tensor:
    """Runs `product(rows, groups, ends)` on the sorted rows of at most `at_once` groups at a time.

    `groups` has their int32 numbers. A step's rows each get a group of their own, so that nothing is read back. A
    prompt's groups are made ready once.
    """
    at_once = max(1, at_once)
    if is_a_step(x, ends):
        rows, groups = torch.arange(1, len(x) + 1, device=x.device), groups_of_rows(x, ends)
        waves = [(part, chosen, rows[: len(part)]) for part, chosen in zip(x.split(at_once), groups.split(at_once))]
    elif len(ends) <= at_once:
        waves = [(x, torch.arange(len(ends), dtype=torch.int32, device=x.device), ends)]
    else:
        bounds, waves = [0, *ends.tolist()], []
        listed = [group for group in range(len(ends)) if bounds[group] < bounds[group + 1]]
        numbers = torch.tensor(listed, dtype=torch.int32, device=x.device)
        for at in range(0, len(listed), at_once):
            start, end = bounds[listed[at]], bounds[listed[at : at + at_once][-1] + 1]
            chosen = numbers[at : at + at_once]
            waves.append((x[start:end], chosen, ends.index_select(0, chosen) - start))
    outputs = [product(*wave) for wave in waves]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)
