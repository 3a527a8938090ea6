"""What an adapter was trained on. Rotated and smoothed conversions have the release's names and shapes, in other axes.

The record is a few weights that such a change would move, and that a change of format would not. A merge
hardly moves them, so a model's config lists the digests of the adapters that have been merged into it.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME, CONFIG_NAME

from ..formats.modelslim import bare_name
from ..layers.ranks import local
from .adapter_values import checked_digest
from .files import Checkpoint, Source, read_headers
from .json_files import read_json_object, write_json_object

BASE_RECORD = "adapter_base.json"
_SAMPLED = {"embed_tokens.weight": 0.5, "layers.0.input_layernorm.weight": 0.2}  # and how far each may differ
_VALUES = 32
ROUTER = re.compile(r"layers\.(\d+)\.(?:mlp|block_sparse_moe)\.gate\.(weight|e_score_correction_bias)")
_ROUTER_TOLERANCE = 0.2  # for a change of format, or some tuning
_ROTATED = "base_is_rotated"  # in the config's `auto_mapping`, since PEFT's own loader shows a model only the config


def describe_base(checkpoint: Checkpoint, rotated: bool) -> dict[str, Any]:
    """Gives the record by which adapters know a checkpoint. `rotated` is what its config says."""
    record: dict[str, Any] = {"rotated": rotated or checkpoint.rotated}
    keys = (key for key in checkpoint.tensors if key.endswith(tuple(_SAMPLED)) and bare_name(key) in _SAMPLED)
    for key, row in checkpoint.first_rows(keys):
        record[bare_name(key)] = row[:_VALUES].float().nan_to_num().tolist()
    return record | {"router": router_sample(checkpoint)}


def router_sample(checkpoint: Checkpoint) -> list[float]:
    """Gives one weight of each expert from the first router. It shows their order, which pruning changes."""
    found = ((ROUTER.fullmatch(bare_name(key)), x) for key, x in checkpoint.tensors.items() if ".gate.weight" in key)
    routers = {int(match[1]): stored for match, stored in found if match and len(stored.shape) == 2}
    return routers[min(routers)].read()[:, 0].float().nan_to_num().tolist() if routers else []


def same_experts(own: Sequence[float], theirs: Sequence[float]) -> bool:
    """Says whether two of `router_sample`'s results are of the same experts in the same order."""
    return not _differs(torch.tensor(theirs), torch.tensor(own), _ROUTER_TOLERANCE)


def check_base(own: Mapping[str, Any] | None, name: str, find: Callable[[str], Path | None]) -> None:
    """Refuses an adapter of another checkpoint.

    `own` describes the model called `name`. `find` gives the adapter's files.
    """
    if own is None or (config := find(ADAPTER_CONFIG_NAME)) is None:
        return
    if (path := find(BASE_RECORD)) is not None:
        return compare_bases(own, read_json_object(path))
    named = read_json_object(config).get("base_model_name_or_path") or ""
    if not _compare_folder(own, named) and own["rotated"] and not (named and named == name):
        raise ValueError(
            f"This checkpoint is rotated, and the adapter has no {BASE_RECORD} to show that it was trained on it. "
            f"If it was, set `base_model_name_or_path` in its {ADAPTER_CONFIG_NAME} to {name}"
        )
    return None


def check_saved_adapter(model: PreTrainedModel, find: Callable[[str], Path | None]) -> str | None:
    """Refuses an adapter of another checkpoint, one with NaNs, and one that the model has had merged into it.

    `find` gives the adapter's files. The model may be on the meta device. Returns the adapter's digest.
    """
    tensors = read_headers(file) if (file := find(ADAPTER_SAFE_WEIGHTS_NAME)) else {}
    digest = checked_digest((key, stored.read()) for key, stored in tensors.items())
    # One that was trained on the merged model may have learnt the same signs again.
    record = read_json_object(path) if (path := find(BASE_RECORD)) else {}
    if digest not in record.get("merged", ()):
        check_unmerged(model, digest)
    check_base(model._base_record, model.name_or_path, find)
    own, theirs = (model._base_record or {}).get("router"), record.get("router")
    by_expert = any(re.search(r"\.(experts|gate)\.", key) and "vision" not in key for key in tensors)
    if by_expert and own and theirs and not same_experts(own, theirs):
        raise ValueError("The adapter was trained on other experts than this checkpoint's, as after another pruning")
    return digest


def check_unmerged(model: PreTrainedModel, digest: str | None) -> None:
    recorded = getattr(model.config.get_text_config(), "merged_adapters", ())  # a folder's older code has no default
    if digest in (*recorded, *merged_digests(model.modules())):
        raise ValueError(
            "This adapter has already been merged into the model, and would apply twice. "
            "Use the merged model alone, or put the adapter on the checkpoint that it was trained on"
        )


def merged_digests(modules: Iterable[Any]) -> list[str]:
    """Gives the digests of the adapters that the LoRA layers among these modules have merged."""
    factors = defaultdict(list)
    for layer in (module for module in modules if hasattr(module, "lora_B")):
        for name in layer.merged_adapters:
            if name in layer.lora_B:
                factors[name].append((".lora_B", layer.lora_B[name].weight))
            elif name in layer.lora_embedding_A:
                factors[name].append((".lora_embedding_A", layer.lora_embedding_A[name]))
    return [digest for tensors in factors.values() if (digest := checked_digest((k, local(x)) for k, x in tensors))]


def check_named_base(own: Mapping[str, Any], name: str, config: Any) -> None:
    """Does as `check_base`, from nothing but a PEFT config."""
    named = config.base_model_name_or_path
    if named and named != name and not _compare_folder(own, named):
        compare_bases(own, {"rotated": _ROTATED in (config.auto_mapping or ())})


def save_with_record(config: Any, record: dict[str, Any], save_directory: str, **options: Any) -> None:
    if record["rotated"]:
        options["auto_mapping_dict"] = (options.get("auto_mapping_dict") or {}) | {_ROTATED: True}
    type(config).save_pretrained(config, save_directory, **options)
    write_json_object(Path(save_directory, BASE_RECORD), record)


def _compare_folder(own: Mapping[str, Any], name: str) -> bool:
    """Says whether the folder that an adapter names is at hand.

    Only a rotation counts, since it may have been replaced.
    """
    theirs = None
    with suppress(OSError, ValueError):
        if name and os.path.isdir(name):
            config = read_json_object(Path(name, CONFIG_NAME))
            rotated = bool((config.get("text_config") or config).get("quarot"))
            theirs = describe_base(Checkpoint.open(Source(name), mapped=False), rotated)
    if theirs is not None and (own["rotated"] or theirs["rotated"]):
        compare_bases(own, theirs)
    return theirs is not None


def compare_bases(own: Mapping[str, Any], theirs: Mapping[str, Any]) -> None:
    """Raises ValueError unless two records are of one model in the same axes."""
    if own["rotated"] != bool(theirs.get("rotated")):
        was, now = ("not rotated", "is") if own["rotated"] else ("rotated", "is not")
        raise ValueError(f"The adapter was trained on a checkpoint that was {was} (QuaRot), and this one {now}")
    for name, tolerance in _SAMPLED.items():
        if name in own and name in theirs and _differs(torch.tensor(own[name]), torch.tensor(theirs[name]), tolerance):
            raise ValueError(f"The adapter was trained on another checkpoint, or another rotation: {name} differs")


def _differs(x: Tensor, y: Tensor, tolerance: float) -> bool:
    return x.shape != y.shape or bool((x - y).norm() > tolerance * y.norm())
