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

        total = plain = self.base_layer(x)
        for name in names:
            reduce, expand = self.lora_A[name], self.lora_B[name]
            inputs = x if torch.is_autocast_enabled(x.device.type) else self._cast_input_dtype(x, reduce.weight.dtype)
            total = total + expand(reduce(self.lora_dropout[name](inputs)) * self.scaling[name])
        return total.to(plain.dtype)


def dense_lora(layer: Any, adapter_name: str, config: LoraConfig, **kwargs: Any) -> LinearLora | None:
    """None leaves the layer to PEFT, which knows other libraries' linear layers and weights."""
    plain = type(layer) is nn.Linear and type(layer.weight) in (nn.Parameter, DTensor)
    if not plain or config.fan_in_fan_out or kwargs.get("parameter_name"):
        return None
    return LinearLora(layer, adapter_name, config=config, **kwargs)
