"""Routed experts as two grouped products over rows sorted by expert. Adapters can get between the steps."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..ops.operators import OperatorModule

# Adds to one matrix's products: (matrix, rows, ends, products) to products. The matrix is "gate_up" or "down".
Correction = Callable[[str, Tensor, Tensor, Tensor], Tensor]

_TOKENS_AT_ONCE = 8192  # bounds the scratch memory, which is 520 KB a token for K3


class SortedExperts(OperatorModule):
    """Its parameters are stacks, with an entry for each expert."""

    num_experts: int
    widths: tuple[int, int]  # that the experts read and write, and their inner one
    activation: tuple[str, float | None, float | None]

    def product(self, matrix: str, rows: Tensor, ends: Tensor) -> Tensor:
        raise NotImplementedError

    def forward_sorted(self, x: Tensor, experts: Tensor, weights: Tensor, correct: Correction | None = None) -> Tensor:
        """The weighted sum of each token's experts, [tokens, width]. Nothing is read back to the host."""
        if len(x) > _TOKENS_AT_ONCE:
            pieces = zip(*(tensor.split(_TOKENS_AT_ONCE) for tensor in (x, experts, weights)), strict=True)
            return torch.cat([self.forward_sorted(*piece, correct) for piece in pieces])

        def project(matrix: str, rows: Tensor) -> Tensor:
            products = self.product(matrix, rows, ends)
            return products if correct is None else correct(matrix, rows, ends, products)

        # Expert parallelism marks another rank's expert with `num_experts`. Every row needs a group here.
        weights = weights.masked_fill(experts >= self.num_experts, 0)
        chosen, order = experts.flatten().clamp_max(self.num_experts - 1).float().sort(stable=True)  # NPUs sort floats
        ends = torch.searchsorted(chosen, torch.arange(self.num_experts, device=x.device).float(), right=True)
        places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))

        gate, up = project("gate_up", _Reorder.apply(x, order // experts.shape[1], places)).chunk(2, -1)
        outputs = _Reorder.apply(project("down", self.ops.glu(gate, up, *self.activation)), places, order)
        return (weights.to(outputs.dtype).unsqueeze(1) @ outputs.unflatten(0, experts.shape)).squeeze(1).to(x.dtype)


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
