"""Every kernel of the Ascend build, at K3's shapes, through Huawei's compiler. Nothing here runs on an NPU."""

import json
import os
import runpy
import subprocess

import pytest

from tests.ascend.rules import broken_rules
from tests.kernels.launches import import_build
from tests.support import ROOT

TARGETS = {"910B": "Ascend910B3", "A3": "Ascend910_9382", "950": "Ascend950PR_9579"}


@pytest.mark.parametrize("chip", TARGETS)
def test_every_kernel_lowers(chip):
    if not (python := os.environ.get("KIMI_HF_ASCEND_PYTHON")):
        pytest.skip("KIMI_HF_ASCEND_PYTHON does not name a Python with triton-ascend and ascendnpu-ir")
    run = subprocess.run(
        [python, "-m", "tests.ascend.lowering", TARGETS[chip]], cwd=ROOT, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    reports = [json.loads(line) for line in run.stdout.splitlines()]
    assert {report["kernel"].partition(".")[0] for report in reports} == set(import_build("cuda").__all__)
    for report in reports:
        kernel = report["kernel"], report["constants"]
        assert report["error"] is None, kernel
        assert not broken_rules(report["ttir"]), kernel
        assert chip == "950" or not report["scalar_loops"], kernel  # the 950's vector code is made at a later stage


def test_the_grid_is_bounded_and_nothing_is_autotuned():
    assert runpy.run_path(str(ROOT / "hub_kernels" / "cann" / "target.py"))["MAX_PROGRAMS"] <= 4096
    assert not any("autotune" in path.read_text() for path in (ROOT / "hub_kernels").rglob("*.py"))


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
