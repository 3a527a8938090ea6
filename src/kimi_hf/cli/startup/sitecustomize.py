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


class _AfterTransformers:
    def find_spec(self, name: str, *_: Any) -> Any:
        if name != "transformers":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        sys.meta_path.insert(0, self)  # some libraries only ask whether it is there
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_both(module: ModuleType) -> None:
                load(module)
                importlib.import_module("kimi_hf")

            vars(spec.loader)["exec_module"] = load_both
        return spec


sys.meta_path.insert(0, _AfterTransformers())

_others = [path for path in sys.path if os.path.abspath(path) != os.path.dirname(os.path.abspath(__file__))]
if (_hidden := importlib.machinery.PathFinder.find_spec("sitecustomize", _others)) and _hidden.loader:
    _hidden.loader.exec_module(importlib.util.module_from_spec(_hidden))
