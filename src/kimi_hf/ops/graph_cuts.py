"""Captures graphs, and lets code mark what a graph cannot hold. Outside a captured step, the marks are plain calls."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

import torch

from ..upstream.torch_internals import stop_allocating_to_pool

R = TypeVar("R")

GRAPH_CLASSES = {"cuda": "CUDAGraph", "npu": "NPUGraph"}  # in `torch.cuda` and `torch.npu`, with one interface


class Tape(Protocol):
    """Watches or records a decoding step."""

    joins: list[Callable[[], None]]  # to be called before a graph ends

    def graph_break(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any: ...

    def untraced(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any: ...

    def before_collective(self) -> None: ...


# No argument could carry it: the marks lie behind PEFT's layers, torch's hooks and autograd functions, and the
# operators' signatures, which the `kernels` package shares.
_current_tape: ContextVar[Tape | None] = ContextVar("tape", default=None)


@contextmanager
def marks_go_to(tape: Tape | None) -> Iterator[None]:
    token = _current_tape.set(tape)
    try:
        yield
    finally:
        _current_tape.reset(token)


def _tape() -> Tape | None:
    return None if torch.compiler.is_compiling() else _current_tape.get()


def graph_break(function: Callable[..., R], *arguments: Any) -> R:
    """Cuts the graph here: each replay calls `function` between two graphs.

    It may read values, wait, and use the host or other devices. The step's tensors must reach it as arguments, and it
    must return tensors of the same shapes at each step, or None.
    """
    return function(*arguments) if (tape := _tape()) is None else tape.graph_break(function, arguments)


def untraced(function: Callable[..., R], *arguments: Any) -> R:
    """Runs what the trace would refuse and is known to be safe: set-up on first use, or copies with pinned memory."""
    return function(*arguments) if (tape := _tape()) is None else tape.untraced(function, arguments)


def before_collective() -> None:
    """Marks a collective that a graph will hold. Each rank's graphs are cut so that they hold the same ones."""
    if (tape := _tape()) is not None:
        tape.before_collective()


def before_graph_ends(join: Callable[[], None]) -> None:
    """Has `join` called before the graph ends.

    A capture cannot end while it has work on a second stream. `join` must do nothing once that is joined.
    """
    if (tape := _tape()) is not None:
        tape.joins.append(join)


@contextmanager
def capturing(device: torch.device, stream: Any, pool: Any) -> Iterator[Any]:
    """Yields a graph that records the work which is queued meanwhile."""
    backend = torch.get_device_module(device)
    with ExitStack() as stack:
        if gc.isenabled():  # freeing an old graph or event would break the capture
            gc.disable()
            stack.callback(gc.enable)
        stack.enter_context(backend.device(device))
        stack.enter_context(backend.stream(stream))
        graph = getattr(backend, GRAPH_CLASSES[device.type])()
        try:
            with torch.inference_mode(False):  # it makes tensors for the random generator, which outlive the mode
                graph.capture_begin(pool, capture_error_mode="thread_local")
            yield graph
            graph.capture_end()
        except BaseException:
            _abandon(graph, device, pool)
            raise


def _abandon(graph: Any, device: torch.device, pool: Any) -> None:
    """Cleans up after a failed capture.

    A capture first marks the random generator and diverts the allocator. Only a good end undoes those.
    """
    try:
        graph.capture_end()
    except RuntimeError:
        with suppress(RuntimeError, AttributeError):  # or `empty_cache` would fail from now on
            stop_allocating_to_pool(device, pool)
        with suppress(RuntimeError, AttributeError):  # or sampling would. A copy of the state has no mark.
            generator = torch.get_device_module(device).default_generators[device.index]
            generator.graphsafe_set_state(generator.clone_state())
