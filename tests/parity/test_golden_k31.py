"""A small K3.1, against the outputs of NVIDIA Model-Optimizer's plain-torch code."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import kimi_hf
from kimi_hf.layers.sparse_mla import SparseAttention
from tests.parity.test_golden import assert_gradients
from tests.support import GOLDEN, OUTPUT_TOLERANCE, error, read_tensors

FOLDER = GOLDEN / "k31-mxfp4"
EXPECTED = load_file(FOLDER / "expected.safetensors")


@pytest.fixture
def model():
    return AutoModelForCausalLM.from_pretrained(FOLDER, dtype=torch.float32, trust_remote_code=True)


def test_the_chosen_tokens_the_logits_and_the_loss(model, monkeypatch):
    selected, choose = {}, SparseAttention._choose

    def watched(layer, blocks):
        for chosen in choose(layer, blocks):
            rows = torch.zeros(150, 151, dtype=torch.bool).scatter(1, chosen[0].long() + 1, True)[:, 1:]
            selected.setdefault(layer.layer_idx, []).append(rows)
            yield chosen

    monkeypatch.setattr(SparseAttention, "_choose", watched)
    out = model(EXPECTED["text.input_ids"], labels=EXPECTED["text.input_ids"])
    assert type(model) is kimi_hf.KimiK31ForConditionalGeneration
    for layer in (3, 7, 8):
        assert torch.equal(torch.stack(selected[layer]), EXPECTED[f"text.layer{layer}.selected"])
    assert error(out.logits, EXPECTED["text.logits"]) < OUTPUT_TOLERANCE
    assert error(out.loss.view(1), EXPECTED["text.loss"]) < OUTPUT_TOLERANCE


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_greedy_tokens(model, cache):
    tokens = model.generate(EXPECTED["greedy.prompt"], max_new_tokens=24, eos_token_id=None, cache_implementation=cache)
    assert tokens.tolist() == EXPECTED["greedy.sequence"].tolist()


@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": False}, {"use_reentrant": True}])
def test_gradients(model, checkpointing, monkeypatch):
    monkeypatch.setattr("kimi_hf.layers.sparse_mla.QUERIES_AT_ONCE", 64)
    model.train()
    if checkpointing:
        model.activation_checkpointing_enable(checkpointing)
    model(EXPECTED["text.input_ids"], labels=EXPECTED["text.input_ids"]).loss.backward()
    assert_gradients(model, EXPECTED, "grad.")
    assert {x.requires_grad for name, x in model.named_parameters() if ".indexer." in name} == {False}


@pytest.mark.parametrize("model_class", [AutoModelForCausalLM, kimi_hf.KimiK3ForConditionalGeneration])
def test_saving_gives_the_same_tensors_and_config(model_class, tmp_path):
    model_class.from_pretrained(FOLDER).save_pretrained(tmp_path)
    torch.testing.assert_close(read_tensors(tmp_path), read_tensors(FOLDER), rtol=0, atol=0)
    original, saved = (json.loads((path / "config.json").read_text()) for path in (FOLDER, tmp_path))
    for config in (original, saved):
        del config["auto_map"], config["text_config"]["transformers_version"]
    del saved["transformers_version"]
    assert saved == original
