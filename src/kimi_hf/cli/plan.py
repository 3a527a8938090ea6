"""Work out, without reading them, where a checkpoint's weights go on a host's devices, and how fast it then runs."""

import argparse
import json
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..checkpoint.pretrained import empty_model, model_class_of
from ..experts.routed_experts import routed_experts
from ..parallel.device_maps import Device, format_size, parse_size
from ..parallel.estimates import Hardware, HostPlan
from ..parallel.memory import Workload
from ..training.setup import expert_layers
from ..upstream.methods import Model

_LORA_RANK, _MOST_DEVICES = 8, 1024
_REPLY_TOKENS = 1000  # after a prompt, for weighing the two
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

    speeds = parser.add_argument_group("speeds", "Those that are not given or measured stand for an Ascend 910B host.")
    add, tflops = speeds.add_argument, Hardware.device_flops / 1e12
    add("--measure", action="store_true", help="measure them on this machine, all but the disk's")
    for name, what in _BANDWIDTHS.items():
        default = f"{getattr(Hardware, name) / 1e9:.0f}GB"
        add(f"--{name.replace('_', '-')}", metavar="SIZE", help=f"{what}, a second. Default: {default}")
    add("--tflops", type=float, metavar="T", help=f"of a device, in bfloat16. Default: {tflops:.0f}")
    add("--cores", type=int, metavar="N", help=f"of the host. Default: {Hardware.cores}")


def run(arguments: argparse.Namespace) -> None:
    _check(arguments)
    memory = parse_size(arguments.memory, "--memory")
    host = sys.maxsize if arguments.host_memory is None else parse_size(arguments.host_memory, "--host-memory")
    cache = None if arguments.expert_cache is None else parse_size(arguments.expert_cache, "--expert-cache")
    hardware, training = _hardware(arguments), _training(arguments)
    inference = replace(training, lora_rank=None, lora_experts=())

    plan = HostPlan(training if arguments.train else inference, arguments.devices, memory, host, cache)
    if arguments.json:
        print(json.dumps(plan.layout.device_map() | plan.places, indent=1))
        return
    sections = _table(plan), _summary(plan), _speeds(plan, inference, training, hardware)
    print("\n\n".join("\n".join(lines) for lines in sections))


def _check(arguments: argparse.Namespace) -> None:
    for name in ("devices", "context", "batch", "lora_rank", "tflops", "cores"):
        if (value := getattr(arguments, name)) is not None and not 0 < value < math.inf:
            raise ValueError(f"--{name.replace('_', '-')} must be positive")
    if arguments.devices > _MOST_DEVICES:
        raise ValueError(f"--devices counts those of one host, and must not exceed {_MOST_DEVICES}")
    if not arguments.train and (arguments.lora_rank, arguments.lora_experts) != (None, None):
        raise ValueError("--lora-rank and --lora-experts need --train")


def _hardware(arguments: argparse.Namespace) -> Hardware:
    given: dict[str, Any] = {"cores": arguments.cores, "device_flops": arguments.tflops and arguments.tflops * 1e12}
    for name in _BANDWIDTHS:
        if (text := getattr(arguments, name)) is not None:
            option = f"--{name.replace('_', '-')}"
            given[name] = parse_size(text.removesuffix("/s"), option)
            if given[name] < 1e6:
                raise ValueError(f"{option} is {text} bytes a second; give a unit, as in 23GB")
    hardware = Hardware().measured() if arguments.measure else Hardware()
    return replace(hardware, **{name: value for name, value in given.items() if value is not None})


def _on_meta_device(name: str) -> Any:
    model_class = model_class_of(name)
    config = model_class.config_class.from_pretrained(name)
    if Path(name).is_dir():
        with suppress(FileNotFoundError):  # ModelSlim's formats show in the weights' headers, and not in the config
            return empty_model(name)
    with torch.device("meta"):
        return Model.from_config.of(model_class)(config, dtype=config.dtype or torch.bfloat16)


def _training(arguments: argparse.Namespace) -> Workload:
    model = _on_meta_device(arguments.model)
    adapted = expert_layers(arguments.lora_experts, model, "--lora-experts")
    return Workload(model, arguments.context, arguments.batch, arguments.lora_rank or _LORA_RANK, adapted)


def _aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True))


def _table(plan: HostPlan) -> Iterator[str]:
    kept = "training" if plan.workload.trains else "attention"
    heading = "device", "layers", "dense", "experts", "of its experts", kept, "free"
    return _aligned([heading, *(_row(plan, device) for device in plan.layout.blocks)])


def _row(plan: HostPlan, device: Device) -> tuple[str, ...]:
    blocks, layout = plan.layout.blocks[device], plan.layout
    numbers = [number for block in blocks if (number := block.name.rpartition(".")[2]).isdigit()]
    dense, reserved = sum(block.dense for block in blocks), sum(block.reserved for block in blocks)
    experts = layout.caches.get(device, 0) + sum(block.experts for block in blocks if block not in layout.offloaded)
    total, cold = sum(block.experts for block in blocks), sum(plan.cold.get(block, 0) for block in blocks)
    layers, share = "-".join(dict.fromkeys(numbers[:1] + numbers[-1:])), f"{1 - cold / total:.0%}" if total else "-"
    free = plan.workload.usable(plan.memory) - dense - experts - reserved
    return (
        str(device),
        layers or "none",
        *map(format_size, (dense, experts)),
        share,
        *map(format_size, (reserved, free)),
    )


def _summary(plan: HostPlan) -> Iterator[str]:
    workload, config = plan.workload, plan.workload.config
    counts = [module.num_experts for module in routed_experts(workload.model).values()]
    for place, title in ((None, "on the devices"), ("cpu", "in host memory"), ("disk", "on disk")):
        if size := plan.expert_bytes(place):
            read = format_size(size * config.num_experts_per_token * len(counts) / sum(counts))
            yield f"Experts {title}: {format_size(size)}; under even routing a token reads {read}."
    kept = format_size(plan.memory - workload.usable(plan.memory))
    yield f"Each device also keeps {kept} for activations and its runtime."
    if workload.trains:
        trained = sum(map(workload.adapter_parameters, range(config.num_hidden_layers)))
        yield f"Adapters of rank {workload.lora_rank}: {trained:,} parameters."
    elif workload.context > plan.piece:
        yield f"`generate` reads the prompt in pieces of about {plan.piece:,} tokens."


class _Times(NamedTuple):
    """Seconds. Infinite where the layout does not fit."""

    step: float = math.inf
    prompt: float = math.inf
    training: float = math.inf


def _times(plan: HostPlan, inference: Workload, training: Workload, hardware: Hardware) -> _Times:
    times, batch, context = _Times(), inference.batch, inference.context
    with suppress(ValueError):
        estimator = (reading := replace(plan, workload=inference)).estimator(hardware)
        times = _Times(estimator.decoding(batch, context), estimator.prompt(batch, context, reading.piece))
    with suppress(ValueError):
        times = times._replace(training=replace(plan, workload=training).estimator(hardware).training(batch, context))
    return times


def _speeds(plan: HostPlan, inference: Workload, training: Workload, hardware: Hardware) -> Iterator[str]:
    layouts = {"device map": plan} | ({"all at once": replace(plan, parallel=True)} if plan.devices > 1 else {})
    times = {name: _times(layout, inference, training, hardware) for name, layout in layouts.items()}

    def cell(seconds: float, as_rate: bool = False) -> str:
        return "-" if seconds == math.inf else f"{inference.batch / seconds:,.1f}" if as_rate else f"{seconds:,.1f} s"

    rows = [(name, cell(x.step, True), cell(x.prompt), cell(x.training)) for name, x in times.items()]
    yield from _aligned([("layout", "tokens a second", f"prompt of {inference.context:,}", "LoRA step"), *rows])
    if any("-" in row for row in rows):
        yield "A dash marks what does not fit the devices, or cannot be divided equally among them."
    yield "These are estimates for even routing, and for kernels as close to their floors as on Hopper."

    def cost(name: str) -> float:
        return times[name].training if plan.workload.trains else times[name].prompt + _REPLY_TOKENS * times[name].step

    best = min(times, key=cost)
    yield f"Recommended: {best}. {_how_to_start(layouts[best])}"


def _how_to_start(plan: HostPlan) -> str:
    count, trains = plan.devices, plan.workload.trains
    if plan.parallel and trains:
        return f"Run `kimi-hf finetune --devices {count}`."
    if plan.parallel:
        return f"Run `kimi-hf generate --devices {count}`."
    if trains:
        return "Run `kimi-hf finetune`, which makes this plan itself."
    return 'Load with device_map="auto", or with the map that --json prints.'
