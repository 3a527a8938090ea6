"""Opens video and sound files with PyAV, which is optional."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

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
    """The file's first "video" or "audio" stream, from its start. FFmpeg's errors become ones that name the file."""
    av = import_av()
    pixel_limit = {"max_pixels": str(min(int(max_pixels), 2**31 - 1))}  # opening may decode a frame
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
    """The length that the header claims, or 0."""
    if stream.duration is not None:
        return float(stream.duration * stream.time_base)
    return (stream.container.duration or 0) / 1e6
