"""The part of `doctor` that runs a checkpoint's first layers in the real layout."""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..checkpoint.load import outline_of
from ..checkpoint.pretrained import outline
from ..diagnosis.fingerprints import compare_first_peaks, fingerprint_for, first_other_peak
from ..diagnosis.first_layers import (
    Observed,
    first_layers,
    observe,
    observe_as_a_rank,
    placement_like_the_whole,
    read_ranks,
)
from ..diagnosis.layer_errors import compare_layers
from ..diagnosis.streamed_model import streamed_model
from ..ops.graph_cuts import GRAPH_CLASSES
from ..ops.self_check.compare import summary
from ..parallel.device_maps import parse_size
from ..parallel.launcher import check_device_count, run_on_ranks
from ..parallel.layout_choice import Purpose, choose_layout
from ..parallel.placement import PLACES
from ..parallel.recommendation import recommend
from ..terminal import plain
from .owner_report import IF_TUNED, NO_FINGERPRINT, add_fingerprint_option, figure

_LAYERS = 4  # K3's first four have every kind of sub-layer
_NEED_A_MODEL = ("layers", "devices", "expert_offload", "expert_cache", "fingerprint")


def add_layer_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--layers", type=int, metavar="N", help=f"of MODEL to run, or 0 to read no weights; default: {_LAYERS}")
    add("--devices", type=int, metavar="N", help="run them with a process on each; default: as `serve` would")
    add("--expert-offload", choices=PLACES, help="as you would give it for the whole model")
    add("--expert-cache", metavar="SIZE", help="likewise")
    add_fingerprint_option(parser)


def refuse_layer_options(arguments: argparse.Namespace) -> None:
    for name in _NEED_A_MODEL:
        if getattr(arguments, name) is not None:
            raise ValueError(f"--{name.replace('_', '-')} needs a MODEL")


class LayerCheck:
    def __init__(self, arguments: argparse.Namespace) -> None:
        """Raises for any mistake in the options, before anything runs."""
        self.name, self.dtype, self.ranks = arguments.model, getattr(torch, arguments.dtype), arguments.devices
        self.model, self.checkpoint = outline(self.name)
        total = self.model.config.get_text_config().num_hidden_layers
        self.count = min(_LAYERS, total) if arguments.layers is None else arguments.layers
        if not 0 <= self.count <= total:
            raise ValueError(f"--layers is {self.count}; it must be from 0 to the model's {total}")
        cache = None if arguments.expert_cache is None else parse_size(arguments.expert_cache, "--expert-cache")
        self.purpose = Purpose(expert_offload=arguments.expert_offload, expert_cache=cache)
        self.fingerprint = fingerprint_for(self.model, arguments.fingerprint)
        self.settings, self.layout = None, "One process."
        if self.ranks is not None:
            check_device_count(self.ranks)
            self.settings, self.layout = choose_layout(self.model, self.ranks, self.purpose)
        elif arguments.device is None and (found := recommend(self.model, self.purpose)):  # as the other commands do
            self.ranks, (self.settings, self.layout) = found.devices, found.choice

    def run(self, device: torch.device) -> dict[str, Any]:
        """Runs the layers, and gives their section of the report, with whatever was found before any error."""
        section: dict[str, Any] = {"layers": self.count, "layout": self.layout, "problems": []}
        try:
            self._fill(section, device)
        except Exception as error:  # drivers and ranks each fail in their own way, and the report matters most then
            section["problems"].append(f"The first layers cannot be checked: {summary(error)}")
        return section

    def _fill(self, section: dict[str, Any], device: torch.device) -> None:
        config, problems = first_layers(self.model.config, self.count), section["problems"]
        first = outline_of(type(self.model), config, self.checkpoint)
        placement = placement_like_the_whole(self.model, first, device, self.settings, self.purpose)
        section["expert_offload"] = placement.get("expert_offload")
        seen = self._observe(config, placement)
        section["captured"] = all(rank.captured for rank in seen)
        section["tokens_a_second"] = min(rank.tokens_a_second for rank in seen)
        section["cold_share"] = sum(rank.cold_share for rank in seen) / len(seen)
        if device.type in GRAPH_CLASSES and not section["captured"]:
            problems.append("Decoding ran without captured graphs, which is slower.")

        reference = partial(streamed_model, type(self.model), config, self.checkpoint, use_kernels=False)
        section["parts"] = compare_layers(reference, seen, self.dtype)
        section["departs_at"] = next((part["name"] for part in section["parts"] if not part["ok"]), None)
        if section["departs_at"]:
            problems.append(f"The layout first departs from the reference at {section['departs_at']}.")
        section["fingerprint"] = self.fingerprint and self.fingerprint.credit
        if self.fingerprint is not None:  # a fault in reading the files is the reference's too
            section["peaks"] = compare_first_peaks(reference(torch.float32), self.fingerprint)
            if any(entry["confirmed"] and not entry["ok"] for entry in section["peaks"]):
                layer = first_other_peak(section["peaks"])
                problems.append(f"The reference first departs from the fingerprint at {layer}. {IF_TUNED}")

    def _observe(self, config: Any, placement: dict[str, Any]) -> list[Observed]:
        if self.ranks is None:
            return [observe(self.name, config, self.dtype, placement)]
        with tempfile.TemporaryDirectory() as folder:
            run_on_ranks(self.ranks, observe_as_a_rank, Path(folder), self.name, config, self.dtype, placement)
            return read_ranks(Path(folder), self.ranks)


def print_layers(section: dict[str, Any]) -> None:
    if "parts" in section:
        print(f"\n{'error in':<14}{'prompt':>10}{'decoding':>10}{'allowed':>10}{'same experts':>14}  status")
    for part in section.get("parts", ()):
        errors = "".join(f"{figure(part[key], '.1e'):>10}" for key in ("prompt_error", "decoding_error", "tolerance"))
        same = "-" if part["same_experts"] is None else f"{part['same_experts']:.0%}"
        print(f"{part['name']:<14}{errors}{same:>14}  {'passed' if part['ok'] else 'failed'}")
    if "captured" in section:
        print(
            f"\n{section['tokens_a_second']:.1f} tokens a second through {section['layers']} layer(s), "
            f"{'in' if section['captured'] else 'without'} graphs. "
            f"{section['cold_share']:.0%} of the experts used were cold."
        )
    if "fingerprint" in section and section["fingerprint"] is None:
        print(NO_FINGERPRINT)
    elif "peaks" in section and all(entry["ok"] for entry in section["peaks"]):
        print("These layers agree with the fingerprint.")
    elif "peaks" in section and all(entry["ok"] for entry in section["peaks"] if entry["confirmed"]):
        print(
            f"The peaks differ from the fingerprint's from {first_other_peak(section['peaks'])} on, but not those that "
            "its sources agree on. `kimi-hf verify MODEL --run` tells whether the results differ too."
        )
    for problem in section["problems"]:
        print(f"\nProblem: {plain(problem)}")
