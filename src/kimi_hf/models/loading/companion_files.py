"""All but the weights of a checkpoint that is made from another: its config, code, vocabulary and processor."""

import shutil
from pathlib import Path
from typing import Any

from transformers import PROCESSOR_MAPPING, TOKENIZER_MAPPING
from transformers.utils import GENERATION_CONFIG_NAME, IMAGE_PROCESSOR_NAME, PROCESSOR_NAME

from ...json_files import read_json_object, write_json_object


def write_companions(model_class: Any, config: Any, source: Path, folder: Path) -> None:
    """None of the source's code is run or copied."""
    if (source / GENERATION_CONFIG_NAME).is_file():
        write_json_object(folder / GENERATION_CONFIG_NAME, read_json_object(source / GENERATION_CONFIG_NAME))
    if (source / "LICENSE").is_file():
        shutil.copyfile(source / "LICENSE", folder / "LICENSE")
    if any((source / name).is_file() for name in ("tiktoken.model", "tokenizer.json")):
        sees = any((source / name).is_file() for name in (IMAGE_PROCESSOR_NAME, PROCESSOR_NAME))
        encoders = PROCESSOR_MAPPING if sees and type(config) in PROCESSOR_MAPPING else TOKENIZER_MAPPING
        encoders[type(config)].from_pretrained(source).save_pretrained(folder)
    model_class._save_config(config, folder)
