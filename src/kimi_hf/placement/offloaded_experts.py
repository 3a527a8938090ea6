"""Routed experts that rest off the device. A step brings in those that it routes to, and so does its backward pass."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from ..layers.kept_results import once
from ..layers.sorted_experts import MATRICES, Adapter, adapters_of
from ..quantization.packed_linear import PackedModule, moved_only
from .expert_cache import ExpertCache, Slots
from .expert_store import ExpertStore, Stacks, copy_to_host
from .expert_transfers import send

_TOKENS_AT_ONCE = 16384  # bounds the outputs that wait to be summed, 112 KiB a token for K3


class _Wave(NamedTuple):
    pairs: Tensor | None  # the (token, choice) pairs that it serves, as flat indices; None if it serves all
    members: Tensor | None  # for the adapters: which of the store's experts each of its slots holds
    compute: Callable[..., Tensor]  # from inputs [pairs, width], weights [pairs, 1] and factors to outputs

    def select(self, factors: Sequence[Tensor]) -> list[Tensor]:
        """The adapters' stacks, in the order of the slots."""
        return [] if self.members is None else [factor.index_select(0, self.members) for factor in factors]


def routed_experts(model: Any) -> dict[str, nn.Module]:
    """The decoder's, which can be offloaded. Their parameters are stacks, and they take (x, experts, weights)."""
    inside = set(model.get_decoder().modules())
    modules = ((name, module) for name, module in model.named_modules() if module in inside)
    return {name: module for name, module in modules if name.endswith(".experts") and stacks_of(module)}


def stacks_of(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters(recurse=False))


class OffloadedExperts(nn.Module):
    """Takes the place of `module`, and its weights from `store`. They are frozen, and are not in the state dict.

    A choice outside `store.experts` adds nothing to the sum.
    """

    def __init__(self, module: Any, store: ExpertStore, cache: ExpertCache) -> None:
        super().__init__()
        self.arithmetic, self.store, self.cache = module, store, cache
        cache.experts += len(store.experts)
        for name in MATRICES:  # adapters have the same names, wherever the experts are
            self.add_module(name, module._modules.pop(name))
        for name, stack in stacks_of(module).items():
            delattr(module, name)
            # Stacks of no experts keep the shapes, and follow `.to(dtype)` as the weights would.
            self.register_buffer(name, stack.new_empty(0, *stack.shape[1:]), persistent=False)

    @property
    def like(self) -> Stacks:
        return dict(self.named_buffers(recurse=False))

    @torch.compiler.disable
    def forward(self, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        adapters = adapters_of(self)
        factors = [factor for adapter in adapters for factor in (adapter.a, adapter.b)]
        if len(x) <= _TOKENS_AT_ONCE:
            return _InWaves.apply(self, adapters, x, experts, weights, *factors)
        pieces = zip(*(tensor.split(_TOKENS_AT_ONCE) for tensor in (x, experts, weights)), strict=True)
        return torch.cat([_InWaves.apply(self, adapters, *piece, *factors) for piece in pieces])

    @contextmanager
    def waves(self, experts: Tensor, adapters: Sequence[Adapter]) -> Iterator[Iterator[_Wave]]:
        chosen = experts.cpu().long()  # the one point at which the host waits for the device
        with self.cache.reserve(self.like, experts.device) as slots:
            yield self._waves(slots, chosen, adapters, experts.device)

    def _waves(
        self, slots: Slots, chosen: Tensor, adapters: Sequence[Adapter], device: torch.device
    ) -> Iterator[_Wave]:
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
            members = None
            if adapters:
                held = {slot: expert - self.store.experts.start for expert, slot in wave.items()}
                members = send(chosen.new_tensor([held.get(slot, 0) for slot in range(first, last + 1)]), device)
            yield _Wave(pairs, members, partial(self._compute, stacks, send(indices, device), adapters))

    def _compute(
        self, stacks: Stacks, indices: Tensor, adapters: Sequence[Adapter], x: Tensor, weights: Tensor, *factors: Tensor
    ) -> Tensor:
        module = copy.copy(self.arithmetic)
        vars(module).update(stacks, num_experts=len(next(iter(stacks.values()))))
        if not adapters:
            return type(module).forward(module, x, indices, weights)
        selected = zip(adapters, factors[::2], factors[1::2], strict=True)
        adapters = [adapter._replace(a=a, b=b) for adapter, a, b in selected]
        return module.forward_sorted(x, indices, weights, adapters=adapters)

    def writable_entries(self) -> list[Stacks]:
        """Each expert's tensors, after a move to host memory of their own: files and shared stores stay as they are."""
        self.store = copy_to_host(self.store.read, self.store.experts, self.like, self.store.pinned)
        self.cache.slots.clear()
        return [{name: whole for name, (whole,) in self.store.read(expert).items()} for expert in self.store.experts]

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
    def forward(
        ctx: Any,
        module: OffloadedExperts,
        adapters: list[Adapter],
        x: Tensor,
        experts: Tensor,
        weights: Tensor,
        *factors: Tensor,
    ) -> Tensor:
        kind = x.device.type
        ctx.module, ctx.adapters = module, adapters
        ctx.autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        ctx.save_for_backward(x, experts, weights, *factors)
        return once(partial(_InWaves._compute, module, adapters, x, experts, weights, factors))

    @staticmethod
    def _compute(
        module: OffloadedExperts,
        adapters: list[Adapter],
        x: Tensor,
        experts: Tensor,
        weights: Tensor,
        factors: Sequence[Tensor],
    ) -> Tensor:
        outputs = None
        with module.waves(experts, adapters) as waves:
            for wave in waves:
                out = wave.compute(*_by_pair(wave.pairs, weights, x), *wave.select(factors))
                if wave.pairs is None:
                    return out
                outputs = out.new_zeros(experts.numel(), x.shape[1]) if outputs is None else outputs
                outputs.index_copy_(0, wave.pairs, out)
        return torch.zeros_like(x) if outputs is None else _by_token(outputs, experts)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, experts, weights, *factors = ctx.saved_tensors
        x_grads, weight_grads = x.new_zeros(experts.numel(), x.shape[1]), weights.new_zeros(experts.numel(), 1)
        factor_grads = [torch.zeros_like(factor) for factor in factors]
        with ctx.module.waves(experts, ctx.adapters) as waves:
            for wave in waves:
                wave_grad, *inputs = _by_pair(wave.pairs, weights, grad, x)
                leaves = [tensor.detach().requires_grad_() for tensor in (*inputs, *wave.select(factors))]
                with torch.enable_grad(), torch.autocast(*ctx.autocast):
                    out = wave.compute(*leaves)
                x_grad, weight_grad, *selected_grads = torch.autograd.grad(out, leaves, wave_grad)
                for total, selected in zip(factor_grads, selected_grads, strict=True):
                    total.index_add_(0, wave.members, selected)
                if wave.pairs is None:
                    return None, None, x_grad, None, weight_grad, *factor_grads
                x_grads.index_copy_(0, wave.pairs, x_grad)
                weight_grads.index_copy_(0, wave.pairs, weight_grad)
        return None, None, _by_token(x_grads, experts), None, weight_grads.view(weights.shape), *factor_grads


def _by_pair(pairs: Tensor | None, weights: Tensor, *by_token: Tensor) -> tuple[Tensor, ...]:
    """Each pair's row of each of `by_token`, and then its weight. Without pairs, the tokens go as they are."""
    if pairs is None:
        return *by_token, weights
    tokens = pairs // weights.shape[1]
    return *(x.index_select(0, tokens) for x in by_token), weights.reshape(-1, 1).index_select(0, pairs)


def _by_token(by_pair: Tensor, experts: Tensor) -> Tensor:
    total = by_pair.unflatten(0, experts.shape).sum(1, dtype=torch.promote_types(by_pair.dtype, torch.float32))
    return total.to(by_pair.dtype)
