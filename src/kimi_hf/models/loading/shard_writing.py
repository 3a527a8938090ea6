"""Writes tensors, as they come, into a checkpoint's shards, and then the files that list them."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ...json_files import write_json_object
from ...quantization.modelslim_description import DESCRIPTION_NAME, ROTATION, ROTATION_FILE, describe
from ...quantization.modelslim_formats import ModelSlimFormat
from .checkpoint_files import index_name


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
        """A shard's name has the count of all, which is not known yet."""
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
    """What makes a folder ModelSlim's, given the format of each of its tensors."""
    write_json_object(folder / DESCRIPTION_NAME, describe(formats, rotation is not None))
    if rotation is not None:
        (folder / ROTATION_FILE).parent.mkdir(exist_ok=True)
        write_shard(folder / ROTATION_FILE, {ROTATION: rotation})
