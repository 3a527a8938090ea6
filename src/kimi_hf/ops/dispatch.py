"""Runs an operator on its kernel where there is one, and on its torch reference elsewhere."""

import functools
import warnings
import zlib
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from .backend_choice import needs_proof, proven_kernel
from .check_cases import form_of, phase_of
from .gradients import differentiate, is_float
from .graph_cuts import outside
from .kernel_loader import optional_build, trusted_build

P = ParamSpec("P")
R = TypeVar("R")

# Copies of this package, saved in checkpoints, can share a process. Each registers its operators under its own name.
_NAMESPACE = "kimi_hf" if __package__ == "kimi_hf.ops" else f"kimi_hf_{zlib.crc32(__name__.encode()):x}"


def operator(
    reference: Callable[P, R],
    fake: Callable[..., R] | None = None,
    *,
    use_kernels: bool,
    backward: Callable[..., Sequence[Tensor | None]] | None = None,
    mutates: tuple[str, ...] = (),
    reads_back: bool = False,
) -> Callable[P, R]:
    """The operator that `reference` defines. Its first argument decides the device; all are positional.

    `fake` gives empty outputs, for `torch.compile`; operators that serve only backward need none. `backward` is as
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
        return outside(on_reference, *args) if reads_back else on_reference(*args)

    def run_opaque(*args: Any) -> Any:
        # A custom op may not return its input, and the compiler relies on the layout that `fake` declared.
        return tree_map_only(Tensor, lambda out: out.clone() if out is args[0] else out.contiguous(), run(*args))

    def reference_backward(*args: Any) -> list[Tensor | None]:
        grads, args = args[: -reference.__code__.co_argcount], args[-reference.__code__.co_argcount :]
        found = iter(differentiate(on_reference, grads, *args, wanted=lambda x: x.requires_grad))
        return [next(found) if x.requires_grad else None for x in tree_leaves(args) if is_float(x)]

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
        if torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in tree_leaves(args)):
            if torch.compiler.is_compiling() or mutates or not find_kernel(args):
                return on_reference(*args)
            leaves, structure = tree_flatten(args)
            return _OnKernel.apply(run_opaque, backward or reference_backward, structure, *leaves)
        # Going through the dispatcher costs more than a small kernel takes, so only compiled code does.
        return custom_op(*args) if torch.compiler.is_compiling() else run(*args)

    return cast(Callable[P, R], call)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


class _OnKernel(torch.autograd.Function):
    """A kernel's forward pass. Only its inputs are saved."""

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
