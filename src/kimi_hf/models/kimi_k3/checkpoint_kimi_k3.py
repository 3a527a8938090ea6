"""What kind of K3 a checkpoint is, and which files hold its weights."""

import json
import os
from pathlib import Path, PurePosixPath

from transformers import PreTrainedConfig
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from .modeling_kimi_k3 import KimiK3ForCausalLM, KimiK3ForConditionalGeneration

ModelClass = type[KimiK3ForConditionalGeneration] | type[KimiK3ForCausalLM]


def model_class_of(checkpoint: str | os.PathLike[str]) -> ModelClass:
    """Unlike the Auto classes, this also takes a text-only K3 that calls itself `kimi_linear`, as Moonshot's does."""
    model_type = PreTrainedConfig.get_config_dict(checkpoint)[0].get("model_type")
    if model_type == "kimi_k3":
        return KimiK3ForConditionalGeneration
    if model_type in ("kimi_k3_text", "kimi_linear"):
        return KimiK3ForCausalLM
    found = f"has the model type {model_type!r}" if model_type else "has no config.json that names a model type"
    raise ValueError(f"{checkpoint} is not a Kimi K3 checkpoint: it {found}")


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files of a local checkpoint. Raises if one is missing or lies outside the folder."""
    if (folder / SAFE_WEIGHTS_NAME).is_file():
        return [folder / SAFE_WEIGHTS_NAME]
    if not (index := folder / SAFE_WEIGHTS_INDEX_NAME).is_file():
        raise FileNotFoundError(f"{folder} has neither {SAFE_WEIGHTS_NAME} nor {SAFE_WEIGHTS_INDEX_NAME}")
    try:
        names = [PurePosixPath(name) for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{index} is not a weight index ({error})") from error
    for name in names:
        if name.is_absolute() or ".." in name.parts or name.suffix != ".safetensors":
            raise ValueError(f"{index} names {name}, which is not a safetensors file inside the checkpoint")
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{folder / name} is in the index, but is missing")
    return [folder / name for name in names]
