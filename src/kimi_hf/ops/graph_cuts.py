"""How code marks what a captured graph cannot hold. Outside a captured step, these are plain calls."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

R = TypeVar("R")


class Tape(Protocol):
    """Watches or records a decoding step."""

    def outside(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any: ...

    def on_host(self, function: Callable[[], object]) -> None: ...

    def overwrites(self, tensors: tuple[Tensor, ...]) -> None: ...


current_tape: ContextVar[Tape | None] = ContextVar("tape", default=None)


def _tape() -> Tape | None:
    return None if torch.compiler.is_compiling() else current_tape.get()


def outside(function: Callable[..., R], *arguments: Any) -> R:
    """Cuts the graph here: each replay calls `function` between two graphs.

    It may read values, wait, and use the host or other devices. The step's tensors must reach it as arguments, and it
    must return tensors of the same shapes at each step, or None.
    """
    return function(*arguments) if (tape := _tape()) is None else tape.outside(function, arguments)


def on_host(function: Callable[[], object]) -> None:
    """For bookkeeping that each replay must repeat. It touches no device, so it needs no cut."""
    if (tape := _tape()) is None:
        function()
    else:
        tape.on_host(function)


def overwrites(*tensors: Tensor) -> None:
    """Announces a change in place to tensors that outlive the step, so that checking a graph can undo it."""
    if (tape := _tape()) is not None:
        tape.overwrites(tensors)
