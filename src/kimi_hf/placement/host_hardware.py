"""The rates that decide how fast a host runs the model: published ones for Ascend, or this machine's."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from ..experts.expert_link import can_pin
from ..experts.expert_store import HostMemory
from ..experts.host_or_link import NPU_LINK_BANDWIDTH
from ..ops.host_kernel import require_host_kernel


@dataclass(frozen=True)
class Hardware:
    """Bytes or operations a second. The defaults stand for a 910B host."""

    device_bandwidth: float = 1.4e12  # of a copy within a device, reads and writes together
    device_flops: float = 280e12  # of a large bfloat16 product
    link_bandwidth: float = NPU_LINK_BANDWIDTH  # from pinned host memory to one device
    host_bandwidth: float = 442e9  # of all cores, reading
    peer_bandwidth: float = 100e9  # from a device to the others
    disk_bandwidth: float = 3e9
    cores: int = 192
    instruction_set: str = "neon"
    pins: bool = False  # whether long prompts copy experts from where they lie, with no staging

    def measured(self) -> Self:
        """With this machine's first accelerator and its cores. The disk stays as it is. It takes a few seconds."""
        if (accelerator := torch.accelerator.current_accelerator(check_available=True)) is None:
            raise ValueError("There is no accelerator here to measure. Give the bandwidths instead")
        device, cores = torch.device(accelerator.type, 0), require_host_kernel().cores
        source = torch.randn(2**29, device=device, dtype=torch.bfloat16)
        target, (a, b) = torch.empty_like(source), source[: 2 * 8192**2].view(2, 8192, 8192)
        pinned = torch.zeros_like(source, device="cpu", pin_memory=can_pin(device))
        like = {"": torch.empty(1, 2**30, dtype=torch.uint8, device="meta")}
        rooms = [room.entry[""] for room in HostMemory(2**32).take(like, range(4))]  # far larger than any cache
        cores.copy((room, pinned.view(torch.uint8)) for room in rooms)

        rates: dict[str, Any] = {
            "device_bandwidth": 2 * source.nbytes / _seconds(lambda: target.copy_(source), 20),
            "device_flops": 2 * 8192**3 / _seconds(lambda: a @ b.T, 30),  # long enough to meet the power limit
            "link_bandwidth": source.nbytes / _seconds(lambda: target.copy_(pinned, non_blocking=True), 2),
            "host_bandwidth": 2**32 / _seconds(lambda: cores.copy((None, room) for room in rooms), 2),
        }
        if torch.accelerator.device_count() > 1:
            peer = torch.empty_like(source, device=torch.device(device.type, 1))
            rates["peer_bandwidth"] = source.nbytes / _seconds(lambda: peer.copy_(source), 2)
        facts = {"cores": cores.threads, "instruction_set": cores.instruction_set, "pins": device.type == "cuda"}
        return replace(self, **rates, **facts)


def _seconds(call: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(6):
        torch.accelerator.synchronize(0)
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        torch.accelerator.synchronize(0)
        times.append((time.perf_counter() - start) / repeats)
    return statistics.median(times[1:])
