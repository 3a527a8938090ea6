"""`distributed_config` in `from_pretrained`: transformers builds the meshes and reads the shards, we choose them."""

from functools import partial
from typing import Any, NoReturn, cast

import torch
from torch import Tensor
from transformers import DistributedConfig, PreTrainedModel
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.modeling_utils import LoadStateDictConfig
from transformers.utils import logging

from ..experts.link import Link
from ..experts.routed_experts import Experts, routed_experts
from ..formats.stored_tensors import StoredTensor
from ..layers.ranks import Ranks
from ..parallel.adapters import CANNOT_SAVE_INJECTED
from ..parallel.distribution import check_settings, distribute, gather_tensors
from ..parallel.placement import ExpertFiles, Placement
from ..parallel.ranks import start_process_group
from ..upstream.methods import Model, Stock
from ..upstream.transformers_internals import has_injected_adapter, mark_distributed, meshes_of
from .naming import converted
from .verify import Match


class DistributedLoading(PreTrainedModel):
    """Overrides the methods of transformers' `DistributedMixin`."""

    @classmethod
    def prepare_distribute_model(cls, distributed_config: DistributedConfig, device_map: Any = None) -> Any:
        settings = distributed_config
        if isinstance(settings, dict):
            settings = DistributedConfig.from_dict(settings)
        if settings is not None and settings.tp_size * settings.dp_size * settings.pp_size > 1:
            if device_map is not None:
                raise ValueError("Under `distributed_config` each process has one device: leave `device_map` out")
            start_process_group()
        return PreTrainedModel.prepare_distribute_model(settings, device_map)

    @classmethod
    def maybe_distribute_model(
        cls, model: PreTrainedModel, distributed_config: DistributedConfig, mesh_manager: Any
    ) -> Any:
        """Marks the model, which stays whole until it is compared with the checkpoint. `split_model` comes after."""
        if mesh_manager is not None:
            model.config.distributed_config = distributed_config
            mark_distributed(model, mesh_manager, distributed_config)
        return model

    @Model.load_distributed
    def _refuse_distributed_checkpoint(self, stock: Stock, *args: Any) -> NoReturn:
        raise ValueError("kimi-hf loads whole safetensors files: consolidate this distributed checkpoint first")

    def _check_saving(self, options: dict[str, Any]) -> None:
        if meshes_of(self) is not None and self.config.distributed_config.pp_size > 1:
            raise ValueError("Pipeline stages are for inference, and cannot be saved. Load the model another way")
        if meshes_of(self) is not None and has_injected_adapter(self):
            raise ValueError(CANNOT_SAVE_INJECTED)
        if options.pop("distributed_checkpoint", False):
            raise ValueError("kimi-hf does not implement `distributed_checkpoint`: leave it out to gather the model")

    def _whole_state(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        return state_dict if meshes_of(self) is None else gather_tensors(self, state_dict)

    def _wait_for_saving(self) -> None:
        if meshes_of(self) is not None:
            PreTrainedModel.barrier_after_gathered_checkpoint_save(self, self.config.distributed_config)

    def barrier_after_gathered_checkpoint_save(self, distributed_config: DistributedConfig) -> None:
        """Does nothing. transformers would let the other ranks go on before the files are in their place."""


def split_model(
    model: PreTrainedModel, placement: Placement, load_config: LoadStateDictConfig, files: ExpertFiles | None
) -> None:
    """Leaves this rank its part of a model that has been fitted to its checkpoint, and is still on the meta device."""
    check_settings(model, model.config.distributed_config)
    if files is None:
        raise ValueError("Under `distributed_config` each rank reads its part of the files, and not of `state_dict`")
    decoder = next(module for module in model.modules() if hasattr(module, "embed_tokens"))
    distribute(model, decoder, partial(placement.apply, model, load_config, files))


class _Unread:
    """Gives transformers' loader a tensor of the shape that it asks for, with no values."""

    def __init__(self, stored: Any, device: torch.device) -> None:
        self._like, self._device = torch.empty(stored.shape, dtype=stored.dtype, device="meta"), device

    def get_shape(self) -> list[int]:
        return list(self._like.shape)

    def __getitem__(self, index: Any) -> Tensor:
        return torch.empty_like(self._like[index], device=self._device)


def _resident_slices(model: PreTrainedModel, files: ExpertFiles) -> dict[str, Experts]:
    modules = routed_experts(model).items()
    return {path: x for path, x in modules if x.slices > 1 and not x.hot and files.fits(path, x)}


def leave_slices_unread(model: PreTrainedModel, match: Match, files: ExpertFiles, device: torch.device) -> None:
    """Keeps the loader from reading slices of experts.

    Every rank would touch each page of the files. `read_slices` fills the tensors afterwards.
    """
    for path, module in _resident_slices(model, files).items():
        for name in (f"{path}.{stack}" for stack in module.stack_names):
            match.sources[name] = {name: cast(StoredTensor, _Unread(match.stored[name], device))}


@torch.no_grad()
def read_slices(model: PreTrainedModel, files: ExpertFiles) -> None:
    modules, shards = _resident_slices(model, files), Ranks(meshes_of(model).get_mesh("fsdp"))
    for path, module in logging.tqdm(modules.items(), desc="Reading experts") if modules else ():
        stacks = module.stacks
        link = Link(next(iter(stacks.values())).device)
        for run, given in files.slices(path, module, shards.run_of(module.num_experts), link):
            for name, stack in stacks.items():
                stack[run.start : run.stop] = given[name]


def convert_whole(model: PreTrainedModel, match: Match, mapping: list[Any]) -> None:
    """Converts fused tensors before they are split.

    transformers would cut out a rank's rows first, and convert them as if they were all: K2.5's fused `wqkv`.
    """
    sources: dict[str, Any] = {}
    for name in match.sources.keys() - match.stored.keys():
        sources |= match.sources[name]
    for name, (tensor, _) in converted(model, sources.values(), mapping, StoredTensor.read).items():
        match.sources[name] = {name: StoredTensor.held(name, tensor)}
    # Saving undoes only the rules that have matched a name, and the loader will not see these.
    renamings = [rule for rule in mapping if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in mapping if isinstance(rule, WeightConverter)]
    for key in sources:
        rename_source_key(key, renamings, converters)
