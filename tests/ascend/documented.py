"""torch_npu's operators as its own documentation describes them (`_op_plugin_docs.py` in the 2.13.0 wheel).

Only the modes that the Ascend build uses are here. Each operator asserts its documented limits, which the real one
may not, and then computes on the CPU.
"""

import functools
from itertools import pairwise

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

HALVES = {torch.float16, torch.bfloat16}
FLOATS = {*HALVES, torch.float32}

OPERATORS = {}  # by name
LIMITS = {}  # by name: asserts the limits, and computes nothing


def documented(definition):
    """`definition` asserts the limits, and returns a function that computes the result."""

    @functools.wraps(definition)
    def operator(*args, **kwargs):
        (device,) = {x.device for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)}
        assert device.type == "cpu" or device.index == torch.accelerator.current_device_index()
        args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.cpu, (args, kwargs))
        return tree_map_only(torch.Tensor, lambda x: x.to(device), definition(*args, **kwargs)())

    OPERATORS[definition.__name__], LIMITS[definition.__name__] = operator, definition
    return operator


def one_type(allowed, *tensors):
    return len(types := {x.dtype for x in tensors}) == 1 and types <= allowed


@documented
def npu_rms_norm(self, gamma, epsilon=1e-6):
    assert one_type(FLOATS, self, gamma)
    assert 2 <= self.dim() <= 8
    assert gamma.shape == self.shape[-1:]

    def compute():
        rstd = (self.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
        return (self * rstd * gamma).to(self.dtype), rstd

    return compute


@documented
def npu_moe_gating_top_k(
    x, k, *, bias=None, k_group=1, group_count=1, group_select_mode=0, norm_type=0, out_flag=False
):
    tokens, experts = x.shape
    size = experts // group_count
    assert one_type(FLOATS, x, bias)
    assert bias.shape == (experts,)
    assert size * group_count == experts
    assert size > 2
    assert -(-size // 32) * 32 * group_count <= 2048
    assert 1 <= k_group <= group_count
    assert 1 <= k <= size * k_group

    def compute():
        norm = {0: x.float().softmax(-1), 1: x.float().sigmoid()}[norm_type]
        grouped = (norm + bias).view(tokens, group_count, size)
        worth = grouped.topk({0: 1, 1: 2}[group_select_mode]).values.sum(-1)
        dropped = worth.argsort(descending=True)[:, k_group:]
        grouped[torch.arange(tokens).unsqueeze(1), dropped] = -torch.inf
        chosen = grouped.flatten(1).topk(k).indices.int()
        # No formula is given for the first output, so nothing may rely on it.
        return x.new_full(chosen.shape, torch.nan), chosen, norm if out_flag else torch.full_like(norm, torch.nan)

    return compute


def logical_shape(weight):
    """[..., K, N]. An int32 holds eight 4-bit codes, along the axis that is last in memory."""
    assert weight.is_contiguous() or weight.mT.is_contiguous()
    *groups, k, n = weight.shape
    if weight.dtype != torch.int32:
        return *groups, k, n
    assert weight.is_contiguous() != weight.mT.is_contiguous()  # or the axis would be in doubt
    return (*groups, k, 8 * n) if weight.is_contiguous() else (*groups, 8 * k, n)


def codes_of(weight):
    """The range, [-8, 7], is documented. The order in a word is not: this takes the lowest bits for the first."""
    if weight.dtype != torch.int32:
        return weight
    if not weight.is_contiguous():
        return codes_of(weight.mT).mT
    return (weight.unsqueeze(-1) << torch.arange(28, -1, -4, dtype=torch.int32) >> 28).flatten(-2)


@documented
def npu_weight_quant_batchmatmul(x, weight, antiquant_scale, *, antiquant_group_size=0):
    k, n = logical_shape(weight)
    assert one_type(HALVES, x, antiquant_scale)
    assert weight.dtype in (torch.int8, torch.int32)
    assert (x.dim(), x.shape[1]) == (2, k)
    assert x.is_contiguous()
    assert 1 <= len(x) < 2**31
    assert 1 <= min(k, n) <= max(k, n) <= 65535
    if antiquant_group_size:
        assert antiquant_group_size in range(32, k, 32)
        assert antiquant_scale.shape == (-(-k // antiquant_group_size), n)
        assert antiquant_scale.is_contiguous() or antiquant_scale.T.is_contiguous()
    else:
        assert antiquant_scale.shape in ((n,), (1, n))
        assert antiquant_scale.is_contiguous()

    def compute():
        scales = antiquant_scale.reshape(-1, n).repeat_interleave(antiquant_group_size or 1, 0)[:k]
        return (x.float() @ (codes_of(weight).to(x.dtype) * scales).float()).to(x.dtype)

    return compute


@documented
def npu_grouped_matmul(
    x, weight, *, antiquant_scale=None, antiquant_offset=None,
    group_list=None, split_item=0, group_type=None, group_list_type=0,
):  # fmt: skip
    """Floats, or integer weights with a scale for each channel."""
    (x,), (weight,) = x, weight  # one tensor each, and one output
    groups, k, n = logical_shape(weight)
    assert split_item in (2, 3)
    assert group_type == 0
    if antiquant_scale is None:
        assert one_type(FLOATS, x, weight)
    else:
        (scale,), (offset,) = antiquant_scale, antiquant_offset
        assert one_type(HALVES, x, scale, offset)
        assert weight.dtype in (torch.int8, torch.int32)
        assert scale.shape == offset.shape == (groups, n)
        assert scale.is_contiguous()
    assert (x.dim(), x.shape[1]) == (2, k)
    assert x.is_contiguous()
    assert max(k, n if weight.is_contiguous() else k) < 65536
    assert group_list.dtype == torch.int64
    assert len(group_list) == groups <= 1024
    if not group_list.is_meta:
        bounds = [0, *{0: group_list, 1: group_list.cumsum(0)}[group_list_type].tolist()]
        assert bounds == sorted(bounds)
        assert bounds[-1] == len(x)

    def compute():
        floats = (
            weight if antiquant_scale is None else (codes_of(weight).to(x.dtype) + offset[:, None]) * scale[:, None]
        )
        products = [x[start:end].float() @ floats[i].float() for i, (start, end) in enumerate(pairwise(bounds))]
        return [torch.cat(products).to(x.dtype)]

    return compute


@documented
def npu_fusion_attention(
    query, key, value, head_num, input_layout, *,
    atten_mask=None, scale=1.0, actual_seq_qlen=None, actual_seq_kvlen=None, sparse_mode=0,
):  # fmt: skip
    assert input_layout == "TND"
    assert one_type(FLOATS, query, key, value)
    assert key.shape == value.shape
    assert query.shape[1] == key.shape[1] == head_num <= 256
    assert query.shape[2] == key.shape[2] <= 768
    assert 1 <= len(actual_seq_qlen) == len(actual_seq_kvlen) <= 1024
    for x, ends in ((query, actual_seq_qlen), (key, actual_seq_kvlen)):
        assert ends == sorted(ends)
        assert 1 <= ends[-1] == len(x) <= 2**20
    if atten_mask is not None:
        assert sparse_mode in (2, 3)
        assert torch.equal(atten_mask, torch.arange(2048) > torch.arange(2048).unsqueeze(1))

    def compute():
        outputs = []
        for (a, b), (c, d) in zip(pairwise([0, *actual_seq_qlen]), pairwise([0, *actual_seq_kvlen]), strict=True):
            scores = scale * torch.einsum("qnd,knd->nqk", query[a:b].float(), key[c:d].float())
            if atten_mask is not None:  # the triangle starts at the top left in mode 2, the bottom right in mode 3
                shift = 0 if sparse_mode == 2 else (d - c) - (b - a)
                scores.masked_fill_(torch.arange(d - c) > torch.arange(b - a).unsqueeze(1) + shift, -torch.inf)
            outputs.append(torch.einsum("nqk,knd->qnd", scores.softmax(-1), value[c:d].float()))
        return torch.cat(outputs).to(query.dtype), None, None, None, 0, 0, 0

    return compute


@documented
def npu_fused_infer_attention_score_v2(
    query, key, value, *, query_rope=None, key_rope=None, actual_seq_kvlen=None, block_table=None,
    num_query_heads=1, num_key_value_heads=0, softmax_scale=1.0, input_layout="BSH", block_size=0,
    atten_mask=None, sparse_mode=0,
):  # fmt: skip
    """MLA, for which the cache must be paged. One query token allows no mask, and several need the causal one."""
    tensors, batch, tokens = (query, key, value, query_rope, key_rope), len(query), query.shape[2]
    assert 1 <= tokens <= 16
    assert (sparse_mode, getattr(atten_mask, "shape", None)) == ((0, None) if tokens == 1 else (3, (2048, 2048)))
    assert input_layout == "BNSD"
    assert one_type(HALVES, *tensors)
    assert all(x.is_contiguous() for x in tensors)
    assert num_query_heads in (1, 2, 4, 8, 16, 32, 64, 128)
    assert num_key_value_heads == 1
    assert block_size in (16, 128)
    assert [query.shape, query_rope.shape] == [(batch, num_query_heads, tokens, dim) for dim in (512, 64)]
    assert key.shape == value.shape == (len(key), 1, block_size, 512)
    assert key_rope.shape == (len(key), 1, block_size, 64)
    assert key.numel() < 2**31
    assert block_table.dtype == torch.int32
    assert len(block_table) == len(actual_seq_kvlen) == batch <= 65536
    assert all(tokens <= length <= min(block_table.shape[1] * block_size, 262144) for length in actual_seq_kvlen)
    assert 0 <= block_table.min() <= block_table.max() < len(key)

    def compute():
        outputs = []
        for q, q_rope, blocks, length in zip(query, query_rope, block_table, actual_seq_kvlen, strict=True):
            k, v, k_rope = (x[blocks].flatten(0, 2)[:length].float() for x in (key, value, key_rope))
            scores = softmax_scale * (q.float() @ k.T + q_rope.float() @ k_rope.T)
            if sparse_mode == 3:
                scores[..., -tokens:].masked_fill_(atten_mask[:tokens, :tokens], -torch.inf)
            outputs.append(scores.softmax(-1) @ v)
        return torch.stack(outputs).to(query.dtype), torch.zeros(1)

    return compute
