"""examples/finetune.py and examples/finetune_trl.py, on the demo model."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from kimi_hf.demo.pictures import MODEL_FOLDER
from tests.converting.commands import files_in, read_json
from tests.support import OUTPUT_TOLERANCE, ROOT, error, read_tensors
from tests.training.samples import QUESTION, WITH_TOOLS, lessons, record, write_lines
from tests.training.scripts import answers, run_script

# Two steps an epoch. The runs are killed in step 4, and go on from step 3, inside the second epoch.
SHORT = {"max_steps": 5, "save_steps": 3, "learning_rate": 1e-3}
RUNS = {
    "lora": ("finetune", {"lora_dropout": 0.1, "lora_vision": True, "lora_experts": "1,3"}),
    "full": ("finetune", {"full": True, "expand_experts": True}),
    "trl": ("finetune_trl", {}),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as in the other process, so that sums are taken in the same order
    yield tmp_path_factory.mktemp("微调 runs")
    torch.set_num_threads(threads)


def short_run(folder, name, output):
    script, options = RUNS[name]
    files = {"train_file": str(folder / "short.jsonl"), "output_dir": str(folder / f"{name} {output}")}
    return script, SHORT | options | files


def teach(folder, **changes):
    files = {"train_file": folder / "train.jsonl", "output_dir": folder / "out"}
    pace = {"max_steps": 50, "learning_rate": 6e-3, "per_device_train_batch_size": 8}
    return run_script("finetune", files | pace | {"activation_checkpointing": False} | changes)


@pytest.fixture(scope="module")
def fresh_process(folder):
    """Teaches the model here. Another process then starts runs that are killed, and puts questions to the model."""
    write_lines(folder / "short.jsonl", [*lessons(folder, 1, seed=2), record()])
    write_lines(folder / "train.jsonl", lessons(folder, 96, seed=0))
    teach(folder)

    unseen = lessons(folder, 12, seed=1)
    images = [str(folder / f"1 {index}.png") for index in range(len(unseen))]
    job = {
        "killed": [(*short_run(folder, name, "resumed"), 4) for name in RUNS],
        "asked": (str(folder / "out"), QUESTION, images),
    }
    command = [sys.executable, "-m", "tests.training.scripts", json.dumps(job)]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}  # CUDA does not survive a fork
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    wanted = [item["messages"][1]["content"] for item in unseen]
    return {"wanted": wanted, "images": images, "answers": json.loads(done.stdout.splitlines()[-1])}


def test_lora_teaches_the_demo_model_something_new(fresh_process):
    wanted, before = fresh_process["wanted"], answers(MODEL_FOLDER, QUESTION, fresh_process["images"])
    assert len(set(wanted)) >= 5
    assert sum(answer == right for answer, right in zip(before, wanted, strict=True)) == 0
    assert fresh_process["answers"] == wanted


def saved_weights(folder):
    return read_tensors(folder) or load_file(folder / "adapter_model.safetensors")


@pytest.mark.parametrize("name", RUNS)
def test_a_killed_run_resumes_to_the_same_weights(fresh_process, folder, name, capsys):
    resumed, alone = folder / f"{name} resumed", folder / f"{name} alone"
    shutil.copytree(resumed / "checkpoint-3", resumed / "checkpoint-4")
    (resumed / "checkpoint-4" / "trainer_state.json").write_text('{"global_st')  # killed while it was saving
    middle = saved_weights(resumed / "checkpoint-3")
    run_script(*short_run(folder, name, "resumed"))
    assert f"from {resumed / 'checkpoint-3'}." in capsys.readouterr().out
    run_script(*short_run(folder, name, "alone"))

    actual, expected = saved_weights(resumed), saved_weights(alone)
    assert actual.keys() == expected.keys()
    assert [key for key in expected if not torch.equal(actual[key], expected[key])] == []
    moved = {key for key in expected if not torch.equal(middle[key], expected[key])}
    with_experts = {key.partition(".layers.")[2][0] for key in moved if ".experts." in key}
    assert with_experts == {"lora": {"1", "3"}, "full": {"1", "2", "3"}, "trl": set()}[name]
    assert any("vision_tower" in key for key in moved) == (name != "trl")
    assert not any("correction_bias" in key for key in moved)


def test_a_finished_run_takes_no_further_step(fresh_process, folder):
    assert teach(folder).state.global_step == 50  # inside an epoch


@pytest.mark.parametrize("change", [{"train_file": "short.jsonl"}, {"lora_alpha": 128}, {"full": True}], ids=str)
def test_a_run_does_not_resume_with_other_data_or_settings(fresh_process, folder, change):
    before = files_in(folder / "out")
    with pytest.raises(SystemExit, match=f"holds a run with another .*--{min(change)}"):
        teach(folder, **{key: folder / x if key == "train_file" else x for key, x in change.items()})
    assert files_in(folder / "out") == before


def test_full_tuning_keeps_float32_weights_and_the_end_of_a_reply(fresh_process, folder):
    options = {"train_file": folder / "short.jsonl", "output_dir": folder / "whole", "max_steps": 1, "full": True}
    assert run_script("finetune_trl", options | {"dtype": None}).model.dtype == torch.float32
    before, after = (read_json(x / "config.json")["text_config"] for x in (MODEL_FOLDER, folder / "whole"))
    assert after["eos_token_id"] == before["eos_token_id"]


def test_the_scripts_evaluate_and_agree_with_and_without_packing(folder):
    file, logs = write_lines(folder / "text.jsonl", [WITH_TOOLS, record()]), []
    options = {"train_file": file, "eval_file": file, "max_steps": 1, "logging_steps": 1, "save_strategy": "no"}
    options |= {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2}
    for script, more in (
        ("finetune", {"padding_free": True}),
        ("finetune_trl", {"packing": True}),
        ("finetune_trl", {}),
    ):
        history = run_script(script, options | more | {"output_dir": folder / f"text {len(logs)}"}).state.log_history
        logs.append({key: value for entry in history for key, value in entry.items()})
    for log in logs:
        assert log["eval_loss"] < log["loss"]
        assert log["expert_load_max"] > 1
        assert error(*(torch.tensor([x["loss"], x["eval_loss"]]) for x in (log, logs[0]))) < OUTPUT_TOLERANCE


@pytest.mark.parametrize(
    ("script", "options", "message"),
    [
        ("finetune", {"max_length": 5}, r"bad.jsonl:1: The assistant starts at token \d+"),
        ("finetune_trl", {"packing": True}, "bad.jsonl:2: TRL packs no images"),
        ("finetune", {"lora_experts": "2-4"}, "no such layers"),
        ("finetune", {"ep_size": 2}, "must divide the 1 process"),
    ],
)
def test_mistakes_stop_a_script_before_it_trains(folder, script, options, message):
    file = write_lines(folder / "bad.jsonl", [record(), *lessons(folder, 1, seed=3)])
    with pytest.raises(SystemExit, match=message):
        run_script(script, {"train_file": file, "output_dir": folder / "bad"} | options)
