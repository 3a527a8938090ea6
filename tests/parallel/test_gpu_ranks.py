"""Two NCCL ranks on one GPU against one process. They take turns on it, so this shows nothing about speed.

As a program, this file is one of the ranks.
"""

import faulthandler
import os
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.distributed import captured
from tests.distributed.captured import CASES
from tests.support import ROOT

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("ranks")]  # they share runs that take a minute

DEVICE, BACKEND = "cuda", "nccl"
SECONDS = 100  # after which a rank prints where it is, and exits


def run_rank(folder, rank):
    """Each case's result is written at once, so that a later one's hang or crash does not lose it."""
    faulthandler.enable()
    faulthandler.dump_traceback_later(SECONDS, exit=True)
    dist.init_process_group(BACKEND, (folder / "store").as_uri(), rank=rank, world_size=2)
    model = None
    for name, case in CASES.items():
        print(f"rank {rank}: {name}", flush=True)
        try:
            model, result = captured.on_ranks(folder, case)
        except Exception:
            print(result := traceback.format_exc(), flush=True)
        torch.save(result, folder / f"{name} {rank}.pt")
    dist.destroy_process_group()  # while the last model has its graphs, as at the end of a user's script
    return model


def start_rank(folder, rank):
    environment = {"RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "2"}
    environment |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    environment |= {"OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    environment["NCCL_HOSTID"] = f"rank{rank}"  # NCCL refuses two ranks on one GPU of one host
    with open(folder / f"{rank}.log", "w") as log:
        command = [sys.executable, "-m", "tests.parallel.test_gpu_ranks", folder]
        return subprocess.Popen(command, cwd=ROOT, env=os.environ | environment, stdout=log, stderr=log)


def status_of(rank):
    """Its own time-out ends with its interpreter, and a library may hang after that."""
    try:
        return rank.wait(SECONDS + 30)
    except subprocess.TimeoutExpired:
        rank.kill()
        return "hangs"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    captured.write_checkpoints(folder := tmp_path_factory.mktemp("ranks"))
    return folder


@pytest.fixture(scope="module")
def statuses(folder):
    return [status_of(rank) for rank in [start_rank(folder, rank) for rank in range(2)]]


@pytest.mark.parametrize("name", CASES)
def test_ranks_give_one_processs_reply_with_collectives_and_cold_experts_in_the_graph(folder, statuses, name):
    files = [folder / f"{name} {rank}.pt" for rank in range(2)]
    assert all(map(Path.exists, files)), "the ranks did not get this far: see the test of their exit"
    results, expected = [torch.load(file) for file in files], captured.alone(folder, CASES[name], DEVICE)
    for actual in results:
        assert not isinstance(actual, str), actual
        print({key: value for key, value in actual.items() if not torch.is_tensor(value)})
    for actual in results:
        captured.assert_captured(CASES[name], actual, expected)


def test_the_ranks_exit_cleanly(folder, statuses):
    logs = "\n".join((folder / f"{rank}.log").read_text()[-5000:] for rank in range(2))
    assert statuses == [0, 0], logs
    assert "Exception ignored" not in logs, logs


if __name__ == "__main__":
    kept = run_rank(Path(sys.argv[1]), int(os.environ["RANK"]))
