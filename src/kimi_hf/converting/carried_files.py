"""All but the weights of a converted checkpoint. Serving engines read the release's own files, so they are copied."""

import shutil
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig
from transformers.utils import ADAPTER_CONFIG_NAME, CHAT_TEMPLATE_DIR, CONFIG_NAME, GENERATION_CONFIG_NAME

from ..checkpoint.adapter_base import BASE_RECORD
from ..checkpoint.files import check_copyable
from ..checkpoint.json_files import PROCESSOR_FILES, read_json_object, write_json_object
from ..checkpoint.origin import ORIGIN
from ..formats.modelslim import DESCRIPTION_NAME
from ..ops.kernel_loader import KERNEL_FOLDER
from ..processing.vocabulary import reserved_name

COMPANION_PATTERNS = ("*.jinja", "*.json", "*.model", "*.py", "*.txt", "LICENSE*", "NOTICE*", f"{KERNEL_FOLDER}/*")
_TOKENIZER, _TOKENIZER_SETTINGS = "tokenizer.json", "tokenizer_config.json"
_OF_A_RUN = ("run_settings.json", "trainer_state.json")
_LEFT_BEHIND = (CONFIG_NAME, DESCRIPTION_NAME, ADAPTER_CONFIG_NAME, BASE_RECORD, ORIGIN, *_OF_A_RUN)
_THE_USERS_OWN = (GENERATION_CONFIG_NAME, "chat_template.", CHAT_TEMPLATE_DIR)  # the starts of their names
# Saving and training set these, and they say nothing of the model.
_INCIDENTAL = (
    *("_name_or_path", "architectures", "auto_map", "dtype", "quantization_config", "transformers_version"),
    "use_cache",
)


def list_companions(source: Path, release: Path) -> dict[str, Path]:
    """Lists by name the vocabulary, the processor's settings, the licence, and the code that `auto_map` names.

    They are the release's, but for the settings of generation and the chat templates, which a user may have changed.
    """
    own = {name: file for name, file in _companions(source) if name.startswith(_THE_USERS_OWN)}
    return dict(_companions(release)) | own


def copy_companions(files: dict[str, Path], folder: Path) -> None:
    """Copies the files' bytes, so that nothing is shared with the source and a read-only file gives a writable copy."""
    for name, file in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, folder / name)


def absent_code(folder: Path) -> list[str]:
    """Lists the files that the tokenizer's and the processor's `auto_map`s name, and that the folder lacks."""
    files = (folder / name for name in PROCESSOR_FILES if name.endswith("_config.json") and (folder / name).is_file())
    entries = (entry for file in files for entry in read_json_object(file).get("auto_map", {}).values())
    classes = (name for entry in entries for name in (entry if isinstance(entry, list) else [entry]))
    modules = {f"{name.partition('.')[0]}.py" for name in classes if name and "--" not in name}  # or of another repo
    return sorted(name for name in modules if not (folder / name).is_file())


def settings_in_form_of(release: Path, config: PreTrainedConfig) -> dict[str, Any]:
    """Gives the release's config.json, with each setting in which `config` differs from it.

    As transformers saves them, the relatives' configs have keys, sections and class names that engines do not read.
    """
    settings, before = read_json_object(release / CONFIG_NAME), type(config).from_pretrained(release)
    parts: list[Any] = [(settings, before, config)]
    for name in config.sub_configs:
        section = settings.get(name) or (settings if name == "text_config" else None)  # Dots3-Note's is the top
        parts.append((section, getattr(before, name), getattr(config, name)))
    for section, old, new in parts:
        if section is not None and old is not None and new is not None:
            known, ignored = old.to_dict(), (*_INCIDENTAL, *config.sub_configs)
            section |= {key: x for key, x in new.to_dict().items() if key not in ignored and known.get(key) != x}
    return settings


def write_config(
    config: dict[str, Any],
    folder: Path,
    converted: bool,
    quantization: dict[str, Any] | None,
    rotated: bool,
    vocab_size: int | None,
    merged_adapters: Sequence[str],
) -> None:
    """Writes `config` with its quantisation, and its new type if the weights are `converted` to bfloat16.

    `rotated` marks the weights as rotated by QuaRot, for a folder with no other sign of that.
    """
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    for section in (config, *(value for value in config.values() if isinstance(value, dict))):
        section.pop("quantization_config", None)
        section |= {key: "bfloat16" for key in ("dtype", "torch_dtype") if converted and section.get(key)}
    if converted and not config.get("torch_dtype"):
        config["dtype"] = "bfloat16"
    added = {"quantization_config": quantization, "quarot": rotated, "merged_adapters": list(merged_adapters)}
    text |= {key: value for key, value in added.items() if value}
    for section in (config, text) if vocab_size else ():
        section |= {"vocab_size": vocab_size} if section is text or "vocab_size" in section else {}
    write_json_object(folder / CONFIG_NAME, config)


def carry_added_tokens(tuned: Path, folder: Path, vocab_size: int) -> None:
    """Adds the tokens saved with an adapter or a tuned model. The tokenizer's class stays, for the engines."""
    theirs, ours = _added_tokens(tuned), _added_tokens(folder)
    # K2.5's processor adds a placeholder of its own, beyond the vocabulary.
    named = {n: token for n, token in theirs.items() if n < vocab_size and token["content"] != reserved_name(n)}
    new = {number: token for number, token in named.items() if number not in ours}
    if not new or not (folder / _TOKENIZER_SETTINGS).is_file():
        return
    if (tuned / _TOKENIZER).is_file():
        # Without that file, K2.5's tokenizer has no ids beyond its reserved ones.
        backend = read_json_object((folder if (folder / _TOKENIZER).is_file() else tuned) / _TOKENIZER)
        listed = read_json_object(tuned / _TOKENIZER)["added_tokens"]
        write_json_object(folder / _TOKENIZER, backend | {"added_tokens": listed})
    if known := (settings := read_json_object(folder / _TOKENIZER_SETTINGS)).get("added_tokens_decoder"):
        write_json_object(folder / _TOKENIZER_SETTINGS, settings | {"added_tokens_decoder": known | new})


def _added_tokens(folder: Path) -> dict[int, dict[str, Any]]:
    """Gives a folder's added tokens by id, from either of the files that list them."""
    backend, settings = (
        read_json_object(folder / name) if (folder / name).is_file() else {}
        for name in (_TOKENIZER, _TOKENIZER_SETTINGS)
    )
    tokens = {token.pop("id"): token for token in backend.get("added_tokens", ())}
    return tokens | {int(number): token for number, token in (settings.get("added_tokens_decoder") or {}).items()}


def _companions(folder: Path) -> Iterator[tuple[str, Path]]:
    nested = (x for name in (CHAT_TEMPLATE_DIR, KERNEL_FOLDER) for x in (folder / name).rglob("*"))
    for path in (*folder.iterdir(), *nested):
        name = path.relative_to(folder).as_posix()
        unwanted = name.startswith(".") or name in _LEFT_BEHIND or ".index." in name or "__pycache__" in name
        if not unwanted and not path.is_dir() and any(fnmatchcase(name, pattern) for pattern in COMPANION_PATTERNS):
            check_copyable(folder, path)
            yield name, path
