"""Two small checkpoints in the release's format, against the outputs of Moonshot's own code."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.support import GOLDEN, GOLDEN_NAMES, GRADIENT_TOLERANCE, OUTPUT_TOLERANCE, error, read_tensors


@pytest.fixture(params=GOLDEN_NAMES)
def folder(request):
    return GOLDEN / request.param


@pytest.fixture
def model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, trust_remote_code=True)


@pytest.fixture
def expected(folder):
    return load_file(folder / "expected.safetensors")


def image_inputs(expected):
    return {key: expected[f"image.{key}"] for key in ("input_ids", "pixel_values", "grid_thws")}


def assert_gradients(model, expected, prefix):
    names = [key.removeprefix(prefix) for key in expected if key.startswith(prefix)]
    assert names
    for name in names:
        assert error(model.get_parameter(name).grad, expected[prefix + name]) < GRADIENT_TOLERANCE, name


def test_text(model, expected):
    out = model(expected["text.input_ids"], labels=expected["text.input_ids"])
    assert error(out.logits, expected["text.logits"]) < OUTPUT_TOLERANCE
    assert error(out.loss.view(1), expected["text.loss"]) < OUTPUT_TOLERANCE


def test_images(model, expected):
    inputs = image_inputs(expected)
    features = model.get_image_features(inputs["pixel_values"], inputs["grid_thws"]).pooler_output
    assert error(torch.cat(features), expected["image.features"]) < OUTPUT_TOLERANCE
    assert error(model(**inputs).logits, expected["image.logits"]) < OUTPUT_TOLERANCE


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_greedy_tokens(model, expected, cache):
    tokens = model.generate(expected["greedy.prompt"], max_new_tokens=24, eos_token_id=None, cache_implementation=cache)
    assert tokens.tolist() == expected["greedy.sequence"].tolist()


@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": False}, {"use_reentrant": True}])
def test_gradients(model, expected, checkpointing):
    model.train()
    if checkpointing:
        model.activation_checkpointing_enable(checkpointing)
    model(expected["text.input_ids"], labels=expected["text.input_ids"]).loss.backward()
    assert_gradients(model, expected, "grad.")
    model.zero_grad()
    model(**image_inputs(expected)).logits.square().mean().backward()
    assert_gradients(model, expected, "image_grad.")


@pytest.mark.parametrize("max_shard_size", ["50GB", "300KB"])
def test_saving_gives_the_same_bytes(folder, tmp_path, max_shard_size):
    AutoModelForCausalLM.from_pretrained(folder).save_pretrained(tmp_path, max_shard_size=max_shard_size)
    original, saved = read_tensors(folder), read_tensors(tmp_path)
    assert saved.keys() == original.keys()
    for name, tensor in original.items():
        assert (saved[name].dtype, saved[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(saved[name].view(torch.uint8), tensor.view(torch.uint8)), name


def test_saving_keeps_the_config_keys(folder, tmp_path):
    AutoModelForCausalLM.from_pretrained(folder).save_pretrained(tmp_path)
    original, saved = (json.loads((path / "config.json").read_text()) for path in (folder, tmp_path))
    for config in (original, saved):
        del config["auto_map"], config["text_config"]["transformers_version"]
    del saved["transformers_version"]
    assert saved == original
