"""Rewrite a checkpoint in another format, a shard at a time, with or without a LoRA adapter merged into it."""

import argparse
import shutil
import sys
from pathlib import Path

from tqdm import tqdm

from ..converting.conversion import Conversion
from ..converting.recipes import TARGETS
from ..formats.merging import report
from ..parallel.device_maps import format_size, parse_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="SRC", help="a folder, which is only read, or a Hub name")
    parser.add_argument("destination", type=Path, metavar="DST", help="a new or empty folder, or an unfinished one")
    parser.add_argument("--to", required=True, choices=TARGETS, help="the format; w4a8 makes a ModelSlim folder")
    parser.add_argument("--adapter", type=Path, metavar="FOLDER", help="a LoRA adapter to merge before rounding")
    parser.add_argument("--base", metavar="MODEL", help="the release that SRC was made from; default: as SRC records")
    parser.add_argument("--max-shard-size", default="4GB", metavar="SIZE", help="which bounds the memory (%(default)s)")
    parser.add_argument("--overwrite", action="store_true", help="replace the model that DST already holds")


def run(arguments: argparse.Namespace) -> None:
    source, destination = arguments.source, arguments.destination
    shard_bytes = parse_size(arguments.max_shard_size, "--max-shard-size")
    options = arguments.adapter, arguments.overwrite, arguments.base
    conversion = Conversion(source, destination, arguments.to, shard_bytes, *options)
    with _Progress(conversion) as progress:
        tallies = conversion.run(progress)
    print(f"Wrote {destination}: {format_size(conversion.size)} in {len(conversion.shards)} shard(s).")
    print(*report(tallies, conversion.update_name), sep="\n")
    if not conversion.knows_update and any(tally.update for tally in tallies.values()):
        print("With no weights from --base, the update is taken to be each weight's distance from its nearest code.")
    if conversion.rotated and arguments.to != "w4a8":
        print("The weights are still rotated. Images need an engine that applies `mm_projector.rot_proj`.")


class _Progress(tqdm):
    """A bar on a terminal, and a line for each shard, which is what a log wants."""

    def __init__(self, conversion: Conversion) -> None:
        units = {"unit": "iB", "unit_scale": True, "unit_divisor": 1024}
        super().__init__(total=conversion.size, desc="Converting", leave=False, disable=None, **units)
        self._conversion = conversion

    def resumed(self, shards: int, size: int) -> None:
        if shards:
            self.write(f"Resuming after {shards} of {len(self._conversion.shards)} shards")
        self.n = self.initial = self.last_print_n = size
        needed, free = self._conversion.size - size, shutil.disk_usage(self._conversion.destination).free
        if needed > free:  # not an error, since some file systems compress, and others misreport
            self.write(
                f"Warning: {format_size(needed)} are to be written, and {format_size(free)} are free", sys.stderr
            )

    def advanced(self, size: int) -> None:
        self.update(size)

    def wrote(self, shard: str) -> None:
        self.write(f"Wrote {shard}")
        sys.stdout.flush()
