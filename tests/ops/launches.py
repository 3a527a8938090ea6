"""The launches that a build makes at K3's shapes, recorded without running them. Needs torch and Triton only."""

import importlib.util
import runpy
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch._subclasses import FakeTensorMode

OPS = Path(__file__).parents[2] / "src" / "kimi_hf" / "ops"
POINTERS = {
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.float32: "*fp32",
    torch.bool: "*i1",
    torch.uint8: "*u8",
    torch.int8: "*i8",
    torch.int16: "*i16",
    torch.int32: "*i32",
    torch.int64: "*i64",
}
BY_CHANNEL = {"block": (1, 0), "scales": torch.float32}
FEW, MANY = [1] * 16 + [0] * 880, [146] * 896  # rows of each expert
CALLS = [
    *[("rms_norm", {"tokens": 8192, "width": width}) for width in (512, 1536, 3584, 7168)],
    ("gated_rms_norm", {"tokens": 8192}),
    *[("residual_mix", {"tokens": 8192, "banked": n, "update": update}) for n, update in ((0, 0), (1, 0), (8, 1))],
    ("glu", {"tokens": 8192}),
    ("route", {"tokens": 8192}),
    *[("mxfp4_experts", {"tokens": tokens}) for tokens in (1, 32, 8192)],
    *[("int4_experts", {"tokens": tokens}) for tokens in (1, 8192)],
    *[("packed_linear", {"lengths": MANY, "transposed": transposed}) for transposed in (False, True)],
    ("packed_linear", {"lengths": MANY, "transposed": True, "coding": "int4", "scales": torch.float16}),
    ("packed_linear", {"lengths": FEW, "coding": "int4_rows", **BY_CHANNEL}),
    ("packed_linear", {"lengths": MANY, "transposed": True, "coding": "int4_rows", **BY_CHANNEL}),
    ("packed_linear", {"lengths": 8192, "coding": "int8", **BY_CHANNEL}),
    ("packed_linear", {"lengths": 1, "coding": "e4m3"}),
    ("packed_linear", {"lengths": MANY, "coding": "e4m3", "block": (128, 128), "scales": torch.float32}),
    *[(name, {"lengths": MANY, "outputs": 16}) for name in ("grouped_linear", "grouped_outer")],
    *[(f"{name}_backward", {"tokens": 8192}) for name in ("rms_norm", "gated_rms_norm", "residual_mix", "glu")],
    ("short_conv_backward", {"lengths": [8000, 192]}),
    *[("short_conv", {"lengths": [8000, 192], "resumed": resumed}) for resumed in (False, True)],
    *[("kda_prefill", {"lengths": [8000, 192], "resumed": resumed}) for resumed in (False, True)],
    ("kda_prefill", {"lengths": [8192], "lower_bound": None}),
    *[("kda_step", {"batch": 64, "padded": padded}) for padded in (False, True)],
    *[("kda_step", {"batch": 1, "tokens": 8, "padded": padded}) for padded in (False, True)],
    ("mla_decode", {"batch": 1, "used": 1024, "slots": 4096, "padded": True, "tokens": 8}),
    ("mla_decode", {"batch": 1, "used": 32768}),
    # The steps of one rank of sixteen.
    *[("mla_decode", {"batch": n, "used": 4096, "paged": True, "heads": 6}) for n in (1, 16)],
    ("mla_decode", {"batch": 1, "used": 4096, "paged": True, "heads": 6, "tokens": 8}),
    ("choose_tokens", {"batch": 2, "queries": 1, "used": 30000, "paged": True}),
    ("kda_step", {"batch": 2, "heads": 6, "pooled": True}),
    *[("mxfp4_experts", {"tokens": tokens, "inner": 192}) for tokens in (1, 8)],
    ("residual_mix", {"tokens": 1}),
    ("route", {"tokens": 1}),
    ("mla_decode", {"batch": 32, "used": 1024, "slots": 4096, "padded": True}),
    ("choose_tokens", {"batch": 1, "queries": 1, "used": 30000, "slots": 32768}),
    ("choose_tokens", {"batch": 1, "queries": 256, "used": 32768, "heads": 64}),
    ("sparse_mla_backward", {"batch": 1, "queries": 256, "slots": 32768, "count": 2048, "heads": 96}),
    ("sparse_mla", {"batch": 1, "queries": 256, "slots": 32768, "count": 2048}),
    ("sparse_mla", {"batch": 1, "queries": 1, "slots": 513, "count": 513, "heads": 64, "rank": 1024}),
]


class Launch(NamedTuple):
    operator: str
    kernel: Any
    signature: dict[str, str]  # the types of the run-time arguments
    constants: dict[str, Any]
    options: dict[str, int]
    values: dict[str, Any]

    @property
    def name(self):
        return f"{self.operator}.{self.kernel.fn.__name__}"


def import_build(backend):
    for name in [name for name in sys.modules if name.startswith(f"build_{backend}.")]:
        del sys.modules[name]  # a module that is already loaded would not become the new package's attribute
    folder = OPS / "kernel_repo" / "build" / f"torch-{backend}"
    spec = importlib.util.spec_from_file_location(f"build_{backend}", folder / "__init__.py")
    sys.modules[spec.name] = build = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(build)
    return build


def _type_of(value):
    if isinstance(value, tuple):
        return tuple(map(_type_of, value))
    if hasattr(value, "block_shape"):
        return f"tensordesc<{POINTERS[value.base.dtype][1:]}{value.block_shape}>"
    return POINTERS[value.dtype] if torch.is_tensor(value) else "fp32" if isinstance(value, float) else "i32"


def describe_launch(operator, kernel, arguments, named):
    options = {key: named.pop(key) for key in ("num_warps", "num_stages", "maxnreg") if key in named}
    values = dict(zip(kernel.arg_names, arguments, strict=False)) | named
    constants = {p.name: values[p.name] for p in kernel.params if p.is_constexpr or values[p.name] is None}
    signature = {name: _type_of(values[name]) for name in kernel.arg_names if name not in constants}
    return Launch(operator, kernel, signature, constants, options, values)


def record_launches(build, calls=CALLS, dtype=torch.bfloat16):
    launches = {}

    def record(kernel, *arguments, **named):
        launch = describe_launch(operator, kernel, arguments, named)
        launches[kernel.fn, repr((launch.signature, launch.constants))] = launch

    for name, module in list(sys.modules.items()):
        if name.startswith(f"{build.__name__}.") and hasattr(module, "launch"):
            module.launch = record
        if name.startswith(f"{build.__name__}.") and hasattr(module, "in_waves"):  # one wave: there are no values
            module.in_waves = lambda x, ends, count, product: product(x, ends[:count].int(), ends[:count])
    samples = runpy.run_path(str(OPS / "self_check" / "samples.py"))["Samples"]("cpu", dtype)
    with FakeTensorMode(allow_non_fake_inputs=True):
        for operator, sizes, *instead in calls:  # a call may name another function for the operator's arguments
            (instead[0] if instead else getattr(build, operator))(*getattr(samples, operator)(**sizes))
    return list(launches.values())
