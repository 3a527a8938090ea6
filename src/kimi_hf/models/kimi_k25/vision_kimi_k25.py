"""The one part of K2.5's native vision tower that an NPU does differently."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.models.kimi_k25.modeling_kimi_k25 import Kimi_K25VisionPositionEmbeddings

from ...ops.position_table import ResizedTables, resizes_on_host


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
