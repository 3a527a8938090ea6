"""What a graph takes for granted of the layers, and whether that still holds."""

from itertools import chain
from typing import Any

import torch
from accelerate.utils import has_offloaded_params
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers.utils import output_capturing

from ..ops.graph_cuts import GRAPH_CLASSES
from ..upstream.torch_internals import forward_hooks, local_part, module_tables

_PLAIN = (bool, int, float, str, list, tuple, range)


class Appearance:
    """The layers' modules, attributes, hooks and tensors' addresses. Weights that change in place are no part of it."""

    def __init__(self, layers: nn.Module) -> None:
        modules = list(layers.modules())
        self._tables = [*forward_hooks(None), *chain.from_iterable(map(module_tables, modules))]
        self._tables += [by_name for x in modules if isinstance(by_name := getattr(x, "scaling", None), dict)]  # PEFT's
        self._values = self._read()
        self._tensors = [x for x in self._values if isinstance(x, Tensor)]
        self._addresses, self._last_hook = self._locate(), RemovableHandle.next_id

    def _read(self) -> list[Any]:
        return list(chain.from_iterable(map(dict.values, self._tables)))

    def _locate(self) -> list[int]:
        return [local_part(x).data_ptr() for x in self._tensors]

    def has_changed(self) -> bool:
        self._last_hook, values = RemovableHandle.next_id, self._read()
        if len(values) != len(self._values) or self._locate() != self._addresses:
            return True
        replaced = ((old, new) for old, new in zip(self._values, values, strict=True) if old is not new)
        return not all(type(old) is type(new) and type(old) in _PLAIN and old == new for old, new in replaced)

    def has_new_hooks(self) -> bool:
        """It is quick enough for every step, since torch numbers all hooks."""
        return self._last_hook != RemovableHandle.next_id and self.has_changed()


def graph_device(layer: nn.Module, default: torch.device) -> torch.device | None:
    """None for a layer that must run eagerly: it is hooked, random, swapped in, or not on one accelerator."""
    modules = list(layer.modules())
    hooks = (hook for module in (*modules, None) for hooks in forward_hooks(module) for hook in hooks.values())
    # Those for `output_router_logits` stay once they have been used, and do nothing in other calls.
    if any(getattr(hook, "__module__", None) != output_capturing.__name__ for hook in hooks):
        return None
    if any(has_offloaded_params(x) or (isinstance(x, nn.Dropout) and x.training and x.p) for x in modules):
        return None
    devices = {parameter.device for parameter in layer.parameters()} or {default}
    return device if len(devices) == 1 and (device := devices.pop()).type in GRAPH_CLASSES else None
