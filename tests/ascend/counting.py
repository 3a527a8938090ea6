"""The Ascend build in triton-ascend 3.6. Run this with its Python, and with $KIMI_HF_MLIR for the counts.

    python -m tests.ascend.counting lower CHIP                     # prints the number of forms, and those that fail
    python -m tests.ascend.counting count > tests/ascend/counts.csv

A row of the counts is a launch. It has the most of each thing that any one core issues, and the bytes that all cores
move together.
"""

import csv
import runpy
import sys

import torch

from tests.ascend.calls import CHIPS, ESTIMATED, OTHERS, build_for, lowered_calls
from tests.ascend.counters import FIELDS, count
from tests.ascend.device_ir import LoweringError, device_ir
from tests.ops.launches import OPS, describe_launch, record_launches


class Unfilled(runpy.run_path(str(OPS / "self_check" / "samples.py"))["Samples"]):
    """Only indices and lengths steer a kernel, so weights and activations take no time and no memory."""

    def _normal(self, *shape, wide=False, **_):
        return torch.empty(shape, dtype=torch.float32 if wide else self.dtype)

    def _bytes(self, *shape, **_):
        return torch.empty(shape, dtype=torch.uint8)


def lower(chip):
    launches, failures = record_launches(build := build_for(chip), lowered_calls(build)), []
    for launch in launches:
        try:
            device_ir(launch, CHIPS[chip][0])
        except LoweringError as error:
            failures.append(f"{launch.name} {launch.constants}: {error}")
    print(len(launches))
    sys.exit("\n".join(failures) or None)


def counted(chip, calls):
    build, rows = build_for(chip), []

    def note(kernel, tasks, first, *arguments, **named):
        launch = describe_launch("", kernel, (tasks, first, *arguments), named)
        programs = min(tasks, build.backend.target.cores(first, cube="PRECISION" in kernel.arg_names))
        cores = count(launch, CHIPS[chip][0], programs)
        most = [(sum if field == "bytes" else max)(core[field] for core in cores) for field in FIELDS]
        rows.append([chip, label, kernel.fn.__name__, programs, *most])

    for name, module in list(sys.modules.items()):
        if name.startswith(f"{build.__name__}.") and hasattr(module, "launch"):
            module.launch = note
    for label, (operator, sizes, *instead) in calls.items():  # noqa: B007
        torch.manual_seed(0)
        arguments = getattr(Unfilled("cpu", torch.bfloat16), operator)(**sizes)
        instead[0](build, *arguments) if instead else getattr(build, operator)(*arguments)
    return rows


if __name__ == "__main__":
    if sys.argv[1] == "lower":
        lower(sys.argv[2])
    header = ["chip", "call", "kernel", "programs", *FIELDS]
    rows = [header, *counted("A2", ESTIMATED | OTHERS), *counted("A3", ESTIMATED)]
    csv.writer(sys.stdout, lineterminator="\n").writerows(rows)
