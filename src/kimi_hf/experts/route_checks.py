"""The self-check of each route for cold experts. A route that fails it is not used, and one warning says why."""

import functools
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..ops.graph_cuts import capturing
from ..ops.host_kernel import host_kernel
from ..ops.kernel_loader import optional_build
from ..ops.self_check.choice import stored_verdicts
from ..ops.self_check.compare import TOLERANCES, out_of_memory, summary
from ..ops.self_check.samples import Samples
from .device_products import Products
from .link import Link
from .runtimes import runtime_of
from .spec import ExpertSpec, Stacks
from .store import HostBlock

R = TypeVar("R")

_PURPOSES = {
    "gather_entries": "read host memory",
    "experts_at": "multiply experts in host memory",
    "callback": "call the host from a graph",
}


def _apart(device: torch.device, function: Callable[[], R]) -> R:
    """Runs the function in a new thread, which has none of the caller's modes."""

    @torch.no_grad()
    def run() -> R:
        torch.get_device_module(device).set_device(device)
        return function()

    with torch.random.fork_rng(devices=[]), ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


def _passes(name: str, device: torch.device, check: Callable[[], bool]) -> bool:
    """Runs a route's check, and warns if it fails.

    On an NPU a crash is remembered, under a lock that the operators' checks take too. So `check` must call no operator.
    """
    try:
        with ExitStack() as stack:
            if device.type == "npu":
                stack.enter_context((stored := stored_verdicts(optional_build(), device)).taking_turns())
                if why := stored.fatal(name, "route"):
                    raise RuntimeError(why)
                stack.enter_context(stored.trying(name, "route"))
            if _apart(device, check):
                return True
        reason = "the result is wrong"
    except Exception as error:  # drivers and compilers each fail in their own way
        if out_of_memory(error):
            raise
        reason = summary(error)
    message = f"The {device.type} device cannot {_PURPOSES[name]}, so cold experts take a slower way: {reason}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)
    return False


def _mapped(values: Tensor, device: torch.device) -> tuple[HostBlock, Tensor]:
    """Gives a copy of a stack in mapped host memory, with each entry's address."""
    block = HostBlock(values.nbytes)
    block.memory.copy_(values.flatten().view(torch.uint8))
    block.pin(device)
    return block, block.device_address + values[0].nbytes * torch.arange(len(values), device="cpu")


@functools.cache
def gathering_kernel(device: torch.device) -> Callable[[Tensor, Tensor], Tensor] | None:
    """Gives the kernel that copies entries from their addresses into a new stack, followed by one entry of zeros."""
    if (kernel := getattr(optional_build(), "gather_entries", None)) is None:
        return None

    def check() -> bool:
        values = torch.randint(1 << 30, (3, 2, 40000), dtype=torch.int32, device="cpu")
        _block, addresses = _mapped(values, device)
        found = kernel(addresses.flip(0).to(device), values).cpu()
        return torch.equal(found[:3], values.flip(0)) and not found[3].any()

    return kernel if _passes("gather_entries", device, check) else None


def in_place_kernel(products: Products, like: Stacks, x: Tensor) -> Callable[..., Tensor] | None:
    """Gives the kernel that takes a table of addresses, if it covers these experts."""
    spec, contiguous = products.spec, all(stack.is_contiguous() for stack in like.values())
    plain = len(like) == (2 * len(spec.stack_names("down")) if spec.by_output else 4)
    if not (plain and contiguous and (fused := products.fused(like, x)) and x.dtype in TOLERANCES):
        return None
    scales = products.operands(like)[1].dtype
    return _multiply_at if _multiplies_in_place(fused, spec, scales, x.device, x.dtype) else None


def _multiply_at(
    x: Tensor, experts: Tensor, weights: Tensor, addresses: Tensor, products: Products, like: Stacks
) -> Tensor:
    spec: Any = products.spec
    build: Any = optional_build()
    return build.experts_at(x, experts, weights, addresses, products.operands(like), spec.down.coding, *spec.activation)


@functools.cache
def _multiplies_in_place(
    fused: Callable[..., Tensor], spec: ExpertSpec, scales: torch.dtype, device: torch.device, dtype: torch.dtype
) -> bool:
    """Says whether `experts_at` agrees with the operator on the device, which has had a check of its own."""
    form = spec.down
    assert form is not None
    sizes: dict[str, Any] = {"width": spec.width, "inner": spec.inner, "activation": spec.activation, "scales": scales}

    def case(tokens: int) -> tuple[Any, list[Tensor], Tensor]:
        sample = Samples("cpu", dtype).mxfp4_experts(tokens, experts=2, top_k=2, coding=form.coding, **sizes)
        on_device = [x.to(device) for x in sample[:7]]
        return sample, on_device, fused(*on_device, *spec.activation).float()

    cases = _apart(device, lambda: [case(1), case(3)])

    def check() -> bool:
        build: Any = optional_build()
        for sample, on_device, exact in cases:
            _blocks, columns = zip(*(_mapped(stack, device) for stack in sample[3:7]), strict=True)
            addresses = torch.stack(columns, 1)
            addresses[0] = torch.tensor([stack.data_ptr() for stack in on_device[3:]])
            table = torch.cat([addresses, torch.zeros_like(addresses[:1])]).to(device)
            found = build.experts_at(*on_device[:3], table, on_device[3:], form.coding, *spec.activation).float()
            if not (found - exact).norm() <= TOLERANCES[dtype] * exact.norm():
                return False
        return True

    return _passes("experts_at", device, check)


@functools.cache
def calls_back(device: torch.device) -> bool:
    """Says whether each replay of a graph runs the host's kernel between its two copies, on a second stream."""
    runtime, kernel, backend = runtime_of(device), host_kernel(), torch.get_device_module(device)
    assert runtime is not None
    assert kernel is not None

    def check() -> bool:
        _, experts, weights, *stacks = Samples("cpu", torch.float32).mxfp4_experts(1, 1, 1, 64, 32)[:7]
        rows = (0, 0), (0, 32), (2, 0)
        matrices = torch.tensor([[[x[0, first].data_ptr() for x in stacks[at : at + 2]] + [0] for at, first in rows]])
        formats = [kernel.build.Format("e2m1", 32, torch.uint8)] * 2
        x, out = (torch.zeros(1, 64, device="cpu", pin_memory=True) for _ in range(2))
        description = kernel.build.describe(64, 32, formats, "silu", None, None)
        job = kernel.cores.prepare(description, matrices, x, experts, weights, out=out)
        (sent, received), link = torch.zeros(2, 1, 64, device=device), Link(device)

        def round_trip() -> None:
            link.post(x, sent)
            runtime.call_on_stream(*job.callback())
            link.post(received, out)

        round_trip()
        backend.synchronize(device)
        with capturing(device, backend.Stream(device), backend.graph_pool_handle()) as graph:
            try:
                with link.beside():
                    round_trip()
            finally:
                link.join()
        for values in torch.randn(2, 1, 64, device="cpu"):
            sent.copy_(values)
            graph.replay()
            found = received.cpu()
            x.copy_(values)
            if not torch.equal(found, job.start().result()):
                return False
        return True

    return _passes("callback", device, check)


def working_routes(device: torch.device) -> dict[str, bool]:
    """Checks what the device can do for a step's cold experts, whatever their format."""
    if runtime_of(device) is None:
        return {}
    found = gathering_kernel(device) is not None, host_kernel() is not None and calls_back(device)
    return dict(zip((_PURPOSES["gather_entries"], _PURPOSES["callback"]), found, strict=True))
