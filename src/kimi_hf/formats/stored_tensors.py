"""Tensors that are still in their files. Indexing one reads it, which is all that transformers' loader asks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor


@dataclass(frozen=True, slots=True)
class StoredTensor:
    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    source: Any  # has `get_tensor(key)`
    file: str | None = None

    @classmethod
    def held(cls, key: str, tensor: Tensor) -> Self:
        return cls(key, tuple(tensor.shape), tensor.dtype, SimpleNamespace(get_tensor=lambda _: tensor))

    def read(self) -> Tensor:
        """Gives a view of a mapped file. 8-bit floats come as bytes, since NPUs have no such type."""
        tensor = self.source.get_tensor(self.key)
        return tensor.view(torch.uint8) if self.dtype == torch.float8_e4m3fn else tensor

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def __getitem__(self, index: Any) -> Tensor:
        return self.read()[index].contiguous()


@dataclass(frozen=True)
class StoredStack:
    """A parameter with an entry for each expert. Each entry is made of one or more tensors, end to end."""

    experts: Sequence[Sequence[StoredTensor]]
    shape: tuple[int, ...]
    dtype: torch.dtype  # in memory

    def read_expert(self, expert: int) -> list[Tensor]:
        return [part.read() for part in self.experts[expert]]

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def __getitem__(self, index: Any) -> Tensor:
        """Takes `...` or slices. It reads only the experts asked for, and copies each once."""
        experts, *within = (slice(None),) if index is ... else index
        chosen = range(len(self.experts))[experts]
        entry = torch.empty(self.shape[1:], device="meta")[tuple(within)].shape
        stack = torch.empty(len(chosen), *entry, dtype=self.dtype, device="cpu")
        for target, expert in zip(stack, chosen, strict=True):
            parts = self.read_expert(expert)
            if entry == self.shape[1:]:
                for rows, part in zip(target.chunk(len(parts)), parts, strict=True):
                    rows.copy_(part)
            else:
                target.copy_(torch.cat(parts)[tuple(within)])
        return stack


Stored = StoredTensor | StoredStack
StoredByName = Mapping[str, Stored]
