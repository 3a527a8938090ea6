"""Reads a draft of either kind as it was published."""

import json
import os
from pathlib import Path
from typing import Any

from safetensors import safe_open
from transformers import PreTrainedConfig
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from .modeling_dspark import DraftModel, DSparkDraftModel, K3DSparkModel

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


def load_draft(path: str | os.PathLike[str], *, hidden_states_kind: str | None = None, **kwargs: Any) -> DraftModel:
    """A DSpark draft from a folder or the Hub, for `model.generate(..., assistant_model=draft)`.

    `hidden_states_kind`, "raw" or "materialized", overrides which of the target's states it reads. Other arguments,
    such as `dtype` and `device_map`, go to `from_pretrained`.
    """
    hub = {key: kwargs[key] for key in _HUB_OPTIONS if key in kwargs}
    model_class, config = read_draft_config(path, **hub)
    if hidden_states_kind is not None:
        config.hidden_states_kind = hidden_states_kind
    names = _tensor_names(path, hub)
    for key, name in (("has_lm_head", "lm_head.weight"), ("has_d2t", "d2t")):
        if name in names:
            setattr(config, key, True)
    return model_class.from_pretrained(path, config=config, **kwargs)


def read_draft_config(path: str | os.PathLike[str], **hub: Any) -> tuple[type[DraftModel], Any]:
    if os.fspath(path).startswith((".", "/")) and not Path(path).is_dir():
        raise FileNotFoundError(f"{path} is not a folder")
    settings = PreTrainedConfig.get_config_dict(path, **hub)[0]
    model_type = settings.get("model_type")
    if model_type == "k3_dspark":
        return K3DSparkModel, K3DSparkModel.config_class.from_dict(settings)
    if model_type == "qwen3" and "DSparkDraftModel" in (settings.get("architectures") or ()):
        return DSparkDraftModel, DSparkDraftModel.config_class.from_dict(settings)
    found = f"is a {model_type!r} model of {settings.get('architectures')}" if model_type else "has no config.json"
    raise ValueError(f"{path} is not a DSpark draft: it {found}")


def _tensor_names(path: str | os.PathLike[str], hub: dict[str, Any]) -> list[str]:
    """The config does not say whether a draft has a head of its own."""
    if file := cached_file(path, SAFE_WEIGHTS_NAME, _raise_exceptions_for_missing_entries=False, **hub):
        with safe_open(file, "pt") as tensors:
            return list(tensors.keys())
    if index := cached_file(path, SAFE_WEIGHTS_INDEX_NAME, _raise_exceptions_for_missing_entries=False, **hub):
        return list(json.loads(Path(index).read_bytes())["weight_map"])
    raise FileNotFoundError(f"{path} has neither {SAFE_WEIGHTS_NAME} nor {SAFE_WEIGHTS_INDEX_NAME}")
