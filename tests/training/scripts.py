"""Runs the example scripts in this process. As a program, it does what the tests need a fresh process for."""

import importlib
import json
import os
import signal
import sys
from unittest.mock import patch

from transformers import TrainerCallback, pipeline

import kimi_hf
from kimi_hf.demo.pictures import MODEL_FOLDER
from tests.support import ROOT
from tests.training.samples import turn


def run_script(name, options, callback=None):
    """Returns the trainer. `options` maps flags to values."""
    with patch.object(sys, "path", [str(ROOT / "examples"), *sys.path]):
        script = importlib.import_module(name)

    def make_trainer(*arguments):
        trainer = script.make_trainer(*arguments)
        if callback:
            trainer.add_callback(callback)
        return trainer

    options = {"model": MODEL_FOLDER, "dtype": "float32", "thinking": False, "bf16": False, "use_cpu": True} | options
    argv = [word for flag, value in options.items() if value is not None for word in (f"--{flag}", str(value))]
    return kimi_hf.finetune(make_trainer, script.Arguments if name == "finetune" else script.SFTConfig, argv)


class KillAtStep(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            os.kill(os.getpid(), signal.SIGKILL)


def run_until_killed(name, options, step):
    if not (child := os.fork()):
        try:
            run_script(name, options, KillAtStep(step))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL


def answers(model, question, images):
    ask = pipeline("image-text-to-text", model=str(model), dtype="float32", device="cpu")
    chats = [turn([image], question)[:1] for image in images]
    replies = ask(text=chats, thinking=False, max_new_tokens=12, batch_size=len(chats))
    return [reply[0]["generated_text"][-1]["content"] for reply in replies]


if __name__ == "__main__":
    import trl.trainer.sft_trainer  # noqa: F401 - once, for all the forks

    job = json.loads(sys.argv[1])
    for run in job["killed"]:
        run_until_killed(*run)
    print(json.dumps(answers(*job["asked"])))
