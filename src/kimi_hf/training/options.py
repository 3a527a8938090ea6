"""Reads a run's options. Each is honoured or refused, and whatever Trainer would trip over is found before the load."""

import argparse
import copy
import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import yaml
from accelerate.utils import GradientAccumulationPlugin, TorchDynamoPlugin
from huggingface_hub import get_token
from torch.utils.checkpoint import checkpoint
from transformers import HfArgumentParser, PreTrainedModel

from ..checkpoint.json_files import read_json_object
from .adapter_options import LORA_OPTIONS
from .option_names import refuse_unknown_options
from .setup import FinetuningSetup
from .tables import unique_keys

# Whoever repeats one of these means both values, and argparse would keep the last.
_ONCE = (
    *("train_file", "train_weights", "eval_file", "image_root", "report_to"),
    *("adapter", "lora_experts", "lora_targets", "reward_funcs", "config"),
)
_POSITIVE = (
    *("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"),
    *("eval_accumulation_steps", "dataloader_prefetch_factor"),
)
_EARLY_STOPPING_STEPS = 20  # between evaluations


def with_file_options(argv: Sequence[str]) -> list[str]:
    """A YAML or JSON file, first or after --config, stands for its options. Those on the command line win."""
    argv, words = [x for word in argv for x in (word.split("=", 1) if word.startswith("--config=") else [word])], []
    named = [match[1].replace("-", "_") for word in argv if (match := re.match(r"--([\w-]+)(=|$)", word))]
    if twice := [name for name in _ONCE if named.count(name) > 1]:
        hint = " Name all files after one --train_file" if twice[0] == "train_file" else ""
        hint = " To read several files, put them in a folder, and name that" if twice[0] == "eval_file" else hint
        raise ValueError(f"--{twice[0]} is given twice.{hint}")
    if "--config" in argv[:-1]:
        file = argv.pop(at := argv.index("--config") + 1)
        del argv[at - 1]
    elif argv and not argv[0].startswith("-"):
        file = argv.pop(0)
    else:
        return argv
    for name, value in _read_options(file).items():
        if value is False and str(name).endswith("_strategy"):  # YAML reads `no` so
            value = "no"
        if isinstance(value, list):
            words += [f"--{name}", *map(_as_word, value)] if value else []
        elif value is not None:
            words.append(f"--{name}={_as_word(value)}")
    return words + argv


def _as_word(value: Any) -> str:
    """On the command line, the shell expands a path's `~`."""
    return json.dumps(value) if isinstance(value, dict) else os.path.expanduser(str(value))


def _read_options(file: str) -> dict[str, Any]:
    data = Path(file).read_bytes()
    try:
        if file.lower().endswith(".json"):
            options = json.loads(data, object_pairs_hook=unique_keys)
        elif isinstance(options := yaml.safe_load(data), dict):
            pairs = getattr(yaml.compose(data, yaml.SafeLoader), "value", ())
            unique_keys([(key.value, yaml.serialize(value)) for key, value in pairs])
    except (ValueError, yaml.YAMLError) as error:
        raise ValueError(f"{file} cannot be read: {' '.join(str(error).split())}") from None
    if not isinstance(options, dict):
        raise ValueError(f"{file} must map options to their values, as in `model: /models/Kimi-K3`")
    return options


def parser_for(arguments_class: type, argv: Sequence[str], description: str | None, **options: Any) -> HfArgumentParser:
    """Returns a parser whose defaults suit the options that `argv` gives."""
    parser = HfArgumentParser(
        (FinetuningSetup, arguments_class), description=description, allow_abbrev=False, **options
    )
    parser.add_argument("--no_thinking", "--no-thinking", dest="thinking", action="store_false", default=None)
    parser.add_argument("--help_all", "--help-all", action="help", help="list every option")
    refuse_unknown_options(parser, argv)
    given = given_options(parser, argv)
    for name in ("full", "adapter"):
        if given.get(name) and (unused := [option for option in LORA_OPTIONS if option in given]):
            raise ValueError(f"--{name} takes no --{unused[0]}")
    parser.set_defaults(**(implied := _for_early_stopping(given)))
    given = implied | given
    on_accelerator = torch.accelerator.is_available()
    parser.set_defaults(
        activation_checkpointing=given.get("gradient_checkpointing", True),  # its former name
        per_device_train_batch_size=1,
        per_device_eval_batch_size=1,
        learning_rate=1e-5 if given.get("full") else 1e-4,
        eval_strategy=_eval_strategy(given),
        logging_steps=10,
        save_steps=given.get("save_steps", 100),
        save_total_limit=2,
        use_cpu=not on_accelerator,
        bf16=on_accelerator and not given.get("fp16"),
        **{"max_length": 8192} if hasattr(arguments_class, "max_length") else {},  # as `kimi-hf plan` assumes
    )
    return parser


def given_options(parser: argparse.ArgumentParser, argv: Sequence[str]) -> dict[str, Any]:
    """Returns the options that `argv` sets, without the defaults."""
    unset = argparse.Namespace(**dict.fromkeys(vars(parser.parse_args(argv))))
    return {name: value for name, value in vars(parser.parse_args(argv, unset)).items() if value is not None}


def _for_early_stopping(given: dict[str, Any]) -> dict[str, Any]:
    """The best weights are kept in a checkpoint, so each evaluation has one."""
    if "early_stopping_patience" not in given:
        return {}
    if not given.keys() & {"eval_file", "eval_share"}:
        raise ValueError("--early_stopping_patience needs an --eval_file or an --eval_share")
    if "epoch" in (given.get("eval_strategy"), given.get("save_strategy")):
        implied: dict[str, Any] = {"eval_strategy": "epoch", "save_strategy": "epoch"}
    else:
        steps = given.get("eval_steps", given.get("save_steps", _EARLY_STOPPING_STEPS))
        implied = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": steps, "save_steps": steps}
    for name, value in (implied := implied | {"load_best_model_at_end": True}).items():
        if given.get(name, value) != value:
            raise ValueError(f"--early_stopping_patience saves at each evaluation, so it needs --{name} {value}")
    return implied


def _eval_strategy(given: dict[str, Any]) -> str:
    """Trainer itself reads neither the `do_` options, nor a number of steps without its strategy."""
    if given.get("do_train") is False or given.get("do_predict"):
        raise ValueError("This command trains: it takes no --do_train False or --do_predict. `kimi-hf eval` evaluates")
    for name in ("eval", "save", "logging"):
        if f"{name}_steps" in given and (other := given.get(f"{name}_strategy", "no")) not in ("steps", "no"):
            raise ValueError(f"--{name}_steps has no effect with --{name}_strategy {other}")
    has_data = bool(given.keys() & {"eval_file", "eval_share"})
    wanted = "steps" if given.get("eval_steps") else "epoch" if given.get("do_eval") or has_data else "no"
    strategy = given.get("eval_strategy", "no" if given.get("do_eval") is False else wanted)
    needing = [f"--{name}" for name in ("do_eval", "load_best_model_at_end") if given.get(name)]
    needing += [
        f"--{name} {given[name]}"
        for name in ("save_strategy", "lr_scheduler_type")
        if given.get(name) in ("best", "reduce_lr_on_plateau", "greedy")
    ]
    if not has_data and (needing or strategy != "no" or given.get("eval_on_start")):
        asks = f", and {needing[0]} asks for it" if needing else ""
        raise ValueError(f"Evaluation needs an --eval_file or an --eval_share{asks}")
    if "eval_share" in given and strategy == "no" and not given.get("eval_on_start"):
        raise ValueError("--eval_share would keep records out of training, and evaluation is off")
    if needing and strategy == "no":
        raise ValueError(f"{needing[0]} needs an --eval_strategy")
    if given.get("do_eval") is False and strategy != "no":
        raise ValueError(f"--do_eval False contradicts --eval_strategy {strategy}")
    return strategy


def check_arguments(arguments: Any) -> None:
    """`arguments` are a trainer's, or a namespace with the same names."""
    from transformers.integrations import get_reporting_integration_callbacks

    for name in _POSITIVE:
        if (value := getattr(arguments, name)) is not None and value < 1:
            raise ValueError(f"--{name} must be positive")
    for name in ("dataloader_num_workers", "weight_decay"):
        if getattr(arguments, name) < 0:
            raise ValueError(f"--{name} must be 0 or more")
    for name, most in (("seed", 2**32 - 1), ("data_seed", 2**32 - 1), ("label_smoothing_factor", 1)):
        if not 0 <= (getattr(arguments, name) or 0) <= most:
            raise ValueError(f"--{name} must be from 0 to {most}")
    if arguments.max_steps == 0 or (arguments.max_steps < 0 and arguments.num_train_epochs <= 0):
        raise ValueError("--max_steps or --num_train_epochs must be positive")
    if arguments.save_strategy == "best" and not (arguments.metric_for_best_model or arguments.load_best_model_at_end):
        raise ValueError("--save_strategy best needs --metric_for_best_model loss")
    for name in ("dataloader_persistent_workers", "dataloader_multiprocessing_context"):
        if getattr(arguments, name) and not arguments.dataloader_num_workers:
            raise ValueError(f"--{name} needs --dataloader_num_workers")
    if arguments.enable_jit_checkpoint:  # its handler would replace the one by which the ranks stop together
        raise ValueError("--enable_jit_checkpoint does not apply: SIGTERM writes a checkpoint without it")
    if "underflow_overflow" in str(arguments.debug).lower():
        raise ValueError("--debug underflow_overflow does not apply: it hooks each matrix, and the experts are fused")
    if arguments.use_liger_kernel:
        raise ValueError("--use_liger_kernel does not apply: these models have kernels of their own")
    if getattr(arguments, "activation_offloading", False) and arguments.use_cpu:
        raise ValueError("--activation_offloading needs an accelerator, from which it moves activations to the host")
    if arguments.fsdp and "WORLD_SIZE" not in os.environ:
        raise ValueError("--fsdp needs torchrun. With --devices, leave it out: the layout is chosen for you")
    if arguments.push_to_hub and not (arguments.hub_token or get_token()):
        raise ValueError("--push_to_hub needs a token: run `hf auth login`")
    try:
        for callback in get_reporting_integration_callbacks(arguments.report_to):
            callback()  # which looks for its package, and starts nothing
    except (ImportError, RuntimeError, ValueError) as error:
        raise ValueError(f"--report_to: {error}") from None
    _try_checkpointing(arguments)
    _try_accumulation(arguments)
    _try_compiler(arguments)


def json_option(name: str, value: Any) -> dict[str, Any]:
    """Gives a copy of an option's JSON object, which is text until a trainer's arguments have read it."""
    with suppress(ValueError):
        value = json.loads(value) if isinstance(value, str) else value
    if not isinstance(value, dict | None):
        raise ValueError(f"--{name} must be a JSON object, not {value}")
    return dict(value or {})


def accelerator_settings(arguments: Any) -> dict[str, Any]:
    """--accelerator_config may also be a file."""
    if isinstance(given := arguments.accelerator_config, str) and not given.startswith("{"):
        return read_json_object(Path(given))
    return given.to_dict() if hasattr(given, "to_dict") else json_option("accelerator_config", given)


def _try_checkpointing(arguments: Any) -> None:
    for name in ("gradient_checkpointing_kwargs", "activation_checkpointing_kwargs"):
        options = json_option(name, getattr(arguments, name))
        if not isinstance(every := options.pop("every_n_layers", 1), int) or every < 1:
            raise ValueError(f"--{name}: `every_n_layers` must be positive")
        options.pop("offload", None)
        if options:
            try:
                checkpoint(lambda x: x * x, torch.zeros(1, requires_grad=True), **options)
            except (TypeError, ValueError) as error:
                raise ValueError(f"--{name}: {error}") from None


def _try_accumulation(arguments: Any) -> None:
    options = accelerator_settings(arguments).get("gradient_accumulation_kwargs") or {}
    try:
        GradientAccumulationPlugin(**options)
    except TypeError as error:
        raise ValueError(f"--accelerator_config: {error}") from None


def refuse_hidden_batching(arguments: Any, ranks: int) -> None:
    """Refuses the sizes of a step that neither its plan nor the run's record would see."""
    settings = accelerator_settings(arguments)
    if "num_steps" in (settings.get("gradient_accumulation_kwargs") or {}):
        raise ValueError("--accelerator_config takes no `num_steps`. Give --gradient_accumulation_steps")
    if ranks > 1 and settings.get("split_batches"):
        raise ValueError("--accelerator_config takes no `split_batches`: batches are planned for each rank")


def _try_compiler(arguments: Any) -> None:
    backend, mode = arguments.torch_compile_backend, arguments.torch_compile_mode
    if backend or mode:
        try:
            if options := TorchDynamoPlugin(backend=backend or "inductor", mode=mode).to_kwargs():
                torch.compile(lambda: None, **options)  # which compiles nothing until it is called
        except (RuntimeError, ValueError) as error:
            raise ValueError(f"--torch_compile_backend and --torch_compile_mode: {error}") from None


def trial_optimizer(arguments: Any, outline: PreTrainedModel) -> torch.optim.Optimizer | None:
    """Builds the run's optimiser and schedule on one number. Returns None if it needs the model's weights."""
    from transformers import Trainer, get_scheduler
    from transformers.training_args import OptimizerNames

    (arguments := copy.copy(arguments)).optim = OptimizerNames(arguments.optim)
    try:
        kind, options = Trainer.get_optimizer_cls_and_kwargs(arguments, outline)
        if options.keys() & {"params", "model", "optimizer_dict"} or not isinstance(kind, type):
            return None
        optimizer = kind([torch.zeros(1, 1, requires_grad=True)], **options)
    except (ImportError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"--optim {arguments.optim.value}: {error}") from None
    try:
        extras = json.loads(text) if isinstance(text := arguments.lr_scheduler_kwargs, str) else text
        get_scheduler(arguments.lr_scheduler_type, optimizer, 0, 10**9, extras)
    except (TypeError, ValueError) as error:
        raise ValueError(f"--lr_scheduler_type and --lr_scheduler_kwargs: {error}") from None
    return optimizer
