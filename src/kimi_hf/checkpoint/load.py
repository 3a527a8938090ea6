"""Reads a verified checkpoint into a model, through transformers' loader."""

from dataclasses import replace
from typing import Any

import torch
from transformers import PreTrainedModel

from ..formats.packed_linear import PackedModule
from ..formats.stored_tensors import StoredTensor
from ..parallel.placement import ExpertFiles, current_placement
from .distributed import convert_whole, split_model
from .files import Checkpoint
from .mapped_files import MappedFiles
from .verify import match_checkpoint


def read_checkpoint(model: Any, checkpoint: Checkpoint, load_config: Any) -> Any:
    mapped = MappedFiles(checkpoint)
    match = match_checkpoint(model, checkpoint, load_config.weight_mapping, not load_config.ignore_mismatched_sizes)
    files = ExpertFiles(match.stored, checkpoint.mapped) if checkpoint.shards else None
    if model._mesh_manager is None:
        current_placement().apply(model, load_config, files)
    else:
        convert_whole(model, match, load_config.weight_mapping)
        split_model(model, load_config, files)

    # Offloaded experts and other stages' layers have left the model.
    own = model.state_dict()
    tensors = {key: stored for name in own for key, stored in match.sources.get(name, {}).items()}
    # accelerate runs layers that are offloaded to disk from these files. It would cast 8-bit floats, not view them.
    as_they_lie = {
        key: stored.file
        for key, stored in tensors.items()
        if isinstance(stored, StoredTensor) and stored.file and stored.dtype != torch.float8_e4m3fn
    }
    load_config = replace(load_config, sharded_metadata={"weight_map": as_they_lie})
    paths = [str(path) for path in checkpoint.shards.values()] or None
    loaded = PreTrainedModel._load_pretrained_model(model, tensors, paths, load_config)

    for module in model.modules():  # the loader makes every float trainable
        for name, parameter in module.named_parameters(recurse=False):
            if isinstance(module, PackedModule) and name in module.packed_names:
                parameter.requires_grad_(False)
    if model._mesh_manager is not None and model.config.distributed_config.pp_size > 1:
        model.requires_grad_(False)
    mapped.keep_those_of(model, match.stored)
    model._mapped_files = mapped
    model._unread = {stored.file: stored.key for stored in match.unread if stored.file}
    return loaded
