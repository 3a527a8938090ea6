"""What `doctor` and `verify --run` share: the report that owners are asked to send."""

import argparse
import platform
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from ..checkpoint.json_files import write_json_object
from ..checkpoint.writing import formats_in
from ..ops.ascend_host import package_version, software_versions

_PACKAGES = ("kimi-hf", "transformers", "accelerate", "kernels")
NO_FINGERPRINT = "This checkpoint has no fingerprint: results are published only for Kimi K3 as it was released."
IF_TUNED = "A tuned model departs too."


def add_fingerprint_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--fingerprint", metavar="FILE", type=Path, help="results to compare with; default: K3's")


def new_report(model: PreTrainedModel | None) -> dict[str, Any]:
    """Starts a report on the software and the checkpoint. It names no folder, since it is for a public tracker."""
    versions = {"python": platform.python_version()} | {name: package_version(name) for name in _PACKAGES}
    report: dict[str, Any] = {"platform": platform.platform(), "versions": versions | software_versions()}
    if model is not None:
        layers = model.config.get_text_config().num_hidden_layers
        report["model"] = {"class": type(model).__name__, "layers": layers, "formats": format_names(model)}
    return report


def format_names(model: PreTrainedModel) -> list[str]:
    kinds = sorted({str(form) for form in formats_in(model)}) or ["floating point"]
    return [*kinds, "rotated"] if model.config.get_text_config().quarot else kinds


def save_report(report: dict[str, Any], file: Path | None) -> None:
    if file is not None:
        write_json_object(file, report)


def figure(value: float | None, form: str) -> str:
    """Formats a number of a report, in which None stands for a value that is not finite."""
    return "NaN" if value is None else format(value, form)
