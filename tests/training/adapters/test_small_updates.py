"""Updates of under half a step, which rounding to the nearest would undo."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

import kimi_hf
from kimi_hf.demo.pictures import MODEL_FOLDER
from tests.formats.running import load


def weights_of(model, part):
    return torch.cat([x.detach().float().flatten() for name, x in model.named_parameters() if part in name])


def share_kept(before, wanted, after):
    return float((after - before) @ (wanted - before) / (wanted - before).square().sum())


def test_packing_tuned_experts():
    torch.manual_seed(0)
    kimi_hf.expand_experts(model := load(MODEL_FOLDER))
    before = weights_of(model, ".experts.")
    for weight in model.parameters():
        weight.data += 1e-4 * torch.randn_like(weight)
    wanted = weights_of(model, ".experts.")
    kimi_hf.pack_experts(model)
    kimi_hf.expand_experts(model)
    assert share_kept(before, wanted, weights_of(model, ".experts.")) == pytest.approx(1, abs=0.1)


def test_merging_into_bfloat16():
    config = LoraConfig(target_modules=["o_proj"], lora_alpha=0.01, init_lora_weights=False)
    torch.manual_seed(0)
    model = load(MODEL_FOLDER).to(torch.bfloat16)
    before = weights_of(model, "o_proj")
    model = get_peft_model(model, kimi_hf.prepare_lora(model, config, routed_experts=False))
    update = torch.cat([x.get_delta_weight("default").flatten() for x in model.modules() if hasattr(x, "lora_A")])
    after = weights_of(model.merge_and_unload(), "o_proj")
    assert share_kept(before, before + update.detach(), after) == pytest.approx(1, abs=0.1)
