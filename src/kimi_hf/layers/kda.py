"""Kimi Delta Attention."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig

from ..cache.interface import LayerCache, layer_cache_of
from ..cache.pages import CachedState
from ..cache.rollback import KdaInputs
from ..ops.dispatch import OperatorModule
from ..ops.kda import advance_window
from ..ops.self_check.cases import Form
from .documents import Documents, Step
from .norms import KeepsFloat32, Weight
from .projections import SEPARATE, Projections
from .ranks import Divided


class DeltaAttention(OperatorModule, KeepsFloat32, Divided):
    float32_tensors = ("A_log", "dt_bias", "q_conv1d.weight", "k_conv1d.weight", "v_conv1d.weight", "o_norm.weight")

    def __init__(self, config: PreTrainedConfig, layer_idx: int) -> None:
        super().__init__()
        settings = config.linear_attn_config
        self.layer_idx = layer_idx
        self.heads, self.head_dim = settings["num_heads"], settings["head_dim"]
        self.taps = settings["short_conv_kernel_size"]
        self.lower_bound = None if (bound := settings.get("gate_lower_bound")) is None else float(bound)
        self.full_rank_gate = bool(settings.get("use_full_rank_gate"))
        self.eps = config.rms_norm_eps

        hidden, inner = config.hidden_size, self.heads * self.head_dim
        self.q_proj = nn.Linear(hidden, inner, bias=False)
        self.k_proj = nn.Linear(hidden, inner, bias=False)
        self.v_proj = nn.Linear(hidden, inner, bias=False)
        self.q_conv1d = Weight(inner, 1, self.taps, dtype=torch.float32)
        self.k_conv1d = Weight(inner, 1, self.taps, dtype=torch.float32)
        self.v_conv1d = Weight(inner, 1, self.taps, dtype=torch.float32)
        self.f_a_proj = nn.Linear(hidden, self.head_dim, bias=False)
        self.f_b_proj = nn.Linear(self.head_dim, inner, bias=False)
        self.A_log = nn.Parameter(torch.empty(self.heads, dtype=torch.float32))
        self.dt_bias = nn.Parameter(torch.empty(inner, dtype=torch.float32))
        self.b_proj = nn.Linear(hidden, self.heads, bias=False)
        if self.full_rank_gate:
            self.g_proj = nn.Linear(hidden, inner, bias=False)
        else:
            self.g_a_proj = nn.Linear(hidden, self.head_dim, bias=False)
            self.g_b_proj = nn.Linear(self.head_dim, inner, bias=False)
        self.o_norm = Weight(self.head_dim, dtype=torch.float32)
        self.o_proj = nn.Linear(inner, hidden, bias=False)

    @property
    def own_heads(self) -> int:
        return self.heads // self.ranks.size

    @property
    def input_layers(self) -> tuple[nn.Module, ...]:
        """Gives the layers that read the input. The last has few outputs, so that the others' stay aligned."""
        gate = self.g_proj if self.full_rank_gate else self.g_a_proj
        return self.q_proj, self.k_proj, self.v_proj, gate, self.f_a_proj, self.b_proj

    @property
    def cached(self) -> CachedState:
        heads = self.own_heads, self.head_dim
        return CachedState((3 * heads[0] * heads[1], self.taps), (*heads, self.head_dim))

    def forward(self, x: Tensor, layout: Documents | Step, cache: Cache | None) -> Tensor:
        """Maps [batch, length, hidden] to this rank's part of the output."""
        layer_cache = layer_cache_of(cache, self.layer_idx)
        # First, so that after an error in this layer the cache's layers differ in length.
        resumes = layer_cache is not None and layer_cache.advance(x, *self.cached)
        if isinstance(layout, Documents) and layer_cache is not None and layer_cache.snapshots_due:
            return self._with_snapshots(x[0], layer_cache, resumes).unsqueeze(0)
        if isinstance(layout, Documents):
            tokens, project = layout.new, layout.project
            out = self._over_documents(tokens.gather(x), tokens.cu_seqlens, layer_cache, resumes, project)
            return tokens.scatter(out)
        assert layer_cache is not None
        return self._step(x.squeeze(1), layout, layer_cache).view(x.shape)

    def calls(self) -> Iterator[tuple[str, Form]]:
        heads = {"heads": self.own_heads, "dim": self.head_dim}
        yield from (("short_conv", {"width": self.own_heads * self.head_dim}), ("gated_rms_norm", heads))
        yield from ((name, {**heads, "lower_bound": self.lower_bound}) for name in ("kda_prefill", "kda_step"))

    def _decay(self) -> tuple[Tensor, Tensor]:
        return self.ranks.part(self.A_log, 0), self.ranks.part(self.dt_bias, 0)

    def _step(self, x: Tensor, step: Step, layer_cache: LayerCache) -> Tensor:
        ops, project = self.ops, step.project
        q, k, v, gate, forget, beta = project.each(ops, x, *self.input_layers)
        gate = gate if self.full_rank_gate else project.one(ops, gate, self.g_b_proj)
        inputs = KdaInputs(
            ops,
            (q, k, v, project.one(ops, forget, self.f_b_proj), beta, gate),
            (self.q_conv1d(), self.k_conv1d(), self.v_conv1d(), *self._decay(), self.o_norm()),
            None if step.real is None else step.real.to(x.device),
            (self.lower_bound, self.eps),
        )
        return project.one(ops, layer_cache.step(inputs), self.o_proj)

    def _with_snapshots(self, x: Tensor, layer_cache: LayerCache, resumes: bool) -> Tensor:
        """Runs one document, cut at each snapshot. Separate forward passes would each fetch the cold experts."""
        due, outputs = layer_cache.snapshots_due, []
        for start, end in pairwise(sorted({0, *due, len(x)})):
            outputs.append(self._over_documents(x[start:end], [0, end - start], layer_cache, resumes or start > 0))
            if end in due:
                layer_cache.snapshot(due[end])
        return torch.cat(outputs)

    def _over_documents(
        self,
        x: Tensor,
        cu_seqlens: list[int],
        layer_cache: LayerCache | None,
        resumes: bool,
        project: Projections = SEPARATE,
    ) -> Tensor:
        layers = self.input_layers
        merged = dict(zip(layers, project.each(self.ops, x, *layers), strict=True)) if project.merges else {}

        def through(layer: nn.Module) -> Tensor:
            """Gives one layer's output, as late as it can, since a long prompt has room for few at a time."""
            return merged.pop(layer) if merged else layer(x)

        heads = (self.own_heads, self.head_dim)
        windows = [None] * 3 if layer_cache is None else layer_cache.window.chunk(3, 1)
        branches = (self.q_proj, self.q_conv1d), (self.k_proj, self.k_conv1d), (self.v_proj, self.v_conv1d)
        convolved = []
        for (projection, taps), window in zip(branches, windows, strict=True):
            projected = through(projection)
            # The cache is overwritten in place, so backward needs copies of what it held.
            before = window.clone() if resumes and window is not None else None
            convolved.append(self.ops.short_conv(projected, taps(), before, cu_seqlens).unflatten(-1, heads))
            if window is not None:
                window.copy_(advance_window(projected.detach(), window, cu_seqlens))

        q, k, v = convolved
        state = layer_cache.state.clone() if resumes and layer_cache is not None else None
        forget, beta = self.f_b_proj(through(self.f_a_proj)).unflatten(-1, heads), through(self.b_proj)
        out, state = self.ops.kda_prefill(q, k, v, forget, beta, *self._decay(), state, cu_seqlens, self.lower_bound)
        if layer_cache is not None:
            layer_cache.state.copy_(state.detach())
        del q, k, v, forget, convolved, projected
        gate = through(self.g_proj) if self.full_rank_gate else self.g_b_proj(through(self.g_a_proj))
        out = self.ops.gated_rms_norm(out, gate.unflatten(-1, heads), self.o_norm(), self.eps)
        return self.o_proj(out.flatten(1))
