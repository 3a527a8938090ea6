import pytest

from tests.formats.builders import quantize_checkpoint
from tests.generation.speculative.plain_draft import PlainDraft
from tests.models.relatives.tiny import WRITERS
from tests.support import tiny_model


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("capture")
    for kind in ("packed", "float"):
        tiny_model(packed=kind == "packed").save_pretrained(root / kind)
    tiny_model(top_k=8).save_pretrained(root / "k31")
    for family, write in WRITERS.items():
        write(root / family)
    quantize_checkpoint(root / "k25", root / "k25 int4", "int4")
    PlainDraft("mla").save(root / "draft")
    return root
