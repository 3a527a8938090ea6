"""All that a layer may ask of the cache. Behind it is transformers' dynamic or static cache."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import StaticLayer

from ..ops.graph_cuts import overwrites
from .rollback import KdaInputs


class LayerCache:
    def __init__(self, cache: Cache, index: int) -> None:
        self._cache, self._index = cache, index
        self._layer: Any = cache.layers[index]

    @property
    def is_sliding(self) -> bool:
        return bool(self._layer.is_sliding)

    def append(self, latents: Tensor, shared_keys: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Takes [batch, length, ...]. Gives all tokens', [batch, slots, ...], and the slots in use in a static cache.

        The latents are stored as "keys", and the key part that all heads share as "values".
        """
        latents, shared_keys = self._cache.update(latents.unsqueeze(1), shared_keys.unsqueeze(1), self._index)
        used = self._layer.cumulative_length if isinstance(self._layer, StaticLayer) else None
        return latents.squeeze(1), shared_keys.squeeze(1), used

    def advance(self, x: Tensor, window: tuple[int, ...], state: tuple[int, ...]) -> bool:
        """Counts the tokens of `x` in a recurrent layer, and says whether any came before them.

        On first use, each row gets a convolution window and a state of these shapes, filled with zeros.
        """
        layer = self._layer
        if not layer.is_recurrent_states_initialized[0]:
            layer.lazy_initialization(x.new_empty(len(x), *window), x.new_empty(len(x), *state, dtype=torch.float32))
        if len(self.state) != len(x):
            raise ValueError(f"The cache holds {len(self.state)} rows, but the input has {len(x)}")
        overwrites(layer.cumulative_length_linear)
        layer.cumulative_length_linear.add_(x.shape[1])
        resumes, layer.has_previous_state[0] = layer.has_previous_state[0], True
        return bool(resumes)

    @property
    def window(self) -> Tensor:
        """The convolutions' last inputs, [batch, channels, taps]. It and the state are updated in place."""
        return self._layer.conv_states[0]

    @property
    def state(self) -> Tensor:
        return self._layer.recurrent_states[0]

    def step(self, inputs: KdaInputs) -> Tensor:
        """Runs a decoding step on the window and the state. While the cache records, it can be taken back."""
        if self._layer.record_past:
            return self._layer.speculative_step(inputs)
        overwrites(self.window, self.state)
        return inputs.run(self.window, self.state)


def layer_cache_of(cache: Cache | None, index: int) -> LayerCache | None:
    return None if cache is None else LayerCache(cache, index)
