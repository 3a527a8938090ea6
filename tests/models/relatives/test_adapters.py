"""LoRA on both families, with float and quantised weights."""

import re

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import kimi_hf
from tests.models.relatives.behaviour import GREEDY, LENGTH, token_ids
from tests.models.relatives.tiny import media_inputs
from tests.support import GRADIENT_TOLERANCE, OUTPUT_TOLERANCE, error

IDS = token_ids(2, LENGTH)
TARGETS = ["q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


def lora(targets):
    torch.manual_seed(0)
    return LoraConfig(r=4, lora_alpha=2, init_lora_weights=False, target_modules=targets)


def gradients(model):
    model.train()(IDS, labels=IDS).loss.backward()
    return {name: x.grad for name, x in model.named_parameters() if x.requires_grad}


def test_ordinary_peft_decodes_as_its_merged_model_does(folders, family):
    base = load(folders[family])(IDS).logits
    model = get_peft_model(load(folders[family]), lora(TARGETS)).eval()
    adapted = torch.stack(model.generate(IDS, **GREEDY).logits)
    assert error(model(IDS).logits, base) > 0.01
    assert error(adapted, torch.stack(model.merge_and_unload().generate(IDS, **GREEDY).logits)) < OUTPUT_TOLERANCE


def test_every_adapter_that_trains_gets_a_gradient(folders):
    model = load(folders["dots"])
    found = gradients(get_peft_model(model, kimi_hf.prepare_lora(model, lora("all-linear"))))
    assert not [name for name in found if ".indexer." in name]
    assert all(gradient is not None and gradient.isfinite().all() and gradient.any() for gradient in found.values())


@pytest.mark.parametrize(
    ("name", "offload"),
    [("k25 int4", None), ("k25 int4", "disk"), ("k25 w4a8_static", None), ("dots fp8", None), ("dots fp8", "cpu")],
)
def test_lora_on_quantised_weights_equals_lora_on_expanded_ones(folders, name, offload, tmp_path):
    packed, expanded = load(folders[name], expert_offload=offload), load(folders[f"{name} expanded"])
    packed, expanded = (get_peft_model(x, kimi_hf.prepare_lora(x, lora(TARGETS))) for x in (packed, expanded))
    expanded.load_state_dict({key: x for key, x in packed.state_dict().items() if "lora_" in key}, strict=False)
    found, expected = gradients(packed), gradients(expanded)
    assert found.keys() == expected.keys()
    assert any(".experts." in key for key in found)
    assert all(error(found[key], expected[key]) < GRADIENT_TOLERANCE for key in found)

    packed.save_pretrained(tmp_path)
    again, expanded = kimi_hf.load_adapter(load(folders[name]), tmp_path), expanded.eval()
    replies = (torch.stack(model.generate(IDS, **GREEDY).logits) for model in (again, expanded))
    assert error(*replies) < OUTPUT_TOLERANCE


def test_reentrant_checkpointing_reaches_the_towers(model, family):
    model.requires_grad_(False).train()
    in_blocks = [x for name, x in model.named_parameters() if re.search(r"_tower\..*(layers|blocks)\.0\..*proj", name)]
    for weight in in_blocks:
        weight.requires_grad_()
    model.activation_checkpointing_enable({"use_reentrant": True})
    inputs = media_inputs(family)
    model(**inputs, labels=inputs["input_ids"] % 256).loss.backward()
    assert in_blocks
    assert all(weight.grad is not None for weight in in_blocks)
