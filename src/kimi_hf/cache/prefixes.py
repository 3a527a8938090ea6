"""A cache for several conversations that take turns."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.utils.modeling import convert_file_size_to_int
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig

from ..upstream.torch_internals import tree_leaves, tree_map_only
from .interface import cached_tokens, go_back, latest_return
from .seen_tokens import remember, reusable, seen_keys

_MOST_CONVERSATIONS = 64


@dataclass(eq=False)
class _Conversation:
    layers: list[Any]  # in host memory
    length: int
    keys: Tensor  # of its first tokens

    def tensors(self) -> list[Tensor]:
        return [x for layer in self.layers for x in tree_leaves(vars(layer)) if isinstance(x, Tensor)]


class PrefixCache(DynamicCache):
    """Pass it to every `generate`. Each prompt goes on from the conversation that has most of it.

    One conversation is on the devices. The others wait in at most `max_size` of host memory.
    """

    layers: list[Any]

    def __init__(self, config: PreTrainedConfig, max_size: int | str = "16GiB") -> None:
        super().__init__(config=config)
        self._config, self._max_size = config, convert_file_size_to_int(max_size)
        self._others: list[_Conversation] = []  # the latest last

    def reset(self) -> None:
        self._others.clear()
        super().reset()

    def _turn_to(self, keys: Tensor) -> None:
        """Before a prompt with these keys. What it would drop from the devices goes to the host first."""
        try:
            past = cached_tokens(self)
        except ValueError:  # an error broke a pass off
            intact = min(seen_keys(self, 1).shape[1], *(int(layer.get_seq_length()) for layer in self.layers))
            go_back(self, past := latest_return(self.layers, intact), self._config)
            self.__dict__.pop("_draft_context", None)
        known = seen_keys(self, 1)
        here = reusable(self.layers, past, known, keys) if len(keys) == 1 else 0
        offers = {x: reusable(x.layers, x.length, x.keys, keys) for x in self._others if len(keys) == 1}
        best = max(offers, key=offers.__getitem__, default=None)
        if best is not None and offers[best] <= here:
            best = None
        if known.numel() and (best is not None or here < past):
            self._others.append(_Conversation([_copied(layer, "cpu") for layer in self.layers], past, known))
        if best is not None:
            self.__dict__.pop("_draft_context", None)
            self.layers = []  # first, so that the devices never hold two
            self.layers = [_copied(layer, getattr(layer, "device", None) or "cpu") for layer in best.layers]
            remember(self, best.keys)
            self._others.remove(best)
            self._others += [best] if offers[best] < best.length else []
        self._trim()

    def _trim(self) -> None:
        """Drops those that are oldest and have the fewest tokens of their own, such as an agent's earlier turns."""
        others = self._others

        def worth(index: int) -> float:
            keys = others[index].keys[0]
            shared = (_common(keys, later.keys[0]) for later in others[index + 1 :])
            return (len(keys) - max(shared, default=0)) / (len(others) - index)

        def size() -> int:  # snapshots may be shared
            return sum({id(x): x.nbytes for conversation in others for x in conversation.tensors()}.values())

        while others and (len(others) > _MOST_CONVERSATIONS or size() > self._max_size):
            del others[min(range(len(others)), key=worth)]


def _common(a: Tensor, b: Tensor) -> int:
    return int((a[: len(b)] == b[: len(a)]).cumprod(0).sum())


def _copied(layer: Any, device: torch.device | str) -> Any:
    """Without its spare room. Snapshots stay on the host, and are never changed."""
    twin = copy.copy(layer)
    for name, value in vars(layer).items():
        if name in ("_buffers", "_views"):
            setattr(twin, name, [])
        elif name != "snapshots":
            setattr(twin, name, tree_map_only(Tensor, lambda x: x.to(device, copy=True), value))
    return twin
