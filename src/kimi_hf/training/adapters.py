"""LoRA on routed experts and on quantised layers. PEFT is imported on first use, since it is optional and slow.

PEFT's names are the model's: `experts.w1.lora_A.weight` stacks what a checkpoint calls `experts.N.w1.lora_A.weight`.
"""

import copy
import importlib.util
import os
import re
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME as _WEIGHTS

from ..checkpoint.adapter_base import check_base
from ..checkpoint.files import Source, read_headers
from ..checkpoint.naming import experts_on_disk, names_on_disk
from ..checkpoint.remote_code import class_for
from ..checkpoint.staged_folder import staged_folder
from ..checkpoint.writing import write_shard
from ..experts.routed_experts import ExpertMatrix
from ..experts.spec import MATRICES
from ..formats.packed_linear import PackedLinear
from ..layers.norms import running_device
from ..parallel.adapters import check_adapter
from ..upstream.methods import LoraSettings
from ..upstream.transformers_internals import meshes_of

_KEY = re.compile(r"base_model\.model\.(?P<module>.+?)\.(?P<tensor>lora_\w+(?:\.weight|\.bias)?|(?:base_layer\.)?\w+)")
_OF_ONE_EXPERT = re.compile(r"(?P<experts>.*\.experts)\.(?P<index>\d+)\.(?P<matrix>\w+)")


def split_key(key: str) -> tuple[str, str]:
    """The path of the module, and the name of the tensor in it."""
    if not (match := _KEY.fullmatch(key)):
        raise ValueError(f"{key} is not the name of a LoRA tensor")
    return match["module"], match["tensor"]


def to_release_names(model: PreTrainedModel, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`model` is without PEFT's own wrapper. The experts' tensors are views."""
    renamed, names = {}, _release_modules(model)
    for key, tensor in tensors.items():
        module, name = split_key(key)
        if module not in names:
            raise ValueError(f"{module} has no counterpart in the checkpoint, which stores it joined to other layers")
        for index, entry in enumerate(tensor if "*" in names[module] else [tensor]):
            renamed[f"base_model.model.{names[module].replace('*', str(index))}.{name}"] = entry
    return renamed


def from_release_names(model: PreTrainedModel, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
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


def _release_modules(model: PreTrainedModel) -> dict[str, str]:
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


if TYPE_CHECKING:
    from peft import LoraConfig, PeftModel


def _require_peft() -> None:
    if importlib.util.find_spec("peft") is None:
        raise ImportError("Adapters need PEFT: pip install 'kimi-hf[train]'")


def prepare_lora(model: nn.Module, config: "LoraConfig", routed_experts: bool = True) -> "LoraConfig":
    """A copy of `config` with which PEFT can adapt this model's routed experts and quantised linear layers.

    With `routed_experts`, their matrices `w1`, `w2` and `w3` join the targets. "all-linear" includes quantised layers.
    """
    _require_peft()
    from peft import LoraConfig

    from .lora_layers import ExpertLora, PackedLinearLora, dense_lora

    if not isinstance(config, LoraConfig):
        raise TypeError(f"`config` must be a peft.LoraConfig, not {type(config).__name__}")
    if meshes_of(model) is not None:
        check_adapter(config)
    config, base = copy.deepcopy(config), _without_wrapper(model)
    if hasattr(base, "_base_record"):
        base._adopt_adapter(config)
    expert_matrix, packed_linear = class_for(base, ExpertMatrix), class_for(base, PackedLinear)
    layers: dict[Any, Any] = {expert_matrix: ExpertLora, packed_linear: PackedLinearLora, nn.Linear: dense_lora}
    together: list[nn.Module] = []  # the layers that will adapt them, which are merged or refused as one
    for module in model.modules():
        if isinstance(module, expert_matrix | packed_linear):
            together = vars(module).setdefault("adapted_together", together)
    LoraSettings.register_layers.of(config)(layers)
    if config.target_modules == "all-linear":
        config.target_modules = _linear_layers(model, packed_linear)
    if _bind_expert_matrices(model, expert_matrix) and routed_experts:
        if isinstance(config.target_modules, str):
            config.target_modules = rf"(?:{config.target_modules})|.*\.experts\.(?:{'|'.join(MATRICES)})"
        else:
            config.target_modules = {*(config.target_modules or ()), *MATRICES}
    return config


def load_adapter(model: nn.Module, path: str | os.PathLike[str], **kwargs: Any) -> "PeftModel":
    """`PeftModel.from_pretrained` for any LoRA: one that needed `prepare_lora`, or has the release's names too."""
    _require_peft()
    from peft import LoraConfig, PeftModel

    hub: dict[str, Any] = {key: kwargs[key] for key in ("subfolder", "revision", "cache_dir", "token") if key in kwargs}
    if (file := (files := Source.of(path, hub)).find(_WEIGHTS)) is None:  # PEFT would go on to adapter_model.bin
        raise FileNotFoundError(f"{path} has no {_WEIGHTS}, and kimi-hf does not unpickle weights")
    check_base(getattr(model, "_base_record", None), getattr(model, "name_or_path", ""), files.find)
    config = prepare_lora(model, LoraConfig.from_pretrained(str(path), **hub), routed_experts=False)
    options = {"config": config, "strict_adapter_check": "error"} | kwargs
    stored, modules = read_headers(file), dict(model.named_modules())
    own_names = bool(config.target_parameters) or all(split_key(key)[0] in modules for key in stored)
    renamed = {} if own_names else from_release_names(model, {key: tensor.read() for key, tensor in stored.items()})
    if not config.target_parameters:  # an export's config names kinds of layer, and not each layer
        config.target_modules = {split_key(key)[0] for key in renamed or stored if ".lora_" in key}
    if own_names:
        return PeftModel.from_pretrained(model, str(path), **options)
    with tempfile.TemporaryDirectory() as folder:  # PEFT reads only files
        write_shard(Path(folder, _WEIGHTS), renamed)
        return PeftModel.from_pretrained(model, folder, **{key: options[key] for key in options.keys() - hub.keys()})


def export_adapter(model: "PeftModel", folder: str | os.PathLike[str], adapter_name: str = "default") -> None:
    """Write an adapter for serving engines: under the release's module names, with one rank and one alpha."""
    _require_peft()
    from peft import get_peft_model_state_dict

    base, config = model.get_base_model(), model.peft_config[adapter_name]
    if meshes_of(base) is not None:
        raise ValueError("Export from one process: save the adapter, and load it there with `kimi_hf.load_adapter`")
    tensors = get_peft_model_state_dict(model, adapter_name=adapter_name)
    if config.rank_pattern or config.alpha_pattern:
        config = _make_uniform(base, config, tensors, adapter_name)
    tensors = to_release_names(base, {key: tensor.cpu() for key, tensor in tensors.items()})
    adapted = {_kind_of(split_key(key)[0]) for key in tensors if ".lora_" in key}
    # Plain PEFT would skip the experts' tensors with a warning. Where `w1` is a target, it refuses.
    adapted |= {name.rpartition(".")[2] for name in model.targeted_module_names} & set(MATRICES)
    layers = dict.fromkeys(("layers_to_transform", "layers_pattern", "exclude_modules"))
    with staged_folder(Path(folder)) as stage:
        write_shard(stage / _WEIGHTS, {key: tensor.clone() for key, tensor in tensors.items()})
        base._adopt_adapter(config := replace(config, target_modules=adapted, inference_mode=True, **layers))
        config.save_pretrained(str(stage))


def _kind_of(module: str) -> str:
    """The end of its name, as a target. A number alone would also match decoder layers."""
    *_, parent, name = "", *module.split(".")
    return f"{parent}.{name}" if name.isdigit() else name


def _make_uniform(model: nn.Module, config: "LoraConfig", tensors: dict[str, Tensor], name: str) -> "LoraConfig":
    """Pads `tensors` to the largest rank with zeros, and moves each layer's scale into them."""
    layers: dict[str, Any] = {key: model.get_submodule(split_key(key)[0]) for key in tensors if ".lora_" in key}
    rank = max(layer.r[name] for layer in layers.values())
    for key, layer in layers.items():
        if ".lora_A" in key or ".lora_embedding_A" in key:
            tensors[key] = F.pad(tensors[key], (0, 0, 0, rank - layer.r[name]))
        elif ".lora_B" in key or ".lora_embedding_B" in key:
            padding = 0 if key.endswith(".bias") else rank - layer.r[name]
            tensors[key] = F.pad(tensors[key] * layer.scaling[name], (0, padding))
    return replace(config, r=rank, lora_alpha=rank, use_rslora=False, rank_pattern={}, alpha_pattern={})


def _without_wrapper(model: PreTrainedModel) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _linear_layers(model: PreTrainedModel, packed_linear: type) -> set[str]:
    head = model.get_output_embeddings()
    return {
        name.removesuffix(".base_layer")
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | packed_linear) and module is not head and ".lora_" not in name
    }


def _bind_expert_matrices(model: nn.Module, expert_matrix: type) -> bool:
    """Tells each matrix whose it is, and where its adapters go. Returns whether the model has any."""
    bound = False
    for name, matrix in model.named_modules():
        if isinstance(matrix, expert_matrix):
            experts = name.removesuffix(".base_layer").rpartition(".")[0]
            # PEFT puts adapters where `weight` is. Offloaded experts have no device of their own, but their router has.
            router: Any = model.get_submodule(experts.rpartition(".")[0]).gate
            anchor = torch.empty(0, dtype=router.weight.dtype, device=running_device(router))
            vars(matrix).update(experts=model.get_submodule(experts), weight=anchor)  # not as a child, nor a buffer
            bound = True
    return bound
