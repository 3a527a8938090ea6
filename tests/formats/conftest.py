import functools

import pytest

from tests.formats.builders import quantize_checkpoint, rotate_checkpoint
from tests.models.relatives.tiny import WRITERS
from tests.support import tiny_model


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """`checkpoint(family, recipe)` gives a folder and its twin in floats. With no recipe, both are the float source."""
    root = tmp_path_factory.mktemp("formats 格式")

    @functools.cache
    def source(family):
        if family == "k3":
            tiny_model(packed=False, num_experts=5, num_experts_per_token=2).save_pretrained(root / family)
            return root / family
        return WRITERS[family](root / family)

    @functools.cache
    def rotated_source(family):
        return root / f"{family} rotated", rotate_checkpoint(source(family), root / f"{family} rotated")

    @functools.cache
    def build(family, recipe, rotated):
        if recipe is None:
            return source(family), source(family)
        folder, (floats, rotation) = (
            root / f"{family} {recipe} {rotated}",
            rotated_source(family) if rotated else (source(family), None),
        )
        return folder, quantize_checkpoint(floats, folder, recipe, rotation)

    return lambda family, recipe=None, rotated=False: build(family, recipe, rotated)
