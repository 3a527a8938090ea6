"""Make a folder that loads without kimi_hf, by linking a downloaded checkpoint's weights."""

import argparse
import shutil
import tempfile
from pathlib import Path

from transformers.utils import GENERATION_CONFIG_NAME, IMAGE_PROCESSOR_NAME, SAFE_WEIGHTS_INDEX_NAME

from ..models.kimi_k3.checkpoint_kimi_k3 import model_class_of, weight_files
from ..models.kimi_k3.processing_kimi_k3 import KimiK3Processor
from ..models.kimi_k3.tokenization_kimi_k3 import KimiK3Tokenizer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="SRC", help="the checkpoint's folder, which is only read")
    parser.add_argument("destination", type=Path, metavar="DST", help="a new or empty folder")


def run(arguments: argparse.Namespace) -> None:
    source, destination = arguments.source.resolve(), arguments.destination.resolve()
    if not source.is_dir():
        raise FileNotFoundError(f"{arguments.source} is not a folder")
    if destination.is_relative_to(source):
        raise ValueError(f"{arguments.destination} is inside {arguments.source}, which must stay as it is")
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise FileExistsError(f"{arguments.destination} already exists and is not an empty folder")

    # The folder appears whole or not at all.
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{destination.name}.", dir=destination.parent) as scratch:
        _write_overlay(source, Path(scratch, "overlay"))
        Path(scratch, "overlay").rename(destination)
    print(f"Wrote {arguments.destination}. Its weights are links into {source}.")


def _write_overlay(source: Path, folder: Path) -> None:
    model_class = model_class_of(source)
    config = model_class.config_class.from_pretrained(source)
    for file in weight_files(source):
        link = folder / file.relative_to(source)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(file)
    for name in (SAFE_WEIGHTS_INDEX_NAME, GENERATION_CONFIG_NAME, "LICENSE"):
        if (source / name).is_file():
            shutil.copyfile(source / name, folder / name)
    if (source / "tiktoken.model").is_file():
        encoder = KimiK3Processor if (source / IMAGE_PROCESSOR_NAME).is_file() else KimiK3Tokenizer
        encoder.from_pretrained(source).save_pretrained(folder)
    config.architectures = [model_class.__name__]
    model_class._save_code(config, folder)
    config.save_pretrained(folder)
