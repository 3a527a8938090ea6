"""The copy of the kernel repo that a saved checkpoint carries for its remote code."""

import os
import shutil
import warnings
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download, upload_folder
from transformers.utils import TRANSFORMERS_DYNAMIC_MODULE_NAME

from .ops.kernel_loader import KERNEL_FOLDER, adopt_kernel_repo, own_kernel_repo

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "token")


def save_kernels(checkpoint: Path) -> None:
    source, target = own_kernel_repo(), checkpoint / KERNEL_FOLDER
    if not source.is_dir():
        warnings.warn(f"{source} is missing, so the checkpoint is saved without kernels", RuntimeWarning, stacklevel=2)
    elif source.resolve() != target.resolve():
        if target.is_symlink():
            target.unlink()
        elif target.exists():
            shutil.rmtree(target)  # a file left from another version would fail the digest
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__"), copy_function=shutil.copyfile)


def upload_kernels(checkpoint: Path, repo_id: str, revision: str | None, token: str | bool | None) -> None:
    if (folder := checkpoint / KERNEL_FOLDER).is_dir():
        upload_folder(
            repo_id=repo_id,
            folder_path=folder,
            path_in_repo=KERNEL_FOLDER,
            delete_patterns="*",
            revision=revision,
            token=token,
        )


def adopt_saved_kernels(checkpoint: str | os.PathLike[str], options: dict[str, Any]) -> None:
    """Use the checkpoint's kernels, if this code is itself remote code and so already trusted.

    The installed package never runs anything from a checkpoint.
    """
    if not __name__.startswith(f"{TRANSFORMERS_DYNAMIC_MODULE_NAME}.") or own_kernel_repo().is_dir():
        return
    within = Path(options.get("subfolder") or "", KERNEL_FOLDER)
    if not Path(checkpoint).is_dir():
        hub_options = {key: options[key] for key in _HUB_OPTIONS if key in options}
        checkpoint = snapshot_download(str(checkpoint), allow_patterns=f"{within.as_posix()}/*", **hub_options)
    adopt_kernel_repo(Path(checkpoint, within).absolute())
