"""All but the weights of a converted checkpoint. Serving engines read the source's own files, so they are copied."""

import shutil
from pathlib import Path
from typing import Any

from transformers.utils import ADAPTER_CONFIG_NAME, CHAT_TEMPLATE_DIR, CONFIG_NAME

from ..checkpoint.adapter_base import BASE_RECORD
from ..checkpoint.json_files import read_json_object, write_json_object
from ..formats.modelslim import DESCRIPTION_NAME
from ..ops.kernel_loader import KERNEL_FOLDER

_SUFFIXES = (".jinja", ".json", ".model", ".py", ".txt")
_TOKENIZER, _TOKENIZER_SETTINGS = "tokenizer.json", "tokenizer_config.json"
_LEFT_BEHIND = (CONFIG_NAME, DESCRIPTION_NAME, ADAPTER_CONFIG_NAME, BASE_RECORD)


def copy_companions(source: Path, folder: Path) -> None:
    """The vocabulary, the processor's and generation's settings, the licence, and the code that `auto_map` names."""
    for path in source.iterdir():
        if path.name.startswith(".") or path.name in _LEFT_BEHIND or ".index." in path.name:
            continue
        if path.is_dir() and path.name in (CHAT_TEMPLATE_DIR, KERNEL_FOLDER):
            for inner in path.rglob("*"):
                if inner.is_file() and "__pycache__" not in inner.parts:
                    _copy(inner, folder / inner.relative_to(source))
        elif not path.is_dir() and (path.suffix in _SUFFIXES or path.name.startswith(("LICENSE", "NOTICE"))):
            _copy(path, folder / path.name)


def write_config(
    source: Path, folder: Path, quantization: dict[str, Any] | None, rotated: bool, vocab_size: int | None
) -> None:
    """The source's keys, but for its type and quantisation. `rotated` is for a folder with no other sign of that."""
    config = read_json_object(source / CONFIG_NAME)
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    for section in (config, *(value for value in config.values() if isinstance(value, dict))):
        section.pop("quantization_config", None)
        section |= {key: "bfloat16" for key in ("dtype", "torch_dtype") if section.get(key)}
    if not config.get("torch_dtype"):
        config["dtype"] = "bfloat16"
    text |= ({"quantization_config": quantization} if quantization else {}) | ({"quarot": True} if rotated else {})
    for section in (config, text) if vocab_size else ():
        section |= {"vocab_size": vocab_size} if section is text or "vocab_size" in section else {}
    write_json_object(folder / CONFIG_NAME, config)


def carry_added_tokens(adapter: Path, folder: Path) -> None:
    """From the tokenizer that was saved with an adapter. The source's class stays, for the engines."""
    if (adapter / _TOKENIZER).is_file() and (folder / _TOKENIZER).is_file():
        theirs, ours = (read_json_object(x / _TOKENIZER) for x in (adapter, folder))
        added = {token["id"]: token for token in theirs.get("added_tokens", ())}
        if added.keys() - {token["id"] for token in ours.get("added_tokens", ())}:
            write_json_object(folder / _TOKENIZER, ours | {"added_tokens": list(added.values())})
    if (adapter / _TOKENIZER_SETTINGS).is_file() and (folder / _TOKENIZER_SETTINGS).is_file():
        theirs, ours = (read_json_object(x / _TOKENIZER_SETTINGS) for x in (adapter, folder))
        known = ours.get("added_tokens_decoder") or {}
        if new := {key: x for key, x in (theirs.get("added_tokens_decoder") or {}).items() if key not in known}:
            write_json_object(folder / _TOKENIZER_SETTINGS, ours | {"added_tokens_decoder": known | new})


def _copy(file: Path, target: Path) -> None:
    """Its bytes, so that nothing is shared with the source and a read-only one gives a writable copy."""
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(file, target)
