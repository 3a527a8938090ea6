"""Layers for `kernels.kernelize`, with transformers' signatures. On an NPU they check their kernels first."""

from __future__ import annotations

import sys
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@cache
def operators() -> Any:
    """Gives this build's kernels, with backward passes, and with the references for calls that they do not cover."""
    from .reference.ops.dispatch import WITH_KERNELS  # here, since kimi-hf has them already
    from .reference.ops.kernel_loader import adopt_build

    adopt_build(sys.modules[__package__])
    return WITH_KERNELS


class RMSNorm(nn.Module):
    has_backward = True

    def forward(self, hidden_states: Tensor) -> Tensor:
        return operators().rms_norm(hidden_states, self.weight, self.variance_epsilon)


class ChunkKda(nn.Module):
    has_backward = True

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        chunk_size: int = 64,
        initial_state: Tensor | None = None,
        output_final_state: bool = False,
        use_qk_l2norm_in_kernel: bool = False,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        out, state = _kda(query, key, value, g, beta, initial_state, use_qk_l2norm_in_kernel, kwargs)
        return out, state if output_final_state else None


class RecurrentKda(nn.Module):
    has_backward = True

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        initial_state: Tensor | None,
        output_final_state: bool,
        use_qk_l2norm_in_kernel: bool = False,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        out, state = _kda(query, key, value, g, beta, initial_state, use_qk_l2norm_in_kernel, kwargs)
        return out, state if output_final_state else None


class CausalConv1d(nn.Module):
    has_backward = True

    def forward(
        self,
        hidden_states: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        dilation: int = 1,
        **kwargs: Any,
    ) -> Tensor:
        if dilation != 1:
            raise ValueError("This convolution has no dilation")
        return _convolve(hidden_states, None, weight, bias, activation, kwargs)


class CausalConv1dUpdate(nn.Module):
    has_backward = True

    def forward(
        self,
        hidden_states: Tensor,
        conv_state: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
    ) -> Tensor:
        window = F.pad(conv_state, (weight.shape[-1] - conv_state.shape[-1], 0)).to(hidden_states.dtype)  # a copy
        out = _convolve(hidden_states, window, weight, bias, activation, {})
        conv_state.copy_(torch.cat([window, hidden_states], -1)[..., -conv_state.shape[-1] :])
        return out


def _kda(
    q: Tensor,  # [batch, length, heads, dim], like k, v and the log decay
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,  # [batch, length, heads], after its sigmoid
    state: Tensor | None,  # [documents, heads, keys, values]
    normalizes: bool,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor]:
    if not normalizes or v.shape != q.shape:
        raise ValueError("This KDA needs `use_qk_l2norm_in_kernel=True`, and keys as wide as values")
    batch, length, heads, dim = q.shape
    # The kernel applies both gates itself, so it is given their arguments: the decay's is that of a softplus.
    rate = (-log_decay.float()).clamp_min(1e-20)
    gates = rate + (-(-rate).expm1()).log(), beta.float().logit(1e-7)
    rows = (x.to(q.dtype).flatten(0, 1) for x in (q, k, v, *gates))
    state = None if state is None else state.float().mT.contiguous()
    zeros = rate.new_zeros(heads), rate.new_zeros(heads * dim)
    out, state = operators().kda_prefill(*rows, *zeros, state, _cu_seqlens(batch, length, options), None)
    return out.view(q.shape), state.mT


def _convolve(
    x: Tensor,  # [batch, channels, length]
    window: Tensor | None,
    weight: Tensor,  # [channels, taps]
    bias: Tensor | None,
    activation: str | None,
    options: dict[str, Any],
) -> Tensor:
    if bias is not None or activation not in ("silu", "swish"):
        raise ValueError("This convolution ends in SiLU, and has no bias")
    batch, channels, length = x.shape
    rows, taps = x.mT.reshape(-1, channels), weight.float().unsqueeze(1)
    return operators().short_conv(rows, taps, window, _cu_seqlens(batch, length, options)).unflatten(0, (batch, -1)).mT


def _cu_seqlens(batch: int, length: int, options: dict[str, Any]) -> list[int]:
    """Says where each row starts, or each document that is packed into the rows."""
    for name in ("cu_seqlens", "cu_seq_lens_q"):
        if options.get(name) is not None:
            return options[name].flatten().tolist()
    if (documents := options.get("seq_idx")) is not None:
        return [
            *F.pad(documents.cpu().diff() != 0, (1, 0), value=True).flatten().nonzero()[:, 0].tolist(),
            batch * length,
        ]
    return list(range(0, batch * length + 1, length))
