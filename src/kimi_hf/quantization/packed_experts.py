"""Routed experts that stay quantised."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from ..layers.kept_results import once
from ..layers.moe import Experts, activation_of, expert_shape
from ..layers.sorted_experts import Adapter, SortedExperts, adapters_of
from ..ops.codings import GROUP_SIZE
from ..ops.kernel_loader import trusted_build
from .packed_linear import PackedModule, in_autocast_type
from .weight_formats import WeightFormat

_FUSED_OPERATORS = {"e2m1": "mxfp4_experts", "int4": "int4_experts"}


def stack_name(matrix: str, tensor: str) -> str:
    """The parameter that stacks a format's `tensor`, such as `gate_up_scale` for `weight_scale`."""
    return f"{matrix}_{tensor.removeprefix('weight_')}"


class PackedExperts(PackedModule, SortedExperts):
    """An entry of a `gate_up` stack is the gate's tensor and then the up projection's, along their first axis."""

    def __init__(
        self,
        shape: tuple[int, int, int],
        activation: tuple[str, float | None, float | None],
        gate_up_format: WeightFormat,
        down_format: WeightFormat,
    ) -> None:
        super().__init__(shape, activation)
        width, inner = self.width, self.inner
        self.formats = {"gate_up": gate_up_format, "down": down_format}
        self.inputs = {"gate_up": width, "down": inner}
        if inner % gate_up_format.block(width)[0]:
            raise ValueError(f"The experts' inner width, {inner}, is not a whole number of blocks of {gate_up_format}")

        self.stack_names: dict[str, dict[str, str]] = {}
        for matrix, parts, outputs in (("gate_up", 2, inner), ("down", 1, width)):
            layout = self.formats[matrix].layout(outputs, self.inputs[matrix])
            self.stack_names[matrix] = {tensor: stack_name(matrix, tensor) for tensor in layout}
            for tensor, ((rows, *rest), dtype) in layout.items():
                self.add_packed(stack_name(matrix, tensor), (self.num_experts, parts * rows, *rest), dtype)

        kinds = {(form.coding, *form.block(self.inputs[matrix])) for matrix, form in self.formats.items()}
        fusable = kinds == {(down_format.coding, 1, GROUP_SIZE)}
        self._fused = _FUSED_OPERATORS.get(down_format.coding) if fusable else None

    def tensors(self, matrix: str) -> dict[str, Tensor]:
        """The stacks of "gate_up" or "down", under the names that their format gives them."""
        return {tensor: getattr(self, stack) for tensor, stack in self.stack_names[matrix].items()}

    def product(self, matrix: str, rows: Tensor, ends: Tensor) -> Tensor:
        form = self.formats[matrix]
        codes, scales = form.operands(self.tensors(matrix))
        return self.ops.packed_linear(rows, codes, scales.detach(), ends, form.coding, form.block(rows.shape[1]), False)

    def forward(self, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        if "parametrizations" in self._modules:
            raise ValueError("PEFT's `target_parameters` cannot adapt packed experts: use `kimi_hf.prepare_lora`")
        x, adapters = in_autocast_type(x), adapters_of(self)
        if adapters or self._fused is None or (torch.is_grad_enabled() and (x.requires_grad or weights.requires_grad)):
            return self.forward_sorted(x, experts, weights, adapters=adapters)
        return getattr(self.ops, self._fused)(x, experts, weights, *self._operands(), *self.activation)

    def _forward_piece(self, x: Tensor, experts: Tensor, weights: Tensor, adapters: Sequence[Adapter]) -> Tensor:
        fusable = self._fused and self.kernels_enabled and not torch.compiler.is_compiling()
        if fusable and (kernel := getattr(trusted_build(x), "trainable_experts", None)):
            operands, coding = [tensor.detach() for tensor in self._operands()], self.formats["down"].coding
            with suppress(NotImplementedError):  # the general path runs on kernels too
                return kernel(x, experts, weights, operands, coding, self.activation, adapters, once)
        return super()._forward_piece(x, experts, weights, adapters)

    def _operands(self) -> list[Tensor]:
        return [tensor for matrix, form in self.formats.items() for tensor in form.operands(self.tensors(matrix))]

    def extra_repr(self) -> str:
        return f"{self.num_experts} experts, {', '.join(dict.fromkeys(map(str, self.formats.values())))}"


def experts_for(config: PreTrainedConfig) -> SortedExperts:
    """In the config's format. Loading then fits each layer to its files."""
    form = config._expert_format
    return PackedExperts(expert_shape(config), activation_of(config), form, form) if form else Experts(config)
