"""References for the backward operators: autograd through the forward references.

Each takes the gradients of an operator's outputs and then its arguments. It returns the gradient of each
floating-point tensor among those arguments, in their order.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..upstream.torch_internals import tree_leaves, tree_map
from .attention import sparse_mla
from .kda import kda_prefill, short_conv
from .moe import glu
from .norms import gated_rms_norm, residual_mix, rms_norm


def is_float(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()


def is_offsets(x: Any) -> bool:
    """Marks a list of integers as one leaf. Walking those of a thousand documents takes longer than a kernel."""
    return type(x) is list and bool(x) and type(x[0]) is int


def differentiate(
    function: Callable[..., Any], grads: Sequence[Tensor], *arguments: Any, wanted: Callable[[Any], bool] = is_float
) -> list[Tensor]:
    """Runs `function` again, for the gradients of the `wanted` tensors."""
    arguments = tree_map(
        lambda x: x.detach().requires_grad_(wanted(x)) if is_float(x) else x, arguments, is_leaf=is_offsets
    )
    inputs = [x for x in tree_leaves(arguments, is_offsets) if is_float(x) and x.requires_grad]
    with torch.enable_grad():
        outputs = tree_leaves(function(*arguments))
    live = [(output, grad) for output, grad in zip(outputs, grads, strict=True) if output.requires_grad]
    return list(torch.autograd.grad([o for o, _ in live], inputs, [g for _, g in live], materialize_grads=True))


def rms_norm_backward(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> list[Tensor]:
    return differentiate(rms_norm, [grad], x, weight, eps)


def gated_rms_norm_backward(grad: Tensor, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> list[Tensor]:
    return differentiate(gated_rms_norm, [grad], x, gate, weight, eps)


def residual_mix_backward(
    stream_grad: Tensor,
    grad: Tensor,
    stream: Tensor,
    update: Tensor | None,
    bank: list[Tensor],
    score_norm: Tensor | None,
    score_proj: Tensor | None,
    weight: Tensor,
    eps: float,
) -> list[Tensor]:
    return differentiate(residual_mix, [stream_grad, grad], stream, update, bank, score_norm, score_proj, weight, eps)


def glu_backward(
    grad: Tensor, gate: Tensor, up: Tensor, activation: str, beta: float | None, linear_beta: float | None
) -> list[Tensor]:
    return differentiate(glu, [grad], gate, up, activation, beta, linear_beta)


def short_conv_backward(
    grad: Tensor, x: Tensor, weight: Tensor, window: Tensor | None, cu_seqlens: list[int]
) -> list[Tensor]:
    return differentiate(short_conv, [grad], x, weight, window, cu_seqlens)


def sparse_mla_backward(
    grad: Tensor, q_latent: Tensor, q_shared: Tensor, latents: Tensor, shared_keys: Tensor, chosen: Tensor, scale: float
) -> list[Tensor]:
    return differentiate(sparse_mla, [grad], q_latent, q_shared, latents, shared_keys, chosen, scale)


def kda_prefill_backward(grad: Tensor, state_grad: Tensor, *arguments: Any) -> list[Tensor]:
    return differentiate(kda_prefill, [grad, state_grad], *arguments)
