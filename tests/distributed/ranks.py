"""Runs many scenarios in one group of gloo processes on loopback. They are forked, so the imports are paid for once."""

import faulthandler
import multiprocessing
import os
import runpy
import subprocess
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.device_mesh

from tests.support import ROOT


def run_on_ranks(scenarios, sizes, folder):
    """`scenarios(size, folder)`, a top-level function, yields (name, call). Returns {size: {name: a result a rank}}.

    A call that raises has its traceback as its result.
    """
    arguments = scenarios.__code__.co_filename, scenarios.__name__, tuple(sizes), str(folder)
    environment = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    environment |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}  # TRL reports each trainer to the Hub
    command = [sys.executable, "-c", f"from tests.distributed.ranks import _serve; _serve(*{arguments!r})"]
    process = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return _results(sizes, folder)


def _results(sizes, folder):
    results = {size: [torch.load(Path(folder, f"{size}-{rank}.pt")) for rank in range(size)] for size in sizes}
    return {size: {name: [own[name] for own in ranks] for name in ranks[0]} for size, ranks in results.items()}


def _serve(file, name, sizes, folder):
    fork_ranks(runpy.run_path(file)[name], sizes, Path(folder))


def fork_ranks(scenarios, sizes, folder, backend="gloo"):
    """As `run_on_ranks`, from a process that has started no threads."""
    fork, ranks = multiprocessing.get_context("fork"), [(rank, size) for size in sizes for rank in range(size)]
    processes = [fork.Process(target=_rank, args=(scenarios, *rank, folder, backend)) for rank in ranks]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert not any(process.exitcode for process in processes)
    return _results(sizes, folder)


def checked(results):
    """One scenario's results on each rank, unless it raised on any."""
    for result in results:
        assert not isinstance(result, str), result
    return results


def _reuse_groups():
    """Each load would start several more groups, and each group has threads that never end."""
    groups = {}

    def new_group(ranks, **options):
        if (key := tuple(ranks)) not in groups:
            groups[key] = dist.new_group(ranks, **options)
        return groups[key]

    dist.device_mesh.new_group = new_group


def _rank(scenarios, rank, size, folder, backend):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    os.environ.update(LOCAL_WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1")  # as under torchrun; accelerate asks
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    store = dist.FileStore(str(folder / f"store-{size}"), size)
    if backend != "gloo":
        torch.accelerator.set_device_index(rank)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timedelta(minutes=5))
    _reuse_groups()
    results = {}
    for name, call in scenarios(size, folder):
        faulthandler.dump_traceback_later(120, exit=True)  # ends a rank whose peers will never answer
        try:
            results[name] = call()
        except (Exception, SystemExit):
            results[name] = traceback.format_exc()
            print(f"{name}, rank {rank} of {size}: {results[name]}", flush=True)
    torch.save(results, folder / f"{size}-{rank}.pt")
    dist.barrier()
