"""One linear layer per expert, for devices on which torch has no grouped product."""

from itertools import pairwise

import torch
from torch import Tensor


def lacks_grouped_mm(x: Tensor) -> bool:
    """torch_npu does not implement `torch._grouped_mm`."""
    return x.device.type == "npu"


def grouped_linear(
    x: Tensor,  # [rows, inputs], sorted by group
    weight: Tensor,  # [groups, outputs, inputs]
    ends: Tensor,  # [groups], where each group's rows end; the last is `rows`
) -> Tensor:
    """[rows, outputs]."""
    groups = x.split([end - start for start, end in pairwise([0, *ends.tolist()])])
    products = [rows @ matrix.T for rows, matrix in zip(groups, weight.unbind(), strict=True) if len(rows)]
    return torch.cat(products) if products else x @ weight[0].T
