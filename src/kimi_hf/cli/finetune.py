"""Fine-tune by LoRA or in full. The same command resumes a run that was cut short."""

import argparse
from dataclasses import dataclass, fields
from typing import Any

import torch.distributed as dist
from transformers import AutoProcessor

from ..checkpoint.pretrained import empty_model
from ..parallel.distribution import all_at_once
from ..training.collator import ConversationCollator
from ..training.run import check_resuming, parser_for, prepare, train, with_file_options
from ..training.setup import FinetuningSetup, option
from ..training.trainer import TrainerMixin
from .ranks import check_device_count, run_on_ranks

_HELP = f"{__doc__} Options may also come from a YAML or JSON file, given first or after --config."


def _parser(argv: list[str]) -> Any:
    from transformers import TrainingArguments  # here, like Trainer, since it takes seconds

    @dataclass
    class Arguments(TrainingArguments):
        max_length: int | None = option(None, "in tokens. A longer conversation loses its end")
        padding_free: bool = option(False, "join a batch's conversations into one row")
        devices: int | None = option(None, "start a process on each, so that all work at once")

    return parser_for(Arguments, argv, _HELP, prog="kimi-hf finetune")


def _collator(setup: FinetuningSetup, arguments: Any) -> ConversationCollator:
    options = {"max_length": arguments.max_length, "padding_free": arguments.padding_free, **setup.chat_options}
    return ConversationCollator(AutoProcessor.from_pretrained(setup.model), **options)


def make_trainer(setup: FinetuningSetup, arguments: Any) -> Any:
    from transformers import Trainer

    class Tuner(TrainerMixin, Trainer):
        pass

    data = setup.read_data(collator := _collator(setup, arguments))  # before the model, which is slow to load
    model = setup.load_model(arguments.seed)
    return Tuner(model, arguments, data_collator=collator, processing_class=collator.processor, **data)


def run(arguments: argparse.Namespace) -> None:
    given = _parser(argv := with_file_options(arguments.words)).parse_args(argv)
    if given.output_dir is None:
        raise ValueError("--output_dir is required")
    if given.devices is None:
        return _train(argv)

    # What can be wrong is found once, before the ranks start.
    check_device_count(given.devices)
    if given.device_map is not None:
        raise ValueError("--devices takes no --device_map")
    if given.tp_size == given.ep_size == 1:
        layout = all_at_once(empty_model(given.model), given.devices)
        argv += [f"--tp_size={layout.tp_size}", f"--ep_size={layout.ep_size}"]
    given = _parser(argv).parse_args(argv)
    setup = FinetuningSetup(**{field.name: getattr(given, field.name) for field in fields(FinetuningSetup)})
    setup.arguments, setup.ranks = given, given.devices
    check_resuming(setup, given, given.devices)
    setup.read_data(_collator(setup, given))
    run_on_ranks(given.devices, _train, argv, True)


def _train(argv: list[str], launched: bool = False) -> None:
    train(*prepare(make_trainer, _parser(argv), argv, checked=launched))
    if dist.is_initialized() and not launched:  # under torchrun
        dist.destroy_process_group()
