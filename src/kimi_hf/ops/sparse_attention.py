"""Attention over a few chosen tokens, and the cheap scores by which they are chosen."""

import torch
from torch import Tensor

_PRODUCTS_AT_ONCE = 2**26  # queries x heads x keys, in float32


def index_scores(
    q: Tensor,  # [batch, queries, heads, dim]
    weights: Tensor,  # [batch, queries, heads], float32
    keys: Tensor,  # [batch, slots, dim], shared by the heads
    length: Tensor | None,  # scalar, the slots in use; None is all. The queries are the last of them.
) -> Tensor:
    """The weighted sum over heads of relu(q . key), float32 [batch, queries, slots]; -inf for a query's future."""
    queries, slots = q.shape[1], keys.shape[1]
    rows, weights = q.float().flatten(1, 2), weights.unsqueeze(2)
    scores = [
        (weights @ (rows @ part.float().mT).relu().unflatten(1, q.shape[1:3])).squeeze(2)
        for part in keys.split(max(1, _PRODUCTS_AT_ONCE // weights.numel()), 1)
    ]
    own = torch.arange(-queries, 0, device=q.device) + (slots if length is None else length)
    return torch.cat(scores, -1).masked_fill(torch.arange(slots, device=q.device) > own.unsqueeze(1), -torch.inf)


def sparse_mla(
    q_latent: Tensor,  # [batch, queries, heads, rank], the query with the key projection folded in
    q_shared: Tensor,  # [batch, queries, heads, shared dim]
    latents: Tensor,  # [batch, slots, rank], both keys and values
    shared_keys: Tensor,  # [batch, slots, shared dim]
    chosen: Tensor,  # [batch, queries, count], int32: the slots that each query sees, filled up with -1
    scale: float,
) -> Tensor:
    """Attention over the chosen latents alone, [batch, queries, heads, rank]. A query that sees none gives zeros."""
    rows, slots = torch.arange(len(chosen), device=chosen.device).view(-1, 1, 1), chosen.clamp_min(0).long()
    latents, shared_keys = latents[rows, slots].float(), shared_keys[rows, slots].float()  # [batch, queries, count, .]
    scores = (q_latent.float() @ latents.mT + q_shared.float() @ shared_keys.mT) * scale
    absent = (chosen < 0).unsqueeze(2)
    shares = scores.masked_fill(absent, torch.finfo(scores.dtype).min).softmax(-1).masked_fill(absent, 0)
    return (shares @ latents).to(q_latent.dtype)
