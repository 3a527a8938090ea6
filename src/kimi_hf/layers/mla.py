"""Multi-head latent attention, without positions as in K3, and with rotary ones as in K2.5."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig
from transformers.modeling_rope_utils import yarn_apply_mscale

from ..cache.interface import layer_cache_of
from ..cache.pages import CachedTokens, Context
from ..ops.attention import rows_in
from ..ops.dispatch import OperatorModule
from ..ops.self_check.cases import Form
from .documents import Documents, Step
from .hooks import is_hooked
from .norms import RMSNorm
from .projections import matrix_of
from .ranks import Divided


def rotate(x: Tensor, cos: Tensor, sin: Tensor, start: int = 0, interleaved: bool = True) -> Tensor:
    """Turns the pairs of channels from `start` on, in x [batch, length, (heads,) dim], by [batch, length, pairs].

    A pair is two neighbours if `interleaved`, and otherwise lies half the turned width apart. In the result, every pair
    lies that far apart.
    """
    if x.dim() == 4:
        cos, sin = cos.unsqueeze(2), sin.unsqueeze(2)
    end = start + 2 * cos.shape[-1]
    turning = x[..., start:end]
    a, b = (turning[..., 0::2], turning[..., 1::2]) if interleaved else turning.chunk(2, -1)
    return torch.cat(
        [x[..., :start], (a * cos - b * sin).to(x.dtype), (b * cos + a * sin).to(x.dtype), x[..., end:]], -1
    )


_LATENT_NORM_EPS = 1e-6  # Moonshot's code does not pass the config's value to these two norms
# Tokens x heads expanded at a time, about 2 GB for K3. A long context goes a few heads at a time.
KEYS_AT_ONCE = 16384 * 96
_OUTPUT_GATE = "sigmoid", None, None


def product_by_head(x: Tensor, matrices: Tensor) -> Tensor:
    """Multiplies [..., heads, inputs] by [heads, inputs, outputs], giving [..., heads, outputs]."""
    if x.dim() > 3:
        return product_by_head(x.flatten(0, -3), matrices).unflatten(0, x.shape[:-2])
    return torch.bmm(x.transpose(0, 1), matrices).transpose(0, 1)


def slots_in_use(context: Context, layout: Documents | Step) -> tuple[Tensor, Tensor]:
    """Gives the latents and the keys as rows, [batch, slots, width], without a pool's or a static cache's free end."""
    used = layout.seen.length if isinstance(layout, Documents) else context.length
    end = int(used.max()) if isinstance(used, Tensor) else used
    return rows_in(context.latents, context.pages)[:, :end], rows_in(context.keys, context.pages)[:, :end]


def causal_mask(tokens: int, latents: Tensor, length: Tensor | None, layout: Documents | Step) -> Tensor:
    """Says which slots each of the new tokens may see, [batch or 1, tokens, slots]. `length` is the context's."""
    slots, device = latents.shape[1], latents.device
    ends = slots if isinstance(layout, Documents) or length is None else length.view(-1, 1)
    sees = torch.arange(slots, device=device) <= (torch.arange(-tokens, 0, device=device) + ends).view(-1, tokens, 1)
    if isinstance(layout, Documents):
        numbers = layout.seen.numbers(device)[:, None, -slots:]
        return sees & (numbers > 0) & (numbers == numbers.mT[:, -tokens:])
    return sees if layout.visible is None else sees & layout.visible[:, None, :slots].to(device)


def mask_of(chosen: Tensor, slots: int) -> Tensor:
    """Turns lists of slots [batch, tokens, count], filled up with -1, into a mask [batch, tokens, slots]."""
    return F.pad(chosen.new_zeros(*chosen.shape[:2], slots), (1, 0)).scatter(2, chosen.long() + 1, 1)[..., 1:].bool()


class LatentAttention(OperatorModule, Divided):
    def __init__(self, config: PreTrainedConfig, layer_idx: int) -> None:
        super().__init__()
        self.layer_idx, self.heads = layer_idx, config.num_attention_heads
        self.rank, self.shared_dim = config.kv_lora_rank, config.qk_rope_head_dim
        self.key_dim, self.value_dim = config.qk_nope_head_dim, config.v_head_dim
        self.scale = config.qk_head_dim**-0.5
        self.low_rank_query, self.gated = config.q_lora_rank is not None, config.mla_use_output_gate

        hidden, heads = config.hidden_size, config.num_attention_heads
        if self.low_rank_query:
            self.q_a_proj = nn.Linear(hidden, config.q_lora_rank, bias=False)
            self.q_a_layernorm = RMSNorm(config.q_lora_rank, _LATENT_NORM_EPS)
            self.q_b_proj = nn.Linear(config.q_lora_rank, heads * config.qk_head_dim, bias=False)
        else:
            self.q_proj = nn.Linear(hidden, heads * config.qk_head_dim, bias=False)
        self.kv_a_proj_with_mqa = nn.Linear(hidden, self.rank + self.shared_dim, bias=False)
        self.kv_a_layernorm = RMSNorm(self.rank, _LATENT_NORM_EPS)
        self.kv_b_proj = nn.Linear(self.rank, heads * (self.key_dim + self.value_dim), bias=False)
        if self.gated:
            self.g_proj = nn.Linear(hidden, heads * self.value_dim, bias=False)
        self.o_proj = nn.Linear(heads * self.value_dim, hidden, bias=False)

    @property
    def own_heads(self) -> int:
        return self.heads // self.ranks.size

    @property
    def input_layers(self) -> tuple[nn.Module, ...]:
        """Gives the layers that read the input: for the query, the keys, and the output's gate if there is one."""
        query = self.q_a_proj if self.low_rank_query else self.q_proj
        return query, self.kv_a_proj_with_mqa, *([self.g_proj] if self.gated else [])

    @property
    def cached(self) -> CachedTokens:
        return CachedTokens((self.rank, self.shared_dim))

    def forward(self, x: Tensor, layout: Documents | Step, cache: Cache | None) -> Tensor:
        """Maps [batch, length, hidden] to this rank's part of the output."""
        _, q, latents, shared_keys, *gate = self._project(x, layout)
        return self._output(self._attend(q, latents, shared_keys, layout, cache), layout, *gate)

    def calls(self) -> Iterator[tuple[str, Form]]:
        yield from self._common_calls()
        yield "mla_decode", self._latent_form()

    def _common_calls(self) -> Iterator[tuple[str, Form]]:
        yield "attention", {"dim": self.key_dim + self.shared_dim, "value_dim": self.value_dim, "causal": True}
        if self.gated:
            yield "glu", {"width": self.own_heads * self.value_dim, "activation": _OUTPUT_GATE}

    def _latent_form(self) -> Form:
        return {"heads": self.own_heads, "rank": self.rank, "dim": self.shared_dim}

    def _project(self, x: Tensor, layout: Documents | Step) -> tuple[Tensor, ...]:
        """Gives the queries' latents, the queries by head, the keys' latents, the shared keys and any gate."""
        q, keys, *gate = layout.project.each(self.ops, x, *self.input_layers)
        query_latents = self.q_a_layernorm(q) if self.low_rank_query else x
        q = layout.project.one(self.ops, query_latents, self.q_b_proj) if self.low_rank_query else q
        latents, shared_keys = keys.split([self.rank, self.shared_dim], -1)
        q = q.unflatten(-1, (-1, self.key_dim + self.shared_dim))
        return query_latents, q, self.kv_a_layernorm(latents), shared_keys, *gate

    def _output(self, out: Tensor, layout: Documents | Step, gate: Tensor | None = None) -> Tensor:
        """Applies any gate and the output projection to `out`, [batch, length, heads, value dim]."""
        out = out.flatten(2) if gate is None else self.ops.glu(gate, out.flatten(2), *_OUTPUT_GATE)
        return layout.project.one(self.ops, out, self.o_proj)

    def _remember(self, latents: Tensor, shared_keys: Tensor, cache: Cache | None) -> Context:
        layer_cache = layer_cache_of(cache, self.layer_idx)
        return Context(latents, shared_keys) if layer_cache is None else layer_cache.append(latents, shared_keys)

    def _attend(
        self, q: Tensor, latents: Tensor, shared_keys: Tensor, layout: Documents | Step, cache: Cache | None
    ) -> Tensor:
        """Caches the new tokens and attends, giving [batch, length, heads, value dim]."""
        context = self._remember(latents, shared_keys, cache)
        if self._is_watched(layout):
            latents, shared_keys = slots_in_use(context, layout)
            sees = causal_mask(q.shape[1], latents, context.length, layout)
            return self._eagerly(q, latents, shared_keys, sees, layout)
        if isinstance(layout, Documents):
            return self._expanded(q, context.latents, context.keys, layout)
        out = self._step(q.squeeze(1), layout, latents, self._over_context, context, layout)
        return out.unsqueeze(1) if q.shape[1] == 1 else out

    def _is_watched(self, layout: Documents | Step) -> bool:
        """Says whether to attend eagerly. Fused attention forms no weights, and would skip a hook on `kv_b_proj`."""
        return layout.attentions is not None or is_hooked(self.kv_b_proj, alone=True)

    def _eagerly(
        self, q: Tensor, latents: Tensor, shared_keys: Tensor, sees: Tensor, layout: Documents | Step
    ) -> Tensor:
        """Attends by forming the weights [batch, heads, tokens, slots]. A token that sees nothing has only zeros."""
        (k, v), (q, q_shared) = self._by_head(self.kv_b_proj(latents)), q.split([self.key_dim, self.shared_dim], -1)
        scores = torch.einsum("bthd,bshd->bhts", q, k) + torch.einsum("bthd,bsd->bhts", q_shared, shared_keys)
        unseen = ~sees.unsqueeze(1)
        scores = (scores.float() * self.scale).masked_fill(unseen, torch.finfo(torch.float32).min)
        weights = scores.softmax(-1).masked_fill(unseen, 0).to(v.dtype)
        if layout.attentions is not None:
            layout.attentions.by_layer[self.layer_idx] = weights
        return torch.einsum("bhts,bshd->bthd", weights, v)

    def _expanded(self, q: Tensor, latents: Tensor, shared_keys: Tensor, documents: Documents) -> Tensor:
        new, seen = documents.new, documents.seen
        q, latents, shared_keys = new.gather(q), seen.gather(latents), seen.gather(shared_keys).unsqueeze(1)

        def attend(q: Tensor, expanded: Tensor) -> Tensor:
            k, v = self._by_head(expanded)
            k = torch.cat([k, shared_keys.expand(-1, k.shape[1], -1)], -1)
            return self.ops.attention(q, k, v, new.cu_seqlens, seen.cu_seqlens, self.scale, True)

        heads = max(1, KEYS_AT_ONCE // max(1, len(latents)))
        if heads >= q.shape[1] or self.training:  # backward would keep every group, and adapters may drop inputs
            return new.scatter(attend(q, self.kv_b_proj(latents)))
        matrices = matrix_of(self.kv_b_proj, latents).split(heads * (self.key_dim + self.value_dim), 1)
        groups = zip(q.split(heads, 1), matrices, strict=True)
        return new.scatter(torch.cat([attend(queries, latents @ matrix) for queries, matrix in groups], 1))

    def _absorbing(self, q: Tensor, expansion: Tensor, attend: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """Attends to the latents themselves: the key projection goes into the query, the value projection after.

        q is [..., heads, dim], and between the two comes `attend(q_latent, q_shared, *arguments)`.
        """
        to_key, to_value = self._by_head(expansion)  # [rank, heads, dim]
        q, q_shared = q.split([self.key_dim, self.shared_dim], -1)
        out = attend(product_by_head(q, to_key.permute(1, 2, 0)), q_shared, *arguments)
        return product_by_head(out, to_value.transpose(0, 1))

    def _step(self, q: Tensor, step: Step, latents: Tensor, attend: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """Runs `_absorbing` for a decoding step, whose new `latents` give the type."""
        return self._absorbing(q, step.project.matrix(self.kv_b_proj, latents), attend, *arguments)

    def _over_context(self, q_latent: Tensor, q_shared: Tensor, context: Context, step: Step) -> Tensor:
        latents, keys, length, pages = context
        visible = context.visible(step.visible)
        return self.ops.mla_decode(q_latent, q_shared, latents, keys, length, visible, self.scale, pages)

    def _by_head(self, expanded: Tensor) -> tuple[Tensor, Tensor]:
        expanded = expanded.unflatten(-1, (-1, self.key_dim + self.value_dim))
        return expanded[..., : self.key_dim], expanded[..., self.key_dim :]


class PositionedAttention(LatentAttention):
    """The relatives' attention, which takes its input and gives its output as their native modules do."""

    def forward(  # type: ignore[override]
        self, hidden_states: Tensor, layout: Documents | Step, cache: Cache | None, positions: tuple[Tensor, ...]
    ) -> tuple[Tensor, Tensor | None]:
        """Gives this rank's part of the output, and the attention weights if they are asked for."""
        out = self._at_positions(hidden_states, layout, cache, *positions)
        return out, None if layout.attentions is None else layout.attentions.by_layer[self.layer_idx]

    def _at_positions(self, x: Tensor, layout: Documents | Step, cache: Cache | None, *positions: Tensor) -> Tensor:
        raise NotImplementedError


class RotaryLatentAttention(PositionedAttention):
    """Latent attention whose keys are cached already rotated, so decoding is the same absorbed product as without."""

    def __init__(self, config: PreTrainedConfig, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        self.scale = yarn_apply_mscale(config.rope_parameters, self.scale)
        self.interleaved = bool(config.rope_interleave)

    def _at_positions(  # type: ignore[override]
        self, x: Tensor, layout: Documents | Step, cache: Cache | None, cos: Tensor, sin: Tensor
    ) -> Tensor:
        """`cos` and `sin` are [batch or 1, length, shared dim / 2]."""
        _, q, latents, shared_keys = self._project(x, layout)
        q = rotate(q, cos, sin, self.key_dim, self.interleaved)
        shared_keys = rotate(shared_keys, cos, sin, 0, self.interleaved)
        return self._output(self._attend(q, latents, shared_keys, layout, cache), layout)
