"""Takes a kernel through triton-ascend 3.6's own stages and options, down to LLVM IR of the device's instructions.

It needs no CANN and no device. Only the code generator and the linker are missing, and a script stands in for both.
"""

import functools
import os
import subprocess
import tempfile
from pathlib import Path

from triton._C.libtriton import ir
from triton.backends.ascend import compiler
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

BACKEND = Path(compiler.__file__).parent
# Keeps the IR that it is handed, and writes an empty output.
STAND_IN = """#!/bin/bash
for word in "$@"; do
    case "$word" in *.ll) cp "$word" "$KEEP" ;; esac
    if [ "$last" = -o ]; then : > "$word"; fi
    last=$word
done
"""


class LoweringError(Exception):
    pass


class _Compiled(Exception):
    """Ends the last stage, which would go on to load the binary. It carries the IR."""


def _run_compiler(command, environment, *_, **__):
    with tempfile.TemporaryDirectory() as tools, tempfile.TemporaryDirectory() as kept:
        for name in ("bisheng", "ld.lld"):
            Path(tools, name).write_text(STAND_IN)
            Path(tools, name).chmod(0o755)
        paths = {"KEEP": kept, "BISHENG_INSTALL_PATH": tools, "PATH": tools + os.pathsep + environment["PATH"]}
        run = subprocess.run(command, env=environment | paths, cwd=tools, capture_output=True, text=True)
        texts = {path.stem: path.read_text() for path in Path(kept).glob("*.ll") if not path.stem.endswith("_host")}
    if run.returncode or not texts:
        errors = dict.fromkeys(line.split("error: ")[-1] for line in run.stderr.splitlines() if "error" in line.lower())
        raise LoweringError(" | ".join(errors)[:1500] or run.stderr[-1500:])
    raise _Compiled(texts)


# These would ask CANN or the device, or start the compiler again and again.
compiler._run_vendor_npubin = _run_compiler
compiler._graph_optimize_core_num = lambda options: 20
compiler._compile_device_limit = lambda options: (False, 20, 40)
compiler.is_cann_version_at_least = lambda *version: True
compiler.get_cann_version_file_hash = lambda: "none"
compiler._check_bishengir_api_change = functools.cache(compiler._check_bishengir_api_change)
compiler._check_bishengir_is_regbased = functools.cache(compiler._check_bishengir_is_regbased)


def device_ir(launch, target):
    """The IR for each kind of core that a launch uses, by the name of its file."""
    return _device_ir(launch.kernel, tuple(launch.signature.items()), tuple(launch.constants.items()), target)


@functools.cache
def _device_ir(kernel, signature, constants, target):
    target = GPUTarget("npu", target, 0)
    backend, context, stages = compiler.AscendBackend(target), ir.context(), {}
    options = backend.parse_options({})
    metadata = {"hash": "0" * 64, "target": target, **options.__dict__}
    source = ASTSource(kernel, dict.fromkeys(kernel.arg_names, "constexpr") | dict(signature), dict(constants))
    ir.load_dialects(context)
    backend.load_dialects(context)
    backend.add_stages(stages, options, source.language)
    try:
        hooks = backend.get_codegen_implementation(options), backend.get_module_map()
        module = source.make_ir(target, options, *hooks, context)
        for stage in stages.values():
            module = stage(module, metadata)
    except _Compiled as compiled:
        return compiled.args[0]
    except LoweringError:
        raise
    except Exception as error:
        raise LoweringError(f"{type(error).__name__}: {error} {error.__cause__}") from error
    raise LoweringError("the compiler was not run")
