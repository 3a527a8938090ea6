"""Activation checkpointing that keeps the routed experts' output, so that backward does not compute it again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor


@dataclass
class CheckpointedCall:
    """What a function's first pass leaves for the one that backward makes."""

    results: list[Tensor]
    earlier: Iterator[Tensor]  # the results that the running pass has yet to take
    in_parts: bool = False  # whether results are now this rank's parts of a sum, which is kept in their place
    sum_is_due: bool = False  # whether the running pass has had such parts, and has yet to sum them
    share_of_sum: Tensor | None = None


# No argument could carry it: transformers hands `checkpoint_keeping` a function whose arguments it has already bound,
# and the experts keep the signature that hooks and PEFT's wrappers know.
_current: ContextVar[CheckpointedCall | None] = ContextVar("checkpointed_call", default=None)


def _within(call: CheckpointedCall | None, function: Callable[[], Any]) -> Any:
    token = _current.set(call)
    try:
        return function()
    finally:
        _current.reset(token)


def checkpointed_call() -> CheckpointedCall | None:
    return None if torch.compiler.is_compiling() else _current.get()


def checkpoint_keeping(checkpoint: Callable[..., Any], function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Runs `function` under `checkpoint`. What it gets from `kept_for_backward` is not computed again."""
    if torch.compiler.is_compiling():
        return checkpoint(function, *args, **kwargs)
    call = CheckpointedCall([], iter(()))

    def run(*args: Any, **kwargs: Any) -> Any:
        call.earlier, call.sum_is_due = iter(call.results.copy()), False
        return _within(call, partial(function, *args, **kwargs))

    return checkpoint(run, *args, **kwargs)


def kept_for_backward(compute: Callable[[], Tensor]) -> Tensor:
    """Computes once across both passes, for an autograd function whose backward needs nothing that `compute` makes."""
    if (call := _current.get()) is None:
        return compute()
    if (result := next(call.earlier, None)) is None:
        result = _within(None, compute)  # a second pass does not get here, so it would miss what was kept within
        if call.in_parts:
            call.results.append(result.new_zeros(()).expand_as(result))
            return result
        call.results.append(result)
    return result.clone()  # the caller may change it


@contextmanager
def results_in_parts(call: CheckpointedCall | None, in_parts: bool = True) -> Iterator[None]:
    """Keeps none of the results within it, so a second pass gets zeros for them.

    Nothing but their sum may need their values.
    """
    if call is None:
        yield
        return
    before, call.in_parts = call.in_parts, in_parts
    try:
        yield
    finally:
        call.in_parts = before


def for_tower(x: Tensor, model: Any, tower: torch.nn.Module) -> Tensor:
    """Prepares a tower's input for checkpointing.

    Reentrant checkpointing gives a tower's blocks no gradients unless their input asks for one.
    """
    trained = model.is_activation_checkpointing and any(weight.requires_grad for weight in tower.parameters())
    return x.detach().requires_grad_() if trained and not x.requires_grad else x
