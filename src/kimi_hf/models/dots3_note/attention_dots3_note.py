"""Dots3-Note's latent attention, with a gate on each head: over a whole document, a window, or an indexer's choice."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig

from ...cache.interface import layer_cache_of
from ...cache.pages import CachedTokens, ring_size
from ...formats.packed_linear import PackedLinear
from ...layers.documents import Documents, Step
from ...layers.mla import PositionedAttention, causal_mask, mask_of, rotate
from ...layers.norms import RMSNorm
from ...layers.sparse_mla import Index, SparseAttention
from ...ops.attention import window_attention
from ...ops.self_check.cases import Form, product_form


class GatedLatentAttention(PositionedAttention):
    def __init__(self, config: PreTrainedConfig, layer_idx: int) -> None:
        """`config` is this layer's own."""
        super().__init__(config, layer_idx)
        self.q_a_layernorm.variance_epsilon = self.kv_a_layernorm.variance_epsilon = config.rms_norm_eps
        self.query_gain = (config.hidden_size / config.q_lora_rank) ** 0.5
        self.latent_gain = (config.hidden_size / self.rank) ** 0.5
        self.k_rope_only_layernorm = RMSNorm(self.shared_dim, config.rms_norm_eps)
        self.g_proj = nn.Linear(config.hidden_size, config.num_attention_heads, bias=False)

    @property
    def input_layers(self) -> tuple[nn.Module, ...]:
        return self.q_a_proj, self.kv_a_proj_with_mqa, self.g_proj

    def _at_positions(  # type: ignore[override]
        self, x: Tensor, layout: Documents | Step, cache: Cache | None, cos: Tensor, sin: Tensor
    ) -> Tensor:
        """`cos` and `sin` are [batch or 1, length, shared dim / 2]."""
        _, q, latents, shared_keys, gate = self._rotated(x, layout, cos, sin)
        return self._output(self._attend(q, latents, shared_keys, layout, cache), layout, gate)

    def calls(self) -> Iterator[tuple[str, Form]]:
        yield "sparse_mla", self._latent_form()
        if type(up := self.kv_b_proj) is PackedLinear and up.holds_its_part:
            yield "packed_linear", product_form(*up.format.operands(up.tensors), False, *up.decoding, True)

    def _rotated(self, x: Tensor, layout: Documents | Step, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        """Gives the queries' latents, the queries by head, the keys' latents, the shared keys and the gate."""
        q, keys, gate = layout.project.each(self.ops, x, *self.input_layers)
        query_latents = self.q_a_layernorm(q) * self.query_gain
        q = layout.project.one(self.ops, query_latents, self.q_b_proj).unflatten(
            -1, (-1, self.key_dim + self.shared_dim)
        )
        latents, shared_keys = keys.split([self.rank, self.shared_dim], -1)
        latents, shared_keys = self.kv_a_layernorm(latents) * self.latent_gain, self.k_rope_only_layernorm(shared_keys)
        return query_latents, rotate(q, cos, sin, self.key_dim), latents, rotate(shared_keys, cos, sin), gate

    def _output(self, out: Tensor, layout: Documents | Step, gate: Any = None) -> Tensor:
        return super()._output(out * gate.sigmoid().unsqueeze(-1), layout)

    def _step(self, q: Tensor, step: Step, latents: Tensor, attend: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """Runs a decoding step, in which a few rows go through a quantised `kv_b_proj` without expanding it."""
        up: Any = self.kv_b_proj
        heads = q.shape[-2]
        packed = type(up) is PackedLinear and up.holds_its_part and not next(up.parameters()).is_meta
        if q.dim() < 4 or not packed or 2 * q.shape[:3].numel() > self.rank:
            return super()._step(q, step, latents, attend, *arguments)
        # Each head is a row of both products, and uses only its own part of the matrix.
        own = torch.eye(heads, dtype=q.dtype, device=q.device).unsqueeze(-1)
        rows = (F.pad(q[..., : self.key_dim], (0, self.value_dim)).unsqueeze(-2) * own).flatten(-2).flatten(0, -2)
        (codes, scales), decoding = up.format.operands(up.tensors), up.decoding
        q_latent = self.ops.packed_linear(rows, codes[None], scales[None], None, *decoding, True).view(*q.shape[:3], -1)
        out = attend(q_latent, q[..., self.key_dim :], *arguments)
        return self._by_head(up(out))[1].diagonal(dim1=2, dim2=3).mT


def window_span(layout: Documents | Step, past: int | Tensor, window: int, like: Tensor) -> Tensor:
    """Gives what all of a pass's `WindowAttention` layers need to know about its tokens.

    `like` is [batch or 1, length].

    For a step, the result has the slots of the window's cache that each token sees, [batch or 1, length, window], or
    -1. Otherwise it has the number of each token's document, from the first window on, with 0 for padding: [batch,
    slots].
    """
    if isinstance(layout, Documents):
        return layout.seen.numbers(like.device)[:, -(window - 1 + layout.new.length) :]
    own = torch.arange(like.shape[1], device=like.device).unsqueeze(0) + past  # each row may have its own
    own = own.unsqueeze(2)
    places = (own + 1 - window).clamp_min(0) + torch.arange(window, device=like.device)
    sees = places <= own
    if (visible := layout.visible) is not None:
        listed = places.clamp_max(visible.shape[1] - 1).flatten()
        sees = sees & visible.to(like.device).index_select(1, listed).unflatten(1, places.shape[1:])
    if layout.paged or isinstance(past, Tensor):  # only static caches count on the device, and theirs is a ring too
        slots = places % (ring_size(window) if layout.paged else window)
    else:
        slots = places - max(0, past + 1 - window)
    return torch.where(sees, slots, -1).int()


class WindowAttention(GatedLatentAttention):
    """A token sees the `window` slots that end with its own. Padding takes up slots, as it does in the cache."""

    def __init__(self, config: PreTrainedConfig, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        self.window = config.sliding_window

    @property
    def cached(self) -> CachedTokens:
        return CachedTokens((self.rank, self.shared_dim), self.window)

    def _at_positions(  # type: ignore[override]
        self, x: Tensor, layout: Documents | Step, cache: Cache | None, cos: Tensor, sin: Tensor, span: Tensor
    ) -> Tensor:
        _, q, latents, shared_keys, gate = self._rotated(x, layout, cos, sin)
        if (layer_cache := layer_cache_of(cache, self.layer_idx)) is not None and not layer_cache.is_sliding:
            raise ValueError("This layer needs a sliding cache: make it with `DynamicCache(config=model.config)`")
        held, keys, *_ = self._remember(latents, shared_keys, cache)
        if self._is_watched(layout):
            out = self._eagerly(q, held, keys, self._window_mask(q.shape[1], held, span, layout), layout)
        elif isinstance(layout, Step):
            out = self._step(
                q, layout, latents, self.ops.sparse_mla, held, keys, span.expand(len(q), -1, -1), self.scale
            )
        else:
            k, v = self._by_head(self.kv_b_proj(held))
            out = window_attention(q, k, keys, v, span, self.window, self.scale)
        return self._output(out, layout, gate)

    def _window_mask(self, tokens: int, held: Tensor, span: Tensor, layout: Documents | Step) -> Tensor:
        if isinstance(layout, Step):
            return mask_of(span, held.shape[1])
        return causal_mask(tokens, held, None, layout).triu(held.shape[1] - tokens + 1 - self.window)


class IndexedAttention(GatedLatentAttention, SparseAttention):  # type: ignore[misc]
    """Sparse attention in which the indexer's queries and keys are rotated too."""

    index_norm_eps = 1e-6

    def _at_positions(  # type: ignore[override]
        self, x: Tensor, layout: Documents | Step, cache: Cache | None, cos: Tensor, sin: Tensor
    ) -> Tensor:
        query_latents, *projected, gate = self._rotated(x, layout, cos, sin)
        queries, weights, keys = self.indexer(x, query_latents, layout.project)
        index = Index(rotate(queries, cos, sin), weights, rotate(keys, cos, sin))
        return self._output(self._attend_sparsely(index, layout, cache, *projected), layout, gate)

    def calls(self) -> Iterator[tuple[str, Form]]:
        yield from super().calls()
        yield from SparseAttention.calls(self)
