"""Opens videos from wherever a caller has them. Frames come one at a time, so only the shrunk ones add up."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

from PIL import Image
from transformers.video_utils import VideoMetadata

from .av_files import first_stream, stated_seconds
from .image_loading import check_pixels, load_rgb
from .media_limits import MediaLimits
from .media_sources import FileSource, open_source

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
    """One video, a list of them, or such a list for each prompt, as a flat list."""
    if getattr(videos, "ndim", 0) == 5:
        return list(videos)
    if isinstance(videos, Frames) or not isinstance(videos, list | tuple):
        return [] if videos is None else [videos]
    if videos and (depth == 2 or isinstance(videos[0], Image.Image) or getattr(videos[0], "ndim", 0) == 3):
        return [Frames(videos)]
    return [video for item in videos for video in flatten_videos(item, depth + 1)]


@contextmanager
def open_video(source: Any, limits: MediaLimits, metadata: Mapping[str, Any] | None = None) -> Iterator[Video]:
    """`metadata` describes frames that are already decoded. A file has its own."""
    if isinstance(source, FileSource):
        file, name = open_source(source, "video", limits)
        with file:
            yield Video(name, _read_metadata(file, name, limits), functools.partial(_decode, file, name, limits))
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
    [first] = _decode(file, name, limits, [0])  # its size tells whether the video is turned
    return _Metadata(shown, fps, *first.size, duration=shown / fps, video_backend="pyav")


def _decode(file: IO[bytes], name: str, limits: MediaLimits, indices: Sequence[int]) -> Iterator[Image.Image]:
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
