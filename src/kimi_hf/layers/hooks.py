"""What hooks see. A fused module that has one takes and gives plain hidden states, as a native module does."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ..upstream.torch_internals import all_hooks, has_hooks

# The hooks of FSDP and of our `parallel` read no hidden state, and must not slow a model down. Remote code is flat.
_PLUMBING = ("torch.distributed.", f"{__name__[: -len('layers.hooks')]}parallel")


def is_hooked(module: nn.Module, alone: bool = False) -> bool:
    """Says whether a user's hook will run with the module. Hooks for all modules count, unless `alone` is set."""
    if not has_hooks(module) and (alone or not has_hooks(None)):
        return False
    hooks = [*all_hooks(module), *(() if alone else all_hooks(None))]
    homes = (getattr(getattr(hook, "func", hook), "__module__", None) or "" for hook in hooks)  # of a `partial` too
    return any(not home.startswith(_PLUMBING) for home in homes)


def running_sum(stream: Tensor, update: Tensor | None) -> Tensor:
    return stream if update is None else stream + update


class _Bank:
    """Carries K3's attention residuals past a layer's hooks, which may replace all of its arguments or its output."""

    after: Sequence[Tensor]

    def __init__(self, before: Sequence[Tensor]) -> None:  # no dataclass, since FSDP would hand the layer a copy
        self.before = before


class DecoderLayer(GradientCheckpointingLayer):
    """Calling a layer takes and returns (stream, update, *bank), each [batch, length, hidden].

    The hidden state is `stream + update`: each add is left to the norm that follows, which reads both anyway. Hooks
    get that sum, as the first argument and as the output.
    """

    def fused(self, stream: Tensor, update: Tensor | None, *bank: Tensor, **arguments: Any) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def __call__(self, stream: Tensor, update: Tensor | None, *bank: Tensor, **arguments: Any) -> tuple[Tensor, ...]:
        if not is_hooked(self):
            return super().__call__(stream, update, *bank, **arguments)
        carried = _Bank(bank)
        tracked = bank if self.gradient_checkpointing and self.training else ()  # it follows only positional tensors
        hidden = super().__call__(running_sum(stream, update), *tracked, carried=carried, **arguments)
        if not isinstance(hidden, Tensor):
            raise TypeError(f"A hook on a decoder layer must return a tensor or None, not a {type(hidden).__name__}")
        return hidden, torch.zeros_like(hidden), *carried.after  # the next graph or pipeline stage expects an update

    def forward(self, hidden_states: Tensor, *others: Any, carried: _Bank | None = None, **arguments: Any) -> Any:
        if carried is None:
            return self.fused(hidden_states, *others, **arguments)
        bank = others or [x.to(hidden_states.device) for x in carried.before]
        stream, update, *carried.after = self.fused(hidden_states, None, *bank, **arguments)
        return stream + update


class FusedIntoExperts:
    """Makes a module that is never called refuse hooks. It goes first among the module's bases."""

    def _refuse_hook(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(
            "A hook on one matrix of the routed experts would never fire, since they run as one fused operator. "
            "Hook the `experts` module, which takes the tokens, their experts and their weights"
        )

    register_forward_hook = register_forward_pre_hook = _refuse_hook
    register_backward_hook = register_full_backward_hook = register_full_backward_pre_hook = _refuse_hook
