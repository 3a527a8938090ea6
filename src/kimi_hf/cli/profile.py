"""Measure each routed expert's use and weight on a data file, and draw them. `convert` prunes by the result."""

import argparse
import math
import os
from pathlib import Path
from tempfile import TemporaryFile

from transformers import PreTrainedConfig, PreTrainedModel

from ..checkpoint.adapter_base import router_sample
from ..converting.journal import replacing
from ..converting.pruning import mixtures_of
from ..terminal import plain
from ..training.expert_load import ExpertLoad
from ..training.expert_profile import DataSource, ExpertProfile, LayerUse, ProfileData
from .layout import EmptyModel
from .loading import add_model_options, checked_placement, load_encoder, load_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder or a Hub name")
    add("data", metavar="DATA", help="conversations or texts, as for `kimi-hf finetune --train_file`")
    add("output", type=Path, metavar="PROFILE", help="a new .json file; the picture goes beside it, as .png")
    add("--held-out", type=int, metavar="N", help="records kept apart, for the loss. Default: a tenth, up to 200")
    add("--max-length", type=int, default=8192, metavar="N", help="tokens of a record, and of a pass (%(default)s)")
    add("--image-root", metavar="FOLDER", help="in which images must lie. Default: the data's folder")
    add("--ignore-columns", nargs="+", default=[], metavar="KEY", help="keys of the records that are not to be read")
    add("--overwrite", action="store_true", help="replace the profile and its picture")
    add_model_options(parser)


def run(arguments: argparse.Namespace) -> None:
    if arguments.draft is not None:
        raise ValueError("--draft is for generating, and a profile only reads")
    if arguments.max_length < 2 or (arguments.held_out is not None and arguments.held_out < 1):
        raise ValueError("--held-out must be positive, and --max-length at least 2")
    _check_output(arguments)
    model, checkpoint = (empty := EmptyModel(arguments.model)).opened
    if not (mixtures := mixtures_of(model)):
        raise ValueError(f"{arguments.model} has no routed experts")
    name = os.path.abspath(arguments.data) if os.path.exists(arguments.data) else arguments.data  # or a Hub name
    root = arguments.image_root and os.path.abspath(arguments.image_root)
    length = min(arguments.max_length, model.config.get_text_config().max_position_embeddings)
    source = DataSource(name, root, arguments.ignore_columns, length, arguments.held_out)
    (data := ProfileData(source, load_encoder(arguments.model, model.config))).check()
    sizes = {index: mixture.experts.num_experts for index, mixture in mixtures.items()}
    identity = arguments.model, router_sample(checkpoint), source, data.digest()

    placement = checked_placement(arguments, empty)
    profile = ExpertProfile(*identity, *_measure(load_model(arguments, placement)[0], data, sizes))
    picture = arguments.output.with_suffix(".png")
    for path, write in ((arguments.output, profile.write), (picture, profile.draw)):
        with replacing(path) as partial:
            write(partial)
    _report(profile, data, model.config.get_text_config())
    print(plain(f"Wrote {arguments.output} and {picture}."))


def _check_output(arguments: argparse.Namespace) -> None:
    if (output := arguments.output).suffix != ".json":
        raise ValueError(f"The profile's name must end in .json, and {output} does not")
    if output.resolve() == Path(arguments.data).resolve():
        raise ValueError(f"{output} is the data file")
    for path in (output, output.with_suffix(".png")):
        if path.is_dir() or (path.exists() and not arguments.overwrite):
            raise FileExistsError(f"{path} already exists. Choose another name, or for a file pass --overwrite")
    output.parent.mkdir(parents=True, exist_ok=True)
    TemporaryFile(dir=output.parent).close()  # a folder that cannot be written is found now, and not hours later


def _measure(model: PreTrainedModel, data: ProfileData, sizes: dict[int, int]) -> tuple[float, dict[int, LayerUse]]:
    """Gives the held-out loss, and each layer's use. With several ranks, each sees all of the routers' choices."""
    load = ExpertLoad(model)
    measured_loss = data.loss(model, data.measured, "Measuring")
    choices, weights = load.counts(), load.weights()
    load.reset()
    loss = data.loss(model, data.held_out, "Reading the held-out records")
    if not math.isfinite(measured_loss + loss):
        raise RuntimeError("The model's loss is NaN or infinite. Check it with `kimi-hf verify --deep`")
    rows = zip(sizes.items(), choices, weights, load.counts(), strict=True)
    return loss, {index: LayerUse(*(x[:size].tolist() for x in lists)) for (index, size), *lists in rows}


def _report(profile: ExpertProfile, data: ProfileData, config: PreTrainedConfig) -> None:
    layers, top_k, groups = profile.layers, config.num_experts_per_token, config.num_expert_group or 1
    tokens, idle = sum(layers[min(layers)].choices) // top_k, sum(x.choices.count(0) for x in layers.values())
    print(f"Measured {tokens:,} tokens of {len(data.measured):,} record(s). {idle:,} expert(s) were never chosen.")
    print(f"The loss on {len(data.held_out):,} held-out record(s) is {profile.held_out_loss:.4f}.")
    print("Experts a layer   Held-out choices that they get")
    most = max(len(layer.choices) for layer in layers.values())
    for count in sorted({most * eighths // 8 // groups * groups for eighths in range(1, 8)}, reverse=True):
        if count >= top_k:
            kept = {index: layer.best(count, groups) for index, layer in layers.items()}
            print(f"{count:15,}   {profile.share_kept(kept, 'held_out_choices'):6.1%}")
