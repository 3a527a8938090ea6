"""LoRA on routed experts and on quantised layers. PEFT is imported on first use, since it is optional and slow.

PEFT's names are the model's: `experts.w1.lora_A.weight` stacks what a checkpoint calls `experts.N.w1.lora_A.weight`.
"""

import copy
import functools
import importlib.util
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ADAPTER_CONFIG_NAME, logging
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME as _WEIGHTS

from ..checkpoint.adapter_base import check_saved_adapter
from ..checkpoint.adapter_guards import load_checked
from ..checkpoint.adapter_values import check_finite
from ..checkpoint.files import Source, read_headers
from ..checkpoint.naming import experts_on_disk, names_on_disk
from ..checkpoint.remote_code import class_for
from ..checkpoint.staged_folder import staged_folder
from ..checkpoint.verify import raise_problems
from ..checkpoint.writing import write_shard
from ..experts.routed_experts import ExpertMatrix
from ..experts.spec import MATRICES
from ..formats.packed_linear import PackedLinear
from ..layers.norms import running_device
from ..layers.ranks import local
from ..parallel.adapters import check_adapter as check_distributable
from ..parallel.mirrored_model import change_on_all_ranks, needs_mirroring
from ..upstream.methods import LoraSettings, Stock
from ..upstream.patches import Wrappers, around
from ..upstream.transformers_internals import meshes_of

T = TypeVar("T")

_KEY = re.compile(r"base_model\.model\.(?P<module>.+?)\.(?P<tensor>lora_\w+(?:\.weight|\.bias)?|(?:base_layer\.)?\w+)")
_IN_ATTENTION = re.compile(r"(?!.*(?:vision|visual|audio)).*\.self_attn\.(?:[qkvog]|q_[ab]|kv_[ab])_proj(?:_with_mqa)?")
_OF_ONE_EXPERT = re.compile(r"(?P<experts>.*\.experts)\.(?P<index>\d+)\.(?P<matrix>\w+)")


def split_key(key: str) -> tuple[str, str]:
    """Gives the path of the module, and the name of the tensor in it."""
    if not (match := _KEY.fullmatch(key)):
        raise ValueError(f"{key} is not the name of a LoRA tensor")
    return match["module"], match["tensor"]


def _to_release_names(names: Mapping[str, str], key: str, tensor: Tensor) -> dict[str, Tensor]:
    """Gives an adapter's tensor under the release's names.

    `names` are from `_release_modules`. The experts' tensors are views.
    """
    module, name = split_key(key)
    if module not in names:
        raise ValueError(f"{module} has no counterpart in the checkpoint, which stores it joined to other layers")
    entries = enumerate(tensor if "*" in names[module] else [tensor])
    return {f"base_model.model.{names[module].replace('*', str(index))}.{name}": entry for index, entry in entries}


def from_release_names(model: PreTrainedModel, tensors: Mapping[str, T]) -> dict[str, T | list[T]]:
    """Gives an export's tensors under the model's names. A stack is a list with each expert's entry."""
    modules = {release: own for own, release in _release_modules(model).items()}
    renamed: dict[str, T | list[T]] = {}
    stacks: dict[str, dict[int, T]] = {}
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
        renamed[key] = [entries[index] for index in range(len(entries))]
    return renamed


def _release_modules(model: PreTrainedModel) -> dict[str, str]:
    """Gives each module's name on disk, with `*` for an expert's number.

    Modules that are converted on saving have none.
    """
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


def require_peft() -> None:
    if importlib.util.find_spec("peft") is None:
        raise ImportError("Adapters need PEFT: pip install 'kimi-hf[train]'")


def prepare_lora(model: nn.Module, config: "LoraConfig", routed_experts: bool = True) -> "LoraConfig":
    """Gives a copy of `config` with which PEFT can adapt this model's routed experts and quantised linear layers.

    With `routed_experts`, their matrices `w1`, `w2` and `w3` join the targets. "all-linear" includes quantised layers.
    """
    require_peft()
    from peft import LoraConfig

    from .lora_layers import dense_lora

    if not isinstance(config, LoraConfig):
        raise TypeError(f"`config` must be a peft.LoraConfig, not {type(config).__name__}")
    if meshes_of(model) is not None:
        check_distributable(config)
    config, base = copy.deepcopy(config), _without_wrapper(model)
    if hasattr(base, "_base_record"):
        base._adopt_adapter(config)
    LoraSettings.register_layers.of(config)({nn.Linear: dense_lora})
    if _fit_to_model(config, model) and routed_experts:
        if isinstance(config.target_modules, str):
            config.target_modules = rf"(?:{config.target_modules})|.*\.experts\.(?:{'|'.join(MATRICES)})"
        else:
            config.target_modules = {*(config.target_modules or ()), *MATRICES}
    return config


def _fit_to_model(config: "LoraConfig", model: nn.Module) -> bool:
    """Gives the config our layers and default targets, in place. Returns whether the model has routed experts."""
    from .lora_layers import ExpertLora, PackedLinearLora

    base = _without_wrapper(model)
    expert_matrix, packed_linear = class_for(base, ExpertMatrix), class_for(base, PackedLinear)
    together: list[nn.Module] = []  # the layers that will adapt them, which are merged or refused as one
    for module in model.modules():
        if isinstance(module, expert_matrix | packed_linear):
            together = getattr(module, "adapted_together", together)
            module.adapted_together = together  # type: ignore[assignment]
    LoraSettings.register_layers.of(config)({expert_matrix: ExpertLora, packed_linear: PackedLinearLora})
    if config.target_modules == "all-linear":
        config.target_modules = linear_layers(base, packed_linear)
    elif config.target_modules is None and not config.target_parameters:
        config.target_modules = set(filter(_IN_ATTENTION.fullmatch, linear_layers(base, packed_linear)))
    return _bind_expert_matrices(model, expert_matrix)


def load_adapter(model: nn.Module, path: str | os.PathLike[str], **kwargs: Any) -> "PeftModel":
    """Does `PeftModel.from_pretrained` for any LoRA, even one that needed `prepare_lora` or has the release's names."""
    if needs_mirroring(model):
        return change_on_all_ranks(model, functools.partial(load_adapter, **kwargs), path)
    config, _ = _open_adapter(model, path, _hub_options(kwargs))
    from peft import PeftModel

    return PeftModel.from_pretrained(model, str(path), **{"config": config, "strict_adapter_check": "error"} | kwargs)


def check_adapter(empty_model: PreTrainedModel, folder: str | os.PathLike[str]) -> None:
    """Raises ValueError if `load_adapter` would refuse the adapter. The model, on the meta device, is unchanged."""
    model = copy.deepcopy(empty_model)
    try:
        config, stored = _open_adapter(model, folder, {})
        from peft import get_peft_model, get_peft_model_state_dict

        with torch.device("meta"):
            adapted = get_peft_model(model, config)
    except (FileNotFoundError, ValueError) as error:
        raise ValueError(f"{folder} cannot be loaded onto this model. {error}") from error
    needed = get_peft_model_state_dict(adapted, save_embedding_layers=False)
    places = adapted.state_dict() | needed  # PEFT may also have saved the embeddings
    problems = [f"{key} is missing" for key in needed if key not in stored]
    for key, x in stored.items():
        shape = [len(x), *x[0].shape] if isinstance(x, list) else list(x.shape)
        if key not in places:
            problems.append(f"{key} has no place in the model")
        elif shape != list(places[key].shape):
            problems.append(f"{key} is {shape}, where the model calls for {list(places[key].shape)}")
    raise_problems(f"{folder} is not an adapter for this model", problems)


def _open_adapter(model: nn.Module, path: Any, hub: Mapping[str, Any]) -> tuple["LoraConfig", Mapping[str, Any]]:
    """Checks a saved LoRA. Returns its config, prepared, and its unread tensors under the model's names."""
    require_peft()
    from peft import LoraConfig, PeftConfig

    if (file := (files := Source.of(path, hub)).find(_WEIGHTS)) is None:  # PEFT would go on to adapter_model.bin
        raise FileNotFoundError(f"{path} has no {_WEIGHTS}, and kimi-hf does not unpickle weights")
    if files.find(ADAPTER_CONFIG_NAME) is None:  # PEFT would take the path for a name on the Hub
        raise FileNotFoundError(f"{path} has no {ADAPTER_CONFIG_NAME}")
    if hasattr(model, "_base_record"):
        check_saved_adapter(model, files.find)
    if not isinstance(config := PeftConfig.from_pretrained(str(path), **hub), LoraConfig):
        raise ValueError(f"{path} is not a LoRA, but has a {type(config).__name__}")
    config, stored = prepare_lora(model, config, routed_experts=False), read_headers(file)
    if config.target_parameters:
        return config, stored
    tensors: Mapping[str, Any] = stored if _has_own_names(model, stored) else from_release_names(model, stored)
    # An export's config names kinds of layer, and not each layer.
    config.target_modules = {split_key(key)[0] for key in tensors if ".lora_" in key}
    return config, tensors


def _hub_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: options[key] for key in ("subfolder", "revision", "cache_dir", "token") if key in options}


def _has_own_names(model: nn.Module, keys: Iterable[str]) -> bool:
    modules = dict(model.named_modules())
    return all(split_key(key)[0] in modules for key in keys if ".lora_" in key)


def _exported_tensors(model: "PeftModel", path: Any, options: Mapping[str, Any]) -> dict[str, Any] | None:
    """Gives an export's unread tensors under the model's names, or None for a LoRA that PEFT can read."""
    file, base = Source.of(path, _hub_options(options)).find(_WEIGHTS), model.get_base_model()
    if file is None or options.get("key_mapping") or _has_own_names(base, stored := read_headers(file)):
        return None
    return from_release_names(base, stored)


def _load_export(
    model: "PeftModel", path: Any, name: str, tensors: Mapping[str, Any], is_trainable: bool = False, **options: Any
) -> Any:
    """Does `PeftModel.load_adapter` for `_exported_tensors`.

    The experts' tensors are read from their file a layer at a time.
    """
    from peft import LoraConfig, set_peft_model_state_dict

    check_saved_adapter(model, Source.of(path, options).find)
    if name not in model.peft_config:
        config = LoraConfig.from_pretrained(str(path), **_hub_options(options))
        model.add_adapter(name, replace(config, inference_mode=not is_trainable))
    assign = bool(options.get("low_cpu_mem_usage"))
    dense = {key: stored.read() for key, stored in tensors.items() if not isinstance(stored, list)}
    result = set_peft_model_state_dict(model, dense, name, low_cpu_mem_usage=assign)
    missing, unexpected = {key for key in result.missing_keys if f".{name}." in key}, list(result.unexpected_keys)
    stacks = sorted(tensors.keys() - dense.keys())
    layers = [list(keys) for _, keys in groupby(stacks, lambda key: key.partition(".experts.")[0])]
    for keys in logging.tqdm(layers, desc="Loading the experts' adapters") if layers else ():
        layer = {
            key.replace(".weight", f".{name}.weight"): torch.stack([x.read() for x in tensors[key]]) for key in keys
        }
        unexpected += model.load_state_dict(layer, strict=False, assign=assign).unexpected_keys
        missing -= layer.keys()
    for key in sorted(missing):  # an export's config names kinds of layer, of which it may adapt only some
        if (
            key.replace(".lora_A.", ".lora_B.") not in missing
            or key.replace(".lora_B.", ".lora_A.") not in missing
            or ".lora_" not in key
            or assign
        ):
            raise ValueError(f"The adapter {path} lacks {key}")
        if ".lora_B." in key:
            local(model.get_parameter(key).detach()).zero_()
    if unexpected:
        raise ValueError(f"The adapter's {unexpected[0]} has no place in the model")
    result.missing_keys.clear()
    model.train(model.training and is_trainable)
    return result


def export_arguments(model: PreTrainedModel, files: Source) -> dict[str, Any]:
    """Gives the arguments with which transformers' `load_adapter` takes an export that has a tensor for each expert."""
    from peft import LoraConfig

    stored = read_headers(file) if (file := files.find(_WEIGHTS)) else {}
    if not any(".lora_" in key and _OF_ONE_EXPERT.fullmatch(split_key(key)[0]) for key in stored):
        return {}
    config = LoraConfig.from_pretrained(os.path.dirname(str(files.find("adapter_config.json"))))
    tensors = from_release_names(model, stored)
    config.target_modules = {split_key(key)[0] for key in tensors if ".lora_" in key}
    read = {key: torch.stack([y.read() for y in x]) if isinstance(x, list) else x.read() for key, x in tensors.items()}
    return {"peft_config": config, "adapter_state_dict": read}


def _inject_adapter(stock: Stock, tuner: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
    from peft import LoraConfig

    if hasattr(model, "_base_record") and isinstance(config := tuner.peft_config[adapter_name], LoraConfig):
        _fit_to_model(config, model)
    return stock(tuner, model, adapter_name, *args, **kwargs)


def _load_any_names(stock: Stock, model: Any, model_id: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
    """Does what `load_checked` does, and also takes an export."""
    if hasattr(model.get_base_model(), "_base_record"):
        if len(args) < 2 and kwargs.get("torch_device") is None:  # PEFT would read it all onto the first device
            kwargs["torch_device"] = "cpu"
        if (stored := _exported_tensors(model, model_id, kwargs)) is not None:
            return _load_export(model, model_id, adapter_name, stored, *args[:1], **kwargs)
    return load_checked(stock, model, model_id, adapter_name, *args, **kwargs)


# PEFT has no registry of layers. So two of its public methods are wrapped, which pass other models straight on.
PEFT_WRAPPERS: Wrappers = {
    "peft.peft_model": {"PeftModel.load_adapter": around(_load_any_names)},
    "peft.tuners.lora.model": {"LoraModel.inject_adapter": around(_inject_adapter)},
}


def export_adapter(model: "PeftModel", folder: str | os.PathLike[str], adapter_name: str = "default") -> None:
    """Writes an adapter for serving engines: under the release's module names, with one rank and one alpha."""
    require_peft()
    from peft import get_peft_model_state_dict

    base, config = model.get_base_model(), model.peft_config[adapter_name]
    if meshes_of(base) is not None:
        raise ValueError("Export from one process: save the adapter, and load it there with `kimi_hf.load_adapter`")
    tensors = get_peft_model_state_dict(model, adapter_name=adapter_name)
    for key, tensor in tensors.items():
        check_finite(key, tensor)
    if config.rank_pattern or config.alpha_pattern:
        config = _make_uniform(base, config, tensors, adapter_name)
    # A stack becomes each expert's own tensor, since safetensors takes no views.
    whole, tensors, names = tensors, {}, _release_modules(base)
    for key, tensor in logging.tqdm(whole.items(), desc="Exporting the adapter", unit=" tensors"):
        tensors |= {name: x.clone() for name, x in _to_release_names(names, key, tensor.cpu()).items()}
    adapted = {_kind_of(split_key(key)[0]) for key in tensors if ".lora_" in key}
    # Plain PEFT would skip the experts' tensors with a warning. Where `w1` is a target, it refuses.
    adapted |= {name.rpartition(".")[2] for name in model.targeted_module_names} & set(MATRICES)
    layers = dict.fromkeys(("layers_to_transform", "layers_pattern", "exclude_modules"))
    with staged_folder(Path(folder)) as stage:
        write_shard(stage / _WEIGHTS, tensors)
        base._adopt_adapter(config := replace(config, target_modules=adapted, inference_mode=True, **layers))
        config.save_pretrained(str(stage))


def _kind_of(module: str) -> str:
    """Gives the end of a module's name, as a target. A number alone would also match decoder layers."""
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


def linear_layers(model: PreTrainedModel, packed_linear: type) -> set[str]:
    head = model.get_output_embeddings()
    return {
        name.removesuffix(".base_layer")
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | packed_linear) and module is not head and ".lora_" not in name
    }


def _bind_expert_matrices(model: nn.Module, expert_matrix: type) -> bool:
    """Gives each expert matrix its experts' module and its adapters' device. Returns whether the model has any."""
    bound = False
    for name, matrix in model.named_modules():
        if isinstance(matrix, expert_matrix):
            experts = name.removesuffix(".base_layer").rpartition(".")[0]
            # PEFT puts adapters where `weight` is. Offloaded experts have no device of their own, but their router has.
            router: Any = model.get_submodule(experts.rpartition(".")[0]).gate
            anchor = torch.empty(0, dtype=router.weight.dtype, device=running_device(router))
            # PEFT hands a new layer only the module that it wraps. As its child, the experts would hold themselves.
            object.__setattr__(matrix, "experts", model.get_submodule(experts))
            matrix.weight = anchor  # type: ignore[attr-defined]
            bound = True
    return bound
