"""LoRA on a linear layer, with fewer passes over the activations than PEFT's."""

from typing import Any

import torch
from peft import LoraConfig
from peft.tuners import lora
from torch import Tensor, nn
from torch.distributed.tensor import DTensor


class LinearLora(lora.Linear):
    """PEFT widens each input to its float32 adapter, for autocast to narrow again, and scales at the output's width."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        names = [name for name in self.active_adapters if name in self.lora_A]
        unusual = args or kwargs or self.lora_variant or any(self.lora_bias[name] for name in names)
        if unusual or self.disable_adapters or self.merged or x.is_meta:
            return super().forward(x, *args, **kwargs)

        if len(names) == 1 and self._can_accumulate(x, names[0]):
            rows, weight = x.reshape(-1, x.shape[-1]), self.base_layer.weight
            a, b = (factors[names[0]].weight.to(x.dtype) for factors in (self.lora_A, self.lora_B))
            update = _Update.apply(rows, weight, a, b, self.scaling[names[0]])
            return update.addmm_(rows.detach(), weight.T).unflatten(0, x.shape[:-1])

        total = plain = self.base_layer(x)
        for name in names:
            reduce, expand = self.lora_A[name], self.lora_B[name]
            inputs = x if torch.is_autocast_enabled(x.device.type) else self._cast_input_dtype(x, reduce.weight.dtype)
            total = total + expand(reduce(self.lora_dropout[name](inputs)) * self.scaling[name])
        return total.to(plain.dtype)

    def _can_accumulate(self, x: Tensor, name: str) -> bool:
        layer, factors, kind = self.base_layer, (self.lora_A[name], self.lora_B[name]), x.device.type
        drops = self.training and not isinstance(self.lora_dropout[name], nn.Identity)
        if x.dim() < 2 or drops or not all(map(_is_bare, (layer, *factors))) or layer.weight.requires_grad:
            return False
        computed = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else factors[0].weight.dtype
        return bool(computed == x.dtype == layer.weight.dtype)


class _Update(torch.autograd.Function):
    """The adapter's term, onto which the caller adds the frozen layer's product. Backward is that of their sum.

    In both directions the large product adds as it writes, so no sum takes a pass of its own. Being left to the
    caller, it is skipped when checkpointing has already recomputed all that it needs.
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


def _is_bare(layer: nn.Module) -> bool:
    """A product and no more: nothing observes, moves or shards it."""
    hooks = layer._forward_pre_hooks, layer._forward_hooks, layer._backward_pre_hooks, layer._backward_hooks
    wrapped = any(hooks) or "forward" in vars(layer)
    return type(layer) is nn.Linear and type(layer.weight) is nn.Parameter and layer.bias is None and not wrapped


def dense_lora(layer: Any, adapter_name: str, config: LoraConfig, **kwargs: Any) -> LinearLora | None:
    """None leaves the layer to PEFT, which knows other libraries' linear layers and weights."""
    plain = type(layer) is nn.Linear and type(layer.weight) in (nn.Parameter, DTensor)
    if not plain or config.fan_in_fan_out or kwargs.get("parameter_name"):
        return None
    return LinearLora(layer, adapter_name, config=config, **kwargs)
