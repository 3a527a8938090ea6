"""What scripts and trainers expect of a native vision model."""

import json
import os
import random
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoProcessor
from transformers.conversion_mapping import get_model_conversion_mapping

import kimi_hf
from kimi_hf import toy
from kimi_hf.checkpoint.files import Checkpoint, Source
from kimi_hf.checkpoint.load import fit_modules
from kimi_hf.checkpoint.verify import match_checkpoint
from tests.interpreter import stock_kimi_linear
from tests.support import GOLDEN, OUTPUT_TOLERANCE, error, random_ids, tiny_model


@pytest.fixture(scope="module")
def processor():
    return AutoProcessor.from_pretrained(toy.MODEL_FOLDER)


@pytest.fixture
def model():
    return AutoModelForCausalLM.from_pretrained(toy.MODEL_FOLDER, dtype=torch.float32)


def asked(processor, *questions):
    picture = {"type": "image", "image": toy.draw_picture(random.Random(1)).image}
    chats = [[{"role": "user", "content": [picture, {"type": "text", "text": text}]}] for text in questions]
    return processor(messages=chats)


def test_either_name_for_the_grids_gives_the_same_reply(model, processor):
    inputs = asked(processor, "What is in the picture?")
    assert list(inputs) == processor.model_input_names[2:] + processor.model_input_names[:2]
    moonshots = {key.replace("image_grid_thw", "grid_thws"): x for key, x in inputs.items()}
    assert torch.equal(model(**inputs).logits, model(**moonshots).logits)
    assert torch.equal(*(model.generate(**x, max_new_tokens=40) for x in (inputs, moonshots)))
    with pytest.raises(ValueError, match="two names"):
        model(**inputs, grid_thws=inputs["image_grid_thw"] * 2)


def test_the_token_attributes_are_the_ids_that_are_produced_and_stopped_at(model, processor):
    tokenizer, inputs = processor.tokenizer, asked(processor, "What is in the picture?")
    ids = {processor.image_token_id, tokenizer.image_token_id, model.config.image_token_id}
    assert ids == {tokenizer.convert_tokens_to_ids(x.image_token) for x in (processor, tokenizer)}
    assert (inputs["input_ids"] == ids.pop()).sum() == inputs["image_grid_thw"].prod() // 4
    assert model.generate(**inputs, max_new_tokens=99)[0, -1] == tokenizer.eos_token_id
    assert model.generation_config.eos_token_id == tokenizer.eos_token_id

    picture = toy.draw_picture(random.Random(1)).image
    marked = [
        processor(text=f"a{x}b", images=picture)["input_ids"]
        for x in (processor.image_token, "<|kimi_image_placeholder|>")
    ]
    assert marked[0] == marked[1]


def test_the_base_model_is_a_model_that_shares_the_weights(model, processor, tmp_path):
    inputs, before = asked(processor, "What is in the picture?"), {k: x.clone() for k, x in model.state_dict().items()}
    base = model.base_model
    assert isinstance(base, transformers.PreTrainedModel)
    assert model.base_model is base
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert set(model.parameters()) - set(base.parameters()) == {model.get_output_embeddings().weight}
    hidden = base(**inputs).last_hidden_state
    assert error(model.get_output_embeddings()(hidden), model(**inputs).logits) < OUTPUT_TOLERANCE
    base.save_pretrained(tmp_path)
    for folder in (tmp_path, toy.MODEL_FOLDER):
        alone = kimi_hf.KimiK3Model.from_pretrained(folder, dtype=torch.float32)
        assert error(alone(**inputs).last_hidden_state, hidden) < OUTPUT_TOLERANCE


def test_a_classifier_gets_a_new_head_and_keeps_it(model, processor, tmp_path):
    options = {"dtype": torch.float32, "output_loading_info": True}
    classifier, report = AutoModelForSequenceClassification.from_pretrained(toy.MODEL_FOLDER, num_labels=3, **options)
    assert set(report["missing_keys"]) == {"score.weight"}
    assert classifier.score.weight.std().item() == pytest.approx(model.config.text_config.initializer_range, rel=0.2)
    questions = "What is in the picture?", "Hi"
    scores = classifier(**(inputs := asked(processor, *questions)), labels=torch.tensor([2, 0]))
    for row, question in enumerate(questions):
        hidden = model.base_model(**asked(processor, question)).last_hidden_state
        assert error(scores.logits[row], classifier.score(hidden[0, -1])) < OUTPUT_TOLERANCE
    assert scores.loss == torch.nn.functional.cross_entropy(scores.logits, torch.tensor([2, 0]))

    classifier.save_pretrained(tmp_path)
    again, report = AutoModelForSequenceClassification.from_pretrained(tmp_path, **options)
    assert not report["missing_keys"]
    assert torch.equal(again(**inputs).logits, scores.logits)
    with pytest.raises(ValueError, match=r"lm_head\.weight is missing"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_a_classifier_reads_the_last_real_token_with_padding_on_the_right():
    classifier, ids = (
        kimi_hf.KimiK3TextForSequenceClassification.from_pretrained(GOLDEN / "k3-mxfp4").float(),
        random_ids(1, 6),
    )
    padded = classifier(ids, attention_mask=(torch.arange(6) < 4).long()[None]).logits
    assert error(padded, classifier(ids[:, :4]).logits) < OUTPUT_TOLERANCE


def test_a_quantised_model_says_so_for_as_long_as_it_is(model):
    assert (model.is_quantized, model.quantization_method) == (True, "compressed-tensors")
    assert model.hf_quantizer.quantization_config.to_dict()["format"] == "mxfp4-pack-quantized"
    logits = model(ids := random_ids(1, 5)).logits
    kimi_hf.expand_experts(model)
    assert (model.is_quantized, model.quantization_method, model.hf_quantizer) == (False, None, None)
    kimi_hf.pack_experts(model)
    assert model.is_quantized
    assert error(model(ids).logits, logits) < OUTPUT_TOLERANCE
    with pytest.raises(ValueError, match="quantised already"):
        kimi_hf.pack_experts(model)


def test_k3_under_kimi_linears_type_loads_and_kimi_linear_stays_its_own(tmp_path):
    (source := tiny_model().language_model).save_pretrained(tmp_path / "k3")
    settings = json.loads((file := tmp_path / "k3" / "config.json").read_text())
    del settings["auto_map"]
    file.write_text(json.dumps(settings | {"model_type": "kimi_linear", "architectures": ["KimiLinearForCausalLM"]}))
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "k3")
    assert torch.equal(loaded(ids := random_ids(1, 5)).logits, source(ids).logits)
    with pytest.raises(ValueError, match=r"kimi_hf\.KimiK3ForCausalLM"):
        stock_kimi_linear().from_pretrained(tmp_path / "k3")
    transformers.KimiLinearConfig().save_pretrained(tmp_path / "stock")
    assert type(AutoConfig.from_pretrained(tmp_path / "stock")) is transformers.KimiLinearConfig


def test_a_saved_folder_checks_transformers_before_all_else(tmp_path):
    tiny_model().save_pretrained(tmp_path / "model")
    (info := tmp_path / "transformers-5.24.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: transformers\nVersion: 5.24.0\n")
    program = (
        "import sys, transformers; del transformers.configuration_utils.SubConfigSpec; sys.path.insert(0, '.'); "
        "transformers.AutoModelForCausalLM.from_pretrained('model', trust_remote_code=True)"
    )
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    run = subprocess.run(
        [sys.executable, "-P", "-c", program], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert (
        "needs another transformers than 5.24.0. Run `pip install 'transformers>=5.25.1" in run.stderr.splitlines()[-1]
    )


def test_verifying_changes_nothing(tmp_path):
    shutil.copytree(GOLDEN / "k3-mxfp4", tmp_path, dirs_exist_ok=True)
    model, checkpoint = kimi_hf.empty_model(tmp_path), Checkpoint.open(Source.of(tmp_path, {}))
    found = fit_modules(model, checkpoint, mapping := get_model_conversion_mapping(model))

    def state():
        return [(module, repr(vars(module).keys())) for module in model.modules()], repr(model.config), repr(found)

    before = state()
    assert match_checkpoint(model, checkpoint, found, mapping).sources.keys() == model.state_dict().keys()
    assert state() == before
