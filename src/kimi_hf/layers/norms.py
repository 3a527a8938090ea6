"""RMS norms."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from ..ops.check_cases import Form
from ..ops.operators import OperatorModule


class RMSNorm(OperatorModule):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return self.ops.rms_norm(x, self.weight, self.eps)

    def calls(self) -> Iterator[tuple[str, Form]]:
        yield "rms_norm", {"width": len(self.weight)}

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}"


class ResidualRMSNorm(RMSNorm):
    """The norm before a sub-layer, fused with the residual add and the mixture of attention residuals before it."""

    def forward(  # type: ignore[override]
        self,
        stream: Tensor,
        update: Tensor | None,
        bank: Sequence[Tensor],
        score_norm: Tensor | None = None,
        score_proj: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """`stream + update`, and the sub-layer's input."""
        return self.ops.residual_mix(stream, update, list(bank), score_norm, score_proj, self.weight, self.eps)

    def calls(self) -> Iterator[tuple[str, Form]]:
        yield "residual_mix", {"width": len(self.weight)}
