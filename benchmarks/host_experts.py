"""The host kernel on experts of K3's widths, against reading their bytes: python -m benchmarks.host_experts"""

import statistics
import sys
import time
from collections.abc import Callable

import torch

from kimi_hf.experts.device_products import Products
from kimi_hf.experts.spec import ExpertSpec, expert_bytes
from kimi_hf.formats.mxfp4 import Mxfp4
from kimi_hf.ops.host_kernel import require_host_kernel
from kimi_hf.ops.self_check.samples import Samples

from .measuring import error

_TOP_K, _SETS = 16, 4  # the sets take turns, so that none is in a cache


def _milliseconds(call: Callable[[int], object]) -> float:
    times = []
    for turn in range(6 * _SETS):
        start = time.perf_counter()
        call(turn % _SETS)
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times[_SETS:])


@torch.no_grad()
def main(width: int = 3584, inner: int = 3072) -> None:
    torch.manual_seed(0)
    samples = Samples("cpu", torch.bfloat16).mxfp4_experts(8, _SETS * _TOP_K, _TOP_K, width, inner)
    (x, _, weights, *matrices), activation = samples[:7], samples[7:]
    spec, cores = ExpertSpec(width, inner, activation, Mxfp4(), Mxfp4()), require_host_kernel().cores
    stacks = dict(zip(spec.layout(), matrices, strict=True))
    chosen = torch.arange(_SETS * _TOP_K).view(_SETS, 1, _TOP_K)

    def multiply(tokens: int, turn: int, on_kernel: bool = True, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        inputs = x[:tokens].to(dtype), chosen[turn].expand(tokens, -1), weights[:tokens]
        return Products(spec, on_kernel).multiply(stacks, *inputs)

    reading = _milliseconds(lambda turn: cores.copy((None, stack.chunk(_SETS)[turn]) for stack in matrices))
    size = _TOP_K * expert_bytes(stacks)
    print(f"{cores.instruction_set}, {cores.threads} threads: {size / 1e6:.0f} MB are read in {reading:.1f} ms")
    for tokens in (1, 8):
        taken = _milliseconds(lambda turn, tokens=tokens: multiply(tokens, turn))
        print(f"{tokens} x {_TOP_K} experts: {taken:.1f} ms, {taken / reading:.2f} times as long")
    exact = multiply(1, 0, False, torch.float32)
    found, torchs = (error(multiply(1, 0, on_kernel), exact) for on_kernel in (True, False))
    print(f"The error is {found:.1e}, and the torch path's {torchs:.1e}")
    if found > 2 * torchs:
        sys.exit("The result is wrong.")


if __name__ == "__main__":
    main()
