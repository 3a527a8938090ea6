"""transformers' own common tests, from its source distribution, which `KIMI_HF_TRANSFORMERS_SOURCE` names:

pip download --no-deps --no-binary transformers transformers==5.27.1 && tar xf transformers-5.27.1.tar.gz
"""

import importlib
import os
import sys
import unittest
from pathlib import Path
from types import ModuleType
from unittest import mock

import pytest

_PICTURE = Path(__file__).with_name("picture.png")
_PACKAGE = "transformers_tests"  # its own name, `tests`, is ours


def _module(name, **members):
    vars(sys.modules.setdefault(name, ModuleType(name))).update(members)


def common(name):
    if not (folder := os.environ.get("KIMI_HF_TRANSFORMERS_SOURCE")):
        pytest.skip("KIMI_HF_TRANSFORMERS_SOURCE does not name transformers' unpacked source", allow_module_level=True)
    _module(_PACKAGE, __path__=[str(Path(folder, "tests"))])
    # The archive leaves these out.
    _module(f"{_PACKAGE}.exporters.test_export", ExportTesterMixin=type("ExportTesterMixin", (), {}))
    _module(f"{_PACKAGE}.generation.test_utils", GenerationTesterMixin=type("GenerationTesterMixin", (), {}))
    _module("fetch_hub_objects_for_ci", url_to_local_path=lambda *_, **__: str(_PICTURE))  # so nothing is downloaded
    with mock.patch.object(sys, "path", list(sys.path)):
        return importlib.import_module(f"{_PACKAGE}.{name}")


def skipping(reasons):
    """A class decorator. `reasons` maps each reason to the starts of the names of the tests that it holds for."""

    def decorate(cls):
        for reason, starts in reasons.items():
            for start in starts.split():
                exact = start.removesuffix("*")
                names = [name for name in dir(cls) if name == exact or (start != exact and name.startswith(exact))]
                assert names, f"transformers has no {start}"
                for name in names:
                    setattr(cls, name, unittest.skip(reason)(lambda self: None))
        return cls

    return decorate
