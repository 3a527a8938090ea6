"""The files that `record.py` made with each release."""

import shutil
import tarfile
from contextlib import chdir
from pathlib import Path

from tests.formats.builders import read_weights
from tests.releases.record import FULL_RUNS, TRAINING
from tests.support import GRADIENT_TOLERANCE, error
from tests.training.samples import GradientLog, joined
from tests.training.scripts import run_script


def extract(name, folder):
    with tarfile.open(Path(__file__).with_name(name)) as archive:
        archive.extractall(folder, filter="data")
    return folder


def unpack(folder):
    """Version 1. Each run is also there as if it had been killed after its first step."""
    return _cut_short(extract("0.1.0.tar.xz", folder), ("one rank", "two ranks"))


def unpack_full_runs(folder):
    """The same for version 2's runs of full tuning on ranks."""
    return _cut_short(extract("version-2-ranks.tar.xz", folder), [f"{size} ranks" for size in FULL_RUNS])


def _cut_short(folder, runs):
    for run in runs:
        shutil.copytree(folder / run / "checkpoint-1", folder / f"{run} resumed" / "checkpoint-1")
        for settings in (folder / run).glob("run_settings.json"):
            shutil.copy(settings, folder / f"{run} resumed")
    return folder


def resume(folder, output, base=TRAINING, **options):
    """Returns the number of steps taken."""
    with chdir(folder):
        run_script("finetune", base | {"output_dir": output} | options, log := GradientLog())
    return len(log.steps)


def assert_ends_as_the_release_did(folder, run):
    assert_same_update(*map(read_weights, (folder / run / "checkpoint-1", folder / run, folder / f"{run} resumed")))


def assert_same_update(start, wanted, actual):
    assert actual.keys() == wanted.keys()
    steps = [joined({key: x[key] - start[key] for key in start}) for x in (actual, wanted)]
    assert steps[1].any()
    assert error(*steps) < GRADIENT_TOLERANCE
