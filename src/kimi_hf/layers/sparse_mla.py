"""Latent attention in which a token sees only those that an indexer scores highest, as in K3.1 and Dots3-Note."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import Cache, PreTrainedConfig

from ..ops.self_check.cases import Form
from .documents import Documents, Step
from .mla import LatentAttention

# A prompt goes a block of queries at a time, which bounds its scratch memory.
QUERIES_AT_ONCE = 256
INDEX_SCORES_AT_ONCE = 2**26  # queries x keys


class Index(NamedTuple):
    queries: Tensor  # [batch, length, heads, dim]
    weights: Tensor  # [batch, length, heads], float32
    keys: Tensor  # [batch, length, dim]


class Indexer(nn.Module):
    """It only projects. The scores' positive factor changes no choice, and is left out."""

    def __init__(self, config: PreTrainedConfig, eps: float) -> None:
        super().__init__()
        hidden, heads, self.head_dim = config.hidden_size, config.index_n_heads, config.index_head_dim
        self.wq_b = nn.Linear(config.q_lora_rank or hidden, heads * self.head_dim, bias=False)
        self.wk = nn.Linear(hidden, self.head_dim, bias=False)
        self.k_norm = nn.LayerNorm(self.head_dim, eps)
        self.weights_proj = nn.Linear(hidden, heads, bias=False)
        self.requires_grad_(False)

    def train(self, mode: bool = True) -> Self:
        """No gradient passes through a choice. Frozen, neither it nor its adapters leave data parallelism waiting."""
        return super().train(mode).requires_grad_(False)

    @torch.no_grad()
    def forward(self, x: Tensor, query_latents: Tensor) -> Index:
        queries = self.wq_b(query_latents).unflatten(-1, (-1, self.head_dim))
        return Index(queries, self.weights_proj(x).float(), self.k_norm(self.wk(x)))


class SparseAttention(LatentAttention):
    """The indexer's keys are cached after the shared keys, so that they are cropped and reordered with them."""

    index_norm_eps: float | None = None  # by default that of the model's other norms

    def __init__(self, config: PreTrainedConfig, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        self.top_k = config.index_topk
        self.indexer = Indexer(config, self.index_norm_eps or config.rms_norm_eps)

    def forward(self, x: Tensor, layout: Documents | Step, cache: Cache | None) -> Tensor:
        query_latents, *projected = self._project(x)
        return self._output(self._attend_sparsely(self.indexer(x, query_latents), layout, cache, *projected), x)

    def calls(self) -> Iterator[tuple[str, Form]]:
        yield self._dense_call()
        yield "sparse_mla", self._latent_form()
        yield "choose_tokens", {"heads": self.indexer.weights_proj.out_features, "dim": self.indexer.head_dim}

    def _attend_sparsely(
        self,
        index: Index,
        layout: Documents | Step,
        cache: Cache | None,
        q: Tensor,
        latents: Tensor,
        shared_keys: Tensor,
    ) -> Tensor:
        """[batch, length, heads, value dim]."""
        keys = torch.cat([shared_keys, index.keys.to(shared_keys)], -1)
        if isinstance(layout, Step):
            return self._step(q, self._over_best, latents, keys, index.queries, index.weights, layout, cache)

        latents, keys, _ = self._remember(latents, keys, cache)
        shared_keys, index_keys = self._split_keys(keys)
        if all(end - start <= self.top_k for start, end in pairwise(layout.seen.cu_seqlens)):  # all would be chosen
            return self._expanded(q, latents, shared_keys, layout)
        queries = [layout.new.gather(part).unsqueeze(0) for part in (q, index.queries, index.weights)]
        cached = [layout.seen.gather(part).unsqueeze(0) for part in (latents, shared_keys, index_keys)]
        return layout.new.scatter(self._in_blocks(queries, cached, layout)[0])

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
        visible = None if step.visible is None else step.visible[:, : keys.shape[1]].to(keys.device)
        chosen = self.ops.choose_tokens(index_q, index_weights, index_keys, used, visible, self.top_k)
        return self.ops.sparse_mla(q_latent, q_shared, latents, shared_keys, chosen, self.scale)

    def choose(self, blocks: Sequence[Index]) -> Iterator[Tensor]:
        """The slots that each block's queries see, a block at a time."""
        return (self.ops.choose_tokens(*block, None, None, self.top_k) for block in blocks)

    def _in_blocks(self, queries: list[Tensor], cached: list[Tensor], documents: Documents) -> Tensor:
        """All tensors are [1, real tokens, ...]. A block of queries gets the keys of its document up to its last."""
        sizes, key_ranges = [], []
        for (first, last), (start, end) in zip(
            pairwise(documents.new.cu_seqlens), pairwise(documents.seen.cu_seqlens), strict=True
        ):
            size = max(1, min(QUERIES_AT_ONCE, INDEX_SCORES_AT_ONCE // max(1, end - start)))
            for at in range(end - (last - first), end, size):
                sizes.append(min(size, end - at))
                key_ranges.append(slice(start, at + sizes[-1]))
        if not sizes:  # a chunk of nothing but padding
            return queries[0].new_empty(*queries[0].shape[:3], self.value_dim)

        *shared, index_keys = cached
        dtype, shared, outputs = shared[0].dtype, [self._expansion(shared[0]), *shared], []

        def attend(q: Tensor, chosen: Tensor, keys: slice, *shared: Tensor) -> Tensor:
            latents, shared_keys = (x[:, keys].to(dtype) for x in shared[1:])
            return self._absorbing(
                q, shared[0].to(q.dtype), self.ops.sparse_mla, latents, shared_keys, chosen, self.scale
            )

        if trains := torch.is_grad_enabled():  # hundreds of blocks add to these gradients, too many for 16 bits
            shared = [x.float() for x in shared]
        q_blocks, *index_blocks = (x.split(sizes, 1) for x in queries)
        blocks = [Index(q, w, index_keys[:, keys]) for keys, q, w in zip(key_ranges, *index_blocks, strict=True)]
        for keys, q, chosen in zip(key_ranges, q_blocks, self.choose(blocks), strict=True):
            if trains:  # backward would otherwise keep a latent for each head of each query
                outputs.append(
                    checkpoint(attend, q, chosen, keys, *shared, use_reentrant=False, preserve_rng_state=False)
                )
            else:
                outputs.append(attend(q, chosen, keys, *shared))
        return torch.cat(outputs, 1)
