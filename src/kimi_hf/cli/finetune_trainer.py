"""The trainer of `kimi-hf finetune`, and the start of its ranks."""

import importlib.util
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch.distributed as dist
from transformers import AutoProcessor, Trainer, TrainingArguments

from ..parallel.launcher import check_device_count, run_on_ranks
from ..parallel.layout_choice import Purpose
from ..training.collator import ConversationCollator
from ..training.command_options import CommandOptions, Method, named_method
from ..training.data_options import option
from ..training.options import accelerator_settings, given_options, parser_for
from ..training.run import opened, prepared, train
from ..training.run_folder import find_checkpoint, saved_layout
from ..training.setup import FinetuningSetup
from ..training.step_plan import StepPlan
from ..training.trainer import TrainerMixin
from .layout import EmptyModel, layout_for

_USAGE = "%(prog)s [FILE] --model MODEL --train_file DATA --output_dir DIR [options]"
_LAYOUT = ("tp_size", "ep_size", "sequence_parallel")


@dataclass
class Arguments(CommandOptions, TrainingArguments):
    max_length: int | None = option(None, "in tokens. If it is given, a longer conversation loses its end")
    padding_free: bool = option(False, "with a batch size: join a batch's conversations into one row")


class Tuner(TrainerMixin, Trainer):
    pass


def _collator(setup: FinetuningSetup, arguments: Any) -> ConversationCollator:
    options = {"max_length": arguments.max_length, "padding_free": arguments.padding_free, **setup.chat_options}
    options["skip_logits"] = not arguments.label_smoothing_factor  # Trainer smooths the logits itself
    return ConversationCollator(AutoProcessor.from_pretrained(setup.model), **options)


def _trainer(setup: FinetuningSetup, arguments: Any, collator: Any, data: dict[str, Any]) -> Tuner:
    model = setup.load_model(arguments.seed)
    return Tuner(model, arguments, data_collator=collator, processing_class=collator.processor, **data)


def _method(name: str) -> Method:
    if name == "sft":
        return Method(Arguments, _collator, _trainer)
    if importlib.util.find_spec("trl") is None:
        raise ValueError(f"--method {name} needs TRL: pip install 'kimi-hf[train]'")
    if name == "grpo":  # these take seconds to import
        from ..training.grpo import GRPO

        return GRPO
    from ..training.trl_trainers import DPO, KTO

    return DPO if name == "dpo" else KTO


def _parser(argv: list[str], description: str | None = None) -> Any:
    """The options are those of the method that `argv` names."""
    method = _method(named_method(argv))
    parser = parser_for(method.arguments, argv, description, prog="kimi-hf finetune", usage=_USAGE)
    parser.set_defaults(**method.defaults(given_options(parser, argv)))
    return parser


def _read_data(setup: FinetuningSetup, arguments: Any) -> tuple[Any, dict[str, Any]]:
    collator = _method(arguments.method).collator(setup, arguments)
    return collator, setup.read_data(collator, fill_batches=True)


def make_trainer(setup: FinetuningSetup, arguments: Any) -> Any:
    """The data comes before the model, which is slow to load."""
    return _method(arguments.method).trainer(setup, arguments, *_read_data(setup, arguments))


def start(argv: list[str], description: str) -> None:
    arguments = (parser := _parser(argv, description)).parse_args(argv)
    if arguments.output_dir is None:
        raise ValueError("--output_dir is required")
    if arguments.method == "sft" and arguments.metric_for_best_model not in (None, "loss", "eval_loss"):
        raise ValueError("--metric_for_best_model must be loss, the only metric of this method")
    if arguments.label_names not in (None, ["labels"]):
        raise ValueError("--label_names does not apply: this command makes the labels itself")
    if arguments.devices is None and not arguments.dry_run:
        return _train(argv)

    # What can be wrong is found once, before the ranks start.
    given, empty = given_options(parser, argv), EmptyModel(arguments.model)
    if arguments.devices is not None:
        check_device_count(arguments.devices)
        if arguments.device_map is not None:
            raise ValueError("--devices takes no --device_map")
        _refuse_pickles(arguments)
        if not {"tp_size", "ep_size"} & given.keys():
            argv += [f"--{name}={size}" for name, size in _layout(arguments, empty).items()]
    if arguments.dry_run:  # a trainer's arguments check themselves, and take a device that a rank would need
        setup, arguments = parser.parse_args_into_dataclasses(argv, look_for_args_file=False)
    else:
        arguments = parser.parse_args(argv)
        setup = FinetuningSetup(**{field.name: getattr(arguments, field.name) for field in fields(FinetuningSetup)})
    setup.ranks, setup.open_checkpoint = arguments.devices or setup.ranks, lambda: empty.opened
    with opened(setup, arguments, given) as run:
        setup.chooses_layout = bool(arguments.devices) and run.checkpoint is None and not given.keys() & _LAYOUT
        _read_data(setup, arguments)
    argv += [f"--{name}={getattr(setup, name)}" for name in _LAYOUT if setup.chooses_layout]
    if arguments.dry_run:
        return print("Nothing is loaded or trained, since this is a --dry_run.")
    run_on_ranks(arguments.devices, _train, argv, setup.steps)


def _refuse_pickles(arguments: Any) -> None:
    """Whoever reached the ranks' sockets could run code in them, if they unpickled what they received."""
    if str(accelerator_settings(arguments).get("dispatch_batches")).lower() not in ("none", "false", "0"):
        raise ValueError("--devices takes no `dispatch_batches`, which sends pickles between the ranks")
    if arguments.eval_use_gather_object:
        raise ValueError("--devices takes no --eval_use_gather_object, which sends pickles between the ranks")


def _layout(arguments: Any, empty: EmptyModel) -> dict[str, int]:
    """A run resumes with the layout that it began with, whatever is the default now."""
    if saved := saved_layout(find_checkpoint(Path(arguments.output_dir).expanduser(), arguments)):
        layout = saved
    else:
        layout = layout_for(empty, arguments.devices, Purpose(trains=True)).to_dict()
    shares = layout.get("enable_sequence_parallel", False)
    shares = shares if arguments.sequence_parallel is None else arguments.sequence_parallel
    return {"tp_size": layout["tp_size"], "ep_size": layout["ep_size"], "sequence_parallel": shares}


def _train(argv: list[str], steps: StepPlan | None = None) -> None:
    with prepared(make_trainer, _parser(argv), argv, steps) as (trainer, run):
        train(trainer, run)
    if dist.is_initialized() and steps is None:  # under torchrun
        dist.destroy_process_group()
