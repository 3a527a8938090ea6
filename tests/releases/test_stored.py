"""What users stored in format versions 1 and 2 opens whole. tests/distributed/ resumes version 1's run of two ranks."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoProcessor, DistributedConfig

import kimi_hf
from kimi_hf.cli.main import main
from kimi_hf.experts.routed_experts import routed_experts
from tests.ascend.stand_in import run_on_stand_ins
from tests.converting.commands import convert
from tests.formats.builders import read_weights
from tests.formats.running import load
from tests.processing.samples import ask, picture
from tests.releases.record import COMMAND, RUNS
from tests.releases.stored import assert_ends_as_the_release_did, assert_same_update, extract, resume, unpack
from tests.support import OUTPUT_TOLERANCE, error


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("0.1.0"))


@pytest.fixture(scope="module")
def outputs(stored):
    return load_file(stored / "outputs.safetensors")


@pytest.fixture
def version_2(tmp_path, monkeypatch):
    monkeypatch.chdir(folder := extract("version-2.tar.xz", tmp_path / "version 2"))
    return folder


@pytest.mark.parametrize(("version", "name"), [("stored", "saved"), ("stored", "overlay"), ("version_2", "saved")])
def test_a_model(request, version, name):
    outputs = load_file((stored := request.getfixturevalue(version)) / "outputs.safetensors")
    assert main(["verify", "--deep", str(stored / name)]) == 0
    model = load(stored / name, trust_remote_code=True)
    assert error(model(outputs["ids"]).logits, outputs["logits"]) < OUTPUT_TOLERANCE
    inputs = AutoProcessor.from_pretrained(stored / name)(messages=ask(picture()))
    assert model(**inputs).logits.isfinite().all()


@pytest.mark.parametrize("version", ["stored", "version_2"])
@pytest.mark.parametrize("name", ["adapter", "export"])
def test_an_adapter(request, tmp_path, version, name):
    outputs = load_file((stored := request.getfixturevalue(version)) / "outputs.safetensors")
    model = kimi_hf.load_adapter(load(stored / "saved"), stored / name)
    assert error(model(outputs["ids"]).logits, outputs["adapted"]) < OUTPUT_TOLERANCE
    convert(stored / "saved", tmp_path / "merged", "bf16", "--adapter", stored / name)
    merged = load(tmp_path / "merged")(outputs["ids"]).logits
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


def go_on(run, *words):
    return main([*COMMAND.split(), *RUNS[run], "--output_dir", run, *words])


@pytest.mark.parametrize("run", ["one rank", pytest.param("two ranks", marks=pytest.mark.slow)])
def test_a_stopped_command_resumes_with_its_own_settings(version_2, monkeypatch, capfd, run):
    monkeypatch.setattr("kimi_hf.cli.finetune_trainer.layout_for", lambda *_: DistributedConfig(tp_size=2))
    start, wanted = read_weights(version_2 / run / "checkpoint-4"), read_weights(version_2 / f"{run} unbroken")
    assert go_on(run) == 0
    assert f"from {run}/checkpoint-4" in capfd.readouterr().out
    assert_same_update(start, wanted, read_weights(version_2 / run))


def test_it_keeps_them_when_it_is_stopped_again(version_2):
    assert go_on("one rank") == 0
    wanted = read_weights(version_2 / "one rank")
    shutil.rmtree(version_2 / "one rank" / "checkpoint-8")
    assert go_on("one rank") == 0  # now with the record that the last run wrote
    assert all(torch.equal(x, wanted[key]) for key, x in read_weights(version_2 / "one rank").items())


def test_it_refuses_another_model_or_optimiser_though_it_has_no_record_of_them(version_2, capsys):
    assert go_on("one rank", "--optim", "sgd") == 1
    assert "another --optim" in capsys.readouterr().err
    convert("saved", "merged", "bf16", "--adapter", "adapter")
    assert go_on("one rank", "--model", "merged") == 1
    assert "another --model" in capsys.readouterr().err
