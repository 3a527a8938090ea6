"""Plans what a host's devices, memory and disk hold of a model under one layout."""

from bisect import bisect
from dataclasses import dataclass, replace
from functools import cached_property

from transformers import DistributedConfig

from ..experts.memory_budget import KEPT_FOR_EXPERTS, USABLE
from ..experts.routed_experts import Experts, routed_experts
from ..layers.kda import DeltaAttention
from .device_maps import Block, Device, Layout, blocks_of, format_size, host_or_disk, lay_out, least_cache
from .estimates import Estimator, Split, split_of
from .hardware import Hardware
from .memory import Workload
from .tensor import split_linears

REPLY_TOKENS = 1000  # that follow a prompt, when layouts are compared


@dataclass(frozen=True)
class HostPlan:
    """A device map, under which the devices take turns, or with `settings` a rank on each. Sizes are in bytes.

    Under FSDP, each rank has a batch like the workload's.
    """

    workload: Workload
    devices: int
    memory: int  # of each device
    host_memory: int
    expert_cache: int | None
    settings: DistributedConfig | None = None

    @property
    def split(self) -> Split:
        return split_of(self.settings)

    @cached_property
    def _own(self) -> Workload:
        """Gives the workload as it falls to one device."""
        split, own = self.split, replace(self.workload, ranks=self.split.holders)
        if split.ranks == 1 or not own.trains:
            return own
        own = replace(own, dense=split.dense, shares_tokens=split.shares_tokens, sends_tokens=split.batches > 1)
        experts = sum(x.nbytes for module in routed_experts(own.model).values() for x in module.parameters())
        kept = 0 if own.full else sum(map(own.kept, range(len(own.layers))))
        return replace(own, offloads=experts // split.ranks + kept > self.memory)

    @cached_property
    def blocks(self) -> list[Block]:
        """Gives the model's blocks. With ranks, each block has the sizes of one rank's share."""
        model, split = self.workload.model, self.split
        blocks = self._own.reserve(blocks_of(model))
        if split.ranks == 1:
            return blocks
        embeddings = (
            set() if model.all_tied_weights_keys else {model.get_input_embeddings(), model.get_output_embeddings()}
        )
        divided = split_linears(model, split.dense) | embeddings

        def share(block: Block) -> Block:
            inside = list(model.get_submodule(block.name).modules())
            holders = {x: split.batches * (split.dense if x in divided else 1) for x in inside}
            holders |= {x: split.ranks for x in inside if isinstance(x, Experts)}
            weights = [(x, weight) for x in inside for weight in x.parameters(recurse=False)]
            others = [(x, weight, weight.nbytes - weight.nbytes // holders[x]) for x, weight in weights]
            reserved = block.reserved  # MLA's cache is whole on each rank
            if self.workload.full and inside[0] in self.workload.layers:  # gradients and two moments
                reserved -= 3 * sum(size for _, weight, size in others if weight.is_floating_point())
            elif not self.workload.trains and any(isinstance(module, DeltaAttention) for module in inside):
                reserved //= split.dense
            dense = block.dense - sum(size for module, _, size in others if not isinstance(module, Experts))
            if split.batches > 1 and block is blocks[0]:  # FSDP holds the layer that runs, and the next
                dense += 2 * max(x.dense for x in blocks)
            if split.batches > 1 and inside[0] not in self.workload.layers:  # and these throughout
                reserved += block.dense
            experts, each = block.experts // split.ranks, block.each // split.slices
            return replace(block, dense=dense, experts=experts, each=each, reserved=reserved)

        return [share(block) for block in blocks]

    def _room(self, memory: int) -> int:
        """Gives the room for blocks on a device of this size. A rank gives its weights no more than a fixed share."""
        room, reserved = self._own.usable(memory), sum(block.reserved for block in self.blocks)
        return room if self.split.ranks == 1 else min(room, int(USABLE * memory) + reserved)

    @cached_property
    def _least_cache(self) -> int:
        slices = self.split.slices
        return least_cache(self.workload.model, self.expert_cache and self.expert_cache * slices) // slices

    def _laid_out(self, memory: int) -> Layout:
        room: dict[Device, int] = dict.fromkeys(range(self.devices // self.split.ranks), self._room(memory))
        layout = lay_out(self.blocks, room, self._least_cache, "balanced", fixed=self.expert_cache is not None)
        if self.split.ranks > 1 and layout.offloaded:  # a rank offloads all of its layers or none
            layout.offloaded.update(block for block in self.blocks if block.experts)
        return layout

    @cached_property
    def layout(self) -> Layout:
        """Gives the blocks' layout, or raises ValueError if the model does not fit."""
        if not self.fits:
            raise ValueError(self.shortage)
        return self._laid_out(self.memory)

    @cached_property
    def fits(self) -> bool:
        return not self._laid_out(self.memory).overflow

    @property
    def reserved(self) -> dict[int, int]:
        """Gives what each device needs beside its weights and experts, as `from_pretrained`'s `reserve_memory`."""
        working, held = self.memory - self._own.usable(self.memory), list(self.layout.blocks.values())
        return {x: working + sum(block.reserved for block in held[x % len(held)]) for x in range(self.devices)}

    @property
    def shortage(self) -> str:
        """Gives the message for a model that does not fit."""
        least = bisect(range(1 << 62), False, key=lambda size: not self._laid_out(size).overflow)
        return (
            f"Each device lacks {format_size(least - self.memory)}: with every routed expert offloaded, "
            f"{self.devices} device(s) need {format_size(least)} each. Use more devices, or a smaller context, "
            "batch or expert cache"
        )

    @cached_property
    def cold(self) -> dict[Block, int]:
        """Gives the bytes of each offloaded block's experts that are off the devices, over all ranks."""
        cold = self.layout.cold_bytes(keeps=self.expert_cache != 0)
        return {block: cold[block] * self.split.ranks for block in self.blocks if block in cold}

    @cached_property
    def places(self) -> dict[str, str]:
        return host_or_disk({block.experts_name: size for block, size in self.cold.items()}, self.host_memory)

    def expert_bytes(self, place: str | None) -> int:
        """Gives the bytes of the experts in "cpu" or on "disk", or with None of those on the devices."""
        if place is None:
            return self.split.ranks * sum(block.experts for block in self.blocks) - sum(self.cold.values())
        return sum(size for block, size in self.cold.items() if self.places[block.experts_name] == place)

    def estimator(self, hardware: Hardware) -> Estimator:
        layers = max(1, sum(bool(block.experts) for block in self.blocks))
        cold = sum(self.cold.values()) / max(1, self.split.ranks * sum(block.experts for block in self.cold))
        on_disk = sum(place == "disk" for place in self.places.values())
        shares = {"offloaded": len(self.cold) / layers, "on_disk": on_disk / layers}
        return Estimator(self.workload.model, hardware, cold, self.split, False, **shares)

    @property
    def chunk(self) -> int:
        """Gives the tokens of each row in one of `generate`'s prefill chunks."""
        workload, layout = self.workload, self.layout
        if not any(self.cold.values()) or self.expert_cache is not None:
            return workload.largest_chunk(0)
        given_way = min(layout.caches.values()) * (1 - KEPT_FOR_EXPERTS)
        return workload.largest_chunk(workload.activations + given_way)

    def seconds(self, hardware: Hardware) -> float:
        """Gives the time by which layouts are compared: a training step's, or that of a prompt and its completion."""
        estimator, shape = self.estimator(hardware), (self.workload.batch, self.workload.context)
        if self.workload.trains:
            return estimator.training(*shape)
        return estimator.prompt(*shape, self.chunk) + REPLY_TOKENS * estimator.decoding(*shape)
