"""Writes a checkpoint's folder so that no link is written through, and a run cut short leaves nothing half made."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from transformers.utils import CONFIG_NAME

STAGE = ".kimi-hf-partial"


def check_destination(source: Path, destination: Path, overwrite: bool) -> None:
    """For a command that makes one checkpoint from another. Raises if that would lose anything."""
    if not source.is_dir():
        raise FileNotFoundError(f"{source} is not a folder")
    if destination.resolve().is_relative_to(source.resolve()):
        raise ValueError(f"{destination} is inside {source}, which must stay as it is")
    if destination.exists() and not destination.is_dir():
        raise FileExistsError(f"{destination} already exists and is not a folder")
    if destination.is_dir() and not overwrite and any(path.name != STAGE for path in destination.iterdir()):
        raise FileExistsError(f"{destination} already exists and is not empty. Pass --overwrite to replace its model")
    for path in source.iterdir():  # the source may be an overlay of the destination
        if path.is_symlink() and path.resolve().is_relative_to(destination.resolve()):
            raise ValueError(f"{path} is a link into {destination}, which must therefore stay as it is")


@contextmanager
def staged_folder(
    destination: Path, stale: Callable[[str], bool] = lambda name: False, resumable: bool = False
) -> Iterator[Path]:
    """Yields a folder to write in. Only when the block has finished do its files move into `destination`.

    `stale` picks, by name, what must go from `destination` even if nothing replaces it. A `resumable` stage is kept
    after a failure, and the next run finds it as it was left.
    """
    stage, existed = destination / STAGE, destination.exists()
    if not resumable or stage.is_symlink():
        remove(stage)
    stage.mkdir(parents=True, exist_ok=True)
    try:
        yield stage
        for path in stage.rglob("*"):
            flush(path)
    except BaseException:
        if not resumable:
            shutil.rmtree(stage, ignore_errors=True)
            if not existed:
                with suppress(OSError):
                    destination.rmdir()
        raise
    _publish(stage, destination, stale)


def _publish(stage: Path, destination: Path, stale: Callable[[str], bool]) -> None:
    """Nothing loads a folder that has no config, nor shards that have no index. So those go first, and come last."""

    def order(path: Path) -> tuple[bool, bool]:
        return path.name == CONFIG_NAME, path.name.endswith(".index.json")

    for path in sorted(destination.iterdir(), key=order, reverse=True):
        if stale(path.name) or (path.name == CONFIG_NAME and (stage / CONFIG_NAME).exists()):
            remove(path)
    for path in sorted(stage.iterdir(), key=order):
        _move(path, destination / path.name)
    stage.rmdir()


def _move(path: Path, target: Path) -> None:
    """Renaming replaces a link, where opening would follow it."""
    if _is_folder(path) and _is_folder(target):
        for inner in list(path.iterdir()):
            _move(inner, target / inner.name)
        path.rmdir()
        return
    if _is_folder(path):
        target.unlink(missing_ok=True)
    path.replace(target)


def flush(path: Path) -> None:
    """Network file systems report a full disk only now, and after a power cut a rename can outlive the data."""
    if path.is_file() and not path.is_symlink():
        with open(path, "rb+") as file:
            os.fsync(file.fileno())


def remove(path: Path) -> None:
    if _is_folder(path):
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()
