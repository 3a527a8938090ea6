"""One decoding step as a chain of graphs, with calls between them wherever `ops/graph_cuts.py` marks a cut.

A step is first traced: it runs as usual, while we note what each call between graphs takes and gives. Recording then
runs nothing, not even those calls, so a failure changes no state and leaves no other rank waiting. Last, the graphs
are checked against the trace of a later step, whose results stand in for the calls.
"""

import gc
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..context_values import holding
from ..ops.graph_cuts import current_tape
from ..upstream.torch_internals import TorchDispatchMode, tree_leaves, tree_map_only

GRAPH_CLASSES = {"cuda": "CUDAGraph", "npu": "NPUGraph"}  # in `torch.cuda` and `torch.npu`, with one interface

_TOLERANCE = 2**-7  # a graph runs the same kernels, but a library may choose another algorithm on another stream
_LARGEST_COMPARED = 1 << 22  # elements; larger arguments are weights


class NotCapturable(RuntimeError):
    pass


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def cloned(tree: Any) -> Any:
    return tree_map_only(Tensor, Tensor.clone, tree)


def _activations(arguments: Any) -> list[Tensor]:
    return [x for x in tensors_in(arguments) if x.is_floating_point() and x.numel() <= _LARGEST_COMPARED]


class _TracedCall(NamedTuple):
    activations: list[Tensor]  # copies of what it was given
    result: Any  # a copy
    in_place: bool  # it returned its first argument


class Trace(TorchDispatchMode):
    """Finds what a capture would fail on beforehand, since a device may not recover from a broken capture."""

    def __init__(self, keeps_state: bool) -> None:
        super().__init__()
        self.calls: list[_TracedCall] = []
        self.devices: list[torch.device | None] = [None]  # of the work before each call and after the last, if any
        self.states: list[tuple[Tensor, Tensor]] = []  # what the step overwrote, and with `keeps_state` its old value
        self.obstacle: Exception | None = None
        self._keeps_state, self._watching = keeps_state, True

    def run(self, step: Callable[[], Any]) -> Any:
        with holding(current_tape, self), self:
            return step()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        if self._watching and self.obstacle is None and (not operator.is_view or "lift_fresh" in operator.name()):
            devices = {x.device for x in tensors_in((args, kwargs, result)) if x.dim() or not x.is_cpu}
            if any(device.type in GRAPH_CLASSES for device in devices):
                self._note(operator, args, devices)
        return result

    def _note(self, operator: Any, args: Any, devices: set[torch.device]) -> None:
        name = operator.name()
        masks = name != "aten::index.Tensor" or any(x.dtype == torch.bool for x in tensors_in(args[1]))
        sized = torch.Tag.dynamic_output_shape in operator.tags and masks
        if sized or torch.Tag.data_dependent_output in operator.tags:
            self.obstacle = NotCapturable(f"{name} reads a value back from the device")
        elif len(devices | {self.devices[-1]} - {None}) > 1 or "c10d" in name or "lift_fresh" in name:
            self.obstacle = NotCapturable(f"{name} involves the host or another device")
        else:
            (self.devices[-1],) = devices

    @contextmanager
    def _looking_away(self) -> Iterator[None]:
        self._watching = False
        try:
            with holding(current_tape, None):
                yield
        finally:
            self._watching = True

    def outside(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        with self._looking_away():
            given, result = cloned(_activations(arguments)), function(*arguments)
            self.calls.append(_TracedCall(given, cloned(result), result is not None and result is arguments[0]))
        self.devices.append(None)
        return result

    def on_host(self, function: Callable[[], object]) -> None:
        function()

    def overwrites(self, tensors: tuple[Tensor, ...]) -> None:
        if self._keeps_state and self.obstacle is None:
            try:
                with self._looking_away():
                    self.states += [(tensor, tensor.clone()) for tensor in tensors]
            except torch.OutOfMemoryError:  # the step itself can go on
                self.states, self.obstacle = [], torch.OutOfMemoryError("no memory is left for checking the graph")


@dataclass
class _Workspace:
    """A stream to capture on, and its graphs' memory. torch frees that only under pressure, so it is reused."""

    stream: Any
    pool: Any
    last_graph: Any = None  # keeps the pool alive


_idle_workspaces: dict[torch.device, list[_Workspace]] = defaultdict(list)


@dataclass(frozen=True, eq=False)
class _Call:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    results: list[Tensor]  # where the next graph reads them

    def __call__(self) -> None:
        made = self.function(*self.arguments)
        for kept, new in zip(self.results, [made] if isinstance(made, Tensor) else tensors_in(made), strict=False):
            if kept is not new:
                kept.copy_(new)


class Graphs:
    """Call `close` when they are no longer needed."""

    def __init__(self) -> None:
        self._chain: list[Callable[[], object]] = []
        self._graphs: set[Callable[[], object]] = set()
        self._workspaces: dict[torch.device, _Workspace] = {}
        self._open = ExitStack()

    def record(self, step: Callable[[], Any], trace: Trace) -> None:
        """`step` must take the path of the one that was traced. Its inputs are then read again at each replay."""
        if trace.obstacle is not None:
            raise trace.obstacle
        self._traced, self._devices = iter(trace.calls), iter(trace.devices)
        with ExitStack() as stack:
            if gc.isenabled():  # freeing an old graph or event would break the capture
                gc.disable()
                stack.callback(gc.enable)
            stack.enter_context(holding(current_tape, self))
            stack.enter_context(self._open)
            self._begin()
            self.result = step()
        if next(self._traced, None) is not None:
            raise NotCapturable("the step takes different paths")

    def _begin(self) -> None:
        if (device := next(self._devices)) is not None:
            self._open.enter_context(self._capturing(device))

    @contextmanager
    def _capturing(self, device: torch.device) -> Iterator[None]:
        backend = torch.get_device_module(device)
        with backend.device(device):
            if device not in self._workspaces:
                idle = _idle_workspaces[device]
                fresh = None if idle else _Workspace(backend.Stream(device), backend.graph_pool_handle())
                self._workspaces[device] = fresh or idle.pop()
            workspace, graph = self._workspaces[device], getattr(backend, GRAPH_CLASSES[device.type])()
            with backend.stream(workspace.stream):
                with torch.inference_mode(False):  # it makes tensors for the random generator, which outlive the mode
                    graph.capture_begin(workspace.pool, capture_error_mode="thread_local")
                try:
                    yield
                except BaseException:
                    with suppress(RuntimeError):
                        graph.capture_end()
                    raise
                graph.capture_end()
        workspace.last_graph = graph
        self._chain.append(graph.replay)
        self._graphs.add(self._chain[-1])

    def outside(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        self._open.close()
        if (traced := next(self._traced, None)) is None:
            raise NotCapturable("the step takes different paths")
        result = arguments[0] if traced.in_place else traced.result
        self._chain.append(_Call(function, arguments, tensors_in(result)))
        self._begin()
        return result

    def on_host(self, function: Callable[[], object]) -> None:
        self._chain.append(function)

    def overwrites(self, tensors: tuple[Tensor, ...]) -> None:
        pass

    def check(self, trace: Trace, expected: Any) -> None:
        """Runs the graphs from the state before the traced step, which is left as that step made it."""
        if trace.obstacle is not None:
            raise trace.obstacle
        calls, after = iter(trace.calls), []
        try:
            while trace.states:  # one at a time, so that there is never more than one copy of the state
                tensor, before = trace.states.pop()
                after.append((tensor, tensor.clone()))
                tensor.copy_(before)
            for link in self._chain:
                if isinstance(link, _Call):
                    traced = next(calls)
                    _compare(_activations(link.arguments), traced.activations)
                    for kept, value in zip(link.results, tensors_in(traced.result), strict=True):
                        kept.copy_(value)
                elif link in self._graphs:
                    link()
            _compare(tensors_in(self.result), tensors_in(expected))
            _compare([tensor for tensor, _ in after], [value for _, value in after])
        finally:
            for tensor, value in after:
                tensor.copy_(value)

    def replay(self) -> Any:
        for link in self._chain:
            link()
        return cloned(self.result)

    def close(self) -> None:
        self._chain.clear()
        self._graphs.clear()
        self.result = None
        while self._workspaces:
            device, workspace = self._workspaces.popitem()
            if workspace.last_graph is not None:
                _idle_workspaces[device].append(workspace)


def _compare(actual: list[Tensor], expected: list[Tensor]) -> None:
    for x, y in zip(actual, expected, strict=True):
        if not torch.equal(x, y):
            x, y = (tensor.float().nan_to_num(1e15, 1e15, -1e15) for tensor in (x, y))
            if not (x - y).norm() <= _TOLERANCE * y.norm():
                raise NotCapturable("the graph's result differs from the eager step's")
