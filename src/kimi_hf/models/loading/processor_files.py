"""The tokenizer's and the processor's files. transformers reads them after the weights, and seldom names a bad one."""

import json
import os
from pathlib import Path

from ...json_files import read_json_object, refuse_lfs_pointer

VOCABULARIES = ("tokenizer.json", "tiktoken.model", "vocab.json")
_NAMES = (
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
    """Raises, naming the file, for any that transformers could not read. A folder need not have them."""
    for path in filter(Path.is_file, (Path(folder, subfolder or "", name) for name in _NAMES)):
        refuse_lfs_pointer(path)
        if path.suffix == ".json":
            read_json_object(path)
            with open(path, "rb") as stream:
                if json.detect_encoding(stream.read(4)) != "utf-8":
                    raise ValueError(
                        f"{path} has a byte-order mark or is not UTF-8, so transformers cannot read it. "
                        "Save it as UTF-8 without the mark"
                    )
