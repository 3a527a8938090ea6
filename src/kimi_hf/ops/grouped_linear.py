"""One linear layer per group of rows."""

from itertools import pairwise

import torch
from torch import Tensor


def split_groups(x: Tensor, ends: Tensor) -> list[tuple[int, Tensor]]:
    """The groups that have rows, each with its number."""
    groups = x.split([end - start for start, end in pairwise([0, *ends.tolist()])])
    return [(group, rows) for group, rows in enumerate(groups) if len(rows)]


def grouped_linear(
    x: Tensor,  # [rows, inputs], sorted by group
    weight: Tensor,  # [groups, outputs, inputs]
    ends: Tensor,  # [groups], where each group's rows end; the last is `rows`
) -> Tensor:
    """[rows, outputs]."""
    matrices = weight.unbind()
    products = [rows @ matrices[group].T for group, rows in split_groups(x, ends)]
    return torch.cat(products) if products else x @ matrices[0].T


def grouped_outer(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """Each group's `left.T @ right`, [groups, left width, right width]: the gradient of `grouped_linear`'s weight."""
    out = left.new_zeros(len(ends), left.shape[1], right.shape[1])
    for (group, left_rows), (_, right_rows) in zip(split_groups(left, ends), split_groups(right, ends), strict=True):
        out[group] = left_rows.T @ right_rows
    return out
