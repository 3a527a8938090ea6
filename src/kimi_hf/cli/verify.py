"""Check a checkpoint's files against its config, as loading does, but from their headers alone."""

import argparse
from math import prod
from pathlib import Path

from tqdm import tqdm

from ..checkpoint.pretrained import outline
from ..checkpoint.staged_folder import finish
from ..checkpoint.verify import bad_values, raise_problems
from ..checkpoint.writing import formats_in
from ..parallel.device_maps import format_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder, or a Hub name, which is then downloaded")
    parser.add_argument("--deep", action="store_true", help="also read every tensor, to find NaN weights and scales")
    parser.add_argument("--finish", action="store_true", help="first complete a save that was cut short at its end")


def run(arguments: argparse.Namespace) -> None:
    if arguments.finish:
        finish(Path(arguments.model))
    model, checkpoint = outline(arguments.model)
    tensors = checkpoint.tensors.values()
    if arguments.deep:
        progress = tqdm(tensors, desc="Reading", unit=" tensors", leave=False, disable=None)
        raise_problems("The checkpoint is damaged", list(bad_values(progress)))
    size = format_size(sum(prod(stored.shape) * stored.dtype.itemsize for stored in tensors))
    kinds = sorted({str(form) for form in formats_in(model)}) or ["floating point"]
    rotated = ["rotated"] if model.config.get_text_config().quarot else []
    print(
        f"{arguments.model} is sound, by its {'headers and values' if arguments.deep else 'headers'}: "
        f"{type(model).__name__}, {len(tensors):,} tensors, {size} in {len(checkpoint.shards)} file(s), "
        + ", ".join([*kinds, *rotated])
    )
