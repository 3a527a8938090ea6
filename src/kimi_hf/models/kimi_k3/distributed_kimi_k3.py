"""`distributed_config` in `from_pretrained`: transformers builds the meshes and reads the shards, we choose them."""

from functools import partial
from typing import Any

from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers.distributed import DistributedConfig

from ...placement.distribution import check_settings, distribute, gather_tensors
from ...placement.expert_files import ExpertFiles
from ...placement.placed_loading import current_placement
from ...placement.process_group import start_process_group


class KimiK3DistributedMixin:
    """Overrides the methods of transformers' `DistributedMixin`."""

    @classmethod
    def prepare_distribute_model(cls, distributed_config: Any, device_map: Any = None) -> Any:
        settings = distributed_config
        if isinstance(settings, dict):
            settings = DistributedConfig.from_dict(settings)
        if settings is not None and settings.tp_size * settings.dp_size * settings.pp_size > 1:
            if device_map is not None:
                raise ValueError("Under `distributed_config` each process has one device: leave `device_map` out")
            start_process_group()
        return PreTrainedModel.prepare_distribute_model(settings, device_map)

    @classmethod
    def maybe_distribute_model(cls, model: Any, distributed_config: Any, mesh_manager: Any) -> Any:
        """The model stays whole until it has been compared with the checkpoint. `load_own_part` then splits it."""
        if mesh_manager is not None:
            check_settings(model, distributed_config)
            model.config.distributed_config, model._mesh_manager = distributed_config, mesh_manager
            model._device_mesh = mesh_manager.get_mesh(("pp", "fsdp", "tp"))
            model._tp_size, model._fsdp_size = distributed_config.tp_size, distributed_config.fsdp_size
            model._is_distributed_loading_by_transformers = True
        return model

    def _load_and_finalize_distributed_pretrained_model(self, *args: Any) -> Any:
        raise ValueError("Kimi K3 loads from whole safetensors files: consolidate this distributed checkpoint first")

    def _check_saving(self: Any, options: dict[str, Any]) -> None:
        if self._mesh_manager is not None and self.config.distributed_config.pp_size > 1:
            raise ValueError("Pipeline stages are for inference, and cannot be saved. Load the model another way")
        if options.get("distributed_checkpoint"):
            raise ValueError(
                "`distributed_checkpoint` is not implemented for Kimi K3: leave it out to gather the model"
            )

    def gather_sharded_state_dict_for_save(
        self: Any, model: Any, state_dict: dict[str, Tensor], *args: Any, **kwargs: Any
    ) -> dict[str, Tensor]:
        return state_dict if self._mesh_manager is None else gather_tensors(model, state_dict)


def load_own_part(model: Any, checkpoint_files: list[str], load_config: Any, files: ExpertFiles | None) -> Any:
    """Splits the model, and reads this rank's part of a checkpoint that has been verified."""
    if files is None:
        raise ValueError("Under `distributed_config` each rank reads its part of the files, and not of `state_dict`")
    decoder = next(module for module in model.modules() if hasattr(module, "embed_tokens"))
    distribute(model, decoder, partial(current_placement().apply, model, load_config, files))

    tensors, a_log_shape = {}, None
    for path in checkpoint_files:
        file = safe_open(path, "pt")
        for key in file.keys():  # noqa: SIM118 - not a mapping
            tensors[key] = file.get_slice(key)  # not read yet
            if key.endswith(".A_log"):  # its padding must go before it is cut into shards
                stored = file.get_tensor(key)
                tensors[key] = stored.flatten()[: decoder.config.linear_attn_config["num_heads"]]
                a_log_shape = stored.shape
    loaded = PreTrainedModel._load_pretrained_model(model, tensors, checkpoint_files, load_config)
    loaded[0].unexpected_keys = set()  # they are other stages' layers, or offloaded experts
    model._stored_a_log_shape = a_log_shape
    if model.config.distributed_config.pp_size > 1:
        model.requires_grad_(False)
    return loaded
