"""Rewrite a checkpoint a shard at a time: in another format, with an adapter merged, or cut down to a smaller one."""

import argparse
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from tqdm import tqdm

from ..checkpoint.pretrained import model_class_of
from ..converting.conversion import Conversion
from ..converting.pruning import Devices, Pruning
from ..converting.recipes import TARGETS
from ..formats.merging import report
from ..parallel.device_maps import format_size, parse_size
from ..training.expert_profile import ExpertProfile, ProfileData
from .loading import load_encoder

_CONTEXT, _MOST_DEVICES = 8192, 1024


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="SRC", help="a folder, which is only read, or a Hub name")
    parser.add_argument("destination", type=Path, metavar="DST", help="a new or empty folder, or an unfinished one")
    parser.add_argument("--to", choices=TARGETS, help="the format; without it, a smaller model keeps its own")
    parser.add_argument("--adapter", type=Path, metavar="FOLDER", help="a LoRA adapter to merge before rounding")
    parser.add_argument("--base", metavar="MODEL", help="the release that SRC was made from; default: as SRC records")
    parser.add_argument("--max-shard-size", default="4GB", metavar="SIZE", help="which bounds the memory (%(default)s)")
    parser.add_argument("--overwrite", action="store_true", help="replace the model that DST already holds")

    add = parser.add_argument_group("a smaller model").add_argument
    add("--layers", type=int, metavar="N", help="write only the first N layers, to rehearse a job")
    add("--profile", type=Path, metavar="FILE", help="from `kimi-hf profile`: keep the experts that its data uses most")
    add("--keep-experts", type=int, metavar="N", help="in each layer")
    add("--devices", type=int, metavar="N", help="or keep as many experts as fit so many devices, with none offloaded")
    add("--memory", metavar="SIZE", help="of each of those devices, such as 64GiB")
    add("--context", type=int, metavar="N", help=f"tokens that must fit on them too. Default: {_CONTEXT}")
    add("--skip-loss", action="store_true", help="do not load the result to measure its loss on the held-out records")


def run(arguments: argparse.Namespace) -> None:
    source, destination = arguments.source, arguments.destination
    shard_bytes = parse_size(arguments.max_shard_size, "--max-shard-size")
    pruning = _pruning(arguments)
    if arguments.to is None and (arguments.adapter or (arguments.layers is None and pruning is None)):
        raise ValueError(f"Give --to, as one of {', '.join(TARGETS)}. Only --layers and pruning go without it")
    options = arguments.adapter, arguments.overwrite, arguments.base, arguments.layers, pruning
    conversion = Conversion(source, destination, arguments.to, shard_bytes, *options)
    data = _held_out(pruning.profile, source, conversion) if pruning and not arguments.skip_loss else None
    with _Progress(conversion) as progress:
        tallies = conversion.run(progress)
    print(f"Wrote {destination}: {format_size(conversion.size)} in {len(conversion.shards)} shard(s).")
    print(*report(tallies, conversion.update_name), sep="\n")
    if not conversion.knows_update and any(tally.update for tally in tallies.values()):
        print("With no weights from --base, the update is taken to be each weight's distance from its nearest code.")
    if conversion.rotated and not conversion.modelslim:
        print("The weights are still rotated. Images need an engine that applies `mm_projector.rot_proj`.")
    if arguments.layers is not None and arguments.layers < conversion.config.get_text_config().num_hidden_layers:
        print(f"It has only the first {arguments.layers} layer(s), so it is for rehearsals: its replies mean nothing.")
    if pruning and conversion.cut:
        _report_pruning(pruning.profile, conversion.cut.experts, data, destination)


def _pruning(arguments: argparse.Namespace) -> Pruning | None:
    count, devices, memory, context = arguments.keep_experts, arguments.devices, arguments.memory, arguments.context
    if arguments.profile is None:
        if (count, devices, memory, context) != (None,) * 4 or arguments.skip_loss:
            raise ValueError("Pruning needs --profile, a file that `kimi-hf profile` has measured on your data")
        return None
    by_count = count is not None and (devices, memory, context) == (None,) * 3
    if not by_count and (count is not None or devices is None or memory is None):
        raise ValueError("With --profile, give either --keep-experts, or --devices and --memory")
    if not by_count and not (0 < devices <= _MOST_DEVICES and (context is None or context > 0)):
        raise ValueError(f"--devices must be from 1 to {_MOST_DEVICES}, and --context must be positive")
    size = count if by_count else Devices(devices, parse_size(memory, "--memory"), context or _CONTEXT)
    return Pruning(ExpertProfile.read(arguments.profile), size)


def _held_out(profile: ExpertProfile, source: Path, conversion: Conversion) -> ProfileData:
    """Finds before the conversion that the records are still those on which the source's loss was measured."""
    try:
        data = ProfileData(profile.data, load_encoder(str(source), conversion.config))
        if data.digest() != profile.held_out_digest:
            raise ValueError(f"{profile.data.name} has changed since the profile was measured")
    except (ValueError, OSError) as error:
        raise ValueError(f"The held-out records are not at hand: {error}. --skip-loss prunes without them") from error
    return data


def _report_pruning(
    profile: ExpertProfile, kept: Mapping[int, Sequence[int]], data: ProfileData | None, folder: Path
) -> None:
    most = max(len(profile.layers[index].weights) for index in kept)
    choices, weight, held_out = (profile.share_kept(kept, x) for x in ("choices", "weights", "held_out_choices"))
    print(
        f"Kept {max(map(len, kept.values()))} of {most} experts a layer. They had {choices:.1%} of the choices and "
        f"{weight:.1%} of the routing weight, and {held_out:.1%} of the held-out records' choices.\n"
        "A model that is pruned on one subject fails on others. Use it only for data like the profile's.",
        flush=True,
    )
    if data is None:
        return
    try:
        model = model_class_of(folder).from_pretrained(folder, device_map="auto")
        loss = data.loss(model, data.held_out, "Reading the held-out records")
    except (ValueError, OSError, RuntimeError) as error:
        raise RuntimeError(f"{folder} is complete, but its loss could not be measured here: {error}") from error
    print(f"Loss on {len(data.held_out):,} held-out record(s): {profile.held_out_loss:.4f} before, {loss:.4f} after.")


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
