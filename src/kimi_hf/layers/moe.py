"""Feed-forward layers: the gated MLP, and the mixture of experts."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from ..ops.dispatch import OperatorModule
from ..ops.self_check.cases import Form
from ..upstream.transformers_internals import runs_as_written
from .documents import Documents, Step
from .norms import KeepsFloat32, RMSNorm
from .projections import SEPARATE
from .ranks import WHOLE, Divided, TokenShares


def activation_of(config: PreTrainedConfig) -> tuple[str, float | None, float | None]:
    """Gives the last three arguments of the `glu` operator."""
    caps = config.activation_situ_beta, config.activation_situ_linear_beta
    beta, linear_beta = (float(cap) if cap and config.hidden_act == "situ" else None for cap in caps)
    return config.hidden_act, beta, linear_beta


class MLP(OperatorModule, Divided):
    def __init__(self, config: PreTrainedConfig, inner: int) -> None:
        super().__init__()
        self.activation = activation_of(config)
        self.gate_proj = nn.Linear(config.hidden_size, inner, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, inner, bias=False)
        self.down_proj = nn.Linear(inner, config.hidden_size, bias=False)

    @property
    def input_layers(self) -> tuple[nn.Module, ...]:
        return self.gate_proj, self.up_proj

    def forward(self, x: Tensor, layout: Documents | Step | None = None) -> Tensor:
        """Gives this rank's part of the output."""
        project = SEPARATE if layout is None else layout.project
        return project.one(self.ops, self.activate(*project.each(self.ops, x, *self.input_layers)), self.down_proj)

    def activate(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.ops.glu(gate, up, *self.activation)

    def calls(self) -> Iterator[tuple[str, Form]]:
        yield "glu", {"width": self.down_proj.in_features // self.ranks.size, "activation": self.activation}


class Router(OperatorModule, KeepsFloat32, Divided):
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
        """Gives logits [tokens, experts], then weights and their experts [tokens, top_k], as native routers do."""
        bias = self.e_score_correction_bias
        logits, experts, weights = self.ops.route(x, self.own_weight, bias, *self.choice, *self.weighting)
        return self.ranks.undivided(logits), weights, experts

    def calls(self) -> Iterator[tuple[str, Form]]:
        experts, width = self.weight.shape
        yield "route", {"experts": experts, "width": width, "choice": self.choice, "weighting": self.weighting}


class MixtureOfExperts(OperatorModule, Divided):
    splits_latent = False  # whether each rank has a slice of the two latent projections

    def __init__(self, config: PreTrainedConfig, experts: Any) -> None:
        super().__init__()
        hidden, latent = config.hidden_size, config.routed_expert_hidden_size
        self.has_latent = bool(latent)
        self.gate = Router(config, experts.num_experts)
        self.routed_expert_down_proj: Any = nn.Linear(hidden, latent, bias=False) if latent else None
        self.experts = experts
        normed = latent and config.latent_moe_use_norm
        self.routed_expert_norm = RMSNorm(latent, config.rms_norm_eps) if normed else None
        self.routed_expert_up_proj: Any = nn.Linear(latent, hidden, bias=False) if latent else None
        shared = config.num_shared_experts
        self.shared_experts = MLP(config, config.moe_intermediate_size * shared) if shared else None

    @property
    def input_layers(self) -> tuple[nn.Module, ...]:
        """Gives the layers that read the input, except the router, whose logits are float32."""
        shared = self.shared_experts.input_layers if type(self.shared_experts) is MLP else ()
        return (self.routed_expert_down_proj, *shared) if self.has_latent else shared

    def forward(self, x: Tensor, layout: Documents | Step | None = None) -> Tensor:
        """Gives this rank's part of the output, with the routed and the shared experts in one sum."""
        project, shared = SEPARATE if layout is None else layout.project, self.shared_experts
        tokens, ops, up = x.flatten(0, -2), self.ops, self.routed_expert_up_proj
        weights, chosen = self.gate(tokens)[1:]
        routing = chosen, weights, layout.real if isinstance(layout, Step) and layout.paged else None
        shares = WHOLE if layout is None else layout.shares

        def experts(inputs: Tensor) -> Tensor:
            return self.experts(inputs, *routing)

        if not self.has_latent:
            out = shares.routed_part(experts, tokens)
        elif project.merges and type(shared) is MLP and runs_as_written(shared):
            latent, *halves = project.each(ops, tokens, *self.input_layers)
            inputs = self._routed(experts, latent, shares), shared.activate(*halves)
            return project.summed(ops, inputs, up, shared.down_proj).view(x.shape)
        else:
            latent = project.one(ops, tokens, self.routed_expert_down_proj)
            out = project.one(ops, self._routed(experts, latent, shares), up)
        return out.view(x.shape) if shared is None else out.view(x.shape) + shared(x, layout=layout)

    def _routed(self, experts: Callable[[Tensor], Tensor], latent: Tensor, shares: TokenShares) -> Tensor:
        """Maps the down projection's output to the up projection's input. The norm needs the sum over all ranks."""
        ranks, norm = self.ranks, self.routed_expert_norm
        routed = shares.routed_sum(ranks, experts, latent, self.splits_latent)
        routed = routed if norm is None else norm(routed)
        return ranks.own(routed, 1) if self.splits_latent or ranks.size == 1 else routed / ranks.size
