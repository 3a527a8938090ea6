"""Merges linear layers that share an input, or add to one output, into few products, with their LoRA factors.

Weights that share an input are views of one buffer from loading on, so the state dict and PEFT see separate layers.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.dispatch import Operators, computed_type
from ..ops.graph_cuts import GRAPH_CLASSES
from ..upstream.torch_internals import local_part, storage_address
from ..upstream.transformers_internals import runs_as_written
from .ranks import DividedLinear, own_weight

FEWEST_MERGED = 1024  # tokens of a training step. With fewer, joining the factors would cost more than it saves.
_ROWS = 16  # to a multiple of which a buffer is filled with zeros, since libraries' fast kernels want aligned outputs


def matrix_of(linear: nn.Module, like: Tensor) -> Tensor:
    """Gives a linear layer as a matrix [inputs, outputs], for inputs `like` these."""
    if type(linear) in (nn.Linear, DividedLinear) and not linear.weight.is_meta:
        return own_weight(linear).T
    # Adapted, quantised or offloaded: only the module knows its matrix.
    return linear(torch.eye(like.shape[-1], dtype=like.dtype, device=like.device))


def share_buffers(model: nn.Module) -> None:
    """Moves the float weights of each module's `input_layers` into one buffer, on a device that captures steps."""
    modules: list[Any] = list(model.modules())
    if any(hasattr(module, "unshard") for module in modules):  # FSDP has its own
        return
    within = {x.shared_experts for x in modules if getattr(x, "has_latent", False)}
    for module in modules:
        if hasattr(module, "input_layers") and module not in within:
            _share_buffer(module.input_layers)


@torch.no_grad()
def _share_buffer(layers: Iterable[nn.Module]) -> None:
    bases: list[Any] = [getattr(layer, "base_layer", layer) for layer in layers]
    weights = [local_part(x.weight) for x in bases if type(x) in (nn.Linear, DividedLinear)]
    if not 1 < len(weights) == len(bases) or weights[0].device.type not in GRAPH_CLASSES:
        return
    if len({(x.device, x.dtype) for x in weights}) > 1 or _as_one(weights) is not None:
        return
    sizes = [len(weight) for weight in weights]
    buffer = torch.cat([*weights, weights[0].new_zeros(-sum(sizes) % _ROWS, weights[0].shape[1])])
    for weight, rows in zip(weights, buffer[: sum(sizes)].split(sizes), strict=True):
        weight.data = rows


def _as_one(weights: Sequence[Tensor]) -> Tensor | None:
    """Gives the buffer that `share_buffers` made for these weights, or None if they have left it."""
    if len(weights) == 1:
        return weights[0]
    first, rows = weights[0], 0
    for weight in weights:
        in_place = storage_address(weight) == storage_address(first) and weight.is_contiguous()
        if not in_place or weight.storage_offset() != rows * first.shape[1]:
            return None
        rows += len(weight)
    shape = rows + -rows % _ROWS, first.shape[1]
    whole = first.untyped_storage().nbytes() == shape[0] * shape[1] * first.element_size()
    return first.as_strided(shape, first.stride()) if whole else None


class _Linear(NamedTuple):
    """`x @ (weight + b @ a).T`, where the rank may be 0."""

    weight: Tensor
    a: Tensor
    b: Tensor


def _plain_weight(layer: Any) -> Tensor | None:
    bare = type(layer) in (nn.Linear, DividedLinear) and layer.bias is None and runs_as_written(layer)
    return weight if bare and type(weight := own_weight(layer)) in (Tensor, nn.Parameter) else None


def _as_linear(layer: Any) -> _Linear | None:
    """Gives a layer's weight and LoRA factors, or None for a layer that does anything else or that we do not know."""
    adapted = type(layer).__name__ in ("Linear", "LinearLora") and hasattr(layer, "lora_A")
    if (weight := _plain_weight(layer.base_layer if adapted else layer)) is None:
        return None
    a, b = [weight.new_empty(0, weight.shape[1])], [weight.new_empty(len(weight), 0)]
    if adapted and (layer.merged or layer.lora_variant or not runs_as_written(layer)):
        return None
    for name in layer.active_adapters if adapted and not layer.disable_adapters else ():
        if name in layer.lora_A:
            down, up = _plain_weight(layer.lora_A[name]), _plain_weight(layer.lora_B[name])
            if down is None or up is None:
                return None
            a.append(down.to(weight.dtype))
            b.append((up * layer.scaling[name]).to(weight.dtype))
    return _Linear(weight, torch.cat(a), torch.cat(b, 1))


class _Product(NamedTuple):
    """The sum of `x @ weight.T` over its inputs, and of `r @ b.T`, where `r` is the same sum with `a`."""

    weights: list[Tensor]
    a: list[Tensor]
    b: Tensor
    sizes: list[int]  # of the layers' outputs

    def __call__(self, ops: Operators, inputs: Sequence[Tensor]) -> list[Tensor]:
        rows = [x.reshape(-1, x.shape[-1]).to(self.b.dtype) for x in inputs]
        reduced = [ops.linear_sum(rows[0], self.a, rows[1:])] if self.b.shape[1] else []
        out = ops.linear_sum(rows[0], [*self.weights, self.b][: len(rows) + len(reduced)], rows[1:] + reduced)
        return list(out.unflatten(0, inputs[0].shape[:-1])[..., : sum(self.sizes)].split(self.sizes, -1))


def _side_by_side(parts: Sequence[_Linear]) -> _Product | None:
    if (weight := _as_one([part.weight for part in parts])) is None:
        return None
    a, b = torch.cat([part.a for part in parts]), torch.block_diag(*(part.b for part in parts))
    spare = -len(a) % 8
    b = F.pad(b, (0, spare, 0, len(weight) - len(b)))
    return _Product([weight], [F.pad(a, (0, 0, 0, spare))], b, [len(part.weight) for part in parts])


def _added(parts: Sequence[_Linear]) -> _Product:
    b = torch.cat([part.b for part in parts], 1)
    b, start, a = F.pad(b, (0, -b.shape[1] % 8)), 0, []
    for part in parts:
        a.append(F.pad(part.a, (0, 0, start, b.shape[1] - start - len(part.a))))
        start += len(part.a)
    return _Product([part.weight for part in parts], a, b, [len(b)])


class _Update(torch.autograd.Function):
    """Gives the adapter's term, onto which the caller adds the frozen layer's product. Backward is that of their sum.

    In both directions the large product adds as it writes, so no sum takes a pass of its own. Since that product is
    left to the caller, it is skipped when checkpointing has already recomputed all that it needs.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
        reduced, ctx.scale = x @ a.T * scale, scale
        ctx.save_for_backward(x, weight, a, b, reduced)
        return reduced @ b.T

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, a, b, reduced = ctx.saved_tensors
        reduced_grad = grad @ b * ctx.scale
        x_grad = (reduced_grad @ a).addmm_(grad, weight) if ctx.needs_input_grad[0] else None
        return x_grad, None, reduced_grad.T @ x, grad.T @ reduced, None


def adapted_product(x: Tensor, weight: Tensor, a: Tensor, b: Tensor, scale: float = 1.0) -> Tensor:
    """Gives `x @ (weight + scale * b @ a).T`, where `weight` is frozen."""
    rows = x.reshape(-1, x.shape[-1])
    return _Update.apply(rows, weight, a, b, scale).addmm_(rows.detach(), weight.T).unflatten(0, x.shape[:-1])


class Projections:
    """Calls each layer by itself, so that its hooks fire and its gradients flow."""

    merges = False

    def each(self, ops: Operators, x: Tensor, *layers: nn.Module) -> list[Tensor]:
        return [layer(x) for layer in layers]

    def one(self, ops: Operators, x: Tensor, layer: nn.Module) -> Tensor:
        return self.each(ops, x, layer)[0]

    def summed(self, ops: Operators, inputs: Sequence[Tensor], *layers: nn.Module) -> Tensor:
        first, *others = (layer(x) for layer, x in zip(layers, inputs, strict=True))
        return sum(others, first)

    def matrix(self, layer: nn.Module, like: Tensor) -> Tensor:
        return matrix_of(layer, like)


SEPARATE = Projections()


class AdaptedProjections(Projections):
    """Merges frozen layers with adapters, in training. A rank's layers are so narrow that reading inputs costs most."""

    merges = True

    def each(self, ops: Operators, x: Tensor, *layers: nn.Module) -> list[Tensor]:
        if (made := _trained_together(_side_by_side, x, layers)) is None:
            return super().each(ops, x, *layers)
        out = adapted_product(x.to(made.b.dtype), made.weights[0], made.a[0], made.b)
        return list(out.split([*made.sizes, len(made.b) - sum(made.sizes)], -1)[:-1])

    def summed(self, ops: Operators, inputs: Sequence[Tensor], *layers: nn.Module) -> Tensor:
        if (made := _trained_together(_added, inputs[0], layers)) is None:
            return super().summed(ops, inputs, *layers)
        x = torch.cat([x.to(made.b.dtype) for x in inputs], -1)
        return adapted_product(x, torch.cat(made.weights, 1), torch.cat(made.a, 1), made.b)


ADAPTED = AdaptedProjections()


def _joined(join: Any, dtype: torch.dtype, layers: Sequence[nn.Module]) -> _Product | None:
    parts = [part for part in map(_as_linear, layers) if part is not None and part.weight.dtype == dtype]
    return join(parts) if len(parts) == len(layers) else None


def _trained_together(join: Any, x: Tensor, layers: Sequence[Any]) -> _Product | None:
    if len(layers) == 1 or torch.compiler.is_compiling() or x.numel() < FEWEST_MERGED * x.shape[-1]:
        return None
    if not all(getattr(layer, "can_accumulate", lambda _: False)(x) for layer in layers):
        return None
    return _joined(join, computed_type(x.device, x.dtype), layers)


class MergedProjections(Projections):
    """Merges layers for decoding. It keeps copies of adapters' factors, so must be dropped when the model changes."""

    merges = True

    def __init__(self) -> None:
        self._made: dict[tuple[Any, ...], Any] = {}
        self._expanded = False

    @property
    def has_copies(self) -> bool:
        """Says whether it holds copies, and so would miss a change of weights in place."""
        return self._expanded or any(isinstance(x, _Product) and x.b.shape[1] for x in self._made.values())

    def each(self, ops: Operators, x: Tensor, *layers: nn.Module) -> list[Tensor]:
        if (product := self._product(_side_by_side, x, layers)) is not None:
            return product(ops, [x])
        return [layers[0](x)] if len(layers) == 1 else [self.one(ops, x, layer) for layer in layers]

    def summed(self, ops: Operators, inputs: Sequence[Tensor], *layers: nn.Module) -> Tensor:
        if (product := self._product(_added, inputs[0], layers)) is not None:
            return product(ops, inputs)[0]
        first, *others = (self.one(ops, x, layer) for layer, x in zip(layers, inputs, strict=True))
        return sum(others, first)

    def matrix(self, layer: nn.Module, like: Tensor) -> Tensor:
        if (key := (layer, like.dtype)) not in self._made:
            self._made[key] = matrix_of(layer, like)
            self._expanded |= type(layer) not in (nn.Linear, DividedLinear)
        return self._made[key]

    def _product(self, join: Any, x: Tensor, layers: Sequence[nn.Module]) -> _Product | None:
        if (key := (join, dtype := computed_type(x.device, x.dtype), *layers)) not in self._made:
            self._made[key] = _joined(join, dtype, layers)
        return self._made[key]
