"""LoRA on a model that several processes hold.

PEFT adds adapters after the model has been split, and tells it nothing. So each pass first looks for new ones.
An adapter is whole on every rank, except that expert parallelism leaves a rank those of its own experts.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary
from transformers import PreTrainedModel

from ..layers.ranks import Divided, Ranks, divide, local
from ..upstream.torch_internals import after_backward_pass, current_backward_pass
from ..upstream.transformers_internals import (
    drop_trainers_averaging,
    has_injected_adapter,
    keep_adapters_whole,
    meshes_of,
)
from .ranks import share_seed

CANNOT_SAVE_INJECTED = (
    "Under `distributed_config`, an adapter that transformers has loaded or added cannot be trained or saved. "
    "Use `peft.get_peft_model` or `kimi_hf.load_adapter`"
)
_BUCKET = 1 << 24  # elements to a message
PLAIN_INITIALIZATIONS = (True, False, "gaussian")  # those that do not read the base weights
# These read or copy the base weights, of which a rank has a slice, or would be added once by each rank.
_UNAVAILABLE = (
    *("use_dora", "use_bdlora", "alora_invocation_tokens", "lora_bias", "layer_replication"),
    *("modules_to_save", "trainable_token_indices", "target_parameters"),
    *("arrow_config", "velora_config", "monteclora_config", "kasa_config"),
)


def check_adapter(config: Any) -> None:
    if config.peft_type != "LORA":
        raise ValueError(f"Under `distributed_config` adapters must be LoRA, and not {type(config).__name__}")
    for option in _UNAVAILABLE:
        if getattr(config, option, None):
            raise ValueError(f"LoRA's `{option}` is not available under `distributed_config`")
    if config.init_lora_weights not in PLAIN_INITIALIZATIONS:
        raise ValueError(f"Under `distributed_config`, `init_lora_weights` must be one of {PLAIN_INITIALIZATIONS}")


def is_adapter(name: str) -> bool:
    return "lora_" in name


def lora_layers(model: nn.Module) -> dict[str, Any]:
    return {name: x for name, x in model.named_modules() if "lora_A" in dict(x.named_children())}


def delete_adapter(model: nn.Module, name: str | None) -> None:
    """Deletes an adapter, even one that was only partly added, and needs no `PeftModel` around the model."""
    for layer in lora_layers(model).values():
        layer.delete_adapter(name)
    getattr(model, "peft_config", {}).pop(name, None)


def share_adapters(model: PreTrainedModel, decoder: PreTrainedModel, towers: Iterable[nn.Module], ranks: Ranks) -> None:
    """Keeps the ranks' adapters alike. `ranks` are those that have this rank's batch."""
    decoder._adapters = adapters = _Adapters(model, ranks)
    for holder in adapters.holders:
        keep_adapters_whole(holder)
    # Wherever a pass may start, and ahead of FSDP: ranks with and without images must exchange things in one order.
    for module in dict.fromkeys((model, decoder, *towers)):
        module.register_forward_pre_hook(adapters.before, prepend=True)
    decoder.norm.register_forward_hook(adapters.after)


class _SummedTogether(torch.autograd.Function):
    """Does `Ranks.enter` for many weights of one type. Backward sums their gradients in one collective."""

    @staticmethod
    def forward(ctx: Any, ranks: Ranks, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.ranks = ranks
        ctx.set_materialize_grads(False)
        return tuple(weight.detach() for weight in weights)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if not (reached := [grad for grad in grads if grad is not None]):  # the same on all ranks, as their graphs are
            return None, *grads
        flat = ctx.ranks.leave(torch.cat([grad.flatten() for grad in reached]))
        sums = iter(flat.split([grad.numel() for grad in reached]))
        return None, *(None if grad is None else next(sums).view(grad.shape) for grad in grads)


class _Bucket:
    """Groups neighbouring weights for one forward pass.

    Their stand-ins are made at the first use of one, so that backward sums their gradients as soon as it has left their
    layers.
    """

    def __init__(self, ranks: Ranks, weights: Sequence[Tensor]) -> None:
        self.ranks, self.weights = ranks, weights
        self.stand_ins: Sequence[Tensor] = ()

    def stand_in(self, index: int) -> Tensor:
        self.stand_ins = self.stand_ins or _SummedTogether.apply(self.ranks, *self.weights)
        return self.stand_ins[index]


class _Adapters:
    def __init__(self, model: PreTrainedModel, ranks: Ranks) -> None:
        self.model, self.ranks, self.settings = model, ranks, model.config.distributed_config
        self.holders: list[Any] = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
        mesh = meshes_of(model).get_mesh
        self.same_batch = mesh("tp")
        self.other_batches = [mesh("fsdp"), mesh("dp_replicate")]
        self.same_experts = [mesh("efsdp"), mesh("dp_replicate")]
        self.configs: list[Any] = []
        self.known = WeakIdKeyDictionary()  # each weight, and whether its gradient is being scaled
        self.trained: list[Tensor] = []
        self.last_backward = -1

    def look(self, closely: bool = False) -> None:
        """Adopts the adapters of any new config. With `closely`, it also finds those that came without one."""
        configs = [config for holder in self.holders for config in getattr(holder, "peft_config", {}).values()]
        if list(map(id, configs)) != list(map(id, self.configs)) or (configs and closely):
            for config in configs:
                check_adapter(config)
            self._adopt()
            self.configs = configs

    def before(self, *_: Any) -> None:
        self.look(closely=torch.is_grad_enabled())  # a decoding step has no time for that
        if torch.is_grad_enabled() and self.ranks.size > 1:
            self._fill_buckets()
        if self.model.training and has_injected_adapter(self.model):
            raise ValueError(CANNOT_SAVE_INJECTED)  # now, and not once it has been trained
        if self.model.training and self.same_batch.size() > 1 and any(x.lora_dropout for x in self.configs):
            share_seed([self.same_batch], self.model.device)  # or what the ranks all compute would come out different

    def after(self, _: nn.Module, __: Any, out: Tensor) -> Tensor:
        if self.trained and torch.is_grad_enabled():
            out = out if out.requires_grad else out.detach().requires_grad_()  # only the head may be adapted
            out.register_hook(self._backward_starts)
        return out

    def _fill_buckets(self) -> None:
        buckets = (_Bucket(self.ranks, weights) for weights in _buckets(_by_kind(self.trained)[0]))
        self.ranks.bucketed = {
            id(weight): partial(bucket.stand_in, index)
            for bucket in buckets
            for index, weight in enumerate(bucket.weights)
        }

    @torch.compiler.disable  # dynamo cannot trace FSDP's parameters
    @torch.no_grad()
    def _adopt(self) -> None:
        """Gives new adapters the first rank's values, and their place in the split."""
        for name, layer in lora_layers(self.model).items():
            base = layer.get_base_layer()
            if isinstance(base, nn.Embedding) and "tp" in _mesh_names(base.weight):
                raise ValueError(f"{name} is split by `tp_size`, and cannot take an adapter")
            for dim, factors in ((1, layer.lora_A), (0, layer.lora_B)):
                for factor in factors.values() if isinstance(base, Divided) else ():  # it shares the weight's axis
                    divide(factor, base.ranks, dim if base.split_dim == dim else None)

        weights = [weight for name, weight in self.model.named_parameters() if is_adapter(name)]
        whole, by_expert = _by_kind([weight for weight in weights if weight not in self.known])
        _in_buckets(whole, [self.same_batch, *self.other_batches], _take_first)
        _in_buckets([local(weight) for weight in by_expert], self.same_experts, _take_first)
        for weight in weights:
            self.known.setdefault(weight, False)

        self.trained = [weight for weight in weights if weight.requires_grad]
        for weight in self.trained:
            drop_trainers_averaging(weight)
            if isinstance(weight, DTensor) and not self.known[weight]:
                # An expert's gradient is a sum over the batches of its group. The groups' are then averaged.
                weight.register_hook(partial(torch.mul, other=self.settings.efsdp_size / self.settings.fsdp_size))
                self.known[weight] = True

    def _backward_starts(self, _: Tensor) -> None:
        if (task := current_backward_pass()) != self.last_backward:
            self.last_backward = task
            after_backward_pass(self._average_gradients)

    @torch.no_grad()
    def _average_gradients(self) -> None:
        """Averages the adapters' gradients once backward has ended.

        Ranks reach the adapters in different orders, and some not at all. What earlier passes accumulated is the same
        on all ranks, and so is left as it was.
        """
        for weights, meshes in zip(_by_kind(self.trained), (self.other_batches, self.same_experts), strict=True):
            if not weights or all(mesh.size() == 1 for mesh in meshes):
                continue
            reached = torch.tensor([weight.grad is not None for weight in weights]).float().to(self.model.device)
            _in_buckets([reached], meshes, _average)
            weights = [weight for weight, share in zip(weights, reached.tolist(), strict=True) if share]
            for weight in weights:
                weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            _in_buckets([local(weight.grad) for weight in weights], meshes, _average)


def _mesh_names(weight: Tensor) -> Sequence[str]:
    return (weight.device_mesh.mesh_dim_names or ()) if isinstance(weight, DTensor) else ()


def _by_kind(weights: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Gives the weights that are whole, and those that expert parallelism has split."""
    return [x for x in weights if not isinstance(x, DTensor)], [x for x in weights if isinstance(x, DTensor)]


def _take_first(flat: Tensor, mesh: DeviceMesh) -> None:
    dist.broadcast(flat, group=mesh.get_group(), group_src=0)


def _average(flat: Tensor, mesh: DeviceMesh) -> None:
    dist.all_reduce(flat.div_(mesh.size()), group=mesh.get_group())


def _in_buckets(
    tensors: Sequence[Tensor], meshes: Sequence[DeviceMesh], exchange: Callable[[Tensor, DeviceMesh], None]
) -> None:
    if not (meshes := [mesh for mesh in meshes if mesh.size() > 1]):
        return
    for bucket in _buckets(tensors):
        flat = torch.cat([tensor.flatten() for tensor in bucket])
        for mesh in meshes:
            exchange(flat, mesh)
        for tensor, values in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
            tensor.copy_(values.view_as(tensor))


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Groups tensors into buckets, each of one type."""
    filling: dict[torch.dtype, list[Tensor]] = defaultdict(list)
    sizes: dict[torch.dtype, int] = defaultdict(int)
    for tensor in tensors:
        filling[tensor.dtype].append(tensor)
        sizes[tensor.dtype] += tensor.numel()
        if sizes[tensor.dtype] >= _BUCKET:
            del sizes[tensor.dtype]
            yield filling.pop(tensor.dtype)
    yield from filling.values()
