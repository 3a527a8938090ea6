"""What a format says about how one quantised matrix is stored. Each format on disk is a subclass."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ..ops.codings import decode

Layout = dict[str, tuple[tuple[int, ...], torch.dtype]]


@dataclass(frozen=True)
class WeightFormat(ABC):
    """Tensors go by the last part of their names on disk. They may have leading axes, as stacks of experts do."""

    coding: ClassVar[str]  # one of those in `ops/codings.py`

    @abstractmethod
    def layout(self, outputs: int, inputs: int) -> Layout:
        """The shape and type in memory of each tensor of one matrix."""

    @abstractmethod
    def block(self, inputs: int) -> list[int]:
        """The outputs and inputs that share a scale, in a matrix of that many inputs."""

    @abstractmethod
    def operands(self, tensors: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The codes and the scales, as the operators take them."""

    def stored_operands(self) -> tuple[str, str, str | None] | None:
        """For 4-bit formats, the tensors that the host reads in place: codes, scales, and any scales for rows."""
        return None

    @abstractmethod
    def quantize(self, weight: Tensor) -> dict[str, Tensor]:
        """The tensors that come closest to `weight`, [outputs, inputs]."""

    def requantize(self, weight: Tensor, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """As `quantize`, for a weight that takes the place of the one in `tensors`."""
        return self.quantize(weight)

    def with_codes(self, tensors: Mapping[str, Tensor], codes: Tensor) -> dict[str, Tensor]:
        """Other codes under the same scales, with whatever follows from the codes."""
        return {**tensors, "weight_packed" if "weight_packed" in tensors else "weight": codes}

    def expand(self, tensors: Mapping[str, Tensor], inputs: int, dtype: torch.dtype) -> Tensor:
        return decode(*self.operands(tensors), self.coding, self.block(inputs), dtype)
