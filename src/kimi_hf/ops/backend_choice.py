"""Which back ends run an operator on a device: those that passed their self-check there, fastest first."""

import contextlib
import functools
import hashlib
import inspect
import json
import os
import tempfile
import threading
import warnings
from dataclasses import asdict
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from .ascend_host import software_versions
from .check_cases import CASES
from .fla_backend import fla_installed, kda_prefill_backward
from .kernel_loader import cache_folder
from .self_check import REFERENCE, TOLERANCES, Kernel, Verdict, check, out_of_memory, summary

_lock = threading.Lock()  # one check at a time, or each would spoil the other's timing


def kernels_for(name: str, build: ModuleType | None) -> dict[str, Kernel]:
    """An operator's back ends, by name."""
    sources = {"triton": build, "torch_npu": getattr(build, "vendor", None)}
    kernels = {backend: getattr(at, name) for backend, at in sources.items() if name in getattr(at, "__all__", ())}
    if name == kda_prefill_backward.__name__ and build is not None and fla_installed():
        kernels["fla"] = kda_prefill_backward
    return kernels


def needs_proof(name: str, device: torch.device) -> bool:
    """Whether the operator's back ends are checked before use. On a GPU that is only fla, whose version may be any."""
    return device.type == "npu" or (device.type == "cuda" and name == kda_prefill_backward.__name__)


def ranking(name: str, verdicts: list[Verdict]) -> list[str]:
    """The back ends to try in turn. The reference takes every call, so the list ends with it."""
    passed = sorted((verdict for verdict in verdicts if verdict.status == "passed"), key=lambda v: v.seconds or 0.0)
    order = [verdict.backend for verdict in passed]
    if name == "attention":  # after a cache the reference needs a mask of queries x keys, whatever a short call takes
        order.sort(key=lambda backend: backend == REFERENCE)
    return [*order[: order.index(REFERENCE)], REFERENCE] if REFERENCE in order else [*order, REFERENCE]


@functools.cache
def proven_kernel(
    reference: Kernel, build: ModuleType | None, device: torch.device, dtype: torch.dtype
) -> Kernel | None:
    """A kernel that has been checked on this kind of device, or None if the reference should run."""
    name = reference.__name__
    if not (kernels := kernels_for(name, build)) or dtype not in TOLERANCES:
        return None
    try:
        verdicts = verdicts_for(reference, build, device, dtype)
    except Exception as error:
        if not out_of_memory(error):
            raise
        _warn(f"{name} runs on the torch operator: {device} has no memory left for checking its kernels.")
        return None
    for verdict in verdicts:
        if verdict.status == "failed":
            outcome = "may give wrong results" if verdict.backend == REFERENCE else "is switched off"
            _warn(f"The {verdict.backend} back end of {name} {outcome} for {dtype} on {device}: {verdict.reason}.")
    chosen = {backend: kernels[backend] for backend in ranking(name, verdicts)[:-1]}
    return functools.partial(_first_that_runs, name, chosen) if chosen else None


def verdicts_for(
    reference: Kernel, build: ModuleType | None, device: torch.device, dtype: torch.dtype, afresh: bool = False
) -> list[Verdict]:
    """The stored verdicts for this kind of device and this software. Missing ones are reached and stored."""
    file = _verdict_file(reference, build, device, dtype)
    with _lock:
        if not afresh and (stored := _read(file)):
            return stored
        verdicts = check(reference, kernels_for(reference.__name__, build), device, dtype)
        # Ranks check at the same time. All adopt the first one's verdicts, so that they round alike.
        _write(file, verdicts, replace=afresh or (file.exists() and not _read(file)))
        return verdicts if afresh else _read(file) or verdicts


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


def _warn(message: str) -> None:
    warnings.warn(f"{message} `kimi-hf doctor` checks again and reports.", RuntimeWarning, stacklevel=2)


def _verdict_file(reference: Kernel, build: ModuleType | None, device: torch.device, dtype: torch.dtype) -> Path:
    name = reference.__name__
    setting = (
        torch.get_device_module(device).get_device_name(device),
        software_versions(),
        build and build.__name__,  # holds a digest of the kernels
        (inspect.getsource(reference), CASES[name], TOLERANCES[dtype]),
    )
    digest = hashlib.sha256(repr(setting).encode()).hexdigest()[:16]
    return cache_folder() / "verdicts" / f"{name}-{str(dtype).removeprefix('torch.')}-{digest}.json"


def _read(file: Path) -> list[Verdict]:
    try:
        return [Verdict(**fields) for fields in json.loads(file.read_text())]
    except (OSError, ValueError, TypeError):
        return []


def _write(file: Path, verdicts: list[Verdict], replace: bool) -> None:
    """The file appears whole or not at all. Where it cannot be written, the next process checks again."""
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
            draft = Path(scratch, file.name)
            draft.write_text(json.dumps([asdict(verdict) for verdict in verdicts]))
            (os.replace if replace else os.link)(draft, file)
