"""A cache for several conversations that take turns."""

from typing import Any

import torch
from accelerate.utils.modeling import convert_file_size_to_int
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig

from .interface import adopt, cached_tokens, go_back, latest_return
from .prefix_tree import PrefixTree
from .row_states import fill, row_of
from .seen_tokens import remember, reusable, seen_keys


class PrefixCache(DynamicCache):
    """A cache to pass to every `generate`. Each prompt goes on from the conversation that has most of it.

    One conversation is on the devices. The others wait in at most `max_size` of host memory.
    """

    layers: list[Any]

    def __init__(self, config: PreTrainedConfig, max_size: int | str = "16GiB") -> None:
        super().__init__(config=config)
        self._config, self._devices = config, list[torch.device]()
        self._others = PrefixTree(convert_file_size_to_int(max_size))

    def reset(self) -> None:
        self._others.clear()
        super().reset()

    def _turn_to(self, keys: Tensor) -> None:
        """Prepares for a prompt with these keys. What it would drop from the devices goes to the host first."""
        try:
            past = cached_tokens(self)
        except ValueError:  # an error broke a pass off
            intact = min(seen_keys(self, 1).shape[1], *(int(layer.get_seq_length()) for layer in self.layers))
            go_back(self, past := latest_return(self.layers, intact), self._config)
            self._draft_context = None
        known = seen_keys(self, 1)
        here = reusable(self.layers, past, known, keys) if len(keys) == 1 else 0
        there = self._others.match(None, keys[0, :-1].numpy()).usable if len(keys) == 1 else 0
        # First, since keeping the present conversation may push this one out.
        found = self._others.get(None, keys[0, :there].numpy()) if there > here else None
        if known.numel() and (found is not None or here < past):
            self._devices = row_of(self).devices
            self._others.add_cache(None, known[0].numpy(), self)
        if found is not None:
            go_back(self, 0, self._config)  # so that the devices never hold two
            self._draft_context = None
            fill(adopt(self, self._config), found, self._devices)
            remember(self, keys[:, :there])
