"""What the tokenizers and processors of every family share."""

import json
import os
from pathlib import Path
from typing import Any

from transformers.utils import PushToHubMixin

from ..checkpoint.json_files import check_processor_files
from ..checkpoint.remote_code import unlink_links


class SavedWithCode(PushToHubMixin):
    """Saves a folder that loads, with `trust_remote_code=True`, where this package is not installed."""

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
        check_processor_files(pretrained_model_name_or_path, kwargs.get("subfolder"))
        return super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)  # type: ignore[misc]

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], push_to_hub: bool = False, **kwargs: Any
    ) -> tuple[str, ...]:
        """Write the settings and the code. Symbolic links in their place are replaced, never written through."""
        folder = Path(save_directory)
        folder.mkdir(parents=True, exist_ok=True)
        files = self._write_files(folder)
        if push_to_hub:
            self.push_to_hub(kwargs.pop("repo_id", folder.name), **kwargs)
        return tuple(map(str, files))

    def _write_files(self, folder: Path) -> list[Path]:
        raise NotImplementedError


def write_json(path: Path, settings: dict[str, Any]) -> Path:
    text = json.dumps(settings, indent=2, ensure_ascii=False) + "\n"
    unlink_links(path.parent, [path.name])
    path.write_text(text, encoding="utf-8")
    return path
