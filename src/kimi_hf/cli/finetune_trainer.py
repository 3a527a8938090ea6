"""The trainer of `kimi-hf finetune`, and the start of its ranks."""

from dataclasses import dataclass, fields
from typing import Any

import torch.distributed as dist
from transformers import AutoProcessor, Trainer, TrainingArguments

from ..checkpoint.pretrained import empty_model
from ..parallel.distribution import all_at_once
from ..training.collator import ConversationCollator
from ..training.run import check_resuming, parser_for, prepare, train, with_file_options
from ..training.setup import FinetuningSetup, option
from ..training.trainer import TrainerMixin
from .ranks import check_device_count, run_on_ranks


@dataclass
class Arguments(TrainingArguments):
    max_length: int | None = option(None, "in tokens. A longer conversation loses its end")
    padding_free: bool = option(False, "join a batch's conversations into one row")
    devices: int | None = option(None, "start a process on each, so that all work at once")


class Tuner(TrainerMixin, Trainer):
    pass


def _parser(argv: list[str], description: str | None = None) -> Any:
    return parser_for(Arguments, argv, description, prog="kimi-hf finetune")


def _collator(setup: FinetuningSetup, arguments: Any) -> ConversationCollator:
    options = {"max_length": arguments.max_length, "padding_free": arguments.padding_free, **setup.chat_options}
    return ConversationCollator(AutoProcessor.from_pretrained(setup.model), **options)


def make_trainer(setup: FinetuningSetup, arguments: Any) -> Any:
    data = setup.read_data(collator := _collator(setup, arguments))  # before the model, which is slow to load
    model = setup.load_model(arguments.seed)
    return Tuner(model, arguments, data_collator=collator, processing_class=collator.processor, **data)


def start(words: list[str], description: str) -> None:
    given = _parser(argv := with_file_options(words), description).parse_args(argv)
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
