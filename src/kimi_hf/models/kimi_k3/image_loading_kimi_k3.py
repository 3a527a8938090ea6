"""Opens images from wherever a caller has them. Unlike transformers' loader, it keeps their mode and transparency."""

import base64
import dataclasses
import io
import os
import re
import struct
import urllib.parse
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from PIL import Image, ImageOps, UnidentifiedImageError
from transformers.image_transforms import to_pil_image
from transformers.image_utils import infer_channel_dimension_format, is_valid_image, to_numpy_array

from .download_kimi_k3 import download

# A list, because Pillow would hand some other formats (EPS) to an external program. HEIF needs the pillow-heif plugin.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "JPEG2000", "PPM", "ICO")
_BASE64 = re.compile(r"[A-Za-z0-9+/\s]{32,}+={0,2}\s*")


@dataclasses.dataclass(frozen=True)
class ImageLoader:
    allow_urls: bool
    allow_paths: bool
    max_image_pixels: int
    max_download_bytes: int
    download_timeout: float

    def load(self, source: Any) -> Image.Image:
        """A file is turned upright by its EXIF orientation. A PIL image is taken as it is."""
        if isinstance(source, Image.Image):
            self._check_size(source, "The image")
            with _naming_damage("The image"):
                source.load()
            return source
        if isinstance(source, bytes | bytearray | memoryview):
            return self._decode(io.BytesIO(source), "The image data")
        if isinstance(source, os.PathLike):
            return self._open_path(Path(source))
        if isinstance(source, str):
            return self._load_string(source)
        if is_valid_image(source):  # a NumPy array or a tensor
            return self.load(_array_to_image(source))
        raise ValueError(
            f"An image must be a PIL image, an array, bytes, a path, a URL or a data URL, not {type(source).__name__}."
        )

    def _load_string(self, source: str) -> Image.Image:
        scheme = source[:8].lower()
        if scheme.startswith(("http://", "https://")):
            if not self.allow_urls:
                raise ValueError("Fetching images from URLs is switched off (`allow_urls=False`).")
            data = download(source, self.max_download_bytes, self.download_timeout)
            return self._decode(io.BytesIO(data), f"{source:.200}")
        if scheme.startswith("data:"):
            header, _, payload = source.partition(",")
            if not header.lower().endswith(";base64"):
                raise ValueError("An image's data URL must have the form data:image/...;base64,...")
            return self._decode_base64(urllib.parse.unquote(payload), "The data URL")
        if scheme.startswith("file://"):
            return self._open_path(Path(urllib.request.url2pathname(source[len("file://") :])))
        if _BASE64.fullmatch(source) and not (self.allow_paths and os.path.exists(source)):
            return self._decode_base64(source, f"{source!r:.80}, taken as base64 since it names no readable file,")
        return self._open_path(Path(source))

    def _open_path(self, path: Path) -> Image.Image:
        if not self.allow_paths:
            raise ValueError("Reading images from local paths is switched off (`allow_paths=False`).")
        if not os.path.isfile(path):  # nor a pipe or a device, which could be read for ever
            raise FileNotFoundError(f"There is no image file at {path!s:.200}")
        with path.open("rb") as file:
            return self._decode(file, str(path))

    def _decode_base64(self, text: str, name: str) -> Image.Image:
        try:
            data = base64.b64decode("".join(text.split()).rstrip("=") + "==", altchars=b"-_")
        except ValueError as error:
            raise ValueError(f"{name} is not valid base64.") from error
        return self._decode(io.BytesIO(data), name)

    def _decode(self, file: IO[bytes], name: str) -> Image.Image:
        Image.init()
        with _naming_damage(name):
            image = Image.open(file, formats=[known for known in _FORMATS if known in Image.OPEN])
        self._check_size(image, name)  # from the header, before any pixel is decoded
        with _naming_damage(name):
            image.load()  # of an animation, the first frame
            # Pillow turns the pixels and then rewrites the EXIF data, which fails if some other tag is malformed.
            with suppress(struct.error, TypeError, AttributeError):
                ImageOps.exif_transpose(image, in_place=True)
            return image.copy()  # no longer tied to the file

    def _check_size(self, image: Image.Image, name: str) -> None:
        if not 0 < image.width * image.height <= self.max_image_pixels:
            raise ValueError(
                f"{name} is {image.width}x{image.height}, "
                f"and an image must have 1 to {self.max_image_pixels:,} pixels (`max_image_pixels`)."
            )


def _array_to_image(source: Any) -> Image.Image:
    array = to_numpy_array(source)
    array = array[..., None] if array.ndim == 2 else array
    channels = "channels_last" if source.ndim == 2 else infer_channel_dimension_format(array, num_channels=(1, 3, 4))
    return to_pil_image(array, input_data_format=channels)


@contextmanager
def _naming_damage(name: str) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        known = ", ".join(known for known in _FORMATS if known in Image.OPEN)
        raise ValueError(f"{name} is not an image in a known format ({known}). Kimi K3 takes no video.") from None
    except Image.DecompressionBombError as error:
        raise ValueError(f"{name} has too many pixels. {error}") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise ValueError(f"{name} is damaged: {error}") from error
