"""The bfloat16 kernels, which the interpreter cannot run, compile for Hopper, fit it, and are soundly assembled."""

import subprocess
import sys
import tempfile
from collections import defaultdict

import pytest
import torch

from tests.ops.launches import import_build, record_launches
from tests.ops.machine_code import broken_descriptors, races
from tests.support import ROOT

HOPPER_SHARED_MEMORY = 227 * 1024


def compile_for_hopper(launch):
    """Its disassembly."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    signature = {name: launch.signature.get(name, "constexpr") for name in launch.kernel.arg_names}
    aligned = {
        (i, *inner): [["tt.divisibility", 16]]
        for i, (kinds, parameter) in enumerate(zip(signature.values(), launch.kernel.params, strict=True))
        for *inner, kind in (enumerate(kinds) if isinstance(kinds, tuple) else [[kinds]])
        if kind[0] == "*"
        or (kind == "i32" and not parameter.do_not_specialize and launch.values[parameter.name] % 16 == 0)
    }
    source = ASTSource(launch.kernel, signature, launch.constants, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", 90, 32), launch.options)
    if compiled.metadata.shared > HOPPER_SHARED_MEMORY:
        raise MemoryError(f"{launch.name} needs {compiled.metadata.shared} bytes of shared memory")
    with tempfile.NamedTemporaryFile() as binary:
        binary.write(compiled.asm["cubin"])
        binary.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", binary.name]
        tools = {"NVDISASM_PATH": triton.knobs.nvidia.nvdisasm.path.rpartition("/")[0]}
        return subprocess.run(command, env=tools, capture_output=True, text=True, check=True).stdout


def trainable_calls(build):
    def step(x, experts, weights, *arguments):
        count, width, inner = len(arguments[0]), x.shape[1], arguments[0].shape[1] // 2
        shapes = {"w1": (width, inner), "w3": (width, inner), "w2": (inner, width)}
        adapters = [(m, torch.empty(count, 16, i), torch.empty(count, o, 16), 2.0) for m, (i, o) in shapes.items()]
        coding = "e2m1" if arguments[1].dtype == torch.uint8 else "int4"
        out = build.trainable_experts(
            x.requires_grad_(),
            experts,
            weights,
            arguments[:4],
            coding,
            arguments[4:],
            adapters,
            lambda compute: compute(),
        )
        out.backward(out)

    return [(name, {"tokens": 8192}, step) for name in ("mxfp4_experts", "int4_experts")]


def step_calls(build):
    """Those that only the CUDA build has."""

    def in_place(x, experts, weights, *arguments):
        table = torch.empty(len(arguments[0]) + 1, 4, dtype=torch.int64)
        build.gather_entries(table[:, 0], arguments[0])
        build.copy_words(torch.empty_like(x), x)
        coding = {torch.uint8: "e2m1", torch.int32: "int4", torch.int8: "int4_rows"}[arguments[0].dtype]
        build.experts_at(x, experts, weights, table, arguments[:4], coding, *arguments[4:])

    w4a8 = {"coding": "int4_rows", "scales": torch.float32}
    return [
        *[("linear_sum", {"rows": 1, "more": more}) for more in ((), (384, 48))],
        *[("mxfp4_experts", {"tokens": n, "inner": inner}, in_place) for n in (1, 8) for inner in (192, 3072)],
        ("int4_experts", {"tokens": 1, "inner": 128}, in_place),
        ("packed_linear", {"lengths": 4, "outputs": 384, "block": (1, 0), **w4a8}),
        *[("mxfp4_experts", {"tokens": n, "inner": 192, **w4a8}, in_place) for n in (1, 8, 8192)],
    ]


def compile_all(part=0, parts=1):
    build, small = import_build("cuda"), {"experts": 8, "top_k": 2, "width": 64, "inner": 32}
    portable = [("mxfp4_experts", {"tokens": tokens, **small}) for tokens in (1, 1000)]  # these take no PTX
    narrow = [("mxfp4_experts", {"tokens": tokens}) for tokens in (512, 1024, 2048, 4096)]
    launches = record_launches(build) + record_launches(build, portable + narrow + trainable_calls(build))
    launches += record_launches(build, step_calls(build))
    launches += record_launches(build, portable, torch.float32)
    launches += [x for x in record_launches(build, trainable_calls(build)[:1], torch.float16) if "_wide" in x.name]
    for launch in launches[part::parts]:
        assert not races(code := compile_for_hopper(launch)), launch.name
        assert not broken_descriptors(code), launch.name
        print(launch.operator)


@pytest.mark.compiler
def test_the_cuda_build_compiles():
    # In a process of its own, since this one may have imported Triton as an interpreter.
    command = [sys.executable, "-c", "from tests.ops.test_cuda_compilation import compile_all; compile_all()"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert len(set(run.stdout.split())) == len(import_build("cuda").__all__)


@pytest.mark.parametrize(("pending", "found"), [(0, []), (1, ["LDSM.16.M88.4 R6, [R2]"])])
def test_a_race_across_steps_is_found(pending, found):
    loop = [
        "LDSM.16.M88.4 R6, [R2]",
        "HGMMA.64x8x16.F32.BF16 R24, R8, gdesc[UR4], R24, gsb0",
        f"WARPGROUP.DEPBAR.LE gsb0, {pending:#x}",
        "@P0 BRA 0x0",
    ]
    assert races("\n".join(f"/*{16 * line:04x}*/ {text} ;" for line, text in enumerate(loop))) == found


@pytest.mark.parametrize(("first", "found"), [("MOV R7, RZ", 0), ("@P1 MOV R7, RZ", 1), ("S2R R7, SR_TID.X", 1)])
def test_a_descriptor_from_a_stale_register_is_found(first, found):
    code = [
        first,
        "IADD3.X R7, R7, 0x40000040, RZ, P0, !PT",
        "R2UR UR7, R7",
        "HGMMA.64x8x16.F32.BF16 R24, R8, gdesc[UR4], R24, gsb0",
        "@P0 BRA 0x20",
    ]
    assert len(broken_descriptors("\n".join(f"/*{16 * at:04x}*/ {text} ;" for at, text in enumerate(code)))) == found


def test_a_tile_that_does_not_fit_loses_stages_and_then_goes_to_the_reference():
    from triton.runtime.errors import OutOfResources

    launch, tried = import_build("cuda").common.launch.launch, []

    def kernel(tasks, x, room, **constants):
        tried.append(constants["STAGES"])
        if tried[-1] > room:
            raise OutOfResources(tried[-1], room, "shared memory")

    class Jitted(defaultdict):
        arg_names = ()

    launch(Jitted(lambda: kernel), 1, torch.ones(1), 2, STAGES=4)
    assert tried == [4, 3, 2]
    with pytest.raises(NotImplementedError, match="on-chip memory"):
        launch(Jitted(lambda: kernel), 1, torch.ones(1), 0, STAGES=2)
