"""An adapter goes onto the checkpoint that it was trained on, however that was loaded, and no other."""

import subprocess
import sys

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

import kimi_hf
from kimi_hf.cli.main import main
from kimi_hf.demo.pictures import MODEL_FOLDER
from tests.converting.commands import refusal
from tests.formats.builders import edit_json
from tests.formats.conftest import checkpoint  # noqa: F401 - a fixture
from tests.formats.running import load
from tests.support import OUTPUT_TOLERANCE, ROOT, error


def adapt(model, targets=("q_b_proj",)):
    config = LoraConfig(target_modules=targets, r=2, init_lora_weights=False)
    return get_peft_model(model, kimi_hf.prepare_lora(model, config, routed_experts=False))


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize("write", [PeftModel.save_pretrained, kimi_hf.export_adapter], ids=["saved", "exported"])
def test_a_rotation_is_told_from_a_change_of_format(checkpoint, tmp_path, write, recorded):  # noqa: F811
    plain, quantised, rotated = (checkpoint("k3", *x)[0] for x in [(), ("w4a8",), ("w4a8", True)])
    for trained_on, fits, other in [(plain, quantised, rotated), (rotated, rotated, plain)]:
        write(adapt(load(trained_on)), adapter := tmp_path / trained_on.name)
        if not recorded:  # as 0.1.0 wrote it
            (adapter / "adapter_base.json").unlink()
        kimi_hf.load_adapter(load(fits), adapter)
        for attempt in (kimi_hf.load_adapter, lambda model, folder: model.load_adapter(str(folder))):
            with pytest.raises(ValueError, match="rotated"):
                attempt(load(other), adapter)
        assert "rotated" in refusal(other, tmp_path / "out", "bf16", "--adapter", adapter)


def test_an_adapter_of_unknown_origin_does_not_go_onto_a_rotated_checkpoint(checkpoint, tmp_path):  # noqa: F811
    adapt(load(checkpoint("k3")[0])).save_pretrained(tmp_path)
    (tmp_path / "adapter_base.json").unlink()
    edit_json(tmp_path / "adapter_config.json", lambda x: x.update(base_model_name_or_path="moonshotai/Kimi-K3"))
    with pytest.raises(ValueError, match="base_model_name_or_path"):
        kimi_hf.load_adapter(load(checkpoint("k3", "w4a8", True)[0]), tmp_path)


@pytest.mark.parametrize("rotated", [False, True])
def test_plain_peft_is_checked_too_wherever_the_base_model_has_gone(checkpoint, tmp_path, rotated):  # noqa: F811
    fits, other = (checkpoint("k3", "w4a8", x)[0] for x in (rotated, not rotated))
    adapt(load(fits), ["o_proj"]).save_pretrained(tmp_path)
    edit_json(tmp_path / "adapter_config.json", lambda x: x.update(base_model_name_or_path="gone"))
    PeftModel.from_pretrained(load(fits), tmp_path)
    with pytest.raises(ValueError, match="rotated"):
        PeftModel.from_pretrained(load(other), tmp_path)


def test_plain_peft_loads_an_export_of_all_linear_layers(tmp_path):
    model = adapt(load(MODEL_FOLDER), "all-linear")
    kimi_hf.export_adapter(model, tmp_path)
    loaded = PeftModel.from_pretrained(load(MODEL_FOLDER), tmp_path, strict_adapter_check="error")
    assert sorted(loaded.targeted_module_names) == sorted(model.targeted_module_names)
    ids = torch.arange(9)[None]
    assert error(loaded(ids).logits, model(ids).logits) < OUTPUT_TOLERANCE


LATE_IMPORT = """
import sys, torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

models = [AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=True, dtype="float32") for _ in "ab"]
import kimi_hf

models += [AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="float32") for _ in "ab"]
assert type(models[0]) is not type(models[2])
ids, losses = torch.arange(9)[None], []
for to_adapt, to_expand in (models[:2], models[2:]):
    torch.manual_seed(0)
    config = LoraConfig(target_modules=["o_proj"], init_lora_weights=False)
    adapted = get_peft_model(to_adapt, kimi_hf.prepare_lora(to_adapt, config))
    kimi_hf.expand_experts(to_expand)
    for model in (adapted, to_expand):
        losses.append(model(ids, labels=ids).loss)
        losses[-1].backward()
        assert any(x.grad is not None and x.grad.any() for name, x in model.named_parameters() if ".experts." in name)
    losses.append(adapted.merge_and_unload()(ids, labels=ids).loss)
assert losses[:3] == losses[3:], losses
"""


def test_a_model_that_was_loaded_from_an_overlay_before_the_import(tmp_path, monkeypatch):
    assert main(["overlay", str(MODEL_FOLDER), str(tmp_path / "overlay")]) == 0
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    command = [sys.executable, "-c", LATE_IMPORT, tmp_path / "overlay"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
