"""The example scripts on the ranks. One process, with twice the batch, gives the answers."""

import json
import os
import shutil
import signal
from functools import partial
from unittest.mock import patch

import torch.distributed as dist
import trl.trainer.sft_trainer  # noqa: F401 - once, for all the forks

from kimi_hf import KimiK3Config, KimiK3ForConditionalGeneration, KimiK3Processor
from kimi_hf.demo.pictures import MODEL_FOLDER
from tests.releases.record import FULL, FULL_RUNS
from tests.releases.stored import resume
from tests.support import randomize
from tests.training.samples import AtSteps, GradientLog, overflow, pictures, record, write_lines
from tests.training.scripts import run_script

_LORA = {"lora_experts": "all", "lora_vision": True, "lora_rank": 2, "learning_rate": 0.5}
# The script, its options, and those that only the ranks have.
RUNS = {
    "lora": ("finetune", _LORA | {"gradient_accumulation_steps": 2}, {"ep_size": 2, "expert_offload": "disk"}),
    "lora tp": ("finetune", _LORA, {"tp_size": 2, "ep_size": 2, "per_device_train_batch_size": 2}),
    "full trl": ("finetune_trl", {"full": True, "learning_rate": 0.1}, {"ep_size": 2}),
    "lora sequence": ("finetune", _LORA, {"tp_size": 2, "ep_size": 4, "sequence_parallel": True}),
}
SIZES = dict.fromkeys(RUNS, 2) | {"lora sequence": 4}
RESUMED = "lora"


def write_model(folder):
    """The demo's vocabulary and processor, with heads that two ranks can share."""
    settings = json.loads((MODEL_FOLDER / "config.json").read_text())
    text = settings["text_config"]
    text |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    text["linear_attn_config"] |= {"num_heads": 2, "kda_layers": [1], "full_attn_layers": [2]}
    randomize(KimiK3ForConditionalGeneration(KimiK3Config(**settings))).save_pretrained(folder / "to tune")
    KimiK3Processor.from_pretrained(MODEL_FOLDER).save_pretrained(folder / "to tune")


def write_records(folder):
    """In each pair, only one has an image."""
    records = []
    for index, picture in enumerate(pictures(2)):
        picture.save(folder / f"{index}.png")
        records += [record([f"{index}.png"], answer="A circle." * (index + 1)), record(answer=f"No {index}")]
    write_lines(folder / "train.jsonl", records)
    write_lines(folder / "eval.jsonl", records[:2])


def tune(folder, name, output, callback=None, **options):
    script, own, _ = RUNS[name]
    files = {"train_file": folder / "train.jsonl", "eval_file": folder / "eval.jsonl", "output_dir": output}
    files["model"] = folder / "to tune"
    # Adam would hide a gradient of the wrong size, but for an epsilon that is larger than the gradients.
    steps = {"max_steps": 2, "save_steps": 1, "logging_steps": 1, "max_grad_norm": 0.5, "adam_epsilon": 1.0}
    others = {"eval_strategy": "steps", "eval_steps": 2, "train_sampling_strategy": "sequential", "disable_tqdm": True}
    with patch.dict(os.environ), patch.object(dist, "destroy_process_group"):
        return run_script(script, files | steps | others | own | options, callback).state.log_history


def _on_ranks(folder, name):
    return tune(folder, name, folder / f"tuned {name}", **RUNS[name][2])


def _resumed(folder):
    output = folder / "resumed"
    if dist.get_rank() == 0:
        shutil.copytree(folder / f"tuned {RESUMED}" / "checkpoint-1", output / "checkpoint-1")
    dist.barrier()
    tune(folder, RESUMED, output, log := GradientLog(), **RUNS[RESUMED][2])
    return {"steps": len(log.steps)}


def _resumed_from_release(folder, *arguments, **options):
    with patch.dict(os.environ), patch.object(dist, "destroy_process_group"):
        return {"steps": resume(folder, *arguments, **options)}


def _upset(folder):
    """Only the second rank meets a bad gradient, in the first step, and gets a signal in the second."""

    def upset(model):
        if dist.get_rank() == 1:
            next(actions)(model)

    actions = iter([overflow, lambda _: signal.raise_signal(signal.SIGTERM)])
    options = {"max_steps": 4, "save_steps": 100, **RUNS["lora tp"][2]}
    try:
        tune(folder, "lora tp", folder / "upset", AtSteps({1, 2}, upset), **options)
    except SystemExit as stop:
        return {"status": stop.code}
    return {"status": 0}


def scenarios(size, folder):
    for name in (name for name in RUNS if SIZES[name] == size):
        yield f"tuned {name}", partial(_on_ranks, folder, name)
    if size == 2:
        yield "upset", partial(_upset, folder)
        yield "resumed", partial(_resumed, folder)
        yield "resumed from 0.1.0", partial(_resumed_from_release, folder / "0.1.0", "two ranks resumed", ep_size=2)
    run = folder / "version 2", f"{size} ranks resumed", FULL | FULL_RUNS[size]
    yield "resumed from version 2", partial(_resumed_from_release, *run)
