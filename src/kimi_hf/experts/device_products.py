"""Multiplies experts whose stacks are on the tokens' device: in one operator, or as two grouped products."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..layers.kept_results import once
from ..ops.graph_cuts import outside
from ..ops.kernel_loader import interpreting, trusted_build
from ..ops.operators import TORCH_ONLY, WITH_KERNELS, Operators
from .expert_spec import Adapter, ExpertSpec, Stacks
from .host_products import HostProducts, addresses_in, host_products_for

_PAIRS_AT_ONCE = 1 << 17  # bounds the scratch memory, which is 32 KB a pair for K3


@dataclass(frozen=True)
class Products:
    """One call's way of multiplying a layer's experts. A pair is one of a token's choices."""

    spec: ExpertSpec
    use_kernels: bool
    adapters: Sequence[Adapter] = ()

    @property
    def ops(self) -> Operators:
        return WITH_KERNELS if self.use_kernels else TORCH_ONLY

    def differentiates(self, *tensors: Tensor) -> bool:
        factors = (factor for adapter in self.adapters for factor in (adapter.a, adapter.b))
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*tensors, *factors))

    def on_host(self, x: Tensor) -> HostProducts | None:
        """The host's kernel, if it can take these experts. It has no backward pass."""
        return host_products_for(self.spec, x.dtype) if self.use_kernels else None

    def multiply(
        self,
        stacks: Stacks,
        x: Tensor,  # [tokens, width]
        experts: Tensor,  # [tokens, top_k], entries of `stacks`
        weights: Tensor,  # [tokens, top_k]
        *,
        partial: bool = False,  # whether a choice may lie beyond the stacks, and then adds nothing
        adapted_as: Tensor | None = None,  # [tokens, top_k], the adapters' entries if those are not the stacks'
    ) -> Tensor:
        """The weighted sum of each token's experts, [tokens, width]. Nothing is read back from a device."""
        trains = self.differentiates(x, weights, *stacks.values())
        in_place = x.is_cpu and not (trains or interpreting() or torch.compiler.is_compiling())
        if in_place and adapted_as is None and (host := self.on_host(x)):
            return outside(self._with_host, host, stacks, x, experts, weights)
        if (fused := self.spec.fused_operator) and not (trains or self.adapters):
            return getattr(self.ops, fused)(x, experts, weights, *self._operands(stacks), *self.spec.activation)
        if experts.numel() <= _PAIRS_AT_ONCE or adapted_as is not None:
            return self._sorted(stacks, x, experts, weights, partial, adapted_as)
        pieces = zip(
            *(tensor.split(_PAIRS_AT_ONCE // experts.shape[1]) for tensor in (x, experts, weights)), strict=True
        )
        return torch.cat([self._sorted(stacks, rows, chosen, by, partial, None) for rows, chosen, by in pieces])

    def _with_host(self, host: HostProducts, stacks: Stacks, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        stacks = {name: stack.contiguous() for name, stack in stacks.items()}
        addresses, tokens = addresses_in(self.spec, stacks), max(1, _PAIRS_AT_ONCE // 8 // experts.shape[1])
        tensors = x.contiguous(), experts.int().contiguous(), weights.float().contiguous()
        pieces = zip(*(tensor.split(tokens) for tensor in tensors), strict=True)
        rest = x.device, self.adapters, self.ops
        sums = (host.prepare(addresses, rows, chosen, by, *rest)(rows)() for rows, chosen, by in pieces)
        return torch.cat([part.to(x.dtype) for part in sums])

    def _operands(self, stacks: Stacks) -> list[Tensor]:
        return [*self.spec.operands("gate_up", stacks), *self.spec.operands("down", stacks)]

    def _product(self, stacks: Stacks, which: str, rows: Tensor, ends: Tensor) -> Tensor:
        """Sorted rows through "gate_up" or "down". `ends` says where each expert's rows end."""
        if (form := self.spec.format_of(which)) is None:
            weight = stacks[f"{which}_proj"]
            return self.ops.grouped_linear(rows.to(weight.dtype), weight, ends)
        block = form.block(rows.shape[1])
        return self.ops.packed_linear(rows, *self.spec.operands(which, stacks), ends, form.coding, block, False)

    def _sorted(
        self, stacks: Stacks, x: Tensor, experts: Tensor, weights: Tensor, partial: bool, adapted_as: Tensor | None
    ) -> Tensor:
        """Rows sorted by expert go through each step in turn, so that adapters can get between the steps."""
        spec, count = self.spec, len(next(iter(stacks.values())))
        fusable = spec.fused_operator and self.use_kernels and not (partial or torch.compiler.is_compiling())
        if fusable and spec.down and (kernel := getattr(trusted_build(x), "trainable_experts", None)):
            with suppress(NotImplementedError):  # the general path runs on kernels too
                operands = self._operands(stacks)
                return kernel(x, experts, weights, operands, spec.down.coding, spec.activation, self.adapters, once)

        if partial:  # every row needs a group
            weights, experts = weights.masked_fill(experts >= count, 0), experts.clamp_max(count - 1)
        chosen, order = experts.flatten().float().sort(stable=True)  # NPUs sort floats
        ends = torch.searchsorted(chosen, torch.arange(count, device=x.device).float(), right=True)
        places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
        # Decoding takes an adapter's entry for each row, since it should not cast every expert's.
        by_row = None if adapted_as is None else adapted_as.flatten().index_select(0, order)
        if by_row is None and len(order) < count and not torch.is_grad_enabled():
            by_row = chosen

        def adapted(matrix: str, rows: Tensor, products: Tensor) -> Tensor:
            for adapter in self.adapters:
                if adapter.matrix == matrix and by_row is None:
                    products = products + adapter.apply(self.ops, rows.to(products.dtype), ends)
                elif adapter.matrix == matrix and by_row is not None:
                    each = torch.arange(1, len(rows) + 1, device=rows.device)
                    products = products + adapter.select(by_row.long()).apply(self.ops, rows.to(products.dtype), each)
            return products

        rows = _Reorder.apply(x, order // experts.shape[1], places)
        gate, up = self._product(stacks, "gate_up", rows, ends).chunk(2, -1)
        gate, up = adapted("w1", rows, gate), adapted("w3", rows, up)
        rows = self.ops.glu(gate, up, *spec.activation)
        del gate, up
        rows = _Reorder.apply(adapted("w2", rows, self._product(stacks, "down", rows, ends)), places, order)
        with torch.autocast(x.device.type, enabled=False):  # backward may run this again, outside autocast
            return (weights.to(rows.dtype).unsqueeze(1) @ rows.unflatten(0, experts.shape)).squeeze(1).to(x.dtype)


class _Reorder(torch.autograd.Function):
    """`x[sources]`, where `places` lists where each row's copies go. So backward needs no atomic adds, which vary."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sources: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        ctx.copies = len(sources) // max(1, len(x))
        return x.index_select(0, sources)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        grad = grad.index_select(0, *ctx.saved_tensors)
        return grad.unflatten(0, (-1, ctx.copies)).sum(1) if ctx.copies > 1 else grad, None, None
