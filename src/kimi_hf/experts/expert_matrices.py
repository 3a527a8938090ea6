"""One expert's matrix in floating point, read from its entry or written to it, whatever the format."""

import torch
from torch import Tensor

from ..quantization.error_report import Tally
from ..quantization.merging import merge_floats, merge_quantized
from .expert_spec import MATRICES, Entry, ExpertSpec


def matrix_features(spec: ExpertSpec, matrix: str) -> tuple[int, int]:
    """Its outputs and inputs."""
    return spec.features(MATRICES[matrix][0])


def read_matrix(spec: ExpertSpec, entry: Entry, matrix: str, dtype: torch.dtype) -> Tensor:
    tensors, form = _tensors(spec, entry, matrix), spec.format_of(MATRICES[matrix][0])
    return form.expand(tensors, matrix_features(spec, matrix)[1], dtype) if form else tensors["weight"].to(dtype)


@torch.no_grad()
def write_matrix(spec: ExpertSpec, entry: Entry, matrix: str, written: dict[str, Tensor]) -> None:
    """Takes the format's tensors, or for floats the "weight"."""
    for name, tensor in _tensors(spec, entry, matrix).items():
        tensor.copy_(written[name])


def merged_matrix(spec: ExpertSpec, entry: Entry, matrix: str, update: Tensor) -> tuple[dict[str, Tensor], Tally]:
    """What `write_matrix` takes. `entry` stays as it is."""
    entry = {name: tensor.to(update.device) for name, tensor in entry.items()}
    tensors, base = _tensors(spec, entry, matrix), read_matrix(spec, entry, matrix, torch.float32)
    if form := spec.format_of(MATRICES[matrix][0]):
        return merge_quantized(form, tensors, base, base + update)
    weight, tally = merge_floats(base, base + update, tensors["weight"].dtype)
    return {"weight": weight}, tally


def _tensors(spec: ExpertSpec, entry: Entry, matrix: str) -> dict[str, Tensor]:
    stacks, part, parts = MATRICES[matrix]
    return {name: tensor.chunk(parts)[part] for name, tensor in spec.tensors(stacks, entry).items()}
