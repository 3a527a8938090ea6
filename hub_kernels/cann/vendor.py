"""Kernels built on torch_npu's own operators.

Those operators do not refuse every call that is outside their documented limits, so the limits are checked here.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, wraps
from typing import Any, Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from . import vendor_products
from .launch import block_for, cdiv, require

__all__ = ["attention", "grouped_linear", "mla_decode", "packed_linear", "rms_norm", "route"]

_HALVES = (torch.float16, torch.bfloat16)
_FLOATS = (*_HALVES, torch.float32)
_MAX_DOCUMENTS = 1024  # in one call of npu_fusion_attention
_PAGE = 128  # slots in a block of a paged cache


def _on_its_device(kernel: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(kernel)
    def run(first: Tensor, *arguments: Any) -> Any:
        with torch.accelerator.device_index(first.device.index), torch.autocast(first.device.type, enabled=False):
            return kernel(first, *arguments)

    return run


def _require_one_type(types: tuple[torch.dtype, ...], *tensors: Tensor) -> None:
    dtype = tensors[0].dtype
    if dtype not in types or any(x.dtype != dtype for x in tensors):
        raise NotImplementedError(f"the kernel needs inputs of one type, among {types}")


@_on_its_device
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    _require_one_type(_FLOATS, x, weight)
    return torch.ops.npu.npu_rms_norm(x.reshape(-1, x.shape[-1]), weight, eps)[0].view(x.shape)


@_on_its_device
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
    logits = x.float() @ weight.float().T
    _, experts, scores = torch.ops.npu.npu_moe_gating_top_k(
        logits,
        top_k,
        bias=bias.float(),
        k_group=top_groups,
        group_count=groups,
        group_select_mode=1,  # a group is worth the sum of its two best
        norm_type=0 if softmax else 1,
        out_flag=True,
    )
    # The operator's own weights follow a formula that its documentation does not give.
    weights = scores.gather(-1, experts.long())
    if renormalize and top_k > 1:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return logits, experts, weights * scale


@_on_its_device
def grouped_linear(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    _require_one_type(_FLOATS, x, weight)
    require(len(weight) <= 1024 and x.shape[1] < 65536, "at most 1,024 groups and 65,535 inputs")
    return torch.ops.npu.npu_grouped_matmul(
        [x.contiguous()],
        [weight.contiguous().mT],
        group_list=ends.long(),
        split_item=2,  # one output tensor
        group_type=0,  # groups of rows
        group_list_type=0,  # given by their ends
    )[0]


packed_linear = _on_its_device(vendor_products.packed_linear)


@_on_its_device
def attention(
    q: Tensor, k: Tensor, v: Tensor, query_bounds: list[int], key_bounds: list[int], scale: float, causal: bool
) -> Tensor:
    _require_one_type(_FLOATS, q, k, v)
    heads, value_dim = v.shape[1:]
    dim = max(q.shape[-1], value_dim)  # keys and values must have one shape
    require(heads <= 256 and dim <= 768, "at most 256 heads of at most 768")
    calls = list(_calls(query_bounds, key_bounds))
    require(all(max(q_at[-1] - q_at[0], k_at[-1] - k_at[0]) <= 2**20 for q_at, k_at in calls), "at most 2^20 tokens")

    q, k, v = (_padded(x, -1, dim) for x in (q, k, v))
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
        )[0][..., :value_dim]
        for q_at, k_at in calls
    ]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _calls(query_bounds: list[int], key_bounds: list[int]) -> Iterator[tuple[list[int], list[int]]]:
    """The bounds of each run of documents that one call takes. Documents with no queries are left out."""
    first, documents = 0, len(query_bounds) - 1
    for end in range(documents + 1):
        gap = end == documents or query_bounds[end] == query_bounds[end + 1]
        if gap or end - first == _MAX_DOCUMENTS:
            if end > first:
                yield query_bounds[first : end + 1], key_bounds[first : end + 1]
            first = end + 1 if gap else end


@cache
def _causal_pattern(device: torch.device) -> Tensor:
    """The fixed mask that stands for causal attention at any length. True is hidden."""
    return torch.ones(2048, 2048, dtype=torch.bool, device=device).triu(1)


@_on_its_device
def mla_decode(
    q_latent: Tensor,
    q_shared: Tensor,
    latents: Tensor,
    shared_keys: Tensor,
    length: Tensor | None,
    visible: Tensor | None,
    scale: float,
) -> Tensor:
    _require_one_type(_HALVES, q_latent, q_shared, latents, shared_keys)
    shape, (batch, slots, dim) = q_latent.shape, shared_keys.shape
    heads, rank = shape[-2:]
    q_latent, q_shared = (q.reshape(batch, -1, *q.shape[-2:]).transpose(1, 2) for q in (q_latent, q_shared))
    tokens = q_latent.shape[2]
    require(tokens <= 16, "at most 16 tokens")
    pages = cdiv(slots, _PAGE)
    require((rank, dim) == (512, 64) and heads <= 128, "a latent of 512, a shared key of 64 and at most 128 heads")
    require(slots <= 2**18 and batch * pages * _PAGE * rank < 2**31, "at most 2^18 slots, and under 2^31 cached values")
    require(length is None, "a dynamic cache: the operator takes lengths from the host")

    lengths = [slots] * batch
    if visible is not None:  # the operator takes no mask, so each row's visible slots go to its front
        seen = visible.cpu()
        lengths = seen.sum(1).tolist()
        require(min(lengths) > 0, "a visible slot in every row")
        require(tokens == 1 or bool(seen[:, -tokens:].all()), "a block without padding")
        if min(lengths) < slots:
            order = ((~seen).argsort(dim=1, stable=True) + slots * torch.arange(batch).unsqueeze(1)).flatten()
            order = order.to(latents.device)
            latents, shared_keys = (
                x.flatten(0, 1).index_select(0, order).view(x.shape) for x in (latents, shared_keys)
            )

    # The cache must be paged, [pages, 1, _PAGE, dim], and the number of heads a power of two.
    latents, shared_keys = (_padded(x, 1, pages * _PAGE).view(-1, 1, _PAGE, x.shape[2]) for x in (latents, shared_keys))
    q_latent, q_shared = (_padded(q, 1, block_for(heads, 1)) for q in (q_latent, q_shared))
    causal = {"atten_mask": _causal_pattern(latents.device), "sparse_mode": 3} if tokens > 1 else {}
    out, _ = torch.ops.npu.npu_fused_infer_attention_score_v2(
        q_latent,
        latents,
        latents,
        query_rope=q_shared,
        key_rope=shared_keys,
        actual_seq_kvlen=lengths,
        block_table=torch.arange(batch * pages, dtype=torch.int32, device=latents.device).view(batch, pages),
        block_size=_PAGE,
        num_query_heads=q_latent.shape[1],
        num_key_value_heads=1,
        softmax_scale=scale,
        input_layout="BNSD",
        **causal,
    )
    return out[:, :heads].transpose(1, 2).reshape(shape)


def _padded(x: Tensor, axis: int, size: int) -> Tensor:
    """Contiguous, and filled up to `size` along `axis` with zeros."""
    if x.shape[axis] < size:
        x = F.pad(x, (0, 0) * (x.dim() - 1 - axis % x.dim()) + (0, size - x.shape[axis]))
    return x.contiguous()
