"""Chooses the back ends that run an operator on a device: those that passed their self-check there, fastest first."""

import functools
import inspect
import threading
import warnings
from types import ModuleType
from typing import Any

import torch

from ..ascend_host import software_versions, triton_problems
from ..fla_backend import fla_installed, fla_suits_triton, kda_prefill_backward
from .cases import CASES, PHASES, Form
from .compare import REFERENCE, TOLERANCES, Kernel, Verdict, check, out_of_memory, summary
from .verdicts import StoredVerdicts

# At a model's size these references loop, copy a cache or form a mask, whatever a short call takes.
_LAST_RESORTS = (
    *("mxfp4_experts", "int4_experts", "packed_linear", "quantized_linear", "grouped_linear", "grouped_outer"),
    *("attention", "mla_decode", "kda_prefill_backward"),
)
_FALLBACK = "bmm"  # it reads all of a static cache, which the timed calls do not show

_lock = threading.Lock()  # one check at a time, or each would spoil the other's timing
_proven: dict[Any, dict[str, dict[str, Kernel]]] = {}


def kernels_for(name: str, build: ModuleType | None) -> dict[str, Kernel]:
    """Gives an operator's back ends, by name."""
    sources = {"triton": build, "torch_npu": getattr(build, "vendor", None)}
    kernels = {backend: getattr(at, name) for backend, at in sources.items() if name in getattr(at, "__all__", ())}
    if (packages := getattr(build, "packages", None)) is not None:
        kernels |= {backend: own[name] for backend, own in packages.installed().items() if name in own}
    if name in (fallbacks := getattr(sources["torch_npu"], "fallbacks", {})):
        kernels[_FALLBACK] = fallbacks[name]
    if name == kda_prefill_backward.__name__ and build is not None and fla_installed() and fla_suits_triton():
        kernels["fla"] = kda_prefill_backward
    return kernels


def needs_proof(name: str, device: torch.device) -> bool:
    """Says whether the operator's back ends are checked before use. On a GPU only fla is, since its version varies."""
    return device.type == "npu" or (device.type == "cuda" and name == kda_prefill_backward.__name__)


def triton_failure(build: ModuleType | None) -> str | None:
    if (error := getattr(build, "triton_failure", None)) is None:
        return None
    return " ".join([f"Triton does not load ({summary(error)}).", *triton_problems()])


def ranking(name: str, verdicts: list[Verdict], phase: str) -> list[str]:
    """Lists the back ends to try in turn. The reference takes every call, so the list ends with it."""
    times = {x.backend: x.seconds.get(phase, torch.inf) for x in verdicts if x.status == "passed"}
    if _FALLBACK in times:
        times[_FALLBACK] = torch.inf
    if name in _LAST_RESORTS or REFERENCE not in times:
        times[REFERENCE] = torch.inf
    order = sorted(times, key=lambda backend: (times[backend], backend == REFERENCE))
    return order[: order.index(REFERENCE) + 1]


def proven_kernel(
    reference: Kernel, build: ModuleType | None, device: torch.device, dtype: torch.dtype, form: Form, phase: str
) -> Kernel | None:
    """Gives a kernel that has been checked for this form on this kind of device, or None if the reference is to run."""
    chosen = proven_backends(reference, build, device, dtype, form)[phase]
    return functools.partial(_first_that_runs, reference.__name__, chosen) if chosen else None


def proven_backends(
    reference: Kernel, build: ModuleType | None, device: torch.device, dtype: torch.dtype, form: Form
) -> dict[str, dict[str, Kernel]]:
    """Gives the back ends that passed their check, for each phase, by name and in the order to try."""
    key = reference, build, _device_name(device), dtype, frozenset(form.items())
    if key not in _proven:
        _proven[key] = _prove(reference, build, device, dtype, form)
    return _proven[key]


def _prove(
    reference: Kernel, build: ModuleType | None, device: torch.device, dtype: torch.dtype, form: Form
) -> dict[str, dict[str, Kernel]]:
    name, verdicts = reference.__name__, []
    if failure := triton_failure(build):
        _warn(f"{failure} torch_npu's slower operators run instead.")
    try:
        if (kernels := kernels_for(name, build)) and dtype in TOLERANCES:
            verdicts = verdicts_for(reference, build, device, dtype, form)
    except Exception as error:
        if not out_of_memory(error):
            raise
        _warn(f"{name} runs on the torch operator: {device} has no memory left for checking its kernels.")
    for verdict in verdicts:
        if verdict.status == "failed":
            outcome = "may give wrong results" if verdict.backend == REFERENCE else "is switched off"
            _warn(f"The {verdict.backend} back end of {name} {outcome} for {dtype} on {device}: {verdict.reason}.")
    return {phase: {x: kernels[x] for x in ranking(name, verdicts, phase)[:-1]} for phase in PHASES}


def stored_verdicts(build: ModuleType | None, device: torch.device) -> StoredVerdicts:
    return StoredVerdicts((_device_name(device), software_versions(), build and build.__name__))  # which holds a digest


def verdicts_for(
    reference: Kernel,
    build: ModuleType | None,
    device: torch.device,
    dtype: torch.dtype,
    form: Form,
    afresh: bool = False,
) -> list[Verdict]:
    """Gives the stored verdicts for this kind of device and this software. Missing ones are reached and stored."""
    name, stored = reference.__name__, stored_verdicts(build, device)
    kernels = kernels_for(name, build) | {REFERENCE: reference}
    call = sorted(form.items()), dtype, list(kernels), inspect.getsource(reference), CASES[name], TOLERANCES[dtype]
    with _lock, stored.taking_turns():
        if afresh or not (verdicts := stored.get(name, call)):
            fatal = {backend: why for backend in kernels if (why := stored.fatal(name, backend))}
            safe = {backend: kernel for backend, kernel in kernels.items() if backend not in fatal}
            verdicts = [Verdict(backend, "failed", reason=why) for backend, why in fatal.items()]
            verdicts += check(reference, safe, device, dtype, form, functools.partial(stored.trying, name))
            stored.put(name, call, verdicts)
    return verdicts


def _first_that_runs(name: str, kernels: dict[str, Kernel], *arguments: Any) -> Any:
    limit = "its kernels are switched off"
    for backend, kernel in list(kernels.items()):
        try:
            return kernel(*arguments)
        except NotImplementedError as declined:
            limit = str(declined)
        except Exception as error:  # Triton compiles anew for sizes that the check did not have
            if out_of_memory(error):
                raise
            kernels.pop(backend, None)
            _warn(f"The {backend} back end of {name} is switched off: {summary(error)}.")
    raise NotImplementedError(limit)


@functools.cache
def _device_name(device: torch.device) -> str:
    return str(torch.get_device_module(device).get_device_name(device))


@functools.cache
def _warn(message: str) -> None:
    """Gives each warning once, since an operator has several forms."""
    warnings.warn(f"{message} `kimi-hf doctor` checks again and reports.", RuntimeWarning, stacklevel=2)
