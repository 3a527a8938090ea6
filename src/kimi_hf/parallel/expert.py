"""Shares out the routed experts: a slice of each under `tp_size` alone, or a run of whole ones under `ep_size`."""

from types import SimpleNamespace
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor, Shard
from transformers import DistributedConfig
from transformers.distributed.expert_parallel import EPImplementationInterface
from transformers.utils import logging

from ..layers.moe import MixtureOfExperts
from ..layers.ranks import Ranks
from .tensor import shard

logger = logging.get_logger("transformers.kimi_hf")


def expert_modules(model: nn.Module) -> dict[str, Any]:
    """Gives the decoder's modules of routed experts, resident or offloaded, by name."""
    blocks = model.named_modules()
    return {f"{name}.experts": block.experts for name, block in blocks if isinstance(block, MixtureOfExperts)}


def keep_own_entries(module: Any, stack: nn.Parameter) -> nn.Parameter:
    """Splits a new parameter that has an entry for each expert, if the module's ranks hold whole experts."""
    if len(module.own) == module.num_experts:
        return stack
    own = module.holders.own(stack.detach(), 0).clone()
    return nn.Parameter(DTensor.from_local(own, module.holders.mesh, [Shard(0)]), stack.requires_grad)


def split_experts(model: nn.Module, meshes: Any, settings: DistributedConfig, same_batch: Ranks) -> None:
    by_expert, whole = settings.ep_size > 1, []
    holders = same_batch if settings.ep_size in (1, same_batch.size) else Ranks(meshes.get_mesh("ep"))
    for name, module in expert_modules(model).items() if holders.size > 1 else ():
        if not by_expert and module.spec.slice_axes(holders.size) is None:
            whole.append(name)
            continue
        module.share_out(holders, by_expert)
        shard(module, module.placements, holders)
        if by_expert and (exchange := _exchange(settings.ep_implementation, holders is same_batch)):
            own = SimpleNamespace(forward=module.serve_own, num_experts=len(module.own))
            module.exchange = exchange(own, meshes.get_mesh("ep"), same_batch.mesh)
    if whole:
        logger.warning(
            f"`tp_size` ({holders.size}) would cut through the blocks of the experts in {len(whole)} layers, such as "
            f"{whole[0]}. They stay whole on every rank: set `ep_size` to share them out."
        )


def _exchange(name: str, one_batch: bool) -> Any:
    """Gives transformers' way of sending tokens to their experts, or None if all ranks have every token anyway."""
    if name not in (known := EPImplementationInterface()):
        raise ValueError(f"`ep_implementation` is {name!r}, and must be one of {', '.join(known)}")
    if one_batch and name in ("auto", "all_reduce"):
        return None
    return known["all_to_all" if name == "auto" else name]
