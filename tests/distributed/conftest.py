import os

import pytest
import torch
from filelock import FileLock

from tests.distributed import families, manual, scenarios, steps, tuning
from tests.distributed.ranks import checked, run_on_ranks
from tests.releases.stored import unpack, unpack_full_runs


def all_scenarios(size, folder):
    for module in (scenarios, families, steps, tuning, manual):
        yield from module.scenarios(size, folder)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """With the ranks' results. pytest's workers share it, so that the ranks run once."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "ranks"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            folder.mkdir()
            scenarios.write_checkpoints(folder)
            families.write_checkpoints(folder)
            tuning.write_model(folder)
            tuning.write_records(folder)
            unpack(folder / "0.1.0")
            unpack_full_runs(folder / "version 2")
            torch.save(run_on_ranks(all_scenarios, (2, 4), folder), folder / "results")
    return folder


@pytest.fixture(scope="session")
def ranks(folder):
    results = torch.load(folder / "results")
    return lambda size, name: checked(results[size][name])
