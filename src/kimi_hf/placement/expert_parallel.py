"""Expert parallelism: each rank has a run of every layer's routed experts. transformers moves the tokens."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from transformers.distributed.expert_parallel import AllToAllEP, apply_expert_parallelism

from ..layers.moe import MixtureOfExperts
from .local_tensors import compute_locally, wrap_forward
from .offloaded_experts import OffloadedExperts, stacks_of
from .sequence_parallel import TokenShares


def expert_modules(model: nn.Module) -> dict[str, Any]:
    """Resident or offloaded."""
    blocks = model.named_modules()
    return {f"{name}.experts": block.experts for name, block in blocks if isinstance(block, MixtureOfExperts)}


def own_experts(experts: int, mesh: DeviceMesh) -> range:
    each = experts // mesh.size()
    return range(mesh.get_local_rank() * each, (mesh.get_local_rank() + 1) * each)


def count_experts(module: Any) -> int:
    """Those of all ranks."""
    own = len(module.store.experts) if isinstance(module, OffloadedExperts) else module.num_experts
    return own * module._expert_mesh.size() if hasattr(module, "_expert_mesh") else own


def keep_own_entries(module: Any, stack: nn.Parameter) -> nn.Parameter:
    """Splits a new parameter, with an entry for each expert of all ranks, as the module's experts are split."""
    if (mesh := getattr(module, "_expert_mesh", None)) is None:
        return stack
    own = stack.detach().chunk(mesh.size())[mesh.get_local_rank()].clone()
    return nn.Parameter(DTensor.from_local(own, mesh, [Shard(0)]), stack.requires_grad)


def split_experts(model: nn.Module, meshes: Any, served: range, implementation: str, shares: TokenShares) -> None:
    mesh, same_batch = meshes.get_mesh("ep"), meshes.get_mesh("tp")
    alone = min(map(meshes.get_mesh, ("pp", "dp_replicate")), key=DeviceMesh.size)  # the two never combine
    for name, module in expert_modules(model).items():
        stacks = {f"{name}.{stack}": "grouped_gemm" for stack in stacks_of(module)}
        apply_expert_parallelism(model, mesh, same_batch, stacks)
        module.num_experts, module._expert_mesh = len(served), mesh
        wrap_forward(module, partial(_serve, len(served), served.start if isinstance(module, OffloadedExperts) else 0))
        exchange = AllToAllEP(module, mesh, alone)  # for tokens that no other rank holds
        apply_expert_parallelism(model, mesh, same_batch, {name: "ep_dispatch_experts"}, implementation)
        wrap_forward(module, partial(_dispatch, exchange, shares))
        compute_locally(module, mesh)


def _dispatch(
    exchange: Callable[..., Tensor],
    shares: TokenShares,
    forward: Callable[..., Tensor],
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
) -> Tensor:
    return (exchange if shares.divided() else forward)(x, experts.long(), weights).to(x.dtype)


def _serve(
    count: int, first: int, forward: Callable[..., Tensor], x: Tensor, experts: Tensor, weights: Tensor
) -> Tensor:
    """Runs the choices that fall to this rank, numbered from 0. transformers marks the others `count`, with weight 0.

    `first` is the number by which the module knows the rank's first expert.
    """
    top_k, chosen = experts.shape[1], (experts.clamp_max(count - 1) + first).int()
    if top_k == 1:
        return forward(x, chosen, weights.float())
    pairs = (experts.flatten() < count).nonzero().flatten()
    if not len(pairs):  # one pair of weight 0 keeps this rank in the backward pass
        pairs = pairs.new_zeros(1)
    tokens = pairs // top_k
    outputs = forward(x[tokens], chosen.reshape(-1, 1)[pairs], weights.reshape(-1, 1)[pairs])
    return torch.zeros_like(x, dtype=torch.float32).index_add(0, tokens, outputs.float())
