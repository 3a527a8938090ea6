"""Kimi K2.5's processor: transformers' own, without torchvision."""

from typing import Any

from transformers.models.kimi_k25.processing_kimi_k25 import Kimi_K25Processor as NativeProcessor

from ..chat.templated_processing import TemplatedProcessor
from .chat_kimi_k25 import add_tools, keep_reasoning
from .image_processing_kimi_k25 import Kimi_K25ImageProcessor
from .tokenization_kimi_k25 import KimiK25Tokenizer
from .video_processing_kimi_k25 import Kimi_K25VideoProcessor

_VIDEO_PLACEHOLDER = "<|kimi_k25_video_placeholder|>"


class Kimi_K25Processor(TemplatedProcessor, NativeProcessor):
    """Takes text, images and video. It keeps the native name, so what it saves also loads in plain transformers."""

    media_kinds = ("image", "video")
    part_classes = {
        "image_processor": Kimi_K25ImageProcessor,
        "tokenizer": KimiK25Tokenizer,
        "video_processor": Kimi_K25VideoProcessor,
    }

    _before_escaping, _after_escaping = staticmethod(add_tools), staticmethod(keep_reasoning)  # type: ignore[assignment]

    def __init__(self, image_processor: Any, tokenizer: Any, video_processor: Any, chat_template: Any = None) -> None:
        # No token in the release. Here it takes the first id after the vocabulary, where the model expects it.
        if not hasattr(tokenizer, "video_token") and _VIDEO_PLACEHOLDER not in tokenizer.added_tokens_encoder:
            tokenizer.add_tokens([_VIDEO_PLACEHOLDER], special_tokens=True)
        super().__init__(image_processor, tokenizer, video_processor, chat_template=chat_template)
        self._adopt_parts()
