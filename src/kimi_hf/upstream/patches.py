"""The three ways in which kimi-hf changes another library where that has no hook: on import, for a call, on an object.

docs/architecture.md lists every use. It needs nothing but Python, since the kernels' builds carry a copy.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Wrapper = Callable[[Callable[..., Any]], Callable[..., Any]]  # takes a library's function, and gives its replacement
Wrappers = Mapping[str, Mapping[str, Wrapper]]  # by the name of a module, and then the path of a function in it

IS_INSTALLED = __name__.startswith("kimi_hf.")  # and not a checkpoint's copy of this code
_MARK = "guards_kimi_hf"  # of a wrapped function. Saved checkpoints' code looks for it too.


def around(function: Callable[..., Any]) -> Wrapper:
    """Makes a wrapper of a function whose first argument is the one that it replaces."""
    return lambda stock: lambda *args, **kwargs: function(stock, *args, **kwargs)


def patch_on_import(*tables: Wrappers) -> None:
    """Wraps each function as soon as its module is imported, which may be now. A later table's entry wins.

    It imports nothing, since TRL, PEFT and the pipelines take seconds. No function is wrapped twice.
    """
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    for table in tables:
        for name, wrappers in table.items():
            _finder.wrappers.setdefault(name, {}).update(wrappers)
    for name in _finder.wrappers.keys() & sys.modules.keys():
        _finder.patch(sys.modules[name])


class _AfterImport:
    """A finder for `sys.meta_path`. The others find the module, and it is patched once it has run."""

    def __init__(self) -> None:
        self.wrappers: dict[str, dict[str, Wrapper]] = {}

    def find_spec(self, name: str, *args: Any) -> ModuleSpec | None:
        if name not in self.wrappers:
            return None
        others = [x for x in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(x, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, *args) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_patch(module: ModuleType) -> None:
                load(module)
                self.patch(module)

            override_methods(spec.loader, {"exec_module": load_and_patch})
        return spec

    def patch(self, module: ModuleType) -> None:
        for path, wrapper in self.wrappers.get(module.__name__, {}).items():
            class_name, _, name = path.rpartition(".")
            owner = getattr(module, class_name, None) if class_name else module
            if owner is not None and hasattr(owner, name):  # an untested release may lack it
                _wrap(owner, name, wrapper)


_finder = _AfterImport()


def _wrap(owner: object, name: str, wrapper: Wrapper) -> None:
    member = inspect.getattr_static(owner, name)
    stock: Any = member.__func__ if isinstance(member, classmethod) else member
    if hasattr(stock, _MARK):
        # The package replaces the wrapper of a checkpoint's code, which does less, unless another lies on top of that.
        if not IS_INSTALLED or getattr(stock, _MARK) == __name__ or hasattr(stock.__wrapped__, _MARK):
            return
        stock = stock.__wrapped__
    setattr(wrapped := functools.wraps(stock)(wrapper(stock)), _MARK, __name__)
    setattr(owner, name, classmethod(wrapped) if isinstance(member, classmethod) else wrapped)


@contextmanager
def patch_during(owner: object, name: str, value: object) -> Iterator[None]:
    """Replaces an attribute of a module or a class for the length of one call."""
    stock = inspect.getattr_static(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, stock)


def override_methods(target: object, methods: Mapping[str, Callable[..., Any]]) -> None:
    """Replaces, for good, methods of one object or class that another library has made."""
    for name, method in methods.items():
        setattr(target, name, method)


def restore_methods(target: object, names: Iterable[str]) -> None:
    for name in vars(target).keys() & names:
        delattr(target, name)
