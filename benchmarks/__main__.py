"""Checks and times the deep model, the kernels and the slice on a GPU or an NPU: python -m benchmarks"""

import argparse
import dataclasses
import importlib.metadata
import json
import sys
from pathlib import Path

import torch

from kimi_hf.ops.kernel_loader import require_build

from . import deep, k25_slice, long_context, offload, operators, overheads, speculative, training, whole_slice
from .measuring import Ceilings, Row, backend, release_memory

SECTIONS = {
    "deep": deep.measure,
    "deep-training": deep.measure_training,
    "overheads": overheads.measure,
    "long-context": long_context.measure,
    "operators": operators.measure,
    "slice": whole_slice.measure_default,
    "compiled": whole_slice.measure_compiled,
    "loading": whole_slice.measure_loading,
    "offload": offload.measure,
    "training": training.measure,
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


def _skip_autotuning() -> None:
    """Each autotuned kernel takes the configuration that is nearest to four warps and two stages. Ours have none."""
    from triton.runtime.autotuner import Autotuner

    candidates = Autotuner.prune_configs

    def nearest(tuner, arguments):
        return [min(candidates(tuner, arguments), key=lambda x: (abs(x.num_warps - 4), abs(x.num_stages - 2)))]

    Autotuner.prune_configs = nearest


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--json", type=Path, default=Path("benchmark.json"), help="where to write the results")
    parser.add_argument(
        "--untuned-fla", action="store_true", help="spare fla's minutes of tuning, at some cost in speed"
    )
    arguments = parser.parse_args()
    if arguments.untuned_fla:
        _skip_autotuning()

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
    for section in arguments.only:
        for row in SECTIONS[section](ceilings):
            print(_line(row), flush=True)
            rows.append(row)
            results = [dataclasses.asdict(row) | {"verdict": row.verdict} for row in rows]
            arguments.json.write_text(json.dumps(report | {"rows": results}, indent=1) + "\n")
        release_memory()
    if not all(row.correct for row in rows):
        sys.exit("Some results are wrong.")


main()
