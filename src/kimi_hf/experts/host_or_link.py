"""Divides a call's cold experts between the host's cores and the link, so that both finish at about the same time.

The rates are fixed, and never measured: the two round differently, and results must not depend on timing.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import numpy as np
import torch

from .expert_spec import expert_bytes
from .host_products import HostProducts
from .hot_experts import HotExperts

# Seconds for a thread to take a byte of an expert: once, and again for each row. x86's were measured on cores with
# two threads each. NEON's follow from its loop's instructions, two to a cycle at 2.6 GHz.
_THREAD_SECONDS = {"avx512": (0.11e-9, 0.046e-9), "avx2": (0.22e-9, 0.1e-9), "neon": (0.23e-9, 0.13e-9)}
_THREAD_COPY_SECONDS = 0.45e-9  # the same for a copy into a pinned buffer
_MOST_HOST_BANDWIDTH = 400e9
_LINK_DELAY = 0.45e-3  # the launches around a wave, and its product
NPU_LINK_BANDWIDTH = 23e9


@dataclass(frozen=True)
class Rates:
    instruction_set: str
    threads: int
    link_bandwidth: float
    host_bandwidth: float = _MOST_HOST_BANDWIDTH

    @classmethod
    @cache
    def of(cls, cores: Any, device: torch.device) -> Self:
        link = NPU_LINK_BANDWIDTH
        if device.type == "cuda":  # PCIe 5 came with Hopper
            link = 50e9 if torch.cuda.get_device_capability(device) >= (9, 0) else 25e9
        return cls(cores.instruction_set, cores.threads, link)

    def seconds(self, rows: np.ndarray, each: int, pinned: bool) -> np.ndarray:
        """For experts of `each` bytes, by rising `rows`: the time if the host takes the first 0, 1, ... or all."""
        once, by_row = _THREAD_SECONDS[self.instruction_set]
        multiplying = each * np.maximum((once + by_row * rows) / self.threads, 1 / self.host_bandwidth)
        staging = 0 if pinned else each * max(_THREAD_COPY_SECONDS / self.threads, 3 / self.host_bandwidth)
        sent = np.arange(len(rows), -1, -1)
        host = np.append(0, multiplying.cumsum()) + sent * staging
        return np.maximum(host, sent * (each / self.link_bandwidth) + (sent > 0) * _LINK_DELAY)

    def for_host(self, rows: np.ndarray, each: int, pinned: bool) -> int:
        """How many of the experts the host takes."""
        return len(rows) if len(rows) < 2 else int(self.seconds(rows, each, pinned).argmin())


def for_host(hot: HotExperts, host: HostProducts | None, rows: np.ndarray, experts: list[int]) -> int:
    """How many of these cold experts, which come by rising `rows`, the host takes."""
    if host is None or not experts or hot.room.device.type == "cpu":
        return 0 if host is None else len(experts)
    rates = Rates.of(host.cores, hot.room.device)
    return rates.for_host(rows, expert_bytes(hot.like), hot.store.is_pinned(experts[-1]))
