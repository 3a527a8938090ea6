"""What the video processors have in common: they sample frames, check the limits, and shrink frames with Pillow."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from transformers import BatchFeature
from transformers.video_processing_utils import VideoProcessorMixin
from transformers.video_utils import VideoMetadata

from .image_loading import resized_pixels
from .media_limits import WithMediaLimits
from .patch_layout import mean_and_std
from .video_loading import Video, flatten_videos, open_video


class FrameProcessor(WithMediaLimits, VideoProcessorMixin):
    """Subclasses say which frames to take (`sample_frames`), at what size, and how they become patches."""

    def preprocess(self, videos: Any, **kwargs: Any) -> BatchFeature:
        if kwargs.get("num_frames") is not None:
            kwargs.setdefault("fps", None)
        options = self._merge_and_standardize_kwargs(**kwargs)
        for name in ("fps", "num_frames"):
            if options[name] is not None and not options[name] > 0:
                raise ValueError(f"`{name}` must be positive, not {options[name]!r}.")
        options["image_mean"], options["image_std"] = mean_and_std(options)
        if not (sources := flatten_videos(videos)):
            raise ValueError("No videos were given.")

        clips, metadata = [], []
        for source, given in zip(sources, _per_video(options["video_metadata"], len(sources)), strict=True):
            with open_video(source, self._limits, given) as video:
                clips.append(self._read(video, self._choose_frames(video, source, options), options))
                metadata.append(video.metadata)
        inputs = BatchFeature(self._patches(clips, options), tensor_type=options.get("return_tensors"))
        if options["return_metadata"]:
            inputs["video_metadata"] = metadata
        return inputs

    def _choose_frames(self, video: Video, source: Any, options: dict[str, Any]) -> Sequence[int]:
        metadata, fps = video.metadata, options["fps"]
        already_sampled = metadata.fps is None and options["num_frames"] is None
        metadata.fps = metadata.fps or fps or self.fps
        if options["do_sample_frames"] and not already_sampled:
            indices = self.sample_frames(metadata, num_frames=options["num_frames"], fps=fps)
            metadata.frames_indices = indices
            return indices
        indices = range(metadata.total_num_frames if metadata.frames_indices is None else len(source))
        if metadata.frames_indices is None:
            metadata.frames_indices = list(indices)
        return indices

    def _read(self, video: Video, indices: Sequence[int], options: dict[str, Any]) -> list[np.ndarray]:
        size, patches_per_frame = self._frame_size(video.metadata, len(indices), options)
        if (num_patches := len(indices) * patches_per_frame) > self.max_video_patches:
            raise ValueError(
                f"{video.name} would give {num_patches:,} patches, more than {self.max_video_patches:,} "
                "(`max_video_patches`). Take fewer frames, with `fps` or `num_frames`."
            )
        return [resized_pixels(frame, size, options["resample"]) for frame in video.frames(indices)]

    def _frame_size(
        self, metadata: VideoMetadata, num_frames: int, options: dict[str, Any]
    ) -> tuple[tuple[int, int], int]:
        """The (width, height) that frames are given, and how many patches each then makes."""
        raise NotImplementedError

    def _patches(self, clips: list[list[np.ndarray]], options: dict[str, Any]) -> dict[str, Any]:
        """The model's inputs, from each video's uint8 [height, width, 3] frames."""
        raise NotImplementedError


def _per_video(metadata: Any, num_videos: int) -> list[Any]:
    if metadata is None:
        return [None] * num_videos
    rows = metadata if isinstance(metadata, list | tuple) else [metadata]
    entries = [entry for row in rows for entry in (row if isinstance(row, list | tuple) else [row])]
    if len(entries) != num_videos:
        raise ValueError(f"There are {num_videos} videos, but `video_metadata` has {len(entries)} entries.")
    return entries
