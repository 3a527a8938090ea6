"""What test_ranks.py has the launcher run."""

import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist

from kimi_hf.cli.loading import open_requests
from kimi_hf.demo.pictures import MODEL_FOLDER
from kimi_hf.parallel.launcher import run_on_ranks
from kimi_hf.serving import engine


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


def serve_and_run_out_of_memory():
    def generate(**_):
        if dist.get_rank() == 1:
            raise torch.OutOfMemoryError("Tried to allocate 2 GiB")
        dist.barrier()

    dist.init_process_group("gloo")
    engine._RANKS_AGREE_WITHIN = timedelta(seconds=2)
    requests = open_requests(str(MODEL_FOLDER), "toy", 9, 0)
    model = SimpleNamespace(config=requests.config, device="cpu", generate=generate)
    (served := engine.Engine(model, None, requests.grammars, 0)).submit(*requests.completion({"prompt": "A"}))
    served.run()


def exchange_until_one_is_killed():
    dist.init_process_group("gloo")
    dist.barrier()
    if dist.get_rank() == 1:
        signal.raise_signal(signal.SIGKILL)
    dist.barrier()
