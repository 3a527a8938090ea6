"""Activation checkpointing that keeps the routed experts' output, so that backward does not compute it again."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from ..context_values import holding

_Pass = tuple[list[Tensor], Iterator[Tensor]]  # what has been kept, and what this pass has yet to take of it
_current: ContextVar[_Pass | None] = ContextVar("kept_results", default=None)


def checkpoint_keeping(checkpoint: Callable[..., Any], function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Runs `function` under `checkpoint`. What it gets from `kept_for_backward` is not computed again."""
    if torch.compiler.is_compiling():
        return checkpoint(function, *args, **kwargs)
    kept: list[Tensor] = []

    def run(*args: Any, **kwargs: Any) -> Any:
        with holding(_current, (kept, iter(kept.copy()))):
            return function(*args, **kwargs)

    return checkpoint(run, *args, **kwargs)


def kept_for_backward(compute: Callable[[], Tensor]) -> Tensor:
    """For the forward pass of an autograd function whose backward needs nothing that `compute` makes."""
    if (current := _current.get()) is None:
        return compute()
    kept, earlier = current
    if (result := next(earlier, None)) is None:
        with holding(_current, None):  # a second pass does not get here, so it would miss what was kept within
            result = compute()
        kept.append(result)
    return result.clone()  # the caller may change it
