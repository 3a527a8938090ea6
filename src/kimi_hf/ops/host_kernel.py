"""Loads the kernel that multiplies experts on the host's cores, and checks it against the reference."""

import functools
import os
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any, NamedTuple

import torch

from .kernel_loader import cache_folder, load_host_build, switched_off
from .packed_products import GROUP_SIZE, mxfp4_experts
from .self_check.compare import TOLERANCES, summary

_lock = threading.Lock()


class HostKernel(NamedTuple):
    build: ModuleType
    cores: Any  # the build's `Host`
    error: float  # relative, in the check


def require_host_kernel() -> HostKernel:
    """Raises, saying why, if it cannot be compiled or is wrong."""
    # A new thread has none of the caller's autocast, default device or dispatch modes.
    with _lock, ThreadPoolExecutor(1) as thread:
        return thread.submit(_checked, load_host_build()).result()


def host_kernel() -> HostKernel | None:
    """Unless kernels are switched off, a missing one gives one warning."""
    return None if switched_off() else _optional(os.environ.get("KIMI_HF_KERNELS"))


@functools.cache
def _optional(setting: str | None) -> HostKernel | None:
    try:
        return require_host_kernel()
    except Exception as error:  # the Hub, the digest check and compilers each fail in their own way
        message = f"Experts cannot be multiplied on the host's cores, so slower paths run: {summary(error)}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return None


@functools.cache
def _checked(build: ModuleType) -> HostKernel:
    """It is compiled by the user's compiler, which we have never seen."""
    cores, chance = build.Host(cache_folder() / "host"), torch.Generator().manual_seed(0)
    width, inner, activation = 160, 96, ("situ", 4.0, 25.0)
    stacks = [
        torch.randint(*span, (1, outputs, inputs // run), dtype=torch.uint8, generator=chance)
        for outputs, inputs in ((2 * inner, width), (width, inner))
        for span, run in (((0, 256), 2), ((122, 126), GROUP_SIZE))
    ]
    x = torch.randn(5, width, dtype=torch.float32, generator=chance)
    choices = torch.zeros(5, 1, dtype=torch.int32), torch.rand(5, 1, dtype=torch.float32, generator=chance)
    matrices = [
        [x[0, first].data_ptr() for x in stacks[at : at + 2]] + [0] for at, first in ((0, 0), (0, inner), (2, 0))
    ]
    description = build.describe(width, inner, [build.Format("e2m1", GROUP_SIZE, torch.uint8)] * 2, *activation)

    actual = cores.prepare(description, torch.tensor([matrices]), x, *choices).start().result()
    arguments: tuple[Any, ...] = x, *choices, *stacks, *activation
    exact = mxfp4_experts(*arguments)
    if not (error := float((actual - exact).norm() / exact.norm())) <= TOLERANCES[torch.float32]:
        raise ArithmeticError(f"the compiled kernel's relative error is {error:.2g}")
    return HostKernel(build, cores, error)
