"""Dots3-Note's latent attention, with a gate on each head: over a whole document, a window, or an indexer's choice."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import Cache, PreTrainedConfig
from transformers.models.dots3_note.modeling_dots3_note import Dots3NoteTextIndexer

from ...cache.interface import LayerCache
from ...formats.packed_linear import PackedLinear
from ...layers.documents import Documents, Step, Tokens
from ...layers.mla import LatentAttention, product_by_head, rotate
from ...layers.norms import RMSNorm
from ...ops.attention import window_attention
from ...ops.graph_cuts import outside
from ...ops.self_check.cases import Form, product_form

# A prompt goes a block of queries at a time, which bounds its scratch memory.
_QUERIES_AT_ONCE = 256
_INDEX_SCORES_AT_ONCE = 2**26  # queries x keys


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

    def _absorbing(self, q: Tensor, expansion: Tensor, attend: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """Attention of q [batch, queries, heads, dim] on the latents: `attend(q_latent, q_shared, *arguments)`."""
        to_key, to_value = self._by_head(expansion)  # [rank, heads, dim]
        q_latent = product_by_head(q[..., : self.key_dim], to_key.permute(1, 2, 0))
        return product_by_head(attend(q_latent, q[..., self.key_dim :], *arguments), to_value.transpose(0, 1))

    def _step(self, q: Tensor, over_cache: Callable[..., Tensor], latents: Tensor, *arguments: Any) -> Tensor:
        """`_absorbing` for a token per row. Few rows go through a quantised `kv_b_proj` without expanding it."""
        up, heads, attend = self.kv_b_proj, q.shape[2], partial(outside, over_cache)
        if type(up) is not PackedLinear or next(up.parameters()).is_meta or 2 * len(q) * heads > self.rank:
            return self._absorbing(q, self._expansion(latents), attend, latents, *arguments)
        # Each head is a row of both products, and uses only its own part of the matrix.
        own = torch.eye(heads, dtype=q.dtype, device=q.device).unsqueeze(-1)
        rows = (F.pad(q[..., : self.key_dim], (0, self.value_dim)).unsqueeze(-2) * own).view(-1, up.out_features)
        (codes, scales), decoding = up.format.operands(up.tensors), up.decoding
        q_latent = self.ops.packed_linear(rows, codes[None], scales[None], None, *decoding, True).view(*q.shape[:3], -1)
        out = attend(q_latent, q[..., self.key_dim :], latents, *arguments)
        return self._by_head(up(out))[1].diagonal(dim1=2, dim2=3).mT


def _longest(tokens: Tokens) -> int:
    return max(end - start for start, end in pairwise(tokens.cu_seqlens))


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


class Indexer(Dots3NoteTextIndexer):
    """The native weights. It only projects: the scores are an operator's."""

    def __init__(self, config: PreTrainedConfig, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        self.requires_grad_(False)

    def train(self, mode: bool = True) -> Self:
        """No gradient passes through a choice. Frozen, neither it nor its adapters leave data parallelism waiting."""
        return super().train(mode).requires_grad_(False)

    @torch.no_grad()
    def forward(self, x: Tensor, query_latents: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries [batch, length, heads, dim], their heads' weights, and keys [batch, length, dim].

        The native scores' positive factors change no choice, and are left out.
        """
        q = rotate(self.wq_b(query_latents).unflatten(-1, (-1, self.head_dim)), cos, sin)
        return q, self.weights_proj(x).float(), rotate(self.k_norm(self.wk(x)), cos, sin)


class SparseAttention(GatedLatentAttention):
    """A token sees the `top_k` tokens that the indexer scores highest. Its keys are cached after the shared keys."""

    def __init__(self, config: PreTrainedConfig, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        self.top_k = config.index_topk
        self.indexer = Indexer(config, layer_idx)

    def forward(  # type: ignore[override]
        self, x: Tensor, layout: Documents | Step, cache: Cache | None, cos: Tensor, sin: Tensor
    ) -> Tensor:
        query_latents, q, latents, shared_keys = self._rotated(x, cos, sin)
        index_q, index_weights, index_keys = self.indexer(x, query_latents, cos, sin)
        keys = torch.cat([shared_keys, index_keys.to(shared_keys)], -1)
        if isinstance(layout, Step):
            out = self._step(q, self._over_best, latents, keys, index_q, index_weights, layout, cache)
            return self._output(out, x)

        latents, keys, _ = self._remember(latents, keys, cache)
        shared_keys, index_keys = self._split_keys(keys)
        if _longest(layout.seen) <= self.top_k:  # every token would be chosen
            out = self._expanded(q, latents, shared_keys, layout)
        else:
            queries = [layout.new.gather(part).unsqueeze(0) for part in (q, index_q, index_weights)]
            cached = [layout.seen.gather(part).unsqueeze(0) for part in (latents, shared_keys, index_keys)]
            out = layout.new.scatter(self._in_blocks(queries, cached, layout)[0])
        return self._output(out, x)

    def calls(self) -> Iterator[tuple[str, Form]]:
        yield from super().calls()
        yield "attention", {"dim": self.key_dim + self.shared_dim, "value_dim": self.value_dim, "causal": True}
        yield "index_scores", {"heads": self.indexer.weights_proj.out_features, "dim": self.indexer.head_dim}

    def _split_keys(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        return keys[..., : self.shared_dim], keys[..., self.shared_dim :].detach()

    def _over_best(
        self,
        q_latent: Tensor,
        q_shared: Tensor,
        latents: Tensor,
        keys: Tensor,
        index_q: Tensor,
        index_weights: Tensor,
        step: Step,
        cache: Cache,
    ) -> Tensor:
        latents, keys, used = self._remember(latents, keys, cache)
        shared_keys, index_keys = self._split_keys(keys)
        scores = self.ops.index_scores(index_q, index_weights, index_keys, used)
        if step.visible is not None:
            scores = scores.masked_fill(~step.visible[:, None, : keys.shape[1]].to(keys.device), -torch.inf)
        return self.ops.sparse_mla(q_latent, q_shared, latents, shared_keys, self._best(scores), self.scale)

    def _best(self, scores: Tensor) -> Tensor:
        best, slots = scores.topk(min(self.top_k, scores.shape[-1]), sorted=False)
        return slots.int().masked_fill(best == -torch.inf, -1)

    def _in_blocks(self, queries: list[Tensor], cached: list[Tensor], documents: Documents) -> Tensor:
        """All tensors are [1, real tokens, ...]. A block of queries gets the keys of its document up to its last."""
        sizes, key_ranges = [], []
        for (first, last), (start, end) in zip(
            pairwise(documents.new.cu_seqlens), pairwise(documents.seen.cu_seqlens), strict=True
        ):
            size = max(1, min(_QUERIES_AT_ONCE, _INDEX_SCORES_AT_ONCE // max(1, end - start)))
            for at in range(end - (last - first), end, size):
                sizes.append(min(size, end - at))
                key_ranges.append(slice(start, at + sizes[-1]))
        if not sizes:  # a chunk of nothing but padding
            return queries[0].new_empty(*queries[0].shape[:3], self.value_dim)

        expansion, outputs = self._expansion(cached[0]), []
        for keys, q, index_q, index_weights in zip(key_ranges, *(x.split(sizes, 1) for x in queries), strict=True):
            latents, shared_keys, index_keys = (x[:, keys] for x in cached)
            chosen = self._best(self.ops.index_scores(index_q, index_weights, index_keys, None))
            arguments = q, expansion, self.ops.sparse_mla, latents, shared_keys, chosen, self.scale
            if torch.is_grad_enabled():  # backward would otherwise keep each query's copy of its latents
                outputs.append(checkpoint(self._absorbing, *arguments, use_reentrant=False, preserve_rng_state=False))
            else:
                outputs.append(self._absorbing(*arguments))
        return torch.cat(outputs, 1)
