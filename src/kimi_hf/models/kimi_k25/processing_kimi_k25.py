"""Kimi K2.5's processor: transformers' own, without torchvision."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase
from transformers.models.kimi_k25.processing_kimi_k25 import Kimi_K25Processor as NativeProcessor
from transformers.processing_utils import VideosKwargs
from transformers.video_utils import VideoMetadata, default_sample_indices_fn

from ...processing.images import normalized, positive
from ...processing.templated_processor import TemplatedProcessor
from ...processing.video import FrameProcessor
from ...upstream.methods import ImageProcessing
from .chat_kimi_k25 import add_tools, keep_reasoning
from .image_processing_kimi_k25 import K25Defaults, Kimi_K25ImageProcessor, from_release, layout_of
from .tokenization_kimi_k25 import KimiK25Tokenizer

_RELEASE_KEYS = {
    "in_patch_limit_each_frame": "max_patches",
    "temporal_merge_kernel_size": "temporal_patch_size",
    "sample_fps": "fps",
}


class _VideoKwargs(VideosKwargs, total=False):  # type: ignore[call-arg]
    max_patches: int
    patch_size: int
    merge_size: int
    temporal_patch_size: int


class Kimi_K25VideoProcessor(K25Defaults, FrameProcessor):
    """Cuts a video into chunks of `temporal_patch_size` frames. The last chunk may be shorter.

    Makes `pixel_values_videos` [patches of all frames, 3, patch, patch] and `video_grid_thw` [chunks, 3].
    """

    model_input_names = ["pixel_values_videos", "video_grid_thw", "num_chunks_per_video"]
    valid_kwargs = _VideoKwargs
    max_patches = 4096
    temporal_patch_size = 4
    do_sample_frames = True
    fps = 2

    def __init__(self, media_proc_cfg: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        settings = from_release(media_proc_cfg or {}, _RELEASE_KEYS) | kwargs
        super().__init__(**settings)
        ImageProcessing.set_attributes.of(self)(**settings)

    def sample_frames(self, metadata: VideoMetadata, num_frames: int | None = None, fps: float | None = None) -> Any:
        """Gives evenly spaced frames. A video that has fewer than were asked for gives all of them."""
        if num_frames is not None:
            return default_sample_indices_fn(metadata, num_frames=min(num_frames, metadata.total_num_frames))
        return default_sample_indices_fn(metadata, fps=fps if fps and fps < metadata.fps else None)

    def get_num_of_video_patches(
        self, num_frames: int, height: int, width: int, videos_kwargs: dict[str, Any] | None = None
    ) -> int:
        options = ImageProcessing.with_defaults.of(self)(**(videos_kwargs or {}))
        return num_frames * self._frame_size(VideoMetadata(num_frames, None, width, height), num_frames, options)[1]

    def _frame_size(
        self, metadata: VideoMetadata, num_frames: int, options: dict[str, Any]
    ) -> tuple[tuple[int, int], int]:
        layout = layout_of(options)
        size = layout.shrink((metadata.width, metadata.height))
        return size, math.prod(layout.grid(size))

    def _patches(self, clips: list[list[np.ndarray]], options: dict[str, Any]) -> dict[str, Any]:
        layout, chunk = layout_of(options), positive("temporal_patch_size", options["temporal_patch_size"])
        if chunk != self.temporal_patch_size:  # the processor takes the timestamps by the attribute
            raise ValueError("Set `temporal_patch_size` on the video processor, not in a call.")
        grids = []
        for frames in clips:
            grid = layout.grid((frames[0].shape[1], frames[0].shape[0]))
            grids += [[min(chunk, len(frames) - start), *grid] for start in range(0, len(frames), chunk)]
            for index, frame in enumerate(frames):  # in place, to hold each frame once
                frames[index] = layout.cut(frame)
        patches = [frame for frames in clips for frame in frames]
        return {
            "pixel_values_videos": normalized(patches, options["image_mean"], options["image_std"]),
            "video_grid_thw": np.array(grids, np.int64),
            "num_chunks_per_video": [math.ceil(len(frames) / chunk) for frames in clips],
        }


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

    def __init__(
        self, image_processor: Any, tokenizer: PreTrainedTokenizerBase, video_processor: Any, chat_template: Any = None
    ) -> None:
        # No token in the release. Here it takes the first id after the vocabulary, where the model expects it.
        if not hasattr(tokenizer, "video_token") and _VIDEO_PLACEHOLDER not in tokenizer.added_tokens_encoder:
            tokenizer.add_tokens([_VIDEO_PLACEHOLDER], special_tokens=True)
        super().__init__(image_processor, tokenizer, video_processor, chat_template=chat_template)
        self._adopt_parts()
