"""Dots3-Note's latent attention, with a gate on each head: over a whole document, a window, or an indexer's choice."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig

from ...cache.interface import LayerCache
from ...formats.packed_linear import PackedLinear
from ...layers.documents import Documents, Step
from ...layers.mla import LatentAttention, rotate
from ...layers.norms import RMSNorm
from ...layers.sparse_mla import Index, SparseAttention
from ...ops.attention import window_attention
from ...ops.graph_cuts import outside
from ...ops.self_check.cases import Form, product_form


class GatedLatentAttention(LatentAttention):
    def __init__(self, config: PreTrainedConfig, layer_idx: int) -> None:
        """`config` is this layer's own."""
        super().__init__(config, layer_idx)
        self.q_a_layernorm.variance_epsilon = self.kv_a_layernorm.variance_epsilon = config.rms_norm_eps
        self.query_gain = (config.hidden_size / config.q_lora_rank) ** 0.5
        self.latent_gain = (config.hidden_size / self.rank) ** 0.5
        self.k_rope_only_layernorm = RMSNorm(self.shared_dim, config.rms_norm_eps)
        self.g_proj = nn.Linear(config.hidden_size, config.num_attention_heads, bias=False)

    def forward(  # type: ignore[override]
        self, x: Tensor, layout: Documents | Step, cache: Cache | None, cos: Tensor, sin: Tensor
    ) -> Tensor:
        """[batch, length, hidden] to the same. `cos` and `sin` are [batch or 1, length, shared dim / 2]."""
        _, q, latents, shared_keys = self._rotated(x, cos, sin)
        return self._output(self._attend(q, latents, shared_keys, layout, cache), x)

    def calls(self) -> Iterator[tuple[str, Form]]:
        yield "sparse_mla", self._latent_form()
        if type(up := self.kv_b_proj) is PackedLinear and self.ranks == 1:
            yield "packed_linear", product_form(*up.format.operands(up.tensors), False, *up.decoding, True)

    def _rotated(self, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The queries' latents, the queries by head, the keys' latents and the shared keys."""
        query_latents = self.q_a_layernorm(self.q_a_proj(x)) * self.query_gain
        q = self.q_b_proj(query_latents).unflatten(-1, (-1, self.key_dim + self.shared_dim))
        latents, shared_keys = self.kv_a_proj_with_mqa(x).split([self.rank, self.shared_dim], -1)
        latents, shared_keys = self.kv_a_layernorm(latents) * self.latent_gain, self.k_rope_only_layernorm(shared_keys)
        return query_latents, rotate(q, cos, sin, self.key_dim), latents, rotate(shared_keys, cos, sin)

    def _output(self, out: Tensor, x: Tensor) -> Tensor:
        return self.o_proj((out * self.g_proj(x).sigmoid().unsqueeze(-1)).flatten(2))

    def _step(self, q: Tensor, over_cache: Callable[..., Tensor], latents: Tensor, *arguments: Any) -> Tensor:
        """Few rows go through a quantised `kv_b_proj` without expanding it."""
        up, heads = self.kv_b_proj, q.shape[-2]
        if (
            q.dim() < 4
            or type(up) is not PackedLinear
            or next(up.parameters()).is_meta
            or 2 * len(q) * heads > self.rank
        ):
            return super()._step(q, over_cache, latents, *arguments)
        # Each head is a row of both products, and uses only its own part of the matrix.
        own = torch.eye(heads, dtype=q.dtype, device=q.device).unsqueeze(-1)
        rows = (F.pad(q[..., : self.key_dim], (0, self.value_dim)).unsqueeze(-2) * own).view(-1, up.out_features)
        (codes, scales), decoding = up.format.operands(up.tensors), up.decoding
        q_latent = self.ops.packed_linear(rows, codes[None], scales[None], None, *decoding, True).view(*q.shape[:3], -1)
        out = outside(over_cache, q_latent, q[..., self.key_dim :], latents, *arguments)
        return self._by_head(up(out))[1].diagonal(dim1=2, dim2=3).mT


def window_span(layout: Documents | Step, past: int | Tensor, window: int, like: Tensor) -> Tensor:
    """What all of a pass's `WindowAttention` layers need to know about its tokens. `like` is [batch or 1, length].

    For a step, the slots of the window's cache that it sees, [batch or 1, 1, window], or -1 in their place.
    Otherwise the number of each token's document, from the first window on, with 0 for padding: [batch, slots].
    """
    if isinstance(layout, Documents):
        seen = layout.seen
        numbers = torch.arange(1, len(seen.cu_seqlens), dtype=torch.int32).repeat_interleave(
            torch.tensor(seen.cu_seqlens).diff()
        )
        return seen.scatter(numbers.to(like.device))[:, -(window - 1 + layout.new.length) :]
    slots = torch.arange(window, device=like.device).unsqueeze(0)
    first = (past + 1 - window).clamp_min(0) if isinstance(past, Tensor) else max(0, past + 1 - window)
    sees = first + slots <= past
    if layout.visible is not None:
        places = (first + slots[0]).clamp_max(layout.visible.shape[1] - 1)
        sees = sees & layout.visible.to(like.device).index_select(1, places)
    if isinstance(past, Tensor):  # only static caches count on the device, and theirs is a ring
        slots = (first + slots) % window
    return slots.masked_fill(~sees, -1).int().unsqueeze(1)


class WindowAttention(GatedLatentAttention):
    """A token sees the `window` slots that end with its own. Padding takes up slots, as it does in the cache."""

    def __init__(self, config: PreTrainedConfig, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        self.window = config.sliding_window

    def forward(  # type: ignore[override]
        self, x: Tensor, layout: Documents | Step, cache: Cache | None, cos: Tensor, sin: Tensor, span: Tensor
    ) -> Tensor:
        _, q, latents, shared_keys = self._rotated(x, cos, sin)
        if cache is not None and not LayerCache(cache, self.layer_idx).is_sliding:
            raise ValueError("This layer needs a sliding cache: make it with `DynamicCache(config=model.config)`")
        if isinstance(layout, Step):
            return self._output(self._step(q, self._over_window, latents, shared_keys, span, cache), x)
        latents, shared_keys, _ = self._remember(latents, shared_keys, cache)
        k, v = self._by_head(self.kv_b_proj(latents))
        return self._output(window_attention(q, k, shared_keys, v, span, self.window, self.scale), x)

    def _over_window(
        self, q_latent: Tensor, q_shared: Tensor, latents: Tensor, shared_keys: Tensor, span: Tensor, cache: Cache
    ) -> Tensor:
        latents, shared_keys, _ = self._remember(latents, shared_keys, cache)
        chosen = span.expand(len(latents), -1, -1)
        return self.ops.sparse_mla(q_latent, q_shared, latents, shared_keys, chosen, self.scale)


class IndexedAttention(GatedLatentAttention, SparseAttention):  # type: ignore[misc]
    """Its indexer's queries and keys are rotated too."""

    index_norm_eps = 1e-6

    def forward(  # type: ignore[override]
        self, x: Tensor, layout: Documents | Step, cache: Cache | None, cos: Tensor, sin: Tensor
    ) -> Tensor:
        query_latents, *projected = self._rotated(x, cos, sin)
        queries, weights, keys = self.indexer(x, query_latents)
        index = Index(rotate(queries, cos, sin), weights, rotate(keys, cos, sin))
        return self._output(self._attend_sparsely(index, layout, cache, *projected), x)

    def calls(self) -> Iterator[tuple[str, Form]]:
        yield from super().calls()
        yield from SparseAttention.calls(self)
