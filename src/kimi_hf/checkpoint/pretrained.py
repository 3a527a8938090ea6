"""What the model classes of every family share: loading, saving, placement and the switch for kernels."""

import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint as recompute
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers import initialization as init
from transformers.modeling_utils import LoadStateDictConfig
from transformers.quantizers import HfQuantizer
from transformers.utils import logging
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..experts.routed_experts import Experts
from ..formats.packed_linear import PackedModule
from ..layers.checkpointing import checkpoint_keeping
from ..layers.decoder import LayerPass
from ..layers.moe import Router
from ..layers.projections import share_buffers
from ..ops.dispatch import OperatorModule
from ..ops.kernel_loader import require_build
from ..parallel.launcher import check_device_count
from ..parallel.layout_choice import Purpose, choose_layout
from ..parallel.memory import advising_on_memory, room_for
from ..parallel.mirrored_model import load_on_devices
from ..parallel.npu import repack_weights
from ..parallel.ranks import Peers, peers_of, wait_for_ranks
from ..upstream.methods import Model, Stock
from ..upstream.transformers_internals import meshes_of
from .adapter_base import check_saved_adapter, check_unmerged, describe_base
from .adapter_guards import adopt_adapter
from .adapter_values import checked_digest
from .distributed import DistributedLoading
from .files import Checkpoint, Source, read_settings
from .load import load_weights, outline_of, plan_load
from .mapped_files import MappedFiles
from .naming import ByModule
from .remote_code import adopt_saved_kernels
from .save import CheckpointSaving
from .state_dicts import as_held


class KernelSwitch(PreTrainedModel):
    """`use_kernels` for our kernels. transformers' own would fetch other people's from the Hub, unasked."""

    def set_use_kernels(self, use_kernels: bool, kernel_config: Any = None, *args: Any, **kwargs: Any) -> None:
        """Switches this model between the kernels and the torch operators.

        A `kernel_config` replaces its `RMSNorm`s.
        """
        for module in self.modules():
            if isinstance(module, OperatorModule):
                module.kernels_enabled = bool(use_kernels)
        if kernel_config is not None and use_kernels:
            super().set_use_kernels(use_kernels, kernel_config, *args, **kwargs)

    @property
    def use_kernels(self) -> bool:
        return any(module.kernels_enabled for module in self.modules() if isinstance(module, OperatorModule))

    @use_kernels.setter
    def use_kernels(self, value: bool) -> None:
        self.set_use_kernels(value)

    def train(self, mode: bool = True) -> Self:
        return super().train(mode) if getattr(self, "kernel_config", None) else nn.Module.train(self, mode)


class PackedWeights(HfQuantizer):
    """Tells transformers and its trainers that a model is quantised. The model loads and saves its weights itself."""

    is_trainable = is_qat_trainable = is_compileable = (
        True  # all that is not packed can be trained, with PEFT or without
    )

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(QuantizationConfigMixin.__new__(QuantizationConfigMixin))
        self.quantization_config.__dict__.update(settings)

    def is_serializable(self) -> bool:
        return True


class _IfPacked:
    """An attribute that follows the model's modules, unless one of transformers' own quantizers has set it."""

    def __init__(self, value: Callable[[Mapping[str, Any] | None], object]) -> None:
        self.value = value

    def __get__(self, model: PreTrainedModel, owner: type) -> Any:
        if model is None:
            return self
        packed = any(isinstance(module, PackedModule) and module.packed_names for module in model.modules())
        settings = model.config.get_text_config()._quantization or {"quant_method": "modelslim"}
        return self.value(settings if packed else None)


class CheckpointModel(CheckpointSaving, DistributedLoading, KernelSwitch):
    """The base of every family's models. It goes before any native class among the bases."""

    _base_record: dict[str, Any] | None = None  # by which adapters know the checkpoint
    _mapped_files: MappedFiles | None = None
    _saved_generation: GenerationConfig | None = None
    _new_heads: tuple[str, ...] = ()  # modules that a checkpoint may lack, and that then start at random

    is_quantized = _IfPacked(bool)
    quantization_method = _IfPacked(lambda settings: settings and settings["quant_method"])
    hf_quantizer = _IfPacked(lambda settings: settings and PackedWeights(settings))

    def half(self) -> Self:
        """Casts to float16. transformers refuses it for a quantised model. Packed tensors keep their types."""
        return self.to(torch.float16)

    def float(self) -> Self:
        return self.to(torch.float32)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "peft_config":  # the one step that every way of adding an adapter takes
            for config in value.values():
                self._adopt_adapter(config)
        super().__setattr__(name, value)

    _adopt_adapter = adopt_adapter

    def load_adapter(self, peft_model_id: str | None = None, *args: Any, **kwargs: Any) -> Any:
        if peft_model_id is not None:
            files = Source.of(peft_model_id, kwargs | (kwargs.get("adapter_kwargs") or {}))
            check_saved_adapter(self, files.find)
            kwargs = self._export_arguments(files) | kwargs
        elif tensors := kwargs.get("adapter_state_dict"):
            check_unmerged(self, checked_digest(tensors.items()))
        report = super().load_adapter(peft_model_id, *args, **kwargs)
        if lost := sorted(key for key in report.unexpected_keys if ".lora_" in key):
            raise ValueError(f"The adapter's {lost[0]} has no place here. Load an export with `kimi_hf.load_adapter`")
        return report

    def _export_arguments(self, files: Source) -> dict[str, Any]:
        """Gives no arguments, since a checkpoint's code has no adapters for experts. The package replaces this."""
        return {}

    def _check_files(self) -> None:
        if self._mapped_files is not None:
            self._mapped_files.check(self)

    def _on_any_rank(self, flag: bool) -> bool:
        return peers_of(self).any(flag)

    def _room_for(self, work: LayerPass) -> AbstractContextManager[None]:
        """Makes room on the devices for a decoder's pass over its layers."""
        return room_for(self, work)

    def _expert_names(self, path: str) -> tuple[str, str, str]:
        """Gives what the files call the gate, up and down matrices of the experts at `path`."""
        return "gate_proj", "up_proj", "down_proj"

    def _adapt_stored(self, found: ByModule) -> None:
        """Lets a family replace tensors whose form on disk is not the model's."""

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Self:
        """Loads a model as transformers does, with three more arguments.

        `expert_offload` is "cpu" or "disk". `expert_cache` is the room for offloaded experts on each device. `devices`
        is the number of devices that work on each token, from this one process.
        """
        if (devices := kwargs.pop("devices", None)) is not None:
            return cls._on_devices(devices, pretrained_model_name_or_path, args, kwargs)
        if kwargs.get("gguf_file"):
            raise ValueError("kimi-hf reads safetensors files, and not `gguf_file`")
        if pretrained_model_name_or_path is not None and kwargs.get("use_kernels") is not False:
            adopt_saved_kernels(pretrained_model_name_or_path, kwargs)
        if kwargs.get("use_kernels"):
            require_build()  # now, and not after an hour of loading
        plan_load(pretrained_model_name_or_path, kwargs)
        with advising_on_memory(loading=True):
            loaded = super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)
        if pretrained_model_name_or_path is not None:  # the tensors of a `state_dict` are still the caller's
            with advising_on_memory(Peers(model := loaded[0] if isinstance(loaded, tuple) else loaded), loading=True):
                repack_weights(model)
                share_buffers(model)
            if meshes_of(model) is not None:
                wait_for_ranks()
        return loaded

    @classmethod
    def _on_devices(cls, count: int, name: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Finds what is wrong, and chooses the layout, before any rank starts."""
        check_device_count(count, "`devices`")
        if name is None or kwargs.get("device_map") is not None:
            raise ValueError(
                "`devices` reads a checkpoint's files, and places the model itself: leave `device_map` out"
            )
        if (settings := kwargs.get("distributed_config")) is None:
            plan, config = plan_load(name, dict(kwargs)), kwargs.get("config")
            if not isinstance(config, PreTrainedConfig):
                config = cls.config_class.from_pretrained(config or name, **Source.of(name, kwargs).options)
            purpose = Purpose(False, False, plan.placement.offload, plan.placement.cache)
            settings, reason = choose_layout(outline_of(cls, config, plan.checkpoint), count, purpose)
            logging.get_logger("transformers.kimi_hf").info(reason)
        elif (settings.tp_size, settings.dp_size, settings.pp_size) != (count, 1, 1):
            raise ValueError(
                f"With `devices={count}`, a `distributed_config` must have that `tp_size`, and no stages or FSDP"
            )
        return load_on_devices(
            count, partial(cls.from_pretrained, name, *args, **kwargs | {"distributed_config": settings})
        )

    @Model.load_weights.on_class
    def _follow_plan(
        cls,
        stock: Stock,
        model: PreTrainedModel,
        state_dict: Any,
        checkpoint_files: Any,
        load_config: LoadStateDictConfig,
        **rest: Any,
    ) -> Any:
        if (plan := model.config.load_plan) is None:  # an adapter
            return stock(model, state_dict, checkpoint_files, load_config, **rest)
        del model.config.load_plan
        with advising_on_memory(Peers(model), loading=True):
            return load_weights(model, plan, load_config, stock)

    def adjust_generation_fn(self, given: Any, auto: Any, pipeline: Any, name: Any, **options: Any) -> None:
        """Reads the generation config.

        transformers takes a file with a byte-order mark for none, and the model would stop at the wrong token.
        """
        options.pop("load_plan", None)
        with suppress(OSError):  # config.json has one too, and the model already has that file's settings
            super().adjust_generation_fn(given, auto, pipeline, name, **options)
        if given is None and (saved := self._saved_generation) is not None:
            saved.update(**options)
            self.generation_config = saved

    def load_state_dict(self, state_dict: Mapping[str, Tensor], strict: bool = True, assign: bool = False) -> Any:
        """Loads a state dict, or the tensors that `save_pretrained` wrote."""
        given = state_dict if assign else as_held(self, state_dict)
        return super().load_state_dict(given, strict, assign)

    @Model.set_checkpointing
    def _keep_experts_output(
        self,
        stock: Stock,
        enable: bool = True,
        gradient_checkpointing_func: Callable[..., Any] = recompute,
        **options: Any,
    ) -> None:
        function = gradient_checkpointing_func
        if getattr(function, "func", function) is recompute:  # with `offload=True`, nothing may stay on the device
            function = partial(checkpoint_keeping, function)
        stock(enable, function, **options)

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, Router | Experts):
            for parameter in () if isinstance(module, Experts) and module.spec.packed else module.parameters():
                init.normal_(parameter, std=self.config.get_text_config().initializer_range)
            if isinstance(module, Router):
                init.zeros_(module.e_score_correction_bias)
        else:
            super()._init_weights(module)

    @Model.takes_experts_implementation.on_class
    def _accept_any(cls, stock: Stock) -> bool:
        return True  # so that the argument is accepted; every choice gives the same results

    @Model.choose_attention
    def _without_flash_attention(self, stock: Stock, attn_implementation: str | None, *args: Any, **kwargs: Any) -> str:
        """Ignores flash-attention, which scripts for the makers' code ask for. Attention here is fused without it."""
        chosen = "sdpa" if (attn_implementation or "").startswith("flash_attention") else attn_implementation
        return stock(chosen, *args, **kwargs)


# Moonshot's text-only K3 goes by a name that means another model to the Auto classes.
_ALIASES = {"kimi_linear": "kimi_k3_text"}


def model_class_of(checkpoint: str | os.PathLike[str]) -> Any:
    """Gives the class that loads a whole checkpoint, towers included. None of the checkpoint's code runs."""
    model_type = str(read_settings(checkpoint, "a checkpoint").get("model_type"))
    if (name := _ALIASES.get(model_type, model_type)) in CONFIG_MAPPING:
        for classes in (MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING):
            if (found := classes.get(CONFIG_MAPPING[name], None)) is not None and issubclass(found, CheckpointModel):
                return found
    raise ValueError(
        f"{checkpoint} has the model type {model_type!r}; kimi-hf reads Kimi K3, K3.1, K2.5 and Dots3-Note"
    )


def outline(name: str | os.PathLike[str], mapped: bool = False) -> tuple[Any, Checkpoint]:
    """Gives a checkpoint that has passed the checks of `from_pretrained`, and its model on the meta device."""
    model_class = model_class_of(name)
    config = model_class.config_class.from_pretrained(name)
    config.name_or_path = name
    checkpoint = Checkpoint.open(Source.of(name, {}), mapped=mapped)
    model = outline_of(model_class, config, checkpoint)
    model._base_record = describe_base(checkpoint, model.config.get_text_config().quarot)
    return model, checkpoint


def empty_model(name: str | os.PathLike[str]) -> PreTrainedModel:
    """Gives a checkpoint's model on the meta device.

    It has passed the checks of `from_pretrained`, and no weight is read.
    """
    return outline(name)[0]
