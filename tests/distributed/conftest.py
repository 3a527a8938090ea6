import pytest

from tests.distributed import families, manual, scenarios, tuning
from tests.distributed.ranks import run_on_ranks


def all_scenarios(size, folder):
    for module in (scenarios, families, tuning, manual):
        yield from module.scenarios(size, folder)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    scenarios.write_checkpoints(folder)
    families.write_checkpoints(folder)
    tuning.write_model(folder)
    tuning.write_records(folder)
    return folder


@pytest.fixture(scope="session")
def ranks(folder):
    results = run_on_ranks(all_scenarios, (2, 4), folder)

    def results_of(size, name):
        for result in results[size][name]:
            assert not isinstance(result, str), result
        return results[size][name]

    return results_of
