"""`kimi-hf finetune` and `kimi-hf run`, from the wheel in a clean environment."""

import json
import os
import random
import shutil
import subprocess
import sys
import venv
from importlib.metadata import Distribution

import pytest
import torch
from datasets import Dataset
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement
from safetensors.torch import load_file

from kimi_hf.cli.main import main
from kimi_hf.demo.pictures import MODEL_FOLDER, draw_picture
from tests.serving.servers import ENVIRONMENT
from tests.support import GRADIENT_TOLERANCE, ROOT, error
from tests.training.samples import NEXT, QUESTION, pictures, record, write_lines
from tests.training.scripts import answers
from tests.training.test_steps import history

pytestmark = pytest.mark.slow


def needed_by(distribution, extras, found):
    """Adds the installed distributions that it requires, and theirs, by name and extra."""
    for needed in map(Requirement, distribution.requires or ()):
        if needed.marker is None or any(needed.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            key = needed.name, *sorted(needed.extras)
            if key not in found:
                found[key] = Distribution.from_name(needed.name)
                needed_by(found[key], needed.extras, found)
    return found


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Of a new environment with the wheel, and links to what `kimi-hf[train]` declares that it needs."""
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path_factory.mktemp("wheel")), versions=["standard"])
    venv.create(home := tmp_path_factory.mktemp("environment"), symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", home / "bin" / "python"]
    subprocess.run([*pip, "install", "--quiet", "--no-deps", "--no-index", "--no-compile", wheel], check=True)
    (folder,) = home.glob("lib/*/site-packages")
    for needed in needed_by(Distribution.at(next(folder.glob("*.dist-info"))), ["train"], {}).values():
        for name in {file.parts[0] for file in needed.files} - {"..", *os.listdir(folder)}:
            (folder / name).symlink_to(needed.locate_file(name))
    assert subprocess.run([home / "bin" / "python", "-c", "import pytest"], capture_output=True).returncode
    return folder


@pytest.fixture
def command(site, tmp_path):
    def run(*words):
        environment = os.environ | ENVIRONMENT | {"PYTHONPATH": "", "HF_DATASETS_CACHE": str(tmp_path / "cache")}
        words = [site.parents[2] / "bin" / "kimi-hf", *map(str, words)]
        done = subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=400)
        assert done.returncode == 0, done.stderr[-4000:]
        return done.stdout

    return run


@pytest.mark.parametrize("file", ["sharegpt.json", "data.parquet"])
def test_a_new_skill_survives_the_merge_into_mxfp4(command, tmp_path, file):
    rng, rows = random.Random(0), []
    for index, picture in enumerate(draw_picture(rng) for _ in range(96)):
        turns = [("human", f"<image>{QUESTION}"), ("gpt", f"It is {NEXT[picture.colour]}.")]
        rows.append({"conversations": [{"from": x, "value": y} for x, y in turns], "images": [picture.image]})
        if file == "sharegpt.json":
            rows[-1]["images"] = [f"{index}.png"]
            picture.image.save(tmp_path / f"{index}.png")
    if file == "sharegpt.json":
        (tmp_path / file).write_text(json.dumps(rows, indent=1))
    else:
        Dataset.from_list(rows).to_parquet(tmp_path / file)
    options = "thinking: false\nmax_steps: 2\nlearning_rate: 6e-3\nper_device_train_batch_size: 8\nsave_strategy: no\n"
    (tmp_path / "run.yaml").write_text(f"{options}dtype: float32\nlora_experts: '3'\nactivation_checkpointing: false")

    files = "--model", MODEL_FOLDER, "--train_file", file, "--output_dir", "tuned"
    printed = command("finetune", "run.yaml", *files, "--max_steps", 60)
    assert f"⟦{rows[0]['conversations'][1]['value']}" in printed
    assert "60 steps, which take roughly" in printed
    command(*printed.partition("Merge it:")[2].split()[1:])

    unseen = [draw_picture(rng) for _ in range(12)]
    wanted, images = [f"It is {NEXT[picture.colour]}." for picture in unseen], [picture.image for picture in unseen]
    assert answers(tmp_path / "tuned-merged", QUESTION, images) == wanted != answers(MODEL_FOLDER, QUESTION, images)


def test_two_ranks_with_offloaded_experts_give_one_processs_weights_and_resume(command, tmp_path):
    from tests.distributed.tuning import write_model, write_records

    write_model(tmp_path)
    write_records(tmp_path)
    options = {"model": "to tune", "train_file": "train.jsonl", "thinking": False, "lora_experts": "all"}
    # Adam would hide a gradient of the wrong size, but for an epsilon that is larger than the gradients.
    options |= {"max_steps": 3, "save_steps": 2, "learning_rate": 0.5, "adam_epsilon": 1, "dtype": "float32"}
    (tmp_path / "run.json").write_text(json.dumps(options | {"max_batch_tokens": 200}))
    on_ranks = "finetune", "--config", "run.json", "--devices", 2, "--expert_offload", "disk", "--output_dir"
    assert "filled up to 200 tokens" in command("finetune", "run.json", "--output_dir", "one")
    assert command(*on_ranks, "two").count("with the part that is trained on") == 1
    shutil.copytree(tmp_path / "two" / "checkpoint-2", tmp_path / "again" / "checkpoint-2")
    assert "from again/checkpoint-2" in command(*on_ranks, "again")

    layouts = (torch.load(tmp_path / x / "checkpoint-3" / "rank_0.pt")["layout"] for x in ("two", "again"))
    assert [layout["enable_sequence_parallel"] for layout in layouts] == [True, True]

    one, two, again = (load_file(tmp_path / x / "adapter_model.safetensors") for x in ("one", "two", "again"))
    assert one.keys() == two.keys() == again.keys()
    assert all(torch.equal(again[key], two[key]) for key in two)
    learnt = (torch.cat([weights[key].flatten() for key in one if ".lora_B" in key]) for weights in (two, one))
    assert error(*learnt) < GRADIENT_TOLERANCE


REWARD = """
def says_blue(completions, log_metric, **_):
    log_metric("calls", 1)
    return [float("blue" in turns[-1]["content"]) for turns in completions]
"""


def test_the_toy_goes_through_sft_dpo_and_grpo_with_pictures_on_two_ranks(command, tmp_path):
    """It learns two answers, then to prefer the first, and then is rewarded for the second."""
    for index, picture in enumerate(pictures(4)):
        picture.save(tmp_path / f"{index}.png")
    asked = [{"prompt": QUESTION, "images": [f"{index}.png"]} for index in range(4)]
    red, blue = "It is red.", "It is blue."
    write_lines(tmp_path / "sft.jsonl", [x | {"completion": answer} for x in asked for answer in (red, blue)])
    write_lines(tmp_path / "dpo.jsonl", [x | {"chosen": red, "rejected": blue} for x in asked])
    write_lines(tmp_path / "grpo.jsonl", [x | {"answer": blue} for x in asked])
    (tmp_path / "rewards.py").write_text(REWARD)

    def stage(method, words):
        words += f" --method {method} --train_file {method}.jsonl --output_dir {method} --devices 2 --thinking false"
        command("finetune", "--model", MODEL_FOLDER, "--dtype", "float32", "--logging_steps", 1, *words.split())
        return [entry for entry in history(tmp_path / method) if "loss" in entry]

    logs = stage("sft", "--max_steps 16 --learning_rate 8e-3 --max_batch_tokens 2000")
    assert logs[-1]["loss"] < logs[0]["loss"] / 4
    logs = stage("dpo", "--adapter sft --max_steps 3 --learning_rate 2e-4 --max_batch_tokens 2000")
    assert logs[0]["rewards/margins"] == pytest.approx(0, abs=1e-5)
    assert (logs[-1]["rewards/accuracies"], logs[-1]["loss"] < logs[0]["loss"]) == (1, True)
    words = "--adapter dpo --max_steps 8 --learning_rate 2e-3 --max_completion_length 12 --beta 0.01"
    logs = stage("grpo", f"{words} --per_device_train_batch_size 16 --reward_funcs exact_answer rewards.py")
    rewards = [entry["rewards/exact_answer/mean"] for entry in logs]
    assert sum(rewards[-2:]) / 2 > rewards[0] + 3 * (0.25 / 16 + 0.25 / 32) ** 0.5  # three standard errors
    assert (logs[0]["kl"], logs[0]["calls"]) == (pytest.approx(0, abs=1e-5), 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("- a list", "must map options"),
        ("model: [", "cannot be read"),
        ("", "must map options"),
        ("model: {model}\ntrain_file: {file}", "--output_dir is required"),
        ("model: {model}\ntrain_file: {file}\noutput_dir: out\ndevices: 2", "data.jsonl:2: "),
    ],
)
def test_a_mistake_is_found_before_the_load(options, message, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = write_lines(tmp_path / "data.jsonl", [record(), {"title": "no conversation"}])
    (tmp_path / "run.yaml").write_text(options.format(model=MODEL_FOLDER, file=file))
    assert main(["finetune", "run.yaml"]) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]


SCRIPT = """
import subprocess, sys
import peft
from transformers import AutoConfig

print(type(AutoConfig.from_pretrained(sys.argv[1])).__module__, sys.modules["kimi_hf"].__file__, flush=True)
if sys.argv[2:]:
    subprocess.run([sys.executable, __file__, sys.argv[1]], check=True)
"""


def test_a_script_and_its_children_know_the_classes(command, site, tmp_path):
    (tmp_path / "theirs.py").write_text(SCRIPT)
    line = f"kimi_hf.models.kimi_k3.configuration_kimi_k3 {site}/kimi_hf/__init__.py\n"
    assert command("run", "-m", "theirs", MODEL_FOLDER, "--with-a-child") == line * 2


def test_a_script_may_import_a_trainer_of_trls_before_transformers(command, tmp_path):
    (tmp_path / "theirs.py").write_text("from trl import SFTTrainer\nprint(SFTTrainer.__init__.guards_kimi_hf)")
    assert command("run", "theirs.py") == "kimi_hf.upstream.patches\n"


def test_trls_command_finds_targets_in_both_kinds_of_attention(command, tmp_path):
    (tmp_path / "data").mkdir()
    write_lines(tmp_path / "data" / "train.jsonl", [{"prompt": "A red", "completion": " zebra."}])
    words = "trl sft --dataset_name data --output_dir out --use_peft --use_cpu --bf16 false --max_steps 1"
    command("run", *words.split(), "--model_name_or_path", MODEL_FOLDER)
    adapted = " ".join(load_file(tmp_path / "out" / "adapter_model.safetensors"))
    assert all(name in adapted for name in ("layers.0.self_attn.q_proj", "layers.3.self_attn.q_b_proj"))
