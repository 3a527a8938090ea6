"""How long a pass takes, from a model's shapes and a host's rates. Routing is taken to be even, the worst case.

The efficiencies are those of our kernels on Hopper, in the deep model's benchmark.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from ..experts.device_room import MOST_IN_TRANSIT
from ..experts.expert_spec import expert_bytes
from ..experts.host_or_link import Rates
from ..experts.routed_experts import Experts
from ..experts.split_products import DENSE_ROWS
from ..layers.mla import LatentAttention
from ..quantization.packed_linear import PackedLinear
from .host_hardware import Hardware
from .tensor_parallel import split_linears

_OF_BANDWIDTH, _EXPERTS_OF_BANDWIDTH, _OF_HOST_BANDWIDTH = 0.9, 0.8, 0.8
_OF_FLOPS, _EXPERTS_OF_FLOPS = 0.85, 0.6  # the first covers the norms, convolutions and KDA too
_TRAINING_PASSES, _EXPERT_TRAINING_PASSES = 3.9, 3.2  # a checkpointed LoRA step, in forward passes
_SMALL_KERNELS = 90e-6  # seconds in each layer of a captured step
_HAND_OVER = 200e-6  # to the host and back
_COLLECTIVE = 80e-6  # with the cut in the graph around it
_COLLECTIVES = 3  # in a layer: after attention, the shared experts and the routed ones


@dataclass(frozen=True)
class Estimator:
    """With one rank, the devices take turns. With more, each has a share of every layer."""

    model: Any  # on the meta device
    hardware: Hardware
    cold: float  # the share of the routed experts that is off the devices
    on_disk: float = 0.0  # the share that is not in host memory either
    ranks: int = 1
    dense_ranks: int = 1  # all of them, or 1 if only the routed experts are shared out

    def decoding(self, batch: int, context: int) -> float:
        """Seconds for a step."""
        return self._seconds(batch, 1, context, trains=False)

    def prompt(self, batch: int, length: int, piece: int | None = None) -> float:
        """Each `piece` of so many tokens in a row fetches the cold experts again."""
        starts = range(0, length, piece or length)
        sizes = [min(starts.step, length - start) for start in starts]
        return sum(self._seconds(batch, size, start + size, False) for start, size in zip(starts, sizes, strict=True))

    def training(self, batch: int, length: int) -> float:
        return self._seconds(batch, length, length, trains=True)

    def _seconds(self, batch: int, length: int, context: int, trains: bool) -> float:
        tokens, total = batch * length, 0.0
        passes = _TRAINING_PASSES if trains else 1
        for layer in self.model.get_decoder().layers:
            dense = passes * (self._linear(layer, tokens) + self._attention(layer.self_attn, batch, length, context))
            total += dense + _SMALL_KERNELS + passes * self._exchanges(tokens)
            total += sum(self._experts(x, tokens, dense, trains) for x in layer.modules() if isinstance(x, Experts))
        return total + passes * self._linear(self.model.get_output_embeddings(), tokens if trains else batch, True)

    def _roofline(self, size: float, operations: float, of_bandwidth: float, of_flops: float) -> float:
        hardware = self.hardware
        return max(size / hardware.device_bandwidth / of_bandwidth, operations / hardware.device_flops / of_flops)

    def _linear(self, module: nn.Module, tokens: int, is_split: bool = False) -> float:
        size, weights, split = 0.0, 0.0, split_linears(module)
        for linear in module.modules():
            if isinstance(linear, nn.Linear | PackedLinear):
                ranks = self.dense_ranks if is_split or linear in split else 1
                size += sum(parameter.nbytes for parameter in linear.parameters()) / ranks
                weights += linear.in_features * linear.out_features / ranks
        return self._roofline(size, 2 * tokens * weights, _OF_BANDWIDTH, _OF_FLOPS)

    def _attention(self, module: Any, batch: int, length: int, context: int) -> float:
        if not isinstance(module, LatentAttention):
            return self._roofline(8 * batch * module.heads * module.head_dim**2 / self.dense_ranks, 0, 1, 1)
        heads, latent = module.o_proj.in_features / module.value_dim / self.dense_ranks, module.rank + module.shared_dim
        keys = min(context - (length - 1) / 2, getattr(module, "window", getattr(module, "top_k", context)))
        width = latent + module.rank if length == 1 else module.key_dim + module.shared_dim + module.value_dim
        of_flops = 0.2 if length == 1 else 0.75
        return self._roofline(2 * batch * keys * latent, 2 * batch * length * keys * heads * width, 0.5, of_flops)

    def _exchanges(self, tokens: int) -> float:
        if self.ranks == 1:
            return 0.0
        size = 2 * tokens * self.model.config.get_text_config().hidden_size * self.model.dtype.itemsize
        return (_COLLECTIVES if self.dense_ranks > 1 else 1) * (_COLLECTIVE + size / self.hardware.peer_bandwidth)

    def _busiest(self, experts: float) -> float:
        """Of so many experts drawn at random, how many the unluckiest rank has."""
        mean = experts / self.ranks
        return min(experts, mean + math.sqrt(2 * mean * math.log(self.ranks)))

    def _experts(self, module: Experts, tokens: int, dense: float, trains: bool) -> float:
        """What they add to the layer's `dense` seconds."""
        hardware, spec, count, each = self.hardware, module.spec, module.num_experts, expert_bytes(module.stacks)
        top_k = self.model.config.get_text_config().num_experts_per_token
        used = count * (1 - (1 - top_k / count) ** tokens)
        rows, on_device = tokens * top_k / used, self._busiest(used) if used < 0.9 * count else used / self.ranks

        def multiplying(experts: float) -> float:
            operations = 6 * experts * rows * spec.width * spec.inner
            seconds = self._roofline(experts * each, operations, _EXPERTS_OF_BANDWIDTH, _EXPERTS_OF_FLOPS)
            return seconds * (_EXPERT_TRAINING_PASSES if trains else 1)

        if not self.cold:
            return multiplying(on_device)
        cold = self._busiest(used * self.cold) if used < 0.9 * count else on_device * self.cold
        bandwidth = hardware.host_bandwidth / self.ranks
        link = min(hardware.link_bandwidth, bandwidth if hardware.pins else bandwidth / 3)  # staging reads and writes
        away = cold * each / link
        if not trains and all(form and form.stored_operands() for form in (spec.gate_up, spec.down)):
            rates = Rates(
                hardware.instruction_set, max(1, hardware.cores // self.ranks), link, _OF_HOST_BANDWIDTH * bandwidth
            )
            whole = max(1, round(cold))
            away = float(rates.seconds(np.full(whole, rows), each, hardware.pins).min()) * cold / whole
            away = max(away, cold * each / bandwidth)  # the cores and the link read the same memory
        away = (2 if trains else 1) * max(away, used * self.on_disk * each / hardware.disk_bandwidth) + _HAND_OVER
        if rows >= DENSE_ROWS:  # the link starts while the rest of the layer runs
            away -= min(dense, (2 if trains else 1) * min(cold, MOST_IN_TRANSIT) * each / link)
        return max(multiplying(on_device if rows >= DENSE_ROWS else on_device * (1 - self.cold)), away)
