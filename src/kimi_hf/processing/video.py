"""Opens videos with PyAV, which is optional. Frames come one at a time, so only the shrunken ones are held."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import Image
from transformers import BatchFeature
from transformers.video_processing_utils import VideoProcessorMixin
from transformers.video_utils import VideoMetadata

from ..upstream.methods import ImageProcessing
from .images import check_pixels, load_rgb, mean_and_std, resized_pixels
from .limits import MediaLimits, WithMediaLimits
from .sources import FileSource, open_source

# No playlists (HLS, concat), which make FFmpeg open the URLs and files that they name.
_FORMATS = "mov,matroska,avi,mpegts,mpeg,flv,asf,gif,ogg,wav,w64,mp3,flac,aac,aiff,caf,amr"
_OPTIONS = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}


def import_av() -> Any:
    try:
        import av
    except ImportError:
        raise ImportError("Video and sound files are decoded with PyAV: pip install 'kimi-hf[video]'") from None
    return av


class _Unnamed:
    """Hides a file's name, so that FFmpeg goes by its content."""

    def __init__(self, file: IO[bytes]) -> None:
        self.read, self.seek, self.tell = file.read, file.seek, file.tell


@contextmanager
def first_stream(file: IO[bytes], name: str, kind: str, max_pixels: int) -> Iterator[Any]:
    """Yields the file's first "video" or "audio" stream, from its start. FFmpeg's errors get the file's name."""
    av = import_av()
    pixel_limit = {"max_pixels": str(int(min(max_pixels, 2**31 - 1)))}  # opening may decode a frame
    # Tags need not be UTF-8. PyAV 19 allows for that unasked, and no longer takes the option.
    tags = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
    file.seek(0)
    try:
        container = av.open(_Unnamed(file), "r", options=_OPTIONS | pixel_limit, **tags)
    except (av.FFmpegError, OSError):
        raise ValueError(f"{name} is damaged, or is not {kind} in a known format ({_FORMATS}).") from None
    with container:
        cover = av.stream.Disposition.attached_pic
        stream = next((s for s in container.streams if s.type == kind and not s.disposition & cover), None)
        if stream is None or stream.codec_context is None:
            raise ValueError(f"{name} holds no {kind} that can be decoded.")
        stream.codec_context.options = pixel_limit
        try:
            yield stream
        except av.FFmpegError as error:
            raise ValueError(f"{name} is damaged: {error.strerror}") from error


def stated_seconds(stream: Any) -> float:
    """Gives the length that the header claims, or 0."""
    if stream.duration is not None:
        return float(stream.duration * stream.time_base)
    return (stream.container.duration or 0) / 1e6


_HIGHEST_USUAL_RATE = 240  # bounds the frames of a file that claims a higher one to seem short
_UNDECODABLE_FRAMES = 16  # a clip that was cut without re-encoding starts with frames whose references are gone


class Frames(tuple[Any, ...]):
    """One video's frames, marked so that a list of paths is not taken for a list of videos."""


class _Metadata(VideoMetadata):
    @functools.cached_property
    def timestamps(self) -> list[float]:  # K2.5's processor reads them all again for each chunk
        return super().timestamps


class Video(NamedTuple):
    name: str
    metadata: VideoMetadata  # `fps` is None for frames that came without metadata
    frames: Callable[[Sequence[int]], Iterator[Image.Image]]  # upright and RGB, for indices that never decrease


def flatten_videos(videos: Any, depth: int = 0) -> list[Any]:
    """Gives one video, a list of them, or such a list for each prompt, as a flat list."""
    if getattr(videos, "ndim", 0) == 5:
        return list(videos)
    if isinstance(videos, Frames) or not isinstance(videos, list | tuple):
        return [] if videos is None else [videos]
    if videos and (depth == 2 or isinstance(videos[0], Image.Image) or getattr(videos[0], "ndim", 0) == 3):
        return [Frames(videos)]
    return [video for item in videos for video in flatten_videos(item, depth + 1)]


@contextmanager
def open_video(source: Any, limits: MediaLimits, metadata: Mapping[str, Any] | None = None) -> Iterator[Video]:
    """Opens a file, or frames that are already decoded. `metadata` describes such frames, and a file has its own."""
    if isinstance(source, FileSource):
        file, name = open_source(source, "video", limits)
        with file:
            yield Video(name, _read_metadata(file, name, limits), functools.partial(_decode_frames, file, name, limits))
        return
    if not (isinstance(source, Frames) or getattr(source, "ndim", 0) == 4) or not len(source):
        raise ValueError("A video must be bytes, a path, a URL, a data URL, or a list or an array of frames.")
    width, height = load_rgb(source[0], limits).size
    described = _Metadata(**{"total_num_frames": len(source), **(metadata or {}), "width": width, "height": height})

    def frames(indices: Sequence[int]) -> Iterator[Image.Image]:
        if indices[-1] >= len(source):
            raise ValueError(
                f"`video_metadata` describes {described.total_num_frames} frames, but {len(source)} were given. "
                "If they are already sampled, pass `do_sample_frames=False`."
            )
        return (load_rgb(source[index], limits) for index in indices)

    yield Video("The video", described, frames)


def _read_metadata(file: IO[bytes], name: str, limits: MediaLimits) -> VideoMetadata:
    too_long = ValueError(f"{name} is longer than {limits.max_video_seconds:g} s (`max_video_seconds`).")
    with first_stream(file, name, "video", limits.max_image_pixels) as stream:
        if stated_seconds(stream) > limits.max_video_seconds:
            raise too_long
        fps = float(stream.average_rate or stream.guessed_rate or 25)
        # Counted, without decoding, since many formats state no number of frames.
        stored = shown = 0
        for packet in stream.container.demux(stream):
            stored += packet.size > 0
            shown += packet.size > 0 and not packet.is_discard
            if stored > limits.max_video_seconds * min(fps, _HIGHEST_USUAL_RATE) + 1:
                raise too_long
        if not shown or ("mp4" in stream.container.format.name and stream.frames > stored + fps):
            raise ValueError(f"{name} is cut short: it holds {stored} of {stream.frames} frames.")
        if stream.codec_context.width:
            check_pixels((stream.codec_context.width, stream.codec_context.height), name, limits)
    [first] = _decode_frames(file, name, limits, [0])  # its size tells whether the video is turned
    return _Metadata(shown, fps, *first.size, duration=shown / fps, video_backend="pyav")


def _decode_frames(file: IO[bytes], name: str, limits: MediaLimits, indices: Sequence[int]) -> Iterator[Image.Image]:
    with first_stream(file, name, "video", limits.max_image_pixels) as stream:
        decoded = enumerate(stream.container.decode(stream))
        position, frame = -1, None
        for index in indices:
            while position < index and (following := next(decoded, None)):
                position, frame = following
            if frame is None or index - position > _UNDECODABLE_FRAMES:
                raise ValueError(f"{name} is damaged: only {position + 1} of its frames can be decoded.")
            image = Image.fromarray(frame.to_ndarray(format="rgb24"))
            yield image.rotate(frame.rotation, expand=True) if frame.rotation else image


class FrameProcessor(WithMediaLimits, VideoProcessorMixin):
    """Subclasses say which frames to take (`sample_frames`), at what size, and how they become patches."""

    def preprocess(self, videos: Any, **kwargs: Any) -> BatchFeature:
        if kwargs.get("num_frames") is not None:
            kwargs.setdefault("fps", None)
        options = ImageProcessing.with_defaults.of(self)(**kwargs)
        for name in ("fps", "num_frames"):
            if options[name] is not None and not options[name] > 0:
                raise ValueError(f"`{name}` must be positive, not {options[name]!r}.")
        options["image_mean"], options["image_std"] = mean_and_std(options)
        if not (sources := flatten_videos(videos)):
            raise ValueError("No videos were given.")

        clips, metadata, decoded, kept = [], [], 0, 0
        for source, given in zip(sources, _per_video(options["video_metadata"], len(sources)), strict=True):
            with open_video(source, self._limits, given) as video:
                indices = self._choose_frames(video, source, options)
                size = self._checked_size(video, len(indices), options)
                decoded += video.metadata.total_num_frames * video.metadata.width * video.metadata.height
                kept += len(indices) * math.prod(size)
                self._limits.check_total("max_total_video_pixels", decoded, "pixels in all frames of the videos")
                self._limits.check_total("max_total_pixels", kept, "pixels in the frames taken from the videos")
                clips.append([resized_pixels(frame, size, options["resample"]) for frame in video.frames(indices)])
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

    def _checked_size(self, video: Video, num_frames: int, options: dict[str, Any]) -> tuple[int, int]:
        size, patches_per_frame = self._frame_size(video.metadata, num_frames, options)
        if (num_patches := num_frames * patches_per_frame) > self.max_video_patches:
            raise ValueError(
                f"{video.name} would give {num_patches:,} patches, more than {self.max_video_patches:,} "
                "(`max_video_patches`). Take fewer frames, with `fps` or `num_frames`."
            )
        return size

    def _frame_size(
        self, metadata: VideoMetadata, num_frames: int, options: dict[str, Any]
    ) -> tuple[tuple[int, int], int]:
        """Gives the (width, height) for the frames, and how many patches each then makes."""
        raise NotImplementedError

    def _patches(self, clips: list[list[np.ndarray]], options: dict[str, Any]) -> dict[str, Any]:
        """Makes the model's inputs, from each video's uint8 [height, width, 3] frames."""
        raise NotImplementedError


def _per_video(metadata: Any, num_videos: int) -> list[Any]:
    if metadata is None:
        return [None] * num_videos
    rows = metadata if isinstance(metadata, list | tuple) else [metadata]
    entries = [entry for row in rows for entry in (row if isinstance(row, list | tuple) else [row])]
    if len(entries) != num_videos:
        raise ValueError(f"There are {num_videos} videos, but `video_metadata` has {len(entries)} entries.")
    return entries
