"""What the model classes of every family share: loading, saving, placement and the switch for kernels."""

import copy
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint as recompute
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers import initialization as init
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.integrations.peft import maybe_load_adapters
from transformers.modeling_utils import _is_on_hf_mount
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME

from ..context_values import holding
from ..experts.routed_experts import Experts
from ..formats.base import FLOAT_TYPES
from ..formats.stored_tensors import StoredTensor
from ..layers.checkpointing import checkpoint_keeping
from ..layers.moe import Router
from ..ops.dispatch import OperatorModule
from ..ops.kernel_loader import require_build
from ..parallel.memory import advising_on_memory
from ..parallel.npu import repack_weights
from ..parallel.placement import placement_from
from .adapter_base import adopt_adapter, check_base, describe_base
from .distributed import DistributedLoading
from .files import Checkpoint, Source, read_settings
from .load import read_checkpoint
from .mapped_files import MappedFiles
from .naming import ByModule
from .remote_code import adopt_saved_kernels
from .save import CheckpointSaving
from .staged_folder import refuse_unfinished
from .state_dicts import as_held
from .verify import match_checkpoint


class KernelSwitch:
    """Goes before a `PreTrainedModel` among the bases."""

    def set_use_kernels(self: Any, use_kernels: bool, kernel_config: Any = None, *args: Any, **kwargs: Any) -> None:
        """Switch this model between the kernels and the torch operators."""
        for module in self.modules():
            if isinstance(module, OperatorModule):
                module.kernels_enabled = bool(use_kernels)
        if kernel_config is not None:
            super().set_use_kernels(use_kernels, kernel_config, *args, **kwargs)  # type: ignore[misc]

    @property
    def use_kernels(self: Any) -> bool:
        return any(module.kernels_enabled for module in self.modules() if isinstance(module, OperatorModule))

    @use_kernels.setter
    def use_kernels(self, value: bool) -> None:
        self.set_use_kernels(value)

    def train(self: Any, mode: bool = True) -> Any:
        return nn.Module.train(self, mode)


_opened: ContextVar[Checkpoint] = ContextVar("checkpoint")


class CheckpointModel(CheckpointSaving, DistributedLoading, KernelSwitch):
    """Goes before a `PreTrainedModel` among the bases."""

    _base_record: dict[str, Any] | None = None  # by which adapters know the checkpoint
    _mapped_files: MappedFiles | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "peft_config":  # the one step that every way of adding an adapter takes
            for config in value.values():
                self._adopt_adapter(config)
        super().__setattr__(name, value)

    _adopt_adapter = adopt_adapter

    def load_adapter(self: Any, peft_model_id: str | None = None, *args: Any, **kwargs: Any) -> Any:
        if peft_model_id is not None:
            files = Source.of(peft_model_id, kwargs | (kwargs.get("adapter_kwargs") or {}))
            check_base(self._base_record, self.name_or_path, files.find)
        return super().load_adapter(peft_model_id, *args, **kwargs)  # type: ignore[misc]

    def _check_files(self) -> None:
        if self._mapped_files is not None:
            self._mapped_files.check(self)

    def _expert_names(self, path: str) -> tuple[str, str, str]:
        """What the files call the gate, up and down matrices of the experts at `path`."""
        return "gate_proj", "up_proj", "down_proj"

    def _adapt_stored(self, found: ByModule) -> None:
        """A family's chance to replace tensors whose form on disk is not the model's."""

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Self:
        """Also takes `expert_offload`, "cpu" or "disk", and `expert_cache`, the room for those on each device."""
        if kwargs.get("gguf_file"):
            raise ValueError("kimi-hf reads safetensors files, and not `gguf_file`")
        if pretrained_model_name_or_path is not None and kwargs.get("use_kernels") is not False:
            adopt_saved_kernels(pretrained_model_name_or_path, kwargs)
        if kwargs.get("use_kernels"):
            require_build()  # now, and not after an hour of loading
        with (
            advising_on_memory(loading=True),
            placement_from(kwargs),
            holding(_opened, _open(pretrained_model_name_or_path, kwargs)),
        ):
            loaded = super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)  # type: ignore[misc]
        if pretrained_model_name_or_path is not None:  # the tensors of a `state_dict` are still the caller's
            repack_weights(loaded[0] if isinstance(loaded, tuple) else loaded)
        return loaded

    @staticmethod
    def _load_pretrained_model(
        model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, expected_keys: Any = None
    ) -> Any:
        if expected_keys is not None:  # an adapter
            return PreTrainedModel._load_pretrained_model(
                model, state_dict, checkpoint_files, load_config, expected_keys
            )
        checkpoint = _opened.get()
        model._rotation = checkpoint.rotation and checkpoint.rotation.read()
        model._base_record = describe_base(checkpoint, model.config.get_text_config().quarot)
        model._text_end, model._reply_end = checkpoint.text_end, model.config.get_text_config().eos_token_id
        return read_checkpoint(model, checkpoint, load_config)

    def adjust_generation_fn(self: Any, given: Any, auto: Any, pipeline: Any, name: Any, **options: Any) -> None:
        """transformers takes a file with a byte-order mark for none, and the model would stop at the wrong token."""
        with suppress(OSError):  # config.json has one too, and the model already has that file's settings
            super().adjust_generation_fn(given, auto, pipeline, name, **options)  # type: ignore[misc]
        if given is None and (saved := _opened.get().generation) is not None:
            saved.update(**options)
            self.generation_config = saved

    def load_state_dict(self, state_dict: Mapping[str, Tensor], strict: bool = True, assign: bool = False) -> Any:
        """Also takes the tensors that `save_pretrained` wrote."""
        given = state_dict if assign else as_held(self, state_dict)
        return super().load_state_dict(given, strict, assign)  # type: ignore[misc]

    def _set_gradient_checkpointing(
        self, enable: bool = True, gradient_checkpointing_func: Callable[..., Any] = recompute, **options: Any
    ) -> None:
        function = gradient_checkpointing_func
        if getattr(function, "func", function) is recompute:  # with `offload=True`, nothing may stay on the device
            function = partial(checkpoint_keeping, function)
        super()._set_gradient_checkpointing(enable, function, **options)  # type: ignore[misc]

    @classmethod
    def _outline(cls: Any, config: Any, checkpoint: Checkpoint) -> Any:
        """The model on the meta device as `from_pretrained` would load it, and with the same refusals."""
        embeddings = (stored.dtype for key, stored in checkpoint.tensors.items() if key.endswith("embed_tokens.weight"))
        dtype = config.dtype or next((kind for kind in embeddings if kind in FLOAT_TYPES), torch.bfloat16)
        with torch.device("meta"):
            model = cls._from_config(copy.deepcopy(config), dtype=dtype)
        match_checkpoint(model, checkpoint, get_model_conversion_mapping(model))
        return model

    @torch.no_grad()
    def _init_weights(self: Any, module: nn.Module) -> None:
        if isinstance(module, Router | Experts):
            for parameter in () if isinstance(module, Experts) and module.spec.packed else module.parameters():
                init.normal_(parameter, std=self.config.get_text_config().initializer_range)
            if isinstance(module, Router):
                init.zeros_(module.e_score_correction_bias)
        else:
            super()._init_weights(module)  # type: ignore[misc]

    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        return True  # so that the argument is accepted; every choice gives the same results

    def _check_and_adjust_attn_implementation(self, attn_implementation: str | None, *args: Any, **kwargs: Any) -> str:
        """Scripts written for the makers' code ask for flash-attention. Attention here is fused without it."""
        chosen = "sdpa" if (attn_implementation or "").startswith("flash_attention") else attn_implementation
        return super()._check_and_adjust_attn_implementation(chosen, *args, **kwargs)  # type: ignore[misc]


def _open(name: str | os.PathLike[str] | None, options: dict[str, Any]) -> Checkpoint:
    """Opens the checkpoint, and changes `from_pretrained`'s options so that transformers looks for no other files."""
    if name is None:
        return Checkpoint({key: StoredTensor.held(key, x) for key, x in (options.get("state_dict") or {}).items()})
    source = Source.of(name, options)
    refuse_unfinished(Path(name))
    adapter, base, adapter_options = maybe_load_adapters(name, source.options, **(options.get("adapter_kwargs") or {}))
    if adapter and Source.of(adapter, {**options, **adapter_options}).find(ADAPTER_SAFE_WEIGHTS_NAME) is None:
        raise FileNotFoundError(f"{adapter} lacks {ADAPTER_SAFE_WEIGHTS_NAME}, and kimi-hf does not unpickle weights")
    if base != name:
        source = Source.of(base, options)
    unmapped = options.get("disable_mmap") or _is_on_hf_mount(source.name)
    checkpoint = Checkpoint.open(source, options.get("variant"), mapped=not unmapped)

    if isinstance(options.get("config"), PreTrainedConfig):
        options["config"] = copy.deepcopy(options["config"])
        options["config"].transformers_weights = next(iter(checkpoint.shards))
    else:
        options["transformers_weights"] = next(iter(checkpoint.shards))
    return checkpoint


# Moonshot's text-only K3 goes by a name that means another model to the Auto classes.
_ALIASES = {"kimi_linear": "kimi_k3_text"}


def model_class_of(checkpoint: str | os.PathLike[str]) -> Any:
    """The class that takes all of it, towers included. None of the checkpoint's code runs."""
    model_type = str(read_settings(checkpoint, "a checkpoint").get("model_type"))
    if (name := _ALIASES.get(model_type, model_type)) in CONFIG_MAPPING:
        for classes in (MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING):
            if (found := classes.get(CONFIG_MAPPING[name], None)) is not None and issubclass(found, CheckpointModel):
                return found
    raise ValueError(f"{checkpoint} has the model type {model_type!r}; kimi-hf reads Kimi K3, K2.5 and Dots3-Note")


def outline(name: str | os.PathLike[str], mapped: bool = False) -> tuple[Any, Checkpoint]:
    """A checkpoint that has passed the checks of `from_pretrained`, and its model on the meta device."""
    model_class = model_class_of(name)
    config = model_class.config_class.from_pretrained(name)
    checkpoint = Checkpoint.open(Source.of(name, {}), mapped=mapped)
    return model_class._outline(config, checkpoint), checkpoint
