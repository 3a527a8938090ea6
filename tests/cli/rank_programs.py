"""What test_ranks.py has the launcher run."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from kimi_hf.cli.loading import open_requests
from kimi_hf.demo.pictures import MODEL_FOLDER
from kimi_hf.parallel import ranks
from kimi_hf.parallel.launcher import run_on_ranks
from kimi_hf.parallel.mirror import leader_of
from kimi_hf.serving.engine import Engine


def launch(folder):
    run_on_ranks(2, save_when_asked, Path(folder))


def save_when_asked(folder):
    def note(number, _):
        with (folder / f"signals-{os.environ['RANK']}").open("a") as file:
            file.write(f"{signal.Signals(number).name} ")

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, note)
    (folder / f"pid-{os.environ['RANK']}-{os.getpid()}").touch()
    while not (folder / "saved").exists():
        time.sleep(0.05)
    sys.exit(75)


def run_out_of_memory_alone(model):
    """From now on, in the second rank's first layer."""

    def fail(*_, **__):
        raise torch.OutOfMemoryError("Tried to allocate 2 GiB")

    ranks._FAIL_TOGETHER_WITHIN = 1
    if dist.get_rank() == 1:
        model.get_decoder().layers[0].self_attn.forward = fail


def serve_and_run_out_of_memory():
    model = AutoModelForCausalLM.from_pretrained(MODEL_FOLDER, devices=2)
    leader_of(model).call(run_out_of_memory_alone, model)
    requests = open_requests(str(MODEL_FOLDER), "toy", 9, 0)
    (served := Engine(model, None, requests.grammars, 0)).submit(*requests.completion({"prompt": "A"}))
    served.run()


def fail_to_load(delays, started):
    if (rank := int(os.environ["RANK"])) == 0:
        started.touch()
    while not started.exists():
        time.sleep(0.001)
    time.sleep(delays[rank])
    raise ValueError(f"No room on rank {rank}")


def exchange_until_one_is_killed():
    dist.init_process_group("gloo")
    dist.barrier()
    if dist.get_rank() == 1:
        signal.raise_signal(signal.SIGKILL)
    dist.barrier()
