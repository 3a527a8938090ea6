"""What a fine-tuning run is given, and how it reads its data and loads, places and adapts its model."""

import json
import math
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from accelerate.utils import set_seed
from transformers import DistributedConfig, PreTrainedModel

from ..checkpoint.files import Checkpoint
from ..checkpoint.json_files import read_json_object
from ..checkpoint.pretrained import outline
from ..experts.memory_budget import USABLE, free_memory
from ..experts.routed_experts import Experts
from ..parallel.device_maps import STRATEGIES, parse_size
from ..parallel.distribution import check_settings
from ..parallel.host_plan import HostPlan
from ..parallel.layout_choice import whole_layout
from ..parallel.memory import Workload, available_on_host
from ..parallel.placement import PLACES, check_placement
from .adapter_options import AdapterOptions
from .adapters import load_adapter, require_peft
from .collator import ConversationCollator
from .data_options import DataOptions, option
from .expansion import expand_experts
from .preview import preview, skipped_records
from .step_plan import StepPlan, StepPlanner

_WITH_A_REFERENCE = 1.25  # a frozen copy of an adapter adds 4 bytes to the 16 of each parameter


@dataclass
class FinetuningSetup(AdapterOptions, DataOptions):
    """The options that `finetune` adds to a trainer's own. A script's `make_trainer` calls its two methods in turn."""

    model: str = field(metadata={"help": "a folder or a Hub name"})
    train_file: str = field(
        metadata={"help": "JSONL, JSON, CSV, text or Parquet files, folders of those, or Hub names", "nargs": "+"}
    )
    max_batch_tokens: int | None = option(None, "fill each batch up to so many tokens. Default: planned")
    early_stopping_patience: int | None = option(
        None, "stop after so many evaluations that are no better than the best, and keep the best"
    )

    dtype: str | None = option(
        None, "default: the checkpoint's, or float32 with --full", choices=["auto", "bfloat16", "float32"]
    )
    device_map: str | None = option(
        None, 'a file from `kimi-hf plan --train --json`, or such as "auto". Default: planned'
    )
    expert_offload: str | None = option(None, "where routed experts stay", choices=["cpu", "disk"])
    expert_cache: str | None = option(None, "for offloaded experts on each device, such as 8GiB")
    tp_size: int = option(1, "under torchrun: ranks that split each layer. The groups share the weights by FSDP2")
    ep_size: int = option(1, "under torchrun: ranks that share out the routed experts")
    sequence_parallel: bool | None = option(
        None, "each of the --tp_size ranks keeps a share of the tokens. Default: with --devices", nargs="?", const=True
    )

    def __post_init__(self) -> None:
        self.arguments: Any = None  # the trainer's
        self.given: Collection[str] = ()  # the options that the user has set
        self.resumed: Mapping[str, str] | None = None  # the record of the run that goes on, if one does
        self.steps: StepPlan | None = None  # from `read_data`, in this process or in the one that started it
        self.ranks = int(os.environ.get("WORLD_SIZE", 1))
        self.open_checkpoint: Callable[[], tuple[Any, Checkpoint]] | None = None  # of a caller that may have done so
        self.chooses_layout = False  # whether the plan of the steps may change it
        self.lenient = False  # as in `Record`
        self.mode = "max"  # of thinking, in which most records are taught
        self.train_files: list[str] = self.train_file if isinstance(self.train_file, list) else [self.train_file]
        if len(self.train_files) == 1:  # a script that reads one file itself must fail on several
            self.train_file = self.train_files[0]
        self._check_data_options(self.train_files)
        self._check_adapter_options()
        for name in ("max_batch_tokens", "early_stopping_patience"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise ValueError(f"--{name} must be positive")

    @property
    def data_seed(self) -> int:
        return self.arguments.seed if self.arguments.data_seed is None else self.arguments.data_seed

    def read_data(self, collator: ConversationCollator, *, fill_batches: bool = False) -> dict[str, Any]:
        """`train_dataset` and any `eval_dataset`. It shows the first record, and estimates the run's time.

        With `fill_batches`, and unless the user has given a batch size, each item is the records of a whole batch.
        """
        if self.steps is None:
            self.steps = self._plan_steps(collator, fill_batches)
        for name, value in self.steps.arguments.items():
            setattr(self.arguments, name, value)
        self.mode = self.steps.mode
        return dict(self.steps.data)

    def _plan_steps(self, collator: ConversationCollator, fill_batches: bool) -> StepPlan:
        self._check_against(self.outline, self.ranks)  # mistakes in the options come first
        self._distributed()
        check_placement(self.outline, placement := self._given_placement())
        _check_devices(placement.get("device_map"))
        self._check_sampling()
        chosen = collator.max_length != getattr(self.arguments, "max_length", None)  # by the script itself
        may_cut = "max_length" in self.given or self.lenient or chosen
        were_bad = json.loads((self.resumed or {}).get("bad_rows", "[]"))
        data = self._read_files(self.train_files, collator, self.data_seed, may_cut, self.lenient, were_bad)
        steps = StepPlanner(self, data, collator._batch_shape).plan(fill_batches)
        if os.environ.get("RANK", "0") == "0":
            shown = preview(collator, data["train_dataset"], data.get("eval_dataset"))
            skipped = skipped_records(steps.skipped, lists_all=getattr(self.arguments, "dry_run", False))
            print(shown, *skipped, steps.summary, sep="\n", flush=True)
        return steps

    def _check_sampling(self) -> None:
        """Trainer finds lengths only in a table of ids, which TRL is given for packing."""
        arguments, strategy = self.arguments, self.arguments.train_sampling_strategy
        has_ids = hasattr(arguments, "packing") and (arguments.packing or arguments.padding_free)
        if strategy in ("group_by_length", "batch_rebalance") and not has_ids:
            raise ValueError(
                f"--train_sampling_strategy {strategy} needs records that are tokenised already. To save the work on "
                "padding, use --padding_free"
            )

    def load_model(self, seed: int) -> Any:
        """Loads the model, with its adapters unless it is tuned in full."""
        model, config = self._load(seed)
        if config is None:
            return model
        from peft import get_peft_model

        return get_peft_model(model, config)

    def _load(self, seed: int) -> tuple[Any, Any]:
        """Returns the model with any saved adapter, and the config of any new one that it is still to get."""
        model = type(self.outline).from_pretrained(self.model, dtype=self._dtype, **self._placement())
        if self.expand_experts:
            expand_experts(model)
        if self.full:
            return model, None
        set_seed(seed)  # adapters start from random values
        if self.adapter:
            return load_adapter(model, self.adapter, is_trainable=True), None
        return model, self._lora_config(model)

    @property
    def outline(self) -> PreTrainedModel:
        """Gives the model on the meta device."""
        return self._opened[0]

    @property
    def stored(self) -> Checkpoint:
        return self._opened[1]

    @cached_property
    def _opened(self) -> tuple[PreTrainedModel, Checkpoint]:
        if not self.full:
            require_peft()
        model, checkpoint = self.open_checkpoint() if self.open_checkpoint else outline(self.model)
        return model if self._dtype == "auto" else model.to(getattr(torch, self._dtype)), checkpoint

    @property
    def _dtype(self) -> str:
        return self.dtype or ("float32" if self.full else "auto")  # 16-bit weights would round most updates away

    def _given_placement(self) -> dict[str, Any]:
        placement: dict[str, Any] = {"expert_offload": self.expert_offload, "expert_cache": self.expert_cache}
        if (name := self.device_map) is not None:
            placement["device_map"] = read_json_object(name) if name.endswith(".json") else name
        return placement

    def _placement(self) -> dict[str, Any]:
        placement = self._given_placement() | {"reserve_memory": self.steps and self.steps.reserved}
        if (settings := self._distributed()) is not None:
            placement["distributed_config"] = settings
        elif self.device_map is None and (plan := self._plan(*self._largest_batch)) is not None:
            everywhere = dict.fromkeys((x.experts_name for x in plan.blocks if x.experts), self.expert_offload)
            placement["device_map"] = plan.layout.device_map() | (everywhere if self.expert_offload else plan.places)
        return placement

    def _distributed(self) -> DistributedConfig | None:
        if self.expand_experts and (self.expert_offload or self.ranks > 1):
            raise ValueError("--expand_experts needs one process, and no offload. Convert the checkpoint instead")
        if self.ranks * self.tp_size * self.ep_size == 1:
            return None
        if min(self.tp_size, self.ep_size) < 1 or self.ranks % self.tp_size or self.ranks % self.ep_size:
            raise ValueError(f"--tp_size and --ep_size must divide the {self.ranks} process(es) that were started")
        settings = DistributedConfig(fsdp_size=self.ranks // self.tp_size, tp_size=self.tp_size, ep_size=self.ep_size)
        if self.ep_size == self.tp_size == self.ranks and (whole := whole_layout(self.outline, self.ranks)):
            settings.tp_plan = whole.tp_plan
        settings.enable_sequence_parallel = bool(self.sequence_parallel)
        check_settings(self.outline, settings)
        return settings

    @property
    def _largest_batch(self) -> tuple[int, int]:
        length = getattr(self.arguments, "max_length", None) or 8192
        return self.steps.shape if self.steps else (length, self.arguments.per_device_train_batch_size)

    def _plan(self, length: int, rows: int) -> HostPlan | None:
        """Plans a batch of this shape on the devices as they are now. It gives None on a CPU."""
        arguments, accelerator = self.arguments, torch.accelerator.current_accelerator(check_available=True)
        if accelerator is None or arguments.use_cpu:
            return None
        count = self.ranks if self.ranks > 1 else torch.accelerator.device_count()
        if (free := free_memory(torch.device(accelerator.type, torch.accelerator.current_device_index()))) is None:
            return None
        if self.ranks == 1:
            free = min(free_memory(torch.device(accelerator.type, index)) or free for index in range(count))
        rank, adapted, _ = self._adapter_size(self.outline)
        if self.adapter and hasattr(arguments, "beta"):  # TRL's trainers compare the model with the one it began as
            rank = math.ceil(rank * _WITH_A_REFERENCE)
        workload = Workload(self.outline, length, rows, rank, adapted, full=self.full)
        cache = None if self.expert_cache is None else parse_size(self.expert_cache, "--expert_cache")
        return HostPlan(workload, count, free, int(USABLE * available_on_host()), cache, self._distributed())

    @property
    def _trains_experts(self) -> bool:
        floats = any(isinstance(module, Experts) and not module.spec.packed for module in self.outline.modules())
        return self.full and (floats or self.expand_experts) and not self.expert_offload


def _check_devices(device_map: str | dict[str, Any] | None) -> None:
    """Refuses a map with a device that this host lacks. A number stands for the accelerator's device."""
    if device_map is None or device_map in STRATEGIES:
        return
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if accelerator else 0
    present = {*PLACES, *range(count)}
    if accelerator:
        present |= {accelerator.type, *(f"{accelerator.type}:{index}" for index in range(count))}
    for place in device_map.values() if isinstance(device_map, dict) else [device_map]:
        if not isinstance(place, int | str) or place not in present:
            has = f"{count} of type {accelerator.type}" if accelerator else "no accelerator"
            raise ValueError(f"--device_map names the device {place!r}, and this host has {has}")
