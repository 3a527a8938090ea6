"""Work out, without reading them, where a checkpoint's weights go on a host's devices."""

import argparse
import bisect
import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from ..models.kimi_k3.configuration_kimi_k3 import KimiK3TextConfig
from ..models.loading.model_classes import model_class_of, outline
from ..placement.byte_sizes import format_size, parse_size
from ..placement.device_planning import Block, Device, Layout, blocks_of, cache_bytes_of, host_or_disk, lay_out
from ..placement.memory_needs import PROMPT_PIECE, Workload

_LORA_RANK, _MOST_DEVICES = 8, 1024


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder or a Hub name; config.json is enough")
    add("--devices", type=int, required=True, metavar="N")
    add("--memory", required=True, metavar="SIZE", help="of each device, such as 64GiB")
    add("--host-memory", metavar="SIZE", help="for experts; the rest stay on disk. Default: as much as they need")
    add("--expert-cache", metavar="SIZE", help="on each device. Default: a quarter of a layer's experts")
    add("--context", type=int, default=8192, metavar="N", help="tokens in each row. Default: %(default)s")
    add("--batch", type=int, default=1, metavar="N", help="default: %(default)s")
    add("--train", action="store_true", help="leave room for LoRA, with AdamW and gradient checkpointing")
    add("--lora-rank", type=int, metavar="R", help=f"default: {_LORA_RANK}")
    add("--lora-experts", metavar="LAYERS", help='adapt the routed experts of these layers too: "all", or "5,80-92"')
    add("--json", action="store_true", help="print the plan as a `device_map` for `from_pretrained`")


def run(arguments: argparse.Namespace) -> None:
    _check(arguments)
    memory = parse_size(arguments.memory, "--memory")
    host = sys.maxsize if arguments.host_memory is None else parse_size(arguments.host_memory, "--host-memory")
    wanted = None if arguments.expert_cache is None else parse_size(arguments.expert_cache, "--expert-cache")

    workload = _workload(arguments)
    blocks, cache = workload.reserve(blocks_of(workload.model)), cache_bytes_of(workload.model, wanted)

    def layout_for(size: int, strategy: str) -> Layout:
        return lay_out(blocks, dict.fromkeys(range(arguments.devices), workload.usable(size)), cache, strategy)

    if (layout := layout_for(memory, "balanced")).overflow:
        least = bisect.bisect(range(1 << 50), False, key=lambda size: not layout_for(size, "sequential").overflow)
        raise ValueError(
            f"Each device lacks {format_size(least - memory)}: with every routed expert offloaded, {arguments.devices} "
            f"device(s) need {format_size(least)} each. Use more devices, or a smaller context, batch or expert cache"
        )
    places = host_or_disk({block.experts_name: block.experts for block in blocks if block in layout.offloaded}, host)
    if arguments.json:
        print(json.dumps(layout.device_map() | places, indent=1))
    else:
        print(*_table(layout, workload, memory, cache), "", *_summary(blocks, places, workload, memory), sep="\n")


def _check(arguments: argparse.Namespace) -> None:
    for name in ("devices", "context", "batch", "lora_rank"):
        if (value := getattr(arguments, name)) is not None and value < 1:
            raise ValueError(f"--{name.replace('_', '-')} must be positive")
    if arguments.devices > _MOST_DEVICES:
        raise ValueError(f"--devices counts those of one host, and must not exceed {_MOST_DEVICES}")
    if not arguments.train and (arguments.lora_rank, arguments.lora_experts) != (None, None):
        raise ValueError("--lora-rank and --lora-experts need --train")


def _on_meta_device(name: str) -> Any:
    model_class = model_class_of(name)
    config = model_class.config_class.from_pretrained(name)
    if not isinstance(config.get_text_config(), KimiK3TextConfig):
        raise ValueError(f'Plans are worked out for Kimi K3 only. Load {name} with device_map="auto"')
    if Path(name).is_dir():
        with suppress(FileNotFoundError):  # ModelSlim's formats show in the weights' headers, and not in the config
            return outline(name)[0]
    with torch.device("meta"):
        return model_class._from_config(config, dtype=config.dtype or torch.bfloat16)


def _workload(arguments: argparse.Namespace) -> Workload:
    model = _on_meta_device(arguments.model)
    sparse = {index for index, layer in enumerate(model.get_decoder().layers) if layer.sparse}
    rank = (arguments.lora_rank or _LORA_RANK) if arguments.train else None
    return Workload(model, arguments.context, arguments.batch, rank, _layers(arguments.lora_experts, sparse))


def _layers(text: str | None, sparse: set[int]) -> set[int]:
    if text is None or text == "all":
        return sparse if text else set()
    layers: set[int] = set()
    for item in text.split(","):
        if not (match := re.fullmatch(r"(\d+)(?:-(\d+))?", item.strip())):
            raise ValueError(f'--lora-experts is {text!r}; it must be "all", or layers such as "5,80-92"')
        first, last = int(match[1]), int(match[2] or match[1])
        if first > last or not {first, last} <= sparse:
            raise ValueError(f"--lora-experts has {item.strip()}, which is not a run of layers with routed experts")
        layers |= sparse.intersection(range(first, last + 1))
    return layers


def _table(layout: Layout, workload: Workload, memory: int, cache: int) -> Iterator[str]:
    kept = "training" if workload.lora_rank else "attention"
    rows: list[tuple[str, ...]] = [("device", "layers", "offloaded", "dense", "experts", "expert cache", kept, "free")]
    rows += [_row(device, layout, workload.usable(memory), cache) for device in layout.blocks]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True))


def _row(device: Device, layout: Layout, usable: int, cache: int) -> tuple[str, ...]:
    blocks = layout.blocks[device]
    numbers = [number for block in blocks if (number := block.name.rpartition(".")[2]).isdigit()]
    offloaded = sum(block in layout.offloaded for block in blocks)
    sizes = (
        sum(block.dense for block in blocks),
        sum(block.experts for block in blocks if block not in layout.offloaded),
        cache if offloaded else 0,
        sum(block.reserved for block in blocks),
    )
    layers = "-".join(dict.fromkeys(numbers[:1] + numbers[-1:])) or "none"
    return str(device), layers, str(offloaded), *map(format_size, (*sizes, usable - sum(sizes)))


def _summary(blocks: Sequence[Block], places: Mapping[str, str], workload: Workload, memory: int) -> Iterator[str]:
    config = workload.model.config.get_text_config()
    for place, title in ((None, "on the devices"), ("cpu", "in host memory"), ("disk", "on disk")):
        if sizes := [block.experts for block in blocks if block.experts and places.get(block.experts_name) == place]:
            moved = format_size(sum(sizes) * config.num_experts_per_token / config.num_experts)
            traffic = f"; a token moves at most {moved}" if place else ""
            yield f"Experts {title}: {len(sizes)} layers, {format_size(sum(sizes))}{traffic}."
    yield f"Each device also keeps {format_size(memory - workload.usable(memory))} for activations and its runtime."
    if workload.lora_rank:
        trained = sum(map(workload.adapter_parameters, range(config.num_hidden_layers)))
        yield f"Adapters of rank {workload.lora_rank}: {trained:,} parameters."
    elif workload.batch * workload.context > PROMPT_PIECE:
        yield f"Pass prefill_chunk_size={max(1, PROMPT_PIECE // workload.batch)} to `generate`."
