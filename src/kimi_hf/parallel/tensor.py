"""Tensor parallelism: each rank has some of the heads of KDA and MLA, and some of the channels of each MLP.

A module is split as a whole, with one sum over the ranks going forward and one going back. transformers' styles work
linear by linear, and cannot follow a fused operator or MLA's absorbed decoding.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor
from transformers import PreTrainedModel
from transformers.distributed.tensor_parallel import apply_tensor_parallelism
from transformers.utils import logging

from ..formats.packed_linear import PackedLinear
from ..layers.kda import DeltaAttention
from ..layers.mla import LatentAttention
from ..layers.moe import MLP
from ..layers.sparse_mla import Index, SparseAttention
from ..ops.packed_products import matrix_shape
from ..upstream.transformers_internals import keep_adapters_whole
from .ranks import compute_locally, mark_split, slice_when_run, wrap_forward
from .sequence import TokenShares


def packed_axes(layer: PackedLinear, dim: int, ranks: int) -> dict[str, int] | None:
    """The axis along which to split each tensor, for a matrix split along `dim`. Those not listed stay whole.

    None if a cut would fall inside a block that shares a scale, or between codes that share a byte or word.
    """
    form, whole = layer.format, (layer.out_features, layer.in_features)
    own = (whole[0] // ranks, whole[1]) if dim == 0 else (whole[0], whole[1] // ranks)
    if own[dim] % form.block(own[1])[dim]:
        return None
    tensors, axes = {}, {}
    for name, (shape, _) in form.layout(*own).items():
        tensor = layer.get_parameter(name)
        tensors[name] = tensor.new_empty(shape, device="meta")
        for axis, (part, size) in enumerate(zip(shape, tensor.shape, strict=True)):
            if part * ranks == size:
                axes[name] = axis
            elif part != size:
                return None
    return axes if matrix_shape(form.operands(tensors)[0], form.coding) == own else None


class PartlyUsedLinear(PackedLinear):
    """Stays whole, but gives only this rank's outputs, or takes only this rank's inputs."""

    part: tuple[int, int, int]  # the weight's axis, the rank, and the number of ranks

    def forward(self, x: Tensor) -> Tensor:
        dim, rank, ranks = self.part
        if dim == 0:
            return super().forward(x).chunk(ranks, -1)[rank].contiguous()
        return super().forward(F.pad(x, (rank * x.shape[-1], (ranks - 1 - rank) * x.shape[-1])))


def use_part(layer: Any, dim: int, mesh: DeviceMesh) -> None:
    """A change of class, so that decoding does not take its tensors for a rank's own."""
    layer.__class__, layer.part = PartlyUsedLinear, (dim, mesh.get_local_rank(), mesh.size())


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
}


def split_modules(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, tuple(_PLANS))]


def split_linears(model: nn.Module) -> set[nn.Module]:
    """Those of which a rank has a slice."""
    plans = (
        (module, plan) for module in split_modules(model) for kind, plan in _PLANS.items() if isinstance(module, kind)
    )
    parts = (getattr(module, name, None) for module, plan in plans for name in plan)
    return {part for part in parts if isinstance(part, nn.Linear | PackedLinear)}


def check_tensor_parallel(model: nn.Module, size: int) -> None:
    for module in split_modules(model):
        if isinstance(module, DeltaAttention):
            count, what = module.heads, "heads of KDA"
        elif isinstance(module, LatentAttention):
            count, what = module.o_proj.in_features // module.value_dim, "heads of MLA"
        else:
            count, what = module.up_proj.out_features, "channels of an MLP"
        if count % size:
            raise ValueError(f"`tp_size` ({size}) must divide the {count} {what}")


def split_tensors(model: PreTrainedModel, mesh: DeviceMesh, shares: TokenShares, fsdp_size: int) -> None:
    paths, whole = {module: path for path, module in model.named_modules()}, []
    for module in split_modules(model):
        shrunk = []
        for name, dim in next(plan for kind, plan in _PLANS.items() if isinstance(module, kind)).items():
            part = getattr(module, name, None)
            if isinstance(part, PackedLinear):
                if (axes := packed_axes(part, dim, mesh.size())) is None:
                    use_part(part, dim, mesh)
                    whole.append(paths[part])
                else:
                    _shard(part, axes, mesh)
                    shrunk.append((part, "in_features" if dim else "out_features"))
            elif part is not None:
                owner, leaf = (part, "weight") if isinstance(part, nn.Module) else (module, name)
                # A tensor with few rows, one a head, stays whole: transformers cannot load what FSDP cuts unevenly.
                if dim == 0 and len(owner.get_parameter(leaf)) % (mesh.size() * fsdp_size):
                    slice_when_run(owner, leaf, dim)
                else:
                    _shard(owner, {leaf: dim}, mesh)
            if isinstance(part, nn.Linear | PackedLinear):
                mark_split(part, dim)
        module.ranks = mesh.size()
        if isinstance(module, DeltaAttention):
            module.heads //= mesh.size()
        if isinstance(module, SparseAttention):
            vars(module)["choose"] = partial(_choose_in_turns, module.choose, module.top_k, mesh)
        compute_locally(module, mesh)
        wrap_forward(module, partial(_run, shares, shrunk))
    if whole:
        logger.warning(
            f"`tp_size` ({mesh.size()}) would cut through the blocks of {len(whole)} quantised layers, "
            f"such as {whole[0]}. They stay whole on every rank."
        )
    if not model.all_tied_weights_keys:
        _split_embeddings(model, mesh, fsdp_size)


def _choose_in_turns(
    choose: Callable[[Sequence[Index]], Iterator[Tensor]], top_k: int, mesh: DeviceMesh, blocks: Sequence[Index]
) -> Iterator[Tensor]:
    """Every rank has the whole indexer, whose scores are most of a long prompt's work. So each takes a block."""
    for first in range(0, len(blocks), ranks := mesh.size()):
        group, rank = blocks[first : first + ranks], mesh.get_local_rank()
        rows = [block.queries.shape[1] for block in group]
        own = torch.full((1, max(rows), top_k), -1, dtype=torch.int32, device=group[0].keys.device)
        for chosen in choose(group[rank : rank + 1]):
            own[:, : chosen.shape[1], : chosen.shape[2]] = chosen
        dist.all_gather_into_tensor(gathered := own.new_empty(ranks, *own.shape[1:]), own, mesh.get_group())
        yield from (gathered[place : place + 1, :count] for place, count in enumerate(rows))


def _shard(module: nn.Module, axes: dict[str, int], mesh: DeviceMesh) -> None:
    for name, axis in axes.items():
        parameter = module.get_parameter(name)
        shard = distribute_tensor(parameter, mesh, [Shard(axis)], src_data_rank=None)
        module.register_parameter(name, nn.Parameter(shard, parameter.requires_grad))


def _run(
    shares: TokenShares, shrunk: list[tuple[PackedLinear, str]], forward: Callable[..., Tensor], x: Tensor, *args: Any
) -> Tensor:
    """While it runs, a quantised layer has its slice's size. Saving and PEFT read the whole one's."""
    sizes = [(vars(layer), key, getattr(layer, key)) for layer, key in shrunk]
    try:
        for attributes, key, size in sizes:
            attributes[key] = size // shares.mesh.size()
        return shares.leave(forward(shares.enter(x), *args))
    finally:
        for attributes, key, size in sizes:
            attributes[key] = size


def _split_embeddings(model: PreTrainedModel, mesh: DeviceMesh, fsdp_size: int) -> None:
    """A head stays whole if it is quantised, or if FSDP would cut its slices unevenly."""
    plan, pieces = {}, mesh.size() * fsdp_size if fsdp_size > 1 else 1
    for name, module in model.named_modules():
        if (leaf := name.rpartition(".")[2]) == "embed_tokens":
            plan[name] = "embedding_colwise"
        elif leaf == "lm_head" and isinstance(module, nn.Linear) and module.out_features % pieces == 0:
            plan[name] = "colwise_gather_output"
            keep_adapters_whole(module)
    apply_tensor_parallelism(model, mesh, {f"{name}.weight": style for name, style in plan.items()} | plan)
