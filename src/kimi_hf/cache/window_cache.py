"""A static cache for a sliding window, whose decoding steps can be captured."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import StaticLayer, StaticSlidingWindowLayer


class RingLayer(StaticLayer):
    """Token `n` lies in slot `n % size`.

    transformers' own layer shifts all of its slots at each step, and counts on the host, so that a captured graph
    would be recorded again for each token.
    """

    is_sliding = True

    def __init__(self, layer: StaticSlidingWindowLayer) -> None:
        if layer.get_seq_length():
            raise ValueError("This static cache was filled by transformers' own model. Start a new one")
        super().__init__(layer.max_cache_len)
        self.is_croppable = layer.is_croppable

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """For one token, the ring. For more, those of the window before them and then themselves, in order."""
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        size, length = self.max_cache_len, key_states.shape[2]
        out = self.keys, self.values
        if length > 1:
            past = int(self.cumulative_length)
            earlier = torch.arange(max(0, past + 1 - size), past, device=self.device) % size
            keys = torch.cat([self.keys.index_select(2, earlier), key_states], 2)
            out = keys, torch.cat([self.values.index_select(2, earlier), value_states], 2)
        slots = (torch.arange(max(0, length - size), length, device=self.device) + self.cumulative_length) % size
        self.keys.index_copy_(2, slots, key_states[:, :, -size:])
        self.values.index_copy_(2, slots, value_states[:, :, -size:])
        self.cumulative_length.add_(length)
        return out

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove and int(self.cumulative_length) > self.max_cache_len:
            raise ValueError("A static cache overwrites its window, so it cannot take tokens back. Use a dynamic cache")
        super().crop(tokens_to_remove)
