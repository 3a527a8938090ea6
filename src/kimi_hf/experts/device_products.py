"""Multiplies experts whose stacks are on the tokens' device: in one operator, or as two grouped products."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from ..formats.packed_linear import packed_product, product_calls, rounding_form, rounds_inputs
from ..layers.checkpointing import kept_for_backward
from ..ops.dispatch import TORCH_ONLY, WITH_KERNELS, Operators
from ..ops.graph_cuts import graph_break
from ..ops.kernel_loader import interpreting, trusted_build
from ..ops.self_check.cases import Form, experts_form
from .host_products import HostProducts, addresses_in, host_products_for
from .spec import Adapter, ExpertSpec, Stacks

_PAIRS_AT_ONCE = 1 << 17  # bounds the scratch memory, which is 32 KB a pair for K3


@dataclass(frozen=True)
class Products:
    """One call's way of multiplying a layer's experts. A pair is one of a token's choices."""

    spec: ExpertSpec
    use_kernels: bool
    adapters: Sequence[Adapter] = ()
    only_for_gradients: bool = False  # whether nobody reads the result's values

    @property
    def ops(self) -> Operators:
        return WITH_KERNELS if self.use_kernels else TORCH_ONLY

    def differentiates(self, *tensors: Tensor) -> bool:
        factors = (factor for adapter in self.adapters for factor in (adapter.a, adapter.b))
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*tensors, *factors))

    def on_host(self, x: Tensor) -> HostProducts | None:
        """Gives the host's kernel, if that can take these experts. It has no backward pass."""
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
        """Gives the weighted sum of each token's experts, [tokens, width]. Nothing is read back from a device."""
        trains = self.differentiates(x, weights, *stacks.values())
        in_place = x.is_cpu and not (trains or interpreting() or torch.compiler.is_compiling())
        if in_place and adapted_as is None and (host := self.on_host(x)):
            return graph_break(self._with_host, host, stacks, x, experts, weights)
        if not trains and (fused := self.fused(stacks, x)):
            return fused(x, experts, weights, *self.operands(stacks), *self.spec.activation)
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
        sums = (host.start(addresses, rows, chosen, by, rows, self.adapters, self.ops)() for rows, chosen, by in pieces)
        return torch.cat([part.to(x.dtype) for part in sums])

    def calls(self, stacks: Stacks) -> Iterator[tuple[str, Form]]:
        """Yields the operators that `multiply` runs for inference, with their forms."""
        spec = self.spec
        if spec.fused_operator and spec.down:
            yield spec.fused_operator, experts_form(spec.width, spec.operands("gate_up", stacks)[1], spec.activation)
            if not rounding_form(spec.down, spec.tensors("down", stacks), grouped=True):
                return
        yield from ((name, {"width": spec.width}) for name in ("sort_rows", "sum_rows"))
        yield "glu", {"width": spec.inner, "activation": spec.activation}
        for which in ("gate_up", "down"):
            if form := spec.format_of(which):
                yield from product_calls(form, spec.tensors(which, stacks), grouped=True)
            else:
                yield "grouped_linear", dict(zip(("outputs", "inputs"), stacks[f"{which}_proj"].shape[1:], strict=True))

    def fused(self, stacks: Stacks, x: Tensor) -> Callable[..., Tensor] | None:
        """Gives the one operator that runs the whole block in inference, if there is one."""
        if self.adapters or self._rounds(stacks, x):
            return None
        if self.spec.by_output and self.use_kernels and x.dtype != torch.float64 and not torch.compiler.is_compiling():
            return getattr(trusted_build(x), "int4_rows_experts", None)
        return getattr(self.ops, self.spec.fused_operator) if self.spec.fused_operator else None

    def _rounds(self, stacks: Stacks, x: Tensor) -> bool:
        form = self.spec.gate_up
        return bool(self.use_kernels and form and rounds_inputs(form, self.spec.tensors("gate_up", stacks), x, True))

    def operands(self, stacks: Stacks) -> list[Tensor]:
        return [*self.spec.operands("gate_up", stacks), *self.spec.operands("down", stacks)]

    def _product(self, stacks: Stacks, which: str, rows: Tensor, ends: Tensor) -> Tensor:
        """Multiplies sorted rows by "gate_up" or "down". `ends` says where each expert's rows end."""
        if (form := self.spec.format_of(which)) is None:
            weight = stacks[f"{which}_proj"]
            return self.ops.grouped_linear(rows.to(weight.dtype), weight, ends)
        return packed_product(self.ops, form, self.spec.tensors(which, stacks), rows, ends)

    def _sorted(
        self, stacks: Stacks, x: Tensor, experts: Tensor, weights: Tensor, partial: bool, adapted_as: Tensor | None
    ) -> Tensor:
        """Takes rows that are sorted by expert through each step in turn, so that adapters can get between steps."""
        spec, count = self.spec, len(next(iter(stacks.values())))
        fusable = spec.fused_operator and self.use_kernels and not (partial or torch.compiler.is_compiling())
        if fusable and spec.down and (kernel := getattr(trusted_build(x), "trainable_experts", None)):
            with suppress(NotImplementedError):  # the general path runs on kernels too
                operands = self.operands(stacks)
                kept = (lambda _: torch.empty_like(x)) if self.only_for_gradients else kept_for_backward
                return kernel(x, experts, weights, operands, spec.down.coding, spec.activation, self.adapters, kept)

        if partial:  # every row needs a group
            weights, experts = weights.masked_fill(experts >= count, 0), experts.clamp_max(count - 1)
        rows, ends, places = self.ops.sort_rows(x, experts, count)
        # Decoding takes an adapter's entry for each row, since it should not cast every expert's.
        if adapted_as is None and len(rows) < count and not torch.is_grad_enabled():
            adapted_as = experts
        by_row = None
        if adapted_as is not None and self.adapters:
            by_row = adapted_as.flatten().index_select(0, places.float().argsort())

        def adapted(matrix: str, rows: Tensor, products: Tensor) -> Tensor:
            for adapter in self.adapters:
                if adapter.matrix == matrix and by_row is None:
                    products = products + adapter.apply(self.ops, rows.to(products.dtype), ends)
                elif adapter.matrix == matrix and by_row is not None:
                    each = torch.arange(1, len(rows) + 1, device=rows.device)
                    products = products + adapter.select(by_row.long()).apply(self.ops, rows.to(products.dtype), each)
            return products

        gate, up = self._product(stacks, "gate_up", rows, ends).chunk(2, -1)
        gate, up = adapted("w1", rows, gate), adapted("w3", rows, up)
        rows = self.ops.glu(gate, up, *spec.activation)
        del gate, up
        rows = adapted("w2", rows, self._product(stacks, "down", rows, ends))
        return self.ops.sum_rows(rows, places, weights).to(x.dtype)
