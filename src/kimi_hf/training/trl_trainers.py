"""TRL's trainers on data that kimi-hf has read and checked, and the methods `dpo` and `kto`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from datasets import Dataset
from transformers import AutoProcessor
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME
from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer

from ..checkpoint.files import read_headers
from ..upstream.methods import PreferenceTraining, Stock
from .collator import ConversationCollator
from .command_options import CommandOptions, Method
from .preferences import LabelCollator, PairCollator
from .setup import FinetuningSetup
from .trainer import TrainerMixin

# The command loads the model and encodes the data itself, and has no second model. These are prefixes.
_NOT_TAKEN = (
    *("full", "model_init_kwargs", "trust_remote_code", "sync_ref_model", "ref_model_", "precompute_ref_"),
    *("dataset_num_proc", "truncation_mode", "padding_free", "pad_to", "label_smoothing_factor", "router_aux_"),
    *("remove_unused_columns", "use_vllm", "vllm_", "use_transformers_", "transformers_continuous_"),
    *("cache_implementation", "chat_template_kwargs", "max_tool_calling_", "ds3_", "log_multimodal"),
    "cast_lm_head_",
)
# TRL checks these only at the first step. Their help lists the values.
_CHOICES = ("loss_type", "scale_rewards", "importance_sampling_level", "multi_objective_aggregation")
# A step divides by each of these.
_DIVISORS = ("discopop_tau", "sapo_temperature_neg", "sapo_temperature_pos")
# What may choose the best checkpoint. Trainer looks for it only after the first evaluation.
_OF_BOTH = ("loss", "rewards/chosen", "rewards/rejected", "rewards/margins", "logps/chosen", "logps/rejected")
METRICS = {"dpo": (*_OF_BOTH, "rewards/accuracies", "mean_token_accuracy"), "kto": _OF_BOTH}


def trl_defaults(config: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """Refuses the options that would have no effect, and a value that TRL would refuse only at the first step."""
    if unused := [name for name, value in given.items() if name.startswith(_NOT_TAKEN) and value is not False]:
        raise ValueError(f"--method {given['method']} takes no --{unused[0]}")
    for field in (field for field in fields(config) if field.name in _CHOICES):
        default = [field.default] if isinstance(field.default, str) else []  # which TRL 1.20's help misquotes
        listed = dict.fromkeys([*default, *re.findall(r"'(\w+)'", field.metadata["help"])])
        for name in [names] if isinstance(names := given.get(field.name, []), str) else names:
            if name not in listed:
                raise ValueError(f"TRL has no --{field.name} {name} for this method, only {', '.join(listed)}")
    if name := next((name for name in _DIVISORS if given.get(name, 1) <= 0), ""):
        raise ValueError(f"--{name} must be above 0")
    if config is not DPOConfig and given.get("last_turn_only"):
        raise ValueError(f"--method {given['method']} takes no --last_turn_only: it always trains on the last turn")
    return {"learning_rate": 1e-5, "remove_unused_columns": False, "pad_to_multiple_of": None}


def refuse_adapted_head(setup: FinetuningSetup) -> None:
    """TRL reads the head's weight itself, and refuses such an adapter once it has the model."""
    keys = read_headers(setup._adapter_file(ADAPTER_SAFE_WEIGHTS_NAME)) if setup.adapter else ()
    if any(".lm_head.lora_" in key for key in keys):
        raise ValueError(f"--adapter {setup.adapter} adapts `lm_head`, which only --method sft can train")


class OnCheckedData(TrainerMixin):
    """Goes before one of TRL's trainers. The reference is the model with a new adapter off, or the saved adapter."""

    train_dataset: Any
    eval_dataset: Any

    def __init__(self, setup: FinetuningSetup, arguments: Any, data: Mapping[str, Any], **parts: Any) -> None:
        model, config = setup._load(arguments.seed)
        # TRL takes only a table, which it would encode in its own way.
        tables = dict.fromkeys(data, Dataset.from_list([{"prompt": [{"role": "user", "content": "?"}]}]))
        super().__init__(model, args=arguments, peft_config=config, **tables, **parts)
        self.train_dataset, self.eval_dataset = data["train_dataset"], data.get("eval_dataset")
        # TRL has added a frozen copy of a saved adapter. A resumed run makes that again.
        self.model.save_pretrained = partial(self.model.save_pretrained, selected_adapters=["default"])

    @PreferenceTraining.send_telemetry
    def _report_nothing_to_the_hub(self, _: Stock) -> None:
        pass


class _OnPreferences(OnCheckedData):
    def __init__(self, setup: FinetuningSetup, arguments: Any, collator: Any, data: Mapping[str, Any]) -> None:
        super().__init__(setup, arguments, data, data_collator=collator, processing_class=collator.processor)

    @PreferenceTraining.prepare_data
    def _leave_as_it_is(self, _: Stock, dataset: Any, *__: Any) -> Any:
        return dataset


class _PairTrainer(_OnPreferences, DPOTrainer):
    pass


class _LabelTrainer(_OnPreferences, KTOTrainer):
    def __init__(self, setup: FinetuningSetup, arguments: Any, collator: Any, data: Mapping[str, Any]) -> None:
        # For its KL term TRL asks for a fixed order and batch size. The collator mismatches answers in any batch.
        loss, arguments.loss_type = arguments.loss_type, "apo_zero_unpaired"
        super().__init__(setup, arguments, collator, data)
        self.loss_type = arguments.loss_type = loss
        self.calculate_KL = loss == "kto"


@dataclass
class PairArguments(CommandOptions, DPOConfig):
    pass


@dataclass
class LabelArguments(CommandOptions, KTOConfig):
    pass


def _collator(kind: type[ConversationCollator], setup: FinetuningSetup, arguments: Any) -> ConversationCollator:
    refuse_adapted_head(setup)
    return kind(AutoProcessor.from_pretrained(setup.model), max_length=arguments.max_length, **setup.chat_options)


def _check_preference_options(given: Mapping[str, Any], metrics: Sequence[str]) -> None:
    if given.get("beta", 1) <= 0:
        raise ValueError("--beta must be above 0, since it scales all that is learnt")
    if given.get("metric_for_best_model", "loss").removeprefix("eval_") not in metrics:
        raise ValueError(f"--metric_for_best_model must be one of {', '.join(metrics)}")


def _dpo_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    """Refuses also the combinations that TRL would refuse only once it has the model."""
    _check_preference_options(given, METRICS["dpo"])
    defaults, losses = trl_defaults(DPOConfig, given), {*given.get("loss_type", ["sigmoid"])}
    if (divergence := given.get("f_divergence_type", "reverse_kl")) != "reverse_kl":
        text = next(field.metadata["help"] for field in fields(DPOConfig) if field.name == "f_divergence_type")
        if divergence not in (known := re.findall(r"`(\w+)`", text)):
            raise ValueError(f"TRL has no --f_divergence_type {divergence}, only {', '.join(known)}")
        if others := losses - {*re.findall(r"'(\w+)'", text)}:
            raise ValueError(f"--loss_type {min(others)} takes no --f_divergence_type {divergence}")
    smoothing = given.get("label_smoothing", 0)
    if "exo_pair" in losses and smoothing <= 0:
        raise ValueError("--loss_type exo_pair needs a --label_smoothing above 0, such as 1e-3")
    if "udpo" in losses and not 0 <= smoothing < 0.5:
        raise ValueError("--loss_type udpo needs a --label_smoothing of 0 or more, and below 0.5")
    if given.get("use_weighting") and (sorting := losses & {"aot", "aot_unpaired"}):
        raise ValueError(f"--loss_type {min(sorting)} takes no --use_weighting")
    return defaults


def _kto_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    _check_preference_options(given, METRICS["kto"])
    sizes = dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size"), 2)
    if given.get("loss_type", "kto") == "kto" and (single := [name for name in sizes if given.get(name) == 1]):
        raise ValueError(f"--method kto compares the answers of a batch, so --{single[0]} must be 2 or more")
    return trl_defaults(KTOConfig, given) | sizes | {"train_sampling_strategy": "random"}


DPO = Method(PairArguments, partial(_collator, PairCollator), _PairTrainer, _dpo_defaults)
KTO = Method(LabelArguments, partial(_collator, LabelCollator), _LabelTrainer, _kto_defaults)
