"""The wheel that is built from the sdist, used from outside the checkout and without the extras."""

import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from hatchling.builders.sdist import SdistBuilder
from hatchling.builders.wheel import WheelBuilder

from tests.support import ROOT

SCRIPT = """
import sys
sys.modules.update(dict.fromkeys(["av", "datasets", "fla", "peft", "torchvision", "triton", "trl"]))  # not installed
from importlib.metadata import Distribution
from pathlib import Path

import kimi_hf

site = Path(sys.argv[1])
assert Path(kimi_hf.__file__).is_relative_to(site)
(command,) = Distribution.at(next(site.glob("*.dist-info"))).entry_points
sys.exit(command.load()(["demo", "--seed", "7"]))
"""


def test_the_demo_runs_from_the_wheel_and_the_kernels_are_in_it(tmp_path):
    (sdist,) = SdistBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with tarfile.open(sdist) as archive:
        archive.extractall(tmp_path / "source", filter="data")
    (source,) = (tmp_path / "source").iterdir()
    (wheel,) = WheelBuilder(str(source)).build(directory=str(tmp_path), versions=["standard"])
    shutil.unpack_archive(wheel, site := tmp_path / "site", "zip")

    for target in ("cuda", "cann"):
        sources = [*Path(ROOT, "hub_kernels", "common").glob("*.py"), *Path(ROOT, "hub_kernels", target).glob("*.py")]
        built = {path.name for path in (site / "kimi_hf/ops/kernel_repo/build" / f"torch-{target}").iterdir()}
        assert built >= {"metadata.json", *(path.name for path in sources)}

    environment = os.environ | {"PYTHONPATH": str(site), "CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run(
        [sys.executable, "-c", SCRIPT, site], cwd=site, env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    drawn, *_, answer = run.stdout.splitlines()
    assert answer.lower().endswith(f"{drawn.removeprefix('Drew:').strip()}.")
