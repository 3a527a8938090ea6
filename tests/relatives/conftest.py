import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from kimi_hf.quantization.block_fp8_format import BlockFp8
from kimi_hf.quantization.int4_format import Int4
from tests.relatives.tiny import WRITERS

# The format, the matrices that the release has in it, and changes. 40 index heads end in a partial block.
QUANTISED = {
    "k25 int4": (Int4(), r".*\.experts\.", {}),
    "dots fp8": (BlockFp8((32, 32)), r"model\.layers\..*(proj|mqa|wq_b|wk)\.", {"index_n_heads": 40}),
}


def write_twins(root, name):
    """A quantised checkpoint, and one with the same weights expanded."""
    form, pattern, changes = QUANTISED[name]
    write = WRITERS[name.split()[0]]
    folder = write(root / name, quantization_config=form.settings(), **changes)
    twin = write(root / f"{name} expanded", **changes)
    stored, expanded = load_file(folder / "model.safetensors"), load_file(twin / "model.safetensors")
    for key in filter(re.compile(pattern).match, expanded):
        weight = stored.pop(key)
        tensors = form.quantize(weight)
        expanded[key] = form.expand(tensors, weight.shape[1], torch.float32).contiguous()
        for leaf, x in form.to_disk(tensors, *weight.shape).items():
            stored[key.removesuffix("weight") + leaf] = x
    for target, tensors in ((folder, stored), (twin, expanded)):
        save_file({key: x.clone() for key, x in tensors.items()}, target / "model.safetensors", {"format": "pt"})
    return {name: folder, f"{name} expanded": twin}


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("relatives")
    found = {family: write(root / family) for family, write in WRITERS.items()}
    return found | {key: folder for name in QUANTISED for key, folder in write_twins(root, name).items()}


@pytest.fixture(params=WRITERS)
def family(request):
    return request.param


@pytest.fixture
def model(folders, family):
    return AutoModelForImageTextToText.from_pretrained(folders[family])
