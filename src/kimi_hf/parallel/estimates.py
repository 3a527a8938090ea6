"""How fast a host runs a model in each of its two layouts, from the model's shapes and the host's rates.

Routing is taken to be even, the worst case.

The efficiencies are those of our kernels on Hopper, in the deep model's benchmark.
"""

import math
import statistics
import time
from bisect import bisect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel

from ..experts.host_products import LINKS, Rates
from ..experts.link import can_pin
from ..experts.memory_budget import KEPT_FOR_EXPERTS, MOST_IN_TRANSIT
from ..experts.routed_experts import Experts
from ..experts.spec import expert_bytes
from ..experts.split_products import DENSE_ROWS
from ..experts.store import HostMemory
from ..formats.packed_linear import PackedLinear
from ..layers.mla import LatentAttention
from ..layers.sparse_mla import SparseAttention
from ..ops.host_kernel import require_host_kernel
from .device_maps import Block, Device, Layout, blocks_of, format_size, host_or_disk, lay_out, least_cache
from .distribution import all_at_once
from .memory import Workload
from .tensor import split_linears


@dataclass(frozen=True)
class Hardware:
    """Bytes or operations a second. The defaults stand for a 910B host."""

    device_bandwidth: float = 1.4e12  # of a copy within a device, reads and writes together
    device_flops: float = 280e12  # of a large bfloat16 product
    link_bandwidth: float = LINKS["a2"][0]  # from pinned host memory to one device
    host_bandwidth: float = 442e9  # of all cores, reading
    peer_bandwidth: float = 100e9  # from a device to the others
    disk_bandwidth: float = 3e9
    cores: int = 192
    instruction_set: str = "neon"
    pins: bool = False  # whether long prompts copy experts from where they lie, with no staging

    def measured(self) -> Self:
        """With this machine's first accelerator and its cores. The disk stays as it is. It takes a few seconds."""
        if (accelerator := torch.accelerator.current_accelerator(check_available=True)) is None:
            raise ValueError("There is no accelerator here to measure. Give the bandwidths instead")
        device, cores = torch.device(accelerator.type, 0), require_host_kernel().cores
        source = torch.randn(2**29, device=device, dtype=torch.bfloat16)
        target, (a, b) = torch.empty_like(source), source[: 2 * 8192**2].view(2, 8192, 8192)
        pinned = torch.zeros_like(source, device="cpu", pin_memory=can_pin(device))
        like = {"": torch.empty(1, 2**30, dtype=torch.uint8, device="meta")}
        rooms = [room.entry[""] for room in HostMemory(2**32).take(like, range(4))]  # far larger than any cache
        cores.copy((room, pinned.view(torch.uint8)) for room in rooms)

        rates: dict[str, Any] = {
            "device_bandwidth": 2 * source.nbytes / _seconds(lambda: target.copy_(source), 20),
            "device_flops": 2 * 8192**3 / _seconds(lambda: a @ b.T, 30),  # long enough to meet the power limit
            "link_bandwidth": source.nbytes / _seconds(lambda: target.copy_(pinned, non_blocking=True), 2),
            "host_bandwidth": 2**32 / _seconds(lambda: cores.copy((None, room) for room in rooms), 2),
        }
        if torch.accelerator.device_count() > 1:
            peer = torch.empty_like(source, device=torch.device(device.type, 1))
            rates["peer_bandwidth"] = source.nbytes / _seconds(lambda: peer.copy_(source), 2)
        facts = {"cores": cores.threads, "instruction_set": cores.instruction_set, "pins": device.type == "cuda"}
        return replace(self, **rates, **facts)


def _seconds(call: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(6):
        torch.accelerator.synchronize(0)
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        torch.accelerator.synchronize(0)
        times.append((time.perf_counter() - start) / repeats)
    return statistics.median(times[1:])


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

    model: PreTrainedModel  # on the meta device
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
        size, weights, split = 0.0, 0.0, split_linears(module, self.dense_ranks)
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
        choosing = 0.0
        if isinstance(module, SparseAttention) and (length == 1 or context > module.top_k):
            width, of_flops, scored = latent + module.rank, 0.2, batch * (context - (length - 1) / 2)
            scored /= self.dense_ranks if length > 1 else 1  # in a prompt, the ranks take turns
            operations = 2 * length * scored * module.indexer.wq_b.out_features
            choosing = self._roofline(scored * (2 * module.indexer.head_dim + 16 * length), operations, 0.5, 0.3)
        return choosing + self._roofline(
            2 * batch * keys * latent, 2 * batch * length * keys * heads * width, 0.5, of_flops
        )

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
                hardware.instruction_set,
                max(1, hardware.cores // self.ranks),
                link,
                link,
                _OF_HOST_BANDWIDTH * bandwidth,
            )
            whole = max(1, round(cold))
            away = float(rates.seconds(np.full(whole, rows), each, hardware.pins).min()) * cold / whole
            away = max(away, cold * each / bandwidth)  # the cores and the link read the same memory
        away = (2 if trains else 1) * max(away, used * self.on_disk * each / hardware.disk_bandwidth) + _HAND_OVER
        if rows >= DENSE_ROWS:  # the link starts while the rest of the layer runs
            away -= min(dense, (2 if trains else 1) * min(cold * each, MOST_IN_TRANSIT) / link)
        return max(multiplying(on_device if rows >= DENSE_ROWS else on_device * (1 - self.cold)), away)


@dataclass(frozen=True)
class HostPlan:
    """A device map, under which the devices take turns, or with `parallel` a rank on each. Sizes are in bytes."""

    workload: Workload
    devices: int
    memory: int  # of each device
    host_memory: int
    expert_cache: int | None
    parallel: bool = False

    @property
    def ranks(self) -> int:
        return self.devices if self.parallel else 1

    @cached_property
    def dense_ranks(self) -> int:
        """Those that share out the other weights too."""
        return self.ranks if self.parallel and all_at_once(self.workload.model, self.ranks).tp_plan != {} else 1

    @cached_property
    def blocks(self) -> list[Block]:
        """Under `parallel`, one rank's share of each."""
        model, ranks = self.workload.model, self.ranks
        blocks = replace(self.workload, ranks=ranks).reserve(blocks_of(model))
        if not self.parallel:
            return blocks
        split = split_linears(model, self.dense_ranks) | {model.get_input_embeddings(), model.get_output_embeddings()}

        def share(block: Block) -> Block:
            inside = [x for x in model.get_submodule(block.name).modules() if x in split]
            size = sum(weight.nbytes for module in inside for weight in module.parameters())
            others = size - size // self.dense_ranks
            return replace(block, dense=block.dense - others, experts=block.experts // ranks)

        return [share(block) for block in blocks]

    def _laid_out(self, memory: int) -> Layout:
        room: dict[Device, int] = dict.fromkeys(range(self.devices // self.ranks), self.workload.usable(memory))
        cache = least_cache(self.workload.model, self.expert_cache)
        return lay_out(self.blocks, room, cache, "balanced", fixed=self.expert_cache is not None)

    @cached_property
    def layout(self) -> Layout:
        """Raises ValueError if the model does not fit."""
        if (layout := self._laid_out(self.memory)).overflow:
            least = bisect(range(1 << 50), False, key=lambda size: not self._laid_out(size).overflow)
            raise ValueError(
                f"Each device lacks {format_size(least - self.memory)}: with every routed expert offloaded, "
                f"{self.devices} device(s) need {format_size(least)} each. Use more devices, or a smaller context, "
                "batch or expert cache"
            )
        return layout

    @cached_property
    def cold(self) -> dict[Block, int]:
        """Of each offloaded block's experts, those that are off the devices, over all ranks."""
        cold = self.layout.cold_bytes(keeps=self.expert_cache != 0)
        return {block: cold[block] * self.ranks for block in self.blocks if block in cold}

    @cached_property
    def places(self) -> dict[str, str]:
        return host_or_disk({block.experts_name: size for block, size in self.cold.items()}, self.host_memory)

    def expert_bytes(self, place: str | None) -> int:
        """In "cpu" or on "disk", or with None on the devices."""
        if place is None:
            return self.ranks * sum(block.experts for block in self.blocks) - sum(self.cold.values())
        return sum(size for block, size in self.cold.items() if self.places[block.experts_name] == place)

    def estimator(self, hardware: Hardware) -> Estimator:
        hot, on_host, on_disk = map(self.expert_bytes, (None, "cpu", "disk"))
        total = max(1, hot + on_host + on_disk)
        shares = (on_host + on_disk) / total, on_disk / total
        return Estimator(self.workload.model, hardware, *shares, self.ranks, self.dense_ranks)

    @property
    def piece(self) -> int:
        """Of a row of a prompt, the tokens that `generate` reads at once."""
        workload, layout = self.workload, self.layout
        if not any(self.cold.values()) or self.expert_cache is not None:
            return workload.largest_piece(0)
        given_way = min(layout.caches.values()) * (1 - KEPT_FOR_EXPERTS)
        return workload.largest_piece(workload.activations + given_way)
