"""Dots3-Note's processor: transformers' own, without torchvision or librosa."""

from typing import Any

import numpy as np
from transformers import AutoTokenizer
from transformers.models.dots3_note.feature_extraction_dots3_note import Dots3NoteFeatureExtractor as NativeExtractor
from transformers.models.dots3_note.processing_dots3_note import Dots3NoteProcessor as NativeProcessor

from ..chat.templated_processing import TemplatedProcessor
from .vision_processing_dots3_note import Dots3NoteImageProcessor, Dots3NoteVideoProcessor


class Dots3NoteFeatureExtractor(NativeExtractor):
    def _torch_extract_fbank_features(self, waveform: np.ndarray, device: str = "cpu") -> np.ndarray:
        """[chunks, samples], a chunk at a time: the spectra of a long sound, all at once, take gigabytes."""
        extract = super()._torch_extract_fbank_features
        return np.concatenate([extract(chunk[None], device) for chunk in waveform])


class Dots3NoteProcessor(TemplatedProcessor, NativeProcessor):
    """Takes text, images, video and audio. It keeps the native name, so what it saves loads in plain transformers."""

    media_kinds = ("image", "video", "audio")
    part_classes = {
        "image_processor": Dots3NoteImageProcessor,
        "tokenizer": AutoTokenizer,
        "video_processor": Dots3NoteVideoProcessor,
        "feature_extractor": Dots3NoteFeatureExtractor,
    }

    def __init__(
        self,
        image_processor: Any,
        tokenizer: Any,
        video_processor: Any,
        feature_extractor: Any,
        chat_template: Any = None,
    ) -> None:
        super().__init__(image_processor, tokenizer, video_processor, feature_extractor, chat_template)
        self._adopt_parts()
