"""How the commands that run a model lay it over the host's devices."""

import argparse
import json
import sys
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import DistributedConfig
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME

from ..checkpoint.files import Checkpoint, Source, read_headers
from ..checkpoint.pretrained import outline
from ..parallel.device_maps import parse_size
from ..parallel.launcher import check_device_count
from ..parallel.layout_choice import Purpose, choose_layout
from ..parallel.recommendation import recommend


class EmptyModel:
    """A checkpoint's model on the meta device, built at first use and only once. K3's headers take ten seconds."""

    def __init__(self, name: str) -> None:
        self._name = name

    @cached_property
    def opened(self) -> tuple[Any, Checkpoint]:
        return outline(self._name)

    @property
    def model(self) -> Any:
        return self.opened[0]


def layout_for(empty: EmptyModel, devices: int, purpose: Purpose) -> DistributedConfig:
    """Chooses a layout for a checkpoint, and tells the user why."""
    settings, reason = choose_layout(empty.model, devices, purpose)
    print(reason, file=sys.stderr, flush=True)
    return settings


def placement_of(arguments: argparse.Namespace, empty: EmptyModel) -> dict[str, Any]:
    """Turns the options of `add_model_options` into those of `from_pretrained`. With none, it follows `plan`."""
    if arguments.device_map is not None:
        return {"device_map": _read_device_map(arguments.device_map)}
    if (devices := arguments.devices) is not None:
        check_device_count(devices)
        return {"devices": devices, "distributed_config": layout_for(empty, devices, _purpose(arguments))}
    if not torch.accelerator.is_available() or torch.accelerator.device_count() < 2:
        return {"device_map": "auto"}
    if (found := recommend(empty.model, _purpose(arguments))) is None:
        print("Using a device map, as `kimi-hf plan` recommends here.", file=sys.stderr, flush=True)
        return {"device_map": "auto"}
    print(f"Using all {found.devices} devices, with {found.choice.reason}", file=sys.stderr, flush=True)
    return {"devices": found.devices, "distributed_config": found.choice.settings}


def _purpose(arguments: argparse.Namespace) -> Purpose:
    file = Source.of(arguments.adapter, {}).find(ADAPTER_SAFE_WEIGHTS_NAME) if arguments.adapter else None
    adapts = file is not None and any(".experts." in key for key in read_headers(file))
    cache = None if arguments.expert_cache is None else parse_size(arguments.expert_cache, "--expert-cache")
    return Purpose(False, adapts, arguments.expert_offload, cache)


def _read_device_map(name: str) -> dict[str, int | str] | str:
    if name == "auto":
        return name
    try:
        device_map = json.loads(Path(name).read_bytes())
    except ValueError as error:
        raise ValueError(f"{name} is not JSON ({error})") from error
    if not isinstance(device_map, dict) or not all(isinstance(device, int | str) for device in device_map.values()):
        raise ValueError(f"{name} does not map the names of modules to devices")
    return device_map
