"""Reads what this process's control groups allow. Containers, Slurm and systemd set limits on any group above it."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_OWN_GROUPS, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def memory_left() -> float:
    """Gives the bytes that the tightest limit leaves, or infinity. Cached files give way, and do not count."""
    left = math.inf
    for group in _groups("memory"):
        for limit, used in (("max", "anon"), ("high", "anon"), ("limit_in_bytes", "total_rss")):
            with suppress(OSError, ValueError, KeyError):  # the other version of cgroups, or no limit
                counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                left = min(left, int((group / f"memory.{limit}").read_text()) - int(counts[used]))
    return max(left, 0)


def memory_limit() -> float:
    """Gives the tightest limit in bytes, whatever is in use, or infinity."""
    least = math.inf
    for group in _groups("memory"):
        for limit in ("max", "high", "limit_in_bytes"):
            with suppress(OSError, ValueError):
                least = min(least, int((group / f"memory.{limit}").read_text()))
    return least


def cpu_quota() -> float:
    """Gives the cores' worth of time that the tightest limit allows, or infinity."""
    cores = math.inf
    for group in _groups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                quota, period = (int(word) for name in files for word in (group / name).read_text().split())
                cores = min(cores, quota / period) if quota > 0 else cores
    return cores


def _groups(controller: str) -> Iterator[Path]:
    """Yields the folders of the process's group and of all above it. Version 2 has one tree for all controllers."""
    paths = {"": "/", controller: "/"}
    with suppress(OSError):  # not Linux
        for line in _OWN_GROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            paths |= {name: path for name in controllers.split(",") if name in paths}
    for name, path in paths.items():
        tree, parts = _MOUNT / name, [part for part in path.split("/") if part not in ("", "..")]
        while parts and not tree.joinpath(*parts).is_dir():  # a container sees only its own branch
            del parts[0]
        yield from (tree.joinpath(*parts[:depth]) for depth in range(len(parts) + 1))
