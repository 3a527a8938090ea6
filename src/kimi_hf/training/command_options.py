"""What `kimi-hf finetune` has beyond a script's options, and what each of its methods provides."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from .collator import ConversationCollator
from .data_options import option
from .setup import FinetuningSetup

METHODS = ("sft", "dpo", "kto", "grpo")


@dataclass
class CommandOptions:
    method: str = option("sft", "each has options of its own, which --help lists beside it", choices=METHODS)
    devices: int | None = option(None, "start a process on each, so that all work at once")
    dry_run: bool = option(False, "check the options and the data, print the steps and their time, and load nothing")


class Method(NamedTuple):
    arguments: type  # the trainer's, with `CommandOptions`
    collator: Callable[[FinetuningSetup, Any], ConversationCollator]
    trainer: Callable[[FinetuningSetup, Any, Any, dict[str, Any]], Any]  # also of the collator and the data
    # Of the options that the user gives. It refuses those that do not apply.
    defaults: Callable[[dict[str, Any]], dict[str, Any]] = lambda _: {}
