"""FSDP2: each rank has a batch of its own and a slice of the weights, and gathers a layer's weights to run it.

transformers' plans would make a unit of each `Weight`, whose tensor is freed before the operator has read it.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard

from ..layers.kda import DeltaAttention
from .expert_parallel import expert_modules
from .local_tensors import wrap_forward


def shard_fully(model: Any, decoder: Any, meshes: Any, settings: Any) -> None:
    replicas = ("dp_replicate",) if settings.dp_replicate_size > 1 else ()
    shard = partial(fully_shard, mesh=meshes.get_mesh((*replicas, "fsdp")), reshard_after_forward=True)
    left_alone: set[nn.Parameter] = set()
    for experts in expert_modules(decoder).values():
        if not (stacks := set(experts.parameters())):  # offloaded
            continue
        if settings.ep_size == 1:
            shard(experts)
        elif settings.efsdp_size == 1 and not any(stack.is_floating_point() for stack in stacks):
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
    for module in (decoder.embed_tokens, model.get_output_embeddings()):
        if module is not None:
            shard(module)
    shard(model, ignored_params=left_alone)
    model._is_fsdp_managed_module = True  # `generate` then runs until every rank has finished
    if vision := [child for name, child in model.named_children() if name in ("vision_tower", "mm_projector")]:
        _keep_vision_in_step(model, decoder, vision)


def _keep_vision_in_step(model: Any, decoder: Any, vision: list[nn.Module]) -> None:
    """Some ranks' batches may have no image. So the vision side is in the root unit, which all gather and reduce."""

    def touch_vision(forward: Any, *args: Any) -> tuple[Tensor, Tensor]:
        stream, out = forward(*args)
        trained = [weight for module in vision for weight in module.parameters() if weight.requires_grad]
        if trained and torch.is_grad_enabled():
            out = out + sum(weight.flatten()[:0].sum() for weight in trained)  # zero, with gradients of zero
        return stream, out

    wrap_forward(decoder.norm, touch_vision)
    # `generate` encodes images before it calls the model.
    vision[0].register_forward_pre_hook(lambda *_: model.unshard())
