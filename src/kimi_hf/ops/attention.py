"""Attention: over documents, over a latent cache, over an indexer's choice of tokens, and over a window."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from itertools import groupby, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

from ..upstream.torch_internals import cudnn_attention

# cuDNN compiles a plan for each new shape, which takes a seventh of a second. Less work than this does not repay it.
_FEWEST_FOR_CUDNN = 2**31  # heads x queries x keys
_FEWEST_FOR_TWO_PARTS = 2**27  # queries x keys
_SHORT = 4096  # tokens of a document whose call would cost more than its work
_switching = threading.Lock()


def attention(
    q: Tensor,  # [queries, heads, dim]
    k: Tensor,  # [keys, heads, dim]
    v: Tensor,  # [keys, heads, value dim]
    cu_seqlens_q: list[int],
    cu_seqlens_k: list[int],
    scale: float,
    causal: bool,
) -> Tensor:
    """Attends within each document, giving [queries, heads, value dim]. Causal queries are the last of their keys."""
    sizes = [(b - a, d - c) for (a, b), (c, d) in zip(pairwise(cu_seqlens_q), pairwise(cu_seqlens_k), strict=True)]
    if causal and cu_seqlens_q == cu_seqlens_k and _are_many_and_short(sizes):
        sources, places, filled = _filled_up(tuple(cu_seqlens_q), q.device)
        q, k, v = (x.index_select(0, sources) for x in (q, k, v))
        return attention(q, k, v, filled, filled, scale, causal).index_select(0, places)
    large = all(q.shape[1] * queries * keys >= _FEWEST_FOR_CUDNN for queries, keys in sizes)
    value_dim, narrow = v.shape[-1], large and _takes_narrow_values(q, v)
    if narrow and causal and _is_later_chunk(q, k, v, cu_seqlens_q):
        return _in_two_parts(q, k, v, scale)
    # Fused attention wants one head size, and a multiple of 8. Otherwise torch forms the whole score matrix.
    dim = -(-max(q.shape[-1], value_dim) // 8) * 8
    if not (narrow and cu_seqlens_q == cu_seqlens_k):
        q, k, v = (x if x.shape[-1] == dim else F.pad(x, (0, dim - x.shape[-1])) for x in (q, k, v))

    # Neighbouring documents of one size go as a batch.
    runs = [(len(list(run)), queries, keys) for (queries, keys), run in groupby(sizes)]
    q_runs = q.split([count * queries for count, queries, _ in runs])
    k_runs, v_runs = (x.split([count * keys for count, _, keys in runs]) for x in (k, v))
    outputs = []
    for (count, queries, _), *run in zip(runs, q_runs, k_runs, v_runs, strict=True):
        out = run[0]
        if queries:
            q, k, v = (x.unflatten(0, (count, -1)).transpose(1, 2) for x in run)
            with nullcontext() if large or not q.is_cuda or torch.compiler.is_compiling() else _without_cudnn():
                out = _fused(q, k, v, scale, causal).transpose(1, 2).flatten(0, 1)
        outputs.append(out[..., :value_dim])
    return torch.cat(outputs)


def _size_class(length: int) -> int:
    """Rounds a short document's length up, by a quarter at most."""
    step = 1 << max(0, length.bit_length() - 3)
    return length + -length % step if length < _SHORT else length


def _are_many_and_short(sizes: list[tuple[int, int]]) -> bool:
    """Says whether filling the documents up to a few sizes saves most of the calls."""
    runs = [length for (length, _), _ in groupby(sizes)]
    return len(runs) > 4 and len(runs) > 2 * len(set(map(_size_class, runs))) and not torch.compiler.is_compiling()


@lru_cache(maxsize=8)
def _filled_up(cu_seqlens: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor, list[int]]:
    """Sorts documents by size, and repeats each one's last token up to its class. No causal query sees the repeats.

    Gives each new token's source, each old token's place, and the new offsets.
    """
    with torch.inference_mode(False), torch.device("cpu"):  # all layers share them, and so may a later training step
        starts, lengths = torch.tensor(cu_seqlens[:-1]), torch.tensor(cu_seqlens).diff()
        sizes, order = torch.tensor([*map(_size_class, lengths.tolist())]).sort(stable=True)
        offsets, documents = F.pad(sizes.cumsum(0), (1, 0)), order.repeat_interleave(sizes)
        within = torch.arange(len(documents)) - offsets[:-1].repeat_interleave(sizes)
        sources, real = starts[documents] + within.minimum(lengths[documents] - 1), within < lengths[documents]
        places = real.nonzero().flatten()[sources[real].argsort()]
        return sources.to(device), places.to(device), offsets.tolist()


@contextmanager
def _without_cudnn() -> Iterator[None]:
    with _switching:
        enabled = torch.backends.cuda.cudnn_sdp_enabled()
        torch.backends.cuda.enable_cudnn_sdp(False)
        try:
            yield
        finally:
            torch.backends.cuda.enable_cudnn_sdp(enabled)


def _takes_narrow_values(q: Tensor, v: Tensor) -> bool:
    """Says whether the values need no padding. On Hopper torch prefers cuDNN, which takes MLA's head sizes."""
    if not q.is_cuda or q.dtype == torch.float32 or (q.shape[-1], v.shape[-1]) != (192, 128):
        return False
    return torch.cuda.get_device_capability(q.device)[0] == 9


def _is_later_chunk(q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: list[int]) -> bool:
    """Says whether this is a later prefill chunk of one document, large enough to repay cuDNN's plan for its shape."""
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
    large = len(q) < len(k) and len(q) * len(k) >= _FEWEST_FOR_TWO_PARTS
    return large and len(cu_seqlens_q) == 2 and not trains and torch.backends.cuda.cudnn_sdp_enabled()


def _in_two_parts(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Attends to the earlier keys and to the queries' own apart, and merges the results.

    torch gives cuDNN no causal call that has more keys than queries.
    """
    sizes, (q, k, v) = [len(k) - len(q), len(q)], (x.unsqueeze(0).transpose(1, 2) for x in (q, k, v))
    (out, earlier), (own_out, own) = (
        cudnn_attention(q, *part, scale)
        for part in zip(k.split(sizes, 2), v.split(sizes, 2), (False, True), strict=True)
    )
    out.mul_((earlier - own).sigmoid()).addcmul_(own_out, (own - earlier).sigmoid())
    return out[0].transpose(0, 1)


def _fused(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool) -> Tensor:
    queries, keys = q.shape[2], k.shape[2]
    if not causal or queries == keys:
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale)
    if q.is_cuda:
        marker = causal_lower_right(0, 0)  # given the sizes, it would reserve queries x keys of host memory
        marker.seq_len_q, marker.seq_len_kv = queries, keys
        return F.scaled_dot_product_attention(q, k, v, marker, scale=scale)
    # With the queries reversed, the mask depends on row + column alone, so it is a view of one vector.
    diagonals = torch.cat([q.new_zeros(keys), q.new_full((queries - 1,), -torch.inf)])
    mask = diagonals.as_strided((queries, keys), (1, 1))
    return F.scaled_dot_product_attention(q.flip(2), k, v, mask, scale=scale).flip(2)


def rows_in(pool: Tensor, pages: Tensor | None) -> Tensor:
    """Gathers each row's pages from a pool [pages, slots of a page, dim] into [batch, slots, dim]."""
    return pool if pages is None else pool.index_select(0, pages.flatten()).view(len(pages), -1, pool.shape[2])


def _ends(length: Tensor | None, slots: int, tokens: int, device: torch.device) -> Tensor:
    """Counts the slots that each of the last `tokens` in use sees, its own included: [batch or 1, tokens, 1]."""
    return (torch.arange(1 - tokens, 1, device=device) + (slots if length is None else length.view(-1, 1))).view(
        -1, tokens, 1
    )


def mla_decode(
    q_latent: Tensor,  # [batch, heads, rank], the query with the key projection folded in
    q_shared: Tensor,  # [batch, heads, shared dim]
    latents: Tensor,  # [batch, slots, rank], both keys and values
    shared_keys: Tensor,  # [batch, slots, shared dim]
    length: Tensor | None,  # scalar or [batch], the slots in use; None is all
    visible: Tensor | None,  # [batch, slots], false for padding
    scale: float,
    pages: Tensor | None,  # int32 [batch, pages]; with it, the latents and the shared keys are pools of pages
) -> Tensor:
    """Gives one token's attention over the latent cache, [batch, heads, rank]. A row that sees nothing gets zeros.

    For a block, the queries and the result have an axis of tokens after the batch. Those tokens are the last slots in
    use, and none sees a later one.
    """
    latents, shared_keys = rows_in(latents, pages), rows_in(shared_keys, pages)
    slots, heads, device = latents.shape[1], q_latent.shape[-2], latents.device
    queries, shared_queries = q_latent.flatten(1, -2).float(), q_shared.flatten(1, -2).float()
    scores = (queries @ latents.float().mT + shared_queries @ shared_keys.float().mT) * scale
    scores = scores.unflatten(1, (-1, heads))  # [batch, tokens, heads, slots]
    seen = torch.arange(slots, device=device) < _ends(length, slots, scores.shape[1], device)
    hidden = ~(seen if visible is None else seen & visible.unsqueeze(1)).unsqueeze(-2)
    shares = scores.masked_fill(hidden, torch.finfo(scores.dtype).min).softmax(-1).masked_fill(hidden, 0)
    return (shares.flatten(1, 2) @ latents.float()).to(q_latent.dtype).view(q_latent.shape)


_PRODUCTS_AT_ONCE = 2**26  # queries x heads x keys, in float32


def index_scores(
    q: Tensor,  # [batch, queries, heads, dim]
    weights: Tensor,  # [batch, queries, heads], float32
    keys: Tensor,  # [batch, slots, dim], shared by the heads
    length: Tensor | None,  # scalar or [batch], the slots in use; None is all. The queries are the last of them.
) -> Tensor:
    """Gives the weighted sum over heads of relu(q . key): float32 [batch, queries, slots], -inf for later slots."""
    queries, slots = q.shape[1], keys.shape[1]
    rows, weights = q.float().flatten(1, 2), weights.unsqueeze(2)
    scores = [
        (weights @ (rows @ part.float().mT).relu().unflatten(1, q.shape[1:3])).squeeze(2)
        for part in keys.split(max(1, _PRODUCTS_AT_ONCE // weights.numel()), 1)
    ]
    future = torch.arange(slots, device=q.device) >= _ends(length, slots, queries, q.device)
    return torch.cat(scores, -1).masked_fill(future, -torch.inf)


def best_slots(scores: Tensor, count: int) -> Tensor:
    """Gives the places of the highest scores that are not -inf, filled up with -1. Of equal scores, the first win.

    `topk` alone breaks ties by a row's length, so a cached and a fresh run would choose differently.
    """
    count, places = min(count, scores.shape[-1]), torch.arange(scores.shape[-1], device=scores.device).float()
    lowest = scores.topk(count, sorted=False).values.amin(-1, keepdim=True)
    ranks = torch.where(scores == lowest, -places, -torch.inf).masked_fill_(scores > lowest, 1)
    chosen = ranks.topk(count, sorted=False).indices
    return chosen.int().masked_fill_(scores.gather(-1, chosen) == -torch.inf, -1)


def choose_tokens(
    q: Tensor,  # as for `index_scores`, like the next three
    weights: Tensor,
    keys: Tensor,
    length: Tensor | None,
    visible: Tensor | None,  # [batch, slots], false for padding
    count: int,
    pages: Tensor | None,  # as for `mla_decode`. The choices count a row's own slots.
) -> Tensor:
    """Gives the highest-scoring slots, int32 [batch, queries, count or slots], in any order and filled up with -1."""
    scores = index_scores(q, weights, rows_in(keys, pages), length)
    if visible is not None:
        scores = scores.masked_fill(~visible.unsqueeze(1), -torch.inf)
    return best_slots(scores, count)


def sparse_mla(
    q_latent: Tensor,  # [batch, queries, heads, rank], the query with the key projection folded in
    q_shared: Tensor,  # [batch, queries, heads, shared dim]
    latents: Tensor,  # [batch, slots, rank], both keys and values
    shared_keys: Tensor,  # [batch, slots, shared dim]
    chosen: Tensor,  # [batch, queries, count], int32: the slots that each query sees, filled up with -1
    scale: float,
) -> Tensor:
    """Attends to the chosen latents alone, giving [batch, queries, heads, rank]. A query with none gets zeros."""
    rows, slots = torch.arange(len(chosen), device=chosen.device).view(-1, 1, 1), chosen.clamp_min(0).long()
    latents, shared_keys = latents[rows, slots].float(), shared_keys[rows, slots].float()  # [batch, queries, count, .]
    scores = (q_latent.float() @ latents.mT + q_shared.float() @ shared_keys.mT) * scale
    absent = (chosen < 0).unsqueeze(2)
    shares = scores.masked_fill(absent, torch.finfo(scores.dtype).min).softmax(-1).masked_fill(absent, 0)
    return (shares @ latents).to(q_latent.dtype)


_QUERIES_AT_ONCE = 512


def window_attention(
    q: Tensor,  # [batch, queries, heads, dim + shared dim], of the last of the slots
    k: Tensor,  # [batch, slots, heads, dim]
    shared_keys: Tensor,  # [batch, slots, shared dim], the rest of each head's key
    v: Tensor,  # [batch, slots, heads, value dim]
    documents: Tensor,  # [batch, slots], equal where tokens may see each other
    window: int,  # counts the query's own slot
    scale: float,
) -> Tensor:
    """Attends within a sliding window, giving [batch, queries, heads, value dim]."""
    dim, end, outputs = -(-max(q.shape[-1], v.shape[-1]) // 8) * 8, k.shape[1] - q.shape[1], []
    for block in q.split(_QUERIES_AT_ONCE, 1):
        start, end = end, end + block.shape[1]
        seen = slice(max(0, start + 1 - window), end)
        ages = torch.arange(start, end, device=q.device).unsqueeze(1) - torch.arange(seen.start, end, device=q.device)
        mask = (ages >= 0) & (ages < window) & (documents[:, start:end, None] == documents[:, None, seen])
        keys = torch.cat([k[:, seen], shared_keys[:, seen, None].expand(-1, -1, k.shape[2], -1)], -1)
        # Fused attention wants one head size, and a multiple of 8.
        parts = block, keys, v[:, seen]
        block, keys, values = (F.pad(x.to(q.dtype), (0, dim - x.shape[-1])).transpose(1, 2) for x in parts)
        out = F.scaled_dot_product_attention(block, keys, values, mask.unsqueeze(1), scale=scale)
        outputs.append(out.transpose(1, 2)[..., : v.shape[-1]])
    return torch.cat(outputs, 1)
