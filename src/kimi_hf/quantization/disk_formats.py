"""What reading and writing files asks of a format, beyond what the operators do."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from .weight_formats import WeightFormat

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
        """The type on disk of a tensor of the layout. 8-bit floats are bytes in memory."""
        return torch.float8_e4m3fn if self.coding == "e4m3" and tensor == "weight" else dtype

    def constants(self, outputs: int, inputs: int) -> dict[str, Tensor]:
        """Tensors on disk that follow from the shape. They are not kept in memory, so nothing can shard them."""
        return {}

    @property
    def on_disk(self) -> "DiskFormat":
        """Itself, unless it is another's form in memory."""
        return self

    def as_written(self, name: str, tensor: Tensor) -> Tensor:
        """A tensor of the layout, or a stack of them, as a file holds it."""
        return tensor.view(self.disk_type(name, tensor.dtype))

    def as_read(self, name: str, tensor: Tensor) -> Tensor:
        """The inverse, for a tensor whose 8-bit floats are already bytes."""
        return tensor

    def to_disk(self, tensors: Mapping[str, Tensor], outputs: int, inputs: int) -> dict[str, Tensor]:
        """All that a file holds of one matrix."""
        return {name: self.as_written(name, tensor) for name, tensor in tensors.items()} | self.constants(
            outputs, inputs
        )


@dataclass(frozen=True)
class ConfiguredFormat(DiskFormat):
    """A format that config.json announces. Its lists of layers are unreliable, so the files say where it is used."""

    marks: ClassVar[tuple[str, ...]]  # tensors that a float matrix does not have

    def settings(self) -> dict[str, Any]:
        """The checkpoint's `quantization_config`."""
        raise NotImplementedError

    def as_stored(self, headers: Mapping[str, Header]) -> "ConfiguredFormat | None":
        """This format in the types that a matrix's tensors have, or None if they are a float matrix's."""
        return self if any(name in headers for name in self.marks) else None


def float_type(header: Header | None, default: torch.dtype) -> torch.dtype:
    """The type in which to hold a scale. If the file's is not a float, verification goes on to refuse it."""
    return header.dtype if header is not None and header.dtype in FLOAT_TYPES else default


def compressed_tensors_settings(name: str, weights: dict[str, Any]) -> dict[str, Any]:
    """For a checkpoint whose routed experts, and nothing else, have that format."""
    group = {"format": name, "targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "group"} | weights}
    return {
        "quant_method": "compressed-tensors",
        "format": name,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": [r"re:(?!.*\.experts\.\d+\.).*"],
    }
