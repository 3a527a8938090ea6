"""The scripts on four stand-in NPUs, with offloaded experts and a cache that holds two of a layer's eight."""

import contextlib
import json

import pytest
import torch
from safetensors.torch import load_file

from kimi_hf.cli.main import main
from kimi_hf.demo.pictures import MODEL_FOLDER
from tests.ascend.stand_in import run_on_stand_ins
from tests.parallel.scenarios import offloaded
from tests.support import GRADIENT_TOLERANCE, error
from tests.training.samples import GradientLog, pictures, record, write_lines
from tests.training.scripts import run_script

EXPERT_BYTES = 3 * 64 * 64 * 17 // 32
PLACES = {1: "cpu", 2: "disk", 3: "cpu"}


def write_plans(folder):
    workload = "--devices 4 --memory 1GiB --train --context 64 --lora-experts all --json"
    with (folder / "resident.json").open("w") as file, contextlib.redirect_stdout(file):
        assert main(["plan", str(MODEL_FOLDER), *workload.split()]) == 0
    places = {f"language_model.model.layers.{index}.block_sparse_moe.experts": x for index, x in PLACES.items()}
    (folder / "offloaded.json").write_text(json.dumps(json.loads((folder / "resident.json").read_text()) | places))


def scenario(folder):
    def train(script, plan, output, **more):
        options = {"train_file": folder / "a.jsonl", "output_dir": folder / output, "device_map": folder / plan}
        options |= {"lora_experts": "all", "lora_vision": True, "expert_cache": 2 * EXPERT_BYTES, "use_cpu": False}
        options |= {"max_steps": 2, "save_steps": 1, "learning_rate": 1e-3, "dataloader_pin_memory": False}
        model = run_script(script, options | more, log := GradientLog()).model
        return {
            "gradients": log.steps,
            "weights": load_file(folder / output / "adapter_model.safetensors"),
            "devices": {str(weight.device) for weight in model.parameters() if weight.requires_grad},
            "places": [module.hot.store.place for module in offloaded(model)],
        }

    return {
        "resident": train("finetune", "resident.json", "resident"),
        "offloaded": train("finetune", "offloaded.json", "offloaded"),
        "resumed": train(
            "finetune", "offloaded.json", "resumed", resume_from_checkpoint=folder / "offloaded/checkpoint-1"
        ),
        "trl": train("finetune_trl", "offloaded.json", "trl", max_steps=1),
    }


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("host")
    pictures(1)[0].save(folder / "a.png")
    write_lines(folder / "a.jsonl", [record(["a.png"]), record(["a.png"], answer="It is a red cross.")])
    write_plans(folder)
    return run_on_stand_ins(scenario, folder)


@pytest.mark.parametrize(("name", "steps"), [("offloaded", 2), ("trl", 1)])
def test_offloaded_experts_give_the_resident_runs_gradients(runs, name, steps):
    assert (runs["resident"]["places"], runs[name]["places"]) == ([], list(PLACES.values()))
    assert len(runs[name]["devices"]) >= 3
    assert all(device.startswith("npu") for device in runs[name]["devices"])
    for actual, expected in zip(runs[name]["gradients"], runs["resident"]["gradients"][:steps], strict=True):
        assert actual.keys() == expected.keys()
        assert max(error(actual[key], expected[key]) for key in expected) < GRADIENT_TOLERANCE
    # Three matrices in each of three layers. `lora_A` has no gradient until `lora_B` has left zero.
    assert sum(".experts." in key and bool(gradient.any()) for key, gradient in actual.items()) == 3 * 3 * steps


def test_a_run_with_offloaded_experts_resumes(runs):
    actual, expected = runs["resumed"]["weights"], runs["offloaded"]["weights"]
    assert (len(runs["resumed"]["gradients"]), actual.keys()) == (1, expected.keys())
    assert all(torch.equal(actual[key], expected[key]) for key in expected)
