"""What a graph or a mark of the weights takes for granted of some modules, and whether that still holds."""

from itertools import chain, compress, count
from operator import is_not
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..upstream.torch_internals import forward_hooks, local_part, module_tables

_PLAIN = (bool, int, float, str, list, tuple, range)


class Appearance:
    """A module's parts, attributes, hooks and tensors' addresses. Weights that change in place do not count."""

    def __init__(self, layers: nn.Module) -> None:
        modules = list(layers.modules())
        tables = [*forward_hooks(None), *chain.from_iterable(map(module_tables, modules))]
        tables += [by_name for x in modules if isinstance(by_name := getattr(x, "scaling", None), dict)]  # PEFT's
        self._views = [table.values() for table in tables]
        self._values = self._read()
        self._tensors = [x for x in self._values if isinstance(x, Tensor)]
        self._addresses, self._last_hook = self._locate(), RemovableHandle.next_id

    def _read(self) -> list[Any]:
        return list(chain.from_iterable(self._views))

    def _locate(self) -> list[int]:
        return [local_part(x).data_ptr() for x in self._tensors]

    def has_changed(self) -> bool:
        self._last_hook, values = RemovableHandle.next_id, self._read()
        if len(values) != len(self._values) or self._locate() != self._addresses:
            return True
        replaced = ((self._values[at], values[at]) for at in compress(count(), map(is_not, self._values, values)))
        return not all(type(old) is type(new) and type(old) in _PLAIN and old == new for old, new in replaced)

    def has_new_hooks(self) -> bool:
        """It is quick enough for every step, since torch numbers all hooks."""
        return self._last_hook != RemovableHandle.next_id and self.has_changed()
