"""`kimi-hf run` puts this folder on PYTHONPATH. Each Python process then imports kimi_hf with transformers.

It waits for that, since a script may first set variables that torch and the Hub's client read as they are imported.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any

# If one of TRL's trainers were the first to import transformers, it would be only half there, and could not be patched.
_FIRST = ("transformers", "trl.trainer")


class _AfterTransformers:
    def find_spec(self, name: str, *_: Any) -> Any:
        if name not in _FIRST:
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        sys.meta_path.insert(0, self)  # some libraries only ask whether it is there
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_both(module: ModuleType) -> None:
                load(module)
                importlib.import_module("kimi_hf")

            spec.loader.exec_module = load_both  # type: ignore[method-assign]
        return spec


sys.meta_path.insert(0, _AfterTransformers())

_others = [path for path in sys.path if os.path.abspath(path) != os.path.dirname(os.path.abspath(__file__))]
if (_hidden := importlib.machinery.PathFinder.find_spec("sitecustomize", _others)) and _hidden.loader:
    _hidden.loader.exec_module(importlib.util.module_from_spec(_hidden))
