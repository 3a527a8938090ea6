"""What every Kimi K3 model class shares: initialisation, loading, saving and the switch for kernels."""

import math
import os
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers import initialization as init
from transformers.core_model_loading import WeightRenaming, apply_renamings
from transformers.utils import GENERATION_CONFIG_NAME

from ...layers.kda import DeltaAttention
from ...layers.moe import Experts, Router
from ...layers.weights import Weight
from ...ops.kernel_loader import KERNEL_FOLDER, require_build
from ...ops.operators import OperatorModule
from ...placement.expert_files import ExpertFiles, offloaded_tensors
from ...placement.offloaded_experts import OffloadedExperts
from ...placement.placed_loading import current_placement, placement_from
from ...remote_code import unlink_links, write_remote_code
from ...saved_kernels import adopt_saved_kernels, save_kernels, upload_kernels
from .conversion_kimi_k3 import register_conversions, release_shapes
from .distributed_kimi_k3 import KimiK3DistributedMixin, load_own_part
from .verification_kimi_k3 import verify_tensors

register_conversions()


class KimiK3PreTrainedModel(KimiK3DistributedMixin, PreTrainedModel):
    supports_gradient_checkpointing = True
    _no_split_modules = ["KimiK3DecoderLayer", "KimiK3VisionBlock", "PatchEmbedding"]
    _skip_keys_device_placement = ["cache", "past_key_values"]
    _keep_in_fp32_modules_strict = [*DeltaAttention.float32_tensors, *Router.float32_tensors]
    _supports_sdpa = True
    _can_compile_fullgraph = True

    _auto_classes: tuple[str, ...] = ()  # those that a saved checkpoint's `auto_map` points at this class
    _stored_a_log_shape: torch.Size | None = None

    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        return True

    def _check_and_adjust_attn_implementation(self, attn_implementation: str | None, *args: Any, **kwargs: Any) -> str:
        """Scripts written for Moonshot's code ask for flash-attention. Attention here is fused without it."""
        flash = (attn_implementation or "").startswith("flash_attention")
        return super()._check_and_adjust_attn_implementation("sdpa" if flash else attn_implementation, *args, **kwargs)

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        std = self.config.get_text_config().initializer_range
        if isinstance(module, Weight) and module.weight.dim() == 1:
            init.ones_(module.weight)
        elif isinstance(module, Weight | Router | Experts):
            for parameter in module.parameters():
                init.normal_(parameter, std=std)
            if isinstance(module, Router):
                init.zeros_(module.e_score_correction_bias)
        elif isinstance(module, DeltaAttention):
            # Under either form of the gate, channels start with memories of tens to hundreds of tokens.
            init.uniform_(module.A_log, 0.0, math.log(1.5))
            init.uniform_(module.dt_bias, -6.0, -3.0)
            for conv in (module.q_conv1d, module.k_conv1d, module.v_conv1d):
                init.uniform_(conv.weight, -(module.taps**-0.5), module.taps**-0.5)
        else:
            super()._init_weights(module)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Self:
        """Also takes `expert_offload`, "cpu" or "disk", and `expert_cache`, the size of the cache on each device."""
        if pretrained_model_name_or_path is not None and kwargs.get("use_kernels") is not False:
            adopt_saved_kernels(pretrained_model_name_or_path, kwargs)
        if kwargs.get("use_kernels"):
            require_build()  # now, and not after an hour of loading
        with placement_from(kwargs):
            return super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)

    @staticmethod
    def _load_pretrained_model(
        model: PreTrainedModel, state_dict: Any, checkpoint_files: Any, load_config: Any, expected_keys: Any = None
    ) -> Any:
        files = None
        if state_dict is None and expected_keys is None:  # otherwise this is an adapter, or the caller's own tensors
            renamings = [entry for entry in load_config.weight_mapping if isinstance(entry, WeightRenaming)]
            check_shapes = not load_config.ignore_mismatched_sizes
            found = verify_tensors(model, checkpoint_files, lambda key: apply_renamings(key, renamings), check_shapes)
            files = ExpertFiles(found, release_shapes)
        if model._mesh_manager is not None and expected_keys is None:
            return load_own_part(model, checkpoint_files, load_config, files)
        offloaded = expected_keys is None and current_placement().apply(model, load_config, files)
        loaded = PreTrainedModel._load_pretrained_model(model, state_dict, checkpoint_files, load_config, expected_keys)
        if offloaded:  # their keys are all that the verified files can have left over
            loaded[0].unexpected_keys = {key for key in loaded[0].unexpected_keys if ".experts." not in key}
        return loaded

    def _valid_auto_compile_criteria(self, *args: Any, **kwargs: Any) -> bool:
        offloaded = any(isinstance(module, OffloadedExperts) for module in self.modules())
        return not offloaded and self._mesh_manager is None and super()._valid_auto_compile_criteria(*args, **kwargs)

    def set_use_kernels(self, use_kernels: bool, kernel_config: Any = None, *args: Any, **kwargs: Any) -> None:
        """Switch this model between the kernels and the torch operators."""
        for module in self.modules():
            if isinstance(module, OperatorModule):
                module.kernels_enabled = bool(use_kernels)
        if kernel_config is not None:
            super().set_use_kernels(use_kernels, kernel_config, *args, **kwargs)

    @property
    def use_kernels(self) -> bool:
        return any(module.kernels_enabled for module in self.modules() if isinstance(module, OperatorModule))

    @use_kernels.setter
    def use_kernels(self, value: bool) -> None:
        self.set_use_kernels(value)

    def train(self, mode: bool = True) -> Self:
        return nn.Module.train(self, mode)  # transformers would look for other kernels on the Hub

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = "AutoModel") -> None:
        """`save_pretrained` always writes the code itself. transformers' own copying would follow links."""

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], is_main_process: bool = True, *args: Any, **kwargs: Any
    ) -> None:
        """Also writes the model's code and kernels, so that the folder loads without kimi_hf."""
        self._check_saving(kwargs)
        if self.should_save_on_this_rank(is_main_process) and not getattr(self, "_hf_peft_config_loaded", False):
            # An overlay's weights are links into the release, which must stay as it is.
            weights = [path.name for path in Path(save_directory).glob("model*.safetensors*")]
            unlink_links(save_directory, [*weights, GENERATION_CONFIG_NAME])
            self._save_code(self.config, save_directory)
            naming = release_shapes if kwargs.get("save_original_format", True) else None
            shared_out = self._mesh_manager is not None and self.config.distributed_config.ep_size > 1
            if not shared_out and (experts := offloaded_tensors(self, naming)):
                kwargs["state_dict"] = (kwargs.get("state_dict") or self.state_dict()) | experts
        super().save_pretrained(save_directory, is_main_process, *args, **kwargs)

    @classmethod
    def _save_code(cls, config: Any, folder: str | os.PathLike[str]) -> None:
        config.auto_map = dict.fromkeys(cls._auto_classes, write_remote_code(cls, folder))
        save_kernels(Path(folder))

    def _upload_modified_files(
        self, working_dir: str | os.PathLike[str], repo_id: str, files_timestamps: dict[str, float], **kwargs: Any
    ) -> Any:
        # transformers would skip the code, written before it looked, and cannot upload nested folders.
        unchanged = {name: time for name, time in files_timestamps.items() if not name.endswith(".py")}
        commit = super()._upload_modified_files(working_dir, repo_id, unchanged | {KERNEL_FOLDER: math.inf}, **kwargs)
        upload_kernels(Path(working_dir), repo_id, commit.pr_revision or kwargs.get("revision"), kwargs.get("token"))
        return commit
