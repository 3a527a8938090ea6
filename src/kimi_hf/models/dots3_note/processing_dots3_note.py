"""Dots3-Note's processor: transformers' own, without torchvision or librosa."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import AutoTokenizer, PreTrainedTokenizerBase
from transformers.image_processing_backends import PilBackend
from transformers.models.dots3_note.feature_extraction_dots3_note import Dots3NoteFeatureExtractor as NativeExtractor
from transformers.models.dots3_note.processing_dots3_note import Dots3NoteProcessor as NativeProcessor
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil
from transformers.models.qwen3_vl.video_processing_qwen3_vl import Qwen3VLVideoProcessor, smart_resize
from transformers.video_utils import VideoMetadata

from ...processing.images import load_images, mean_and_std, normalized, on_white, resized_pixels
from ...processing.limits import WithMediaLimits
from ...processing.templated_processor import TemplatedProcessor
from ...processing.video import FrameProcessor
from ...upstream.methods import ImageProcessing, SoundProcessing, Stock


class _Resizing(PilBackend):
    """Does the resizing. It comes after Qwen's class in the bases, which works out the size."""

    def resize(self, image: np.ndarray, size: Any, resample: int, **kwargs: Any) -> np.ndarray:
        picture = Image.fromarray(image.transpose(1, 2, 0))
        return resized_pixels(picture, (size.width, size.height), resample).transpose(2, 0, 1)


class Dots3NoteImageProcessor(WithMediaLimits, Qwen2VLImageProcessorPil, _Resizing):
    @ImageProcessing.prepare_images
    def _open_images(self, stock: Stock, images: Any, **kwargs: Any) -> Iterator[np.ndarray]:
        """Gives [3, height, width] arrays, one at a time, so that only the shrunk images add up."""
        mean_and_std(kwargs)
        return (np.asarray(on_white(image)).transpose(2, 0, 1) for image in load_images(images, self._limits))

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"image_processor_type": "Qwen2VLImageProcessor"}  # which plain transformers reads


class Dots3NoteVideoProcessor(FrameProcessor, Qwen3VLVideoProcessor):
    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"video_processor_type": "Qwen3VLVideoProcessor"}

    def _frame_size(
        self, metadata: VideoMetadata, num_frames: int, options: dict[str, Any]
    ) -> tuple[tuple[int, int], int]:
        patch, window = options["patch_size"], options["patch_size"] * options["merge_size"]
        least, most = options["size"].shortest_edge, options["size"].longest_edge  # pixels of all frames together
        if options["cap_pixels_per_frame"]:
            allowed = min(options["max_video_tokens"] * window**2, most // num_frames)
            most = num_frames * max(allowed, int(least * 1.05))
        together = options["temporal_patch_size"]
        frames = max(num_frames, together)  # `patchify` repeats the last frame
        height, width = smart_resize(frames, metadata.height, metadata.width, together, window, least, most)
        return (width, height), (width // patch) * (height // patch)

    def _patches(self, clips: list[list[np.ndarray]], options: dict[str, Any]) -> dict[str, Any]:
        sizes = [options[name] for name in ("patch_size", "merge_size", "temporal_patch_size")]
        pieces, grids = [], []
        while clips:
            video = torch.from_numpy(np.stack([frame.transpose(2, 0, 1) for frame in clips.pop(0)])).contiguous()
            patches, *grid = self.patchify(video[None], *sizes)
            pieces.append(patches[0].unflatten(1, (3, -1)).numpy())
            grids.append(grid)
        values = normalized(pieces, options["image_mean"], options["image_std"])
        return {"pixel_values_videos": values.reshape(len(values), -1), "video_grid_thw": np.array(grids, np.int64)}


class Dots3NoteFeatureExtractor(NativeExtractor):
    @SoundProcessing.spectra
    def _by_chunk(self, stock: Stock, waveform: np.ndarray, device: str = "cpu") -> np.ndarray:
        """Takes [chunks, samples] a chunk at a time: the spectra of a long sound, all at once, take gigabytes."""
        return np.concatenate([stock(chunk[None], device) for chunk in waveform])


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
        tokenizer: PreTrainedTokenizerBase,
        video_processor: Any,
        feature_extractor: Any,
        chat_template: Any = None,
    ) -> None:
        super().__init__(image_processor, tokenizer, video_processor, feature_extractor, chat_template)
        self._adopt_parts()
