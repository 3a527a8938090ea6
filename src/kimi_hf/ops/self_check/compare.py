"""Compares an operator's back ends on a device with its float32 reference on the CPU, and times those that agree."""

import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import chain, repeat
from typing import Any, Literal

import torch
from torch import Tensor

from ...upstream.torch_internals import tree_leaves, tree_map_only
from ..attention import index_scores, rows_in
from .cases import CASES, PHASES, Form
from .samples import Arguments, Samples

Kernel = Callable[..., Any]

REFERENCE = "torch"
# Of the worst token's relative error. For the half types this is two units in the last place.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 2**-9, torch.bfloat16: 2**-6}

_FENCE = 4096  # elements on either side of each input
_TIMED_RUNS = 5


Guard = Callable[[str], AbstractContextManager[object]]  # is entered with a back end's name while that runs


class DeviceFault(RuntimeError):
    pass


@dataclass
class Verdict:
    """A back end's verdict. It is "declined" if both timed cases are outside its limits, as a type or format may be."""

    backend: str
    status: Literal["passed", "failed", "declined"] = "passed"
    error: float | None = None
    seconds: dict[str, float] = field(default_factory=dict)  # by phase
    reason: str | None = None


def out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)


def check(
    reference: Kernel,
    backends: dict[str, Kernel],
    device: torch.device,
    dtype: torch.dtype,
    form: Form | None = None,
    guard: Guard = nullcontext,
) -> list[Verdict]:
    """Gives a verdict on each of `backends`. It raises for lack of memory, or a fault that disables the device."""
    # A new thread has none of the caller's autocast, grad mode, default device or dispatch modes.
    with torch.random.fork_rng(devices=[]), ThreadPoolExecutor(1) as thread:
        return thread.submit(_check, reference, backends, device, dtype, form or {}, guard).result()


@torch.no_grad()
@torch.autograd.set_multithreading_enabled(False)  # the caller may be the thread that runs this device's backward
def _check(
    reference: Kernel, backends: dict[str, Kernel], device: torch.device, dtype: torch.dtype, form: Form, guard: Guard
) -> list[Verdict]:
    if device.type != "cpu":
        torch.get_device_module(device).set_device(device)
    name, verdicts = reference.__name__, [Verdict(backend) for backend in backends]
    for index, (case, phase) in enumerate(zip(CASES[name], chain(PHASES, repeat(None)), strict=False)):
        torch.default_generator.manual_seed(index)
        arguments = getattr(Samples("cpu", dtype), name)(**form | case)
        exact = results(name, reference, tree_map_only(Tensor, widened, arguments))
        for verdict in (verdict for verdict in verdicts if verdict.status == "passed"):
            kernel, placed = backends[verdict.backend], tree_map_only(Tensor, lambda x: fenced(x, device), arguments)
            with guard(verdict.backend):
                try:
                    pairs = zip(results(name, kernel, placed), exact, strict=True)
                    error = max(_worst_error(*pair, name.endswith("_backward")) for pair in pairs)
                    verdict.error = max(verdict.error or 0.0, error) if math.isfinite(error) else None
                    if error > TOLERANCES[dtype]:
                        verdict.status, verdict.reason = "failed", f"its relative error is {error:.2g} on {form | case}"
                    elif phase:  # without offsets, for which a back end may have to make a copy
                        placed = tree_map_only(Tensor, lambda x: fenced(x, device, 0), arguments)
                        verdict.seconds[phase] = _best_time(kernel, placed, device)
                except Exception as problem:  # compilers and drivers each fail in their own way
                    _judge_problem(name, verdict, problem, form | case, device)
            if phase == PHASES[-1] and verdict.status == "passed":
                verdict.status, verdict.reason = ("passed", None) if verdict.seconds else ("declined", verdict.reason)
    return verdicts


def _judge_problem(name: str, verdict: Verdict, problem: Exception, case: Form, device: torch.device) -> None:
    if out_of_memory(problem):
        raise problem
    if isinstance(problem, NotImplementedError) and verdict.backend != REFERENCE:
        verdict.reason = None if verdict.seconds else str(problem)
        return
    try:
        torch.ones(1, device=device).add(1).cpu()
    except Exception:
        raise DeviceFault(
            f"The {verdict.backend} back end of {name} has left {device} unusable for this process "
            f"({summary(problem)}). Start again: it will be left out"
        ) from problem
    verdict.status, verdict.reason = "failed", f"{summary(problem)} on {case}"


def summary(problem: Exception) -> str:
    """Shortens an error to one line. A compiler's message can run to pages, and ends with the cause."""
    text = " ".join(str(problem).split())
    return f"{type(problem).__name__}: {text if len(text) <= 400 else f'{text[:150]} ... {text[-250:]}'}"


def widened(x: Tensor) -> Tensor:
    return x.to(torch.float32, copy=True) if x.is_floating_point() else x


def fenced(x: Tensor, device: torch.device | str, fence: int = _FENCE) -> Tensor:
    """Copies `x` with its strides into the middle of NaN, as a view with an offset. 255 is NaN as an MXFP4 scale.

    So reading past either end shows, and so does reading from the wrong address.
    """
    size, filler = x.untyped_storage().nbytes() // x.element_size(), {torch.uint8: 255}.get(x.dtype, 0)
    memory = x.new_full((size + 2 * fence,), torch.nan if x.is_floating_point() else filler)
    memory[fence : fence + size] = x.as_strided((size,), (1,), 0)
    return memory.to(device).as_strided(x.shape, x.stride(), fence + x.storage_offset())


def results(name: str, kernel: Kernel, arguments: Arguments) -> list[Tensor]:
    """Runs a kernel, and gives its outputs and updated arguments on the CPU, each [tokens or documents, ...]."""
    outputs = [x.cpu() for x in tree_leaves(kernel(*arguments))]
    if name == "route":  # the order of a token's choices means nothing
        logits, experts, weights = outputs
        return [logits, torch.zeros_like(logits).scatter(1, experts.long(), weights)]
    if name == "choose_tokens":  # near ties may fall either way, so: the chosen scores, and how many slots they are
        (chosen,), (q, weights, keys, length, *_, pages) = outputs, tree_map_only(Tensor, Tensor.cpu, arguments)
        scores = index_scores(q, weights, rows_in(keys, pages), length)
        scores = scores.gather(2, chosen.clamp_min(0).long()).masked_fill(chosen < 0, 0)
        distinct = (chosen.sort().values.diff(prepend=torch.full_like(chosen[..., :1], -1)) > 0).sum(-1)
        return [scores.sort().values.flatten(0, 1), distinct]
    if name.startswith("residual_mix"):
        return [x.reshape(-1, x.shape[-1]) for x in outputs]
    return [*outputs, *(x.cpu() for x in arguments[12:14])] if name == "kda_step" else outputs


def _worst_error(actual: Tensor, exact: Tensor, gradient: bool) -> float:
    """Gives the largest relative error of any token, so that a wrong one is not lost among the right ones."""
    if actual.shape != exact.shape:
        return math.inf
    if not exact.is_floating_point():
        return 0.0 if torch.equal(actual.long(), exact.long()) else math.inf
    differences, sizes = (torch.atleast_2d(x).flatten(1).norm(dim=1) for x in (actual.float() - exact, exact))
    # Some tokens' gradients are zero, and all of a saturated gate's: those are measured against a typical one.
    errors = differences / sizes.clamp_min(max(float(sizes.mean()), 1e-3) if gradient else 1e-30)
    return float(errors.max()) if errors.isfinite().all() else math.inf


def _best_time(kernel: Kernel, arguments: Arguments, device: torch.device) -> float:
    synchronize, times = torch.get_device_module(device).synchronize, []
    for _ in range(_TIMED_RUNS):
        synchronize(device)
        start = time.perf_counter()
        kernel(*arguments)
        synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times)
