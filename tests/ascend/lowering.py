"""Lowers the Ascend build at K3's shapes with Huawei's compiler, with no CANN and no device. Prints JSON lines.

    $KIMI_HF_ASCEND_PYTHON -m tests.ascend.lowering TARGET [OPERATOR ...]

triton-ascend replaces the `triton` module, so this runs in an environment of its own (see docs/kernels.md).
The stages are TTIR, linalg, and memory-planned HIVM. The last step, to machine code, needs CANN's `hivmc` and is not
run, so the compiler's exit status says nothing: success is the HIVM file, with no error but the missing `hivmc`.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import ascendnpuir
from triton._C.libtriton import ir
from triton.backends.ascend import compiler
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tests.ops.launches import CALLS, import_build, record_launches

BISHENGIR = Path(ascendnpuir.__file__).parent / "bin" / "bishengir-compile"
SWITCHES = ("auto-multi-buffer", "auto-bind-sub-block", "hfusion-compile", "hivm-compile", "triton-kernel-compile")
# Tuning mode makes one attempt. Otherwise the missing `hivmc` counts as a failure, and the whole is compiled again.
ONE_ATTEMPT = "--enable-tuning-mode=true"
KINDS = {
    "vector": "v|(enablevc_)?reduce|broadcast|transpose|copy|(de)?interleave|cumsum|arange",
    "barriers": "pipe_barrier",
    "waits": "sync_block_wait",
}


class LoweringError(Exception):
    pass


def to_linalg(kernel, signature, constants, target):
    backend = compiler.AscendBackend(GPUTarget("npu", target, 0))
    options = backend.parse_options({"compile_on_910_95": "950" in target})
    metadata, context = dict(options.__dict__), ir.context()
    ir.load_dialects(context)
    source = ASTSource(kernel, signature, constants)
    try:
        module = source.make_ir(options, backend.get_codegen_implementation(), backend.get_module_map(), context)
        module = compiler.make_ttir(module, metadata, options)
        ttir = str(module)
        linalg = compiler.ttir_to_linalg(module, metadata, options, named_ops=True)
    except subprocess.CalledProcessError as error:
        raise LoweringError(f"adapter: {error.stderr.decode()[:1500]}") from error
    except Exception as error:
        raise LoweringError(f"front end: {error} {error.__cause__}") from error
    return ttir, compiler._parse_linalg_metadata(linalg, metadata)[0]


def to_hivm(linalg, target):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.mlir").write_text(linalg)
        command = [BISHENGIR, "kernel.mlir", f"--target={target}", f"--save-temps={folder}", "-o", "kernel"]
        command += [ONE_ATTEMPT, *(f"--enable-{switch}=true" for switch in SWITCHES)]
        path = f"{BISHENGIR.parent}{os.pathsep}{os.environ['PATH']}"
        run = subprocess.run(command, cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True)
        errors = [line.split("error: ", 1)[1] for line in run.stderr.splitlines() if "error: " in line]
        errors = [error for error in errors if "hivmc" not in error]
        saved = sorted(Path(folder).rglob("module.hivm.opt.mlir"))
        if errors or not saved:
            raise LoweringError(" | ".join(dict.fromkeys(errors)) or run.stderr[-1500:])
        hivm = saved[0].read_text()
    if "llvm.inline_asm" in hivm:  # passed through unread; only hivmc would see that it is not Ascend code
        raise LoweringError("inline assembly")
    return hivm


def scalar_loops(hivm):
    """Innermost loops made only of scalar loads and stores, with no vector or DMA instruction."""
    bodies = re.findall(r"(scf\.for [^\n]*\{\n(?:(?!scf\.for)[^\n]*\n)*?)\s*\}", hivm)
    return [
        body for body in bodies if "memref.store" in body and not re.search(r"call @|hivm\.hir\.(v|load|store)", body)
    ]


def loop_costs(hivm):
    """For each loop that does any work, its vector calls, barriers and waits between cores, less inner loops'."""
    loops, around = [], []
    for line in hivm.splitlines():
        indent = len(line) - len(line.lstrip())
        while around and indent <= around[-1][0]:
            around.pop()
        if "scf.for" in line:
            around.append((indent, Counter()))
            loops.append(around[-1][1])
        elif around and (found := re.search(r"hivm\.hir\.(\w+)|call @(\w+)", line)):
            around[-1][1].update(kind for kind, names in KINDS.items() if re.match(names, found[1] or found[2]))
    return [[counts[kind] for kind in KINDS] for counts in loops if counts]


def lower(launch, target):
    report = {
        "kernel": launch.name,
        "constants": {k: v if isinstance(v, int) else str(v) for k, v in launch.constants.items()},
        "error": None,
    }
    try:
        report["ttir"], linalg = to_linalg(launch.kernel, launch.signature, launch.constants, target)
        hivm = to_hivm(linalg, target)
        report["scalar_loops"], report["loops"] = scalar_loops(hivm), loop_costs(hivm)
    except LoweringError as error:
        report["error"] = str(error)
    return report


if __name__ == "__main__":
    target, *operators = sys.argv[1:]
    calls = [call for call in CALLS if call[0] in operators or not operators]
    for launch in record_launches(import_build("cann"), calls):
        print(json.dumps(lower(launch, target)), flush=True)
