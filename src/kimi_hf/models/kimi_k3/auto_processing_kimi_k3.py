"""Registers K3's tokenizer, image processor and processor with the Auto classes."""

import os
from collections.abc import Iterable
from typing import Any, NoReturn

from transformers import (
    TOKENIZER_MAPPING,
    AutoImageProcessor,
    AutoProcessor,
    AutoTokenizer,
    PreTrainedConfig,
    TokenizersBackend,
)
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.tokenization_auto import MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS, get_tokenizer_config
from transformers.models.auto.video_processing_auto import AutoVideoProcessor  # top-level name needs torchvision

from ..kimi_k25.tokenization_kimi_k25 import KimiK25Tokenizer
from .image_processing_kimi_k3 import KimiK3ImageProcessor
from .processing_kimi_k3 import KimiK3Processor
from .segments_kimi_k3 import OPEN
from .tokenization_kimi_k3 import KimiK3Tokenizer


class TikTokenTokenizer:
    """Answers to the class name in the release's `tokenizer_config.json`, by which AutoTokenizer looks it up.

    K2.5 uses the same name, as do Moonshot's other models. Those are given what they would get without this package.
    """

    # AutoTokenizer prefers a class from outside transformers to a checkpoint's own code, even when that is trusted.
    # Those other models must keep theirs.
    __module__ = TokenizersBackend.__module__

    @staticmethod
    def from_pretrained(path: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
        settings = get_tokenizer_config(path, **kwargs)
        if any(token.get("content") == OPEN for token in settings.get("added_tokens_decoder", {}).values()):
            return KimiK3Tokenizer.from_pretrained(path, *args, **kwargs)
        model_type = PreTrainedConfig.get_config_dict(path, **kwargs)[0].get("model_type", "")
        if model_type == "kimi_k25":
            return KimiK25Tokenizer.from_pretrained(path, *args, **kwargs)
        if "auto_map" in settings and not _has_native_tokenizer(model_type):
            raise ValueError(
                f"The tokenizer of {path} is custom code, which must be run to load it. "
                "Pass `trust_remote_code=True` to allow that."
            )
        return TokenizersBackend.from_pretrained(path, *args, **kwargs)


class _NoVideoProcessor:
    """Every pipeline tries to load a video processor, and goes on without one if that fails.

    With none registered, it would look for one in the checkpoint's image code: asking to run that, or running it.
    """

    @staticmethod
    def from_dict(*args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError("Kimi K3 takes text and images, and has no video processor.")


def register_processing(config_classes: Iterable[type[PreTrainedConfig]]) -> None:
    """Safe to repeat. A config with no vision section gets the tokenizer alone, which AutoProcessor then returns."""
    for config_class in config_classes:
        # Each call also records the class by name. The last one is what the config maps to.
        AutoTokenizer.register(config_class, TikTokenTokenizer, exist_ok=True)
        AutoTokenizer.register(config_class, KimiK3Tokenizer, exist_ok=True)
        AutoVideoProcessor.register(config_class, _NoVideoProcessor, exist_ok=True)
        if "vision_config" in config_class.sub_configs:
            classes: dict[str, type] = {"pil": KimiK3ImageProcessor}
            AutoImageProcessor.register(config_class, image_processor_classes=classes, exist_ok=True)
            AutoProcessor.register(config_class, KimiK3Processor, exist_ok=True)


def _has_native_tokenizer(model_type: str) -> bool:
    if model_type in MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS:
        return True
    return model_type in CONFIG_MAPPING and CONFIG_MAPPING[model_type] in TOKENIZER_MAPPING
