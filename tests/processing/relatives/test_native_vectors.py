"""Against what transformers' own processors gave, with torchvision: see record_native.py."""

import json
import shutil

import numpy as np
import pytest
from transformers import AutoProcessor

from kimi_hf.models.kimi_k25.image_processing_kimi_k25 import Kimi_K25ImageProcessor
from kimi_hf.models.kimi_k25.processing_kimi_k25 import Kimi_K25VideoProcessor
from tests.processing.relatives.folders import CLIP, VECTORS, recorded_cases

LEVEL = 2 / 255  # one of 256 levels, at a standard deviation of 0.5
CLIP_LEVEL = 1 / 255 / 0.26  # and at Qwen2-VL's smallest


@pytest.fixture(params=["release", "transformers", "saved"])
def loaded(request, family, processor, release_folders, tmp_path):
    if request.param == "release":
        return processor
    if request.param == "saved":
        processor.save_pretrained(tmp_path)
    else:
        processor.tokenizer.save_pretrained(tmp_path)
        shutil.copyfile(VECTORS / f"{family}_processor_config.json", tmp_path / "processor_config.json")
    shutil.copy(release_folders[family] / "config.json", tmp_path)
    return AutoProcessor.from_pretrained(tmp_path)


def test_same_grids_prompts_and_pixels(family, loaded, processor):
    assert type(loaded) is type(processor)
    assert type(loaded).__module__.startswith("kimi_hf.")
    vectors = np.load(VECTORS / f"{family}.npz")
    for name, (conversation, options) in recorded_cases(family, CLIP).items():
        expected = {key.partition("/")[2]: vectors[key] for key in vectors if key.startswith(f"{name}/")}
        inputs = loaded(messages=conversation, processor_kwargs=options)
        assert loaded.batch_decode(inputs["input_ids"]) == expected.pop("prompts").tolist()
        assert inputs.keys() == expected.keys()
        for key, value in expected.items():
            actual = inputs[key].numpy()
            assert (actual.shape, actual.dtype) == (value.shape, value.dtype)
            if key.startswith("pixel_values"):  # Pillow and torch round the same bicubic filter differently
                level = CLIP_LEVEL if (family, key) == ("dots", "pixel_values") else LEVEL
                assert np.abs(actual - value).max() <= 1.01 * level, (name, key)
                assert np.abs(actual - value).mean() <= 0.05 * level, (name, key)
            else:
                np.testing.assert_allclose(actual, value, rtol=0, atol=1e-4, err_msg=f"{name}/{key}")


def test_k25_defaults_give_the_same_sizes():
    for height, width, image_patches, video_patches in json.loads((VECTORS / "k25_sizes.json").read_text()):
        assert Kimi_K25ImageProcessor().get_number_of_image_patches(height, width) == image_patches
        assert Kimi_K25VideoProcessor().get_num_of_video_patches(3, height, width) == video_patches
