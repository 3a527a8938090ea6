import pytest
from transformers import AutoModelForImageTextToText

from tests.formats.builders import quantize_checkpoint
from tests.models.relatives.tiny import WRITERS, write_dots


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("relatives")
    found = {family: write(root / family) for family, write in WRITERS.items()}
    partial_block = write_dots(root / "40 index heads", index_n_heads=40)
    for name, source in {"k25 int4": found["k25"], "k25 w4a8_static": found["k25"], "dots fp8": partial_block}.items():
        found[name] = root / name
        found[f"{name} expanded"] = quantize_checkpoint(source, root / name, name.split()[1])
    return found


@pytest.fixture(params=WRITERS)
def family(request):
    return request.param


@pytest.fixture
def model(folders, family):
    return AutoModelForImageTextToText.from_pretrained(folders[family])
