"""Starts a process on each of a host's devices, with torch's launcher."""

import logging
import os
import uuid
from collections.abc import Callable
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher import LaunchConfig, elastic_launch


def check_device_count(count: int) -> None:
    """Without an accelerator, the ranks share the CPU."""
    if count < 2:
        raise ValueError("--devices must be 2 or more. Leave it out for one process")
    present = torch.accelerator.device_count() if torch.accelerator.is_available() else os.cpu_count() or 1
    if count > present:
        raise ValueError(f"--devices is {count}, but this host shows {present}")


def run_on_ranks(count: int, function: Callable[..., None], *arguments: Any) -> None:
    """Only the first rank prints. If one fails, the others are stopped, and its error is raised here."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # as under torchrun; the host kernel shares the cores out itself
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=count,
        run_id=uuid.uuid4().hex,
        rdzv_backend="c10d",
        rdzv_endpoint="localhost:0",
        local_addr="localhost",
        max_restarts=0,
    )
    try:
        # In a tuple, since the launcher would expand `$` in an argument that is a string.
        elastic_launch(config, _rank)(function, arguments)
    except SignalException as signal:
        raise KeyboardInterrupt from signal
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if isinstance(failure.message, dict):
            raise RuntimeError(f"Rank {rank}: {failure.message['message']}") from error
        hint = ". The system sends that when the host runs out of memory" if failure.signal_name() == "SIGKILL" else ""
        raise RuntimeError(f"Rank {rank} ended with {failure.exitcode} ({failure.signal_name()}){hint}") from error


def _rank(function: Callable[..., None], arguments: tuple[Any, ...]) -> None:
    rank = int(os.environ["LOCAL_RANK"])
    if torch.accelerator.is_available():
        torch.accelerator.set_device_index(rank)
    with ExitStack() as stack:
        if rank:
            nowhere = stack.enter_context(open(os.devnull, "w"))
            stack.enter_context(redirect_stdout(nowhere))
            stack.enter_context(redirect_stderr(nowhere))
        function(*arguments)
    dist.destroy_process_group()
