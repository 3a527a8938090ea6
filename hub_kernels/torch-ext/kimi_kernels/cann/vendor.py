"""Kernels built on torch_npu's own operators.

Those operators do not refuse every call that is outside their documented limits, so the limits are checked here.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from ..common.launch import block_for, cdiv, on_its_device, require
from ..reference.ops.attention import rows_in
from .target import float32_product
from .vendor_experts import int4_experts, mxfp4_experts, sort_rows, sum_rows
from .vendor_products import grouped_linear, packed_linear, quantized_linear

__all__ = [
    "attention",
    "choose_tokens",
    "grouped_linear",
    "int4_experts",
    "mla_decode",
    "mxfp4_experts",
    "packed_linear",
    "quantized_linear",
    "rms_norm",
    "route",
    "sort_rows",
    "sum_rows",
]

_HALVES = (torch.float16, torch.bfloat16)
_FLOATS = (*_HALVES, torch.float32)
_MAX_DOCUMENTS = 1024  # in one call of npu_fusion_attention
_PAGE = 128  # slots in a block of a paged cache


def _require_one_type(types: tuple[torch.dtype, ...], *tensors: Tensor) -> None:
    dtype = tensors[0].dtype
    if dtype not in types or any(x.dtype != dtype for x in tensors):
        raise NotImplementedError(f"the kernel needs inputs of one type, among {types}")


@on_its_device
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    _require_one_type(_FLOATS, x, weight)
    return torch.ops.npu.npu_rms_norm(x.reshape(-1, x.shape[-1]), weight, eps)[0].view(x.shape)


@on_its_device
def route(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    top_k: int,
    groups: int,
    top_groups: int,
    softmax: bool,
    renormalize: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    if top_groups >= groups:
        groups = top_groups = 1
    size = len(weight) // groups
    require(size > 2 and top_k <= size * top_groups, "groups of over two experts, and no more choices than they hold")
    require(cdiv(size, 32) * 32 * groups <= 2048, "at most 2,048 experts, with each group rounded up to 32")
    logits = float32_product(x, weight.T)
    its_own = renormalize and top_k > 1 and not softmax  # the one formula that the operator's weights follow
    weights, experts, scores = torch.ops.npu.npu_moe_gating_top_k(
        logits,
        top_k,
        bias=bias.float(),
        k_group=top_groups,
        group_count=groups,
        group_select_mode=1,  # a group is worth the sum of its two best
        norm_type=0 if softmax else 1,
        out_flag=not its_own,
        routed_scaling_factor=scale,
    )
    if its_own:
        return logits, experts, weights
    weights = scores.gather(-1, experts.long())
    if renormalize and top_k > 1:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return logits, experts, weights * scale


@on_its_device
def attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: list[int], cu_seqlens_k: list[int], scale: float, causal: bool
) -> Tensor:
    _require_one_type(_FLOATS, q, k, v)
    heads, value_dim = v.shape[1:]
    dim = max(q.shape[-1], value_dim)  # values may be narrower than keys, but not wider
    require(heads <= 256 and dim <= 768, "at most 256 heads of at most 768")
    calls = list(_calls(cu_seqlens_q, cu_seqlens_k))
    require(all(max(q_at[-1] - q_at[0], k_at[-1] - k_at[0]) <= 2**20 for q_at, k_at in calls), "at most 2^20 tokens")

    q, k, v = _padded(q, -1, dim), _padded(k, -1, dim), v.contiguous()
    outputs = [
        torch.ops.npu.npu_fusion_attention(
            q[q_at[0] : q_at[-1]],
            k[k_at[0] : k_at[-1]],
            v[k_at[0] : k_at[-1]],
            heads,
            "TND",
            atten_mask=_causal_pattern(q.device) if causal else None,
            scale=scale,
            actual_seq_qlen=[end - q_at[0] for end in q_at[1:]],
            actual_seq_kvlen=[end - k_at[0] for end in k_at[1:]],
            sparse_mode=3 if causal else 0,  # 3 aligns the last query with the last key
        )[0]
        for q_at, k_at in calls
    ]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _calls(cu_seqlens_q: list[int], cu_seqlens_k: list[int]) -> Iterator[tuple[list[int], list[int]]]:
    """Yields the bounds of each run of documents that one call takes. Documents with no queries are left out."""
    first, documents = 0, len(cu_seqlens_q) - 1
    for end in range(documents + 1):
        gap = end == documents or cu_seqlens_q[end] == cu_seqlens_q[end + 1]
        if gap or end - first == _MAX_DOCUMENTS:
            if end > first:
                yield cu_seqlens_q[first : end + 1], cu_seqlens_k[first : end + 1]
            first = end + 1 if gap else end


@cache
def _causal_pattern(device: torch.device) -> Tensor:
    """Gives the fixed mask that stands for causal attention at any length. True is hidden."""
    return torch.ones(2048, 2048, dtype=torch.bool, device=device).triu(1)


@on_its_device
def mla_decode(
    q_latent: Tensor,
    q_shared: Tensor,
    latents: Tensor,
    shared_keys: Tensor,
    length: Tensor | None,
    visible: Tensor | None,
    scale: float,
    pages: Tensor | None = None,
) -> Tensor:
    _require_one_type(_HALVES, q_latent, q_shared, latents, shared_keys)
    require(length is None and visible is None, "a dynamic cache without padding: it takes lengths from the host")
    shape, (batch, slots, dim) = q_latent.shape, shared_keys.shape
    heads, rank = shape[-2:]
    q_latent, q_shared = (q.reshape(batch, -1, *q.shape[-2:]).transpose(1, 2) for q in (q_latent, q_shared))
    tokens = q_latent.shape[2]
    require(tokens <= 16, "at most 16 tokens")
    blocks = latents.stride(0) // (_PAGE * rank)  # of each row, the spare ones too
    require((rank, dim) == (512, 64) and heads <= 128, "a latent of 512, a shared key of 64 and at most 128 heads")
    require(
        slots <= 2**18 and batch * blocks * _PAGE * rank < 2**31, "at most 2^18 slots, and under 2^31 cached values"
    )

    latents, shared_keys = (_in_blocks(cache, blocks, _PAGE).unsqueeze(1) for cache in (latents, shared_keys))
    # The number of heads must be a power of two.
    q_latent, q_shared = (_padded(q, 1, block_for(heads, 1)) for q in (q_latent, q_shared))
    causal = {"atten_mask": _causal_pattern(latents.device), "sparse_mode": 3} if tokens > 1 else {}
    out, _ = torch.ops.npu.npu_fused_infer_attention_score_v2(
        q_latent,
        latents,
        latents,
        query_rope=q_shared,
        key_rope=shared_keys,
        actual_seq_kvlen=[slots] * batch,
        block_table=torch.arange(batch * blocks, dtype=torch.int32, device=latents.device).view(batch, blocks),
        block_size=_PAGE,
        num_query_heads=q_latent.shape[1],
        num_key_value_heads=1,
        softmax_scale=scale,
        input_layout="BNSD",
        **causal,
    )
    return out[:, :heads].transpose(1, 2).reshape(shape)


@on_its_device
def _mla_decode_by_products(
    q_latent: Tensor,
    q_shared: Tensor,
    latents: Tensor,
    shared_keys: Tensor,
    length: Tensor | None,
    visible: Tensor | None,
    scale: float,
    pages: Tensor | None = None,
) -> Tensor:
    """Does `mla_decode` for padding, any cache and any sizes. It reads spare slots too, as a slice would be copied."""
    _require_one_type(_HALVES, q_latent, q_shared, latents, shared_keys)
    latents, shared_keys = rows_in(latents, pages), rows_in(shared_keys, pages)
    (batch, slots, _), heads = latents.shape, q_latent.shape[-2]
    room = slots if batch == 1 else latents.stride(0) // latents.shape[2]
    latents, shared_keys = (_in_blocks(cache, 1, room) for cache in (latents, shared_keys))
    scores = torch.bmm(q_latent.flatten(1, -2), latents.mT, out_dtype=torch.float32)
    scores += torch.bmm(q_shared.flatten(1, -2), shared_keys.mT, out_dtype=torch.float32)
    scores = scores.mul_(scale).unflatten(1, (-1, heads))  # [batch, tokens, heads, room]

    places, ends = (torch.arange(*span, device=scores.device).float() for span in ((room,), (1 - scores.shape[1], 1)))
    hidden = places >= (ends + (slots if length is None else length.view(-1, 1))).view(-1, len(ends), 1, 1)
    if visible is not None:
        hidden = hidden | ~_padded(visible, 1, room).view(batch, 1, 1, room)
    shares = scores.masked_fill_(hidden, torch.finfo(scores.dtype).min).softmax(-1).masked_fill_(hidden, 0)
    return torch.bmm(shares.flatten(1, 2).to(latents.dtype), latents).view(q_latent.shape)


# Tried after every other back end, and before the reference.
fallbacks = {"mla_decode": _mla_decode_by_products}


@on_its_device
def choose_tokens(
    q: Tensor,
    weights: Tensor,
    keys: Tensor,
    length: Tensor | None,
    visible: Tensor | None,
    count: int,
    pages: Tensor | None = None,
) -> Tensor:
    _require_one_type(_HALVES, q, keys)
    require(q.shape[2] <= 64 and q.shape[3] == 128 and count <= 2048, "at most 64 heads of 128, and 2,048 choices")
    require(visible is None, "a batch without padding")
    keys = rows_in(keys, pages)
    chosen, _ = torch.ops.npu.npu_lightning_indexer(
        _padded(q, 2, 64),  # earlier CANN releases take no other number of heads
        keys.unsqueeze(2).contiguous(),
        _padded(weights.to(q.dtype), 2, 64),
        actual_seq_lengths_key=None if length is None else length.int().expand(len(q)).contiguous(),
        sparse_count=min(count, keys.shape[1]),
        sparse_mode=3,
    )
    return chosen.squeeze(2)


def _in_blocks(cache: Tensor, count: int, size: int) -> Tensor:
    """Views a cache with each row as `count` blocks of `size` slots: [all rows' blocks, size, width]."""
    (batch, slots, width), block = cache.shape, size * cache.shape[2]
    held = cache.untyped_storage().nbytes() // cache.element_size() - cache.storage_offset()
    in_line = cache.stride()[1:] == (width, 1) and (batch == 1 or cache.stride(0) == count * block)
    require(in_line and slots <= count * size and held >= batch * count * block, "a cache in whole pages")
    return cache.as_strided((batch * count, size, width), (block, width, 1))


def _padded(x: Tensor, axis: int, size: int) -> Tensor:
    """Gives `x` contiguous, and filled up with zeros to `size` along `axis`."""
    if x.shape[axis] < size:
        x = F.pad(x, (0, 0) * (x.dim() - 1 - axis % x.dim()) + (0, size - x.shape[axis]))
    return x.contiguous()
