"""Fine-tune by LoRA or in full. The same command resumes a run that was cut short."""

import argparse


def run(arguments: argparse.Namespace) -> None:
    from .finetune_trainer import start  # here, since importing Trainer would slow every other command by seconds

    start(arguments.words, f"{__doc__} Options may also come from a YAML or JSON file, first or after --config.")
