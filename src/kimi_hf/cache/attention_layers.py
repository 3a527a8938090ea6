"""Attention's part of a cache, in forms whose decoding steps neither copy nor shift it."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicLayer
from transformers.cache_utils import StaticLayer, StaticSlidingWindowLayer

PAGE = 128  # slots. torch_npu's attention reads a cache in place only if each row is whole pages.
_MOST_SPARE = 8192  # slots


class GrowingLayer(DynamicLayer):
    """`keys` and `values` are views of buffers with room to spare, unless something else has replaced them."""

    keys: Tensor
    values: Tensor
    reserved = 0  # the tokens that it is about to hold

    def __init__(self, layer: DynamicLayer) -> None:
        self.__dict__.update(vars(layer))
        self._buffers: list[Tensor] = []
        self._views: list[Tensor] = []

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        past, new = self.get_seq_length(), (key_states, value_states)
        alike = not past or (self.keys.shape[:2], self.keys.dtype) == (key_states.shape[:2], key_states.dtype)
        if torch.is_grad_enabled() or torch.compiler.is_compiling() or not alike:  # autograd keeps what it has read
            self._buffers = self._views = []
            return super().update(key_states, value_states)
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        end = past + key_states.shape[2]
        if not (self._in_buffers() and end <= self._buffers[0].shape[2]):
            wanted = max(end, self.reserved)
            slots = -(-(wanted + 1 + min(wanted // 8, _MOST_SPARE)) // PAGE) * PAGE
            with torch.inference_mode(False):  # a later step may be outside it
                self._buffers = [x.new_zeros(*x.shape[:2], slots, x.shape[3]) for x in new]
            for buffer, held in zip(self._buffers, (self.keys, self.values), strict=True) if past else ():
                buffer[:, :, :past] = held
        for buffer, x in zip(self._buffers, new, strict=True):
            buffer[:, :, past:end] = x
        self.keys, self.values = self._views = [buffer[:, :, :end] for buffer in self._buffers]
        return self.keys, self.values

    def crop(self, tokens_to_remove: int) -> None:
        in_buffers = self._in_buffers()
        super().crop(tokens_to_remove)
        self._views = [self.keys, self.values] if in_buffers else []

    def reset(self) -> None:
        self._buffers = self._views = []
        super().reset()

    def _in_buffers(self) -> bool:
        return bool(self._views) and self.keys is self._views[0] and self.values is self._views[1]


class RingLayer(StaticLayer):
    """Token `n` lies in slot `n % size`.

    transformers' own layer shifts all of its slots at each step, and counts on the host, so that a compiled step
    would be compiled again for each token.
    """

    is_sliding = True

    def __init__(self, layer: StaticSlidingWindowLayer) -> None:
        if layer.get_seq_length():
            raise ValueError("This static cache was filled by transformers' own model. Start a new one")
        super().__init__(layer.max_cache_len)
        self.is_croppable = layer.is_croppable

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Gives the ring for one token.

        For more, it gives those of the window before them and then themselves, in order.
        """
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
