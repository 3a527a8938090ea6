"""Reads a draft of either kind as it was published."""

import os
from typing import Any

from ..loading.checkpoint_files import Checkpoint, Source, read_settings
from .modeling_dspark import DraftModel, DSparkDraftModel, K3DSparkModel


def load_draft(path: str | os.PathLike[str], *, hidden_states_kind: str | None = None, **kwargs: Any) -> DraftModel:
    """A DSpark draft from a folder or the Hub, for `model.generate(..., assistant_model=draft)`.

    `hidden_states_kind`, "raw" or "materialized", overrides which of the target's states it reads. Other arguments,
    such as `dtype` and `device_map`, go to `from_pretrained`.
    """
    model_class, config = read_draft_config(path, **kwargs)
    if hidden_states_kind is not None:
        config.hidden_states_kind = hidden_states_kind
    # The config does not say whether a draft has a head of its own.
    tensors = Checkpoint.open(Source.of(path, kwargs), kwargs.get("variant")).tensors
    for key, name in (("has_lm_head", "lm_head.weight"), ("has_d2t", "d2t")):
        if name in tensors:
            setattr(config, key, True)
            config.draft_vocab_size = tensors[name].shape[0]
    return model_class.from_pretrained(path, config=config, **kwargs)


def read_draft_config(path: str | os.PathLike[str], /, **options: Any) -> tuple[type[DraftModel], Any]:
    settings = read_settings(path, "a DSpark draft", **options)
    model_type = settings.get("model_type")
    if model_type == "k3_dspark":
        return K3DSparkModel, K3DSparkModel.config_class.from_dict(settings)
    if model_type == "qwen3" and "DSparkDraftModel" in (settings.get("architectures") or ()):
        return DSparkDraftModel, DSparkDraftModel.config_class.from_dict(settings)
    raise ValueError(f"{path} is not a DSpark draft: it is a {model_type!r} model, {settings.get('architectures')}")
