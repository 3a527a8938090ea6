"""Writes a checkpoint's folder so that no link is written through, and a run cut short leaves nothing half made."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from transformers.utils import CONFIG_NAME

from .json_files import read_json_object, write_json_object

STAGE = ".kimi-hf-partial"
READY = "kimi-hf-unfinished"  # the stage once it is complete, while its files move out
_STALE = ".stale.json"  # in that: what must leave the destination first
_LOCK = ".kimi-hf.lock"


def check_destination(source: Path, destination: Path, overwrite: bool) -> None:
    """Raises if making one checkpoint from another would lose anything."""
    if not source.is_dir():
        raise FileNotFoundError(f"{source} is not a folder")
    if destination.resolve().is_relative_to(source.resolve()):
        raise ValueError(f"{destination} is inside {source}, which must stay as it is")
    if destination.exists() and not destination.is_dir():
        raise FileExistsError(f"{destination} already exists and is not a folder")
    if destination.is_dir() and not overwrite and set(os.listdir(destination)) - {STAGE, _LOCK}:
        raise FileExistsError(f"{destination} already exists and is not empty. Pass --overwrite to replace its model")
    for path in source.iterdir():  # the source may be an overlay of the destination
        if path.is_symlink() and path.resolve().is_relative_to(destination.resolve()):
            raise ValueError(f"{path} is a link into {destination}, which must therefore stay as it is")


def refuse_unfinished(folder: Path) -> None:
    if (folder / READY).is_dir():
        raise OSError(
            f"Writing {folder} was cut short while its files were moving out of {READY}. Nothing is lost: "
            f"`kimi-hf verify --finish {folder}` moves the rest"
        )


def finish(destination: Path) -> None:
    """Completes a write that was cut short at its very end."""
    if (destination / READY).is_dir():
        with _locked(destination, wait=True):
            _publish(destination)


@contextmanager
def staged_folder(
    destination: Path, stale: Callable[[str], bool] = lambda name: False, resumable: bool = False
) -> Iterator[Path]:
    """Yields a folder to write in. Only when the block has finished do its files move into `destination`.

    `stale` picks, by name, what must go from `destination` even if nothing replaces it. A `resumable` stage is kept
    after a failure, and the next run finds it as it was left. Such a run takes days, so it is refused if another is
    writing; the others take turns.
    """
    stage, existed = destination / STAGE, destination.exists()
    try:
        with _locked(destination, wait=not resumable):
            _publish(destination)
            if not resumable or stage.is_symlink():
                remove(stage)
            stage.mkdir(exist_ok=True)
            try:
                yield stage
                replaced = [CONFIG_NAME] if (stage / CONFIG_NAME).exists() else []
                names = [path.name for path in destination.iterdir() if stale(path.name)]
                write_json_object(stage / _STALE, {"names": replaced + names})
                for path in stage.rglob("*"):
                    flush(path)
            except BaseException:
                if not resumable:
                    shutil.rmtree(stage, ignore_errors=True)
                raise
            stage.rename(destination / READY)
            _publish(destination)
    except BaseException:
        if not existed:
            with suppress(OSError):  # unless it is empty
                destination.rmdir()
        raise


@contextmanager
def _locked(destination: Path, wait: bool) -> Iterator[None]:
    destination.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(destination / _LOCK).acquire(blocking=wait)
    except Timeout:
        raise OSError(f"Another process is writing to {destination}") from None
    with lock:
        try:
            yield
        finally:
            with suppress(OSError):  # Windows removes it itself
                (destination / _LOCK).unlink()


def _publish(destination: Path) -> None:
    """Moves the files into place, and can be repeated.

    Nothing loads without a config or an index, so those go first, and come last.
    """

    def order(name: str) -> tuple[bool, bool]:
        return name == CONFIG_NAME, name.endswith(".index.json")

    if not _is_folder(ready := destination / READY):
        return
    if (ready / _STALE).exists():
        stale = set(read_json_object(ready / _STALE)["names"]) & set(os.listdir(destination))
        for name in sorted(stale, key=order, reverse=True):
            remove(destination / name)
        (ready / _STALE).unlink()
    for name in sorted(os.listdir(ready), key=order):
        _move(ready / name, destination / name)
    ready.rmdir()


def _move(path: Path, target: Path) -> None:
    """Moves a file into place. Renaming replaces a link, where opening would follow it."""
    if _is_folder(path) and _is_folder(target):
        for inner in list(path.iterdir()):
            _move(inner, target / inner.name)
        path.rmdir()
        return
    if _is_folder(path):
        target.unlink(missing_ok=True)
    path.replace(target)


def flush(path: Path) -> None:
    """Writes a file through to the disk.

    Network file systems report a full disk only now, and after a power cut a rename can outlive the data.
    """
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
