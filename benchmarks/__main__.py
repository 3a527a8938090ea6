"""Checks and times a rank, the deep model, the kernels and the slice on a GPU or an NPU: python -m benchmarks"""

import argparse
import dataclasses
import importlib.metadata
import json
import sys
from pathlib import Path

import torch

from kimi_hf.ops.kernel_loader import require_build

from . import (
    deep,
    first_step,
    k25_slice,
    long_context,
    offload,
    operators,
    overheads,
    rank,
    rank_formats,
    rank_training,
    speculative,
    training,
    whole_slice,
)
from .measuring import Ceilings, Row, backend, release_memory

SECTIONS = {
    "operators": operators.measure,  # before any training, which would keep the peer, fla, from tuning itself
    "rank": rank.measure,
    "rank-formats": rank_formats.measure,
    "rank-training": rank_training.measure,
    "deep": deep.measure,
    "deep-training": deep.measure_training,
    "overheads": overheads.measure,
    "long-context": long_context.measure,
    "slice": whole_slice.measure_default,
    "compiled": whole_slice.measure_compiled,
    "loading": whole_slice.measure_loading,
    "offload": offload.measure,
    "training": training.measure,
    "first-step": first_step.measure,
    "speculative": speculative.measure,
    "k25": k25_slice.measure,
    "experts": operators.measure_experts,  # last, since the others need all of an 80 GB card
}
_COLUMNS = "{:<56}{:>12}{:>9}{:>9}{:>9}{:>11}  {:<22}{}"


def _line(row: Row) -> str:
    floor, peer = ("" if x is None else f"{x:.4g}" for x in (row.floor, row.peer_value))
    errors = ("" if x is None else f"{x:.1e}" for x in (row.error, row.torch_error))
    return _COLUMNS.format(row.name, f"{row.value:.4g} {row.unit:<2}", floor, peer, *errors, row.target, row.verdict)


def _versions() -> dict[str, str]:
    wanted = {"torch", "torch-npu", "triton", "triton-ascend", "transformers", "fla-core"}
    return {
        name: d.version
        for d in reversed(list(importlib.metadata.distributions()))
        if (name := d.name.replace("_", "-")) in wanted
    }


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--json", type=Path, default=Path("benchmark.json"), help="where to write the results")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    ceilings, rows = Ceilings().measured(), []
    require_build()
    report = {"device": backend().get_device_name(), **_versions(), **dataclasses.asdict(ceilings)}
    print(
        ", ".join(
            f"{key} {value:.4g}" if isinstance(value, float) else f"{key} {value}" for key, value in report.items()
        )
    )
    print(_COLUMNS.format("", "measured   ", "floor", "peer", "error", "torch's", "target", ""))
    for section in sorted(arguments.only, key=list(SECTIONS).index):
        for row in SECTIONS[section](ceilings):
            print(_line(row), flush=True)
            rows.append(row)
            results = [dataclasses.asdict(row) | {"verdict": row.verdict} for row in rows]
            arguments.json.write_text(json.dumps(report | {"rows": results}, indent=1) + "\n")
        release_memory()
    if not all(row.correct for row in rows):
        sys.exit("Some results are wrong.")


main()
