"""Registers the classes with transformers' Auto classes, where they win over a checkpoint's `auto_map`.

It is also the moment at which other libraries' functions are wrapped.
"""

import os
from collections.abc import Iterable
from typing import Any, NoReturn

from transformers import (
    IMAGE_PROCESSOR_MAPPING,
    TOKENIZER_MAPPING,
    AutoConfig,
    AutoImageProcessor,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoProcessor,
    AutoTokenizer,
    PreTrainedConfig,
    TokenizersBackend,
)
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.tokenization_auto import MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS, get_tokenizer_config
from transformers.models.auto.video_processing_auto import (
    VIDEO_PROCESSOR_MAPPING,
    AutoVideoProcessor,  # top-level name needs torchvision
)

from .checkpoint.adapter_guards import PEFT_GUARDS
from .checkpoint.pretrained import CheckpointModel
from .models.dots3_note.modeling_dots3_note import register_dots3_note
from .models.dots3_note.processing_dots3_note import Dots3NoteProcessor
from .models.dspark.configuration_dspark import K3DSparkConfig
from .models.dspark.modeling_dspark import K3DSparkModel
from .models.kimi_k3.configuration_kimi_k3 import KimiK3Config, KimiK3TextConfig, KimiK31Config
from .models.kimi_k3.image_processing_kimi_k3 import KimiK3ImageProcessor
from .models.kimi_k3.modeling_kimi_k3 import (
    KimiK3ForCausalLM,
    KimiK3ForConditionalGeneration,
    KimiK3ForSequenceClassification,
    KimiK3TextForSequenceClassification,
    KimiK3TextModel,
    KimiK31ForConditionalGeneration,
    KimiK31ForSequenceClassification,
)
from .models.kimi_k3.processing_kimi_k3 import KimiK3Processor
from .models.kimi_k3.tokenization_kimi_k3 import KimiK3Tokenizer
from .models.kimi_k25.image_processing_kimi_k25 import Kimi_K25ImageProcessor
from .models.kimi_k25.modeling_kimi_k25 import register_kimi_k25
from .models.kimi_k25.processing_kimi_k25 import Kimi_K25Processor, Kimi_K25VideoProcessor
from .models.kimi_k25.tokenization_kimi_k25 import KimiK25Tokenizer
from .processing.pipeline import PIPELINE_WRAPPERS
from .processing.segments import OPEN
from .processing.templates import keep_messages_plain
from .processing.trl_records import TRL_WRAPPERS
from .training.adapters import PEFT_WRAPPERS, export_arguments
from .upstream.methods import Stock
from .upstream.patches import Wrappers, around, patch_on_import
from .upstream.transformers_internals import add_to_transformers, count_as_native, unlist_native_processor

_ONLY_IN_K3 = ("attn_res_block_size", "routed_expert_hidden_size", "mla_use_output_gate", "dsa_config")
_PLACEHOLDERS = {"<|media_pad|>", "<|audio_comp_pad|>"}  # K2.5's and Dots3-Note's. Without one, no config is read.


def _model_type(path: str | os.PathLike[str], options: dict[str, Any]) -> str:
    return PreTrainedConfig.get_config_dict(path, **options)[0].get("model_type", "")


def _own_tokenizer(path: str | os.PathLike[str], settings: dict[str, Any], options: dict[str, Any]) -> Any:
    """Gives our class, for a folder of K3 or K2.5."""
    if any(token.get("content") == OPEN for token in settings.get("added_tokens_decoder", {}).values()):
        return KimiK3Tokenizer
    return KimiK25Tokenizer if _model_type(path, options) == "kimi_k25" else None


class TikTokenTokenizer:
    """Answers to the class name in the release's `tokenizer_config.json`, by which AutoTokenizer looks it up.

    K2.5 uses the same name, as do Moonshot's other models. Those are given what they would get without this package.
    """

    @staticmethod
    def from_pretrained(path: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
        settings = get_tokenizer_config(path, **kwargs)
        if own := _own_tokenizer(path, settings, kwargs):
            return own.from_pretrained(path, *args, **kwargs)
        if "auto_map" in settings and not _has_native_tokenizer(_model_type(path, kwargs)):
            raise ValueError(
                f"The tokenizer of {path} is custom code, which must be run to load it. "
                "Pass `trust_remote_code=True` to allow that."
            )
        return TokenizersBackend.from_pretrained(path, *args, **kwargs)


count_as_native(TikTokenTokenizer)  # those other models must keep their own code


def _load_tokenizer(
    stock: Stock, cls: type, pretrained_model_name_or_path: str | os.PathLike[str], *args: Any, **kwargs: Any
) -> Any:
    """Loads our tokenizer for a folder of ours.

    AutoTokenizer prefers a folder's code, and then the class that it names, to a registered one.
    """
    path, options = pretrained_model_name_or_path, {key: x for key, x in kwargs.items() if key != "config"}
    if kwargs.get("trust_remote_code"):
        settings = get_tokenizer_config(path, **options)
        if settings.get("tokenizer_class") == TikTokenTokenizer.__name__ and _own_tokenizer(path, settings, options):
            kwargs["trust_remote_code"] = False
    tokenizer = stock(cls, path, *args, **kwargs)
    is_stock = isinstance(tokenizer, TokenizersBackend) and type(tokenizer).__module__.startswith("transformers.")
    if is_stock and not _PLACEHOLDERS.isdisjoint(tokenizer.get_added_vocab()):
        if (model_type := _model_type(path, options)) == "kimi_k25":
            return KimiK25Tokenizer.from_pretrained(path, *args, **options)
        if model_type == "dots3_note":
            keep_messages_plain(tokenizer)
    return tokenizer


class _NoVideoProcessor:
    """Every pipeline tries to load a video processor, and goes on without one if that fails.

    With none registered, it would look for one in the checkpoint's image code: asking to run that, or running it.
    """

    @staticmethod
    def from_dict(*args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError("Kimi K3 takes text and images, and has no video processor.")


def register_processing(config_classes: Iterable[type[PreTrainedConfig]]) -> None:
    """Registers K3's processing classes, and is safe to repeat.

    A config with no vision section gets the tokenizer alone, which AutoProcessor then returns.
    """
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


def register_relatives_processing() -> None:
    """Registers the relatives' processing classes, after their configs. It is safe to repeat."""
    for model_type, processor in (("kimi_k25", Kimi_K25Processor), ("dots3_note", Dots3NoteProcessor)):
        for config in _configs(model_type):
            AutoProcessor.register(config, processor, exist_ok=True)
        unlist_native_processor(model_type)

    # Dots3-Note's folders name Qwen's image and video processors, which must stay as they are for Qwen's models.
    for config in _configs("kimi_k25"):
        backends = dict.fromkeys(("pil", "torchvision"), Kimi_K25ImageProcessor)
        IMAGE_PROCESSOR_MAPPING.register(config, backends, exist_ok=True)
        VIDEO_PROCESSOR_MAPPING.register(config, {"torchvision": Kimi_K25VideoProcessor}, exist_ok=True)


def _configs(model_type: str) -> list[type]:
    """Gives the registered config class, and the native one that it extends."""
    return [base for base in CONFIG_MAPPING[model_type].__mro__ if getattr(base, "model_type", None) == model_type]


def _kimi_linear_or_k3(stock: Stock, cls: type[PreTrainedConfig], config_dict: dict[str, Any], **kwargs: Any) -> Any:
    """Reads a config as Kimi Linear's or as K3's.

    Moonshot saves K3's language model under Kimi Linear's type. Registering that type would take it from both.
    """
    if config_dict.get("hidden_act") != "situ" and not any(config_dict.get(key) for key in _ONLY_IN_K3):
        return stock(cls, config_dict, **kwargs)
    if "name_or_path" not in kwargs:  # which AutoConfig passes
        raise ValueError("This is Kimi K3's language model: load it with `kimi_hf.KimiK3ForCausalLM` or an Auto class")
    return KimiK3TextConfig.from_dict(config_dict, **kwargs)


_AUTO_WRAPPERS: Wrappers = {
    "transformers.models.auto.tokenization_auto": {"AutoTokenizer.from_pretrained": around(_load_tokenizer)},
    "transformers.models.kimi_linear.configuration_kimi_linear": {
        "KimiLinearConfig.from_dict": around(_kimi_linear_or_k3)
    },
}


def register() -> None:
    """Registers every class and wraps other libraries' functions. It is safe to repeat."""
    for config in (KimiK3Config, KimiK31Config, KimiK3TextConfig, K3DSparkConfig):
        AutoConfig.register(config.model_type, config, exist_ok=True)
    for auto_class in (AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText):
        auto_class.register(KimiK3Config, KimiK3ForConditionalGeneration, exist_ok=True)
        auto_class.register(KimiK31Config, KimiK31ForConditionalGeneration, exist_ok=True)
    AutoModel.register(KimiK3TextConfig, KimiK3TextModel, exist_ok=True)
    AutoModelForCausalLM.register(KimiK3TextConfig, KimiK3ForCausalLM, exist_ok=True)
    AutoModelForSequenceClassification.register(KimiK3Config, KimiK3ForSequenceClassification, exist_ok=True)
    AutoModelForSequenceClassification.register(KimiK31Config, KimiK31ForSequenceClassification, exist_ok=True)
    AutoModelForSequenceClassification.register(KimiK3TextConfig, KimiK3TextForSequenceClassification, exist_ok=True)
    AutoModel.register(K3DSparkConfig, K3DSparkModel, exist_ok=True)
    for model in (KimiK3ForConditionalGeneration, KimiK31ForConditionalGeneration, KimiK3ForCausalLM):
        add_to_transformers(model)
    CheckpointModel._export_arguments = export_arguments  # type: ignore[method-assign, assignment]
    register_kimi_k25()
    register_dots3_note()
    register_processing((KimiK3Config, KimiK31Config, KimiK3TextConfig))
    register_relatives_processing()
    patch_on_import(_AUTO_WRAPPERS, PIPELINE_WRAPPERS, TRL_WRAPPERS, PEFT_GUARDS, PEFT_WRAPPERS)
