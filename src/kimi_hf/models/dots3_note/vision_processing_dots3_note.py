"""Dots3-Note's image and video processors: Qwen's, with kimi-hf's loading and limits, and without torchvision."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers.image_processing_backends import PilBackend
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil
from transformers.models.qwen3_vl.video_processing_qwen3_vl import Qwen3VLVideoProcessor, smart_resize
from transformers.video_utils import VideoMetadata

from ..media.frame_processing import FrameProcessor
from ..media.image_loading import flatten_images, load_rgb, resized_pixels
from ..media.media_limits import WithMediaLimits
from ..media.patch_layout import mean_and_std, normalized


class _Resizing(PilBackend):
    """Comes after Qwen's class, which works out the size."""

    def resize(self, image: np.ndarray, size: Any, resample: int, **kwargs: Any) -> np.ndarray:
        picture = Image.fromarray(image.transpose(1, 2, 0))
        return resized_pixels(picture, (size.width, size.height), resample).transpose(2, 0, 1)


class Dots3NoteImageProcessor(WithMediaLimits, Qwen2VLImageProcessorPil, _Resizing):
    def _prepare_image_like_inputs(self, images: Any, **kwargs: Any) -> Iterator[np.ndarray]:
        """[3, height, width] arrays, one at a time, so that only the shrunk images add up."""
        mean_and_std(kwargs)
        if not (sources := flatten_images(images)):
            raise ValueError("No images were given.")
        return (np.asarray(load_rgb(source, self._limits)).transpose(2, 0, 1) for source in sources)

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
