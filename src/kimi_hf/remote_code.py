"""Writes this package into a checkpoint, so that `trust_remote_code=True` runs it where it is not installed.

transformers loads remote code from one flat folder, so sub-packages are flattened and relative imports rewritten.
"""

import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

_RELATIVE_IMPORT = re.compile(r"^(?P<indent>[ ]*)from (?P<dots>\.+)(?P<module>[\w.]+) import", re.MULTILINE)


def unlink_links(folder: str | os.PathLike[str], names: Iterable[str]) -> None:
    """Remove those of `names` that are links, symbolic or hard, so that writing them cannot alter another folder."""
    for name in names:
        path = Path(folder, name)
        if path.is_symlink() or (path.is_file() and path.stat().st_nlink > 1):
            path.unlink()


def write_remote_code(cls: type, folder: str | os.PathLike[str]) -> str:
    """Write the module that defines `cls`, and all that it imports, into `folder`. Returns the `auto_map` entry."""
    # A user's subclass cannot be flattened, so the checkpoint names our class that it derives from.
    ours = next(base for base in cls.__mro__ if base.__module__.startswith(f"{__package__}."))
    root = Path(str(sys.modules[ours.__module__].__file__))
    sources = _import_closure(root)
    Path(folder).mkdir(parents=True, exist_ok=True)
    unlink_links(folder, (path.name for path in sources))
    for path, source in sources.items():
        Path(folder, path.name).write_text(_RELATIVE_IMPORT.sub(_flat_import, source), encoding="utf-8")
    return f"{root.stem}.{ours.__name__}"


def class_for(model: Any, cls: type[T]) -> type[T]:
    """The `cls` of the code that `model` runs on, which for remote code is the checkpoint's copy of this package."""
    base = next((x for x in type(model).__mro__ if x.__name__ == "CheckpointModel"), None)
    if base is None or base.__module__.startswith(f"{__package__}."):
        return cls
    module = sys.modules.get(f"{base.__module__.rpartition('.')[0]}.{cls.__module__.rpartition('.')[2]}")
    if not hasattr(module, cls.__name__):
        raise ValueError(
            "This model runs on its checkpoint's copy of an earlier kimi-hf. Import kimi_hf before loading it"
        )
    return getattr(module, cls.__name__)


def _import_closure(root: Path) -> dict[Path, str]:
    sources: dict[Path, str] = {}
    pending = [root]
    while pending:
        path = pending.pop()
        if path not in sources:
            sources[path] = path.read_text(encoding="utf-8")
            for match in _RELATIVE_IMPORT.finditer(sources[path]):
                package = path.parents[len(match["dots"]) - 1]
                pending.append(package / f"{match['module'].replace('.', '/')}.py")
    return sources


def _flat_import(match: re.Match[str]) -> str:
    return f"{match['indent']}from .{match['module'].rpartition('.')[2]} import"
