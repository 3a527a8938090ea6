"""What an adapter was trained on. Rotated and smoothed conversions have the release's names and shapes, in other axes.

The record is a few weights that such a change would move, and that a change of format would not.
"""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from ..experts.routed_experts import Experts
from ..formats.modelslim import bare_name
from .files import Checkpoint, Source
from .json_files import read_json_object, write_json_object

BASE_RECORD = "adapter_base.json"
_SAMPLED = {"embed_tokens.weight": 0.5, "layers.0.input_layernorm.weight": 0.2}  # and how far each may differ
_VALUES = 32
_ROTATED = "base_is_rotated"  # in the config's `auto_mapping`, since PEFT's own loader shows a model only the config


def describe_base(checkpoint: Checkpoint, rotated: bool) -> dict[str, Any]:
    """`rotated` is what its config says."""
    record: dict[str, Any] = {"rotated": rotated or checkpoint.rotated}
    for key, stored in checkpoint.tensors.items():
        if key.endswith(tuple(_SAMPLED)) and bare_name(key) in _SAMPLED:
            record[bare_name(key)] = stored.first_row().flatten()[:_VALUES].float().nan_to_num().tolist()
    return record


def check_base(own: Mapping[str, Any] | None, name: str, find: Callable[[str], Path | None]) -> None:
    """`own` describes the model called `name`. `find` gives the adapter's files."""
    if own is None or (config := find(ADAPTER_CONFIG_NAME)) is None:
        return
    if (path := find(BASE_RECORD)) is not None:
        return _compare(own, read_json_object(path))
    named = read_json_object(config).get("base_model_name_or_path") or ""
    if not _compare_folder(own, named) and own["rotated"] and not (named and named == name):
        raise ValueError(
            f"This checkpoint is rotated, and the adapter has no {BASE_RECORD} to show that it was trained on it. "
            f"If it was, set `base_model_name_or_path` in its {ADAPTER_CONFIG_NAME} to {name}"
        )
    return None


def adopt_adapter(model: PreTrainedModel, config: Any) -> None:
    """For a PEFT config that is given to the model. It will be saved with the record."""
    packed = any(isinstance(module, Experts) and (module.spec.packed or module.hot) for module in model.modules())
    for target in getattr(config, "target_parameters", None) or ():
        if packed and target.endswith(("gate_up_proj", "down_proj", "_packed", "_scale")):
            raise ValueError(
                f"PEFT's `target_parameters` cannot adapt {target} of packed or offloaded experts: "
                "use `kimi_hf.prepare_lora`"
            )
    if (own := model._base_record) is not None:
        named = config.base_model_name_or_path
        if named and named != model.name_or_path and not _compare_folder(own, named):
            _compare(own, {"rotated": _ROTATED in (config.auto_mapping or ())})
        config.save_pretrained = partial(_save_with_record, config, own)


def _save_with_record(config: Any, record: dict[str, Any], save_directory: str, **options: Any) -> None:
    if record["rotated"]:
        options["auto_mapping_dict"] = (options.get("auto_mapping_dict") or {}) | {_ROTATED: True}
    type(config).save_pretrained(config, save_directory, **options)
    write_json_object(Path(save_directory, BASE_RECORD), record)


def _compare_folder(own: Mapping[str, Any], name: str) -> bool:
    """Whether the folder that an adapter names is at hand. Only a rotation counts, since it may have been replaced."""
    theirs = None
    with suppress(OSError, ValueError):
        if name and os.path.isdir(name):
            config = read_json_object(Path(name, CONFIG_NAME))
            rotated = bool((config.get("text_config") or config).get("quarot"))
            theirs = describe_base(Checkpoint.open(Source(name), mapped=False), rotated)
    if theirs is not None and (own["rotated"] or theirs["rotated"]):
        _compare(own, theirs)
    return theirs is not None


def _compare(own: Mapping[str, Any], theirs: Mapping[str, Any]) -> None:
    if own["rotated"] != bool(theirs.get("rotated")):
        was, now = ("not rotated", "is") if own["rotated"] else ("rotated", "is not")
        raise ValueError(f"The adapter was trained on a checkpoint that was {was} (QuaRot), and this one {now}")
    for name, tolerance in _SAMPLED.items():
        if name in own and name in theirs and _differs(torch.tensor(own[name]), torch.tensor(theirs[name]), tolerance):
            raise ValueError(f"The adapter was trained on another checkpoint, or another rotation: {name} differs")


def _differs(x: Tensor, y: Tensor, tolerance: float) -> bool:
    return x.shape != y.shape or bool((x - y).norm() > tolerance * y.norm())
