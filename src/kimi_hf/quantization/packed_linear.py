"""A linear layer that stays quantised, and what it shares with packed experts."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from ..ops.operators import OperatorModule
from .weight_formats import WeightFormat


class PackedModule(OperatorModule):
    """Holds a format's tensors as frozen parameters, which are counted and placed like any other, but never cast."""

    packed_names: tuple[str, ...] = ()

    def add_packed(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.register_parameter(name, nn.Parameter(torch.zeros(shape, dtype=dtype), requires_grad=False))
        self.packed_names += (name,)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        kept = {id(tensor) for name, tensor in self._parameters.items() if name in self.packed_names}
        return super()._apply(lambda x: moved_only(fn, x) if id(x) in kept else fn(x), recurse)


def moved_only(fn: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """What `Module.to` does with `fn`, less any change of type."""
    converted = fn(tensor)
    return converted if converted.dtype == tensor.dtype else tensor.to(converted.device)


def in_autocast_type(x: Tensor) -> Tensor:
    """`x` as a plain linear layer would take it."""
    kind = x.device.type
    return x.to(torch.get_autocast_dtype(kind)) if kind != "meta" and torch.is_autocast_enabled(kind) else x


class PackedLinear(PackedModule):
    def __init__(self, inputs: int, outputs: int, weight_format: WeightFormat, bias: bool = False) -> None:
        super().__init__()
        self.in_features, self.out_features, self.format = inputs, outputs, weight_format
        for name, (shape, dtype) in weight_format.layout(outputs, inputs).items():
            self.add_packed(name, shape, dtype)
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in self.packed_names}

    def expanded(self, dtype: torch.dtype) -> Tensor:
        return self.format.expand(self.tensors, self.in_features, dtype)

    def forward(self, x: Tensor) -> Tensor:
        codes, scales = self.format.operands(self.tensors)
        rows, decoding = (
            in_autocast_type(x).reshape(-1, x.shape[-1]),
            (self.format.coding, self.format.block(x.shape[-1])),
        )
        out = self.ops.packed_linear(rows, codes[None], scales.detach()[None], None, *decoding, False)
        out = out.view(*x.shape[:-1], self.out_features)
        return out if self.bias is None else out + self.bias.to(out.dtype)

    def extra_repr(self) -> str:
        return f"{self.in_features} to {self.out_features}, {self.format}, adapted through kimi_hf.prepare_lora"
