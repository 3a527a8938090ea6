"""torch_npu's operators as its own documentation describes them (`_op_plugin_docs.py` in the 2.13.0 wheel), and
where that is silent, as CANN's pages and vllm-ascend's calls do.

Only the modes that the Ascend build uses are here. Each operator asserts its documented limits, which the real one
may not, and then computes on the CPU.
"""

import functools
from itertools import pairwise

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.ascend.stand_in_graphs import capturing

HALVES = {torch.float16, torch.bfloat16}
FLOATS = {*HALVES, torch.float32}
NZ, E4M3, E8M0, E2M1 = 29, 24, 293, 296
E2M1_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])

OPERATORS = {}  # by name
LIMITS = {}  # by name: asserts the limits, and computes nothing
_last_cast = []


def bmm_to_float32(a, b, out_dtype):
    """`aten::bmm.dtype`, which torch lacks on a CPU. CANN copies an operand unless it is contiguous or transposed."""
    assert one_type(HALVES, a, b)
    assert b.is_contiguous() or b.mT.is_contiguous()
    with _disable_current_modes():
        return torch.bmm(a.cpu().to(out_dtype), b.cpu().to(out_dtype)).to(a.device)


def documented(definition):
    """`definition` asserts the limits, and returns a function that computes the result."""

    def compute(device, args, kwargs):
        with _disable_current_modes():
            args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.cpu, (args, kwargs))
            return tree_map_only(torch.Tensor, lambda x: x.to(device), definition(*args, **kwargs)())

    def replay(made, *call):
        for kept, new in zip(made, filter(torch.is_tensor, tree_leaves(compute(*call))), strict=True):
            kept.copy_(new)

    @functools.wraps(definition)
    def operator(*args, **kwargs):
        (device,) = {x.device for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)}
        assert device.type == "cpu" or device.index == torch.accelerator.current_device_index()
        with _disable_current_modes():  # a trace should see none of this
            if "matmul" in definition.__name__:
                args = args[0], tree_map_only(torch.Tensor, _as_cann_reads, args[1]), *args[2:]
            if kwargs.keys() >= {"bias", "per_token_scale"} or "weight_dtype" in kwargs:
                assert args[1][0].data_ptr() == _last_cast[0].data_ptr(), "these 4-bit weights must be in NZ"
        result = compute(device, args, kwargs)
        if graph := capturing():  # it is one kernel of the graph
            graph.made += (made := list(filter(torch.is_tensor, tree_leaves(result))))
            graph.work.append(functools.partial(replay, made, device, args, kwargs))
        if definition.__name__ == "npu_format_cast":
            _last_cast[:] = [result]
        return result

    OPERATORS[definition.__name__], LIMITS[definition.__name__] = operator, definition
    return operator


def _as_cann_reads(weight):
    """CANN relabels int32 as 4-bit codes and leaves the offset's number as it is, so it reads at an eighth of it."""
    if weight.dtype != torch.int32:
        return weight
    return weight.as_strided(weight.shape, weight.stride(), weight.storage_offset() // 8)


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
    x, k, *, bias=None, k_group=1, group_count=1, group_select_mode=0, norm_type=0, out_flag=False,
    routed_scaling_factor=1.0,
):  # fmt: skip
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
        scores = norm.gather(1, chosen.long())
        weights = scores / (scores.sum(1, keepdim=True) + 1e-20) * routed_scaling_factor
        # Only sigmoid's weights have a formula, so nothing may rely on the others.
        return weights if norm_type else weights * torch.nan, chosen, norm if out_flag else norm * torch.nan

    return compute


@documented
def npu_moe_init_routing_v2(
    x, expert_idx, *, active_num=-1, expert_num=-1, expert_tokens_num_type=0, expert_tokens_num_flag=False,
    active_expert_range=[],  # noqa: B006
):  # fmt: skip
    assert one_type(FLOATS, x)
    assert (x.dim(), expert_idx.dim(), len(expert_idx), expert_idx.dtype) == (2, 2, len(x), torch.int32)
    assert 0 < expert_num <= 10240
    assert expert_idx.is_meta or 0 <= expert_idx.min() <= expert_idx.max() < expert_num
    assert (expert_tokens_num_type, expert_tokens_num_flag) == (1, True)
    assert (active_num, active_expert_range) == (expert_idx.numel(), [0, expert_num])

    def compute():
        order = expert_idx.flatten().argsort(stable=True)
        counts = expert_idx.flatten().bincount(minlength=expert_num)
        return x[order // expert_idx.shape[1]], order.argsort().int(), counts, torch.full(order.shape, torch.nan)

    return compute


@documented
def npu_moe_token_unpermute(permuted_tokens, sorted_indices, probs=None):
    assert one_type({torch.bfloat16}, permuted_tokens, probs)
    assert sorted_indices.dtype == torch.int32  # the page says int64, but vllm-ascend passes the routing's own
    assert sorted_indices.shape == (probs.numel(),) == permuted_tokens.shape[:1]
    assert probs.shape[1] <= 512
    assert len(sorted_indices) < 2**24 - 1

    def compute():
        by_token = permuted_tokens[sorted_indices].float().unflatten(0, probs.shape)
        return (by_token * probs.unsqueeze(2)).sum(1).bfloat16()

    return compute


@documented
def npu_dynamic_quant(input):
    assert one_type(HALVES, input)
    assert input.dim() >= 2

    def compute():
        peaks = input.float().abs().amax(-1, keepdim=True)
        return (input.float() * (127 / peaks)).round().to(torch.int8), peaks.squeeze(-1) / 127

    return compute


@documented
def npu_dynamic_mx_quant(input, *, dst_type=E2M1):
    assert one_type(HALVES, input)
    assert dst_type == E4M3

    def compute():
        groups = input.float().unflatten(1, (-1, 32))
        exponents = groups.abs().amax(2, keepdim=True).log2().floor().sub(8).clamp_min(-127)
        codes = (groups / exponents.exp2()).clamp(-448, 448).flatten(1).to(torch.float8_e4m3fn)
        return codes, (exponents + 127).to(torch.uint8).view(len(input), -1, 2)

    return compute


@documented
def npu_format_cast(self, acl_format, *, customize_dtype=None, input_dtype=None):
    assert acl_format == NZ
    assert (self.dtype, customize_dtype, input_dtype) in ((torch.int8, None, None), (torch.uint8, E4M3, E2M1))
    return self.clone


@documented
def npu_quant_matmul(x1, x2, scale, *, pertoken_scale=None, output_dtype=None):
    assert one_type({torch.int8}, x1, x2)
    assert (scale.dtype, pertoken_scale.dtype, output_dtype) == (torch.bfloat16, torch.float32, torch.bfloat16)
    assert (x1.shape[1:], scale.shape, pertoken_scale.shape) == (x2.shape[:1], x2.shape[1:], x1.shape[:1])
    assert max(x2.shape) <= 65535
    return lambda: (x1.float() @ x2.float() * scale * pertoken_scale.unsqueeze(1)).to(output_dtype)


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
    x, weight, *, bias=None, scale=None, antiquant_scale=None, antiquant_offset=None, per_token_scale=None,
    group_list=None, split_item=0, group_type=None, group_list_type=0, output_dtype=None, weight_dtype=None,
    per_token_scale_dtype=None,
):  # fmt: skip
    (x,), (weight,) = x, weight  # one tensor each, and one output
    groups, k, n = logical_shape(weight)
    assert (split_item in (2, 3), group_type, x.dim(), x.is_contiguous()) == (True, 0, 2, True)
    assert x.shape[1] == (2 * k if weight_dtype else k)
    assert max(k, n if weight.is_contiguous() else k) < 65536
    assert (group_list.dtype, len(group_list)) == (torch.int64, groups)
    assert groups <= 1024
    if not group_list.is_meta:
        bounds = [0, *{0: group_list, 1: group_list.cumsum(0)}[group_list_type].tolist()]
        assert bounds == sorted(bounds)
        assert bounds[-1] == len(x)

    assert output_dtype == (per_token_scale and torch.bfloat16)
    if weight_dtype:
        assert (weight_dtype, per_token_scale_dtype) == (E2M1, E8M0)
        product = _mxfp8_by_mxfp4(x, weight, *antiquant_scale, *per_token_scale)
    elif per_token_scale:
        assert weight.dtype == torch.int8 or group_list_type == 1  # with INT4 the list is always read as counts
        product = _int8_by_integers(x, weight, *scale, *per_token_scale, *bias or ())
    elif antiquant_scale:
        product = _floats_by_integers(x, weight, *antiquant_scale, *antiquant_offset)
    else:
        assert one_type(FLOATS, x, weight)
        product = lambda rows, group: x[rows].float() @ weight[group].float()  # noqa: E731

    def compute():
        products = [product(slice(*rows), group) for group, rows in enumerate(pairwise(bounds)) if rows[0] < rows[1]]
        return [torch.cat(products).to(output_dtype or x.dtype)]

    return compute


def _floats_by_integers(x, weight, scale, offset):
    groups, k, n = logical_shape(weight)
    assert one_type(HALVES, x, scale, offset)
    assert weight.dtype in (torch.int8, torch.int32)
    assert (offset.shape, scale.is_contiguous()) == (scale.shape, True)
    if scale.dim() == 3:  # for groups of inputs, which only INT4 may have
        assert (weight.dtype, scale.shape[::2], k % scale.shape[1]) == (torch.int32, (groups, n), 0)
        assert k // scale.shape[1] % 32 == 0
    else:
        assert scale.shape == (groups, n)

    def product(rows, group):
        scales, offsets = (y[group].view(-1, 1, n) for y in (scale, offset))
        codes = codes_of(weight[group]).to(x.dtype).reshape(len(scales), -1, n)
        return x[rows].float() @ ((codes + offsets) * scales).reshape(k, n).float()

    return product


def _int8_by_integers(x, weight, scale, by_row, bias=None):
    groups, k, n = logical_shape(weight)
    assert (x.dtype, by_row.dtype, by_row.shape) == (torch.int8, torch.float32, x.shape[:1])
    if weight.dtype == torch.int8:
        assert (scale.dtype, scale.shape, bias) == (torch.bfloat16, (groups, n), None)
        return lambda rows, group: x[rows].float() @ weight[group].float() * scale[group] * by_row[rows, None]
    assert (weight.is_contiguous(), k <= 18432) == (True, True)
    assert (scale.dtype, scale.shape) == (torch.int64, (groups, 1, n))  # [groups, n] is read out of bounds
    assert (bias.dtype, bias.shape) == (torch.float32, (groups, n))

    def product(rows, group):  # it takes 8 from each input, which the bias must give back
        sums = (x[rows].float() - 8) @ codes_of(weight[group]).float()
        return (sums * scale[group].int().view(torch.float32) + bias[group]) * by_row[rows, None]

    return product


def _mxfp8_by_mxfp4(x, weight, scale, by_row):
    groups, half, n = weight.shape
    assert (x.dtype, weight.dtype, weight.mT.is_contiguous()) == (torch.float8_e4m3fn, torch.uint8, True)
    assert (scale.shape, by_row.shape) == ((groups, half // 32, n, 2), (len(x), half // 32, 2))

    def scaled(values, exponents):
        return values * (exponents.flatten(1).float() - 127).exp2().repeat_interleave(32, 1)

    def product(rows, group):
        nibbles = torch.stack([weight[group].T % 16, weight[group].T // 16], 2).flatten(1)
        matrix = scaled(E2M1_VALUES[nibbles.long()], scale[group].transpose(0, 1))
        return scaled(x[rows].float(), by_row[rows]) @ matrix.T

    return product


@documented
def npu_fusion_attention(
    query, key, value, head_num, input_layout, *,
    atten_mask=None, scale=1.0, actual_seq_qlen=None, actual_seq_kvlen=None, sparse_mode=0,
):  # fmt: skip
    assert input_layout == "TND"
    assert one_type(FLOATS, query, key, value)
    assert key.shape[:2] == value.shape[:2]
    assert query.shape[1] == key.shape[1] == head_num <= 256
    assert value.shape[2] <= query.shape[2] == key.shape[2] <= 768
    assert 1 <= len(actual_seq_qlen) == len(actual_seq_kvlen) <= 1024
    for x, ends in ((query, actual_seq_qlen), (key, actual_seq_kvlen)):
        assert ends == sorted(ends)
        assert 1 <= ends[-1] == len(x) <= 2**20
    if atten_mask is not None:
        assert sparse_mode in (2, 3)
        assert atten_mask.is_meta or torch.equal(atten_mask, torch.arange(2048) > torch.arange(2048).unsqueeze(1))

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
    assert block_table.is_meta or 0 <= block_table.min() <= block_table.max() < len(key)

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


@documented
def npu_lightning_indexer(query, key, weights, *, actual_seq_lengths_key=None, sparse_count=2048, sparse_mode=3):
    batch, queries = query.shape[:2]
    assert one_type(HALVES, query, key, weights)
    assert all(x.is_contiguous() for x in (query, key, weights))
    assert (query.shape[2:], key.shape[2:], weights.shape) == ((64, 128), (1, 128), query.shape[:3])
    assert (1 <= sparse_count <= 2048, sparse_mode) == (True, 3)
    if (lengths := actual_seq_lengths_key) is not None:
        assert (lengths.dtype, lengths.shape) == (torch.int32, (batch,))

    def compute():
        chosen = torch.full((batch, queries, 1, sparse_count), -1, dtype=torch.int32)
        for row in range(batch):
            for place in range(queries):
                seen = key[row, : (key.shape[1] if lengths is None else lengths[row]) - queries + place + 1, 0]
                scores = weights[row, place].float() @ (query[row, place].float() @ seen.float().T).relu()
                best = scores.argsort(descending=True)[:sparse_count]
                chosen[row, place, 0, : len(best)] = best
        return chosen, query.new_empty(0)

    return compute
