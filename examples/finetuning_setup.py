"""What finetune.py and finetune_trl.py share: their options, and how they load, adapt, train and save the model."""

import hashlib
import json
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    DistributedConfig,
    HfArgumentParser,
    set_seed,
)

import kimi_hf

try:
    from peft import LoraConfig, get_peft_model
except ModuleNotFoundError as error:
    sys.exit(f"Fine-tuning needs {error.name}: pip install 'kimi-hf[train]'")


RUN_RECORD = "run_settings.json"
# A checkpoint means something else under other values of these, or would override them unseen.
SAME_THROUGHOUT = (
    *("full", "expand_experts", "lora_rank", "lora_alpha", "lora_vision", "lora_experts", "thinking", "in_patch_limit"),
    *("per_device_train_batch_size", "gradient_accumulation_steps", "seed", "data_seed", "max_length", "packing"),
    *("learning_rate", "lr_scheduler_type", "weight_decay"),
)


def option(default: Any, text: str, **metadata: Any) -> Any:
    return field(default=default, metadata={"help": text, **metadata})


@dataclass
class Setup:
    model: str = field(metadata={"help": "a folder or a Hub name"})
    train_file: str = field(metadata={"help": "JSONL, a conversation to a line"})
    eval_file: str | None = option(None, "evaluated after each epoch, unless --eval_strategy says otherwise")
    image_root: str | None = option(None, "the folder that images must lie in. Default: that of the JSONL file")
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
    device_map: str | None = option(None, 'a file from `kimi-hf plan --train --json`, or such as "auto"')
    expert_offload: str | None = option(None, "where routed experts stay", choices=["cpu", "disk"])
    expert_cache: str | None = option(None, "for offloaded experts on each device, such as 8GiB")
    tp_size: int = option(1, "under torchrun: ranks that split each layer. The groups share the weights by FSDP2")
    ep_size: int = option(1, "under torchrun: ranks that share out the routed experts")

    def __post_init__(self) -> None:
        if self.full and (self.lora_vision or self.lora_experts):
            raise ValueError("--full takes no --lora_vision or --lora_experts")
        if self.expand_experts and not self.full:
            raise ValueError("--expand_experts needs --full")
        if self.expand_experts and (self.expert_offload or int(os.environ.get("WORLD_SIZE", 1)) > 1):
            raise ValueError("--expand_experts needs one process, and no offload. Convert the checkpoint instead")
        if self.lora_experts and not re.fullmatch(r"all|\d+(-\d+)?(,\d+(-\d+)?)*", self.lora_experts):
            raise ValueError('--lora_experts must be "all", or layers such as "5,80-92"')

    @property
    def chat_options(self) -> dict[str, Any]:
        return {"thinking": self.thinking} | ({"in_patch_limit": self.in_patch_limit} if self.in_patch_limit else {})

    def read_data(self, collator: kimi_hf.ConversationCollator) -> dict[str, list[Any]]:
        files = {"train_dataset": self.train_file, "eval_dataset": self.eval_file}
        root = self.image_root
        return {key: kimi_hf.read_conversations(path, collator, image_root=root) for key, path in files.items() if path}

    def load_model(self, seed: int) -> Any:
        # Dots3-Note's causal language model has no towers.
        sees = type(AutoConfig.from_pretrained(self.model)) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        auto_class = AutoModelForImageTextToText if sees else AutoModelForCausalLM
        dtype = self.dtype or ("float32" if self.full else "auto")  # 16-bit weights would round most updates away
        model = auto_class.from_pretrained(self.model, dtype=dtype, **self._placement())
        if self.expand_experts:
            kimi_hf.expand_experts(model)
        if self.full:
            return model
        set_seed(seed)  # adapters start from random values
        config = LoraConfig(
            task_type="CAUSAL_LM",
            r=self.lora_rank,
            lora_alpha=self.lora_alpha or 2 * self.lora_rank,
            lora_dropout=self.lora_dropout,
            target_modules="all-linear",
            exclude_modules=self._left_alone(model),
        )
        return get_peft_model(model, kimi_hf.prepare_lora(model, config, routed_experts=bool(self.lora_experts)))

    def _placement(self) -> dict[str, Any]:
        placement: dict[str, Any] = {"expert_offload": self.expert_offload, "expert_cache": self.expert_cache}
        if self.device_map is not None:
            is_plan = self.device_map.endswith(".json")
            placement["device_map"] = json.loads(Path(self.device_map).read_bytes()) if is_plan else self.device_map
        if (ranks := int(os.environ.get("WORLD_SIZE", 1))) * self.tp_size * self.ep_size > 1:
            if min(self.tp_size, self.ep_size) < 1 or ranks % self.tp_size or ranks % self.ep_size:
                raise ValueError(f"--tp_size and --ep_size must divide the {ranks} process(es) that torchrun started")
            sizes = {"fsdp_size": ranks // self.tp_size, "tp_size": self.tp_size, "ep_size": self.ep_size}
            placement["distributed_config"] = DistributedConfig(**sizes)
        return placement

    def _left_alone(self, model: Any) -> str | None:
        """A pattern for the modules that get no adapter."""
        decoder = re.escape(next(name for name, module in model.named_modules() if module is model.get_decoder()))
        patterns = [] if self.lora_vision else [rf"(?!{decoder}\.).*"]
        if self.lora_experts not in (None, "all"):
            runs = [[int(end) for end in run.split("-")] for run in str(self.lora_experts).split(",")]
            if any(not run[0] <= run[-1] < len(model.get_decoder().layers) for run in runs):
                raise ValueError(f"--lora_experts is {self.lora_experts}, but the model has no such layers")
            layers = "|".join(str(layer) for run in runs for layer in range(run[0], run[-1] + 1))
            patterns.append(rf"{decoder}\.layers\.(?!(?:{layers})\.).*\.experts\..*")
        return "|".join(patterns) or None


def check_resuming(setup: Setup, arguments: Any) -> dict[str, Any]:
    """Raises if the folder holds another run. Returns this run's record."""
    given = vars(arguments) | vars(setup) | {"lora_alpha": setup.lora_alpha or 2 * setup.lora_rank}
    record = {name: str(getattr(given[name], "value", given[name])) for name in SAME_THROUGHOUT if name in given}
    with open(setup.train_file, "rb") as data:
        record["train_file"] = hashlib.file_digest(data, "sha256").hexdigest()
    record["nproc-per-node"] = os.environ.get("WORLD_SIZE", "1")

    resumed = arguments.resume_from_checkpoint
    for folder in (Path(arguments.output_dir), *([Path(resumed).parent] if isinstance(resumed, str) else [])):
        if not any(folder.glob("trainer_state.json")) and not any(folder.glob("checkpoint-*/trainer_state.json")):
            continue
        saved = json.loads((folder / RUN_RECORD).read_bytes()) if (folder / RUN_RECORD).is_file() else {}
        if not saved and not resumed and _is_finished(folder, arguments):
            raise ValueError(f"{folder} holds a finished run, with no record of its data. Name another --output_dir")
        if changed := [f"--{name}" for name in saved if saved[name] != record.get(name, saved[name])]:
            raise ValueError(f"{folder} holds a run with another {', '.join(changed)}. Name another --output_dir")
    return record


def _is_finished(folder: Path, arguments: Any) -> bool:
    """Whether its run has ended, and this one is no longer."""
    if not (folder / "trainer_state.json").is_file():
        return False
    state = json.loads((folder / "trainer_state.json").read_bytes())
    if arguments.max_steps > 0:
        return arguments.max_steps <= state["global_step"]
    return arguments.num_train_epochs <= state["epoch"]


def run(make_trainer: Callable[[Setup, Any], Any], arguments_class: type, argv: list[str] | None = None) -> Any:
    """Trains, from the last checkpoint in --output_dir if there is one, and saves the result there."""
    parser = HfArgumentParser((Setup, arguments_class), description=make_trainer.__doc__)
    parser.set_defaults(
        activation_checkpointing=True,
        per_device_train_batch_size=1,
        per_device_eval_batch_size=1,
        logging_steps=10,
        save_steps=100,
        save_total_limit=2,
        max_length=8192,  # as `kimi-hf plan` assumes
        use_cpu=not torch.accelerator.is_available(),
        bf16=torch.accelerator.is_available(),
    )
    given = parser.parse_args(argv)
    parser.set_defaults(learning_rate=1e-5 if given.full else 1e-4, eval_strategy="epoch" if given.eval_file else "no")
    try:
        setup, arguments = parser.parse_args_into_dataclasses(argv)
        record = check_resuming(setup, arguments)
        trainer = make_trainer(setup, arguments)
    except (ValueError, OSError) as error:
        sys.exit(str(error))

    checkpoint = arguments.resume_from_checkpoint or trainer.last_checkpoint()
    if trainer.is_world_process_zero():
        Path(arguments.output_dir).mkdir(parents=True, exist_ok=True)
        Path(arguments.output_dir, RUN_RECORD).write_text(json.dumps(record, indent=1) + "\n")
        trained = sum(weight.numel() for weight in trainer.model.parameters() if weight.requires_grad)
        print(f"Training {trained:,} parameters, from {checkpoint or 'the start'}.", flush=True)
    trainer.train(checkpoint)
    trainer.save_model()
    trainer.save_state()
    if dist.is_initialized():
        dist.destroy_process_group()
    return trainer
