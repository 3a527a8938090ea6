"""Routed experts as two grouped products over rows sorted by expert. Adapters can get between the steps."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..ops.operators import OperatorModule

MATRICES = ("w1", "w3", "w2")  # gate, up and down, by K3's names
_TOKENS_AT_ONCE = 8192  # bounds the scratch memory, which is 520 KB a token for K3


class Adapter(NamedTuple):
    """Adds `scale * b @ a` to one matrix of each expert."""

    matrix: str
    a: Tensor  # [experts, rank, inputs]
    b: Tensor  # [experts, outputs, rank]
    scale: float


class ExpertMatrix(nn.Module):
    """Stands for one matrix of every expert, so that PEFT has a module to wrap. It holds nothing, and is not called."""

    def adapters(self) -> list[Adapter]:
        return []

    def extra_repr(self) -> str:
        return "adapted through kimi_hf.prepare_lora and kimi_hf.load_adapter"  # PEFT's refusal quotes this


def adapters_of(experts: nn.Module) -> list[Adapter]:
    matrices: list[Any] = [module for name, module in experts._modules.items() if name in MATRICES]
    return [adapter for matrix in matrices for adapter in matrix.adapters()]


class SortedExperts(OperatorModule):
    """Its own parameters are stacks, with an entry for each expert."""

    def __init__(
        self,
        shape: tuple[int, int, int],  # the experts, the width that they read and write, and their inner width
        activation: tuple[str, float | None, float | None],
    ) -> None:
        super().__init__()
        self.num_experts, self.width, self.inner = shape
        self.activation = activation
        for name in MATRICES:
            self.add_module(name, ExpertMatrix())

    def product(self, matrix: str, rows: Tensor, ends: Tensor) -> Tensor:
        """Sorted rows through "gate_up" or "down". `ends` says where each expert's rows end."""
        raise NotImplementedError

    def forward_sorted(self, x: Tensor, experts: Tensor, weights: Tensor, *, adapters: Sequence[Adapter]) -> Tensor:
        """The weighted sum of each token's experts, [tokens, width]. Nothing is read back to the host."""
        if len(x) > _TOKENS_AT_ONCE:
            pieces = zip(*(tensor.split(_TOKENS_AT_ONCE) for tensor in (x, experts, weights)), strict=True)
            return torch.cat([self.forward_sorted(*piece, adapters=adapters) for piece in pieces])
        return self._forward_piece(x, experts, weights, adapters)

    def _forward_piece(self, x: Tensor, experts: Tensor, weights: Tensor, adapters: Sequence[Adapter]) -> Tensor:
        # Expert parallelism marks another rank's expert with `num_experts`. Every row needs a group here.
        weights = weights.masked_fill(experts >= self.num_experts, 0)
        chosen, order = experts.flatten().clamp_max(self.num_experts - 1).float().sort(stable=True)  # NPUs sort floats
        ends = torch.searchsorted(chosen, torch.arange(self.num_experts, device=x.device).float(), right=True)
        places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))

        def adapted(matrix: str, rows: Tensor, products: Tensor) -> Tensor:
            for adapter in adapters:
                if adapter.matrix == matrix:
                    products = products + self._low_rank(adapter, rows.to(products.dtype), chosen, ends)
            return products

        rows = _Reorder.apply(x, order // experts.shape[1], places)
        gate, up = self.product("gate_up", rows, ends).chunk(2, -1)
        gate, up = adapted("w1", rows, gate), adapted("w3", rows, up)
        rows = self.ops.glu(gate, up, *self.activation)
        del gate, up
        rows = _Reorder.apply(adapted("w2", rows, self.product("down", rows, ends)), places, order)
        return (weights.to(rows.dtype).unsqueeze(1) @ rows.unflatten(0, experts.shape)).squeeze(1).to(x.dtype)

    def _low_rank(self, adapter: Adapter, rows: Tensor, chosen: Tensor, ends: Tensor) -> Tensor:
        a, b = adapter.a, adapter.b
        if len(rows) < len(a) and not torch.is_grad_enabled():  # decoding should not cast every expert's adapter
            a, b = (factor.index_select(0, chosen.long()) for factor in (a, b))
            ends = torch.arange(1, len(rows) + 1, device=rows.device)
        reduced = self.ops.grouped_linear(rows, a.to(rows.dtype), ends)
        return self.ops.grouped_linear(reduced * adapter.scale, b.to(rows.dtype), ends)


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
