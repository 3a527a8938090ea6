"""Runs what Huawei's Triton front end makes of each kernel on the CPU, through MLIR and LLVM.

Unlike the interpreter, it has real bfloat16, and Huawei's rewriting of masks and addresses. It shows nothing of the
later passes, of synchronisation, or of the hardware's rounding. It needs the environment of `lowering.py`, gcc, and
MLIR 19's tools in $KIMI_HF_MLIR.
"""

import ctypes
import functools
import os
import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import torch
from triton.runtime.jit import JITFunction

from tests.ascend.lowering import BISHENGIR, to_linalg
from tests.ops.launches import describe_launch

TO_LLVM = (
    "--convert-elementwise-to-linalg",
    "--empty-tensor-to-alloc-tensor",
    "--one-shot-bufferize=allow-return-allocs-from-loops=true",
    "--convert-bufferization-to-memref",
    "--convert-linalg-to-loops",
    "--expand-strided-metadata",
    "--lower-affine",
    "--convert-scf-to-cf",
    "--arith-expand",
    *(f"--convert-{step}" for step in ("math-to-llvm", "math-to-libm", "arith-to-llvm", "index-to-llvm")),
    "--finalize-memref-to-llvm=use-generic-functions=true",
    *(f"--convert-{step}" for step in ("func-to-llvm", "cf-to-llvm")),
    "--reconcile-unrealized-casts",
)
LENIENT = "--allow-unregistered-dialect"
DESCRIPTOR = "!llvm.struct<(ptr, ptr, i64, array<1 x i64>, array<1 x i64>)>"

launched = Counter()  # by kernel


def install():
    """From now on, launching a kernel runs it here."""
    JITFunction.run = _run


def _run(kernel, *arguments, grid, warmup, **named):
    launch = describe_launch("", kernel, arguments, named)
    entry, restart = _compiled(kernel, tuple(launch.signature.items()), tuple(launch.constants.items()))

    def memref(address):
        return [ctypes.c_int64(word) for word in (address, address, 0, 1 << 40, 1)]

    words = memref(0) + memref(0)  # a lock and a workspace, which only later passes use
    for name, kind in launch.signature.items():
        value = launch.values[name]
        scalar = ctypes.c_float if kind == "fp32" else ctypes.c_int32
        words += memref(value.data_ptr()) if torch.is_tensor(value) else [scalar(value)]
    for program in range(*grid):
        restart()
        entry(*words, *map(ctypes.c_int32, (*grid, 1, 1, program, 0, 0)))
    launched[kernel.fn.__name__] += 1


@functools.cache
def _compiled(kernel, signature, constants):
    tools = Path(os.environ["KIMI_HF_MLIR"])
    text = _in_upstream_dialects(to_linalg(kernel, dict(signature), dict(constants), "Ascend910B3")[1], tools)
    text = re.sub(r" \{tt\.[^}]*\}", "", _through(text, tools / "mlir-opt", LENIENT, *TO_LLVM))
    text = _through(text, tools / "mlir-translate", LENIENT, "--mlir-to-llvmir")
    with tempfile.TemporaryDirectory() as folder:
        code, library = Path(folder, "kernel.o"), Path(folder, "kernel.so")
        _through(text, tools / "llc", "-O1", "-mcpu=native", "-relocation-model=pic", "-filetype=obj", "-o", code)
        _through("", "gcc", "-O2", "-shared", "-fPIC", code, Path(__file__).with_suffix(".c"), "-lm", "-o", library)
        loaded = ctypes.CDLL(library)
    return getattr(loaded, kernel.fn.__name__), loaded.restart


def _in_upstream_dialects(text, tools):
    text = "\n".join(line for line in text.splitlines() if not re.search(r"annotation\.mark|gpu\.barrier", line))
    text = re.sub(r' \{hivm.unlikely_condition\}| \{input_prec\w+ = "\w+"\}', "", text)
    text = re.sub(r"  func.func private @(triton_cumsum_\d+)\(tensor<(\d+)x(\d+)xf32>, i32, i1\).*", _cumsum, text)
    cast = r"hivm.hir.pointer_cast\((%\w+)\) \[%\w+\] : memref<\?x(\w+)>"
    helpers = "".join(_from_address(kind) for kind in {kind for _, kind in re.findall(cast, text)})
    text = re.sub(cast, r"func.call @from_address_\2(\1) : (i64) -> memref<?x\2>", text)
    text = text.replace("module {", "module {" + helpers, 1)
    if re.search(r"hfusion\.|hivm\.hir", text):
        passes = (f"--execution-engine-convert-{dialect}-to-upstream" for dialect in ("hfusion", "hivm"))
        text = _through(text, BISHENGIR.with_name("bishengir-opt"), *passes)
    return _through(text, tools / "mlir-opt", LENIENT, "--inline", "--symbol-dce") if "triton_cumsum" in text else text


def _cumsum(declaration):
    """The front end leaves it to a library. This is the form along the first axis of a float32 matrix."""
    name, rows, columns = declaration.groups()
    matrix = f"tensor<{rows}x{columns}xf32>"
    return f"""func.func private @{name}(%x: {matrix}, %axis: i32, %reverse: i1) -> {matrix} {{
      %zero = arith.constant 0 : index
      %one = arith.constant 1 : index
      %rows = arith.constant {rows} : index
      %columns = arith.constant {columns} : index
      %out = scf.for %i = %one to %rows step %one iter_args(%outer = %x) -> {matrix} {{
        %above = arith.subi %i, %one : index
        %done = scf.for %j = %zero to %columns step %one iter_args(%inner = %outer) -> {matrix} {{
          %a = tensor.extract %inner[%above, %j] : {matrix}
          %b = tensor.extract %inner[%i, %j] : {matrix}
          %sum = arith.addf %a, %b : f32
          %next = tensor.insert %sum into %inner[%i, %j] : {matrix}
          scf.yield %next : {matrix}
        }}
        scf.yield %done : {matrix}
      }}
      return %out : {matrix}
    }}"""


def _from_address(kind):
    return f"""
    func.func private @from_address_{kind}(%address: i64) -> memref<?x{kind}> {{
      %pointer = llvm.inttoptr %address : i64 to !llvm.ptr
      %empty = llvm.mlir.zero : {DESCRIPTOR}
      %half = llvm.insertvalue %pointer, %empty[0] : {DESCRIPTOR}
      %whole = llvm.insertvalue %pointer, %half[1] : {DESCRIPTOR}
      %out = builtin.unrealized_conversion_cast %whole : {DESCRIPTOR} to memref<?x{kind}>
      return %out : memref<?x{kind}>
    }}"""


def _through(text, *command):
    run = subprocess.run(command, input=text, capture_output=True, text=True)
    if run.returncode:
        raise RuntimeError(f"{Path(command[0]).name}: {run.stderr[:1000]}")
    return run.stdout
