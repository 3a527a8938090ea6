"""Routed experts that stay in four bits."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from ..layers.moe import activation_of, expert_shape
from ..ops.mxfp4_experts import GROUP_SIZE
from ..ops.operators import OperatorModule


def _bytes(*shape: int) -> nn.Parameter:
    """No cast touches an integer tensor. As a parameter it is counted and placed like any other weight."""
    return nn.Parameter(torch.zeros(shape, dtype=torch.uint8), requires_grad=False)


class Mxfp4Experts(OperatorModule):
    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.activation = activation_of(config)
        experts, width, inner = expert_shape(config)
        self.gate_up_packed = _bytes(experts, 2 * inner, width // 2)
        self.gate_up_scale = _bytes(experts, 2 * inner, width // GROUP_SIZE)
        self.down_packed = _bytes(experts, width, inner // 2)
        self.down_scale = _bytes(experts, width, inner // GROUP_SIZE)

    def forward(self, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        tensors = self.gate_up_packed, self.gate_up_scale, self.down_packed, self.down_scale
        return self.ops.mxfp4_experts(x, experts, weights, *tensors, *self.activation)
