"""Records a step as one graph for each device, cut further only where `ops/graph_cuts.py` marks a break.

A step is first traced: it runs as usual, while we note what each call between graphs takes and gives. Recording then
runs nothing, not even those calls, so a failure changes no state and leaves no other rank waiting. Last, the graphs
repeat the traced step, whose results stand in for the calls, and must give what it gave.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from itertools import count, pairwise
from typing import Any, NamedTuple

import torch
from accelerate.utils import has_offloaded_params
from torch import Tensor, nn
from transformers.utils import output_capturing

from ..ops.graph_cuts import GRAPH_CLASSES, capturing, marks_go_to
from ..upstream.torch_internals import TorchDispatchMode, forward_hooks, tree_leaves, tree_map_only

_TOLERANCE = 2**-7  # a graph runs the same kernels, but a library may choose another algorithm on another stream
_LARGEST_COMPARED = 1 << 22  # elements; larger arguments are weights
_COLLECTIVES = ("c10d::allreduce_", "c10d::_allgather_base_")  # that NCCL and HCCL both capture


class NotCapturable(RuntimeError):
    pass


def graph_device(layer: nn.Module, default: torch.device) -> torch.device | None:
    """Gives a layer's graph's device, or None if it is hooked, random, swapped in, or not on one accelerator."""
    modules = list(layer.modules())
    hooks = (hook for module in (*modules, None) for hooks in forward_hooks(module) for hook in hooks.values())
    # Those for `output_router_logits` stay once they have been used, and do nothing in other calls.
    if any(getattr(hook, "__module__", None) != output_capturing.__name__ for hook in hooks):
        return None
    if any(has_offloaded_params(x) or (isinstance(x, nn.Dropout) and x.training and x.p) for x in modules):
        return None
    devices = {parameter.device for parameter in layer.parameters()} or {default}
    return device if len(devices) == 1 and (device := devices.pop()).type in GRAPH_CLASSES else None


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

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_TracedCall] = []
        self.devices: list[torch.device | None] = [None]  # of the work before each call and after the last, if any
        self.collectives: list[int] = []  # for each, the number of calls before it
        self.cuts: set[int] = set()  # the collectives before which a graph must end, as another rank's does
        self.obstacle: Exception | None = None
        self.joins: list[Callable[[], None]] = []
        self._watching = True

    def run(self, step: Callable[[], Any]) -> Any:
        with marks_go_to(self), self:
            return step()

    def raise_obstacle(self) -> None:
        if self.obstacle is not None:
            raise self.obstacle

    def before_collective(self) -> None:
        self.collectives.append(len(self.calls))

    def cut_alike(self, largest: Callable[[list[int]], list[int]]) -> None:
        """Finds where this rank's graphs must be cut to match the others'. `largest` is over the ranks.

        A rank whose cold experts need Python has calls that the others lack.
        """
        own = [int(before < after) for before, after in pairwise(self.collectives)]
        self.cuts = {at for at, (cut, mine) in enumerate(zip(largest(own), own, strict=True), 1) if cut > mine}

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
        elsewhere = "lift_fresh" in name or ("c10d" in name and name not in _COLLECTIVES)
        if sized or torch.Tag.data_dependent_output in operator.tags:
            self.obstacle = NotCapturable(f"{name} reads a value back from the device")
        elif elsewhere or len(devices | {self.devices[-1]} - {None}) > 1:
            self.obstacle = NotCapturable(f"{name} involves the host or another device")
        else:
            (self.devices[-1],) = devices

    def untraced(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        self._watching = False
        try:
            with marks_go_to(None):
                return function(*arguments)
        finally:
            self._watching = True

    def graph_break(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        def call() -> Any:
            given, result = cloned(_activations(arguments)), function(*arguments)
            self.calls.append(_TracedCall(given, cloned(result), result is not None and result is arguments[0]))
            self.devices.append(None)
            return result

        return self.untraced(call, ())


@cache
def _capture_stream(device: torch.device) -> Any:
    """Gives a device's one capture stream, since libraries keep a workspace for each stream that they have seen."""
    return torch.get_device_module(device).Stream(device)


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
    """A chain of graphs and of the calls between them."""

    def __init__(self, pools: dict[torch.device, Any]) -> None:
        """Chains with the same `pools` share their scratch memory, so one's result lasts until another is replayed."""
        self._chain: list[Callable[[], object]] = []
        self._graphs: list[Any] = []
        self._pools, self._open = pools, ExitStack()
        self.joins: list[Callable[[], None]] = []
        self.result: Any = None

    @property
    def calls(self) -> int:
        return len(self._chain) - len(self)

    def __len__(self) -> int:
        return len(self._graphs)

    def record(self, step: Callable[[], Any], trace: Trace) -> None:
        """Records `step`, which must take the traced step's path. Its inputs are then read again at each replay."""
        trace.raise_obstacle()
        self._traced, self._devices = iter(trace.calls), iter(trace.devices)
        self._cuts, self._collectives = trace.cuts, count()
        # A graph's pool needs new memory, and while it records the allocator cannot free its cache to find some.
        for device in filter(None, dict.fromkeys(trace.devices)):
            getattr(torch.get_device_module(device), "empty_cache", lambda: None)()
        with marks_go_to(self), self._open:
            self._begin(next(self._devices))
            self.result = step()
        if next(self._traced, None) is not None:
            raise NotCapturable("the step takes different paths")
        del self._traced

    def _begin(self, device: torch.device | None) -> None:
        self._device = device
        if device is not None:
            if device not in self._pools:
                self._pools[device] = torch.get_device_module(device).graph_pool_handle()
            graph = self._open.enter_context(capturing(device, _capture_stream(device), self._pools[device]))
            self._graphs.append(graph)
            self._chain.append(graph.replay)

    def _end(self) -> None:
        while self.joins:
            self.joins.pop()()
        self._open.close()

    def before_collective(self) -> None:
        if next(self._collectives) in self._cuts:
            self._end()
            self._begin(self._device)

    def graph_break(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        self._end()
        if (traced := next(self._traced, None)) is None:
            raise NotCapturable("the step takes different paths")
        result = arguments[0] if traced.in_place else traced.result
        self._chain.append(_Call(function, arguments, tensors_in(result)))
        self._begin(next(self._devices))
        return result

    def untraced(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        return function(*arguments)

    def check(self, trace: Trace, expected: Any, states: Sequence[Tensor], before: list[Tensor]) -> None:
        """Runs the graphs from the `states` as they were `before` the traced step, and leaves them as that made them.

        It runs to the end whatever it finds, since other ranks' graphs wait for this one's collectives.
        """
        calls, after, same = iter(trace.calls), [], True
        try:
            for tensor in states:  # one at a time, so that there is never more than one copy of the state
                after.append(tensor.clone())
                tensor.copy_(before.pop(0))
            for link in self._chain:
                if isinstance(link, _Call):
                    traced = next(calls)
                    same &= _agree(_activations(link.arguments), traced.activations)
                    for kept, value in zip(link.results, tensors_in(traced.result), strict=True):
                        kept.copy_(value)
                else:
                    link()
            if not (same and _agree([*tensors_in(self.result), *states], [*tensors_in(expected), *after])):
                raise NotCapturable("the graph's result differs from the eager step's")
        finally:
            for tensor, value in zip(states, after, strict=False):
                tensor.copy_(value)

    def close(self) -> None:
        """Frees the graphs, even those that an error's traceback holds."""
        self._chain.clear()
        while self._graphs:
            self._graphs.pop().reset()

    def replay(self) -> Any:
        for link in self._chain:
            link()
        return cloned(self.result)


def _agree(actual: list[Tensor], expected: list[Tensor]) -> bool:
    for x, y in zip(actual, expected, strict=True):
        if not torch.equal(x, y):
            x, y = (tensor.float().nan_to_num(1e15, 1e15, -1e15) for tensor in (x, y))
            if not (x - y).norm() <= _TOLERANCE * y.norm():
                return False
    return True
