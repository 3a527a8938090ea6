"""Expert parallelism: each rank has a run of every layer's routed experts. transformers moves the tokens."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from transformers.distributed.expert_parallel import AllToAllEP, apply_expert_parallelism

from ..experts.split_products import FEW_TOKENS
from ..layers.moe import MixtureOfExperts
from ..ops.graph_cuts import outside
from ..upstream.torch_internals import own_parameters
from .ranks import compute_locally, sum_over_ranks, wrap_forward
from .sequence import TokenShares


def expert_modules(model: nn.Module) -> dict[str, Any]:
    """Resident or offloaded."""
    blocks = model.named_modules()
    return {f"{name}.experts": block.experts for name, block in blocks if isinstance(block, MixtureOfExperts)}


def own_experts(experts: int, mesh: DeviceMesh | None) -> range:
    """Of a layer with so many, those that this rank serves."""
    if mesh is None:
        return range(experts)
    each = experts // mesh.size()
    return range(mesh.get_local_rank() * each, (mesh.get_local_rank() + 1) * each)


def count_experts(module: Any) -> int:
    """Those of all ranks."""
    return module.num_experts * (module._expert_mesh.size() if hasattr(module, "_expert_mesh") else 1)


def keep_own_entries(module: Any, stack: nn.Parameter) -> nn.Parameter:
    """Splits a new parameter, with an entry for each expert of all ranks, as the module's experts are split."""
    if (mesh := getattr(module, "_expert_mesh", None)) is None:
        return stack
    own = stack.detach().chunk(mesh.size())[mesh.get_local_rank()].clone()
    return nn.Parameter(DTensor.from_local(own, mesh, [Shard(0)]), stack.requires_grad)


def split_experts(
    model: nn.Module, meshes: Any, counts: Mapping[str, int], implementation: str, shares: TokenShares
) -> None:
    """`counts` has each module's experts over all ranks."""
    mesh, same_batch = meshes.get_mesh("ep"), meshes.get_mesh("tp")
    alone = min(map(meshes.get_mesh, ("pp", "dp_replicate")), key=DeviceMesh.size)  # the two never combine
    # Where every rank has all the tokens, inference needs no exchange: each adds its own experts' part to the sum.
    sums = mesh.size() == same_batch.size() and implementation in ("auto", "all_reduce")
    for name, module in expert_modules(model).items():
        served = own_experts(counts[name], mesh)
        stacks = {f"{name}.{stack}": "grouped_gemm" for stack in own_parameters(module)}
        apply_expert_parallelism(model, mesh, same_batch, stacks)
        module.num_experts, module._expert_mesh = len(served), mesh
        wrap_forward(module, partial(_serve, module))
        summed = partial(_sum_own_parts, module.forward, served, mesh) if sums else None
        exchange = AllToAllEP(module, mesh, alone)  # for tokens that no other rank holds
        apply_expert_parallelism(model, mesh, same_batch, {name: "ep_dispatch_experts"}, implementation)
        wrap_forward(module, partial(_dispatch, summed, exchange, shares))
        compute_locally(module, mesh)


def _dispatch(
    summed: Callable[..., Tensor] | None,
    exchange: Callable[..., Tensor],
    shares: TokenShares,
    forward: Callable[..., Tensor],
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    **options: Any,
) -> Tensor:
    if summed is not None and not (shares.divided() or torch.is_grad_enabled()):
        return summed(x, experts, weights, **options).to(x.dtype)
    return outside(exchange if shares.divided() else forward, x, experts.long(), weights).to(x.dtype)


def _sum_own_parts(
    serve: Callable[..., Tensor],
    served: range,
    mesh: DeviceMesh,
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    **options: Any,
) -> Tensor:
    own = experts - served.start
    own = own.masked_fill((own < 0) | (own >= len(served)), len(served))
    return sum_over_ranks(serve(x, own, weights, **options).float(), mesh)


def _serve(
    module: Any, forward: Callable[..., Tensor], x: Tensor, experts: Tensor, weights: Tensor, **options: Any
) -> Tensor:
    """Runs the choices that fall to this rank, numbered from 0. The others are marked `num_experts`."""
    experts, weights = experts.int(), weights.float()
    if module.hot or (len(x) <= FEW_TOKENS and not torch.is_grad_enabled()):
        return forward(x, experts, weights, partial=True, **options)
    options.get("meanwhile", lambda: None)()
    return outside(_serve_pairs, forward, module.num_experts, x, experts, weights)


def _serve_pairs(forward: Callable[..., Tensor], count: int, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    """Each of the rank's own choices as a token, so that the others take no room."""
    top_k, chosen = experts.shape[1], experts.clamp_max(count - 1)
    if top_k == 1:
        return forward(x, chosen, weights * (experts < count))
    pairs = (experts.flatten() < count).nonzero().flatten()
    if not len(pairs):  # one pair of weight 0 keeps this rank in the backward pass
        pairs, weights = pairs.new_zeros(1), weights * 0
    tokens = pairs // top_k
    outputs = forward(x[tokens], chosen.reshape(-1, 1)[pairs], weights.reshape(-1, 1)[pairs])
    by_pair = outputs.new_zeros(experts.numel(), x.shape[1]).index_copy(0, pairs, outputs)  # atomic adds would vary
    return by_pair.unflatten(0, experts.shape).sum(1, dtype=torch.float32)
