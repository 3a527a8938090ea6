"""Carries out a `DistributedConfig` on a model that is still on the meta device, and gathers the model to save it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import DistributedConfig, PreTrainedModel

from ..layers.ranks import Divided, Ranks
from ..upstream.torch_internals import full_tensor
from ..upstream.transformers_internals import meshes_of
from .adapters import share_adapters
from .expert import expert_modules, split_experts
from .fsdp import shard_fully
from .pipeline import keep_stage
from .placement import offloaded_stacks
from .ranks import Peers
from .tensor import check_tensor_parallel, divide_all, split_tensors

_TOWERS = ("vision_tower", "mm_projector", "audio_tower")


def check_settings(model: PreTrainedModel, settings: DistributedConfig) -> None:
    """Raises ValueError for settings that cannot be carried out. Every rank comes to the same verdict."""
    config = model.config.get_text_config()
    for option in ("tp_plan", "ep_plan", "fsdp_plan"):
        if getattr(settings, option) not in (None, "auto", {}):
            raise ValueError(f"kimi-hf splits modules as wholes, so `{option}` cannot be changed")
    for option in ("fsdp_cpu_offload", "fsdp_mixed_precision"):
        if getattr(settings, option):
            raise ValueError(f"`{option}` is not implemented in kimi-hf")
    if settings.dp_size > 1 and model.all_tied_weights_keys:
        raise ValueError("FSDP is not implemented for a model with `tie_word_embeddings`")
    if settings.pp_size > (layers := config.num_hidden_layers):
        raise ValueError(f"`pp_size` ({settings.pp_size}) exceeds the {layers} layers")
    if _splits_tensors(settings):
        check_tensor_parallel(model, settings.tp_size)

    experts = {module.num_experts for module in expert_modules(model).values()}
    if settings.ep_size > 1 and not experts:
        raise ValueError("`ep_size` is set, but the model has no routed experts")
    holders = settings.fsdp_size * (settings.tp_size if settings.ep_size > 1 else 1)
    if uneven := sorted(count for count in experts if count % holders):
        raise ValueError(f"The {uneven[0]} routed experts cannot be shared equally among {holders} ranks")
    if settings.enable_sequence_parallel and not _splits_tensors(settings):
        raise ValueError("`enable_sequence_parallel` needs tensor parallelism: set `tp_size`, and leave `tp_plan` out")


def distribute(model: PreTrainedModel, decoder: PreTrainedModel, offload: Callable[[], object]) -> None:
    """Splits the model among the ranks.

    `offload` is called once the model has only its own part of the weights, before FSDP cuts that further.
    """
    settings, meshes = model.config.distributed_config, meshes_of(model)
    decoder._peers, same_batch = Peers(model), Ranks(meshes.get_mesh("tp"))
    if settings.pp_size > 1:
        keep_stage(model, decoder, Ranks(meshes.get_mesh("pp")))
    if settings.enable_sequence_parallel:  # between the sub-layers too, each rank works on other tokens
        decoder._shares_tokens, tower = True, getattr(model, "vision_tower", None)
        for module in (*decoder.children(), *([tower] if isinstance(tower, Divided) else [])):
            divide_all(module, same_batch)
    if _splits_tensors(settings):
        decoder._ranks = same_batch
        split_tensors(model, same_batch, settings.fsdp_size)
    split_experts(model, meshes, settings, same_batch)
    offload()
    towers = [module for name, module in model.named_modules() if name.rpartition(".")[2] in _TOWERS]
    if settings.dp_size > 1:
        shard_fully(model, decoder, towers, meshes, settings)
    share_adapters(model, decoder, towers, same_batch)
    if settings.pp_size > 1 or settings.enable_sequence_parallel:
        options = ["output_hidden_states"] + ["output_router_logits"] * (settings.pp_size > 1)
        decoder.register_forward_pre_hook(partial(_refuse_parts, options), with_kwargs=True)


def gather_tensors(model: PreTrainedModel, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
    """Gathers the whole tensors in rank 0's host memory. The other ranks take part, and are left with none."""
    gathered: dict[str, Tensor] = {}

    def gather(name: str, tensor: Tensor) -> None:
        whole = full_tensor(tensor)
        if dist.get_rank() == 0:
            gathered[name] = whole.cpu()

    for name, tensor in state_dict.items():
        if name not in model.all_tied_weights_keys:  # a copy would no longer be seen as tied
            gather(name, tensor)
    for path, module in expert_modules(model).items():
        for name, stack in offloaded_stacks(module) if module.holders.size > 1 else ():
            if (placement := module.placements.get(name)) is not None:
                stack = DTensor.from_local(stack.to(model.device), module.holders.mesh, [placement])
            gather(f"{path}.{name}", stack)
    return gathered


def _splits_tensors(settings: DistributedConfig) -> bool:
    return settings.tp_size > 1 and settings.tp_plan != {}


def _refuse_parts(options: list[str], decoder: PreTrainedModel, _: Any, kwargs: dict[str, Any]) -> None:
    """Refuses the calls whose results would be one rank's part, passed off as the whole."""
    for option in options:
        if getattr(decoder.config, option, False) if kwargs.get(option) is None else kwargs[option]:
            also = " or sequence parallelism" * (option == "output_hidden_states")
            raise ValueError(f"`{option}` is not available with pipeline stages{also}")
