"""RMS norms, and the other small weights that fused operators take."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, Self

import torch
from accelerate.utils import has_offloaded_params
from torch import Tensor, nn
from transformers.integrations import use_kernel_forward_from_hub

from ..ops.dispatch import OperatorModule
from ..ops.norms import mix_residuals
from ..ops.self_check.cases import Form
from ..upstream.methods import Module, Stock
from ..upstream.transformers_internals import execution_device
from .hooks import is_hooked, running_sum
from .ranks import Divided


def running_device(module: Any) -> torch.device:
    """Gives the device on which a module with a `weight` computes. If offloaded, its weight is on the meta device."""
    return execution_device(module) if has_offloaded_params(module) else module.weight.device


class Weight(Divided):
    """A module whose call returns `weight`. A call, unlike an attribute, lets accelerate bring an offloaded tensor in.

    It is no `nn.Linear` or `nn.Conv1d`, so that PEFT refuses to attach an adapter that nothing would run.
    """

    def __init__(self, *shape: int, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape, dtype=dtype))

    def forward(self) -> Tensor:
        return self.own_weight

    def extra_repr(self) -> str:
        return ", ".join(map(str, self.weight.shape))


class KeepsFloat32(nn.Module):
    """`.to(torch.bfloat16)` leaves the tensors named in `float32_tensors` as they are."""

    float32_tensors: tuple[str, ...] = ()

    @Module.convert
    def _keep_float32(self, stock: Stock, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        tensors = chain(self.named_parameters(), self.named_buffers())
        kept = {id(x) for name, tensor in tensors if name in self.float32_tensors for x in (tensor, tensor.grad)}

        def convert(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            narrowed = converted.element_size() < tensor.element_size()
            return tensor.to(converted.device) if narrowed and id(tensor) in kept else converted

        return stock(convert, recurse)


class _Norm(OperatorModule, Divided):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.variance_epsilon = nn.Parameter(torch.ones(width)), eps

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.variance_epsilon}"


@use_kernel_forward_from_hub("RMSNorm")
class RMSNorm(_Norm):
    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.ops.rms_norm(hidden_states, self.own_weight, self.variance_epsilon)

    def calls(self) -> Iterator[tuple[str, Form]]:
        yield "rms_norm", {"width": len(self.weight)}


class ResidualRMSNorm(_Norm):
    """The norm before a sub-layer, fused with the residual add and the mixture of attention residuals before it.

    Called with (stream, update, bank, *scorer), it gives `stream + update` and the sub-layer's input. Called with
    hidden states alone, it is a plain norm, and that is how hooks see it.
    """

    def __call__(self, hidden_states: Tensor, *residuals: Any) -> Any:
        if not residuals or not is_hooked(self):
            return super().__call__(hidden_states, *residuals)
        update, bank, *scorer = residuals
        stream = running_sum(hidden_states, update)
        return self._result(stream, super().__call__(mixture(stream, bank, scorer, self.variance_epsilon)))

    def forward(
        self,
        hidden_states: Tensor,
        update: Tensor | None = None,
        bank: Sequence[Tensor] | None = None,
        score_norm: Tensor | None = None,
        score_proj: Tensor | None = None,
    ) -> Any:
        stream, out = self.ops.residual_mix(
            hidden_states, update, list(bank or ()), score_norm, score_proj, self.own_weight, self.variance_epsilon
        )
        return out if bank is None else self._result(stream, out)

    def _result(self, stream: Tensor, out: Tensor) -> Any:
        return stream, out

    def calls(self) -> Iterator[tuple[str, Form]]:
        yield "residual_mix", {"width": len(self.weight)}


class FinalRMSNorm(ResidualRMSNorm):
    """The norm after the last layer. It gives its output alone, since nothing more is added to the stream."""

    def _result(self, stream: Tensor, out: Tensor) -> Tensor:
        return out


def mixture(stream: Tensor, bank: Sequence[Tensor], scorer: Sequence[Tensor], eps: float) -> Tensor:
    """Gives what a norm reads: the running sum, mixed with any attention residuals."""
    if not bank:
        return stream
    score_norm, score_proj = (weight.to(stream.device) for weight in scorer)
    return mix_residuals(stream, list(bank), score_norm, score_proj, eps).to(stream.dtype)
