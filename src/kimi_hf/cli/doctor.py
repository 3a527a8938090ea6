"""Check the installation, and compare every operator's back ends with its reference. Exits with 1 on any failure."""

import argparse
import inspect
import json
import platform
from dataclasses import asdict
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ..ops.ascend_host import installation_problems, package_version, software_versions
from ..ops.backend_choice import kernels_for, needs_proof, ranking, verdicts_for
from ..ops.check_cases import CASES
from ..ops.host_kernel import require_host_kernel
from ..ops.kernel_loader import interpreting, require_build, switched_off
from ..ops.operators import TORCH_ONLY
from ..ops.self_check import REFERENCE, check, summary

_PACKAGES = ("kimi-hf", "transformers", "accelerate", "kernels")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", metavar="DEVICE", help="such as npu:3; default: the first accelerator, or the CPU")
    parser.add_argument(
        "--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16", help="default: %(default)s"
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON, for a bug tracker")


def run(arguments: argparse.Namespace) -> int:
    devices, problems, build = _devices(), installation_problems(), None
    if not problems and package_version("torch-npu") and "npu:0" not in devices:
        problems.append("torch_npu sees no NPU. Check the driver with `npu-smi info`, and ASCEND_RT_VISIBLE_DEVICES.")
    wanted = arguments.device or next(iter(devices))
    if not (matches := [name for name in devices if name in (wanted, f"{wanted}:0")]):
        raise ValueError(f"There is no {wanted} here, only {', '.join(devices)}. {' '.join(problems)}")
    device = torch.device(matches[0])

    if (device.type in ("npu", "cuda") or interpreting()) and not switched_off():
        try:
            build = require_build()
        except RuntimeError as error:
            problems.append(" ".join(str(error).split()))
    report: dict[str, Any] = {
        "platform": platform.platform(),
        "versions": {"python": platform.python_version()}
        | {name: package_version(name) for name in _PACKAGES}
        | software_versions(),
        "devices": devices,
        "device": str(device),
        "dtype": arguments.dtype,
        "build": build and {"variant": Path(str(build.__file__)).parent.name, "id": build.__name__},
        "host kernel": _host_kernel(problems),
        "problems": problems,
    }
    if not arguments.json:  # before the checks, which take a while, and which a driver can abort
        _print_setting(report)
    report["operators"] = {}
    for name in CASES:
        report["operators"][name] = entry = _check_operator(name, build, device, getattr(torch, arguments.dtype))
        if not arguments.json:
            _print_operator(name, entry)

    verdicts = [verdict for entry in report["operators"].values() for verdict in entry["backends"]]
    report["ok"] = not problems and all(verdict["status"] != "failed" for verdict in verdicts)
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        print("\nAll is well." if report["ok"] else "\nSomething is wrong: see the problems and failures above.")
    return 0 if report["ok"] else 1


def _host_kernel(problems: list[str]) -> str | None:
    if switched_off():
        return None
    try:
        kernel = require_host_kernel()
    except Exception as error:  # the Hub, the digest check and compilers each fail in their own way
        problems.append(f"Experts cannot be multiplied on the host's cores: {summary(error)}")
        return None
    return f"{kernel.cores.instruction_set} on {kernel.cores.threads} threads, error {kernel.error:.1e}"


def _devices() -> dict[str, str]:
    found: dict[str, str] = {}
    for kind in ("npu", "cuda"):
        if (module := getattr(torch, kind, None)) and module.is_available():
            found |= {f"{kind}:{index}": module.get_device_name(index) for index in range(module.device_count())}
    return found | {"cpu": platform.machine()}


def _check_operator(name: str, build: ModuleType | None, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    reference = inspect.unwrap(getattr(TORCH_ONLY, name))
    if needs_proof(name, device):
        verdicts = verdicts_for(reference, build, device, dtype, afresh=True)
        in_use = ranking(name, verdicts)[0]
    else:  # here a kernel always runs, if there is one
        kernels = {backend: kernel for backend, kernel in kernels_for(name, build).items() if backend == "triton"}
        verdicts, in_use = check(reference, kernels, device, dtype), next(iter(kernels), REFERENCE)
    return {"in_use": in_use, "backends": [asdict(verdict) for verdict in verdicts]}


def _print_setting(report: dict[str, Any]) -> None:
    build = report["build"]
    lines = {
        "platform": report["platform"],
        **{name: version or "not found" for name, version in report["versions"].items()},
        **report["devices"],
        "kernel build": f"{build['variant']} ({build['id']})" if build else "none",
        "host kernel": report["host kernel"] or "none",
        "checking": f"{report['dtype']} on {report['device']}",
    }
    for name, text in lines.items():
        print(f"{name:<16}{text}")
    for problem in report["problems"]:
        print(f"\nProblem: {problem}")
    print(f"\n{'operator':<25}{'back end':<11}{'error':>8}{'time':>13}  status", flush=True)


def _print_operator(name: str, entry: dict[str, Any]) -> None:
    for verdict in entry["backends"]:
        error = "-" if verdict["error"] is None else f"{verdict['error']:.1e}"
        time = "-" if verdict["seconds"] is None else f"{verdict['seconds'] * 1e3:.3f} ms"
        status = verdict["status"] + (", in use" if verdict["backend"] == entry["in_use"] else "")
        reason = f": {verdict['reason']}" if verdict["reason"] else ""
        print(f"{name:<25}{verdict['backend']:<11}{error:>8}{time:>13}  {status}{reason}", flush=True)
