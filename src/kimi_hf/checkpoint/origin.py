"""Where a saved folder came from. `convert` takes the release's own files from there, and the weights before tuning."""

import os
from pathlib import Path

from .files import folder_at_hand
from .json_files import read_json_object, write_json_object
from .remote_code import unlink_links

ORIGIN = "kimi_hf_origin.json"


def write_origin(loaded_from: str, folder: str | os.PathLike[str]) -> None:
    """Names the first checkpoint in the model's line that is still at hand. `loaded_from` is "" for a new model."""
    source = folder_at_hand(loaded_from) if loaded_from else None
    base = read_origin(source) if source else None
    if source and not (base and folder_at_hand(base)):
        base = _without_home(source.resolve()) if os.path.isdir(loaded_from) else loaded_from
    unlink_links(folder, [ORIGIN])
    write_json_object(Path(folder, ORIGIN), {"base": base})


def read_origin(folder: Path) -> str | None:
    """Gives the folder or the Hub name that a checkpoint was made from."""
    base = read_json_object(folder / ORIGIN).get("base") if (folder / ORIGIN).is_file() else None
    return base if isinstance(base, str) else None


def _without_home(path: Path) -> str:
    """Keeps the home folder out of a path. The folder may be published, and the user's name should not be."""
    home = os.path.expanduser("~")
    return str(Path("~", path.relative_to(home))) if path.is_relative_to(home) else str(path)
