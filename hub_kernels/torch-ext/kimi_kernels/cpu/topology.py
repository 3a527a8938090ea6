"""The cores that this process may use, by NUMA node."""

from __future__ import annotations

import os
from pathlib import Path

from ..reference.ops.host_limits import cpu_quota

_SYSTEM = Path("/sys/devices/system")


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:  # not Linux
        return ""


def _listed(text: str) -> set[int]:
    """From a list such as "0-23,48"."""
    runs = (run.split("-") for run in text.split(",") if run)
    return {core for run in runs for core in range(int(run[0]), int(run[-1]) + 1)}


def own_cores() -> tuple[list[list[int]], int]:
    """The cores of each node that has any, and how many threads to run on them.

    The ranks of a host take equal runs of its cores, unless their launcher has already bound them to a share.
    """
    present = os.cpu_count() or 1
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(present))
    lists = sorted(_SYSTEM.glob("node/node[0-9]*/cpulist"), key=lambda path: int(path.parent.name[4:]))
    node_of = {core: node for node, path in enumerate(lists) for core in _listed(_read(path))}

    def position(core: int) -> tuple[int, int, int]:  # two ranks should not share the halves of one core
        siblings = _listed(_read(_SYSTEM / "cpu" / f"cpu{core}" / "topology" / "thread_siblings_list"))
        return node_of.get(core, 0), min(siblings, default=core), core

    cores = sorted(allowed, key=position)
    rank, ranks = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if not _bound_by_launcher(allowed):
        first = rank % ranks * len(cores) // ranks
        cores = cores[first : max(first + 1, (rank % ranks + 1) * len(cores) // ranks)]
    # On a large host, a few cores are left to the threads that drive the devices. Threads beyond the quota would be
    # stopped mid-task.
    threads = max(1, int(min(len(cores) - len(cores) // 32, cpu_quota() / ranks)))
    nodes = sorted({node_of.get(core, 0) for core in cores})
    return [[core for core in cores if node_of.get(core, 0) == node] for node in nodes], threads


def _bound_by_launcher(allowed: set[int]) -> bool:
    try:
        return allowed < os.sched_getaffinity(os.getppid())
    except (AttributeError, OSError):
        return False
