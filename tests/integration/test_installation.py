"""The wheel that is built from the sdist, used from outside the checkout and without the extras."""

import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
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
assert not {"transformers.trainer_utils", "transformers.pipelines"} & set(sys.modules)  # each would slow the import
(command,) = Distribution.at(next(site.glob("*.dist-info"))).entry_points
sys.exit(command.load()(["demo", "--seed", "7"]))
"""


def assert_has_the_kernels(site, source):
    for target in ("cuda", "cann"):
        package = Path(source, "hub_kernels", "torch-ext", "kimi_kernels")
        sources = {path.relative_to(package) for part in ("common", target) for path in (package / part).glob("*.py")}
        build = site / "kimi_hf/ops/kernel_repo/build" / f"torch-{target}"
        wanted = {*map(Path, ("metadata.json", f"{target}/target.py", "reference/ops/self_check/compare.py")), *sources}
        assert {path.relative_to(build) for path in build.rglob("*")} >= wanted
        assert build.with_name("CARD.md").is_file()


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_installing_from_a_git_url_builds_the_kernels(tmp_path):
    subprocess.run(["git", "clone", "--quiet", ROOT, source := tmp_path / "source"], check=True)
    options = [
        "--quiet",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        "--no-compile",
        "--target",
        tmp_path / "site",
    ]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, f"git+{source.as_uri()}"], check=True)
    assert_has_the_kernels(tmp_path / "site", source)
    assert (tmp_path / "site/kimi_hf/demo/model/model.safetensors").is_file()
    assert_the_demo_runs(tmp_path / "site")


def test_the_demo_runs_from_the_wheel_and_the_kernels_are_in_it(tmp_path):
    (sdist,) = SdistBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with tarfile.open(sdist) as archive:
        archive.extractall(tmp_path / "source", filter="data")
    (source,) = (tmp_path / "source").iterdir()
    (wheel,) = WheelBuilder(str(source)).build(directory=str(tmp_path), versions=["standard"])
    shutil.unpack_archive(wheel, site := tmp_path / "site", "zip")

    assert_has_the_kernels(site, source)
    assert_the_demo_runs(site)


def assert_the_demo_runs(site):
    environment = os.environ | {"PYTHONPATH": str(site), "CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run(
        [sys.executable, "-c", SCRIPT, site], cwd=site, env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    drawn, *_, answer = run.stdout.splitlines()
    assert answer.lower().endswith(f"{drawn.removeprefix('Drew:').strip()}.")
