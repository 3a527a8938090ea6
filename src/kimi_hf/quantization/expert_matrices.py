"""One expert's matrix in floating point, read from its stacks or written to them, whatever their format."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .packed_experts import PackedExperts, stack_name

# The stacks that hold each matrix, and which of how many equal parts of an entry it is.
_PLACES = {"w1": ("gate_up", 0, 2), "w3": ("gate_up", 1, 2), "w2": ("down", 0, 1)}


def matrix_features(experts: Any, matrix: str) -> tuple[int, int]:
    """Its outputs and inputs."""
    return (experts.width, experts.inner) if matrix == "w2" else (experts.inner, experts.width)


def entries_of(experts: nn.Module) -> list[dict[str, Tensor]]:
    """For each resident expert, views of its entry in each stack."""
    names, stacks = zip(*experts.named_parameters(recurse=False), strict=True)
    return [dict(zip(names, entry, strict=True)) for entry in zip(*(stack.detach() for stack in stacks), strict=True)]


def read_matrix(experts: Any, entries: Mapping[str, Tensor], matrix: str, dtype: torch.dtype) -> Tensor:
    """`entries` has one expert's entry of each of the stacks of `experts`."""
    tensors = _tensors(experts, entries, matrix)
    if not isinstance(experts, PackedExperts):
        return tensors["proj"].to(dtype)
    return experts.formats[_PLACES[matrix][0]].expand(tensors, matrix_features(experts, matrix)[1], dtype)


@torch.no_grad()
def write_matrix(experts: Any, entries: Mapping[str, Tensor], matrix: str, weight: Tensor) -> None:
    tensors, written = _tensors(experts, entries, matrix), {"proj": weight}
    if isinstance(experts, PackedExperts):
        beside = {name: tensor.to(weight.device) for name, tensor in tensors.items()}
        written = experts.formats[_PLACES[matrix][0]].requantize(weight, beside)
    for name, tensor in tensors.items():
        tensor.copy_(written[name])


def _tensors(experts: Any, entries: Mapping[str, Tensor], matrix: str) -> dict[str, Tensor]:
    stacks, part, parts = _PLACES[matrix]
    names = experts.stack_names[stacks] if isinstance(experts, PackedExperts) else ["proj"]
    return {name: entries[stack_name(stacks, name)].chunk(parts)[part] for name in names}
