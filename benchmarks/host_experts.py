"""The host kernel on experts of K3's widths and on their slices, against reading their bytes.

python -m benchmarks.host_experts
ATEN_CPU_CAPABILITY=avx2 python -m benchmarks.host_experts --plain
"""

import argparse
import ctypes
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from kimi_hf.experts.device_products import Products
from kimi_hf.experts.spec import ExpertSpec, expert_bytes
from kimi_hf.formats.mxfp4 import Mxfp4
from kimi_hf.ops.host_kernel import HostKernel, layer_of, random_expert, require_host_kernel
from kimi_hf.ops.kernel_loader import load_host_build
from kimi_hf.ops.packed_products import GROUP_SIZE, mxfp4_experts
from kimi_hf.ops.self_check.samples import Samples

from .measuring import error

_TOP_K, _RANKS, _ACTIVATION = 16, 16, ("situ", 4.0, 25.0)
_SETS = 4  # of `_TOP_K` whole experts. They take turns, so that none is in a cache.
_ROUNDS = 5
_TARGETS = {1: 1.6, 8: 5}  # for so many tokens, in reads
_AWAKE = 3000  # microseconds, as beside a device


class Layer:
    """Holds copies of one expert in host memory, and times jobs on them through the callback."""

    def __init__(self, kernel: HostKernel, count: int, width: int, inner: int) -> None:
        self.cores, self.count, self.one = kernel.cores, count, random_expert(width, inner)
        sizes = [x.nbytes for x in self.one]
        self.memory = torch.frombuffer(self.cores.allocate(count * sum(sizes)), dtype=torch.uint8).view(count, -1)
        expert = torch.cat([x.flatten() for x in self.one])
        self.cores.copy((room, expert) for room in self.memory)
        stacks = [x.unflatten(1, like.shape[1:]) for x, like in zip(self.memory.split(sizes, 1), self.one, strict=True)]
        self.arguments = layer_of(kernel.build, stacks, _ACTIVATION)
        self.x = torch.randn(8, width).bfloat16()

    def multiplying(self, tokens: int, experts: int, turns: int, pause: float = 0) -> list[float]:
        """Gives the seconds of jobs in which all tokens choose the same cold `experts`."""
        choices = torch.full((tokens, max(experts, _TOP_K)), -1, dtype=torch.int32)
        job = self.cores.prepare(*self.arguments, self.x[:tokens], choices, torch.rand(choices.shape), awake=_AWAKE)
        address, argument = job.callback()
        function, times = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address), []
        for turn in range(turns + 1):
            choices[:, :experts] = torch.arange(turn * experts, (turn + 1) * experts) % self.count
            if pause:
                time.sleep(pause)
            times.append(_seconds(function, argument))
        self.cores.check()
        return times[1:]

    def errors(self) -> tuple[float, float]:
        """Gives the kernel's error and the torch path's."""
        x, first, weights = self.x[:1], torch.zeros(1, 1, dtype=torch.int32), torch.ones(1, 1)
        rest: tuple[Any, ...] = first, weights, *self.one, *_ACTIVATION
        exact = mxfp4_experts(x.float(), *rest)
        found = self.cores.prepare(*self.arguments, x, first + self.count - 1, weights).start().result()
        return error(found, exact), error(mxfp4_experts(x, *rest), exact)


def _seconds(function: Callable[[Any], object], argument: object) -> float:
    start = time.perf_counter()
    function(argument)
    return time.perf_counter() - start


def _report(name: str, times: list[float], reading: float | None = None) -> None:
    ratio = f", {min(times) / reading:.2f} times a read" if reading else ""
    print(f"{name}: {1e6 * min(times):,.1f} µs at best{ratio}; the median is {1e6 * statistics.median(times):,.1f}")


def _check(layer: Layer) -> None:
    found, torchs = layer.errors()
    print(f"The error is {found:.1e}, and the torch path's {torchs:.1e}")
    if not found <= torchs:
        sys.exit("The result is wrong.")


def _whole_experts(kernel: HostKernel, width: int, inner: int) -> float:
    """Times what the targets are set for, and gives the seconds in which a byte is read, at best.

    The times are medians on all threads, of calls as a model makes them, in which all tokens choose the same experts.
    """
    samples = Samples("cpu", torch.bfloat16).mxfp4_experts(8, _SETS * _TOP_K, _TOP_K, width, inner)
    (x, _, weights, *matrices), activation = samples[:7], samples[7:]
    spec, cores = ExpertSpec(width, inner, activation, Mxfp4(), Mxfp4()), kernel.cores
    stacks, chosen = dict(zip(spec.layout(), matrices, strict=True)), torch.arange(_SETS * _TOP_K).view(_SETS, 1, -1)

    def read(turn: int) -> None:
        cores.copy((None, stack.chunk(_SETS)[turn]) for stack in matrices)

    def multiply(tokens: int, turn: int) -> None:
        Products(spec, True).multiply(stacks, x[:tokens], chosen[turn].expand(tokens, -1), weights[:tokens])

    calls = [read, *(partial(multiply, tokens) for tokens in _TARGETS)]
    # They alternate, so that a change in the host's load meets all of them. The first round warms up.
    rounds = [[[_seconds(call, turn) for turn in range(_SETS)] for call in calls] for _ in range(_ROUNDS + 1)]
    reading, *others = ([seconds for turns in each for seconds in turns] for each in zip(*rounds[1:], strict=True))
    size, read_in = _TOP_K * expert_bytes(stacks), statistics.median(reading)
    print(f"{cores.instruction_set}, {cores.threads} threads: {size / 1e6:.0f} MB are read in {1e3 * read_in:.1f} ms")
    for (tokens, target), times in zip(_TARGETS.items(), others, strict=True):
        taken = statistics.median(times)
        print(
            f"{tokens} x {_TOP_K} experts: {1e3 * taken:.1f} ms, {taken / read_in:.2f} times as long (the target is "
            f"{target}); at best {1e3 * min(times):.1f} ms against {1e3 * min(reading):.1f}"
        )
    return min(reading) / size


@torch.no_grad()
def main(width: int = 3584, inner: int = 3072) -> None:
    torch.manual_seed(0)
    kernel = require_host_kernel()
    byte = _whole_experts(kernel, width, inner)
    _check(Layer(kernel, 1, width, inner))

    layer = Layer(kernel, _SETS * _TOP_K * _RANKS, width, max(inner // _RANKS, GROUP_SIZE))
    each, many = byte * layer.memory[0].nbytes, _TOP_K * _RANKS
    for tokens in _TARGETS:  # as many bytes as above
        _report(f"{tokens} x {many} slices", layer.multiplying(tokens, many, 4 * _SETS), many * each)
    for slices in (0, 1, 7):
        _report(f"1 x {slices} slices", layer.multiplying(1, slices, 1000), slices * each)
    _report("1 x 1 slices, with the workers asleep", layer.multiplying(1, 1, 40, pause=2e-6 * _AWAKE), each)
    _check(layer)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--plain", action="store_true", help="leave out VNNI and other extensions")
    if parser.parse_args().plain:
        load_host_build().cpu.library.EXTENSIONS.clear()
    main()
