"""The table of operators. The kernel repo exports its kernels under the same names, with the same signatures."""

import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .activations import glu
from .attention import attention, mla_decode
from .backend_choice import proven_backends
from .check_cases import PHASES, Form
from .codings import matrix_shape
from .convolution import short_conv
from .delta_rule import kda_prefill, kda_step
from .dispatch import operator
from .gradients import (
    differentiate,
    gated_rms_norm_backward,
    glu_backward,
    kda_prefill_backward,
    residual_mix_backward,
    rms_norm_backward,
    short_conv_backward,
)
from .grouped_linear import grouped_linear, grouped_outer
from .kernel_loader import optional_build
from .normalization import gated_rms_norm, residual_mix, rms_norm
from .packed_products import int4_experts, mxfp4_experts, packed_linear, quantized_linear
from .routing import choice_weights, route, sort_rows, sum_rows
from .sparse_attention import index_scores, sparse_mla


def _like_first(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _fake_mix(stream: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _like_first(stream), _like_first(stream)


def _fake_route(x: Tensor, weight: Tensor, bias: Tensor, top_k: int, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return (
        x.new_empty(x.shape[0], weight.shape[0], dtype=torch.float32),
        x.new_empty(x.shape[0], top_k, dtype=torch.int32),
        x.new_empty(x.shape[0], top_k, dtype=torch.float32),
    )


def _fake_sorted(x: Tensor, experts: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    ends, places = x.new_empty(count, dtype=torch.int64), x.new_empty(experts.numel(), dtype=torch.int32)
    return x.new_empty(experts.numel(), x.shape[1]), ends, places


def _fake_sum(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    return rows.new_empty(weights.shape[0], rows.shape[1])


def _fake_prefill(q: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    bounds, (_, heads, dim) = args[-2], q.shape
    return _like_first(q), q.new_empty(len(bounds) - 1, heads, dim, dim, dtype=torch.float32)


def _fake_attention(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    return q.new_empty(*q.shape[:2], v.shape[-1])


def _fake_grouped(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[1])


def _fake_packed(x: Tensor, codes: Tensor, *args: Any) -> Tensor:
    coding, _, transposed = args[-3:]
    return x.new_empty(x.shape[0], matrix_shape(codes, coding)[transposed])


def _fake_index(q: Tensor, weights: Tensor, keys: Tensor, length: Tensor | None) -> Tensor:
    return q.new_empty(*q.shape[:2], keys.shape[1], dtype=torch.float32)


class Operators:
    def __init__(self, use_kernels: bool) -> None:
        define = partial(operator, use_kernels=use_kernels)
        self.rms_norm_backward = define(rms_norm_backward)
        self.gated_rms_norm_backward = define(gated_rms_norm_backward)
        self.residual_mix_backward = define(residual_mix_backward)
        self.glu_backward = define(glu_backward)
        self.short_conv_backward = define(short_conv_backward)
        self.kda_prefill_backward = define(kda_prefill_backward)
        self.grouped_outer = define(grouped_outer)

        self.rms_norm = define(rms_norm, _like_first, backward=self.rms_norm_backward)
        self.gated_rms_norm = define(gated_rms_norm, _like_first, backward=self.gated_rms_norm_backward)
        self.residual_mix = define(residual_mix, _fake_mix, backward=self.residual_mix_backward)
        self.glu = define(glu, _like_first, backward=self.glu_backward)
        self.route = define(route, _fake_route, backward=self._route_backward)
        self.sort_rows = define(sort_rows, _fake_sorted)
        self.sum_rows = define(sum_rows, _fake_sum)
        by_group = partial(define, reads_back=True)  # their references loop over the groups that have rows
        self.mxfp4_experts = by_group(mxfp4_experts, _like_first)
        self.int4_experts = by_group(int4_experts, _like_first)
        self.packed_linear = by_group(packed_linear, _fake_packed, backward=self._packed_linear_backward)
        self.quantized_linear = by_group(quantized_linear)
        self.grouped_linear = by_group(grouped_linear, _fake_grouped, backward=self._grouped_linear_backward)
        self.short_conv = define(short_conv, _like_first, backward=self.short_conv_backward)
        self.kda_prefill = define(kda_prefill, _fake_prefill, backward=self.kda_prefill_backward)
        self.kda_step = define(kda_step, _like_first, mutates=("window", "state"))
        self.attention = define(attention, _fake_attention)
        self.mla_decode = define(mla_decode, _like_first)
        self.index_scores = define(index_scores, _fake_index)
        self.sparse_mla = define(sparse_mla, _like_first)

    def _route_backward(
        self, logits_grad: Tensor, _: Tensor, weights_grad: Tensor, x: Tensor, weight: Tensor, *args: Any
    ) -> list[Tensor | None]:
        logits, experts, _ = self.route(x, weight, *args)  # on the same back end, so near ties fall as they did
        (grad,) = differentiate(choice_weights, [weights_grad], logits, experts, *args[-3:])
        grad = grad + logits_grad
        return [
            (grad.to(weight.dtype) @ weight).to(x.dtype) if x.requires_grad else None,
            (grad.T.to(x.dtype) @ x).to(weight.dtype) if weight.requires_grad else None,
        ]

    def _packed_linear_backward(self, grad: Tensor, x: Tensor, *args: Any) -> list[Tensor]:
        codes, scales, ends, coding, block, transposed = args
        return [self.packed_linear(grad, codes, scales, ends, coding, block, not transposed)]

    def _grouped_linear_backward(self, grad: Tensor, x: Tensor, weight: Tensor, ends: Tensor) -> list[Tensor | None]:
        return [
            self.grouped_linear(grad, weight.mT, ends) if x.requires_grad else None,
            self.grouped_outer(grad, x, ends) if weight.requires_grad else None,
        ]


WITH_KERNELS = Operators(use_kernels=True)
TORCH_ONLY = Operators(use_kernels=False)


def backends_of(name: str, form: Form, device: torch.device, dtype: torch.dtype) -> list[str]:
    """Those that an NPU runs a decoding step's call on, in turn. They are checked now, unless they have been."""
    reference = inspect.unwrap(getattr(TORCH_ONLY, name))
    return list(proven_backends(reference, optional_build(), device, dtype, form)[PHASES[0]])


class OperatorModule(nn.Module):
    """A module that computes through `self.ops`, so that kernels can be switched off for one model alone."""

    kernels_enabled = True
    ranks = 1  # that share out its heads or channels

    @property
    def ops(self) -> Operators:
        return WITH_KERNELS if self.kernels_enabled else TORCH_ONLY

    def calls(self) -> Iterator[tuple[str, Form]]:
        """The operators that it runs for inference, with their forms. They are checked before its weights are read."""
        yield from ()
