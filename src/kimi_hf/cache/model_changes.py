"""What a graph or a mark of the weights takes for granted of some modules, and whether that still holds."""

from itertools import chain

import numpy as np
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
        self._full, self._empty = [table.values() for table in tables if table], [x for x in tables if not x]
        values = self._read()
        self._values, self._identities = values.tolist(), values.tobytes()  # the collector cannot see into an array
        self._tensors = [x for x in self._values if isinstance(x, Tensor)]
        self._addresses, self._last_hook = self._locate(), RemovableHandle.next_id

    def _read(self) -> np.ndarray:
        """Lists what the tables hold.

        The bytes of this array are the objects' identities. With an adapter there are some 300,000.
        """
        return np.fromiter(chain.from_iterable(self._full), object)

    def _locate(self) -> list[int]:
        return list(map(Tensor.data_ptr, map(local_part, self._tensors)))

    def has_changed(self) -> bool:
        self._last_hook, values = RemovableHandle.next_id, self._read()
        if any(self._empty) or len(values) != len(self._values) or self._locate() != self._addresses:
            return True
        other = np.not_equal(*(np.frombuffer(x, np.intp) for x in (self._identities, values.tobytes())))
        replaced = ((self._values[at], values[at]) for at in np.flatnonzero(other))
        return not all(type(old) is type(new) and type(old) in _PLAIN and old == new for old, new in replaced)

    def has_new_hooks(self) -> bool:
        """Says whether a hook has come or gone. It is quick enough for every step, since torch numbers all hooks."""
        return self._last_hook != RemovableHandle.next_id and self.has_changed()
