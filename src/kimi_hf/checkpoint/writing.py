"""From a model's tensors to a checkpoint's: experts apart, and everything under its name and type on disk."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations.accelerate import load_offloaded_parameter
from transformers.utils import logging

from ..formats.base import ConfiguredFormat, DiskFormat
from ..formats.modelslim import DESCRIPTION_NAME, ROTATION, ROTATION_FILE, WEIGHTS_STEM, ModelSlimFormat, describe
from ..formats.packed_linear import PackedLinear
from ..parallel.placement import offloaded_tensors
from .files import index_name, weights_stem
from .json_files import write_json_object
from .naming import StackedMatrix, experts_on_disk, stacked_experts


class ShardWriter:
    """Holds one shard's tensors at a time."""

    def __init__(self, folder: Path, stem: str, shard_bytes: int) -> None:
        self._folder, self._stem, self._shard_bytes = folder, stem, shard_bytes
        self._written: list[list[str]] = []
        self._pending: dict[str, Tensor] = {}
        self._pending_bytes = self._total_bytes = 0

    def add(self, name: str, tensor: Tensor) -> None:
        if self._pending and self._pending_bytes + tensor.nbytes > self._shard_bytes:
            self._flush()
        self._pending[name] = tensor.detach().cpu().contiguous()
        self._pending_bytes += tensor.nbytes

    def close(self) -> None:
        self._flush()
        count = len(self._written)
        places: dict[str, str] = {}
        for number, names in enumerate(self._written):
            file = f"{self._stem}{f'-{number + 1:05}-of-{count:05}' if count > 1 else ''}.safetensors"
            self._unnumbered(number).rename(self._folder / file)
            places |= dict.fromkeys(names, file)
        if count > 1:
            write_index(self._folder, self._stem, places, self._total_bytes)

    def _flush(self) -> None:
        write_shard(self._unnumbered(len(self._written)), self._pending)
        self._written.append(list(self._pending))
        self._total_bytes += self._pending_bytes
        self._pending, self._pending_bytes = {}, 0

    def _unnumbered(self, number: int) -> Path:
        """Names a shard for the time being. A shard's name has the count of all, which is not known yet."""
        return self._folder / f"{number}.shard"


def write_shard(path: Path, tensors: dict[str, Tensor]) -> None:
    path.touch()
    mode = path.stat().st_mode  # safetensors would hide the file from an engine that runs as another user
    try:
        save_file(tensors, path, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"{path} could not be written: {error}") from error
    with suppress(OSError):  # some mounted file systems have no modes
        path.chmod(mode)


def write_index(folder: Path, stem: str, places: Mapping[str, str], total_bytes: int) -> None:
    index = {"metadata": {"total_size": total_bytes}, "weight_map": dict(sorted(places.items()))}
    write_json_object(folder / index_name(stem), index)


def write_description(folder: Path, formats: Mapping[str, ModelSlimFormat | None], rotation: Tensor | None) -> None:
    """Writes what makes a folder ModelSlim's, given the format of each of its tensors."""
    write_json_object(folder / DESCRIPTION_NAME, describe(formats, rotation is not None))
    if rotation is not None:
        (folder / ROTATION_FILE).parent.mkdir(exist_ok=True)
        write_shard(folder / ROTATION_FILE, {ROTATION: rotation})


# A tensor's name on disk, its value there, and the format of the matrix that it is part of.
Entry = tuple[str, Tensor, DiskFormat | None]

_BLOCK = re.compile(r".*?\.\d+\.")


def write_weights(
    model: PreTrainedModel,
    state: dict[str, Tensor],
    folder: Path,
    shard_bytes: int,
    variant: str | None,
    original: bool,
) -> None:
    """Writes the shards, and leaves the model's config with the `quantization_config` that they call for."""
    formats = formats_in(model)
    modelslim = any(isinstance(form, ModelSlimFormat) for form in formats)
    if len({ModelSlimFormat if isinstance(form, ModelSlimFormat) else type(form) for form in formats}) > 1:
        raise ValueError(f"One checkpoint cannot hold all of {', '.join(sorted(map(str, formats)))}")
    if modelslim and (variant or not original):
        raise ValueError("A ModelSlim folder has fixed names: leave `variant` and `save_original_format` out")
    config = model.config.get_text_config()
    announced = next((form for form in formats if isinstance(form, ConfiguredFormat)), None)
    config._quantization = announced and (config._quantization or announced.settings())

    writer = ShardWriter(folder, WEIGHTS_STEM if modelslim else weights_stem(variant), shard_bytes)
    described: dict[str, Any] = {}
    for name, tensor, form in as_stored(model, state) if original else _as_held(model, state):
        writer.add(name, tensor)
        described[name] = form
    writer.close()
    if modelslim:
        write_description(folder, described, model._rotation)


def as_stored(model: PreTrainedModel, state: Mapping[str, Tensor]) -> Iterator[Entry]:
    """Yields the tensors in `state` and offloaded experts, as files have them, a layer at a time."""
    blocks: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in state.items():
        blocks[_block_of(name)][name] = tensor
    experts = defaultdict(list)
    for entry in stacked_experts(model):
        experts[_block_of(entry[0])].append(entry)

    for block in logging.tqdm(list(blocks | experts), desc="Writing weights"):
        tensors = {name: _present(model, name, tensor) for name, tensor in blocks[block].items()}
        for path, module, matrices in experts[block]:
            on_disk = experts_on_disk(model, path)
            for matrix in matrices:
                stacks = {leaf: tensors.pop(f"{path}.{stack}", None) for leaf, stack in matrix.stacks.items()}
                yield from _experts_as_stored(on_disk, module, matrix, stacks)
        yield from _dense_as_stored(model, model._restore_stored(tensors))


def _experts_as_stored(path: str, module: Any, matrix: StackedMatrix, stacks: dict[str, Any]) -> Iterator[Entry]:
    if all(stack is not None for stack in stacks.values()):
        count = len(next(iter(stacks.values())))
        entries = ((expert, {leaf: [stack[expert]] for leaf, stack in stacks.items()}) for expert in range(count))
    elif module.hot:
        offloaded = enumerate(module.read(expert, matrix.stacks.values()) for expert in range(module.num_experts))
        entries = ((expert, {leaf: held[stack] for leaf, stack in matrix.stacks.items()}) for expert, held in offloaded)
    else:
        return
    form, count = matrix.format, len(matrix.parts)
    for expert, entry in entries:
        pieces = {leaf: held if len(held) == count else held[0].chunk(count) for leaf, held in entry.items()}
        for index, part in enumerate(matrix.parts):
            tensors = {leaf: parts[index] for leaf, parts in pieces.items()}
            for leaf, tensor in (form.to_disk(tensors, matrix.outputs, matrix.inputs) if form else tensors).items():
                yield f"{path}.{expert}.{part}.{leaf}", tensor, form


def _dense_as_stored(model: PreTrainedModel, tensors: dict[str, Tensor]) -> Iterator[Entry]:
    formats, modules = {}, {name.rpartition(".")[0] for name in tensors}
    for path, module in model.named_modules():
        if path in modules and isinstance(module, PackedLinear):
            form: Any = module.format
            held = {leaf: tensors[f"{path}.{leaf}"] for leaf in module.packed_names}
            for leaf, tensor in form.to_disk(held, module.out_features, module.in_features).items():
                tensors[f"{path}.{leaf}"], formats[id(tensor)] = tensor, form
    for name, tensor in revert_weight_conversion(model, tensors).items():  # renaming keeps a tensor's identity
        yield name, tensor, formats.get(id(tensor))


def _as_held(model: PreTrainedModel, state: dict[str, Tensor]) -> Iterator[Entry]:
    """Yields the tensors under the model's own names, with the experts stacked."""
    formats = {f"{path}.{leaf}": (x.format, leaf) for path, x in _packed_linears(model) for leaf in x.packed_names}
    for path, _, matrices in stacked_experts(model):
        formats |= {f"{path}.{stack}": (x.format, leaf) for x in matrices for leaf, stack in x.stacks.items()}
    for name, tensor in (offloaded_tensors(model) | state).items():
        tensor, (form, leaf) = _present(model, name, tensor), formats.get(name, (None, ""))
        yield name, form.as_written(leaf, tensor) if form else tensor, form


def formats_in(model: PreTrainedModel) -> set[DiskFormat]:
    experts = (matrix.format for _, _, matrices in stacked_experts(model) for matrix in matrices)
    return {form.on_disk for form in (*experts, *(module.format for _, module in _packed_linears(model))) if form}


def _packed_linears(model: PreTrainedModel) -> list[tuple[str, Any]]:
    return [(path, module) for path, module in model.named_modules() if isinstance(module, PackedLinear)]


def _present(model: PreTrainedModel, name: str, tensor: Tensor) -> Tensor:
    """Fetches what accelerate has offloaded."""
    return load_offloaded_parameter(model, name) if tensor.is_meta and hasattr(model, "hf_device_map") else tensor


def _block_of(name: str) -> str:
    """Gives the layer that a tensor is in. A converter's tensors are all in one layer."""
    return match[0] if (match := _BLOCK.match(name)) else ""
