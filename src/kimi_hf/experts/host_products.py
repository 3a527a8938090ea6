"""Multiplies 4-bit experts on the host's cores, where they lie, and says how many of a call's it should take.

The rates are fixed, and never measured: the two round differently, and results must not depend on timing.
"""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..ops.dispatch import Operators
from ..ops.host_kernel import HostKernel, host_kernel
from .hot_experts import HotExperts
from .link import can_pin
from .spec import MATRICES, Adapter, ExpertSpec, Parts, Stacks, expert_bytes

# Microseconds for which the workers stay awake. A device's next layer comes soon; on a CPU, torch needs the cores.
_AWAKE_FOR_DEVICE, _AWAKE_FOR_CPU = 3000, 20


@dataclass(frozen=True)
class HostProducts:
    spec: ExpertSpec
    kernel: HostKernel
    description: bytes

    def job(
        self, addresses: Tensor, x: Tensor, experts: Tensor, weights: Tensor, device: torch.device, **more: Any
    ) -> Any:
        """Prepares the kernel's job for these tensors on the host. The job serves `device`."""
        awake = _AWAKE_FOR_CPU if device.type == "cpu" else _AWAKE_FOR_DEVICE
        return self.kernel.cores.prepare(self.description, addresses, x, experts, weights, awake=awake, **more)

    def start(
        self,
        addresses: Tensor,  # int64 [experts, 3, 3], from `addresses_of`
        x: Tensor,  # [tokens, width], on the host like the next two
        experts: Tensor,  # int32 [tokens, top_k]; a choice outside `addresses` adds nothing
        weights: Tensor,  # float32 [tokens, top_k]
        on_device: Tensor,  # `x`
        adapters: Sequence[Adapter],
        ops: Operators,
    ) -> Callable[[], Tensor]:
        """Returns at once, with a function that waits for each token's weighted sum, float32 [tokens, width]."""
        job = functools.partial(self.job, addresses, device=on_device.device)
        if adapters:
            return self._start_adapted(job, len(addresses), x, experts, weights, adapters, ops, on_device)
        out = torch.empty(x.shape, dtype=torch.float32, device="cpu", pin_memory=can_pin(on_device.device))
        return job(x, experts, weights, out=out).start().result

    def _start_adapted(
        self,
        job: Callable[..., Any],
        count: int,
        x: Tensor,
        experts: Tensor,
        weights: Tensor,
        adapters: Sequence[Adapter],
        ops: Operators,
        on_device: Tensor,
    ) -> Callable[[], Tensor]:
        """Starts a job with a row for each pair. The device sends gate and up terms ahead, and adds the down term."""
        chosen, device, inner = experts.numpy().ravel(), on_device.device, self.spec.inner
        order = np.argsort(chosen, kind="stable")
        order = order[(chosen[order] >= 0) & (chosen[order] < count)]
        if not len(order):  # all are other ranks'
            return lambda: torch.zeros_like(on_device, dtype=torch.float32)
        used, rows = np.unique(chosen[order], return_counts=True)
        pairs, members, ends = (torch.from_numpy(x).long() for x in (order, used, rows.cumsum()))
        tokens, members, ends = pairs // experts.shape[1], members.to(device), ends.to(device)

        def terms(matrix: str, inputs: Tensor, outputs: int) -> Tensor:
            found = (x.select(members).apply(ops, inputs, ends) for x in adapters if x.matrix == matrix)
            return sum(found, inputs.new_zeros(len(inputs), outputs, dtype=torch.float32))

        inputs, weight = on_device.index_select(0, tokens.to(device)), weights.view(-1, 1)[pairs]
        updates = torch.cat([terms(matrix, inputs, inner) for matrix in ("w1", "w3")], 1).cpu()
        hidden = updates.new_empty(len(pairs), inner)
        running = job(x[tokens], experts.view(-1, 1)[pairs], weight, updates=updates, hidden=hidden).start()

        def finish() -> Tensor:
            out = running.result().to(device)
            out += terms("w2", hidden.to(device, x.dtype), x.shape[1]) * weight.to(device)
            by_pair = out.new_zeros(experts.numel(), x.shape[1]).index_copy_(0, pairs.to(device), out)
            return by_pair.unflatten(0, experts.shape).sum(1)

        return finish


def pack_routing(x: Tensor | None, experts: Tensor, weights: Tensor) -> Tensor:
    """Packs the bytes that the host needs into one tensor, for one copy."""
    tensors = (experts.int(),) if x is None else (experts.int(), weights.float(), x)
    return torch.cat([tensor.detach().contiguous().view(-1).view(torch.uint8) for tensor in tensors])


def unpack_routing(message: Tensor, x: Tensor, experts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Views the host's copy as tokens, choices and weights of these shapes."""
    chosen, weights, tokens = message.split([4 * experts.numel()] * 2 + [x.nbytes])
    return tokens.view(x.dtype).view(x.shape), chosen.view(torch.int32).view(experts.shape), weights.view(torch.float32)


def host_covers(spec: ExpertSpec) -> bool:
    """Says whether the host's kernel covers these experts' formats."""
    return all(form and form.stored_operands() for form in (spec.gate_up, spec.down))


def host_products_for(spec: ExpertSpec, dtype: torch.dtype) -> HostProducts | None:
    """Gives the host's products, or None if the kernel is missing or does not cover these experts or this type."""
    covered = host_covers(spec) and dtype != torch.float64
    return _described(spec, kernel) if covered and (kernel := host_kernel()) else None


@functools.cache
def _described(spec: ExpertSpec, kernel: HostKernel) -> HostProducts | None:
    formats = []
    for stacks in ("gate_up", "down"):
        form: Any = spec.format_of(stacks)
        layout, group = form.layout(*spec.features(stacks)), form.block(spec.features(stacks)[1])[1]
        types = [name and layout[name][1] for name in form.stored_operands()[1:]]
        formats.append(kernel.build.Format(form.coding, group, *types))
    try:
        description = kernel.build.describe(spec.width, spec.inner, formats, *spec.activation)
    except NotImplementedError:
        return None
    return HostProducts(spec, kernel, description)


@functools.cache
def _stacks_read(spec: ExpertSpec) -> list[tuple[str | None, int, int]]:
    """Lists, for each operand of each matrix, its stack and which of how many parts of an entry it is."""
    forms: dict[str, Any] = {"gate_up": spec.gate_up, "down": spec.down}
    return [
        (name and spec.stack_names(stacks)[name], part, parts)
        for stacks, part, parts in MATRICES.values()
        for name in forms[stacks].stored_operands()
    ]


def addresses_of(spec: ExpertSpec, parts: Parts) -> list[int]:
    """Gives the addresses of the codes, scales and row scales of one expert's gate, up and down matrices.

    `parts` must be contiguous.
    """

    def address(pieces: Sequence[Tensor], part: int, count: int) -> int:
        return (
            pieces[part].data_ptr() if len(pieces) == count else pieces[0].data_ptr() + part * pieces[0].nbytes // count
        )

    return [address(parts[stack], part, count) if stack else 0 for stack, part, count in _stacks_read(spec)]


def addresses_in(spec: ExpertSpec, stacks: Stacks) -> Tensor:
    """Gives the addresses of all experts in contiguous stacks, as [experts, 3, 3]."""
    first = addresses_of(spec, {name: [stack[0]] for name, stack in stacks.items()})
    steps = [stacks[stack][0].nbytes if stack else 0 for stack, _, _ in _stacks_read(spec)]
    return torch.from_numpy(np.outer(np.arange(len(next(iter(stacks.values())))), steps) + first).view(-1, 3, 3)


# Seconds for a thread to take a byte of an expert: once, and again for each row. x86's were measured on cores with
# two threads each. NEON's follow from its loop's instructions, two to a cycle at 2.6 GHz.
_THREAD_SECONDS = {"avx512": (0.11e-9, 0.046e-9), "avx2": (0.12e-9, 0.1e-9), "neon": (0.17e-9, 0.14e-9)}
_THREAD_COPY_SECONDS = 0.45e-9  # the same for a copy into a pinned buffer
_MOST_HOST_BANDWIDTH = 400e9
_LINK_DELAY = 0.45e-3  # the launches around a wave, and its product
CALLBACK_DELAY = 60e-6  # the copies on either side of the host's work in a step, and waking the driver's thread
_SHARING_COSTS = 1.2  # experts are few, so two routes seldom end together

# Bytes a second over one device's link: in a copy, and when a kernel reads host memory in place.
LINKS = {"a2": (23e9, 10e9), "a3": (50e9, 40e9), "hopper": (50e9, 45e9), "ampere": (25e9, 22e9)}


@functools.cache
def kind_of(device: torch.device) -> str:
    """Gives the device's key in `LINKS`. An A3's dies are called Ascend910_93xx, and PCIe 5 came with Hopper."""
    if device.type == "cuda":
        return "hopper" if torch.cuda.get_device_capability(device) >= (9, 0) else "ampere"
    name = torch.get_device_module(device).get_device_name(device) if device.type == "npu" else ""
    return "a3" if any(chip in name for chip in ("910_93", "950", "960")) else "a2"


@dataclass(frozen=True)
class Rates:
    """The rates of one rank. The ranks of a host share the bandwidth of its memory."""

    instruction_set: str
    threads: int
    link_bandwidth: float
    read_bandwidth: float
    host_bandwidth: float = _MOST_HOST_BANDWIDTH

    @property
    def in_step(self) -> tuple[float, float]:
        """Gives the bytes a second at which the device, and then the cores, take experts that have a row each."""
        cores = self.threads / sum(_THREAD_SECONDS[self.instruction_set])
        return min(self.read_bandwidth, self.host_bandwidth), min(cores, self.host_bandwidth)

    @property
    def link_suffices(self) -> bool:
        """Says whether the link alone takes all that the host's memory gives this rank."""
        return self.read_bandwidth >= self.host_bandwidth

    def step_seconds(self, size: float) -> dict[float, float]:
        """Gives the seconds for so many bytes of cold experts, by the link's share of them."""
        link, cores = self.in_step
        both = _SHARING_COSTS * (CALLBACK_DELAY + size / min(link + cores, self.host_bandwidth))
        return {link / (link + cores): both, 0.0: CALLBACK_DELAY + size / cores, 1.0: size / link}

    def link_share(self, size: float) -> float:
        seconds = self.step_seconds(size)
        return min(seconds, key=seconds.__getitem__)

    def seconds(self, rows: np.ndarray, each: int, pinned: bool) -> np.ndarray:
        """Gives the seconds if the host takes the first 0, 1, ... or all experts of `each` bytes, by rising `rows`."""
        once, by_row = _THREAD_SECONDS[self.instruction_set]
        multiplying = each * np.maximum((once + by_row * rows) / self.threads, 1 / self.host_bandwidth)
        staging = 0 if pinned else each * max(_THREAD_COPY_SECONDS / self.threads, 3 / self.host_bandwidth)
        sent = np.arange(len(rows), -1, -1)
        host = np.append(0, multiplying.cumsum()) + sent * staging
        return np.maximum(host, sent * (each / self.link_bandwidth) + (sent > 0) * _LINK_DELAY)

    def for_host(self, rows: np.ndarray, each: int, pinned: bool) -> int:
        """Says how many of the experts the host takes."""
        return len(rows) if len(rows) < 2 else int(self.seconds(rows, each, pinned).argmin())


def rates_for(host: HostProducts | None, hot: HotExperts) -> Rates:
    kind, threads = ("neon", 1) if host is None else (host.kernel.cores.instruction_set, host.kernel.cores.threads)
    ranks = max(hot.ranks, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    return Rates(kind, threads, *LINKS[kind_of(hot.budget.device)], _MOST_HOST_BANDWIDTH / ranks)


def for_host(hot: HotExperts, host: HostProducts | None, rows: np.ndarray, experts: list[int]) -> int:
    """Says how many of these cold experts, which come by rising `rows`, the host takes."""
    if host is None or not experts or hot.budget.device.type == "cpu":
        return 0 if host is None else len(experts)
    return rates_for(host, hot).for_host(rows, expert_bytes(hot.like), hot.store.is_pinned(experts[-1]))
