"""Writes this package into a checkpoint, so that `trust_remote_code=True` runs it where it is not installed.

transformers loads remote code from one flat folder, so sub-packages are flattened and relative imports rewritten.
"""

import inspect
import os
import re
import shutil
import sys
import warnings
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import snapshot_download, upload_folder
from huggingface_hub.errors import LocalEntryNotFoundError
from transformers import PreTrainedModel
from transformers.utils import TRANSFORMERS_DYNAMIC_MODULE_NAME

from ..ops.kernel_loader import KERNEL_FOLDER, adopt_kernel_repo, own_kernel_repo

T = TypeVar("T")

_IS_REMOTE = __name__.startswith(f"{TRANSFORMERS_DYNAMIC_MODULE_NAME}.")
_ROOT, _PACKAGE = Path(__file__).parents[0 if _IS_REMOTE else 1], __name__.rsplit(".", 1 if _IS_REMOTE else 2)[0]
_VERSIONS = _ROOT / ("upstream_versions.py" if _IS_REMOTE else "upstream/versions.py")
_VERSION_CHECK = "from .upstream_versions import TRANSFORMERS"
_OWN_NAMES = ("checkpoint_remote_code.py", "remote_code.py")  # of this file, as each release has flattened it
_RELATIVE_IMPORT = re.compile(r"^(?P<indent>[ ]*)from (?P<dots>\.+)(?P<module>[\w.]+) import", re.MULTILINE)
_LISTING = "\n\nif False:  # after a load that failed halfway, transformers fetches only what this file imports\n"


def unlink_links(folder: str | os.PathLike[str], names: Iterable[str]) -> None:
    """Removes those of `names` that are links, symbolic or hard, so that writing them cannot alter another folder."""
    for name in names:
        path = Path(folder, name)
        if path.is_symlink() or (path.is_file() and path.stat().st_nlink > 1):
            path.unlink()


def write_remote_code(cls: type, folder: str | os.PathLike[str]) -> str:
    """Writes the module that defines `cls`, and all that it imports, into `folder`. Returns the `auto_map` entry."""
    ours = _own_base(cls)
    root = Path(str(sys.modules[ours.__module__].__file__))
    sources = _import_closure(root)
    Path(folder).mkdir(parents=True, exist_ok=True)
    unlink_links(folder, (f"{_flat_name(path)}.py" for path in sources))
    for path, source in sources.items():
        flat = _RELATIVE_IMPORT.sub(partial(_flat_import, path), source)
        if _VERSION_CHECK not in flat and path != _VERSIONS:  # after the docstring, before any import can fail
            flat = flat.replace('"""\n', f'"""\n\n{_VERSION_CHECK}\n', 1)
        if not _IS_REMOTE and path.is_relative_to(_ROOT / "models"):  # `auto_map` may name it
            names = sorted(_flat_name(other) for other in _import_closure(path) if other != path)
            flat += _LISTING + "".join(f"    from .{name} import __name__\n" for name in names)
        Path(folder, f"{_flat_name(path)}.py").write_text(flat, encoding="utf-8")
    return f"{_flat_name(root)}.{ours.__name__}"


def write_model_code(cls: Any, folder: Path) -> dict[str, str]:
    """Writes a model's code, and returns its `auto_map`, which also gives `AutoModel` its class for the config."""
    module, _, name = write_remote_code(cls, folder).partition(".")
    auto_map = dict.fromkeys(cls._auto_classes, f"{module}.{name}")
    for other in vars(sys.modules[_own_base(cls).__module__]).values():
        if "AutoModel" in getattr(other, "_auto_classes", ()) and other.config_class is cls.config_class:
            auto_map.setdefault("AutoModel", f"{module}.{other.__name__}")
    return auto_map


def _own_base(cls: type) -> type:
    """Gives the class to save.

    A user's subclass cannot be flattened, so the checkpoint names our class that it derives from.
    """
    return next(base for base in cls.__mro__ if base.__module__.startswith(f"{_PACKAGE}."))


def holds_our_code(folder: Path) -> bool:
    """Says whether any release of kimi-hf has written its code there."""
    return any(is_our_code(folder / name) for name in _OWN_NAMES)


def is_our_code(file: Path) -> bool:
    if file.suffix != ".py" or not file.is_file():
        return False
    signs = (_VERSION_CHECK.encode(), b"def write_remote_code(")  # the first release had no check of versions
    return file.name == "upstream_versions.py" or any(sign in file.read_bytes() for sign in signs)


def class_for(model: PreTrainedModel, cls: type[T]) -> type[T]:
    """Gives the `cls` of the code that `model` runs on, which may be the checkpoint's copy of this package."""
    base = next((x for x in type(model).__mro__ if x.__name__ == "CheckpointModel"), None)
    if base is None or base.__module__.startswith(f"{_PACKAGE}."):
        return cls
    name = _flat_name(Path(inspect.getfile(cls)))
    module = sys.modules.get(f"{base.__module__.rpartition('.')[0]}.{name}")
    if not hasattr(module, cls.__name__):
        raise ValueError(
            "This model runs on its checkpoint's copy of an earlier kimi-hf. Import kimi_hf before loading it"
        )
    return getattr(module, cls.__name__)


def _import_closure(root: Path) -> dict[Path, str]:
    sources: dict[Path, str] = {}
    pending = [root, _VERSIONS]
    while pending:
        path = pending.pop()
        if path not in sources:
            sources[path] = path.read_text(encoding="utf-8")
            pending += (_imported(path, match) for match in _RELATIVE_IMPORT.finditer(sources[path]))
    return sources


def _imported(path: Path, match: re.Match[str]) -> Path:
    return path.parents[len(match["dots"]) - 1] / f"{match['module'].replace('.', '/')}.py"


def _flat_name(path: Path) -> str:
    """Gives a module's name in the flat folder.

    A model's own files keep the names that transformers' convention gives them.
    """
    parts = path.relative_to(_ROOT).with_suffix("").parts
    return parts[-1] if parts[0] == "models" else "_".join(parts)


def _flat_import(path: Path, match: re.Match[str]) -> str:
    return f"{match['indent']}from .{_flat_name(_imported(path, match))} import"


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
    """Uses the checkpoint's kernels, if this code is itself remote code and so already trusted.

    The installed package never runs anything from a checkpoint.
    """
    if not _IS_REMOTE or own_kernel_repo().is_dir():
        return
    within = Path(options.get("subfolder") or "", KERNEL_FOLDER)
    if not Path(checkpoint).is_dir():
        hub_options = {key: options[key] for key in _HUB_OPTIONS if key in options}
        try:
            checkpoint = snapshot_download(str(checkpoint), allow_patterns=f"{within.as_posix()}/*", **hub_options)
        except LocalEntryNotFoundError:  # offline, with a cache that lacks them. Their first use says so.
            return
    adopt_kernel_repo(Path(checkpoint, within).absolute())
