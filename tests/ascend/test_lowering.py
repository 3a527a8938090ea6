"""Every kernel of the Ascend build, at K3's shapes, through triton-ascend 3.2. Nothing here runs on an NPU."""

import json
import os
import re
import subprocess

import pytest
import torch

from tests.ascend.rules import broken_rules
from tests.ops.launches import import_build
from tests.support import ROOT


def in_huaweis_environment(*arguments, variable="KIMI_HF_ASCEND_PYTHON"):
    if not (python := os.environ.get(variable)):
        pytest.skip(f"{variable} does not name a Python with triton-ascend")
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src")}
    run = subprocess.run([python, "-m", *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-5000:] + run.stderr
    return run.stdout


@pytest.mark.compiler
@pytest.mark.parametrize("chip", ["A2", "A3"])  # it was not made for the 950
def test_every_kernel_lowers(chip):
    reports = [json.loads(line) for line in in_huaweis_environment("tests.ascend.lowering", chip).splitlines()]
    assert {report["kernel"].partition(".")[0] for report in reports} == set(import_build("cann").__all__)
    for report in reports:
        kernel = report["kernel"], report["constants"]
        assert report["error"] is None, kernel
        assert not broken_rules(report["ttir"]), kernel
        assert not report["scalar_loops"], kernel


@pytest.mark.compiler
def test_the_front_ends_output_runs_in_bfloat16_and_matches():
    if not os.environ.get("KIMI_HF_MLIR"):
        pytest.skip("KIMI_HF_MLIR does not name a folder with MLIR's tools")
    # Without conftest.py, which would switch Triton to its interpreter.
    output = in_huaweis_environment("pytest", "--noconftest", "-q", "--tb=short", "tests/ascend/on_front_end.py")
    assert re.search(r"^\d{3} passed(, \d+ warnings?)? in", output, re.MULTILINE), output


def test_a_launch_has_a_program_for_each_core_of_its_kind():
    build, grids = import_build("cann"), []

    class Kernel:
        def __getitem__(self, grid):
            return lambda *_: grids.append(grid)

    for Kernel.arg_names, tasks in ((["PRECISION"], 999), ([], 999), ([], 3)):
        build.common.launch.launch(Kernel(), tasks, torch.ones(1))
    assert grids == [(20,), (40,), (3,)]
    assert not any("autotune" in path.read_text() for path in (ROOT / "hub_kernels" / "torch-ext").rglob("*.py"))


@pytest.mark.parametrize(
    ("ttir", "rule"),
    [
        ("%0 = tt.load %p : tensor<8xi1>\ntt.store %q, %v, %0 : tensor<8x!tt.ptr<f32>>", "depends on data"),
        ("%0 = tt.load %p : tensor<8xf32>\n%1 = tt.dot %0, %b, %c\n%2 = arith.addf %0, %1", "needed again"),
        ("%0 = tt.load %p : tensor<8xf32>\nscf.for %i = %a to %b {\n%1 = tt.dot %0, %b, %c\n}", "needed again"),
        ("%0 = scf.for %i = %a to %b iter_args(%p = %q) -> (!tt.ptr<f32>) {\n}", "advanced in place"),
        ("%0 = arith.extf %x : tensor<8xf32> to tensor<8xf64>", "float64"),
    ],
)
def test_the_rules_catch_what_they_name(ttir, rule):
    (broken,) = broken_rules(ttir)
    assert rule in broken
