"""Tensor parallelism: each rank has some of the heads of KDA and MLA, and some of the channels of each MLP.

A module is split as a whole, with one sum over the ranks going forward and one going back. transformers' styles work
linear by linear, and cannot follow a fused operator or MLA's absorbed decoding.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor
from transformers.distributed.tensor_parallel import apply_tensor_parallelism

from ..layers.kda import DeltaAttention
from ..layers.mla import LatentAttention
from ..layers.moe import MLP
from .local_tensors import compute_locally, wrap_forward
from .sequence_parallel import TokenShares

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


def split_modules(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if type(module) in _PLANS]


def check_tensor_parallel(model: nn.Module, size: int) -> None:
    for module in split_modules(model):
        if isinstance(module, DeltaAttention):
            count, what = module.heads, "heads of KDA"
        elif isinstance(module, LatentAttention):
            count, what = module.o_proj.in_features // module.value_dim, "heads of MLA"
        else:
            count, what = module.get_parameter("up_proj.weight").shape[0], "channels of an MLP"
        if count % size:
            raise ValueError(f"`tp_size` ({size}) must divide the {count} {what}")


def split_tensors(model: Any, mesh: DeviceMesh, shares: TokenShares) -> None:
    def run(forward: Callable[..., Tensor], x: Tensor, *args: Any) -> Tensor:
        return shares.leave(forward(shares.enter(x), *args))

    for module in split_modules(model):
        for name, parameter in list(module.named_parameters()):
            if (dim := _PLANS[type(module)].get(name.removesuffix(".weight"))) is not None:
                owner, _, leaf = name.rpartition(".")
                shard = distribute_tensor(parameter, mesh, [Shard(dim)], src_data_rank=None)
                module.get_submodule(owner).register_parameter(leaf, nn.Parameter(shard, parameter.requires_grad))
        if isinstance(module, DeltaAttention):
            module.heads //= mesh.size()
        compute_locally(module, mesh)
        wrap_forward(module, run)

    if not model.all_tied_weights_keys:
        styles = {"embed_tokens": "embedding_colwise", "lm_head": "colwise_gather_output"}
        plan = {name: styles[leaf] for name, _ in model.named_modules() if (leaf := name.split(".")[-1]) in styles}
        apply_tensor_parallelism(model, mesh, {f"{name}.weight": style for name, style in plan.items()} | plan)
