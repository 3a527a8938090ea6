"""Finds a checkpoint's files, in a folder or on the Hub, and reads their headers."""

import itertools
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any, Self, TypeVar

import torch
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.utils import validate_repo_id
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import GenerationConfig
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME
from transformers.utils.hub import cached_files, resolve_revision

from ..formats.modelslim import DESCRIPTION_NAME, ROTATION, WEIGHTS_STEM, Description
from ..formats.settings import refuse_foreign_tensors, unread_format
from ..formats.stored_tensors import StoredTensor
from ..upstream.transformers_internals import find_on_hub
from .json_files import check_processor_files, read_json_object, refuse_lfs_pointer
from .numbers import check_numbers
from .staged_folder import refuse_unfinished

T = TypeVar("T")

_CAN_MAP = sys.platform != "win32"
_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_TYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "U8": torch.uint8,
    "BOOL": torch.bool,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}


@dataclass(frozen=True)
class Source:
    """A folder or a Hub repository."""

    name: str
    options: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, name: str | os.PathLike[str], options: Mapping[str, Any]) -> Self:
        """Takes the options of `from_pretrained` that concern files."""
        kept = {key: options[key] for key in _HUB_OPTIONS if options.get(key) is not None}
        access = {key: kept[key] for key in ("token", "local_files_only", "cache_dir") if key in kept}
        return cls(str(name), kept | {"revision": resolve_revision(name, kept.get("revision"), **access)})

    @property
    def folder(self) -> Path | None:
        return Path(self.name, self.options.get("subfolder", "")) if Path(self.name).is_dir() else None

    def find(self, name: str) -> Path | None:
        if self.folder is None:
            return find_on_hub(self.name, name, **self.options)
        if (path := self.folder / name).is_symlink() and not path.exists():
            raise FileNotFoundError(f"{path} is a link to {path.readlink()}, which is missing")
        return path if path.is_file() else None

    def fetch(self, names: list[str]) -> list[Path]:
        if self.folder is None:
            return [Path(path) for path in cached_files(self.name, names, **self.options)]
        for name in names:
            if self.find(name) is None:
                raise FileNotFoundError(f"{self.folder / name} is in the index, but is missing")
        return [self.folder / name for name in names]


@dataclass(frozen=True)
class Checkpoint:
    tensors: Mapping[str, StoredTensor]
    shards: Mapping[str, Path] = field(default_factory=dict)  # by their names within the checkpoint
    index: str | None = None
    description: Description | None = None  # of a ModelSlim folder
    rotation: StoredTensor | None = None  # QuaRot's. Only other engines' drafts use it.
    generation: GenerationConfig | None = None
    mapped: bool = True  # whether reading a tensor gives a view of its file
    text_end: int | None = None  # what trainers have appended to plain text
    adapter: Source | None = None  # that `from_pretrained` will load on top

    @property
    def rotated(self) -> bool:
        described = self.description is not None and self.description.rotated
        return described or any(key.endswith(".rot_proj.weight") for key in self.tensors)

    def first_rows(self, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        """Gives a matrix's first row, and all of a vector. The files are mapped, since `pread` takes whole tensors."""
        files = {name: self.tensors[name].file or "" for name in names}
        for file, within in itertools.groupby(sorted(files, key=files.__getitem__), files.__getitem__):
            mapped = read_headers(Path(file)) if file and not self.mapped else {}
            for name in within:
                values = mapped.get(self.tensors[name].key, self.tensors[name]).read()
                yield name, (values[:1] if values.dim() > 1 else values).flatten().clone()

    @classmethod
    def open(cls, source: Source, variant: str | None = None, mapped: bool = True) -> Self:
        """Reads the headers and no weight. It raises, naming any file that is missing, damaged or out of place."""
        if source.folder is not None:
            refuse_unfinished(source.folder)
            check_processor_files(source.folder)
        description = _parse_optional(source, DESCRIPTION_NAME, Description.parse)
        name, path = _find_weights(source, description, variant)
        places = _read_index(path) if name.endswith(".json") else None
        refuse_foreign_tensors(places or ())  # before a download
        names = [name] if places is None else sorted(set(places.values()))
        shards = dict(zip(names, source.fetch(names), strict=True))

        tensors: dict[str, StoredTensor] = {}
        for shard, file in shards.items():
            headers = read_headers(file, mapped).items()
            tensors |= {key: stored for key, stored in headers if places is None or places.get(key) == shard}
        if places is not None and (key := min(places.keys() - tensors.keys(), default=None)) is not None:
            raise ValueError(f"{path} puts {key} in {places[key]}, which does not have it")
        refuse_foreign_tensors(() if places else tensors)

        rotation = None
        if description is not None and (within := description.rotation_file) is not None:
            _check_inside(within, DESCRIPTION_NAME)
            if (found := source.find(within)) is not None:
                rotation = read_headers(found, mapped).get(ROTATION)
        # transformers would come to this file only after the weights.
        generation = _parse_optional(source, GENERATION_CONFIG_NAME, _generation_config)
        index, text_end = None if places is None else name, _parse_optional(source, "tokenizer_config.json", _text_end)
        return cls(tensors, shards, index, description, rotation, generation, mapped and _CAN_MAP, text_end)


def read_settings(name: str | os.PathLike[str], what: str, /, **options: Any) -> dict[str, Any]:
    """Gives the config.json of a folder or a Hub repository, which should be `what`."""
    if not Path(name, CONFIG_NAME).is_file():
        _refuse_gguf(Path(name))
    if not (is_folder := Path(name).is_dir()):
        try:
            validate_repo_id(os.fspath(name))
        except ValueError:
            raise FileNotFoundError(f"{name} is not a folder") from None
    refuse_unfinished(Path(name))
    if (path := Source.of(name, options).find(CONFIG_NAME)) is not None:
        return read_json_object(path)
    if is_folder:
        raise ValueError(f"{name} is not {what}: it has no {CONFIG_NAME}")
    raise FileNotFoundError(f"{name} is not a folder, and no {CONFIG_NAME} was found for it on the Hub")


def folder_at_hand(name: str) -> Path | None:
    """Gives a checkpoint's folder, or the snapshot that the cache has for its Hub name. Nothing is downloaded."""
    if os.path.isfile(config := os.path.join(os.path.expanduser(name), CONFIG_NAME)):
        return Path(config).parent
    with suppress(ValueError):  # no Hub name
        if isinstance(cached := try_to_load_from_cache(name, CONFIG_NAME), str):
            return Path(cached).parent
    return None


def check_copyable(folder: Path, file: Path) -> None:
    """Refuses a link that leads out of the folder.

    A cloned repository can link to any of the user's files, and a copy of that may then be published.

    So a link may lead out of the folder only to where its config lies, as in a Hub cache.
    """

    def behind(path: Path) -> Path:
        return (path.parent / path.readlink() if path.is_symlink() else path).parent.resolve()

    root, store = folder.resolve(), behind(folder / CONFIG_NAME)
    if not file.resolve().is_relative_to(root) and (behind(file) != store or store.is_relative_to(root)):
        raise ValueError(f"{file} is a link to {file.resolve()}, outside the checkpoint. Remove it, or copy the file")


def read_headers(file: Path, mapped: bool = True) -> dict[str, StoredTensor]:
    refuse_lfs_pointer(file)
    try:
        handle = safe_open(file, "pt", backend="mmap" if mapped and _CAN_MAP else "pread")
    except SafetensorError as error:
        raise ValueError(f"{file} is truncated or damaged ({error})") from error
    tensors, path = {}, str(file.absolute())
    for key in handle.keys():  # noqa: SIM118 - not a mapping
        header = handle.get_slice(key)
        if (dtype := header.get_dtype()) not in _TYPES:
            raise ValueError(f"{key} has the type {dtype} in {file}, which kimi-hf does not read")
        tensors[key] = StoredTensor(key, tuple(header.get_shape()), _TYPES[dtype], handle, path)
    return tensors


def weights_stem(variant: str | None) -> str:
    return f"model.{variant}" if variant else "model"


def index_name(stem: str) -> str:
    """Gives the name of the shards' index.

    transformers puts a variant in a different place here than in the shards' names.
    """
    name, dot, variant = stem.partition(".")
    return f"{name}.safetensors.index{dot}{variant}.json"


def holds_weights(name: str, variant: str | None = None) -> bool:
    """Says whether a file of this name would be taken for part of a checkpoint's weights."""
    stem = weights_stem(variant)
    if not variant and (name == DESCRIPTION_NAME or re.fullmatch(r"quant_model_weight.*\.safetensors(\..*)?", name)):
        return True
    return name == index_name(stem) or bool(re.fullmatch(rf"{re.escape(stem)}(-\d+-of-\d+)?\.safetensors", name))


def _parse_optional(source: Source, name: str, parse: Callable[[dict[str, Any]], T]) -> T | None:
    if (path := source.find(name)) is None:
        return None
    contents = read_json_object(path)
    try:
        return parse(contents)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from error


def _generation_config(settings: dict[str, Any]) -> GenerationConfig:
    check_numbers(settings)
    return GenerationConfig.from_dict(settings)


def _text_end(tokenizer: dict[str, Any]) -> int | None:
    """Gives `[EOS]` where there is one, since K3's tokenizer is saved with the end of a reply as its `eos_token`."""
    token = eos["content"] if isinstance(eos := tokenizer.get("eos_token"), dict) else eos
    ids = {entry.get("content"): int(number) for number, entry in (tokenizer.get("added_tokens_decoder") or {}).items()}
    return ids.get("[EOS]", ids.get(token))


def _find_weights(source: Source, description: Description | None, variant: str | None) -> tuple[str, Path]:
    """Gives the index, or the only shard."""
    names = [f"{weights_stem(variant)}.safetensors", index_name(weights_stem(variant))]
    listed = sorted(path.name for path in source.folder.iterdir()) if source.folder else []
    modelslim = [name for name in listed if name.startswith("quant_model_weight") and holds_weights(name)]
    if description is not None and not variant:
        older = f"quant_model_weight_{str(description.settings.get('model_quant_type')).lower()}"
        stems = [WEIGHTS_STEM, *([older] if older.isidentifier() else [])]
        indices = [*map(index_name, stems), *(name for name in modelslim if name.endswith(".json"))]
        singles = [*(f"{stem}.safetensors" for stem in stems), *(name for name in modelslim if "-of-" not in name)]
        names = [*indices, *singles, *names]
    for name in names:
        if (path := source.find(name)) is not None:
            return name, path
    _refuse_gguf(source.folder or Path(source.name))
    if modelslim and description is None:
        raise FileNotFoundError(f"{source.name} has ModelSlim's weights, but lacks {DESCRIPTION_NAME}")
    if pickles := [name for name in listed if name.endswith((".bin", ".pt", ".pth"))]:
        raise FileNotFoundError(f"{source.name} lacks {names[0]}, and kimi-hf does not unpickle {pickles[0]}")
    raise FileNotFoundError(f"{source.name} has neither {names[0]} nor {names[-1]}")


def _refuse_gguf(path: Path) -> None:
    """Refuses a GGUF repository. Such a repository has a folder for each size."""
    if path.name.lower().endswith((".gguf", "-gguf")) or any(path.glob("*.gguf")) or any(path.glob("*/*.gguf")):
        raise unread_format(f"{path} is in GGUF")


def _read_index(path: Path) -> dict[str, str]:
    places = read_json_object(path).get("weight_map")
    if not isinstance(places, dict) or not places or not all(isinstance(name, str) for name in places.values()):
        raise ValueError(f"{path} is not a weight index: it needs a `weight_map` from tensors to files")
    for name in set(places.values()):
        _check_inside(name, path)
    return places


def _check_inside(name: str, named_by: Path | str) -> None:
    """Refuses a file name that leads out of the folder.

    It goes by the name alone, so that the links of a Hub cache or an overlay may lead anywhere.
    """
    path = PureWindowsPath(name)  # which knows both separators
    if path.anchor or ".." in path.parts or path.suffix != ".safetensors" or "\0" in name:
        raise ValueError(f"{named_by} names {name}, which is not a safetensors file inside the checkpoint")
