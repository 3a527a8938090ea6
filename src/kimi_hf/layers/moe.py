"""Feed-forward layers: the gated MLP, and the mixture of experts."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from ..ops.dispatch import OperatorModule
from ..ops.self_check.cases import Form
from .norms import KeepsFloat32, RMSNorm


def activation_of(config: PreTrainedConfig) -> tuple[str, float | None, float | None]:
    """The last three arguments of the `glu` operator."""
    caps = config.activation_situ_beta, config.activation_situ_linear_beta
    beta, linear_beta = (float(cap) if cap and config.hidden_act == "situ" else None for cap in caps)
    return config.hidden_act, beta, linear_beta


class MLP(OperatorModule):
    def __init__(self, config: PreTrainedConfig, inner: int) -> None:
        super().__init__()
        self.activation = activation_of(config)
        self.gate_proj = nn.Linear(config.hidden_size, inner, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, inner, bias=False)
        self.down_proj = nn.Linear(inner, config.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.ops.glu(self.gate_proj(x), self.up_proj(x), *self.activation))

    def calls(self) -> Iterator[tuple[str, Form]]:
        yield "glu", {"width": self.down_proj.in_features // self.ranks, "activation": self.activation}


class Router(OperatorModule, KeepsFloat32):
    float32_tensors = ("e_score_correction_bias",)

    def __init__(self, config: PreTrainedConfig, experts: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(experts, config.hidden_size))
        self.e_score_correction_bias = nn.Buffer(torch.zeros(experts, dtype=torch.float32))
        groups = config.num_expert_group or 1
        self.choice = config.num_experts_per_token, groups, config.topk_group or groups
        softmax = config.moe_router_activation_func == "softmax"
        self.weighting = softmax, bool(config.moe_renormalize), float(config.routed_scaling_factor)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Logits [tokens, experts], then the chosen experts and their weights, [tokens, top_k]."""
        return self.ops.route(x, self.weight, self.e_score_correction_bias, *self.choice, *self.weighting)

    def calls(self) -> Iterator[tuple[str, Form]]:
        experts, width = self.weight.shape
        yield "route", {"experts": experts, "width": width, "choice": self.choice, "weighting": self.weighting}


class MixtureOfExperts(nn.Module):
    def __init__(self, config: PreTrainedConfig, experts: Any) -> None:
        super().__init__()
        hidden, latent = config.hidden_size, config.routed_expert_hidden_size
        self.gate = Router(config, experts.num_experts)
        self.routed_expert_down_proj = nn.Linear(hidden, latent, bias=False) if latent else nn.Identity()
        self.experts = experts
        normed = latent and config.latent_moe_use_norm
        self.routed_expert_norm = RMSNorm(latent, config.rms_norm_eps) if normed else nn.Identity()
        self.routed_expert_up_proj = nn.Linear(latent, hidden, bias=False) if latent else nn.Identity()
        shared = config.num_shared_experts
        self.shared_experts = MLP(config, config.moe_intermediate_size * shared) if shared else None

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)
        _, experts, weights = self.gate(tokens)
        shared: list[Tensor] = []

        def run_shared() -> None:  # the device does this while the host has the experts that are not on it
            if self.shared_experts is not None and not shared:
                shared.append(self.shared_experts(x))

        routed = self.experts(self.routed_expert_down_proj(tokens), experts, weights, meanwhile=run_shared)
        out = self.routed_expert_up_proj(self.routed_expert_norm(routed)).view(x.shape)
        run_shared()
        return out + shared[0] if shared else out
