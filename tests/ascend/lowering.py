"""Lowers the Ascend build at K3's shapes with triton-ascend 3.2, with no CANN and no device. Prints JSON lines.

    $KIMI_HF_ASCEND_PYTHON -m tests.ascend.lowering CHIP [OPERATOR ...]

triton-ascend replaces the `triton` module, so this runs in an environment of its own (see docs/kernels.md).
The stages are TTIR, linalg, and memory-planned HIVM. The next step needs `hivmc`, which only 3.6 comes with, so the
compiler's exit status says nothing: success is the HIVM file, with no error but the missing `hivmc`.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import ascendnpuir
from triton._C.libtriton import ir
from triton.backends.ascend import compiler
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tests.ascend.calls import CHIPS, build_for, lowered_calls
from tests.ops.launches import record_launches

BISHENGIR = Path(ascendnpuir.__file__).parent / "bin" / "bishengir-compile"
SWITCHES = ("auto-multi-buffer", "auto-bind-sub-block", "hfusion-compile", "hivm-compile", "triton-kernel-compile")
# Tuning mode makes one attempt. Otherwise the missing `hivmc` counts as a failure, and the whole is compiled again.
ONE_ATTEMPT = "--enable-tuning-mode=true"


class LoweringError(Exception):
    pass


def to_linalg(kernel, signature, constants, target):
    backend = compiler.AscendBackend(GPUTarget("npu", target, 0))
    options = backend.parse_options({})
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


def lower(launch, target):
    report = {
        "kernel": launch.name,
        "constants": {k: v if isinstance(v, int) else str(v) for k, v in launch.constants.items()},
        "error": None,
    }
    try:
        report["ttir"], linalg = to_linalg(launch.kernel, launch.signature, launch.constants, target)
        hivm = to_hivm(linalg, target)
        report["scalar_loops"] = scalar_loops(hivm)
    except LoweringError as error:
        report["error"] = str(error)
    return report


if __name__ == "__main__":
    chip, *operators = sys.argv[1:]
    build = build_for(chip)
    calls = [call for call in lowered_calls(build) if call[0] in operators or not operators]
    for launch in record_launches(build, calls):
        print(json.dumps(lower(launch, CHIPS[chip][0])), flush=True)
