"""Registers K2.5's and Dots3-Note's processors with the Auto classes, in place of the ones that need torchvision."""

from transformers import IMAGE_PROCESSOR_MAPPING, AutoProcessor
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.models.auto.video_processing_auto import VIDEO_PROCESSOR_MAPPING

from .dots3_note.processing_dots3_note import Dots3NoteProcessor
from .kimi_k25.image_processing_kimi_k25 import Kimi_K25ImageProcessor
from .kimi_k25.processing_kimi_k25 import Kimi_K25Processor
from .kimi_k25.video_processing_kimi_k25 import Kimi_K25VideoProcessor


def register_relatives_processing() -> None:
    """Call it after the configs are registered. Safe to repeat."""
    for model_type, processor in (("kimi_k25", Kimi_K25Processor), ("dots3_note", Dots3NoteProcessor)):
        for config in _configs(model_type):
            AutoProcessor.register(config, processor, exist_ok=True)
        # A folder that names its processor is looked up in this table first, and only then among registered classes.
        PROCESSOR_MAPPING_NAMES.pop(model_type, None)

    # Dots3-Note's folders name Qwen's image and video processors, which must stay as they are for Qwen's models.
    for config in _configs("kimi_k25"):
        backends = dict.fromkeys(("pil", "torchvision"), Kimi_K25ImageProcessor)
        IMAGE_PROCESSOR_MAPPING.register(config, backends, exist_ok=True)
        VIDEO_PROCESSOR_MAPPING.register(config, {"torchvision": Kimi_K25VideoProcessor}, exist_ok=True)


def _configs(model_type: str) -> list[type]:
    """The registered config class, and the native one that it extends."""
    return [base for base in CONFIG_MAPPING[model_type].__mro__ if getattr(base, "model_type", None) == model_type]
