"""Timing, floors and errors, on whichever accelerator torch has."""

import gc
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import torch
from torch import Tensor
from torch.profiler import DeviceType, profile, supported_activities

from kimi_hf.parallel.hardware import Hardware

FLOAT32_TOLERANCE = 2e-5
ROUNDS = 15


def device() -> torch.device:
    if not torch.accelerator.is_available():
        raise SystemExit("The benchmark needs a GPU or an NPU.")
    return torch.device(torch.accelerator.current_accelerator().type, torch.accelerator.current_device_index())


def backend():
    """Gives `torch.cuda` or `torch.npu`."""
    return torch.get_device_module(device())


def mark():
    event = backend().Event(enable_timing=True)
    event.record()
    return event


def median_gap(marks: Sequence) -> float:
    backend().synchronize()
    return statistics.median(before.elapsed_time(after) for before, after in pairwise(marks))


def milliseconds(calls: Sequence[Callable[[], object]], rounds: int = ROUNDS) -> float:
    """Gives the median time of a call, launches included. A round makes each call once, so their inputs take turns."""
    marks = []
    for _ in range(rounds + 3):
        for call in calls:
            call()
        marks.append(mark())
    return median_gap(marks[2:]) / len(calls)


def peak_gigabytes(call: Callable[[], object]) -> float:
    """Gives the most device memory that `call` holds, beyond what was held before it."""
    backend().reset_peak_memory_stats()
    before = backend().memory_allocated()
    call()
    return (backend().max_memory_allocated() - before) / 1e9


def kernel_times(call) -> dict[str, tuple[int, float]]:
    """Gives the launches and milliseconds of each device kernel, slowest first."""
    with profile(activities=supported_activities()) as profiler:
        call()
        backend().synchronize()
    kernels = [event for event in profiler.key_averages() if event.device_type != DeviceType.CPU]
    kernels.sort(key=lambda event: -event.device_time_total)
    return {event.key: (event.count, event.device_time_total / 1e3) for event in kernels}


def release_memory() -> None:
    torch.compiler.reset()
    gc.collect()
    backend().empty_cache()


def error(actual: Tensor, exact: Tensor) -> float:
    return float((actual.float() - exact).norm() / exact.norm())


def median_error(actual: Tensor, exact: Tensor) -> float:
    """Gives the median token's error. Routing flips on near ties, and the few tokens it hits would swamp the rest."""
    return float(((actual.float() - exact).norm(dim=1) / exact.norm(dim=1)).median())


@dataclass(frozen=True)
class Ceilings(Hardware):
    def floor(self, moved: float = 0, operations: float = 0) -> float:
        return 1e3 * max(moved / self.device_bandwidth, operations / self.device_flops)

    def memory_floor(self, on_device: float, on_host: float) -> float:
        return self.floor(on_device) + 1e3 * on_host / self.host_bandwidth

    def link_floor(self, moved: float) -> float:
        return 1e3 * moved / self.link_bandwidth


@dataclass
class Row:
    name: str
    value: float
    unit: str = "ms"
    floor: float | None = None
    limit: float | None = None  # the target, in the same unit
    target: str = ""
    peer: str = ""
    peer_value: float | None = None
    error: float | None = None  # against the torch path in float32
    torch_error: float | None = None  # the same for the torch path in bfloat16
    details: dict = field(default_factory=dict)

    @property
    def correct(self) -> bool:
        return self.error is None or self.error <= max(2 * self.torch_error, FLOAT32_TOLERANCE)

    @property
    def verdict(self) -> str:
        if not self.correct:
            return "WRONG"
        return "" if self.limit is None else "met" if self.value <= self.limit else "MISSED"
