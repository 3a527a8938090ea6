"""One expert's matrix in floating point, read from its entry or written to it, whatever the format."""

import torch
from torch import Tensor

from .expert_spec import MATRICES, Entry, ExpertSpec


def matrix_features(spec: ExpertSpec, matrix: str) -> tuple[int, int]:
    """Its outputs and inputs."""
    return spec.features(MATRICES[matrix][0])


def read_matrix(spec: ExpertSpec, entry: Entry, matrix: str, dtype: torch.dtype) -> Tensor:
    tensors, form = _tensors(spec, entry, matrix), spec.format_of(MATRICES[matrix][0])
    return form.expand(tensors, matrix_features(spec, matrix)[1], dtype) if form else tensors["weight"].to(dtype)


@torch.no_grad()
def write_matrix(spec: ExpertSpec, entry: Entry, matrix: str, weight: Tensor) -> None:
    tensors, written = _tensors(spec, entry, matrix), {"weight": weight}
    if form := spec.format_of(MATRICES[matrix][0]):
        written = form.requantize(weight, {name: tensor.to(weight.device) for name, tensor in tensors.items()})
    for name, tensor in tensors.items():
        tensor.copy_(written[name])


def _tensors(spec: ExpertSpec, entry: Entry, matrix: str) -> dict[str, Tensor]:
    stacks, part, parts = MATRICES[matrix]
    return {name: tensor.chunk(parts)[part] for name, tensor in spec.tensors(stacks, entry).items()}
