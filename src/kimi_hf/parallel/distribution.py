"""Carries out a `DistributedConfig` on a model that is still on the meta device, and gathers the model to save it."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from transformers import DistributedConfig, PreTrainedModel

from ..upstream.transformers_internals import meshes_of
from .adapters import share_adapters
from .expert import expert_modules, split_experts
from .fsdp import shard_fully
from .pipeline import keep_stage
from .placement import offloaded_tensors
from .ranks import wrap_forward
from .sequence import TokenShares, share_images, share_tokens
from .tensor import check_tensor_parallel, split_modules, split_tensors

_TOWERS = ("vision_tower", "mm_projector", "audio_tower")


def check_settings(model: PreTrainedModel, settings: DistributedConfig) -> None:
    """Raise ValueError for what cannot be carried out. Every rank comes to the same verdict."""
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
    if settings.enable_sequence_parallel and not (_splits_tensors(settings) and (settings.ep_size > 1 or not experts)):
        raise ValueError("`enable_sequence_parallel` needs tensor and expert parallelism: set `tp_size` and `ep_size`")


def all_at_once(model: PreTrainedModel, ranks: int) -> DistributedConfig:
    """Puts every device and link of a host to work on each token. Raises if the experts cannot be shared equally.

    Where the heads cannot, each rank has all of the dense weights.
    """
    settings = DistributedConfig(tp_size=ranks, ep_size=ranks if expert_modules(model) else 1)
    try:
        check_tensor_parallel(model, ranks)
    except ValueError:
        if settings.ep_size == 1:
            raise
        settings.tp_plan = {}
    check_settings(model, settings)
    return settings


def distribute(
    model: PreTrainedModel, decoder: PreTrainedModel, offload: Callable[[DeviceMesh | None], object]
) -> None:
    """`offload` gets the mesh of expert parallelism, or None, once the model has only its own dense weights."""
    settings, meshes = model.config.distributed_config, meshes_of(model)
    shares = TokenShares(meshes.get_mesh("tp"))
    counts = {name: module.num_experts for name, module in expert_modules(model).items()}
    if settings.pp_size > 1:
        keep_stage(model, decoder, meshes.get_mesh("pp"))
    if _splits_tensors(settings):
        split_tensors(model, shares.mesh, shares, settings.fsdp_size)
    offload(meshes.get_mesh("ep") if settings.ep_size > 1 else None)
    if settings.ep_size > 1:
        split_experts(model, meshes, counts, settings.ep_implementation, shares)
    if settings.enable_sequence_parallel:
        share_tokens(decoder, shares, [*split_modules(model), *expert_modules(model).values()])
        if hasattr(tower := getattr(model, "vision_tower", None), "window"):  # K3's
            share_images(tower, shares.mesh)
    towers = [module for name, module in model.named_modules() if name.rpartition(".")[2] in _TOWERS]
    if settings.dp_size > 1:
        shard_fully(model, decoder, towers, meshes, settings)
    share_adapters(model, decoder, towers)
    _guard(decoder, settings)


def gather_tensors(model: PreTrainedModel, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
    """The whole tensors, in rank 0's host memory. The other ranks take part, and are left with none."""
    gathered: dict[str, Tensor] = {}

    def gather(name: str, tensor: Tensor) -> None:
        whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        if dist.get_rank() == 0:
            gathered[name] = whole.cpu()

    for name, tensor in state_dict.items():
        if name not in model.all_tied_weights_keys:  # a copy would no longer be seen as tied
            gather(name, tensor)
    if model.config.distributed_config.ep_size > 1:
        mesh = meshes_of(model).get_mesh("ep")
        for path, experts in expert_modules(model).items():
            for name, stack in offloaded_tensors(experts).items():
                gather(path + name, DTensor.from_local(stack.to(model.device), mesh, [Shard(0)]))
    return gathered


def _splits_tensors(settings: DistributedConfig) -> bool:
    return settings.tp_size > 1 and settings.tp_plan != {}


def _guard(decoder: PreTrainedModel, settings: DistributedConfig) -> None:
    """Refuses the calls whose results would be one rank's part, passed off as the whole."""

    def run(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if settings.pp_size > 1 or settings.enable_sequence_parallel:
            for option in ("output_hidden_states", "output_router_logits"):
                if getattr(decoder.config, option, False) if kwargs.get(option) is None else kwargs[option]:
                    raise ValueError(f"`{option}` is not available with pipeline stages or sequence parallelism")
        return forward(*args, **kwargs)

    wrap_forward(decoder, run)
