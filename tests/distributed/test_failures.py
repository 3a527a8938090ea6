"""Running out of memory, and a rank that dies, give one clear error and never a hang."""

import os
import subprocess
import sys

import pytest

from tests.distributed.failing import ALONE, PLACES
from tests.distributed.scenarios import CHECKPOINTS
from tests.support import ROOT, tiny_model


@pytest.fixture(scope="module")
def launches(tmp_path_factory):
    """For each scenario, torchrun's status and all that was printed."""
    folder = tmp_path_factory.mktemp("failures")
    tiny_model(**CHECKPOINTS["packed"], moe_intermediate_size=64).save_pretrained(folder / "model")
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    command = [sys.executable, "-m", "tests.distributed.failing", folder]
    lines = subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    statuses = dict(line.split(": ") for line in lines.splitlines())
    return {name: (status, (folder / name).read_text()) for name, status in statuses.items()}


@pytest.mark.parametrize("place", [*PLACES, "prompt under FSDP"])
def test_when_all_ranks_run_out_each_raises_with_advice_and_they_can_go_on(launches, place):
    status, log = launches["all"]
    assert status == "0", log
    first, second = (line for line in log.splitlines() if line.startswith(f"{place}: OutOfMemoryError"))
    assert first == second
    assert first.endswith("the same reply")
    assert (first.count("A device ran out"), "device_map" in first) == (1, False)
    assert ("more ranks" if place == "load" else "still usable") in first


@pytest.mark.parametrize("place", ALONE)
def test_a_rank_that_runs_out_alone_says_so_once_and_all_end(launches, place):
    status, log = launches[place]
    assert status == "1", log
    assert log.count("all ranks must start again") == 1, log
    assert ("Rank 1 alone could not replay" if place == "first replay" else "Rank 1 ran out of memory alone") in log
    assert ("The host ran out" if place == "prompt" else "NPU out of memory") in log
    assert "still usable" not in log
    assert "kimi_hf/" not in log  # no rank has a traceback


def test_when_a_rank_dies_the_launcher_names_it_and_the_other_ends(launches):
    status, log = launches["death"]
    assert status == "1", log
    assert "rank      : 1" in log.partition("Root Cause")[2]
    assert "SIGKILL" in log
    assert "kimi_hf/" not in log
