"""Check the installation, each operator's back ends, and a model's first layers in their layout. Fails with 1."""

import argparse
import inspect
import json
import platform
from dataclasses import asdict
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from transformers import PreTrainedModel

from ..ops.ascend_host import installation_problems, package_version, speed_problems
from ..ops.dispatch import TORCH_ONLY
from ..ops.host_kernel import require_host_kernel
from ..ops.kernel_loader import interpreting, require_build, switched_off
from ..ops.self_check.cases import CASES, COMMON_FORMS, PHASES, Form
from ..ops.self_check.choice import kernels_for, needs_proof, ranking, stored_verdicts, verdicts_for
from ..ops.self_check.compare import REFERENCE, check, summary
from ..parallel.hardware import Hardware
from ..parallel.npu import calls_of
from .doctor_layers import LayerCheck, add_layer_options, print_layers, refuse_layer_options
from .owner_report import new_report, save_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", nargs="?", help="check its operators, and run its first layers")
    parser.add_argument("--device", metavar="DEVICE", help="such as npu:3; default: the first accelerator, or the CPU")
    parser.add_argument(
        "--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16", help="default: %(default)s"
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON, for a bug tracker")
    parser.add_argument(
        "--report", metavar="FILE", type=Path, help="also time memory and links, and write it all to this file"
    )
    parser.add_argument("--retry", action="store_true", help="also try back ends that have ended a process")
    add_layer_options(parser)


def run(arguments: argparse.Namespace) -> int:
    devices, problems, build = _devices(), installation_problems(), None
    if not problems and package_version("torch-npu") and "npu:0" not in devices:
        problems.append("torch_npu sees no NPU. Check the driver with `npu-smi info`, and ASCEND_RT_VISIBLE_DEVICES.")
    wanted = arguments.device or next(iter(devices))
    if not (matches := [name for name in devices if name in (wanted, f"{wanted}:0")]):
        raise ValueError(f"There is no {wanted} here, only {', '.join(devices)}. {' '.join(problems)}")
    if arguments.model is None:
        refuse_layer_options(arguments)
    layers = None if arguments.model is None else LayerCheck(arguments)
    device, model = torch.device(matches[0]), layers.model if layers else None

    if (device.type in ("npu", "cuda") or interpreting()) and not switched_off():
        try:
            build = require_build()
        except RuntimeError as error:
            problems.append(" ".join(str(error).split()))
    if device.type == "npu":
        problems += speed_problems()
    if (failure := getattr(build, "triton_failure", None)) is not None:
        problems.append(f"Triton does not load: {summary(failure)}")
    if arguments.retry and device.type != "cpu":
        stored_verdicts(build, device).forget_fatal()
    report: dict[str, Any] = new_report(model) | {
        "devices": devices,
        "device": str(device),
        "dtype": arguments.dtype,
        "build": build and {"variant": Path(str(build.__file__)).parent.name, "id": build.__name__},
        "host kernel": _host_kernel(problems),
        "rates": _rates(device, problems) if arguments.report else {},
        "problems": problems,
        "operators": {},
    }

    if not arguments.json:  # before the checks, which take a while, and which a driver can abort
        _print_setting(report)
    for name, form in (calls := _calls(model)):
        save_report(report, arguments.report)
        entry = _check_operator(name, form, build, device, getattr(torch, arguments.dtype))
        several = sum(other == name for other, _ in calls) > 1
        label = " ".join([name, *(f"{key}={value}" for key, value in form.items() if several)]).replace("torch.", "")
        report["operators"][label] = entry
        if not arguments.json:
            _print_operator(label, entry)

    if layers and layers.count:
        save_report(report, arguments.report)
        if not arguments.json:
            print(f"\nRunning the first {layers.count} layer(s). {layers.layout}", flush=True)
        report["first_layers"] = section = layers.run(device)
        problems += section["problems"]
        if not arguments.json:
            print_layers(section)

    verdicts = [verdict for entry in report["operators"].values() for verdict in entry["backends"]]
    report["ok"] = not problems and all(verdict["status"] != "failed" for verdict in verdicts)
    save_report(report, arguments.report)
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        print("\nAll is well." if report["ok"] else "\nSomething is wrong: see the problems and failures above.")
    return 0 if report["ok"] else 1


def _calls(model: PreTrainedModel | None) -> list[tuple[str, Form]]:
    if model is not None:
        return calls_of(model)
    return [(name, form) for name in CASES for form in COMMON_FORMS.get(name, [{}])]


def _rates(device: torch.device, problems: list[str]) -> dict[str, float]:
    """Measures the rates from which `kimi-hf plan` estimates speed, in 10^9 bytes or operations a second."""
    if device.type == "cpu":
        return {}
    try:
        hardware = Hardware().measured()
    except Exception as error:  # drivers each fail in their own way, and the operators are still worth checking
        problems.append(f"The machine cannot be timed: {summary(error)}")
        return {}
    peer = ["peer_bandwidth"] * (torch.accelerator.device_count() > 1)
    names = "device_bandwidth", "device_flops", "link_bandwidth", "host_bandwidth", *peer
    return {name: round(getattr(hardware, name) / 1e9, 1) for name in names}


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


def _check_operator(
    name: str, form: Form, build: ModuleType | None, device: torch.device, dtype: torch.dtype
) -> dict[str, Any]:
    reference = inspect.unwrap(getattr(TORCH_ONLY, name))
    if needs_proof(name, device):
        verdicts = verdicts_for(reference, build, device, dtype, form, afresh=True)
        in_use = [ranking(name, verdicts, phase)[0] for phase in PHASES]
    else:  # here a kernel always runs, if there is one
        kernels = {backend: kernel for backend, kernel in kernels_for(name, build).items() if backend == "triton"}
        verdicts = check(reference, kernels | {REFERENCE: reference}, device, dtype, form)
        in_use = [next(iter(kernels), REFERENCE)] * 2
    return {"in_use": in_use[0], "in_use_for_prompts": in_use[1], "backends": [asdict(x) for x in verdicts]}


def _print_setting(report: dict[str, Any]) -> None:
    build = report["build"]
    lines = {
        "platform": report["platform"],
        **{name: version or "not found" for name, version in report["versions"].items()},
        **report["devices"],
        "kernel build": f"{build['variant']} ({build['id']})" if build else "none",
        "host kernel": report["host kernel"] or "none",
        **{name: f"{rate} G/s" for name, rate in report["rates"].items()},
        "checking": f"{report['dtype']} on {report['device']}",
    }
    for name, text in lines.items():
        print(f"{name:<22}{text}")
    for problem in report["problems"]:
        print(f"\nProblem: {problem}")
    print(f"\n{'operator':<25}{'back end':<11}{'error':>8}{PHASES[0]:>13}{PHASES[1]:>13}  status", flush=True)


def _print_operator(label: str, entry: dict[str, Any]) -> None:
    name, _, form = label.partition(" ")
    if form:
        print(f"  with {form}:")
    for verdict in entry["backends"]:
        error = "-" if verdict["error"] is None else f"{verdict['error']:.1e}"
        times = (f"{verdict['seconds'][x] * 1e3:.3f} ms" if x in verdict["seconds"] else "-" for x in PHASES)
        chosen = zip(PHASES, (entry["in_use"], entry["in_use_for_prompts"]), strict=True)
        uses = [phase for phase, backend in chosen if backend == verdict["backend"]]
        status = verdict["status"] + (", in use" if uses else "") + (f" for {uses[0]}" if len(uses) == 1 else "")
        reason = f": {verdict['reason']}" if verdict["reason"] else ""
        columns = f"{name:<25}{verdict['backend']:<11}{error:>8}{''.join(f'{time:>13}' for time in times)}"
        print(f"{columns}  {status}{reason}", flush=True)
