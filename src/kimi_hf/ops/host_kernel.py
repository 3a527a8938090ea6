"""Loads the kernel that multiplies experts on the host's cores, and checks it against the reference."""

import functools
import os
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .kernel_loader import cache_folder, load_host_build, switched_off
from .packed_products import GROUP_SIZE, mxfp4_experts
from .self_check.compare import TOLERANCES, summary

_lock = threading.Lock()
# 16-bit inputs are multiplied as integers, by other code than float32's. The sums are float32 for both.
_TOLERANCES = {torch.float32: TOLERANCES[torch.float32], torch.bfloat16: 2**-12}


class HostKernel(NamedTuple):
    build: ModuleType
    cores: Any  # the build's `Host`
    error: float  # relative; the largest in the check


def require_host_kernel() -> HostKernel:
    """Gives the host kernel, or raises, saying why, if it cannot be compiled or is wrong."""
    # A new thread has none of the caller's autocast, default device or dispatch modes.
    with _lock, ThreadPoolExecutor(1) as thread:
        return thread.submit(_checked, load_host_build()).result()


def host_kernel() -> HostKernel | None:
    """Gives the host kernel, or None. Unless kernels are switched off, a missing kernel gives one warning."""
    return None if switched_off() else _optional(os.environ.get("KIMI_HF_KERNELS"))


@functools.cache
def _optional(setting: str | None) -> HostKernel | None:
    try:
        return require_host_kernel()
    except Exception as error:  # the Hub, the digest check and compilers each fail in their own way
        message = f"Experts cannot be multiplied on the host's cores, so slower paths run: {summary(error)}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return None


def random_expert(width: int, inner: int) -> list[Tensor]:
    """Gives stacks of one MXFP4 expert, always the same: the codes and scales of gate and up, and those of down."""
    chance = torch.Generator().manual_seed(0)
    return [
        torch.randint(*span, (1, outputs, inputs // run), dtype=torch.uint8, generator=chance)
        for outputs, inputs in ((2 * inner, width), (width, inner))
        for span, run in (((0, 256), 2), ((119, 123), GROUP_SIZE))
    ]


def layer_of(build: ModuleType, stacks: list[Tensor], activation: tuple[str, float, float]) -> tuple[bytes, Tensor]:
    """Gives the first two arguments of `Host.prepare`, for stacks like those of `random_expert`."""
    width, inner = stacks[2].shape[1], stacks[0].shape[1] // 2
    firsts = [x[0, first].data_ptr() for at, first in ((0, 0), (0, inner), (2, 0)) for x in stacks[at : at + 2]]
    steps = [x.stride(0) for at in (0, 0, 2) for x in stacks[at : at + 2]]
    addresses = (torch.arange(len(stacks[0]))[:, None] * torch.tensor(steps) + torch.tensor(firsts)).view(-1, 3, 2)
    description = build.describe(width, inner, [build.Format("e2m1", GROUP_SIZE, torch.uint8)] * 2, *activation)
    return description, torch.nn.functional.pad(addresses, (0, 1))


@functools.cache
def _checked(build: ModuleType) -> HostKernel:
    """Compiles the kernel and checks it against the reference, since we have never seen the user's compiler."""
    cores, chance = build.Host(cache_folder() / "host"), torch.Generator().manual_seed(0)
    tokens, width, inner, activation = 15, 384, 192, ("situ", 4.0, 25.0)  # rows go 8, 4, 2 and 1 at a time
    stacks, errors = random_expert(width, inner), []
    x = 8 * torch.randn(tokens, width, dtype=torch.float32, generator=chance).bfloat16()  # to reach the caps
    choices = torch.zeros(tokens, 1, dtype=torch.int32), torch.rand(tokens, 1, dtype=torch.float32, generator=chance)
    arguments: tuple[Any, ...] = x.float(), *choices, *stacks, *activation
    exact = mxfp4_experts(*arguments)
    for dtype, tolerance in _TOLERANCES.items():
        actual = cores.prepare(*layer_of(build, stacks, activation), x.to(dtype), *choices).start().result()
        errors.append(float((actual - exact).norm() / exact.norm()))
        if not errors[-1] <= tolerance:
            raise ArithmeticError(f"the compiled kernel's relative error is {errors[-1]:.2g}")
    return HostKernel(build, cores, max(errors))
