"""Tensor parallelism: tells each layer its ranks, and leaves it its slice of the heads or channels.

transformers' styles work linear by linear, and cannot follow a fused operator or MLA's absorbed decoding.
"""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.distributed.tensor import Placement, Shard, distribute_tensor
from transformers import PreTrainedModel
from transformers.utils import logging

from ..experts.routed_experts import Experts
from ..formats.packed_linear import PackedLinear
from ..layers.kda import DeltaAttention
from ..layers.mla import LatentAttention
from ..layers.moe import MLP, MixtureOfExperts
from ..layers.ranks import GatheredEmbedding, GatheredLinear, Ranks, divide
from ..layers.sparse_mla import Indexer
from ..upstream.transformers_internals import keep_adapters_whole

logger = logging.get_logger("transformers.kimi_hf")

# The dimension along which each weight is split. Those not listed are whole on every rank.
_PLANS: dict[type[nn.Module], dict[str, int]] = {
    DeltaAttention: {
        **dict.fromkeys(("q_proj", "k_proj", "v_proj", "f_b_proj", "b_proj", "g_proj", "g_b_proj"), 0),
        **dict.fromkeys(("q_conv1d", "k_conv1d", "v_conv1d", "A_log", "dt_bias"), 0),
        "o_proj": 1,
    },
    LatentAttention: {"q_proj": 0, "q_b_proj": 0, "kv_b_proj": 0, "g_proj": 0, "o_proj": 1},
    MLP: {"gate_proj": 0, "up_proj": 0, "down_proj": 1},
    MixtureOfExperts: {"routed_expert_down_proj": 0, "routed_expert_up_proj": 1},
}


def _plans(model: nn.Module, size: int) -> dict[Any, Mapping[str, int]]:
    """Gives each module's plan. Latent projections that so many ranks cannot share equally stay whole."""
    plans = {module: plan for module in model.modules() for kind, plan in _PLANS.items() if isinstance(module, kind)}
    mixtures: list[Any] = [module for module in plans if isinstance(module, MixtureOfExperts)]
    return plans | {x: {} for x in mixtures if not x.has_latent or x.experts.spec.width % size}


def split_linears(model: nn.Module, size: int) -> set[nn.Module]:
    """Gives the linear layers of which each of so many ranks has a slice."""
    parts = {getattr(x, name, None): dim for x, plan in _plans(model, size).items() for name, dim in plan.items()}
    packed = {part: dim for part, dim in parts.items() if isinstance(part, PackedLinear)}
    cut = {x for x, dim in packed.items() if x.format.split_axes(x.out_features, x.in_features, dim, size) is not None}
    return cut | {part for part in parts if isinstance(part, nn.Linear)}


def check_tensor_parallel(model: nn.Module, size: int) -> None:
    for module in model.modules():
        if isinstance(module, DeltaAttention | LatentAttention):
            count, what = module.heads, f"heads of {'KDA' if isinstance(module, DeltaAttention) else 'MLA'}"
        elif isinstance(module, MLP):
            count, what = module.up_proj.out_features, "channels of an MLP"
        else:
            continue
        if count % size:
            raise ValueError(f"`tp_size` ({size}) must divide the {count} {what}")


def divide_all(module: nn.Module, ranks: Ranks) -> None:
    """Marks all weights within `module` as used by every rank on different data, so that their gradients are summed."""
    divide(module, ranks)
    for child in module.children():
        if not isinstance(child, Indexer) and not isinstance(module, Experts):  # frozen, or sees to its own
            divide_all(child, ranks)


def split_tensors(model: PreTrainedModel, ranks: Ranks, fsdp_size: int) -> None:
    paths, whole, plans = {module: path for path, module in model.named_modules()}, [], _plans(model, ranks.size)
    for module in plans:
        divide_all(module, ranks)
    for module, plan in plans.items():
        if isinstance(module, MixtureOfExperts):
            module.splits_latent = bool(plan)
        for name, dim in plan.items():
            part = getattr(module, name, None)
            if isinstance(part, PackedLinear):
                axes = part.format.split_axes(part.out_features, part.in_features, dim, ranks.size)
                part.holds_its_part = axes is not None
                whole += [paths[part]] if axes is None else []
                shard(part, {leaf: Shard(axis) for leaf, axis in (axes or {}).items()}, ranks)
            elif part is not None:
                owner, leaf = (part, "weight") if isinstance(part, nn.Module) else (module, name)
                # A tensor with few rows, one a head, stays whole: transformers cannot load what FSDP cuts unevenly.
                if dim or len(owner.get_parameter(leaf)) % (ranks.size * fsdp_size) == 0:
                    shard(owner, {leaf: Shard(dim)}, ranks)
            if isinstance(part, nn.Module):
                divide(part, ranks, dim)
                keep_adapters_whole(part)
    if whole:
        logger.warning(
            f"`tp_size` ({ranks.size}) would cut through the blocks of {len(whole)} quantised layers, "
            f"such as {whole[0]}. They stay whole on every rank."
        )
    if not model.all_tied_weights_keys:
        _split_embeddings(model, ranks, fsdp_size)


def shard(module: nn.Module, placements: Mapping[str, Placement], ranks: Ranks) -> None:
    for name, placement in placements.items():
        parameter = module.get_parameter(name)
        own = distribute_tensor(parameter, ranks.mesh, [placement], src_data_rank=None)
        module.register_parameter(name, nn.Parameter(own, parameter.requires_grad))


def _split_embeddings(model: PreTrainedModel, ranks: Ranks, fsdp_size: int) -> None:
    """Splits the embeddings and the head. A head stays whole if it is quantised, or if FSDP would cut it unevenly."""
    pieces = ranks.size * fsdp_size if fsdp_size > 1 else 1
    modules: list[tuple[str, Any]] = list(model.named_modules())
    for name, module in modules:
        is_head = name.endswith("lm_head") and type(module) is nn.Linear and module.out_features % pieces == 0
        if is_head or name.endswith("embed_tokens"):
            shard(module, {"weight": Shard(0 if is_head else 1)}, ranks)
            module.__class__, module.ranks = GatheredLinear if is_head else GatheredEmbedding, ranks
        if is_head:
            keep_adapters_whole(module)
