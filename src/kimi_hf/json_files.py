"""A checkpoint's JSON files, as editors and downloads leave them."""

import json
import os
from pathlib import Path
from typing import Any

_LFS_POINTER = b"version https://git-lfs"


def refuse_lfs_pointer(path: str | os.PathLike[str]) -> None:
    with open(path, "rb") as stream:
        if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError(f"{path} is a Git LFS pointer; run `git lfs pull`")


def read_json_object(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Takes UTF-8, UTF-16 and UTF-32, with or without a byte-order mark. Any fault is a ValueError naming the file."""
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
