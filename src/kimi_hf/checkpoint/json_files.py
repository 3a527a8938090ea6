"""A checkpoint's JSON and processor files, as editors and downloads leave them."""

import json
import os
from pathlib import Path
from typing import Any

from .numbers import check_numbers

_LFS_POINTER = b"version https://git-lfs"


def refuse_lfs_pointer(path: str | os.PathLike[str]) -> None:
    with open(path, "rb") as stream:
        if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError(f"{path} is a Git LFS pointer; run `git lfs pull`")


def read_json_object(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Reads UTF-8, UTF-16 or UTF-32, with or without a byte-order mark. Any fault is a ValueError naming the file."""
    refuse_lfs_pointer(path)
    try:
        found = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON ({error})") from error
    if not isinstance(found, dict):
        raise ValueError(f"{path} does not hold a JSON object")
    return found


def write_json_object(path: Path, contents: dict[str, Any]) -> None:
    path.write_text(json.dumps(contents, indent=2) + "\n", encoding="utf-8")


VOCABULARIES = ("tokenizer.json", "tiktoken.model", "vocab.json")
PROCESSOR_FILES = (
    *VOCABULARIES,
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
    "video_preprocessor_config.json",
)


def check_processor_files(folder: str | os.PathLike[str], subfolder: str | None = None) -> None:
    """Raises, naming the file, for any processor file that transformers could not read. A folder may have none."""
    for path in filter(Path.is_file, (Path(folder, subfolder or "", name) for name in PROCESSOR_FILES)):
        refuse_lfs_pointer(path)
        if path.suffix == ".json":
            settings = read_json_object(path)
            if "processor" in path.name:
                try:
                    check_numbers(settings)
                except ValueError as error:
                    raise ValueError(f"{path}: {error}") from error
            with open(path, "rb") as stream:
                if json.detect_encoding(stream.read(4)) != "utf-8":
                    raise ValueError(
                        f"{path} has a byte-order mark or is not UTF-8, so transformers cannot read it. "
                        "Save it as UTF-8 without the mark"
                    )
