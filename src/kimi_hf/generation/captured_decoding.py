"""Decides, step by step, whether a call of `generate` runs its layers eagerly or on captured graphs.

Graphs last for one call, so they never outlive a change of weights or adapters.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from accelerate.utils import has_offloaded_params
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel
from transformers.utils import output_capturing

from ..cache.interface import has_uncommitted, is_recording, recurrent_states
from ..context_values import holding
from ..experts.hot_experts import holding_still
from ..layers.decoder import LayerPass, States, replaying
from ..layers.documents import Step
from ..ops.graph_cuts import outside
from ..ops.self_check.compare import out_of_memory, summary
from ..upstream.torch_internals import forward_hooks, tree_map_only
from .step_graphs import GRAPH_CLASSES, Graphs, Trace, cloned, tensors_in

_FEWEST_TOKENS = 6  # a shorter reply is over before capture has paid for itself
_MOST_SHAPES = 4  # of steps; each takes a set of graphs, of which an NPU can hold only so many

_Result = tuple[States, dict[int, Tensor]]


def can_capture(model: PreTrainedModel) -> bool:
    decoder = model.get_decoder()
    return not vars(decoder).get("_capture_failed") and any(
        x.device.type in GRAPH_CLASSES for x in decoder.parameters()
    )


@contextmanager
def capturing(model: PreTrainedModel, cache: Cache | None, new_tokens: int) -> Iterator[None]:
    """Within it, the model's steps on `cache` are captured."""
    if cache is None or new_tokens < _FEWEST_TOKENS or not can_capture(model):
        yield
        return
    decoding = _Decoding(model, cache)
    try:
        with holding(replaying, decoding.run):
            yield
    finally:
        decoding.forget()


@dataclass
class _Capture:
    """For steps of one shape. Its first step is traced, its second checks the graphs, and the rest replay them."""

    graphs: Graphs = field(default_factory=Graphs)
    trace: Trace | None = None
    inputs: list[Tensor] = field(default_factory=list)  # those that the graphs read
    step: Step | None = None  # as the calls between the graphs know it; set once the graphs are trusted
    states: list[Tensor | None] = field(default_factory=list)


class _Decoding:
    def __init__(self, model: PreTrainedModel, cache: Cache) -> None:
        self.decoder, self.cache = model.get_decoder(), cache
        self.placed = [experts.hot for experts in self.decoder._offloaded]
        modules = list(self.decoder.layers.modules())
        self.hooks = [hooks for module in (*modules, None) for hooks in forward_hooks(module)]
        self.captures: dict[Any, _Capture] = {}
        self.setting: Any = None

    def forget(self) -> None:
        while self.captures:
            self.captures.popitem()[1].graphs.close()

    def run(self, work: LayerPass) -> _Result | None:
        if work.cache is not self.cache or not isinstance(work.layout, Step) or torch.is_grad_enabled():
            return None
        if vars(self.decoder).get("_capture_failed") or has_uncommitted(self.cache):
            return None
        if (setting := (sum(map(len, self.hooks)), [hot.version for hot in self.placed])) != self.setting:
            self.forget()  # a hook has come or gone, or experts' slots are at new addresses
            self.setting, self.devices = setting, [_graph_device(layer) for layer in self.decoder.layers]
        if not any(self.devices) or work.records:
            return None

        shapes = tuple((x.shape, x.dtype, x.device) for x in _inputs_of(work))
        key = shapes, tuple(work.wanted), work.kind, is_recording(self.cache)
        capture = self.captures.get(key)
        if capture is not None and list(map(id, capture.states)) != list(map(id, recurrent_states(self.cache))):
            self.captures.pop(key).graphs.close()
            capture = None
        if capture is None:
            return self._trace(key, work) if len(self.captures) < _MOST_SHAPES else None
        if capture.step is None:
            return self._record_and_check(capture, work)
        for kept, new in zip(capture.inputs, _inputs_of(work), strict=True):
            kept.copy_(new)
        capture.step.visible = work.layout.visible
        return capture.graphs.replay()

    def _trace(self, key: Any, work: LayerPass) -> _Result:
        trace = Trace(keeps_state=False)
        result = trace.run(partial(self._step, work))
        self.captures[key] = _Capture(trace=trace, states=recurrent_states(self.cache))
        return result

    def _record_and_check(self, capture: _Capture, work: LayerPass) -> _Result | None:
        assert isinstance(work.layout, Step)
        assert capture.trace is not None
        try:
            step = Step(work.layout.visible, cloned(work.layout.real))
            static = replace(work, states=cloned(work.states), arguments=cloned(work.arguments), layout=step)
            capture.inputs = _inputs_of(static)
            capture.graphs.record(partial(self._step, static), capture.trace)
        except Exception as error:  # drivers and other people's modules each fail in their own way
            self._give_up(error)
            return None

        trace = Trace(keeps_state=True)
        with holding_still(self.placed):  # the check must find the experts where the step did
            result = trace.run(partial(self._step, work))
        try:
            capture.graphs.check(trace, result)
            capture.step, capture.trace = step, None
        except Exception as error:
            self._give_up(error)
        return result

    def _give_up(self, error: Exception) -> None:
        self.forget()
        self.cache = None  # type: ignore[assignment]
        state = vars(self.decoder)
        if "_capture_failed" not in state:
            message = f"Decoding goes on without captured graphs, which is slower: {summary(error)}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        state["_capture_failed"] = not out_of_memory(error)  # a smaller batch may find room

    def _step(self, work: LayerPass) -> _Result:
        arguments = work.arguments

        def call(
            layer: nn.Module, device: torch.device | None, *states: Any, layout: Step, cache: Cache, **_: Any
        ) -> Any:
            nonlocal arguments
            if device is None:
                return outside(_eagerly, layer, states, arguments, layout, layout.real, cache)
            if any(x.device != device for x in tensors_in((states, arguments))):
                states, arguments = outside(_moved, (states, arguments), device)
            return layer(*states, layout=layout, cache=cache, **arguments)

        return work.run(partial(call, *pair) for pair in zip(self.decoder.layers, self.devices, strict=True))


def _inputs_of(work: LayerPass) -> list[Tensor]:
    return tensors_in((work.states, work.arguments, getattr(work.layout, "real", None)))


def _moved(tree: Any, device: torch.device) -> Any:
    return tree_map_only(Tensor, lambda x: x.to(device), tree)


def _eagerly(layer: Callable[..., States], states: States, arguments: Any, step: Step, real: Any, cache: Cache) -> Any:
    """On copies, since a hook may keep what it is shown, and the next replay overwrites the graphs' tensors."""
    states, arguments, real = cloned((states, arguments, real))
    return layer(*states, layout=Step(step.visible, real), cache=cache, **arguments)


def _graph_device(layer: nn.Module) -> torch.device | None:
    """None for a layer that must run eagerly: it is hooked, random, swapped in, or not on one accelerator."""
    modules = list(layer.modules())
    hooks = (hook for module in (*modules, None) for hooks in forward_hooks(module) for hook in hooks.values())
    # Those for `output_router_logits` stay once they have been used, and do nothing in other calls.
    if any(getattr(hook, "__module__", None) != output_capturing.__name__ for hook in hooks):
        return None
    if any(has_offloaded_params(x) or (isinstance(x, nn.Dropout) and x.training and x.p) for x in modules):
        return None
    devices = {parameter.device for parameter in layer.parameters()}
    return device if len(devices) == 1 and (device := devices.pop()).type in GRAPH_CLASSES else None
