"""What kimi-hf uses of the private functions, attributes and tables of transformers and accelerate."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import Accelerator
from accelerate.utils import has_offloaded_params
from transformers import DistributedConfig, GenerationConfig, PreTrainedConfig, TokenizersBackend
from transformers.modeling_utils import _is_on_hf_mount as is_on_hub_mount
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.utils.chat_template_utils import _get_template_variables as template_variables
from transformers.utils.hub import cached_file

from .patches import patch_during
from .torch_internals import has_hooks

__all__ = ["is_on_hub_mount", "template_variables"]


def meshes_of(model: object) -> Any:
    """Gives transformers' `MeshManager` for a model that several processes hold, or None."""
    return getattr(model, "_mesh_manager", None)


def mark_distributed(model: Any, meshes: Any, settings: DistributedConfig) -> None:
    """Sets what transformers sets when it splits a model itself."""
    model._mesh_manager, model._device_mesh = meshes, meshes.get_mesh(("pp", "fsdp", "tp"))
    model._tp_size, model._fsdp_size = settings.tp_size, settings.fsdp_size
    model._is_distributed_loading_by_transformers = True


def mark_fully_sharded(model: Any) -> None:
    """Marks a model as FSDP's. `generate` then runs until every rank has finished."""
    model._is_fsdp_managed_module = True


def keep_adapters_whole(module: Any) -> None:
    """Keeps PEFT from splitting this layer's adapter or, for a model, any adapter by its native plan."""
    if hasattr(module, "_tp_plan"):
        module._tp_plan = {}
    else:
        module._hf_tp_plan = "colwise_gather_output"


def prompt_width(settings: GenerationConfig, mask: torch.Tensor | None) -> int | None:
    """Gives the prompt's length with the cached tokens. `generate` drops a mask of all ones, and notes its width."""
    return getattr(settings, "_mask_length", None) if mask is None else mask.shape[1]


def has_injected_adapter(model: object) -> bool:
    """Says whether transformers' `load_adapter` or `add_adapter` has added one, with no `PeftModel` around it."""
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def keep_columns(trainer: Any, names: Sequence[str], beside: str) -> None:
    """Has the trainer hand its collator these columns too, if it hands it the column `beside`."""
    if beside in (kept := trainer._signature_columns):
        trainer._signature_columns = list(dict.fromkeys([*kept, *names]))


def drop_trainers_averaging(weight: Any) -> None:
    """Removes Trainer's hooks from a weight.

    Trainer averages each gradient as it arrives, which pairs the wrong ones if only some ranks have images.
    """
    hooks = weight._post_accumulate_grad_hooks or {}
    for key in [key for key, hook in hooks.items() if getattr(hook, "__module__", "") == "transformers.trainer"]:
        del hooks[key]


def keep_prompts_undivided(trainer: Any) -> None:
    """Stops GRPO's trainer from dividing a step's prompts by `tp_size`, as it does from TRL 1.21 on."""
    trainer._tp_size = 1


def tensor_parallelism_on_cpus() -> AbstractContextManager[None]:
    """Has accelerate take tensor parallelism on CPUs, where gloo has all that it needs."""
    return patch_during(Accelerator, "multi_device", True)


def execution_device(module: Any) -> torch.device:
    """Gives the device on which a module runs that accelerate has offloaded."""
    return module._hf_hook.execution_device


def runs_as_written(module: Any) -> bool:
    """Says whether its `forward` is its class's, but for accelerate's moving of inputs to its device."""
    forward = module._old_forward if hasattr(module, "_hf_hook") else module.forward
    own = getattr(forward, "__func__", None) is type(module).forward
    return own and not has_offloaded_params(module) and not has_hooks(module)


def has_eager_attention(config: PreTrainedConfig) -> bool:
    return config._attn_implementation == "eager"


def replace_flash_attention(config: PreTrainedConfig) -> None:
    if (config._attn_implementation or "").startswith("flash_attention"):
        config._attn_implementation = "sdpa"


def find_on_hub(repo: str, name: str, **options: Any) -> Path | None:
    found = cached_file(repo, name, _raise_exceptions_for_missing_entries=False, **options)
    return None if found is None else Path(found)


def with_backend(tokenizer: TokenizersBackend, backend: object) -> Any:
    """Makes a shallow copy of the tokenizer that encodes with `backend`."""
    twin = object.__new__(type(tokenizer))
    vars(twin).update(vars(tokenizer), _tokenizer=backend)
    return twin


def is_constructed(pipeline: object) -> bool:
    return hasattr(pipeline, "_preprocess_params")


def add_to_transformers(model_class: type) -> None:
    """Makes a class an attribute of transformers. TRL and others look up a config's `architectures` in transformers.

    It replaces its own module while it is being imported, so they may hold either of two, which share a class.
    """
    setattr(type(transformers), model_class.__name__, model_class)


def list_as_causal_lm(name: str) -> None:
    """Lists a class as a causal LM.

    With label smoothing, Trainer shifts the labels only for the classes that this table names.
    """
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.setdefault(f"kimi-hf {name}", name)


def unlist_native_processor(model_type: str) -> None:
    """Takes a model type's native processor off transformers' table.

    A folder that names its processor is looked up in this table first, and only then among registered classes.
    """
    PROCESSOR_MAPPING_NAMES.pop(model_type, None)


def count_as_native(tokenizer_class: type) -> None:
    """Has a tokenizer class pass for one of transformers'.

    AutoTokenizer prefers a class from outside transformers to a checkpoint's own code, even when that is trusted.
    """
    tokenizer_class.__module__ = TokenizersBackend.__module__
