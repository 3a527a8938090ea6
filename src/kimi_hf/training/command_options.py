"""What `kimi-hf finetune` has beyond a script's options, and what each of its methods provides."""

import argparse
from collections.abc import Callable, Sequence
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


def named_method(argv: Sequence[str]) -> str:
    """Returns the method that `argv` names, on which its other options depend."""
    parser = argparse.ArgumentParser("kimi-hf finetune", add_help=False, allow_abbrev=False)
    parser.add_argument("--method", choices=METHODS, default="sft")
    return parser.parse_known_args(argv)[0].method


class Method(NamedTuple):
    arguments: type  # the trainer's, with `CommandOptions`
    collator: Callable[[FinetuningSetup, Any], ConversationCollator]
    trainer: Callable[[FinetuningSetup, Any, Any, dict[str, Any]], Any]  # also of the collator and the data
    # Of the options that the user gives. It refuses those that do not apply.
    defaults: Callable[[dict[str, Any]], dict[str, Any]] = lambda _: {}
