"""The layout that `--devices` gives the commands that run a model."""

import argparse
import sys

from transformers import DistributedConfig
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME

from ..checkpoint.files import Source, read_headers
from ..checkpoint.pretrained import empty_model
from ..parallel.device_maps import parse_size
from ..parallel.layout_choice import Purpose, choose_layout


def layout_for(model: str, devices: int, purpose: Purpose) -> DistributedConfig:
    """Chooses for a checkpoint, and tells the user why."""
    settings, reason = choose_layout(empty_model(model), devices, purpose)
    print(reason, file=sys.stderr, flush=True)
    return settings


def inference_layout(arguments: argparse.Namespace) -> DistributedConfig:
    """Takes the options of `add_model_options`."""
    file = Source.of(arguments.adapter, {}).find(ADAPTER_SAFE_WEIGHTS_NAME) if arguments.adapter else None
    adapts = file is not None and any(".experts." in key for key in read_headers(file))
    cache = None if arguments.expert_cache is None else parse_size(arguments.expert_cache, "--expert-cache")
    return layout_for(arguments.model, arguments.devices, Purpose(False, adapts, arguments.expert_offload, cache))
