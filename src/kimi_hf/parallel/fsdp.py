"""FSDP2: each rank has a batch of its own and a slice of the weights, and gathers a layer's weights to run it.

transformers' plans would make a unit of each `Weight`, whose tensor is freed before the operator has read it.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.overrides import TorchFunctionMode
from transformers import DistributedConfig, PreTrainedModel
from transformers.utils import ModelOutput

from ..formats.packed_linear import PackedLinear
from ..layers.kda import DeltaAttention
from ..layers.ranks import local
from ..upstream.torch_internals import is_view
from ..upstream.transformers_internals import mark_fully_sharded
from .adapters import is_adapter
from .expert import expert_modules


class _IntegersStayFrozen(TorchFunctionMode):
    """torch 2.11 makes each shard a trainable parameter before it freezes it again, which fails for packed codes."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.requires_grad_ and not args[0].is_floating_point():
            return args[0]
        return func(*args, **(kwargs or {}))


class _Alias(torch.autograd.Function):
    """Gives the same memory as a tensor that autograd does not know as a view."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        return grad


def _without_views(module: nn.Module, args: Any, out: Any) -> Any:
    """A view that a user's hook changes in place would lose FSDP's hook, and backward would read freed weights."""
    if type(out) is tuple:
        return tuple(_without_views(module, args, x) for x in out)
    if isinstance(out, ModelOutput):
        for name, x in list(out.items()):
            out[name] = _without_views(module, args, x)
    tracked = isinstance(out, Tensor) and out.requires_grad and torch.is_grad_enabled()
    return _Alias.apply(out) if tracked and is_view(out) else out


def _fully_shard(module: nn.Module, **options: Any) -> None:
    module.register_forward_hook(_without_views)  # ahead of FSDP's
    with _IntegersStayFrozen():
        fully_shard(module, **options)


def shard_fully(
    model: PreTrainedModel, decoder: PreTrainedModel, towers: list[nn.Module], meshes: Any, settings: DistributedConfig
) -> None:
    replicas = ("dp_replicate",) if settings.dp_replicate_size > 1 else ()
    shard = partial(_fully_shard, mesh=meshes.get_mesh((*replicas, "fsdp")), reshard_after_forward=True)
    packed = [tensor for layer in model.modules() if isinstance(layer, PackedLinear) for tensor in layer.parameters()]
    # Frozen tensors that do not divide among the ranks, like a matrix's one input scale, stay whole.
    left_alone = {tensor for tensor in packed if not tensor.requires_grad and len(local(tensor)) % settings.fsdp_size}
    for experts in expert_modules(decoder).values():
        if not (stacks := set(experts.parameters())):  # offloaded
            continue
        if settings.ep_size == 1:
            shard(experts)
        elif settings.efsdp_size == 1 and experts.spec.packed:
            left_alone |= stacks  # nothing to gather, and no gradient
        else:
            shard(experts, mesh=meshes.get_mesh((*replicas, "efsdp")))
            # An expert's gradient is already a sum over the batches of its expert-parallel group.
            experts.set_gradient_divide_factor(float(settings.dp_size))
            # Only NCCL can scale as it sums. With a single shard, torch would then divide twice.
            experts.set_force_sum_reduction_for_comms(settings.efsdp_size > 1)

    for layer in decoder.layers:
        if isinstance(kda := layer.self_attn, DeltaAttention):
            # A unit trains tensors of one type, so those that stay in float32 are a second one.
            float32 = {kda.get_parameter(name) for name in kda.float32_tensors}
            shard(layer, ignored_params=left_alone | float32)
            shard(kda, ignored_params=set(kda.parameters()) - float32)
        else:
            shard(layer, ignored_params=left_alone)
    shard(decoder.embed_tokens)
    # The head is in the root unit: the loss calls it once for each piece, and TRL reads its weight without a call.
    shard(model, ignored_params=left_alone)
    mark_fully_sharded(model)
    if towers:
        _keep_towers_in_step(model, decoder, towers)


def _keep_towers_in_step(model: PreTrainedModel, decoder: PreTrainedModel, towers: list[nn.Module]) -> None:
    """Keeps ranks with and without images in step. The towers are in the root unit, which all gather and reduce."""

    def trained() -> dict[str, Tensor]:
        weights = (item for index, tower in enumerate(towers) for item in tower.named_parameters(str(index)))
        return {name: weight for name, weight in weights if weight.requires_grad} if torch.is_grad_enabled() else {}

    def reach_every_layer(_: nn.Module, __: Any, embeddings: Tensor) -> Tensor:
        """Makes backward go as far on this rank as on one with images."""
        wanted = not embeddings.requires_grad and trained()
        return embeddings + embeddings.new_zeros((), requires_grad=True) if wanted else embeddings

    def touch_towers(_: nn.Module, __: Any, out: Tensor) -> Tensor:
        if weights := [weight for name, weight in trained().items() if not is_adapter(name)]:
            out = out + sum(weight.flatten()[:0].sum() for weight in weights)  # zero, with gradients of zero
        return out

    decoder.embed_tokens.register_forward_hook(reach_every_layer)
    decoder.norm.register_forward_hook(touch_towers)
    for tower in towers:  # `generate` encodes images before it calls the model
        tower.register_forward_pre_hook(lambda *_: model.unshard())
