"""The torch_npu wheel's own schemas, shape functions and list of supported operators, read without its native code.

    pip download --no-deps torch-npu==2.13.0 -d /tmp/wheel && python -m zipfile -e /tmp/wheel/*.whl /tmp/torch_npu_wheel
    KIMI_HF_TORCH_NPU_WHEEL=/tmp/torch_npu_wheel pytest tests/ascend

Do not install it: without CANN, it breaks `import torch`.
"""

import functools
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import yaml


def wheel_folder():
    if not (folder := os.environ.get("KIMI_HF_TORCH_NPU_WHEEL")):
        pytest.skip("KIMI_HF_TORCH_NPU_WHEEL does not name a folder with the unpacked torch_npu wheel")
    return Path(folder, "torch_npu")


@functools.cache
def _declarations(section):
    """By name and overload."""
    text = (wheel_folder() / "csrc/aten/npu_native_functions_by_codegen.yaml").read_text()
    entries = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))[section]
    return {(line := entry["func"] if isinstance(entry, dict) else entry).split("(")[0]: line for entry in entries}


def supported_operators():
    """The aten overloads that torch_npu implements, such as `add.Tensor`."""
    return set(_declarations("supported"))


def define_operators():
    """Defines `torch.ops.npu` for meta tensors. It lasts as long as the result is kept."""
    schemas = torch.library.Library("npu", "DEF")
    for schema in _declarations("custom").values():
        schemas.define(schema)

    class NpuOnly(torch.library.Library):  # the wheel also replaces some of aten's shape functions
        def impl(self, *args, **kwargs):
            if self.ns == "npu":
                super().impl(*args, **kwargs)

    stub = mock.MagicMock()
    stub.get_cann_version.return_value = stub.npu.utils.get_cann_version.return_value = "9.0.0"
    stub.get_soc_version.return_value = stub.npu._backends.get_soc_version.return_value = 223  # a 910B
    stub.float4_e2m1fn_x2, stub.float8_e8m0fnu = 296, 293
    modules = ("", ".utils", ".utils._error_code", ".npu", ".npu.utils", ".npu._backends")
    with mock.patch.object(torch.library, "Library", NpuOnly), pytest.MonkeyPatch.context() as patch:
        for module in modules:
            patch.setitem(sys.modules, f"torch_npu{module}", stub)
        return schemas, runpy.run_path(str(wheel_folder() / "op_plugin/meta/_meta_registrations.py"))
