"""Every kernel of the Ascend build, at K3's shapes, through Huawei's compiler. Nothing here runs on an NPU."""

import functools
import json
import os
import re
import subprocess

import pytest
import torch

from tests.ascend.rules import broken_rules
from tests.ops.launches import import_build
from tests.support import ROOT

TARGETS = {"910B": "Ascend910B3", "A3": "Ascend910_9382", "950": "Ascend950PR_9579"}
# The most vector calls, barriers and waits between cores in a step of any of a kernel's loops, on a 910B or an A3.
BUDGETS = {
    **dict.fromkeys(("_row_products", "_expand"), (32, 28, 0)),  # for 16,384 weights
    "_grouped": (28, 22, 1),
    "_outer": (0, 2, 0),
    "_cut": (4, 4, 0),
    "_weighted_sum": (14, 12, 0),
    "_choose": (24, 15, 0),
    "_glu": (48, 40, 0),
    "_glu_backward": (65, 50, 0),
    "_rms_norm": (21, 16, 0),
    "_norm_backward": (40, 23, 0),
    "_residual_mix": (44, 16, 0),
    "_mix_sums": (50, 18, 0),
    "_mix_backward": (185, 92, 0),
    "_short_conv": (20, 14, 0),
    "_short_conv_backward": (45, 38, 0),
    "_prepare": (78, 58, 7),
    "_scan": (13, 8, 6),
    "_kda_step": (132, 104, 0),
    "mla_decode._score": (0, 10, 0),
    "mla_decode._share_out": (16, 8, 0),
    "mla_decode._mix": (0, 2, 0),
    "_index": (9, 6, 1),
    **dict.fromkeys(("sparse_mla._score", "sparse_mla_backward._score"), (10, 8, 2)),
    "_weigh": (10, 8, 2),
    "_sum_by_slot": (6, 6, 0),
    "sparse_mla._mix": (36, 22, 3),
}


def in_huaweis_environment(*arguments):
    if not (python := os.environ.get("KIMI_HF_ASCEND_PYTHON")):
        pytest.skip("KIMI_HF_ASCEND_PYTHON does not name a Python with triton-ascend and ascendnpu-ir")
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src")}
    run = subprocess.run([python, "-m", *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-5000:] + run.stderr
    return run.stdout


@functools.cache
def lowered(chip):
    return [json.loads(line) for line in in_huaweis_environment("tests.ascend.lowering", TARGETS[chip]).splitlines()]


@pytest.mark.compiler
@pytest.mark.parametrize("chip", TARGETS)
def test_every_kernel_lowers(chip):
    reports = lowered(chip)
    assert {report["kernel"].partition(".")[0] for report in reports} == set(import_build("cuda").__all__)
    for report in reports:
        kernel = report["kernel"], report["constants"]
        assert report["error"] is None, kernel
        assert not broken_rules(report["ttir"]), kernel
        assert chip == "950" or not report["scalar_loops"], kernel  # the 950's vector code is made at a later stage


@pytest.mark.compiler
@pytest.mark.parametrize("chip", ["910B", "A3"])
def test_each_loop_keeps_to_its_budget(chip):
    for report in lowered(chip):
        name = report["kernel"].partition(".")[2]
        budget, most = (
            BUDGETS.get(name) or BUDGETS[report["kernel"]],
            [max(x) for x in zip(*report["loops"], strict=True)],
        )
        assert all(count <= limit for count, limit in zip(most, budget, strict=True)), (report["kernel"], most)
        if name in ("_row_products", "_expand"):
            assert 4 * report["constants"]["ROWS"] * report["constants"]["DEPTH"] == 16384
            assert most[0] >= 16, "four calls a plane are the least, so the counting is broken"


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
