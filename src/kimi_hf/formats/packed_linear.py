"""A linear layer that stays quantised, and what it shares with packed experts."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..layers.ranks import Divided, local
from ..ops.dispatch import WITH_KERNELS, OperatorModule, Operators, backends_of, computed_type
from ..ops.packed_products import matrix_shape
from ..ops.self_check.cases import Form, product_form, quantized_form
from ..upstream.methods import Module, Stock
from ..upstream.torch_internals import own_parameters
from .base import WeightFormat


class PackedModule(OperatorModule):
    """Holds a format's tensors as frozen parameters, which are counted and placed like any other, but never cast."""

    packed_names: tuple[str, ...] = ()
    repacks = False  # whether an NPU's operator has been found to take its weights in another order

    def add_packed(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.register_parameter(name, nn.Parameter(torch.zeros(shape, dtype=dtype), requires_grad=False))
        self.packed_names += (name,)

    @Module.convert
    def _keep_packed_types(self, stock: Stock, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        kept = {id(tensor) for name, tensor in own_parameters(self).items() if name in self.packed_names}
        return stock(lambda x: moved_only(fn, x) if id(x) in kept else fn(x), recurse)


def moved_only(fn: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """Applies `fn` as `Module.to` does, but without any change of type."""
    converted = fn(tensor)
    return converted if converted.dtype == tensor.dtype else tensor.to(converted.device)


def in_autocast_type(x: Tensor) -> Tensor:
    """Casts `x` as autocast would for a plain linear layer."""
    return x.to(computed_type(x.device, x.dtype))


def for_some_inputs(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Leaves out ModelSlim's `scale_bias`, which sums over all inputs. Without it, inputs are not rounded."""
    return {name: tensor for name, tensor in tensors.items() if name != "scale_bias"}


def packed_product(
    ops: Operators, form: WeightFormat, stacks: Mapping[str, Tensor], rows: Tensor, ends: Tensor | None
) -> Tensor:
    """Multiplies rows by a quantised matrix. `stacks` are the format's tensors, with an axis for groups of rows."""
    codes, scales = form.operands(stacks)
    if ops is WITH_KERNELS and rounds_inputs(form, stacks, rows, ends is not None):
        return ops.quantized_linear(rows, codes, scales.detach(), stacks.get("scale_bias"), ends, form.coding)
    return ops.packed_linear(rows, codes, scales.detach(), ends, form.coding, form.block(rows.shape[1]), False)


def product_calls(form: WeightFormat, tensors: Mapping[str, Tensor], grouped: bool) -> Iterator[tuple[str, Form]]:
    codes, scales = form.operands(tensors)
    block = form.block(matrix_shape(codes, form.coding)[1])
    yield "packed_linear", product_form(codes, scales, grouped, form.coding, block)
    if rounding := rounding_form(form, tensors, grouped):
        yield "quantized_linear", rounding


def rounding_form(form: WeightFormat, tensors: Mapping[str, Tensor], grouped: bool) -> Form | None:
    """Gives the form of `quantized_linear`, if the user has asked for that operator and it covers the format."""
    if os.environ.get("KIMI_HF_QUANTIZE_ACTIVATIONS") != "1":
        return None
    codes, scales = form.operands(tensors)
    by_output = scales.shape[-1] == 1 and (form.coding == "int8" or "scale_bias" in tensors)
    return quantized_form(codes, grouped, form.coding) if by_output or form.coding == "e2m1" else None


def rounds_inputs(form: WeightFormat, tensors: Mapping[str, Tensor], x: Tensor, grouped: bool) -> bool:
    """Says whether inputs are quantised too: only on an NPU's own operator, where it is faster, and not in training."""
    if x.device.type != "npu" or x.requires_grad or torch.compiler.is_compiling():
        return False
    rounding = rounding_form(form, tensors, grouped)
    return bool(rounding and backends_of("quantized_linear", rounding, x.device, x.dtype))


class PackedLinear(PackedModule, Divided):
    holds_its_part = True  # false if a cut would fall within a block: the rank then uses a part of the whole product

    def __init__(self, inputs: int, outputs: int, weight_format: WeightFormat, bias: bool = False) -> None:
        super().__init__()
        self.in_features, self.out_features, self.format = inputs, outputs, weight_format
        for name, (shape, dtype) in weight_format.layout(outputs, inputs).items():
            self.add_packed(name, shape, dtype)
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None

    @property
    def tensors(self) -> dict[str, Tensor]:
        tensors = {name: local(getattr(self, name)) for name in self.packed_names}
        return for_some_inputs(tensors) if self.split_dim == 1 else tensors

    def expanded(self, dtype: torch.dtype) -> Tensor:
        return self.format.expand(self.tensors, self.in_features, dtype)

    @property
    def decoding(self) -> tuple[str, list[int]]:
        """Gives the coding and the block that `packed_linear` needs, for a layer that is whole."""
        return self.format.coding, self.format.block(self.in_features)

    def calls(self) -> Iterator[tuple[str, Form]]:
        return product_calls(self.format, self.tensors, grouped=False)

    def forward(self, x: Tensor) -> Tensor:
        rank, ranks, width = self.ranks.rank, self.ranks.size, x.shape[-1]
        if not self.holds_its_part and self.split_dim == 1:
            x = F.pad(x, (rank * width, (ranks - 1 - rank) * width))
        rows, stacks = in_autocast_type(x).reshape(-1, x.shape[-1]), {name: x[None] for name, x in self.tensors.items()}
        out = packed_product(self.ops, self.format, stacks, rows, None).unflatten(0, x.shape[:-1] or (1,))
        if not self.holds_its_part and self.split_dim == 0:
            out = self.ranks.own(out, -1).contiguous()
        out = out if x.dim() > 1 else out[0]
        return out if self.bias is None else out + self.bias.to(out.dtype)

    def extra_repr(self) -> str:
        return f"{self.in_features} to {self.out_features}, {self.format}, adapted through kimi_hf.prepare_lora"
