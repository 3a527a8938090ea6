"""What a fine-tuning run is given, and how it reads its data and loads, places and adapts its model."""

import json
import math
import os
import re
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import set_seed
from transformers import DistributedConfig, PreTrainedModel

from ..checkpoint.files import Checkpoint
from ..checkpoint.pretrained import outline
from ..experts.memory_budget import USABLE, free_memory
from ..experts.routed_experts import Experts
from ..parallel.device_maps import parse_size
from ..parallel.distribution import check_settings
from ..parallel.estimates import Estimator
from ..parallel.hardware import HOST_NAMES, PROFILES, profile_for
from ..parallel.host_plan import HostPlan
from ..parallel.layout_choice import whole_layout
from ..parallel.memory import Workload, available_on_host
from .adapters import prepare_lora, require_peft
from .collator import ConversationCollator
from .data import Conversations, open_conversations
from .expansion import expand_experts
from .preview import preview


def option(default: Any, text: str, **metadata: Any) -> Any:
    return field(default=default, metadata={"help": text, **metadata})


@dataclass
class FinetuningSetup:
    """The options that `finetune` adds to a trainer's own. A script's `make_trainer` calls its two methods in turn."""

    model: str = field(metadata={"help": "a folder or a Hub name"})
    train_file: str = field(metadata={"help": "a JSONL, JSON, CSV or Parquet file, a folder of those, or a Hub name"})
    eval_file: str | None = option(None, "evaluated after each epoch, unless --eval_strategy says otherwise")
    image_root: str | None = option(None, "the folder that images must lie in. Default: that of the data")
    in_patch_limit: int | None = option(None, "scale larger images down to this many patches, 4 to a token")
    ignore_columns: list[str] | None = field(
        default=None, metadata={"help": "keys of records or messages that training is to leave out", "action": "extend"}
    )
    thinking: bool | None = option(None, "default: on for each record that has reasoning", nargs="?", const=True)

    full: bool = option(False, "train the weights themselves, apart from packed or offloaded experts")
    expand_experts: bool = option(False, "with --full: unpack the routed experts, and train them too")
    lora_rank: int = option(8, "of the adapters on every linear module of the decoder")
    lora_alpha: int | None = option(None, "default: twice the rank")
    lora_dropout: float = option(0.0, "does not apply to routed experts")
    lora_vision: bool = option(False, "adapt the vision tower and the projector too")
    lora_experts: str | None = option(None, 'adapt the routed experts of these layers too: "all", or "5,80-92"')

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
        self.ranks, self.checks = int(os.environ.get("WORLD_SIZE", 1)), True
        self.may_cut = self.lenient = False  # whether --max_length was given, and as in `Record`
        self.mode = "max"  # of thinking, in which most records are taught
        self._longest: int | None = None  # record, in tokens
        named = {name.strip().lower() for word in self.ignore_columns or () for name in word.split(",")}
        self.ignore_columns = sorted(named)
        if self.full and (self.lora_vision or self.lora_experts):
            raise ValueError("--full takes no --lora_vision or --lora_experts")
        if self.expand_experts and not self.full:
            raise ValueError("--expand_experts needs --full")
        for name in ("lora_rank", "lora_alpha", "in_patch_limit"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise ValueError(f"--{name} must be positive")
        if not 0 <= self.lora_dropout < 1:
            raise ValueError("--lora_dropout must be at least 0, and below 1")

    @property
    def chat_options(self) -> dict[str, Any]:
        options = {"thinking": self.thinking, "in_patch_limit": self.in_patch_limit}
        return {name: value for name, value in options.items() if value is not None}

    def read_data(self, collator: ConversationCollator) -> dict[str, Conversations]:
        """`train_dataset` and any `eval_dataset`. It shows the first record, and estimates the run's time."""
        self._left_alone(self.outline)  # mistakes in the options come first
        self._distributed()
        self._check_sampling()
        data, ignored = {}, self.ignore_columns or ()
        for key, split, name in (
            ("train_dataset", "train", self.train_file),
            ("eval_dataset", "validation", self.eval_file),
        ):
            if name:
                data[key] = open_conversations(name, self.image_root, split, collator.processor, ignored, self.lenient)
            if name and self.checks:
                chosen = collator.max_length != getattr(self.arguments, "max_length", None)  # by the script itself
                data[key].check(name, collator, may_cut=self.may_cut or self.lenient or chosen)
        if self.checks:
            self._longest = max(records.longest for records in data.values())
            self.mode = max(modes := data["train_dataset"].modes, key=modes.__getitem__, default=self.mode)
            estimate = self._estimate(data["train_dataset"])
            if os.environ.get("RANK", "0") == "0":
                print(
                    preview(collator, data["train_dataset"], data.get("eval_dataset")), estimate, sep="\n", flush=True
                )
        return data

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
        """With its adapters, unless it is tuned in full."""
        model = type(self.outline).from_pretrained(self.model, dtype=self._dtype, **self._placement())
        if self.expand_experts:
            expand_experts(model)
        if self.full:
            return model
        from peft import LoraConfig, get_peft_model

        set_seed(seed)  # adapters start from random values
        config = LoraConfig(
            task_type="CAUSAL_LM",
            r=self.lora_rank,
            lora_alpha=self.lora_alpha or 2 * self.lora_rank,
            lora_dropout=self.lora_dropout,
            target_modules="all-linear",
            exclude_modules=self._left_alone(model),
        )
        return get_peft_model(model, prepare_lora(model, config, routed_experts=bool(self.lora_experts)))

    @property
    def outline(self) -> PreTrainedModel:
        """The model on the meta device."""
        return self._opened[0]

    @property
    def stored(self) -> Checkpoint:
        return self._opened[1]

    @cached_property
    def _opened(self) -> tuple[PreTrainedModel, Checkpoint]:
        if not self.full:
            require_peft()
        model, checkpoint = outline(self.model)
        return model if self._dtype == "auto" else model.to(getattr(torch, self._dtype)), checkpoint

    @property
    def _dtype(self) -> str:
        return self.dtype or ("float32" if self.full else "auto")  # 16-bit weights would round most updates away

    def _placement(self) -> dict[str, Any]:
        placement: dict[str, Any] = {"expert_offload": self.expert_offload, "expert_cache": self.expert_cache}
        if self.device_map is not None:
            is_plan = self.device_map.endswith(".json")
            placement["device_map"] = json.loads(Path(self.device_map).read_bytes()) if is_plan else self.device_map
        if (settings := self._distributed()) is not None:
            placement["distributed_config"] = settings
        elif self.device_map is None and (plan := self._plan()) is not None:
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

    def _plan(self) -> HostPlan | None:
        """For the longest record, on the devices as they are now. None on a CPU."""
        arguments, accelerator = self.arguments, torch.accelerator.current_accelerator(check_available=True)
        if accelerator is None or arguments.use_cpu:
            return None
        count = self.ranks if self.ranks > 1 else torch.accelerator.device_count()
        if (free := free_memory(torch.device(accelerator.type, torch.accelerator.current_device_index()))) is None:
            return None
        if self.ranks == 1:
            free = min(free_memory(torch.device(accelerator.type, index)) or free for index in range(count))
        adapted = expert_layers(self.lora_experts, self.outline, "--lora_experts")
        context = self._longest or getattr(arguments, "max_length", None) or 8192
        workload = Workload(
            self.outline,
            context,
            arguments.per_device_train_batch_size,
            0 if self.full else self.lora_rank,
            adapted,
            full=self.full,
        )
        cache = None if self.expert_cache is None else parse_size(self.expert_cache, "--expert_cache")
        return HostPlan(workload, count, free, int(USABLE * available_on_host()), cache, self._distributed())

    def _refuse_frozen_experts(self, plan: HostPlan) -> None:
        """A full run would train the experts that happen to fit the devices, and not the others."""
        floats = any(isinstance(module, Experts) and not module.spec.packed for module in self.outline.modules())
        if self.full and (floats or self.expand_experts) and plan.places and not self.expert_offload:
            raise ValueError(
                "The routed experts do not fit the devices, and offloaded ones cannot be trained. To leave them all as "
                "they are, give --expert_offload cpu, and no --expand_experts"
            )

    def _estimate(self, records: Conversations) -> str:
        arguments, groups = self.arguments, self.ranks // self.tp_size
        rows, passes = arguments.per_device_train_batch_size, arguments.gradient_accumulation_steps
        if arguments.dataloader_drop_last and len(records) < rows * groups:
            raise ValueError(f"--dataloader_drop_last would drop all {len(records)} records, which fill no batch")
        epoch = math.ceil(len(records) / (rows * passes * groups))
        steps = arguments.max_steps if arguments.max_steps > 0 else math.ceil(epoch * arguments.num_train_epochs)
        text = (
            f"{len(records):,} records of {records.tokens:,} tokens, the longest {records.longest:,}. {steps:,} steps"
        )
        if self.device_map is not None or self.tp_size != self.ranks or self.ep_size not in (1, self.ranks):
            return f"{text}."
        if (plan := self._plan()) is not None:
            self._refuse_frozen_experts(plan)
            hardware = profile_for(plan.devices)
            estimator, host = plan.estimator(hardware), f"at the rates of {HOST_NAMES[hardware.kind]} host"
        else:
            rates = replace(PROFILES["hopper"], device_bandwidth=2e10, device_flops=2e10 * torch.get_num_threads())
            estimator, host = Estimator(self.outline, rates, 0.0), "on this CPU"
        seconds = steps * passes * estimator.training(rows, math.ceil(records.tokens / len(records)))
        return f"{text}, which take roughly {timedelta(seconds=math.ceil(seconds))} {host}, after the load."

    def _left_alone(self, model: PreTrainedModel) -> str | None:
        """A pattern for the modules that get no adapter."""
        decoder = re.escape(next(name for name, module in model.named_modules() if module is model.get_decoder()))
        patterns = [] if self.lora_vision else [rf"(?!{decoder}\.).*"]
        if self.lora_experts not in (None, "all"):
            layers = "|".join(map(str, sorted(expert_layers(self.lora_experts, model, "--lora_experts"))))
            patterns.append(rf"{decoder}\.layers\.(?!(?:{layers})\.).*\.experts\..*")
        return "|".join(patterns) or None


def expert_layers(text: str | None, model: PreTrainedModel, name: str) -> set[int]:
    """From "all", or runs such as "5,80-92". `name` is the option's."""
    layers = enumerate(model.get_decoder().layers)
    sparse = {index for index, layer in layers if any(isinstance(module, Experts) for module in layer.modules())}
    if text is None or text == "all":
        return sparse if text else set()
    chosen: set[int] = set()
    for item in text.split(","):
        if not (match := re.fullmatch(r"(\d+)(?:-(\d+))?", item.strip())):
            raise ValueError(f'{name} is {text!r}; it must be "all", or layers such as "5,80-92"')
        first, last = int(match[1]), int(match[2] or match[1])
        if not first <= last < len(model.get_decoder().layers) or not (run := sparse & {*range(first, last + 1)}):
            raise ValueError(f"{name} has {item.strip()}, but the model has no such layers with routed experts")
        chosen |= run
    return chosen
