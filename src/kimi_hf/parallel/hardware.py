"""The rates behind the estimates: a profile for each kind of host, and what our kernels reach on its devices."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, Self

import torch

from ..experts.host_products import LINKS, Rates, kind_of
from ..experts.link import can_pin
from ..experts.route_checks import calls_back, gathering_kernel
from ..experts.runtimes import runtime_of
from ..experts.store import HostBlock
from ..ops.host_kernel import require_host_kernel


class KernelRates(NamedTuple):
    dense_bandwidth: float  # the share of the memory's rate that dense products reach
    expert_bandwidth: float  # the same for routed experts
    dense_flops: float  # the share of the device's products that a prompt reaches, with its convolutions and KDA
    expert_flops: float
    launch: float  # seconds for each kernel in a graph, beyond its bytes and products
    small_kernels: float  # seconds in a layer of a step, for the residual mixtures and the router's choice
    step_python: float  # seconds between two steps, in which the device waits for `generate`
    prompt_layer: float  # seconds for which Python launches a layer outside a graph
    training_layer: float  # the same for a checkpointed LoRA step
    # Weights a second, where vector cores unpack MXFP4 and INT4: for each of a step's choices, and once for a prompt.
    step_weights: float = math.inf
    prompt_weights: float = math.inf


# From the benchmarks on an H100.
HOPPER_KERNELS = KernelRates(
    dense_bandwidth=1.0,
    expert_bandwidth=0.85,
    dense_flops=0.85,
    expert_flops=0.6,
    launch=3e-6,
    small_kernels=13e-6,
    step_python=2.7e-3,
    prompt_layer=3e-3,
    training_layer=40e-3,
)
# None is measured. The small kernels and the weights follow from counted instructions, on an A2's 40 vector cores and
# an A3's 48. The shares and a launch are Hopper's, and Python is taken to be half as fast.
A2_KERNELS = HOPPER_KERNELS._replace(
    small_kernels=30e-6,
    step_python=5.4e-3,
    prompt_layer=6e-3,
    training_layer=80e-3,
    step_weights=520e9,
    prompt_weights=370e9,
)
A3_KERNELS = A2_KERNELS._replace(step_weights=620e9, prompt_weights=450e9)


@dataclass(frozen=True)
class Hardware:
    """A host, in bytes or operations a second. The defaults are an A2's."""

    device_bandwidth: float = 1.4e12  # of a copy within a device, reads and writes together
    device_flops: float = 280e12  # of a large bfloat16 product
    link_bandwidth: float = LINKS["a2"][0]  # of a copy from pinned host memory to one device
    host_bandwidth: float = 442e9  # of all cores, reading
    peer_bandwidth: float = 100e9  # from a device to the others
    cores: int = 192
    instruction_set: str = "neon"
    collective: float = 30e-6  # seconds for a small one, in a graph
    mesh: int = 8  # devices that reach each other directly. More are joined by PCIe.
    disk_bandwidth: float = 3e9
    pins: bool = True  # whether a device can read the host's experts where they lie
    calls_back: bool = True  # whether a graph can have the host's cores multiply them
    kind: str = "a2"  # the key in `LINKS` and `PROFILES`

    @property
    def kernels(self) -> KernelRates:
        return {"a2": A2_KERNELS, "a3": A3_KERNELS}.get(self.kind, HOPPER_KERNELS)

    def rates_of_a_rank(self, ranks: int) -> Rates:
        """Gives one rank's rates. The ranks share the host's cores and the bandwidth of its memory."""
        copied, read = LINKS[self.kind]
        host, link = self.host_bandwidth / ranks, self.link_bandwidth
        return Rates(self.instruction_set, max(1, self.cores // ranks), min(link, host), link * read / copied, host)

    def collective_seconds(self, sent: float, ranks: int) -> float:
        """Gives the seconds of a collective in which each rank sends about `sent` bytes.

        Between two meshes, a device carries its share of those bytes over PCIe.
        """
        seconds = self.collective + sent * (1 - 1 / ranks) / self.peer_bandwidth
        if ranks > self.mesh:
            seconds += self.collective + sent / 2 / self.mesh / self.link_bandwidth
        return seconds

    def all_to_all_seconds(self, sent: float, ranks: int) -> float:
        """Gives the seconds of an all-to-all.

        No byte goes to two receivers, so all bytes for another mesh cross the sender's own PCIe link.
        """
        crossing = sent * max(0, 1 - self.mesh / ranks)
        return self.collective_seconds(sent - crossing, ranks) + crossing / self.link_bandwidth

    def measured(self, size: int = 2**30) -> Self:
        """Times this machine's first accelerator and its cores, on tensors of `size` bytes. It takes a few seconds.

        The disk's rate stays as it is, and what cannot be timed comes from the device's profile.
        """
        if (accelerator := torch.accelerator.current_accelerator(check_available=True)) is None:
            raise ValueError("There is no accelerator here to measure. Give --profile or the bandwidths instead")
        device, cores, side = torch.device(accelerator.type, 0), require_host_kernel().cores, math.isqrt(size // 16)
        source = torch.randn(size // 2, device=device, dtype=torch.bfloat16)
        target, (a, b) = torch.empty_like(source), source[: 2 * side**2].view(2, side, side)
        pinned = torch.zeros_like(source, device="cpu", pin_memory=can_pin(device))
        blocks = [HostBlock(size) for _ in range(4)]  # far larger than any cache
        cores.copy((block.memory, pinned.view(torch.uint8)) for block in blocks)

        maps = runtime_of(device) is not None
        found: dict[str, Any] = {
            "device_bandwidth": 2 * size / _seconds(lambda: target.copy_(source), 20),
            "device_flops": 2 * side**3 / _seconds(lambda: a @ b.T, 30),  # long enough to meet the power limit
            "link_bandwidth": size / _seconds(lambda: target.copy_(pinned, non_blocking=True), 2),
            "host_bandwidth": 4 * size / _seconds(lambda: cores.copy((None, block.memory) for block in blocks), 2),
            "disk_bandwidth": self.disk_bandwidth,
            "cores": cores.threads,
            "instruction_set": cores.instruction_set,
            "pins": maps and gathering_kernel(device) is not None,
            "calls_back": maps and calls_back(device),
        }
        if torch.accelerator.device_count() > 1:
            peer = torch.empty_like(source, device=torch.device(device.type, 1))
            found["peer_bandwidth"] = size / _seconds(lambda: peer.copy_(source), 2)
        return replace(self, **asdict(PROFILES[kind_of(device)]) | found)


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


# An A3 is given an A2's memories and products. docs/plan.md says which figures are assumed.
PROFILES = {
    "a2": Hardware(),
    "a3": Hardware(1.4e12, 280e12, LINKS["a3"][0], 442e9, 196e9, 320, "neon", 22e-6, mesh=16, kind="a3"),
    "hopper": Hardware(3e12, 730e12, LINKS["hopper"][0], 400e9, 370e9, 192, "avx512", 15e-6, kind="hopper"),
    "ampere": Hardware(1.7e12, 260e12, LINKS["ampere"][0], 300e9, 230e9, 192, "avx2", 15e-6, kind="ampere"),
}
HOST_NAMES = {"a2": "an Ascend A2", "a3": "an Ascend A3", "hopper": "a Hopper", "ampere": "an Ampere"}


def first_device() -> torch.device | None:
    """Gives this machine's first GPU or NPU, or None if it has neither."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return torch.device(accelerator.type, 0) if accelerator and accelerator.type in ("cuda", "npu") else None


def profile_for(devices: int) -> Hardware:
    """Gives the profile of this machine's device. Without one it takes an A2, or for more than 8 `devices` an A3."""
    if (device := first_device()) is not None:
        return PROFILES[kind_of(device)]
    return PROFILES["a2" if devices <= PROFILES["a2"].mesh else "a3"]
