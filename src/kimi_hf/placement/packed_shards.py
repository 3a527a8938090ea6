"""Tensor parallelism for a quantised linear layer: which of its tensors a rank has a slice of."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ..ops.codings import matrix_shape
from ..quantization.packed_linear import PackedLinear


def packed_axes(layer: PackedLinear, dim: int, ranks: int) -> dict[str, int] | None:
    """The axis along which to split each tensor, for a matrix split along `dim`. Those not listed stay whole.

    None if a cut would fall inside a block that shares a scale, or between codes that share a byte or word.
    """
    form, whole = layer.format, (layer.out_features, layer.in_features)
    own = (whole[0] // ranks, whole[1]) if dim == 0 else (whole[0], whole[1] // ranks)
    if own[dim] % form.block(own[1])[dim]:
        return None
    tensors, axes = {}, {}
    for name, (shape, _) in form.layout(*own).items():
        tensor = layer.get_parameter(name)
        tensors[name] = tensor.new_empty(shape, device="meta")
        for axis, (part, size) in enumerate(zip(shape, tensor.shape, strict=True)):
            if part * ranks == size:
                axes[name] = axis
            elif part != size:
                return None
    return axes if matrix_shape(form.operands(tensors)[0], form.coding) == own else None


class PartlyUsedLinear(PackedLinear):
    """Stays whole, but gives only this rank's outputs, or takes only this rank's inputs."""

    part: tuple[int, int, int]  # the weight's axis, the rank, and the number of ranks

    def forward(self, x: Tensor) -> Tensor:
        dim, rank, ranks = self.part
        if dim == 0:
            return super().forward(x).chunk(ranks, -1)[rank].contiguous()
        return super().forward(F.pad(x, (rank * x.shape[-1], (ranks - 1 - rank) * x.shape[-1])))


def use_part(layer: Any, dim: int, mesh: DeviceMesh) -> None:
    """A change of class, so that decoding does not take its tensors for a rank's own."""
    layer.__class__, layer.part = PartlyUsedLinear, (dim, mesh.get_local_rank(), mesh.size())
