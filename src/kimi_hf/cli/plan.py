"""Work out, without reading them, where a checkpoint's weights go on a host's devices, and how fast it then runs."""

import argparse
import json
import math
import sys
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from ..checkpoint.files import Source, folder_at_hand
from ..checkpoint.pretrained import empty_model, model_class_of
from ..formats.modelslim import DESCRIPTION_NAME
from ..parallel.device_maps import parse_size
from ..parallel.hardware import PROFILES, Hardware, profile_for
from ..parallel.host_plan import HostPlan
from ..parallel.memory import Workload
from ..training.adapter_options import expert_layers
from ..upstream.methods import Model
from .plan_report import report

_LORA_RANK, _MOST_DEVICES = 8, 1024
_MOST_TOKENS, _LARGEST_COUNT = 1 << 32, 1 << 16
_BANDWIDTHS = {
    "device_bandwidth": "of a device's memory",
    "link_bandwidth": "from the host to one device",
    "host_bandwidth": "of the host's memory, read by all cores",
    "peer_bandwidth": "between devices",
    "disk_bandwidth": "of the checkpoint's disk",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder or a Hub name; config.json is enough")
    add("--devices", type=int, required=True, metavar="N")
    add("--memory", required=True, metavar="SIZE", help="of each device, such as 64GiB")
    add("--host-memory", metavar="SIZE", help="for experts; the rest stay on disk. Default: as much as they need")
    add("--expert-cache", metavar="SIZE", help="on each device. Default: all that is spare")
    add("--context", type=int, default=8192, metavar="N", help="tokens in each row. Default: %(default)s")
    add("--batch", type=int, default=1, metavar="N", help="default: %(default)s")
    add("--train", action="store_true", help="leave room for LoRA, with AdamW and gradient checkpointing")
    add("--lora-rank", type=int, metavar="R", help=f"default: {_LORA_RANK}")
    add("--lora-experts", metavar="LAYERS", help='adapt the routed experts of these layers too: "all", or "5,80-92"')
    add("--json", action="store_true", help="print the plan as a `device_map` for `from_pretrained`")

    speeds = parser.add_argument_group("speeds", "Those that are not given or measured come from the host's profile.")
    add = speeds.add_argument
    add(
        "--profile",
        type=str.lower,
        choices=PROFILES,
        help="the kind of host. Default: this machine's, or without an accelerator a2, and a3 for more than 8 devices",
    )
    add("--measure", action="store_true", help="measure them on this machine, all but the disk's")
    for name, what in _BANDWIDTHS.items():
        add(f"--{name.replace('_', '-')}", metavar="SIZE", help=f"{what}, a second. {_defaults(name, 1e9, 'GB')}")
    add("--tflops", type=float, metavar="T", help=f"of a device, in bfloat16. {_defaults('device_flops', 1e12)}")
    add("--cores", type=int, metavar="N", help=f"of the host. {_defaults('cores', 1)}")


def _defaults(name: str, size: float, unit: str = "") -> str:
    return ", ".join(f"{kind}: {getattr(profile, name) / size:.0f}{unit}" for kind, profile in PROFILES.items())


def run(arguments: argparse.Namespace) -> None:
    _check(arguments)
    memory = parse_size(arguments.memory, "--memory")
    host = sys.maxsize if arguments.host_memory is None else parse_size(arguments.host_memory, "--host-memory")
    cache = None if arguments.expert_cache is None else parse_size(arguments.expert_cache, "--expert-cache")
    given, training = _given_rates(arguments), _training(arguments)
    inference = replace(training, lora_rank=None, lora_experts=())

    plan = HostPlan(training if arguments.train else inference, arguments.devices, memory, host, cache)
    if arguments.json:
        print(json.dumps(plan.layout.device_map() | plan.places, indent=1))
        return
    profile = PROFILES[arguments.profile] if arguments.profile else profile_for(arguments.devices)
    hardware = replace(Hardware().measured() if arguments.measure else profile, **given)
    print(report(plan, inference, training, hardware))


def _check(arguments: argparse.Namespace) -> None:
    for name in ("devices", "context", "batch", "lora_rank", "tflops", "cores"):
        if (value := getattr(arguments, name)) is not None and not 0 < value < math.inf:
            raise ValueError(f"--{name.replace('_', '-')} must be positive")
    if arguments.devices > _MOST_DEVICES:
        raise ValueError(f"--devices counts those of one host, and must not exceed {_MOST_DEVICES}")
    if arguments.context * arguments.batch > _MOST_TOKENS:
        raise ValueError(f"--context times --batch must not exceed {_MOST_TOKENS:,}")
    for name in ("cores", "lora_rank"):
        if (getattr(arguments, name) or 0) > _LARGEST_COUNT:
            raise ValueError(f"--{name.replace('_', '-')} must not exceed {_LARGEST_COUNT:,}")
    if arguments.tflops is not None and not 1e-6 <= arguments.tflops <= 1e6:
        raise ValueError("--tflops must lie between 0.000001 and 1,000,000; it counts 10^12 operations a second")
    if arguments.measure and arguments.profile:
        raise ValueError("--measure takes this machine's profile, so leave --profile out")
    if not arguments.train and (arguments.lora_rank, arguments.lora_experts) != (None, None):
        raise ValueError("--lora-rank and --lora-experts need --train")


def _given_rates(arguments: argparse.Namespace) -> dict[str, Any]:
    given: dict[str, Any] = {"cores": arguments.cores, "device_flops": arguments.tflops and arguments.tflops * 1e12}
    for name in _BANDWIDTHS:
        if (text := getattr(arguments, name)) is not None:
            option = f"--{name.replace('_', '-')}"
            given[name] = parse_size(text.removesuffix("/s"), option)
            if given[name] < 1e6:
                raise ValueError(f"{option} is {text} bytes a second; give a unit, as in 23GB")
    return {name: value for name, value in given.items() if value is not None}


def _on_meta_device(name: str) -> Any:
    model_class = model_class_of(name)
    config = model_class.config_class.from_pretrained(name)
    if (folder := folder_at_hand(name)) is not None:
        with suppress(FileNotFoundError):  # ModelSlim's formats show in the weights' headers, and not in the config
            return empty_model(folder)
    if Source.of(name, {}).find(DESCRIPTION_NAME) is not None:
        raise FileNotFoundError(f"{name} is ModelSlim's, whose sizes show only in its shards. Download them first")
    with torch.device("meta"):
        return Model.from_config.of(model_class)(config, dtype=config.dtype or torch.bfloat16)


def _training(arguments: argparse.Namespace) -> Workload:
    model = _on_meta_device(arguments.model)
    adapted = expert_layers(arguments.lora_experts, model, "--lora-experts")
    return Workload(model, arguments.context, arguments.batch, arguments.lora_rank or _LORA_RANK, adapted)
