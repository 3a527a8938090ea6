"""What users stored with release 0.1.0 opens whole. tests/distributed/ resumes its run of two ranks."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoProcessor

import kimi_hf
from kimi_hf.cli.main import main
from kimi_hf.experts.routed_experts import routed_experts
from tests.ascend.stand_in import run_on_stand_ins
from tests.converting.commands import convert
from tests.formats.running import load
from tests.processing.samples import ask, picture
from tests.releases.stored import assert_ends_as_the_release_did, resume, unpack
from tests.support import OUTPUT_TOLERANCE, error


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("0.1.0"))


@pytest.fixture(scope="module")
def outputs(stored):
    return load_file(stored / "outputs.safetensors")


@pytest.mark.parametrize("name", ["saved", "overlay"])
def test_a_model(stored, outputs, name):
    assert main(["verify", "--deep", str(stored / name)]) == 0
    model = load(stored / name, trust_remote_code=True)
    assert error(model(outputs["ids"]).logits, outputs["logits"]) < OUTPUT_TOLERANCE
    inputs = AutoProcessor.from_pretrained(stored / name)(messages=ask(picture()))
    assert model(**inputs).logits.isfinite().all()


@pytest.mark.parametrize("name", ["adapter", "export"])
def test_an_adapter(stored, outputs, tmp_path, name):
    model = kimi_hf.load_adapter(load(stored / "saved"), stored / name)
    assert error(model(outputs["ids"]).logits, outputs["adapted"]) < OUTPUT_TOLERANCE
    convert(stored / "saved", tmp_path, "bf16", "--adapter", stored / name)
    merged = load(tmp_path)(outputs["ids"]).logits
    assert error(merged, outputs["adapted"]) < error(outputs["logits"], outputs["adapted"]) / 5


def test_a_draft(stored, outputs):
    model, draft = load(stored / "saved"), kimi_hf.load_draft(stored / "draft", dtype="float32")
    saved = load_file(stored / "draft" / "model.safetensors")
    assert all(torch.equal(tensor, saved[name].float()) for name, tensor in draft.state_dict().items())
    out = model.generate(outputs["ids"], assistant_model=draft, max_new_tokens=9, return_dict_in_generate=True)
    assert torch.equal(out.sequences, model.generate(outputs["ids"], max_new_tokens=9))
    assert out.accepted_tokens


def run_plan(stored, ids):
    model = load(stored / "saved", device_map=json.loads((stored / "plan.json").read_bytes()))
    places = [experts.hot.store.place for experts in routed_experts(model).values()]
    return model.device.type, places, model(ids.to(model.device)).logits.detach().cpu()


def test_a_plan(stored, outputs):
    device, places, logits = run_on_stand_ins(run_plan, stored, outputs["ids"])
    assert (device, places) == ("npu", ["cpu"])
    assert error(logits, outputs["logits"]) < OUTPUT_TOLERANCE


def test_a_training_checkpoint(stored):
    assert resume(stored, "one rank resumed") == 1
    assert_ends_as_the_release_did(stored, "one rank")


def test_a_finished_run_goes_on_only_if_it_is_made_longer(stored):
    with pytest.raises(SystemExit, match="holds a finished run"):
        resume(stored, "one rank")
    shutil.copytree(stored / "one rank", stored / "longer")
    assert resume(stored, "longer", max_steps=3) == 2  # from the checkpoint that the archive has
