"""Limits in mock trees of control groups, and a damaged kernel in the cache."""

import math
import os
import subprocess
import sys

import pytest

from kimi_hf.ops.kernel_loader import cache_folder, load_host_build
from kimi_hf.parallel.memory import available_on_host

JOB = "system.slice/slurmstepd.scope/job_7"
USED = {"memory.stat": "anon 1000\nfile 900000\n"}
UNLIMITED = {"memory.max": "max", "memory.high": "max", "cpu.max": "max 100000"} | USED
LIMITED = UNLIMITED | {"memory.max": "51000", "cpu.max": "300000 100000"}
FIRST_MEMORY = {"memory.limit_in_bytes": "51000", "memory.stat": "rss 10\ntotal_rss 1000\n"}
FIRST_CPU = {"cpu.cfs_quota_us": "300000", "cpu.cfs_period_us": "100000"}
TREES = {
    "own group": (f"0::/{JOB}", {JOB: LIMITED}),
    "a group above": (f"0::/{JOB}/step_0/user", {JOB: LIMITED, f"{JOB}/step_0/user": UNLIMITED}),
    "the tighter": ("0::/a/b", {"a": LIMITED, "a/b": LIMITED | {"memory.max": "99000", "cpu.max": "800000 100000"}}),
    "throttled": ("0::/a:b", {"a:b": LIMITED | {"memory.max": "max", "memory.high": "51000"}}),
    "a container": ("0::/docker/1f", {".": LIMITED}),
    "within a container": ("0::/docker/1f/job", {".": UNLIMITED, "job": LIMITED}),
    "version 1": (
        "5:memory:/slurm/job_7/step_0\n3:cpu,cpuacct:/job\n2:cpuset:/other\n0::/",
        {
            "memory/slurm/job_7": FIRST_MEMORY,
            "memory/slurm/job_7/step_0": FIRST_MEMORY | {"memory.limit_in_bytes": str(2**63 - 4096)},
            "cpu": FIRST_CPU | {"cpu.cfs_quota_us": "-1"},
            "cpu/job": FIRST_CPU,
        },
    ),
}


@pytest.fixture
def mock_tree(tmp_path, monkeypatch):
    """Returns the kernels' topology, on a host of 16 cores."""

    def write(own, groups):
        (tmp_path / "own").write_text(own + "\n")
        for group, files in groups.items():
            (tmp_path / "fs" / group).mkdir(parents=True, exist_ok=True)
            for name, text in files.items():
                (tmp_path / "fs" / group / name).write_text(text)
        topology = load_host_build().cpu.topology
        for module in (sys.modules["kimi_hf.ops.host_limits"], sys.modules[topology.cpu_quota.__module__]):
            monkeypatch.setattr(module, "_OWN_GROUPS", tmp_path / "own")
            monkeypatch.setattr(module, "_MOUNT", tmp_path / "fs")
        monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(16)))
        return topology

    return write


@pytest.mark.parametrize("name", TREES)
def test_a_limit_is_found(mock_tree, name):
    topology = mock_tree(*TREES[name])
    assert (available_on_host(), topology.own_cores()[1]) == (50_000, 3)


def test_another_groups_limit_does_not_count(mock_tree):
    topology = mock_tree("0::/mine", {"mine": UNLIMITED, "theirs": LIMITED})
    assert available_on_host() > 10**6
    assert (topology.cpu_quota(), topology.own_cores()[1]) == (math.inf, 16)


@pytest.mark.parametrize("damage", [lambda x: x[: len(x) // 2], lambda x: x[:4096].ljust(len(x), b"\0")])
def test_a_damaged_kernel_in_the_cache_is_built_again(tmp_path, damage):
    library = load_host_build().cpu.library
    whole = library.compiled(cache_folder() / "host", library.instruction_set())
    (tmp_path / whole.name).write_bytes(damage(whole.read_bytes()))
    rebuilt = library.compiled(tmp_path, library.instruction_set())
    script = "import ctypes, sys; assert ctypes.CDLL(sys.argv[1]).thread_count() == 1"
    assert subprocess.run([sys.executable, "-c", script, rebuilt]).returncode == 0
