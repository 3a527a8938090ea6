"""Which of kimi-hf's classes reads a checkpoint."""

import os
from typing import Any

from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from .checkpoint_files import Checkpoint, Source, read_settings
from .checkpoint_model import CheckpointModel

# Moonshot's text-only K3 goes by a name that means another model to the Auto classes.
_ALIASES = {"kimi_linear": "kimi_k3_text"}


def model_class_of(checkpoint: str | os.PathLike[str]) -> Any:
    """The class that takes all of it, towers included. None of the checkpoint's code runs."""
    model_type = str(read_settings(checkpoint, "a checkpoint").get("model_type"))
    if (name := _ALIASES.get(model_type, model_type)) in CONFIG_MAPPING:
        for classes in (MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING):
            if (found := classes.get(CONFIG_MAPPING[name], None)) is not None and issubclass(found, CheckpointModel):
                return found
    raise ValueError(f"{checkpoint} has the model type {model_type!r}; kimi-hf reads Kimi K3, K2.5 and Dots3-Note")


def outline(name: str | os.PathLike[str], mapped: bool = False) -> tuple[Any, Checkpoint]:
    """A checkpoint that has passed the checks of `from_pretrained`, and its model on the meta device."""
    model_class = model_class_of(name)
    config = model_class.config_class.from_pretrained(name)
    checkpoint = Checkpoint.open(Source.of(name, {}), mapped=mapped)
    return model_class._outline(config, checkpoint), checkpoint
