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
            rows = x.reshape(-1, x.shape[-1])
            return self._update_of(rows, names[0]).addmm_(rows, self.base_layer.weight.T).unflatten(0, x.shape[:-1])
        total = plain = self.base_layer(x)
        for name in names:
            total = total + self._update_of(x, name)
        return total.to(plain.dtype)

    def _update_of(self, x: Tensor, name: str) -> Tensor:
        reduce, expand = self.lora_A[name], self.lora_B[name]
        inputs = x if torch.is_autocast_enabled(x.device.type) else self._cast_input_dtype(x, reduce.weight.dtype)
        return expand(reduce(self.lora_dropout[name](inputs)) * self.scaling[name])

    def _can_accumulate(self, x: Tensor, name: str) -> bool:
        """Whether the layer's product may be added onto the adapter's as it is computed, which saves the sum's pass."""
        layer, expand, kind = self.base_layer, self.lora_B[name], x.device.type
        if x.dim() < 2 or not (_is_bare(layer) and _is_bare(expand)):
            return False
        computed = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else expand.weight.dtype
        return bool(computed == x.dtype == layer.weight.dtype)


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
