"""PEFT layers: for routed experts, for quantised linear layers, and a faster one for plain linear layers."""

import math
import warnings
from typing import Any

import torch
from peft import LoraConfig
from peft.tuners import lora
from peft.tuners.tuners_utils import check_adapters_to_merge
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.utils import logging

from ..experts.spec import Adapter, matrix_features, merged_matrix, write_matrix
from ..formats.merging import Tally, merge_floats, merge_quantized
from ..layers.hooks import FusedIntoExperts
from ..layers.norms import Weight
from ..layers.projections import adapted_product
from ..layers.ranks import ALONE, DividedLinear, own_weight
from ..ops.dispatch import computed_type
from ..parallel.adapters import PLAIN_INITIALIZATIONS
from ..parallel.expert import keep_own_entries
from ..upstream.methods import Lora, Stock
from ..upstream.torch_internals import forward_hooks, has_hooks


class LinearLora(lora.Linear):
    """A faster LoRA layer. PEFT's widens each input to float32 for autocast to narrow, and scales at full width."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs or (names := self._plain_adapters(x)) is None:
            return super().forward(x, *args, **kwargs)

        if self.can_accumulate(x):
            a, b = (own_weight(factors[names[0]]).to(x.dtype) for factors in (self.lora_A, self.lora_B))
            return adapted_product(x, own_weight(self.base_layer), a, b, self.scaling[names[0]])

        total = plain = self.base_layer(x)
        for name in names:
            reduce, expand = self.lora_A[name], self.lora_B[name]
            inputs = x if torch.is_autocast_enabled(x.device.type) else Lora.cast_input.of(self)(x, reduce.weight.dtype)
            total = total + expand(reduce(self.lora_dropout[name](inputs)) * self.scaling[name])
        return total.to(plain.dtype)

    @torch.no_grad()
    def unload_and_optionally_merge_module(self, merge: bool, safe_merge: bool, adapter_names: Any) -> nn.Module:
        """Merges irreversibly, without PEFT's rounding to the nearest 16-bit float, which undoes a small update."""
        layer = self.get_base_layer()
        plain = type(layer) is nn.Linear and type(layer.weight) is nn.Parameter and layer.weight.element_size() == 2
        if merge and plain and not self.lora_variant and not any(self.lora_bias.values()):
            for name in (name for name in check_adapters_to_merge(self, adapter_names) if name in self.lora_A):
                base = layer.weight.float()
                wanted = base + self.get_delta_weight(name).to(base)
                layer.weight.data = merge_floats(base, wanted, layer.weight.dtype)[0]
                self.merged_adapters.append(name)
        elif merge:
            self.merge(safe_merge, adapter_names)
        return layer

    def _plain_adapters(self, x: Tensor) -> list[str] | None:
        """Lists the active adapters, or gives None for a call that is left to PEFT."""
        names = [name for name in self.active_adapters if name in self.lora_A]
        unusual = self.lora_variant or any(self.lora_bias[name] for name in names)
        return None if unusual or self.disable_adapters or self.merged or x.is_meta else names

    def can_accumulate(self, x: Tensor) -> bool:
        """Says whether the layer is no more than `adapted_product`, for this input."""
        if len(names := self._plain_adapters(x) or []) != 1:
            return False
        (name,) = names
        layer, factors = self.base_layer, (self.lora_A[name], self.lora_B[name])
        drops = self.training and not isinstance(self.lora_dropout[name], nn.Identity)
        if x.dim() < 2 or drops or not all(map(_is_bare, (layer, *factors))) or layer.weight.requires_grad:
            return False
        return bool(computed_type(x.device, factors[0].weight.dtype) == x.dtype == layer.weight.dtype)


def _is_bare(layer: Any) -> bool:
    """Says whether a layer is only a product with its `own_weight`, which nothing observes, moves or gathers."""
    weight_types = {nn.Linear: (nn.Parameter,), DividedLinear: (nn.Parameter, DTensor)}
    wrapped = has_hooks(layer) or "forward" in vars(layer)
    plain = type(layer) in weight_types and type(layer.weight) in weight_types[type(layer)]
    return plain and layer.bias is None and not wrapped


def dense_lora(layer: Any, adapter_name: str, config: LoraConfig, **kwargs: Any) -> LinearLora | None:
    """Makes our LoRA layer for a plain linear one.

    None leaves the layer to PEFT, which knows other libraries' linear layers and weights.
    """
    plain = type(layer) in (nn.Linear, DividedLinear) and type(layer.weight) in (nn.Parameter, DTensor)
    if not plain or config.fan_in_fan_out or kwargs.get("parameter_name"):
        return None
    return LinearLora(layer, adapter_name, config=config, **kwargs)


logger = logging.get_logger("transformers.kimi_hf")

_TRIED = 16  # layers, before a merge is refused


class _Requantizing(LinearLora):
    """Merges by expanding a matrix, adding to it, and rounding it to its format again, without bias."""

    def __init__(self, base_layer: nn.Module, adapter_name: str, **kwargs: Any) -> None:
        self.path = kwargs["target_name"]
        super().__init__(base_layer, adapter_name, **kwargs)
        self.tally: Tally | None = None  # of its merge, until that is reported
        self.together: list[_Requantizing] = getattr(base_layer, "adapted_together", [])
        self.together[:] = [*(x for x in self.together if x.get_base_layer() is not base_layer), self]

    @property
    def lora_variants(self) -> dict[tuple[str, ...], None]:
        return {(): None}  # DoRA and the others read the weight, so PEFT refuses them

    def update_layer(self, adapter_name: str, r: int, lora_alpha: int, config: LoraConfig, **kwargs: Any) -> None:
        if config.init_lora_weights not in PLAIN_INITIALIZATIONS or config.lora_bias:
            raise ValueError(f"{self.path} takes no `lora_bias`, and `init_lora_weights` of {PLAIN_INITIALIZATIONS}")
        super().update_layer(adapter_name, r, lora_alpha, config, **kwargs)

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        names = [name for name in check_adapters_to_merge(self, adapter_names) if name in self.lora_A]
        holder: Any = getattr(self.get_base_layer(), "experts", self)
        shared = any(isinstance(weight, DTensor) for weight in holder.parameters())
        if names and (shared or getattr(holder, "holders", ALONE).size > 1):
            raise ValueError(f"{self.path} is shared between processes. Save the adapter, and merge it in one process")
        if not names:
            return
        with torch.no_grad():
            waiting = [x for x in self.together if x._waiting(names) and x.path != self.path]
            if not any(layer.tally for layer in self.together):  # the first, so that a refusal changes nothing
                _check_mergeable([self, *waiting], names)
            self.tally = self._merge(names, write=True)
        self.merged_adapters.extend(names)
        if not waiting:
            total = sum((layer.tally for layer in self.together if layer.tally), Tally())
            for layer in self.together:
                layer.tally = None
            if total.adapted_error:
                logger.warning(f"Merged and rounded: {total.describe_update()}")

    def _waiting(self, names: list[str]) -> list[str]:
        return [name for name in names if name in self.lora_A and name not in self.merged_adapters]

    def unmerge(self) -> None:
        if self.merged:
            raise ValueError(f"{self.path} was rounded when it was merged, which cannot be undone: load it again")

    def _merge(self, names: list[str], write: bool) -> Tally:
        raise NotImplementedError

    def _size(self, names: list[str]) -> float:
        """Gives the update's sum of squares, from its factors alone."""
        factors = ((self.lora_A[x].weight.float(), self.lora_B[x].weight.float(), self.scaling[x]) for x in names)
        return sum(float(((a @ a.mT) * (b.mT @ b)).sum()) * scale**2 for a, b, scale in factors)

    def _update(self, names: list[str], expert: Any = ...) -> Tensor:
        factors = ((self.lora_B[name].weight[expert], self.lora_A[name].weight[expert], name) for name in names)
        return torch.stack([b.float() @ a.float() * self.scaling[name] for b, a, name in factors]).sum(0)


def _check_mergeable(layers: list[_Requantizing], names: list[str]) -> None:
    """Tries the merge on the layers that hold most of the update, and raises if rounding would lose too much of it."""
    sizes = {layer: layer._size(layer._waiting(names)) for layer in layers}
    for layer in layers:
        if not math.isfinite(sizes[layer]):
            raise ValueError(f"The adapter of {layer.path} has values that are not finite")
    tried = Tally()
    for layer in sorted(layers, key=sizes.__getitem__, reverse=True)[:_TRIED]:
        tried += layer._merge(layer._waiting(names), write=False)
        if tried.kept >= tried.update / 2:
            return
    tried.check_kept()


class PackedLinearLora(_Requantizing):
    @Lora.features
    def _features(self, stock: Stock, module: Any) -> tuple[int, int]:
        return module.in_features, module.out_features

    @Lora.device_and_dtype
    def _place(self, stock: Stock, base_layer: Any) -> tuple[torch.device, None]:
        return next(base_layer.parameters()).device, None

    def _merge(self, names: list[str], write: bool) -> Tally:
        layer = self.get_base_layer()
        base = layer.expanded(torch.float32)
        tensors, tally = merge_quantized(layer.format, layer.tensors, base, base + self._update(names))
        for name, tensor in tensors.items() if write else ():
            layer.tensors[name].copy_(tensor)
        return tally


class ExpertLora(FusedIntoExperts, _Requantizing):
    """An adapter for one matrix of each expert, as two stacks. The experts' module runs it, between its products."""

    register_forward_pre_hook = nn.Module.register_forward_pre_hook  # type: ignore[assignment]  # `adapters` refuses it

    def __init__(self, base_layer: nn.Module, adapter_name: str, **kwargs: Any) -> None:
        if not hasattr(base_layer, "experts"):
            raise ValueError("This config was prepared for another model: call `kimi_hf.prepare_lora` on this one")
        self.matrix = kwargs["target_name"].rpartition(".")[2]
        super().__init__(base_layer, adapter_name, **kwargs)

    @property
    def _experts(self) -> Any:
        return self.get_base_layer().experts

    @Lora.features
    def _features(self, stock: Stock, module: nn.Module) -> tuple[int, int]:
        outputs, inputs = matrix_features(self._experts.spec, self.matrix)
        return inputs, outputs

    def reset_lora_parameters(self, adapter_name: str, init_lora_weights: Any) -> None:
        """Does nothing, since `_stack_factors` initialises the factors once they have their shapes."""

    def update_layer(self, adapter_name: str, r: int, lora_alpha: int, config: LoraConfig, **kwargs: Any) -> None:
        if config.lora_dropout:  # offloaded experts run again in backward, in other groups, and would drop others
            warnings.warn("`lora_dropout` does not apply to the routed experts' adapters", stacklevel=1)
        super().update_layer(adapter_name, r, lora_alpha, config, **kwargs)
        self._stack_factors(adapter_name, config.init_lora_weights)

    @torch.no_grad()
    def _stack_factors(self, name: str, initialization: bool | str) -> None:
        """Replaces PEFT's two matrices by stacks, each entry initialised as PEFT would."""
        count = self._experts.num_experts
        if hot := self._experts.hot:  # PEFT widens them to float32
            hot.budget.make_way(4 * hot.store.count * self.r[name] * (self.in_features + self.out_features))
        for factors in (self.lora_A, self.lora_B):
            single = factors[name].weight
            with torch.device(single.device):
                factors[name] = Weight(count, *single.shape, dtype=single.dtype).requires_grad_(single.requires_grad)
            bound = single.shape[1] ** -0.5
            if factors is self.lora_B and initialization:
                factors[name].weight.zero_()
            elif initialization == "gaussian":
                factors[name].weight.normal_(std=1 / self.r[name])
            else:
                factors[name].weight.uniform_(-bound, bound)
            factors[name].weight = keep_own_entries(self._experts, factors[name].weight)

    def adapters(self) -> list[Adapter]:
        if forward_hooks(self)[0]:  # through which PEFT hands over `adapter_names`
            raise ValueError(
                "Routed experts cannot take a different adapter for each row of a batch, nor a hook on one matrix"
            )
        if self.disable_adapters:
            self.unmerge()
            return []
        names = [name for name in self.active_adapters if name in self.lora_A and name not in self.merged_adapters]
        return [Adapter(self.matrix, self.lora_A[name](), self.lora_B[name](), self.scaling[name]) for name in names]

    def _merge(self, names: list[str], write: bool) -> Tally:
        spec, total = self._experts.spec, Tally()
        for index, entry in enumerate(self._experts.writable_entries()):
            tensors, tally = merged_matrix(spec, entry, self.matrix, self._update(names, index))
            total += tally
            if write:
                write_matrix(spec, entry, self.matrix, tensors)
        return total
