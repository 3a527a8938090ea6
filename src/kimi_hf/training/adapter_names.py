"""Between an adapter's tensors as PEFT saves them, and under the module names of the model's checkpoint.

PEFT's names are the model's: `experts.w1.lora_A.weight` stacks what a checkpoint calls `experts.N.w1.lora_A.weight`.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..experts.expert_spec import MATRICES
from ..experts.routed_experts import ExpertMatrix
from ..models.loading.tensor_naming import experts_on_disk, names_on_disk
from ..remote_code import class_for

_KEY = re.compile(r"base_model\.model\.(?P<module>.+?)\.(?P<tensor>lora_\w+(?:\.weight|\.bias)?|(?:base_layer\.)?\w+)")
_OF_ONE_EXPERT = re.compile(r"(?P<experts>.*\.experts)\.(?P<index>\d+)\.(?P<matrix>\w+)")


def split_key(key: str) -> tuple[str, str]:
    """The path of the module, and the name of the tensor in it."""
    if not (match := _KEY.fullmatch(key)):
        raise ValueError(f"{key} is not the name of a LoRA tensor")
    return match["module"], match["tensor"]


def to_release_names(model: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`model` is without PEFT's own wrapper. The experts' tensors are views."""
    renamed, names = {}, _release_modules(model)
    for key, tensor in tensors.items():
        module, name = split_key(key)
        if module not in names:
            raise ValueError(f"{module} has no counterpart in the checkpoint, which stores it joined to other layers")
        for index, entry in enumerate(tensor if "*" in names[module] else [tensor]):
            renamed[f"base_model.model.{names[module].replace('*', str(index))}.{name}"] = entry
    return renamed


def from_release_names(model: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    modules = {release: own for own, release in _release_modules(model).items()}
    renamed: dict[str, Tensor] = {}
    stacks: dict[str, dict[int, Tensor]] = {}
    for key, tensor in tensors.items():
        module, name = split_key(key)
        expert = _OF_ONE_EXPERT.fullmatch(module)
        if (own := modules.get(f"{expert['experts']}.*.{expert['matrix']}" if expert else module)) is None:
            raise ValueError(f"The adapter's {key} has no place in {type(model).__name__}")
        if expert:
            stacks.setdefault(f"base_model.model.{own}.{name}", {})[int(expert["index"])] = tensor
        else:
            renamed[f"base_model.model.{own}.{name}"] = tensor
    for key, entries in stacks.items():
        if missing := set(range(max(entries))) - entries.keys():
            raise ValueError(f"The adapter lacks expert {min(missing)} of {key}")
        renamed[key] = torch.stack([entries[index] for index in range(len(entries))])
    return renamed


def _release_modules(model: Any) -> dict[str, str]:
    """Each module's name on disk, with `*` for an expert's number. Modules that are converted on saving have none."""
    shapes, matrices, expert_matrix = {}, {}, class_for(model, ExpertMatrix)
    for path, module in model.named_modules():
        path = path.removesuffix(".base_layer").removesuffix(".original_module")
        if isinstance(module, expert_matrix):
            experts, _, matrix = path.rpartition(".")
            matrices[path] = (
                f"{experts_on_disk(model, experts)}.*.{model._expert_names(experts)[list(MATRICES).index(matrix)]}"
            )
        elif next(module.parameters(recurse=False), None) is not None and ".lora_" not in path:
            linear = hasattr(module, "in_features")  # only these are fused, which goes by their shapes
            shapes[f"{path}.weight"] = (module.out_features, module.in_features) if linear else (0,)
    names = names_on_disk(model, shapes).items()
    return {own.rpartition(".")[0]: saved.rpartition(".")[0] for own, saved in names} | matrices
