"""The back ends from Huawei's operator packages, on stand-ins that take what vllm-ascend passes them."""

import inspect
import sys
from importlib.machinery import ModuleSpec
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from kimi_hf.ops.dispatch import TORCH_ONLY
from kimi_hf.ops.self_check.choice import kernels_for
from kimi_hf.ops.self_check.compare import check
from tests.ops.launches import import_build


def recur(q, k, v, g, beta, state, scale, *, A_log, dt_bias, safe_gate, lower_bound, **flags):
    """One document, [tokens, heads, 128]. `state` is [heads, values, keys], and is updated."""
    assert flags == {"use_gate_in_kernel": True, "state_v_first": True, "layout": "BSND"}
    assert (q.shape[2], q.shape[1] <= 128, state.dtype, -5 <= lower_bound < 0) == (128, True, torch.float32, True)
    g, rate, outputs = g.float() + dt_bias.view(g.shape[1:]), A_log.exp().unsqueeze(1), []
    decays = (lower_bound * (rate * g).sigmoid() if safe_gate else -rate * F.softplus(g)).exp()
    for query, key, value, decay, share in zip(q.float(), k.float(), v.float(), decays, beta, strict=True):
        state *= decay.unsqueeze(1)
        state += (share[:, None, None] * (value.unsqueeze(2) - state @ key.unsqueeze(2))) * key.unsqueeze(1)
        outputs.append(scale * (state @ query.unsqueeze(2)).squeeze(2))
    return torch.stack(outputs).to(v.dtype)


def chunk_kda_fwd(q, k, v, g, beta, scale, chunk_size, *, initial_state, output_final_state, cu_seqlens, **options):
    assert {q.dtype, k.dtype, v.dtype} in ({torch.float16}, {torch.bfloat16})
    assert (chunk_size, output_final_state, type(cu_seqlens), len(cu_seqlens) <= 1025) == (64, True, list, True)
    states, documents = (
        initial_state.clone(),
        ([x[0, a:b] for x in (q, k, v, g, beta)] for a, b in pairwise(cu_seqlens)),
    )
    outputs = [recur(*document, state, scale, **options) for document, state in zip(documents, states, strict=True)]
    return torch.cat(outputs)[None], states, None


def recurrent_kda(
    q, k, v, g, beta, state, *, cu_seqlens, ssm_state_indices, scale, inplace_final_state, use_qk_l2norm_in_kernel,
    **rest,
):  # fmt: skip
    assert (q.dtype, cu_seqlens.dtype) == (torch.bfloat16, torch.int32)
    assert (inplace_final_state, use_qk_l2norm_in_kernel, cu_seqlens.diff().max() <= 8) == (True, True, True)
    q, k = (F.normalize(x.float(), dim=-1) for x in (q, k))
    rows = zip(pairwise(cu_seqlens.tolist()), ssm_state_indices.tolist(), strict=True)
    outputs = [recur(*(x[0, a:b] for x in (q, k, v, g, beta)), state[at], scale, **rest) for (a, b), at in rows]
    return torch.cat(outputs)[None], None


def causal_conv1d_fn(
    x, weight, bias, *, conv_states, query_start_loc, cache_indices, has_initial_state, activation, null_block_id
):
    assert (len(weight), weight.dtype, conv_states.dtype, bias, activation) == (4, x.dtype, x.dtype, None, "silu")
    assert null_block_id not in cache_indices
    documents = zip(pairwise(query_start_loc.tolist()), cache_indices, has_initial_state, strict=True)
    inputs = (torch.cat([conv_states[at] * resumes, x[a:b]]).float() for (a, b), at, resumes in documents)
    return F.silu(torch.cat([(rows.unfold(0, 4, 1) * weight.T).sum(2) for rows in inputs])).to(x.dtype)


def situ_glu(x, dim=-1, beta=1.0, linear_beta=0.0):
    gate, up = x.float().chunk(2, dim)
    up = linear_beta * (up / linear_beta).tanh() if linear_beta else up
    return (beta * (gate / beta).tanh() * gate.sigmoid() * up).to(x.dtype)


PACKAGES = {
    "fla_npu": [],
    "fla_npu.ops.ascendc": [chunk_kda_fwd, recurrent_kda, causal_conv1d_fn],
    "cann_ops_transformer": [],
    "cann_ops_transformer.ops": [chunk_kda_fwd],
    "cann_ops_nn": [situ_glu],
}


@pytest.mark.parametrize(
    ("name", "form", "backends"),
    [
        *[("kda_prefill", {"heads": 12, "lower_bound": x}, ["fla_npu", "cann_ops"]) for x in (-5.0, None)],
        ("kda_step", {"heads": 2}, ["fla_npu"]),
        ("short_conv", {"width": 32}, ["fla_npu"]),
        *[("glu", {"width": 32, "activation": ("situ", 4.0, cap)}, ["cann_ops"]) for cap in (25.0, None)],
    ],
)
def test_installed_packages_are_further_back_ends_and_pass_the_self_check(name, form, backends, monkeypatch):
    build = import_build("cann")
    assert list(kernels_for(name, build)) == ["triton"]
    for package, functions in PACKAGES.items():
        module = SimpleNamespace(__spec__=ModuleSpec(package, None), **{x.__name__: x for x in functions})
        monkeypatch.setitem(sys.modules, package, module)
    kernels = {backend: kernel for backend, kernel in kernels_for(name, build).items() if backend != "triton"}
    verdicts = check(inspect.unwrap(getattr(TORCH_ONLY, name)), kernels, torch.device("cpu"), torch.bfloat16, form)
    assert [(x.backend, x.status) for x in verdicts] == [(backend, "passed") for backend in backends], verdicts
