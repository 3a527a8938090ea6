"""What a cache holds of one row, in a form that moves between users' caches, the pool and host memory."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import Cache

from .rollback import ReplayingLayer

Entries = dict[int, Sequence[Tensor]]  # two tensors for each layer's index


class RowState(NamedTuple):
    length: int
    tokens: Entries  # [length, width]: the latents and the keys of each layer that keeps every token
    states: Entries  # KDA's window and state, or a sliding layer's latest latents and keys

    @property
    def devices(self) -> list[torch.device]:
        return [pair[0].device for _, pair in sorted((self.tokens | self.states).items())]


def on_host(entries: Entries) -> Entries:
    return {index: [x.to("cpu", copy=True) for x in pair] for index, pair in entries.items()}


def between(tokens: Entries, start: int, end: int | None) -> Entries:
    return {index: [x[start:end] for x in pair] for index, pair in tokens.items()}


def row_of(cache: Cache, row: int = 0, padding: int = 0) -> RowState:
    """Gives views of a dynamic cache's row, without the `padding` at its start."""
    found = RowState(int(cache.get_seq_length()) - padding, {}, {})
    for index, layer in enumerate(cache.layers):
        if isinstance(layer, ReplayingLayer):
            found.states[index] = layer.conv_states[0][row], layer.recurrent_states[0][row]
        else:
            entries = found.states if layer.is_sliding else found.tokens
            entries[index] = [x[row, 0, -found.length :] for x in (layer.keys, layer.values)]
    return found


def snapshots_of(cache: Cache) -> dict[int, Entries]:
    """Gives the states that a cache of one row has kept, after each number of tokens."""
    found: dict[int, Entries] = {}
    for index, layer in enumerate(cache.layers):
        if isinstance(layer, ReplayingLayer):
            for length, pair in layer.snapshots.items():
                found.setdefault(length, {})[index] = [x[0] for x in pair]
    return found


@torch.no_grad()
def fill(cache: Cache, row: RowState, devices: Sequence[torch.device]) -> None:
    """Puts a row into an empty dynamic cache, whose layers belong on these `devices`."""
    for index, layer in enumerate(cache.layers):
        first, second = (x.to(devices[index]).unsqueeze(0) for x in row.tokens.get(index) or row.states[index])
        if isinstance(layer, ReplayingLayer):
            layer.hold(first, second, row.length)
        else:
            layer.update(first.unsqueeze(0), second.unsqueeze(0))
            if layer.is_sliding:
                layer.cumulative_length = row.length
