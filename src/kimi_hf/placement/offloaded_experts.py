"""Routed experts that rest off the device. A step brings in those that it routes to, and so does its backward pass."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..quantization.packed_linear import PackedModule, moved_only
from .expert_cache import ExpertCache, Slots
from .expert_store import ExpertStore, Stacks
from .expert_transfers import send

_TOKENS_AT_ONCE = 16384  # bounds the outputs that wait to be summed, 112 KiB a token for K3

# The (token, choice) pairs that a wave serves, as flat indices, and the function from their inputs [pairs, width] and
# weights [pairs, 1] to their outputs. A wave that serves every pair has None, and takes the tokens as they are.
_Wave = tuple[Tensor | None, Callable[[Tensor, Tensor], Tensor]]


def routed_experts(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that can be offloaded. Their parameters are stacks, and they take (x, experts, weights)."""
    modules = model.named_modules()
    return {name: module for name, module in modules if name.endswith(".experts") and stacks_of(module)}


def stacks_of(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters(recurse=False))


class OffloadedExperts(nn.Module):
    """Takes the place of `module`, and its weights from `store`. They are frozen, and are not in the state dict.

    A choice outside `store.experts` adds nothing to the sum.
    """

    def __init__(self, module: nn.Module, store: ExpertStore, cache: ExpertCache) -> None:
        super().__init__()
        self.arithmetic, self.store, self.cache = module, store, cache
        cache.experts += len(store.experts)
        for name, stack in stacks_of(module).items():
            delattr(module, name)
            # Stacks of no experts keep the shapes, and follow `.to(dtype)` as the weights would.
            self.register_buffer(name, stack.new_empty(0, *stack.shape[1:]), persistent=False)

    @property
    def like(self) -> Stacks:
        return dict(self.named_buffers(recurse=False))

    @torch.compiler.disable
    def forward(self, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        if len(x) <= _TOKENS_AT_ONCE:
            return _InWaves.apply(self, x, experts, weights)
        pieces = zip(*(tensor.split(_TOKENS_AT_ONCE) for tensor in (x, experts, weights)), strict=True)
        return torch.cat([_InWaves.apply(self, *piece) for piece in pieces])

    @contextmanager
    def waves(self, experts: Tensor) -> Iterator[Iterator[_Wave]]:
        chosen = experts.cpu().long()  # the one point at which the host waits for the device
        with self.cache.reserve(self.like, experts.device) as slots:
            yield self._waves(slots, chosen, experts.device)

    def _waves(self, slots: Slots, chosen: Tensor, device: torch.device) -> Iterator[_Wave]:
        routed, places = chosen.unique(return_inverse=True)
        routed = routed.tolist()
        for wave in slots.waves(self.store, [expert for expert in routed if expert in self.store.experts]):
            # Kernels choose their tiles by the pairs per expert, so they are shown no more slots than they need.
            first, last = min(wave.values()), max(wave.values())
            stacks = {name: stack[first : last + 1] for name, stack in slots.stacks.items()}
            table = [wave[expert] - first if expert in wave else -1 for expert in routed]
            indices, pairs = chosen.new_tensor(table, dtype=torch.int32)[places], None
            if len(wave) < len(routed):
                served = (indices.flatten() >= 0).nonzero().flatten()
                indices, pairs = indices.flatten()[served, None], send(served, device)
            yield pairs, partial(self._compute, stacks, send(indices, device))

    def _compute(self, stacks: Stacks, indices: Tensor, x: Tensor, weights: Tensor) -> Tensor:
        module = copy.copy(self.arithmetic)
        vars(module).update(stacks, num_experts=len(next(iter(stacks.values()))))
        return type(module).forward(module, x, indices, weights)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.cache.slots.clear()  # the model may be leaving their device
        return super()._apply(partial(moved_only, fn) if isinstance(self.arithmetic, PackedModule) else fn, recurse)

    def extra_repr(self) -> str:
        return f"experts {self.store.experts.start} to {self.store.experts.stop - 1}, on {self.store.place}"


class _InWaves(torch.autograd.Function):
    """Saves no expert for backward: by then its slot holds another.

    Each pair's result has a row of its own until all are summed, because atomic adds would vary from run to run.
    """

    @staticmethod
    def forward(ctx: Any, module: OffloadedExperts, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        kind = x.device.type
        ctx.module, ctx.autocast = module, (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
        ctx.save_for_backward(x, experts, weights)
        outputs = None
        with module.waves(experts) as waves:
            for pairs, compute in waves:
                if pairs is None:
                    return compute(x, weights)
                outputs = x.new_zeros(experts.numel(), x.shape[1]) if outputs is None else outputs
                outputs.index_copy_(0, pairs, compute(*_by_pair(pairs, weights, x)))
        return torch.zeros_like(x) if outputs is None else _by_token(outputs, experts)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None, Tensor]:
        x, experts, weights = ctx.saved_tensors

        def gradients(compute: Callable[..., Tensor], grad: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
            leaves = [tensor.detach().requires_grad_() for tensor in inputs]
            with torch.enable_grad(), torch.autocast(*ctx.autocast):
                return torch.autograd.grad(compute(*leaves), leaves, grad)

        x_grads, weight_grads = x.new_zeros(experts.numel(), x.shape[1]), weights.new_zeros(experts.numel(), 1)
        with ctx.module.waves(experts) as waves:
            for pairs, compute in waves:
                if pairs is None:
                    x_grad, weight_grad = gradients(compute, grad, x, weights)
                    return None, x_grad, None, weight_grad
                x_grad, weight_grad = gradients(compute, *_by_pair(pairs, weights, grad, x))
                x_grads.index_copy_(0, pairs, x_grad)
                weight_grads.index_copy_(0, pairs, weight_grad)
        return None, _by_token(x_grads, experts), None, weight_grads.view(weights.shape)


def _by_pair(pairs: Tensor, weights: Tensor, *by_token: Tensor) -> tuple[Tensor, ...]:
    """Each pair's row of each of `by_token`, and then its weight."""
    tokens = pairs // weights.shape[1]
    return *(x.index_select(0, tokens) for x in by_token), weights.reshape(-1, 1).index_select(0, pairs)


def _by_token(by_pair: Tensor, experts: Tensor) -> Tensor:
    total = by_pair.unflatten(0, experts.shape).sum(1, dtype=torch.promote_types(by_pair.dtype, torch.float32))
    return total.to(by_pair.dtype)
