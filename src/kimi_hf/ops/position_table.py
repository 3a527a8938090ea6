"""Resizing a learned table of positions on the host, for devices that do it slowly or in low precision."""

from collections.abc import Callable
from functools import lru_cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

_SIZES_KEPT = 8  # the largest images take 75 MB each


def resizes_on_host(table: Tensor) -> bool:
    return table.device.type == "npu"


def _resize(table: Tensor, rows: int, columns: int, device: torch.device) -> Tensor:
    planes = F.interpolate(table.cpu().float().permute(2, 0, 1)[None], (rows, columns), mode="bicubic")[0]
    return planes.flatten(1).T.contiguous().to(device)


class ResizedTables:
    """Keeps the latest sizes of one table, [rows, columns, width], for as long as its values stay the same."""

    def __init__(self) -> None:
        self._source: Tensor | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()  # a copy starts empty

    def of(self, table: Tensor) -> Callable[[int, int], Tensor]:
        """A function of (rows, columns) that gives float32 [rows * columns, width], on the table's device."""
        if table.requires_grad and torch.is_grad_enabled():
            return lru_cache(partial(_resize, table, device=table.device))
        # Values are compared, because fused optimisers and `.data` change a tensor without counting a version.
        old = self._source
        if old is None or (old.device, old.dtype) != (table.device, table.dtype) or not torch.equal(old, table):
            self._source = table.detach().clone()
            self._sizes = lru_cache(_SIZES_KEPT)(partial(_resize, self._source, device=table.device))
        return self._sizes
