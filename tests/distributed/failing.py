"""Ranks that run out of memory or die, under torchrun on loopback.

`python -m tests.distributed.failing FOLDER` starts a launch for each scenario. All are forks, to share the imports.
"""

import multiprocessing
import os
import signal
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from threading import Event, Thread
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed import run as torchrun

from kimi_hf.formats.stored_tensors import StoredStack
from tests.ascend.stand_in_graphs import Graph, graphs_on_cpu
from tests.distributed.scenarios import load
from tests.support import random_ids

PLACES = ("load", "prompt", "step")
ALONE = (*PLACES, "step in a thread", "prompt under FSDP", "first replay")


def fill_the_device(*_):
    raise torch.OutOfMemoryError("NPU out of memory. Tried to allocate 2.00 GiB")


def fill_the_host():
    torch.empty(1 << 60, dtype=torch.uint8)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def loaded(folder, place=""):
    return load(folder / "model", {"fsdp_size": 2} if "FSDP" in place else {"tp_size": 2})


def generate(model):
    return model.generate(random_ids(2, 5), max_new_tokens=4).tolist()


def upset(folder, place, fault, model=None):
    """Loads and generates, with the `fault`, if there is one, in that place."""
    with ExitStack() as stack:
        if fault and place in ("load", "first replay"):
            method = (StoredStack, "read_expert") if place == "load" else (Graph, "replay")
            stack.enter_context(patch.object(*method, fault))
        model, passes = model or loaded(folder, place), iter(range(4))

        def hook(*_):
            if next(passes) == (0 if "prompt" in place else 2):
                fault()

        if fault and place.startswith(("prompt", "step")):
            stack.enter_context(model.get_decoder().layers[2].block_sparse_moe.register_forward_pre_hook(hook))
        if "thread" not in place:
            return generate(model)
        Thread(target=generate, args=[model], daemon=True).start()
        return Event().wait()  # as for a streamer's next token


def on_all_ranks(folder):
    """The program catches each error, and goes on."""
    models = {place: loaded(folder, place) for place in ("prompt", "prompt under FSDP")}
    for place in (*PLACES, "prompt under FSDP"):
        model = models.get(place, models["prompt"])
        before = generate(model)
        try:
            upset(folder, place, fill_the_device, None if place == "load" else model)
        except torch.OutOfMemoryError as error:
            line = f"{place}: {error!r}, and then {'the same' if generate(model) == before else 'another'} reply\n"
            os.write(sys.stdout.fileno(), line.encode())  # at once, since the ranks share the file
    dist.destroy_process_group()


def rank(folder, name):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a fork inherits the launcher's handler
    second = os.environ["RANK"] == "1"
    with graphs_on_cpu():
        if name == "all":
            on_all_ranks(folder)
        elif name == "death":
            upset(folder, "step", second and die)
        else:
            upset(folder, name, second and (fill_the_host if name == "prompt" else fill_the_device))


def launch(folder, name):
    """Writes all that the launcher and its ranks print to the file `name`."""
    with open(folder / name, "w") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    loopback = "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"
    options = "--nproc-per-node", "2", "--rdzv-id", name, "--start-method", "fork", "--run-path"
    torchrun.main([*loopback, *options, __file__, str(folder), name])


def launch_all(folder):
    """Prints each launcher's status. One that hangs is stopped, with its ranks."""
    start = partial(multiprocessing.get_context("fork").Process, target=launch)
    launchers = {name: start(args=(folder, name)) for name in ("all", "death", *ALONE)}
    for launcher in launchers.values():
        launcher.start()
    for name, launcher in launchers.items():
        launcher.join(180)
        print(f"{name}: {'hangs' if launcher.is_alive() else launcher.exitcode}")
        launcher.terminate()


if __name__ == "__main__":
    (rank if sys.argv[2:] else launch_all)(Path(sys.argv[1]), *sys.argv[2:])
