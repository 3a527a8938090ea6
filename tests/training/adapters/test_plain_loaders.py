"""Adapters through PEFT's and transformers' own loaders."""

import tempfile

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, pipeline

import kimi_hf
from kimi_hf.demo.pictures import MODEL_FOLDER
from tests.converting.commands import convert
from tests.support import OUTPUT_TOLERANCE, error, random_ids

IDS = random_ids(1, 9)
EXACT = {"dtype": "float32"}
LOADERS = {
    "AutoPeftModel": lambda path: AutoPeftModelForCausalLM.from_pretrained(path, **EXACT),
    "PeftModel": lambda path: PeftModel.from_pretrained(base(), path),
    "from_pretrained": lambda path: AutoModelForCausalLM.from_pretrained(path, **EXACT),
    "pipeline": lambda path: (
        pipeline("text-generation", path, tokenizer=str(MODEL_FOLDER), device="cpu", **EXACT).model
    ),
}


def base():
    return AutoModelForCausalLM.from_pretrained(str(MODEL_FOLDER), **EXACT)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    torch.manual_seed(0)
    config = LoraConfig(task_type="CAUSAL_LM", target_modules=["w1", "w2", "o_proj"], init_lora_weights=False)
    model, folder = get_peft_model(base(), config).eval(), tmp_path_factory.mktemp("tuned")
    assert any(".experts.w1.lora_A" in name for name, _ in model.named_parameters())
    model.save_pretrained(folder / "saved")
    kimi_hf.export_adapter(model, folder / "exported")
    return folder, model(IDS).logits


@pytest.mark.parametrize("loader", LOADERS)
def test_an_adapter_on_routed_experts_loads(tuned, loader):
    folder, expected = tuned
    assert error(LOADERS[loader](str(folder / "saved"))(IDS).logits, expected) < OUTPUT_TOLERANCE
    assert error(base()(IDS).logits, expected) > 0.01


@pytest.mark.parametrize("loader", LOADERS)
def test_so_does_its_export_without_a_copy(tuned, loader, monkeypatch):
    folder, expected = tuned
    monkeypatch.setattr(tempfile, "mkdtemp", None)
    assert error(LOADERS[loader](str(folder / "exported"))(IDS).logits, expected) < OUTPUT_TOLERANCE


def test_a_resized_vocabulary_survives_the_merge(tmp_path):
    (model := base()).resize_token_embeddings(size := model.config.get_text_config().vocab_size + 3)
    config = LoraConfig(target_modules=["o_proj"], modules_to_save=["embed_tokens", "lm_head"], init_lora_weights=False)
    (model := get_peft_model(model, config).eval()).save_pretrained(tmp_path / "tuned")
    convert(MODEL_FOLDER, tmp_path / "merged", "mxfp4", "--adapter", tmp_path / "tuned")
    merged, ids = AutoModelForCausalLM.from_pretrained(tmp_path / "merged", **EXACT), torch.tensor([[5, size - 1, 7]])
    assert merged.config.get_text_config().vocab_size == size
    assert error(merged(ids).logits, model(ids).logits) < 0.03  # it is stored in bfloat16


def test_exporting_shows_progress(tuned, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("transformers.utils.logging._tqdm_active", True)
    kimi_hf.export_adapter(LOADERS["PeftModel"](tuned[0] / "saved"), tmp_path / "exported")
    assert "Exporting the adapter: 100%" in capsys.readouterr().err
