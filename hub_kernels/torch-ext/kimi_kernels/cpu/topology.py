"""The cores that this process may use, by NUMA node."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from ..reference.ops.host_limits import cpu_quota
from .devices import pci_addresses

_SYS = Path("/sys")


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:  # not Linux
        return ""


def _listed(text: str) -> set[int]:
    """Gives the cores in a list such as "0-23,48"."""
    runs = (run.split("-") for run in text.split(",") if run)
    return {core for run in runs for core in range(int(run[0]), int(run[-1]) + 1)}


def huge_page_size() -> int:
    """Gives the bytes of a transparent huge page, or 0 if there are none. Some ARM kernels have 512 MiB."""
    return int(_read(_SYS / "kernel/mm/transparent_hugepage/hpage_pmd_size") or 0)


def own_cores() -> tuple[list[list[int]], int]:
    """Gives the cores of each node that has any, and how many threads to run on them.

    The ranks of a host take equal shares of its cores, each as near to its device as the others leave room for, unless
    their launcher has already bound them to a share.
    """
    present = os.cpu_count() or 1
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(present))
    folders = {int(path.name[4:]): path for path in _SYS.glob("devices/system/node/node[0-9]*")}
    node_of = {core: node for node, path in folders.items() for core in _listed(_read(path / "cpulist"))}

    def position(core: int) -> tuple[int, int, int]:  # two ranks should not share the halves of one core
        siblings = _listed(_read(_SYS / f"devices/system/cpu/cpu{core}/topology/thread_siblings_list"))
        return node_of.get(core, 0), min(siblings, default=core), core

    cores = sorted(allowed, key=position)
    rank, ranks = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if ranks > 1 and not _bound_by_launcher(allowed):
        shares = _shares({core: node_of.get(core, 0) for core in cores}, _distances(folders, ranks))
        cores = shares[rank % ranks] or [cores[rank % ranks * len(cores) // ranks]]
    # On a large host, a few cores are left to the threads that drive the devices. Threads beyond the quota would be
    # stopped mid-task.
    threads = max(1, int(min(len(cores) - len(cores) // 32, cpu_quota() / ranks)))
    nodes = sorted({node_of.get(core, 0) for core in cores})
    return [[core for core in cores if node_of.get(core, 0) == node] for node in nodes], threads


def _distances(folders: dict[int, Path], ranks: int) -> list[dict[int, int]]:
    """Gives each node's distance from each rank's device. All tables are empty unless every device names its node."""
    addresses = pci_addresses(ranks) if len(folders) > 1 else []
    near = [int(_read(_SYS / "bus/pci/devices" / address / "numa_node") or -1) for address in addresses]
    if not near or not folders.keys() >= set(near):
        return [{}] * ranks
    return [dict(zip(sorted(folders), map(int, _read(folders[node] / "distance").split()))) for node in near]


def _shares(node_of: dict[int, int], distances: Sequence[dict[int, int]]) -> list[list[int]]:
    """Deals the cores to the ranks, nearest first. Every rank works out the same answer.

    Half of the nodes of an Ascend host may have no device. Their cores and memory are needed all the same.
    """
    ranks, free = (
        len(distances),
        {node: [core for core in node_of if node_of[core] == node] for node in node_of.values()},
    )
    shares: list[list[int]] = [[] for _ in distances]
    for _, rank, node in sorted((far.get(node, 0), rank, node) for rank, far in enumerate(distances) for node in free):
        wanted = (rank + 1) * len(node_of) // ranks - rank * len(node_of) // ranks - len(shares[rank])
        shares[rank] += free[node][:wanted]
        del free[node][:wanted]
    return shares


def _bound_by_launcher(allowed: set[int]) -> bool:
    try:
        return allowed < os.sched_getaffinity(os.getppid())
    except (AttributeError, OSError):
        return False
