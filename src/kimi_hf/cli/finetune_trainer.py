"""The trainer of `kimi-hf finetune`, and the start of its ranks."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch.distributed as dist
from transformers import AutoProcessor, Trainer, TrainingArguments

from ..parallel.launcher import check_device_count, run_on_ranks
from ..parallel.layout_choice import Purpose
from ..training.collator import ConversationCollator
from ..training.options import given_options, parser_for, with_file_options
from ..training.run import opened, prepared, train
from ..training.run_folder import find_checkpoint, saved_layout
from ..training.setup import FinetuningSetup, option
from ..training.trainer import TrainerMixin
from .layout import layout_for


@dataclass
class Arguments(TrainingArguments):
    max_length: int | None = option(None, "in tokens. If it is given, a longer conversation loses its end")
    padding_free: bool = option(False, "join a batch's conversations into one row")
    devices: int | None = option(None, "start a process on each, so that all work at once")


class Tuner(TrainerMixin, Trainer):
    pass


def _parser(argv: list[str], description: str | None = None) -> Any:
    return parser_for(Arguments, argv, description, prog="kimi-hf finetune")


def _collator(setup: FinetuningSetup, arguments: Any) -> ConversationCollator:
    options = {"max_length": arguments.max_length, "padding_free": arguments.padding_free, **setup.chat_options}
    options["skip_logits"] = not arguments.label_smoothing_factor  # Trainer smooths the logits itself
    return ConversationCollator(AutoProcessor.from_pretrained(setup.model), **options)


def make_trainer(setup: FinetuningSetup, arguments: Any) -> Any:
    data = setup.read_data(collator := _collator(setup, arguments))  # before the model, which is slow to load
    model = setup.load_model(arguments.seed)
    return Tuner(model, arguments, data_collator=collator, processing_class=collator.processor, **data)


def start(words: list[str], description: str) -> None:
    arguments = (parser := _parser(argv := with_file_options(words), description)).parse_args(argv)
    if arguments.output_dir is None:
        raise ValueError("--output_dir is required")
    if arguments.metric_for_best_model not in (None, "loss", "eval_loss"):
        raise ValueError("--metric_for_best_model must be loss, the only metric of this command")
    if arguments.devices is None:
        return _train(argv)

    # What can be wrong is found once, before the ranks start.
    check_device_count(arguments.devices)
    if arguments.device_map is not None:
        raise ValueError("--devices takes no --device_map")
    if not {"tp_size", "ep_size"} & (given := given_options(parser, argv)).keys():
        argv += [f"--{name}={size}" for name, size in _layout(arguments).items()]
    arguments = parser.parse_args(argv)
    setup = FinetuningSetup(**{field.name: getattr(arguments, field.name) for field in fields(FinetuningSetup)})
    setup.ranks = arguments.devices
    with opened(setup, arguments, given):
        setup.read_data(_collator(setup, arguments))
    run_on_ranks(arguments.devices, _train, argv, setup.mode)


def _layout(arguments: Any) -> dict[str, int]:
    """A run resumes with the layout that it began with, whatever is the default now."""
    if saved := saved_layout(find_checkpoint(Path(arguments.output_dir).expanduser(), arguments)):
        return {name: saved[name] for name in ("tp_size", "ep_size")}
    layout = layout_for(arguments.model, arguments.devices, Purpose(trains=True))
    return {"tp_size": layout.tp_size, "ep_size": layout.ep_size}


def _train(argv: list[str], checked_mode: str | None = None) -> None:
    with prepared(make_trainer, _parser(argv), argv, checked_mode) as (trainer, run):
        train(trainer, run)
    if dist.is_initialized() and checked_mode is None:  # under torchrun
        dist.destroy_process_group()
