"""What every format says of a quantised matrix: its tensors in memory and on disk, and how it is rounded."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from ..ops.packed_products import decode, matrix_shape

Layout = dict[str, tuple[tuple[int, ...], torch.dtype]]


@dataclass(frozen=True)
class WeightFormat(ABC):
    """A format of quantised matrices.

    Its tensors go by the last part of their names on disk. They may have leading axes, as stacks of experts do.
    """

    coding: ClassVar[str]  # one of those in `ops/packed_products.py`

    @abstractmethod
    def layout(self, outputs: int, inputs: int) -> Layout:
        """Gives the shape and type in memory of each tensor of one matrix."""

    @abstractmethod
    def block(self, inputs: int) -> list[int]:
        """Gives the outputs and inputs that share a scale, in a matrix of that many inputs."""

    @abstractmethod
    def operands(self, tensors: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Gives the codes and the scales, as the operators take them."""

    def stored_operands(self) -> tuple[str, str, str | None] | None:
        """Names the tensors of a 4-bit format that the host reads in place: codes, scales, and any row scales."""
        return None

    @abstractmethod
    def quantize(self, weight: Tensor) -> dict[str, Tensor]:
        """Gives the tensors that come closest to `weight`, [outputs, inputs]."""

    def requantize(self, weight: Tensor, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Quantises a weight that takes the place of the one in `tensors`."""
        return self.quantize(weight)

    def with_codes(self, tensors: Mapping[str, Tensor], codes: Tensor) -> dict[str, Tensor]:
        """Gives the tensors with other codes under the same scales, and with whatever follows from the codes."""
        return {**tensors, "weight_packed" if "weight_packed" in tensors else "weight": codes}

    def split_axes(self, outputs: int, inputs: int, dim: int, ranks: int) -> dict[str, int] | None:
        """Gives the axis along which to split each tensor of a matrix that is split along `dim`.

        Tensors that are not listed stay whole. The result is None if a cut would fall inside a block that shares a
        scale, or between codes that share a byte or word.
        """
        own = (outputs // ranks, inputs) if dim == 0 else (outputs, inputs // ranks)
        if (outputs, inputs)[dim] % ranks or own[dim] % self.block(own[1])[dim]:
            return None
        whole, tensors, axes = self.layout(outputs, inputs), {}, {}
        for name, (shape, dtype) in self.layout(*own).items():
            tensors[name] = torch.empty(shape, dtype=dtype, device="meta")
            for axis, (part, size) in enumerate(zip(shape, whole[name][0], strict=True)):
                if part * ranks == size:
                    axes[name] = axis
                elif part != size:
                    return None
        return axes if matrix_shape(self.operands(tensors)[0], self.coding) == own else None

    def expand(self, tensors: Mapping[str, Tensor], inputs: int, dtype: torch.dtype) -> Tensor:
        return decode(*self.operands(tensors), self.coding, self.block(inputs), dtype)


FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
SHAPE_SUFFIX = ".weight_shape"  # the one constant that a format has


class Header(Protocol):
    """What a file says of a tensor, before it is read."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype: ...


@dataclass(frozen=True)
class DiskFormat(WeightFormat):
    def disk_type(self, tensor: str, dtype: torch.dtype) -> torch.dtype:
        """Gives the type on disk of a tensor of the layout. 8-bit floats are bytes in memory."""
        return torch.float8_e4m3fn if self.coding == "e4m3" and tensor == "weight" else dtype

    def constants(self, outputs: int, inputs: int) -> dict[str, Tensor]:
        """Gives the tensors on disk that follow from the shape. They are not in memory, so nothing can shard them."""
        return {}

    @property
    def on_disk(self) -> "DiskFormat":
        """Gives the format that files hold, which is this one unless it exists only in memory."""
        return self

    def as_written(self, name: str, tensor: Tensor) -> Tensor:
        """Gives a tensor of the layout, or a stack of them, as a file holds it."""
        return tensor.view(self.disk_type(name, tensor.dtype))

    def as_read(self, name: str, tensor: Tensor) -> Tensor:
        """Undoes `as_written`, for a tensor whose 8-bit floats are already bytes."""
        return tensor

    def to_disk(self, tensors: Mapping[str, Tensor], outputs: int, inputs: int) -> dict[str, Tensor]:
        """Gives all that a file holds of one matrix."""
        return {name: self.as_written(name, tensor) for name, tensor in tensors.items()} | self.constants(
            outputs, inputs
        )


@dataclass(frozen=True)
class ConfiguredFormat(DiskFormat):
    """A format that config.json announces. Its lists of layers are unreliable, so the files say where it is used."""

    marks: ClassVar[tuple[str, ...]]  # tensors that a float matrix does not have

    def settings(self) -> dict[str, Any]:
        """Gives the checkpoint's `quantization_config`."""
        raise NotImplementedError

    def as_stored(self, headers: Mapping[str, Header]) -> "ConfiguredFormat | None":
        """Gives this format in the types that a matrix's tensors have, or None if they are a float matrix's."""
        return self if any(name in headers for name in self.marks) else None


def float_type(header: Header | None, default: torch.dtype) -> torch.dtype:
    """Gives the type in which to hold a scale. If the file's is not a float, verification goes on to refuse it."""
    return header.dtype if header is not None and header.dtype in FLOAT_TYPES else default


def compressed_tensors_settings(name: str, weights: dict[str, Any]) -> dict[str, Any]:
    """Gives the `quantization_config` of a checkpoint whose routed experts, and nothing else, have this format."""
    group = {"format": name, "targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "group"} | weights}
    return {
        "quant_method": "compressed-tensors",
        "format": name,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": [r"re:(?!.*\.experts\.\d+\.).*"],
    }


E4M3_LARGEST = 448.0
# With 16 levels, clipping the few largest values buys finer steps for all the others.
_CLIPPINGS = (0.9, 0.8, 0.7, 0.6)


def round_to_integers(weight: Tensor, bits: int, group: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Rounds a weight to int8 codes [outputs, inputs], and scales of type `dtype`, [outputs, inputs / group]."""
    groups, highest = weight.float().unflatten(-1, (-1, group)), 2 ** (bits - 1) - 1

    def rounded(scales: Tensor) -> Tensor:
        return (groups / scales).round_().clamp_(-highest - 1, highest)

    def storable(scales: Tensor) -> Tensor:
        limits = torch.finfo(dtype)
        return scales.clamp_min(max(limits.tiny * limits.eps, 1e-30)).to(dtype).float()

    def error(scales: Tensor) -> Tensor:
        return rounded(scales).mul_(scales).sub_(groups).square_().sum(-1, keepdim=True)

    widest = torch.maximum(groups.amax(-1, keepdim=True) / highest, groups.amin(-1, keepdim=True) / (-highest - 1))
    best = storable(widest)
    if bits == 4:
        least = error(best)
        for scales in (storable(widest * clipping) for clipping in _CLIPPINGS):
            errors = error(scales)
            best, least = torch.where(errors < least, scales, best), torch.minimum(errors, least)
    return rounded(best).flatten(-2).to(torch.int8), best.squeeze(-1).to(dtype)


def round_to_e4m3(scaled: Tensor) -> Tensor:
    """Gives the bytes of the nearest 8-bit floats. The cast runs on the host, since NPUs lack the type."""
    return scaled.clamp(-E4M3_LARGEST, E4M3_LARGEST).cpu().to(torch.float8_e4m3fn).view(torch.uint8).to(scaled.device)
