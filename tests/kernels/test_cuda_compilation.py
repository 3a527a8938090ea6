"""The bfloat16 kernels, which the interpreter cannot run, at least compile for Hopper and fit its shared memory."""

import subprocess
import sys

from tests.kernels.launches import import_build
from tests.support import ROOT

HOPPER_SHARED_MEMORY = 227 * 1024


def compile_all(part=0, parts=1):
    import torch
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from tests.kernels.launches import record_launches

    build, small = import_build("cuda"), {"experts": 8, "top_k": 2, "width": 64, "inner": 32}
    portable = [("mxfp4_experts", {"tokens": tokens, **small}) for tokens in (1, 1000)]  # these take no PTX
    launches = (
        record_launches(build) + record_launches(build, portable) + record_launches(build, portable, torch.float32)
    )
    for launch in launches[part::parts]:
        signature = {name: launch.signature.get(name, "constexpr") for name in launch.kernel.arg_names}
        aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(signature.values()) if kind[0] == "*"}
        source = ASTSource(launch.kernel, signature, launch.constants, aligned)
        compiled = triton.compile(source, GPUTarget("cuda", 90, 32), launch.options)
        assert compiled.metadata.shared <= HOPPER_SHARED_MEMORY, launch.name
        print(launch.operator)


def test_the_cuda_build_compiles():
    # In a process of its own, since this one may have imported Triton as an interpreter.
    command = [sys.executable, "-c", "from tests.kernels.test_cuda_compilation import compile_all; compile_all()"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert len(set(run.stdout.split())) == len(import_build("cuda").__all__)
