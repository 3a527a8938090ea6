"""Gated activations."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

# By their names in transformers.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "swish": F.silu,
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "mish": F.mish,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


def glu(gate: Tensor, up: Tensor, activation: str, beta: float | None, linear_beta: float | None) -> Tensor:
    """`activation(gate) * up`. "situ" is SiLU with the gate softly capped at `beta`, and `up` at `linear_beta`."""
    dtype, gate, up = gate.dtype, gate.float(), up.float()
    if activation == "situ":
        return (_soft_cap(gate, beta) * gate.sigmoid() * _soft_cap(up, linear_beta)).to(dtype)
    return (ACTIVATIONS[activation](gate) * up).to(dtype)


def _soft_cap(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else cap * torch.tanh(x / cap)
