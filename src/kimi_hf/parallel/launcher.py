"""Starts a process on each of a host's devices. They talk on loopback alone, and none outlives the launcher."""

import json
import math
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import psutil
import torch
import torch.distributed as dist

_LOOPBACK = "127.0.0.1"
_TICK = 0.1  # seconds. Signals within one count once: `timeout` sends its own twice.
_GRACE = 30.0  # seconds for a rank to exit once its work has ended, or once another has left with a bad status
_CLEANING_UP = 5.0  # seconds from SIGTERM to SIGKILL. The self-check blames a kernel that a rank is killed in.
_LONGEST_REPORT = 2**20  # bytes
# Until its imports are done, Ctrl-C ends a rank without a traceback.
_PROGRAM = (
    "import importlib, signal, sys; before = signal.signal(signal.SIGINT, signal.SIG_DFL); "
    f"launcher = importlib.import_module({__name__!r}); "
    "signal.signal(signal.SIGINT, before); launcher._run_rank(int(sys.argv[1]))"
)


def check_device_count(count: int, option: str = "--devices") -> None:
    """Raises ValueError unless this host can run so many ranks. Without an accelerator, the ranks share the CPU."""
    if type(count) is not int or count < 2:
        raise ValueError(f"{option} must be 2 or more. Leave it out for one process")
    present = torch.accelerator.device_count() if torch.accelerator.is_available() else os.cpu_count() or 1
    if count > present:
        raise ValueError(f"{option} is {count}, but this host shows {present}")


def run_on_ranks(count: int, function: Callable[..., int | None], *arguments: Any) -> None:
    """Calls `function` on each rank, under torchrun's variables. Ranks must be able to import it. Only rank 0 prints.

    If one fails, the others are ended, and its error is raised as a RuntimeError. SIGINT, SIGTERM and SIGHUP are passed
    on, and the ranks then end by themselves, or at a second signal. A status other than 0 is raised as a SystemExit.
    """
    call = pickle.dumps((function, arguments))
    with ExitStack() as stack:
        signals = stack.enter_context(_catching_signals())
        store, ranks = open_store(), list[Rank]()
        stack.callback(end_all, ranks)
        for index in range(count):
            ranks.append(Rank(index, rank_environment(index, count, store.port)))
        for rank in ranks:
            rank.send(call)
        if status := _watch(ranks, signals):
            raise SystemExit(status)


def open_store() -> dist.TCPStore:
    """Opens a store on loopback. By itself a store would listen on every address. It closes the socket it is given."""
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(_LOOPBACK, port, is_master=True, master_listen_fd=listener.detach())


def rank_environment(index: int, count: int, port: int) -> dict[str, str]:
    interface = next(name for name, own in psutil.net_if_addrs().items() if any(x.address == _LOOPBACK for x in own))
    # As under torchrun. The host kernel shares the cores out itself.
    return {"OMP_NUM_THREADS": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", **os.environ} | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        **dict.fromkeys(("RANK", "LOCAL_RANK"), str(index)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(count)),
        **dict.fromkeys(("MASTER_ADDR", "HCCL_IF_IP"), _LOOPBACK),
        **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME"), interface),
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",  # or the first rank would open a store of its own
    }


@contextmanager
def _catching_signals() -> Iterator[list[int]]:
    """Yields a list that collects the signals to stop. An ignored signal stays ignored, like SIGHUP under nohup."""
    received: list[int] = []
    with ExitStack() as stack:
        in_main = threading.current_thread() is threading.main_thread()  # no other may have handlers
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if in_main else ():
            if (before := signal.getsignal(number)) is not signal.SIG_IGN:
                stack.callback(signal.signal, number, before)
                signal.signal(number, lambda number, _: received.append(number))
        yield received


class _End(NamedTuple):
    time: float  # 0 for a rank that died without a word: the others' errors follow from that
    status: int
    error: str | None = None


class Rank:
    def __init__(self, index: int, environment: dict[str, str], pipes: Sequence[int] = ()) -> None:
        self.index, self._report = index, tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM, str(self._report.fileno())],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL if index else None,
            pass_fds=[self._report.fileno(), *pipes],
            start_new_session=True,  # or Ctrl-C would reach it twice, from the terminal and from here
        )

    def send(self, call: bytes) -> None:
        assert self.process.stdin is not None
        with suppress(BrokenPipeError):  # it has died, which `end` tells
            self.process.stdin.write(call)
            self.process.stdin.flush()

    def end(self, passed_on: int | None) -> _End | None:
        """Says how the rank ended, or gives None while it runs. `passed_on` is the signal that it was sent."""
        code, report = self.process.poll(), os.pread(self._report.fileno(), _LONGEST_REPORT, 0)
        if report.endswith(b"\n"):
            end = _End(*json.loads(report))
            # After a failure it may never exit, since its process group waits for the other ranks.
            return end if end.status or code is not None else None
        if code is None:
            return None
        if -code == passed_on:
            return _End(0, 128 - code)
        cause = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"status {code}"
        hint = ". The system sends that SIGKILL when the host runs out of memory" if -code == signal.SIGKILL else ""
        return _End(0, 1, f"Rank {self.index} ended with {cause}{hint}")

    def close(self, deadline: float) -> None:
        with self._report, suppress(BrokenPipeError), self.process:  # which closes the pipe, and waits
            try:
                self.process.wait(deadline - time.monotonic())
            except subprocess.TimeoutExpired:
                os.killpg(self.process.pid, signal.SIGKILL)  # with its children, such as a data loader's workers


def end_all(ranks: list[Rank]) -> None:
    deadline = time.monotonic() + _CLEANING_UP
    for rank in ranks:
        rank.process.terminate()
    for rank in ranks:
        rank.close(deadline)


def _watch(ranks: list[Rank], signals: list[int]) -> int:
    """Waits for the ranks, and returns their status."""
    passed_on, deadline = None, math.inf
    while True:
        time.sleep(_TICK)
        if passed_on is not None:
            if again := [number for number in signals if number != signal.SIGHUP]:  # a hang-up may come twice
                return 128 + again[0]
        elif signals:
            passed_on, signals[:] = signals[0], []
            for rank in ranks:
                rank.process.send_signal(passed_on)
        ends = {rank.index: end for rank in ranks if (end := rank.end(passed_on)) is not None}
        if failures := sorted(end for end in ends.values() if end.error):
            raise RuntimeError(failures[0].error)
        left = next((index for index, end in ends.items() if end.status), None)
        if len(ends) == len(ranks):
            for rank in ranks:
                with suppress(subprocess.TimeoutExpired):
                    rank.process.wait(_GRACE)
            return 0 if left is None else ends[left].status
        if left is not None and passed_on is None:
            deadline = min(deadline, time.monotonic() + _GRACE)
            if time.monotonic() > deadline:
                raise RuntimeError(f"Rank {left} ended with status {ends[left].status}, and the others did not")


def _run_rank(report: int) -> None:
    """Runs a rank's process from start to end, and writes how it ended to the file `report`."""
    index, status, error = int(os.environ["LOCAL_RANK"]), 1, None
    try:
        try:
            function, arguments = pickle.load(sys.stdin.buffer)  # a pipe from the launcher
            threading.Thread(target=_die_with_launcher, args=[os.dup(0)], daemon=True).start()
            sys.stdin = open(os.devnull)  # noqa: SIM115
            if index:  # Python's alone: what a driver says of a crash still shows
                sys.stderr = open(os.devnull, "w")  # noqa: SIM115
            if torch.accelerator.is_available():
                torch.accelerator.set_device_index(index)
            status = function(*arguments) or 0
            if dist.is_initialized():
                dist.destroy_process_group()
        except SystemExit as end:
            named = str(end) if str(end).startswith(f"Rank {index} ") else f"Rank {index}: {end}"
            status, error = (1, named) if isinstance(end.code, str) else (end.code or 0, None)
        except Exception as problem:
            status, error = 1, f"Rank {index}: {type(problem).__name__}: {problem}"
            if sys.flags.dev_mode:
                traceback.print_exc(file=sys.__stderr__)
    except KeyboardInterrupt:  # it may come only after the error of a collective that another rank has left
        status, error = 128 + signal.SIGINT, None
    with suppress(OSError):
        sys.stdout.flush()
    os.write(report, json.dumps(_End(time.time(), status, error and error[: _LONGEST_REPORT // 16])).encode() + b"\n")
    sys.exit(status)


def _die_with_launcher(pipe: int) -> None:
    os.read(pipe, 1)  # which returns when the launcher's end is closed
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_CLEANING_UP)
    os.killpg(0, signal.SIGKILL)
