"""The table of operators. Each runs on its kernel where there is one, and on its torch reference elsewhere.

The kernel repo exports its kernels under the same names, with the same signatures.
"""

import functools
import inspect
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, ParamSpec, TypeVar, cast

import torch
from torch import Tensor, nn

from ..upstream.torch_internals import tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from .attention import attention, choose_tokens, mla_decode, sparse_mla
from .gradients import (
    differentiate,
    gated_rms_norm_backward,
    glu_backward,
    is_float,
    is_offsets,
    kda_prefill_backward,
    residual_mix_backward,
    rms_norm_backward,
    short_conv_backward,
    sparse_mla_backward,
)
from .graph_cuts import graph_break
from .kda import kda_prefill, kda_step, short_conv
from .kernel_loader import optional_build, trusted_build
from .moe import choice_weights, glu, grouped_linear, grouped_outer, linear_sum, route, sort_rows, sum_rows
from .norms import gated_rms_norm, residual_mix, rms_norm
from .packed_products import int4_experts, matrix_shape, mxfp4_experts, packed_linear, quantized_linear
from .self_check.cases import PHASES, Form, form_of, phase_of
from .self_check.choice import needs_proof, proven_backends, proven_kernel

P = ParamSpec("P")
R = TypeVar("R")

# Copies of this package, saved in checkpoints, can share a process. Each registers its operators under its own name.
_NAMESPACE = "kimi_hf" if __package__ == "kimi_hf.ops" else f"kimi_hf_{zlib.crc32(__name__.encode()):x}"


def computed_type(device: torch.device, plain: torch.dtype) -> torch.dtype:
    """Gives the type in which a linear layer computes on this device: autocast's, or else `plain`."""
    kind = device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else plain


def operator(
    reference: Callable[P, R],
    fake: Callable[..., R] | None = None,
    *,
    use_kernels: bool,
    backward: Callable[..., Sequence[Tensor | None]] | None = None,
    mutates: tuple[str, ...] = (),
    reads_back: bool = False,
) -> Callable[P, R]:
    """Makes the operator that `reference` defines. Its first argument decides the device; all are positional.

    `fake` gives empty outputs, for `torch.compile`; operators that are never compiled need none. `backward` is as
    in `gradients.py`. Without it backward runs the reference again, so an operator that `mutates` its arguments
    runs on the reference when it needs gradients. A reference that `reads_back` values cannot be captured.
    """
    name = reference.__name__

    def on_reference(*args: Any) -> Any:
        device = args[0].device.type
        if device != "meta" and torch.is_autocast_enabled(device):  # the references choose their own precision
            with torch.autocast(device, enabled=False):
                return cast(Any, reference)(*args)
        return cast(Any, reference)(*args)

    def find_kernel(args: tuple[Any, ...]) -> Callable[..., Any] | None:
        if not use_kernels or not (x := args[0]).numel():
            return None
        if needs_proof(name, x.device):
            call = form_of(name, args), phase_of(name, args)
            return proven_kernel(reference, optional_build(), x.device, x.dtype, *call)
        return getattr(trusted_build(x), name, None)

    def run(*args: Any) -> Any:
        if kernel := find_kernel(args):
            try:
                return kernel(*args)
            except NotImplementedError as limit:
                _warn_once(f"{name} runs on the slower torch operator: {limit}")
        return graph_break(on_reference, *args) if reads_back else on_reference(*args)

    def run_opaque(*args: Any) -> Any:
        # A custom op may not return its input, and the compiler relies on the layout that `fake` declared.
        return tree_map_only(Tensor, lambda out: out.clone() if out is args[0] else out.contiguous(), run(*args))

    def reference_backward(*args: Any) -> list[Tensor | None]:
        grads, args = args[: -reference.__code__.co_argcount], args[-reference.__code__.co_argcount :]
        found = iter(differentiate(on_reference, grads, *args, wanted=lambda x: x.requires_grad))
        return [next(found) if x.requires_grad else None for x in tree_leaves(args, is_offsets) if is_float(x)]

    if fake is None:
        return cast(Callable[P, R], functools.wraps(reference)(run))

    custom_op = torch.library.custom_op(
        f"{_NAMESPACE}::{name}{'' if use_kernels else '_reference'}",
        run_opaque,
        mutates_args=mutates,
        schema=torch.library.infer_schema(reference, mutates_args=mutates),
    )
    custom_op.register_fake(fake)

    @functools.wraps(reference)
    def call(*args: Any) -> Any:
        if torch.is_grad_enabled() and any(is_float(x) and x.requires_grad for x in tree_leaves(args, is_offsets)):
            if torch.compiler.is_compiling() or mutates or not find_kernel(args):
                return on_reference(*args)
            leaves, structure = tree_flatten(args, is_offsets)
            return _OnKernel.apply(run_opaque, backward or reference_backward, structure, *leaves)
        # Going through the dispatcher costs more than a small kernel takes, so only compiled code does.
        return custom_op(*args) if torch.compiler.is_compiling() else run(*args)

    return cast(Callable[P, R], call)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


class _OnKernel(torch.autograd.Function):
    """Runs a kernel's forward pass, and saves only its inputs."""

    @staticmethod
    def forward(
        ctx: Any, kernel: Callable[..., Any], backward: Callable[..., Any], structure: Any, *leaves: Any
    ) -> Any:
        ctx.gradients, ctx.structure = backward, structure
        ctx.constants = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        ctx.save_for_backward(*(leaf if isinstance(leaf, Tensor) else None for leaf in leaves))
        return kernel(*tree_unflatten(leaves, structure))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        leaves = [
            constant if tensor is None else tensor.detach().requires_grad_(needed)
            for constant, tensor, needed in zip(ctx.constants, ctx.saved_tensors, ctx.needs_input_grad[3:], strict=True)
        ]
        found = iter(ctx.gradients(*grads, *tree_unflatten(leaves, ctx.structure)))
        return None, None, None, *(next(found, None) if is_float(leaf) else None for leaf in leaves)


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
    cu_seqlens, (_, heads, dim) = args[-2], q.shape
    return _like_first(q), q.new_empty(len(cu_seqlens) - 1, heads, dim, dim, dtype=torch.float32)


def _fake_attention(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    return q.new_empty(*q.shape[:2], v.shape[-1])


def _fake_grouped(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[1])


def _fake_packed(x: Tensor, codes: Tensor, *args: Any) -> Tensor:
    coding, _, transposed = args[-3:]
    return x.new_empty(x.shape[0], matrix_shape(codes, coding)[transposed])


def _fake_choice(q: Tensor, weights: Tensor, keys: Tensor, *args: Any) -> Tensor:
    count, pages = args[-2:]
    slots = keys.shape[1] * (1 if pages is None else pages.shape[1])
    return q.new_empty(*q.shape[:2], torch.sym_min(count, slots), dtype=torch.int32)


class Operators:
    def __init__(self, use_kernels: bool) -> None:
        define = partial(operator, use_kernels=use_kernels)
        self.rms_norm_backward = define(rms_norm_backward)
        self.gated_rms_norm_backward = define(gated_rms_norm_backward)
        self.residual_mix_backward = define(residual_mix_backward)
        self.glu_backward = define(glu_backward)
        self.short_conv_backward = define(short_conv_backward)
        self.kda_prefill_backward = define(kda_prefill_backward)
        self.sparse_mla_backward = define(sparse_mla_backward)
        self.grouped_outer = define(grouped_outer)
        self.linear_sum = define(linear_sum)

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
        self.choose_tokens = define(choose_tokens, _fake_choice)
        self.sparse_mla = define(sparse_mla, _like_first, backward=self.sparse_mla_backward)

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
    """Lists the back ends that an NPU tries, in turn, for a decoding step's call. Unchecked ones are checked now."""
    reference = inspect.unwrap(getattr(TORCH_ONLY, name))
    return list(proven_backends(reference, optional_build(), device, dtype, form)[PHASES[0]])


class OperatorModule(nn.Module):
    """A module that computes through `self.ops`, so that kernels can be switched off for one model alone."""

    kernels_enabled = True

    @property
    def ops(self) -> Operators:
        return WITH_KERNELS if self.kernels_enabled else TORCH_ONLY

    def calls(self) -> Iterator[tuple[str, Form]]:
        """Yields the module's operators for inference, with their forms, to be checked before weights are read."""
        yield from ()
