"""The one part of K2.5's native vision tower that an NPU does differently."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.models.kimi_k25.modeling_kimi_k25 import Kimi_K25VisionPositionEmbeddings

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
        """Gives a function of (rows, columns) that gives float32 [rows * columns, width], on the table's device."""
        if table.requires_grad and torch.is_grad_enabled():
            return lru_cache(partial(_resize, table, device=table.device))
        # Values are compared, because fused optimisers and `.data` change a tensor without counting a version.
        old = self._source
        if old is None or (old.device, old.dtype) != (table.device, table.dtype) or not torch.equal(old, table):
            self._source = table.detach().clone()
            self._sizes = lru_cache(_SIZES_KEPT)(partial(_resize, self._source, device=table.device))
        return self._sizes


class PositionEmbeddings(Kimi_K25VisionPositionEmbeddings):
    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        self._resized = ResizedTables()

    def forward(self, hidden_states: Tensor, grid_thw: Tensor, **kwargs: Any) -> Tensor:
        if not resizes_on_host(self.position_embeddings):
            return super().forward(hidden_states, grid_thw, **kwargs)
        resized, items = self._resized.of(self.position_embeddings), []
        for frames, rows, columns in grid_thw.tolist():
            times = self.time_position_embeddings[1 : frames + 1] if frames > 1 else self.time_position_embeddings[:1]
            items.append((resized(rows, columns) + times.unsqueeze(1)).flatten(0, 1).to(hidden_states.dtype))
        return hidden_states + torch.cat(items)
