import pytest
from transformers import AutoProcessor

from tests.processing.relatives.folders import FAMILIES, WRITE_RELEASE


@pytest.fixture(scope="session")
def release_folders(tmp_path_factory):
    return {family: write(tmp_path_factory.mktemp(family)) for family, write in WRITE_RELEASE.items()}


@pytest.fixture(scope="session")
def processors(release_folders):
    return {family: AutoProcessor.from_pretrained(folder) for family, folder in release_folders.items()}


@pytest.fixture(scope="session", params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="session")
def processor(family, processors):
    return processors[family]


@pytest.fixture
def load(family, release_folders):
    """Makes a processor that a test may change."""
    return lambda **settings: AutoProcessor.from_pretrained(release_folders[family], **settings)
