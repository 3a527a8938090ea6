"""Attention over a sliding window, on torch's fused attention. Time and memory are linear in the length."""

import torch
import torch.nn.functional as F
from torch import Tensor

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
    """[batch, queries, heads, value dim]."""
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
