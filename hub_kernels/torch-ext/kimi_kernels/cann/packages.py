"""Kernels from Huawei's operator packages, for a machine that has them: `fla_npu`, and CANN's two."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..common.launch import on_its_device, require

_HALVES = (torch.float16, torch.bfloat16)
_FLA_NPU = "fla_npu.ops.ascendc"


def installed() -> dict[str, dict[str, Callable[..., Any]]]:
    """Gives the packages' kernels by back end and operator. Each is imported at first use, which may build it."""
    found: dict[str, dict[str, Callable[..., Any]]] = {}
    for backend, package, kernels in (
        ("fla_npu", "fla_npu", {"kda_prefill": partial(_kda_prefill, _FLA_NPU), "kda_step": _kda_step}),
        ("fla_npu", "fla_npu", {"short_conv": _short_conv}),
        ("cann_ops", "cann_ops_transformer", {"kda_prefill": partial(_kda_prefill, "cann_ops_transformer.ops")}),
        ("cann_ops", "cann_ops_nn", {"glu": _glu}),
    ):
        if find_spec(package):
            found.setdefault(backend, {}).update({name: on_its_device(x) for name, x in kernels.items()})
    return found


def _gate(a_log: Tensor, dt_bias: Tensor, lower_bound: float | None) -> dict[str, Any]:
    """Gives the gate's arguments, which KDA's prefill and step take alike."""
    require(lower_bound is None or -5 <= lower_bound < 0, "a gate whose bound is -5 or more")
    bound = {"safe_gate": lower_bound is not None, "lower_bound": lower_bound or -5.0}
    return {"A_log": a_log, "dt_bias": dt_bias, "use_gate_in_kernel": True, "state_v_first": True, **bound}


def _kda_prefill(
    package: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    forget: Tensor,
    beta: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    state: Tensor | None,
    cu_seqlens: list[int],
    lower_bound: float | None,
) -> tuple[Tensor, Tensor]:
    (_, heads, dim), documents = q.shape, len(cu_seqlens) - 1
    require(q.dtype in _HALVES and heads <= 128 and dim == 128, "16-bit inputs, and at most 128 heads of 128")
    require(len(set(cu_seqlens)) == len(cu_seqlens) <= 1025, "at most 1,024 documents, none of them empty")
    q, k = (x.float() * (x.float().square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    out, state, *_ = import_module(package).chunk_kda_fwd(
        *(x.to(v.dtype).contiguous()[None] for x in (q, k, v, forget)),
        beta.float().sigmoid()[None],
        scale=dim**-0.5,
        chunk_size=64,
        layout="BSND",
        initial_state=q.new_zeros(documents, heads, dim, dim) if state is None else state.contiguous(),
        output_final_state=True,
        cu_seqlens=list(cu_seqlens),
        **_gate(a_log, dt_bias, lower_bound),
    )
    return out[0], state


def _kda_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    forget: Tensor,
    beta: Tensor,
    gate: Tensor,
    q_conv: Tensor,
    k_conv: Tensor,
    v_conv: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    window: Tensor,
    state: Tensor,
    real: Tensor | None,
    lower_bound: float | None,
    eps: float,
    slots: Tensor | None = None,
) -> Tensor:
    """Runs `kda_step` with only the recurrence from the package, which keeps its windows in another order."""
    batch, (_, heads, dim, _), dtype, options = len(q), state.shape, q.dtype, _gate(a_log, dt_bias, lower_bound)
    require(dtype == torch.bfloat16 and dim == 128 and state.is_contiguous(), "bfloat16 inputs, and heads of 128")
    require(q.dim() == 2 and real is None, "one token a row, and no padding")
    own = window if slots is None else window.index_select(0, slots)
    moved = torch.cat([own[..., 1:], torch.cat([q, k, v], -1).unsqueeze(-1)], -1)
    convolved = F.silu((moved.float() * torch.cat([q_conv, k_conv, v_conv]).squeeze(1)).sum(-1)).to(dtype)
    rows = torch.arange(batch + 1, dtype=torch.int32, device=q.device)
    out, _ = import_module(_FLA_NPU).recurrent_kda(
        *(x.reshape(1, batch, heads, dim).contiguous() for x in (*convolved.chunk(3, -1), forget)),
        beta.float().sigmoid()[None],
        state,
        cu_seqlens=rows,
        ssm_state_indices=rows[:-1] if slots is None else slots,
        layout="BSND",
        scale=dim**-0.5,
        inplace_final_state=True,
        use_qk_l2norm_in_kernel=True,
        **options,
    )
    window.copy_(moved) if slots is None else window.index_copy_(0, slots.long(), moved)
    out = out[0].float()
    out = out * (out.square().mean(-1, keepdim=True) + eps).rsqrt() * norm_weight
    return (out.flatten(1) * gate.float().sigmoid()).to(dtype)


def _short_conv(x: Tensor, weight: Tensor, window: Tensor | None, cu_seqlens: list[int]) -> Tensor:
    require(x.dtype in _HALVES and weight.shape[-1] == 4, "16-bit inputs and four taps")
    require(len(set(cu_seqlens)) == len(cu_seqlens), "a token in every document")
    starts, rows = _documents(tuple(cu_seqlens), x.device)
    states = x.new_zeros(len(cu_seqlens), 3, x.shape[1])  # it overwrites them, and takes row 0 for no document
    if window is not None:
        states[1:] = window[..., 1:].mT
    return import_module(_FLA_NPU).causal_conv1d_fn(
        x.contiguous(),
        weight.squeeze(1).T.to(x.dtype).contiguous(),
        None,
        conv_states=states,
        query_start_loc=starts,
        cache_indices=rows,
        has_initial_state=rows > 0,
        activation="silu",
        null_block_id=0,
    )


@lru_cache(maxsize=8)
def _documents(cu_seqlens: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """Gives the documents' starts and numbers. All layers share them, since each copy would wait for the device."""
    starts = torch.tensor(cu_seqlens, dtype=torch.int32, device=device)
    return starts, torch.arange(1, len(cu_seqlens), dtype=torch.int32, device=device)


def _glu(gate: Tensor, up: Tensor, activation: str, beta: float | None, linear_beta: float | None) -> Tensor:
    require(activation == "situ" and bool(beta) and gate.dtype != torch.float64, "SiTU")
    return import_module("cann_ops_nn").situ_glu(torch.cat([gate, up], -1), beta=beta, linear_beta=linear_beta or 0.0)
