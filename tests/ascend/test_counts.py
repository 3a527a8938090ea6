"""The Ascend build through triton-ascend 3.6, and the instructions that it issues. Nothing here runs on an NPU.

`counts.csv` is the budget. The compiler tests hold the kernels to it, and the others hold it to its goals.
"""

import os
import re

import pytest

from kimi_hf.cli.main import main
from kimi_hf.parallel.hardware import PROFILES
from tests.ascend.calls import CHIPS, SLICES, build_for, lowered_calls
from tests.ascend.costs import COUNTS, LAUNCH, read_counts, seconds, total
from tests.ascend.test_lowering import in_huaweis_environment
from tests.ops.launches import record_launches
from tests.support import ROOT, release_folder

LAUNCHES = [(call, launch) for call, launches in COUNTS.items() for launch in launches]


def in_the_newest(*arguments):
    return in_huaweis_environment("tests.ascend.counting", *arguments, variable="KIMI_HF_ASCEND_3_6_PYTHON")


@pytest.mark.compiler
@pytest.mark.parametrize("chip", CHIPS)
def test_every_kernel_lowers_to_the_devices_instructions(chip):
    assert int(in_the_newest("lower", chip)) > 100


@pytest.mark.compiler
def test_each_launch_issues_what_is_recorded():
    """A fall must be recorded too, or the budget would grow slack. `counting.py` says how."""
    if not os.environ.get("KIMI_HF_MLIR"):
        pytest.skip("KIMI_HF_MLIR does not name a folder with LLVM's tools")
    counted = read_counts(in_the_newest("count"))
    assert counted.keys() == COUNTS.keys()
    for call, launches in COUNTS.items():
        close = [{k: x if k == "kernel" else pytest.approx(x, rel=0.02) for k, x in row.items()} for row in launches]
        assert counted[call] == close, call


@pytest.mark.compiler
def test_every_kernel_is_counted():
    """But for `_cut`, which writes eight integers for each tile of rows."""
    launches = record_launches(build := build_for("A2"), lowered_calls(build))
    assert {launch["kernel"] for _, launch in LAUNCHES} == {x.kernel.fn.__name__ for x in launches} - {"_cut"}


def test_a_tokens_whole_experts_and_expanding_keep_to_their_goals():
    least = 16 * 3 * 3584 * 3072 / 128 / 40  # a product for each weight, with 128 lanes on 40 cores
    assert least < total("A2", "experts, 1 rows, 1/1", "repeats") <= 950_000
    assert total("A2", "expanding a gate and up", "repeats") <= 55_000


def test_choices_that_other_ranks_hold_cost_next_to_nothing():
    assert (
        total("A2", "one whole expert of 16 held", "cycles") <= 1.3 * total("A2", "experts, 1 rows, 1/1", "cycles") / 16
    )


@pytest.mark.parametrize("chip", ["A2", "A3"])
@pytest.mark.parametrize("slices", [8, 16])
def test_slices_and_further_rows_cost_little_more_than_their_share(chip, slices):
    calls = [f"experts, {rows} rows" for rows in (1, 8, 16)] + ["expanding 16 gates and ups", "expanding 16 downs"]
    for call in [*calls, "glu, 8192 pairs", *["INT4 experts"] * (chip == "A2")]:
        for field in ("repeats", "cycles", "bytes"):
            assert total(chip, f"{call}, 1/{slices}", field) <= 1.3 * total(chip, f"{call}, 1/1", field) / slices, call
    assert total(chip, f"experts, 16 rows, 1/{slices}", "repeats") <= 16 * total(
        chip, f"experts, 1 rows, 1/{slices}", "repeats"
    )


def test_no_kernel_traps_or_spends_its_time_on_an_eighth_of_its_lanes():
    for call, launch in LAUNCHES:
        assert launch["traps"] == 0, call
        assert launch["narrow"] <= launch["repeats"] / 10, (call, launch)


def test_a_steps_largest_kernels_use_most_of_the_cores():
    for (chip, call), launch in LAUNCHES:
        if launch["kernel"] in ("_row_products", "_expand"):
            assert launch["programs"] >= 0.9 * 2 * CHIPS[chip][1], call
    assert min(launch["programs"] for launch in COUNTS["A2", "residual_mix, 8 banked"]) >= 14


@pytest.mark.parametrize("chip", ["A2", "A3"])
def test_plans_rates_are_those_of_the_counts(chip):
    rates, weights = PROFILES[chip.lower()].kernels, 16 * 3 * 3584 * 3072  # of 16 experts

    def working(*calls):
        return sum(seconds(chip, call, launching=0) for call in calls)

    for slices in SLICES:
        for rows in (1, 8, 16):
            found = rows * weights / slices / working(f"experts, {rows} rows, 1/{slices}")
            assert rates.step_weights == pytest.approx(found, rel=0.15), (rows, slices)
        expanding = working(f"expanding 16 gates and ups, 1/{slices}", f"expanding 16 downs, 1/{slices}")
        assert rates.prompt_weights == pytest.approx(weights / slices / expanding, rel=0.05)
    small = "residual_mix, 1 rows", "residual_mix, 1 rows", "route, 1 rows", "rms_norm, 1 rows", "glu, 1 rows, 1/16"
    assert rates.small_kernels == pytest.approx(working(*small, "kda_step, 1 rows, 1/16"), rel=0.1)
    assert rates.launch == LAUNCH


def test_the_manuals_counts_are_the_recorded_ones():
    section = (ROOT / "docs" / "kernels.md").read_text().partition("## Counting Ascend's")[2]
    listed = re.findall(r"\| ([\d,]+) \| ([\d,]+) \| ([\d,]+) \|", section)
    recorded = {
        tuple(f"{x:,.0f}" for x in (total(*call, "repeats"), total(*call, "barriers"), 1e6 * seconds(*call)))
        for call in COUNTS
    }
    assert len(listed) >= 8
    assert set(listed) <= recorded


@pytest.mark.parametrize(("column", "profile", "devices"), [(1, "a2", 8), (2, "a3", 16)])
def test_the_manuals_token_is_that_of_plan(column, profile, devices, capsys):
    assert main(["plan", str(release_folder()), "--memory=64GiB", f"--profile={profile}", f"--devices={devices}"]) == 0
    printed = dict(re.findall(r"^ *(\S.*?) +[\d.]+ ms +([\d.]+) ms", capsys.readouterr().out, re.MULTILINE))
    section = (ROOT / "docs" / "ascend.md").read_text().replace("**", "").partition("## Speed, estimated")[2]
    rows = re.findall(r"^\| ([\w ]+) \| ([\d.]+) \| ([\d.]+) \|", section, re.MULTILINE)
    assert len(rows) == 7
    assert [float(row[column]) for row in rows] == pytest.approx([float(printed[row[0]]) for row in rows], rel=0.1)
