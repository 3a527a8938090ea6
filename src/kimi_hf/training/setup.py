"""What a fine-tuning run is given, and how it reads its data and loads, places and adapts its model."""

import json
import math
import os
import re
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import set_seed
from transformers import DistributedConfig, PreTrainedModel

from ..checkpoint.pretrained import empty_model
from ..experts.memory_budget import USABLE, free_memory
from ..experts.routed_experts import Experts
from ..layers.loss import IGNORED
from ..parallel.device_maps import parse_size
from ..parallel.distribution import all_at_once, check_settings
from ..parallel.estimates import Estimator, Hardware, HostPlan
from ..parallel.memory import Workload, available_on_host
from .adapters import prepare_lora, require_peft
from .collator import ConversationCollator
from .data import Conversations, open_conversations, read_conversations
from .expansion import expand_experts

_SHOWN = 3000  # characters of a record
TERMINAL_CODES = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f]")  # a terminal would obey them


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
    thinking: bool = option(True, "False for data without reasoning")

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

    def __post_init__(self) -> None:
        self.arguments: Any = None  # the trainer's
        self.ranks, self.checks = int(os.environ.get("WORLD_SIZE", 1)), True
        self._longest: int | None = None  # record, in tokens
        if self.full and (self.lora_vision or self.lora_experts):
            raise ValueError("--full takes no --lora_vision or --lora_experts")
        if self.expand_experts and not self.full:
            raise ValueError("--expand_experts needs --full")
        if self.expand_experts and (self.expert_offload or self.ranks > 1):
            raise ValueError("--expand_experts needs one process, and no offload. Convert the checkpoint instead")
        if self.lora_rank < 1:
            raise ValueError("--lora_rank must be positive")

    @property
    def chat_options(self) -> dict[str, Any]:
        return {"thinking": self.thinking} | ({"in_patch_limit": self.in_patch_limit} if self.in_patch_limit else {})

    def read_data(self, collator: ConversationCollator) -> dict[str, Conversations]:
        """`train_dataset` and any `eval_dataset`. It shows the first record, and estimates the run's time."""
        self._left_alone(self._outline)  # mistakes in the options come first
        self._distributed()
        data, root = {}, self.image_root
        for key, split, name in (
            ("train_dataset", "train", self.train_file),
            ("eval_dataset", "validation", self.eval_file),
        ):
            if name and self.checks:
                data[key] = read_conversations(name, collator, image_root=root, split=split)
            elif name:
                data[key] = open_conversations(name, root, split)
        if self.checks:
            self._longest = max(records.longest for records in data.values())
        if self.checks and os.environ.get("RANK", "0") == "0":
            first = data["train_dataset"][0]
            print(f"{first.source}, with the part that is trained on in ⟦ ⟧:\n\n{_marked(collator, first)}\n")
            print(self._estimate(data["train_dataset"]), flush=True)
        return data

    def load_model(self, seed: int) -> Any:
        """With its adapters, unless it is tuned in full."""
        model = type(self._outline).from_pretrained(self.model, dtype=self._dtype, **self._placement())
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

    @cached_property
    def _outline(self) -> PreTrainedModel:
        if not self.full:
            require_peft()
        model = empty_model(self.model)
        return model if self._dtype == "auto" else model.to(getattr(torch, self._dtype))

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
        if self.ranks * self.tp_size * self.ep_size == 1:
            return None
        if min(self.tp_size, self.ep_size) < 1 or self.ranks % self.tp_size or self.ranks % self.ep_size:
            raise ValueError(f"--tp_size and --ep_size must divide the {self.ranks} process(es) that were started")
        settings = DistributedConfig(fsdp_size=self.ranks // self.tp_size, tp_size=self.tp_size, ep_size=self.ep_size)
        if self.ep_size == self.tp_size == self.ranks:
            settings.tp_plan = all_at_once(self._outline, self.ranks).tp_plan
        check_settings(self._outline, settings)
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
        adapted = expert_layers(self.lora_experts, self._outline, "--lora_experts")
        context = self._longest or getattr(arguments, "max_length", None) or 8192
        workload = Workload(
            self._outline,
            context,
            arguments.per_device_train_batch_size,
            0 if self.full else self.lora_rank,
            adapted,
            full=self.full,
        )
        cache = None if self.expert_cache is None else parse_size(self.expert_cache, "--expert_cache")
        return HostPlan(workload, count, free, int(USABLE * available_on_host()), cache, parallel=self.ranks > 1)

    def _estimate(self, records: Conversations) -> str:
        arguments, groups = self.arguments, self.ranks // self.tp_size
        rows, passes = arguments.per_device_train_batch_size, arguments.gradient_accumulation_steps
        epoch = math.ceil(len(records) / (rows * passes * groups))
        steps = arguments.max_steps if arguments.max_steps > 0 else math.ceil(epoch * arguments.num_train_epochs)
        text = (
            f"{len(records):,} records of {records.tokens:,} tokens, the longest {records.longest:,}. {steps:,} steps"
        )
        if self.device_map is not None or (self.ranks > 1 and not self.tp_size == self.ep_size == self.ranks):
            return f"{text}."
        if (plan := self._plan()) is not None:
            estimator, host = plan.estimator(Hardware()), "at an Ascend 910B's rates"
        else:
            rates = Hardware(device_bandwidth=2e10, device_flops=2e10 * torch.get_num_threads())
            estimator, host = Estimator(self._outline, rates, 0.0), "on this CPU"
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


def _marked(collator: ConversationCollator, record: Any) -> str:
    """As the model will see it."""
    batch, tokenizer, text = collator([record]), getattr(collator.processor, "tokenizer", collator.processor), ""
    for learnt, run in groupby(
        zip(*(batch[key][0].tolist() for key in ("input_ids", "labels")), strict=True), lambda x: x[1] != IGNORED
    ):
        part = tokenizer.decode([token for token, _ in run])
        text += f"⟦{part}⟧" if learnt else part
    text = re.sub(r"(<\|\w+\|>)\1+", lambda match: f"{match[1]}×{len(match[0]) // len(match[1])}", text)
    text = text if len(text) <= _SHOWN else f"{text[: _SHOWN // 2]} … {text[-_SHOWN // 2 :]}"
    return TERMINAL_CODES.sub(lambda match: repr(match[0])[1:-1], text)
