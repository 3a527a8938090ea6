"""Check a checkpoint's files against its config, from their headers. With --run, check its results too."""

import argparse
from math import prod
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from ..checkpoint.files import Checkpoint
from ..checkpoint.pretrained import outline
from ..checkpoint.staged_folder import finish
from ..checkpoint.verify import bad_values, raise_problems
from ..diagnosis.fingerprints import Fingerprint, compare_whole, fingerprint_for, first_other_peak
from ..diagnosis.streamed_model import streamed_model
from ..parallel.device_maps import format_size
from ..terminal import plain
from .owner_report import (
    IF_TUNED,
    NO_FINGERPRINT,
    add_fingerprint_option,
    figure,
    format_names,
    new_report,
    save_report,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, or a Hub name, which is then downloaded")
    add("--deep", action="store_true", help="also read every tensor, to find NaN weights and scales")
    add("--finish", action="store_true", help="first complete a save that was cut short at its end")
    add("--run", dest="runs", action="store_true", help="also run it on the CPU, and compare with published results")
    add_fingerprint_option(parser)
    add("--report", metavar="FILE", type=Path, help="write the results of --run to this file")


def run(arguments: argparse.Namespace) -> int:
    if not arguments.runs and (arguments.fingerprint or arguments.report):
        raise ValueError("--fingerprint and --report need --run")
    if arguments.finish:
        finish(Path(arguments.model))
    model, checkpoint = outline(arguments.model)
    fingerprint = fingerprint_for(model, arguments.fingerprint) if arguments.runs else None
    tensors = checkpoint.tensors.values()
    if arguments.deep:
        progress = tqdm(tensors, desc="Reading", unit=" tensors", leave=False, disable=None)
        raise_problems("The checkpoint is damaged", list(bad_values(progress)))
    size = format_size(sum(prod(stored.shape) * stored.dtype.itemsize for stored in tensors))
    print(
        f"{arguments.model} is sound, by its {'headers and values' if arguments.deep else 'headers'}: "
        f"{type(model).__name__}, {len(tensors):,} tensors, {size} in {len(checkpoint.shards)} file(s), "
        + ", ".join(format_names(model))
    )
    return _compare(model, checkpoint, fingerprint, arguments.report) if arguments.runs else 0


def _compare(model: Any, checkpoint: Checkpoint, fingerprint: Fingerprint | None, file: Path | None) -> int:
    report: dict[str, Any] = new_report(model) | {"fingerprint": fingerprint and fingerprint.credit, "layers": []}
    save_report(report, file)
    if fingerprint is None:
        print(f"{NO_FINGERPRINT} It was not run. `kimi-hf doctor MODEL` runs the first layers of any checkpoint.")
        return 0

    def on_layer(entry: dict[str, Any]) -> None:
        report["layers"].append(entry)
        save_report(report, file)
        columns = f"{entry['layer']:>5}{figure(entry['peak'], '.6g'):>12}{entry['published']:>12.6g}"
        print(columns + "  differs" * (not entry["same"]), flush=True)

    print(f"{plain(fingerprint.credit)}\n\n{'layer':>5}{'peak':>12}{'published':>12}", flush=True)
    streamed = streamed_model(type(model), model.config, checkpoint, torch.float32, use_kernels=True)
    report |= compare_whole(streamed, fingerprint, on_layer)
    report["ok"] = report["logits"]["ok"] and report["continuation"]["ok"]
    report["departs_at"] = None if report["ok"] else _first_departure(report)
    save_report(report, file)

    at = report["continuation"]["departs_at"]
    print(f"\nThe largest logits differ by up to {figure(report['logits']['error'], '.2g')}.")
    print("The continuation is the same." if at is None else f"The continuation differs at its token {at}.")
    print(f"{report['tokens_a_second']:.3g} tokens a second in one pass on the CPU, with every expert read from disk.")
    if report["ok"]:
        print("It agrees with the fingerprint.")
    else:
        print(f"It first departs from the fingerprint at {report['departs_at']}. {IF_TUNED} It can still be loaded.")
    return 0 if report["ok"] else 1


def _first_departure(report: dict[str, Any]) -> str:
    """The peaks only say where. A peak is one value of a layer, and the logits depend on all."""
    return first_other_peak(report["layers"]) or ("the continuation" if report["logits"]["ok"] else "the logits")
