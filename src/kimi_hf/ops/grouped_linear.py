"""One linear layer per group of rows."""

from itertools import pairwise

import torch
from torch import Tensor


def lacks_grouped_mm(x: Tensor) -> bool:
    """torch_npu does not implement `torch._grouped_mm`."""
    return x.device.type == "npu"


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
