"""The loop over a decoder's layers, which all families share."""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from ..ops.graph_cuts import outside
from .documents import Documents, Step

States = tuple[Any, ...]  # the stream, its update or None, and any bank, each [batch, length, hidden]


@dataclass
class LayerPass:
    """One forward pass, from the embeddings to the last norm."""

    states: States
    layout: Documents | Step
    cache: Cache | None
    arguments: Mapping[str, Any] = field(default_factory=dict)  # further tensors for every layer, such as rotations
    wanted: Collection[int] = ()  # the layers before which a hidden state is read
    read: Callable[..., Tensor] | None = None  # from a layer's index, `kind` and the states
    kind: str | None = None
    records: bool = False  # whether transformers' hooks collect the routers' logits

    def run(self, layers: Iterable[Callable[..., States]]) -> tuple[States, dict[int, Tensor]]:
        """The states after the last layer, and the hidden states that were wanted."""
        hidden = {}
        for index, layer in enumerate(layers):
            if index in self.wanted and self.read is not None:
                hidden[index] = outside(self.read, index, self.kind, *self.states)
            self.states = layer(*self.states, layout=self.layout, cache=self.cache, **self.arguments)
        return self.states, hidden


# Set by `generate`. It runs a pass on captured graphs, or gives None.
replaying: ContextVar[Callable[[LayerPass], tuple[States, dict[int, Tensor]] | None] | None]
replaying = ContextVar("replaying", default=None)


def run_layers(layers: Iterable[Callable[..., States]], work: LayerPass) -> tuple[States, dict[int, Tensor]]:
    replay = None if torch.compiler.is_compiling() else replaying.get()
    return (replay and replay(work)) or work.run(layers)
