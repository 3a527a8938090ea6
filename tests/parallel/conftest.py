import pytest

from tests.formats.builders import quantize_checkpoint
from tests.support import tiny_model


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """Four layers, three of them with 12 experts, in several shards."""
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in ("packed", "float")}
    for kind, folder in folders.items():
        tiny_model(packed=kind == "packed").save_pretrained(folder, max_shard_size="400KB")
    modelslim = tmp_path_factory.mktemp("modelslim") / "w4a8"
    quantize_checkpoint(folders["float"], modelslim, "w4a8")
    return folders | {"modelslim": modelslim}
