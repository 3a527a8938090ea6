"""Chooses a run's batches before the load, by what the devices hold, and says how long the run will take."""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch

from ..parallel.estimates import Estimator
from ..parallel.hardware import HOST_NAMES, PROFILES, profile_for
from ..parallel.layout_choice import Host, Purpose, choose_layout
from .collator import BatchShape
from .data import MOST_PROBLEMS, WAS_BAD, Conversations
from .steps import FEWEST_UPDATES, Batches, fastest_tokens, tokens_for_enough_updates

if TYPE_CHECKING:
    from .setup import FinetuningSetup

_CPU_TOKENS = 2048  # in a batch. A CPU has no experts to fetch, and gains little from more.
_HEADROOM, _HEADROOM_WITH_VISION = 1.25, 2  # a plan's activations are estimates, and leave out the vision tower's
_MOST_PROMPTS = 8  # whose completions are generated at once
_FEWEST_RECORDS = 4  # of the mean length in a rank's own batch. With fewer, ranks would wait long for the fullest.


@dataclass
class StepPlan:
    """All that follows from the data. Under `--devices` it is made once, and handed to the ranks."""

    data: dict[str, Any]  # `train_dataset`, and any `eval_dataset`
    shape: tuple[int, int]  # the length and the rows of the largest batch
    mode: str  # of thinking, in which most records are taught
    skipped: list[str]  # the bad records
    arguments: dict[str, int] = field(default_factory=dict)  # of the trainer, which were left to be chosen
    record: dict[str, str] = field(default_factory=dict)  # the choices, with which alone the run can resume
    reserved: dict[int, int] = field(default_factory=dict)  # what each device keeps free of offloaded experts
    summary: str = ""


class StepPlanner:
    def __init__(self, setup: "FinetuningSetup", data: Mapping[str, Conversations], shape: BatchShape) -> None:
        self._setup, self._arguments, self._data, self._shape = setup, setup.arguments, data, shape
        self._records, self._groups = data["train_dataset"], setup.ranks // setup.tp_size
        self._longest, self._saved = max(records.longest for records in data.values()), setup.resumed or {}

    def plan(self, may_fill: bool) -> StepPlan:
        arguments, records, setup = self._arguments, self._records, self._setup
        mode = max(records.modes, key=records.modes.__getitem__, default=setup.mode)
        skipped = [problem for part in self._data.values() for problem in part.skipped]
        plan = StepPlan(dict(self._data), (self._longest, arguments.per_device_train_batch_size), mode, skipped)
        plan.record["rows"] = hashlib.sha256(records.rows.astype("<i8").tobytes()).hexdigest()
        if self._saved.get("rows", plan.record["rows"]) != plan.record["rows"]:
            lost = "\n".join([x for x in records.skipped if not x.endswith(WAS_BAD)][:MOST_PROBLEMS])
            raise ValueError(f"{lost}\nThe run began with these records, and cannot resume without them")
        plan.record["bad_rows"] = json.dumps(records.bad_rows)
        fills, why = self._fills(may_fill), ""
        if self._shape.generates:
            why = self._choose_generations(plan) if fills else ""
        elif fills:
            why = self._fill(plan)
        plan.summary = self._summary(plan, why)
        return plan

    def _fills(self, may_fill: bool) -> bool:
        """Says whether to fill batches by tokens. A given batch size is obeyed, and a run goes on as it began."""
        setup, began_filled = self._setup, "batch_tokens" in self._saved
        sizes = {"per_device_train_batch_size"}
        if self._shape.generates:
            sizes |= {"generation_batch_size", "steps_per_generation", "gradient_accumulation_steps"}
        given = sorted(sizes & {*setup.given})
        if given and (setup.max_batch_tokens or began_filled):
            cause = "--max_batch_tokens" if setup.max_batch_tokens else "This run, whose batches are filled by tokens,"
            raise ValueError(f"{cause} takes no --{given[0]}")
        # TRL gathers each record's figures from all ranks, which must then have as many records.
        can = may_fill and not (self._shape.pads and self._groups > 1)
        if setup.max_batch_tokens and not can:
            raise ValueError("--max_batch_tokens has no effect with this trainer and layout. Give a batch size")
        return can and not given and (setup.resumed is None or began_filled)

    def _fill(self, plan: StepPlan) -> str:
        arguments, shape = self._arguments, self._shape
        batches_a_step = arguments.gradient_accumulation_steps * self._groups
        tokens, why = self._tokens(tokens_for_enough_updates(self._records, arguments.num_train_epochs, batches_a_step))
        if own := self._deal_out(tokens):
            tokens, why = own, "on each rank, since FSDP with whole experts is estimated to be faster for such steps"
        seed = None if arguments.train_sampling_strategy == "sequential" else self._setup.data_seed
        sizes = []
        for key, use, order in (("train_dataset", "train", seed), ("eval_dataset", "eval", None)):
            if key in plan.data and f"per_device_{use}_batch_size" not in self._setup.given:
                sizes += (batches := Batches(plan.data[key], tokens, shape, order)).sizes
                plan.data[key] = batches if len(batches) < len(batches.records) else plan.data[key]
                plan.arguments[f"per_device_{use}_batch_size"] = 1
        plan.shape, plan.record["batch_tokens"] = (max(self._longest, *sizes), 1), str(tokens)
        if tokens < self._longest and not self._setup.max_batch_tokens:
            return "Each batch has few records, since the data is small. "
        return f"Batches are filled up to {tokens:,} tokens, {why}. "

    def _deal_out(self, tokens: int) -> int | None:
        """Changes the layout to FSDP if that suits a step of so many tokens, and then returns a rank's share."""
        setup, own = self._setup, tokens // self._setup.ranks
        if not setup.chooses_layout or self._shape.pads or setup.max_batch_tokens:
            return None
        if own < max(self._longest, _FEWEST_RECORDS * self._records.tokens / len(self._records)):
            return None
        if not self._is_counted or (shared := setup._plan(own, setup.ranks)) is None:
            return None
        purpose = Purpose(trains=True, expert_cache=shared.expert_cache, step=shared.workload)
        host = Host(profile_for(setup.ranks), shared.memory, shared.host_memory)
        if (settings := choose_layout(setup.outline, setup.ranks, purpose, host).settings).fsdp_size == 1:
            return None
        larger = replace(shared.workload, context=math.ceil(own * self._headroom), batch=1)
        if not (roomy := replace(shared, workload=larger, settings=settings)).fits or self._freezes_experts(roomy):
            return None
        setup.tp_size, setup.ep_size, setup.sequence_parallel, self._groups = 1, setup.ranks, False, setup.ranks
        return own

    def _choose_generations(self, plan: StepPlan) -> str:
        """Plans steps that generate for several prompts, and train on the completions in as few batches as fit."""
        arguments, count = self._arguments, len(self._records)
        prompts = max(1, min(_MOST_PROMPTS, count, int(count * arguments.num_train_epochs / FEWEST_UPDATES)))
        completions = (prompts := int(self._saved.get("prompts", prompts))) * arguments.num_generations
        tokens, _ = self._tokens(completions * self._longest)
        rows = max(x for x in range(1, max(1, tokens // self._longest) + 1) if completions % x == 0)
        plan.arguments |= {"per_device_train_batch_size": rows, "generation_batch_size": completions}
        plan.arguments |= dict.fromkeys(("gradient_accumulation_steps", "steps_per_generation"), completions // rows)
        plan.shape = self._longest, rows
        plan.record |= {"batch_tokens": str(tokens), "prompts": str(prompts)}
        return f"A step generates {completions} completions for {prompts} prompt(s), and trains on {rows} at a time. "

    def _tokens(self, useful: int) -> tuple[int, str]:
        """Returns the most tokens in a batch, and the reason. The data has no use for more than `useful`."""
        if "batch_tokens" in self._saved:
            return int(self._saved["batch_tokens"]), "as when the run began"
        if self._setup.max_batch_tokens:
            return self._setup.max_batch_tokens, "as --max_batch_tokens says"
        held, why = self._held() if useful > self._longest else (useful, "")
        if getattr(self._arguments, "world_size", 1) > 1:  # under torchrun, each rank has seen its own device
            from .safeguards import largest_of_ranks

            held = -largest_of_ranks(-held, self._arguments)
        return (held, why) if held < useful else (useful, f"which leaves about {FEWEST_UPDATES} updates or more")

    def _held(self) -> tuple[int, str]:
        setup, arguments = self._setup, self._arguments
        if arguments.use_cpu or not torch.accelerator.is_available():
            return max(_CPU_TOKENS, self._longest), "which suits a CPU"
        if not (self._is_counted and self._is_planned and setup._plan(self._longest, 1)):
            return self._longest, "the longest record's, since no plan covers these options (see --max_batch_tokens)"
        headroom = self._headroom

        def seconds(tokens: int) -> float | None:
            roomy: Any = setup._plan(math.ceil(tokens * headroom), 1)
            return self._seconds(roomy, tokens) if roomy.fits and not self._freezes_experts(roomy) else None

        return fastest_tokens(seconds, self._longest), "which suits the devices"

    @property
    def _headroom(self) -> float:
        return _HEADROOM_WITH_VISION if self._setup._adapter_size(self._setup.outline)[2] else _HEADROOM

    @property
    def _is_counted(self) -> bool:
        """Says whether a step needs no more memory than a plan counts."""
        return self._arguments.activation_checkpointing and not self._arguments.label_smoothing_factor

    @property
    def _is_planned(self) -> bool:
        setup, ranks = self._setup, self._setup.ranks
        return setup.device_map is None and (setup.tp_size, setup.ep_size) in ((ranks, 1), (ranks, ranks), (1, ranks))

    def _freezes_experts(self, host: Any) -> bool:
        """Says whether a full run would train only the experts that happen to fit the devices."""
        return self._setup._trains_experts and bool(host.places)

    def _seconds(self, host: Any, tokens: float) -> float:
        """Estimates the seconds for a batch of records of the mean length. `host` is a `HostPlan`, or None on a CPU."""
        cpu = replace(PROFILES["hopper"], device_bandwidth=2e10, device_flops=2e10 * torch.get_num_threads())
        estimator = host.estimator(profile_for(host.devices)) if host else Estimator(self._setup.outline, cpu, 0.0)
        rows = max(1, round(tokens * len(self._records) / self._records.tokens))
        return self._shape.cost * estimator.training(rows, math.ceil(tokens / rows))

    def _summary(self, plan: StepPlan, choice: str) -> str:
        arguments, records, items = self._arguments, self._records, plan.data["train_dataset"]
        names = "per_device_train_batch_size", "gradient_accumulation_steps"
        rows, passes = (plan.arguments.get(name, getattr(arguments, name)) for name in names)
        if arguments.dataloader_drop_last and len(items) < rows * self._groups:
            raise ValueError(f"--dataloader_drop_last would drop all {len(records)} records, which fill no batch")
        batches = math.ceil(len(items) / (rows * self._groups))
        if self._shape.generates:  # TRL drops the prompts that fill no generation
            at_once = plan.arguments.get("generation_batch_size") or arguments.generation_batch_size
            at_once = at_once or rows * (arguments.steps_per_generation or passes)
            if not (generations := len(items) * arguments.num_generations // at_once):
                raise ValueError(f"The {len(items)} prompt(s) fill no batch of {at_once} completions")
            batches = generations * at_once // rows * arguments.num_iterations
        epoch = math.ceil(batches / passes)
        steps = arguments.max_steps if arguments.max_steps > 0 else math.ceil(epoch * arguments.num_train_epochs)
        tokens = "tokens at most" if self._shape.generates else "tokens"
        text = f"{len(records):,} records of {records.tokens:,} {tokens}, the longest {records.longest:,}. "
        text += f"{choice}{steps:,} steps"
        host = self._setup._plan(*plan.shape) if self._is_planned else None
        if not self._is_planned or (self._groups > 1 and host and not host.fits):  # the user's own FSDP may try
            return f"{text}."
        if host is not None and self._freezes_experts(host):
            raise ValueError(
                "The routed experts do not fit the devices, and offloaded ones cannot be trained. To leave them all as "
                "they are, give --expert_offload cpu, and no --expand_experts"
            )
        plan.reserved = host.reserved if host and host.layout.offloaded else {}
        size = sum(items.sizes) / len(items) if isinstance(items, Batches) else rows * records.tokens / len(records)
        time = timedelta(seconds=math.ceil(steps * passes * self._seconds(host, size)))
        where = f"at the rates of {HOST_NAMES[profile_for(host.devices).kind]} host" if host else "on this CPU"
        beside = "besides the load and generating" if self._shape.generates else "after the load"
        return f"{text}, which take roughly {time} {where}, {beside}."
