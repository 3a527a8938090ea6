"""The two ways to run a model on one host: what each keeps where, and how fast it is."""

from bisect import bisect
from dataclasses import dataclass, replace
from functools import cached_property

from .byte_sizes import format_size
from .device_planning import Block, Device, Layout, blocks_of, host_or_disk, lay_out, least_cache
from .distribution import all_at_once
from .host_hardware import Hardware
from .memory_needs import PROMPT_PIECE, Workload
from .speed_estimates import Estimator
from .tensor_parallel import split_linears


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
        split = split_linears(model) | {model.get_input_embeddings(), model.get_output_embeddings()}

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
        """Of a row of a prompt, the tokens for which the plan leaves room at once."""
        return max(1, PROMPT_PIECE // self.workload.batch)
