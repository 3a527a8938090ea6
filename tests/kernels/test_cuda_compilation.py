"""The bfloat16 kernels, which the interpreter cannot run, at least compile for Hopper and fit its shared memory."""

import subprocess
import sys
from collections import defaultdict

import pytest
import torch

from tests.kernels.launches import import_build
from tests.support import ROOT

HOPPER_SHARED_MEMORY = 227 * 1024


def compile_all(part=0, parts=1):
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

        def fits(launch=launch, signature=signature, aligned=aligned, **changes):
            source = ASTSource(launch.kernel, signature, launch.constants | changes, aligned)
            compiled = triton.compile(source, GPUTarget("cuda", 90, 32), launch.options)
            return compiled.metadata.shared <= HOPPER_SHARED_MEMORY

        # Triton 3.8 gives the experts' largest tile 24 KB more than the others do, so `launch` drops a stage.
        shortened = triton.__version__.startswith("3.8.") and launch.constants.get("SIZES") == 3
        assert fits() or (shortened and fits(STAGES=launch.constants["STAGES"] - 1)), launch.name
        print(launch.operator)


def test_the_cuda_build_compiles():
    # In a process of its own, since this one may have imported Triton as an interpreter.
    command = [sys.executable, "-c", "from tests.kernels.test_cuda_compilation import compile_all; compile_all()"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert len(set(run.stdout.split())) == len(import_build("cuda").__all__)


def test_a_tile_that_does_not_fit_loses_stages_and_then_goes_to_the_reference():
    from triton.runtime.errors import OutOfResources

    launch, tried = sys.modules[f"{import_build('cuda').__name__}.launch"].launch, []

    def kernel(tasks, x, room, **constants):
        tried.append(constants["STAGES"])
        if tried[-1] > room:
            raise OutOfResources(tried[-1], room, "shared memory")

    launch(defaultdict(lambda: kernel), 1, torch.ones(1), 2, STAGES=4)
    assert tried == [4, 3, 2]
    with pytest.raises(NotImplementedError, match="on-chip memory"):
        launch(defaultdict(lambda: kernel), 1, torch.ones(1), 0, STAGES=2)
