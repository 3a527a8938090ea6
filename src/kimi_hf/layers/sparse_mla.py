"""Latent attention in which a token sees only those that an indexer scores highest, as in K3.1 and Dots3-Note."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import Cache, PreTrainedConfig

from ..cache.pages import CachedTokens, Context
from ..ops.attention import best_slots, index_scores
from ..ops.dispatch import OperatorModule
from ..ops.self_check.cases import Form
from .documents import Documents, Step
from .mla import LatentAttention, causal_mask, mask_of, slots_in_use
from .projections import Projections, matrix_of
from .ranks import all_gather

# A prompt goes a block of queries at a time, which bounds its scratch memory.
QUERIES_AT_ONCE = 256
INDEX_SCORES_AT_ONCE = 2**26  # queries x keys


class Index(NamedTuple):
    queries: Tensor  # [batch, length, heads, dim]
    weights: Tensor  # [batch, length, heads], float32
    keys: Tensor  # [batch, length, dim]


class Indexer(OperatorModule):
    """Makes the indexer's queries, weights and keys. The scores' positive factor changes no choice, and is left out."""

    def __init__(self, config: PreTrainedConfig, eps: float) -> None:
        super().__init__()
        hidden, heads, self.head_dim = config.hidden_size, config.index_n_heads, config.index_head_dim
        self.wq_b = nn.Linear(config.q_lora_rank or hidden, heads * self.head_dim, bias=False)
        self.wk = nn.Linear(hidden, self.head_dim, bias=False)
        self.k_norm = nn.LayerNorm(self.head_dim, eps)
        self.weights_proj = nn.Linear(hidden, heads, bias=False)
        self.requires_grad_(False)

    def train(self, mode: bool = True) -> Self:
        """Freezes the indexer and its adapters. They get no gradients, so data parallelism would wait for them."""
        return super().train(mode).requires_grad_(False)

    @property
    def input_layers(self) -> tuple[nn.Module, ...]:
        return self.wk, self.weights_proj

    @torch.no_grad()
    def forward(self, x: Tensor, query_latents: Tensor, project: Projections) -> Index:
        keys, weights = project.each(self.ops, x, *self.input_layers)
        queries = project.one(self.ops, query_latents, self.wq_b).unflatten(-1, (-1, self.head_dim))
        return Index(queries, weights.float(), self.k_norm(keys))


class SparseAttention(LatentAttention):
    """The indexer's keys are cached after the shared keys, so that they are cropped and reordered with them."""

    index_norm_eps: float | None = None  # by default that of the model's other norms

    def __init__(self, config: PreTrainedConfig, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        self.top_k = config.index_topk
        self.indexer = Indexer(config, self.index_norm_eps or config.rms_norm_eps)

    @property
    def cached(self) -> CachedTokens:
        return CachedTokens((self.rank, self.shared_dim + self.indexer.head_dim))

    def forward(self, x: Tensor, layout: Documents | Step, cache: Cache | None) -> Tensor:
        query_latents, q, latents, shared_keys, *gate = self._project(x, layout)
        index = self.indexer(x, query_latents, layout.project)
        return self._output(self._attend_sparsely(index, layout, cache, q, latents, shared_keys), layout, *gate)

    def calls(self) -> Iterator[tuple[str, Form]]:
        yield from self._common_calls()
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
        """Caches the new tokens and attends to the chosen ones, giving [batch, length, heads, value dim]."""
        context = self._remember(latents, torch.cat([shared_keys, index.keys.to(shared_keys)], -1), cache)
        if self._is_watched(layout):
            latents, keys = slots_in_use(context, layout)
            shared_keys, index_keys = self._split_keys(keys)
            sees = causal_mask(q.shape[1], latents, context.length, layout)
            scores = index_scores(index.queries, index.weights, index_keys, None).masked_fill(~sees, -torch.inf)
            sees = mask_of(best_slots(scores, self.top_k), latents.shape[1])
            return self._eagerly(q, latents, shared_keys, sees, layout)
        if isinstance(layout, Step):
            return self._step(q, layout, latents, self._over_best, context, index, layout)

        latents, (shared_keys, index_keys) = context.latents, self._split_keys(context.keys)
        if all(end - start <= self.top_k for start, end in pairwise(layout.seen.cu_seqlens)):  # all would be chosen
            return self._expanded(q, latents, shared_keys, layout)
        queries = [layout.new.gather(part).unsqueeze(0) for part in (q, index.queries, index.weights)]
        cached = [layout.seen.gather(part).unsqueeze(0) for part in (latents, shared_keys, index_keys)]
        return layout.new.scatter(self._in_blocks(queries, cached, layout)[0])

    def _split_keys(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        return keys[..., : self.shared_dim], keys[..., self.shared_dim :].detach()

    def _over_best(self, q_latent: Tensor, q_shared: Tensor, context: Context, index: Index, step: Step) -> Tensor:
        latents, keys, length, pages = context
        (shared_keys, index_keys), visible = self._split_keys(keys), context.visible(step.visible)
        chosen = self.ops.choose_tokens(index.queries, index.weights, index_keys, length, visible, self.top_k, pages)
        if pages is None:
            return self.ops.sparse_mla(q_latent, q_shared, latents, shared_keys, chosen, self.scale)
        # The whole pool is one row, which all queries read.
        in_pool: Any = [
            x.flatten(0, 1)[None] for x in (q_latent, q_shared, latents, shared_keys, context.places(chosen))
        ]
        in_pool.append(self.scale)
        return self.ops.sparse_mla(*in_pool).view(q_latent.shape)

    def _choose(self, blocks: Sequence[Index]) -> Iterator[Tensor]:
        """Yields the slots that each block's queries see.

        Every rank has the whole indexer, whose scores are most of a long prompt's work. So each takes a block in turn.
        """
        ranks = self.ranks
        for first in range(0, len(blocks), ranks.size):
            group = blocks[first : first + ranks.size]
            own = [self.ops.choose_tokens(*x, None, None, self.top_k, None) for x in group[ranks.rank :][:1]]
            if ranks.size == 1:
                yield from own
                continue
            rows = [block.queries.shape[1] for block in group]
            padded = torch.full((1, max(rows), self.top_k), -1, dtype=torch.int32, device=group[0].keys.device)
            for chosen in own:
                padded[:, : chosen.shape[1], : chosen.shape[2]] = chosen
            all_gather(gathered := padded.new_empty(ranks.size, *padded.shape[1:]), padded, ranks.group)
            yield from (gathered[place : place + 1, :count] for place, count in enumerate(rows))

    def _in_blocks(self, queries: list[Tensor], cached: list[Tensor], documents: Documents) -> Tensor:
        """Attends a block of queries at a time. All tensors are [1, real tokens, ...].

        A block gets the keys of its document, up to the block's last query.
        """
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
        dtype, shared, outputs = shared[0].dtype, [matrix_of(self.kv_b_proj, shared[0]), *shared], []

        def attend(q: Tensor, chosen: Tensor, keys: slice, *shared: Tensor) -> Tensor:
            latents, shared_keys = (x[:, keys].to(dtype) for x in shared[1:])
            return self._absorbing(
                q, shared[0].to(q.dtype), self.ops.sparse_mla, latents, shared_keys, chosen, self.scale
            )

        if trains := torch.is_grad_enabled():  # hundreds of blocks add to these gradients, too many for 16 bits
            shared = [x.float() for x in shared]
        q_blocks, *index_blocks = (x.split(sizes, 1) for x in queries)
        blocks = [Index(q, w, index_keys[:, keys]) for keys, q, w in zip(key_ranges, *index_blocks, strict=True)]
        for keys, q, chosen in zip(key_ranges, q_blocks, self._choose(blocks), strict=True):
            if trains:  # backward would otherwise keep a latent for each head of each query
                outputs.append(
                    checkpoint(attend, q, chosen, keys, *shared, use_reentrant=False, preserve_rng_state=False)
                )
            else:
                outputs.append(attend(q, chosen, keys, *shared))
        return torch.cat(outputs, 1)
