"""Opens images in their own modes, which transformers' loader does not keep, and cuts them into patches."""

import dataclasses
import io
import math
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from transformers.image_transforms import convert_to_rgb, to_pil_image
from transformers.image_utils import infer_channel_dimension_format, is_valid_image, to_numpy_array

from .limits import MediaLimits
from .sources import FileSource, open_source

# A list, because Pillow hands some other formats to an external program (EPS), or decodes them before their size can
# be checked (ICO). HEIF needs the pillow-heif plugin.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "JPEG2000", "PPM")


def flatten_images(images: Any) -> list[Any]:
    """Gives one image, nested lists of them or a stacked array as a flat list."""
    if isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4:
        return [image for item in images for image in flatten_images(item)]
    return [] if images is None else [images]


def load_image(source: Any, limits: MediaLimits) -> Image.Image:
    """Decodes an image. A file is turned upright by its EXIF orientation, and a PIL image is taken as it is."""
    if isinstance(source, Image.Image):
        check_pixels(source.size, "The image", limits)
        with _naming_damage("The image"):
            source.load()
        return source
    if isinstance(source, FileSource):
        file, name = open_source(source, "image", limits)
        with file:
            return _decode_image(file, name, limits)
    if is_valid_image(source):  # a NumPy array or a tensor
        return load_image(_array_to_image(source), limits)
    raise ValueError(
        f"An image must be a PIL image, an array, bytes, a path, a URL or a data URL, not {type(source).__name__}."
    )


def load_images(images: Any, limits: MediaLimits) -> Iterator[Image.Image]:
    """Checks all sizes from the headers first, and then decodes the images one at a time, as they are asked for."""
    loaders, pixels = [], 0
    for source in flatten_images(images):
        size, load = _size_and_loader(source, limits)
        loaders.append(load)
        pixels += math.prod(size)
        limits.check_total("max_total_pixels", pixels, "pixels in the images")
    if not loaders:
        raise ValueError("No images were given.")
    return (load() for load in loaders)


def _size_and_loader(source: Any, limits: MediaLimits) -> tuple[tuple[int, int], Callable[[], Image.Image]]:
    if not isinstance(source, FileSource):
        image = source if isinstance(source, Image.Image) else load_image(source, limits)
        check_pixels(image.size, "The image", limits)
        return image.size, partial(load_image, image, limits)
    file, name = open_source(source, "image", limits)
    with file:
        size = _read_header(file, name, limits).size
        if isinstance(file, io.BytesIO):  # it may have been downloaded
            return size, partial(_decode_image, io.BytesIO(file.getvalue()), name, limits)
    return size, partial(load_image, source, limits)  # closed meanwhile, since there may be thousands


def load_rgb(source: Any, limits: MediaLimits) -> Image.Image:
    return on_white(load_image(source, limits))


def on_white(image: Image.Image) -> Image.Image:
    """Gives the image in RGB, with white where it was transparent."""
    image = to_8_bits(image)
    if image.has_transparency_data:  # transformers overlooks a palette that has alpha
        image = image.convert("RGBA")
    elif image.mode == "RGB":
        return image
    return Image.fromarray(convert_to_rgb(image, return_numpy=True))


def resized_pixels(image: Image.Image, size: tuple[int, int], resample: int) -> np.ndarray:
    """Resizes to [height, width, 3], widths first as torchvision does. Pillow picks an order, and rounds in between."""
    return np.asarray(image.resize((size[0], image.height), resample).resize(size, resample))


def to_8_bits(image: Image.Image) -> Image.Image:
    """Scales 16-bit grey, which Pillow's conversions would clip to nearly all white, and floats between 0 and 1."""
    if image.mode == "F" and (values := np.asarray(image)).max() <= 1:
        return Image.fromarray((values.clip(0, 1) * 255).round().astype(np.uint8))
    if not image.mode.startswith("I"):
        return image
    values = np.asarray(image)
    if image.mode == "I" and values.max() <= 255:  # this 32-bit mode holds 8-bit and 16-bit pictures alike
        return image
    gray = Image.fromarray(((values.clip(0, 65535).astype(np.uint32) + 128) // 257).astype(np.uint8))
    if "transparency" in image.info:
        gray.putalpha(Image.fromarray(values != image.info["transparency"]))
    return gray


def check_pixels(size: tuple[int, int], name: str, limits: MediaLimits) -> None:
    if not 0 < size[0] * size[1] <= limits.max_image_pixels:
        raise ValueError(
            f"{name} is {size[0]}x{size[1]}, "
            f"and an image must have 1 to {limits.max_image_pixels:,} pixels (`max_image_pixels`)."
        )


def _read_header(file: IO[bytes], name: str, limits: MediaLimits) -> Image.Image:
    Image.init()
    if b"ftyphei" in file.read(12) and "HEIF" not in Image.OPEN:
        raise ValueError(f"{name} is a HEIC photo. Install pillow-heif and call `pillow_heif.register_heif_opener()`.")
    with _naming_damage(name):
        image = Image.open(file, formats=[known for known in _FORMATS if known in Image.OPEN])
    check_pixels(image.size, name, limits)
    return image


def _decode_image(file: IO[bytes], name: str, limits: MediaLimits) -> Image.Image:
    image = _read_header(file, name, limits)
    with _naming_damage(name):
        image.load()  # of an animation, the first frame
        # Pillow turns the pixels and then rewrites the EXIF data, which fails if some other tag is malformed.
        with suppress(struct.error, TypeError, AttributeError):
            ImageOps.exif_transpose(image, in_place=True)
        return image.copy()  # no longer tied to the file


def _array_to_image(source: Any) -> Image.Image:
    array = to_numpy_array(source)
    array = array[..., None] if array.ndim == 2 else array
    channels = "channels_last" if source.ndim == 2 else infer_channel_dimension_format(array, num_channels=(1, 3, 4))
    if array.dtype == np.uint16 and array.max(initial=0) > 255:
        array = ((array.astype(np.uint32) + 128) // 257).astype(np.uint8)
    return to_pil_image(array, input_data_format=channels)


@contextmanager
def _naming_damage(name: str) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        known = ", ".join(known for known in _FORMATS if known in Image.OPEN)
        raise ValueError(f"{name} is not an image in a known format ({known}). An image part takes no video.") from None
    except Image.DecompressionBombError as error:
        raise ValueError(f"{name} has too many pixels. {error}") from None
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        raise ValueError(f"{name} is damaged: {error}") from error


@dataclasses.dataclass(frozen=True)
class PatchLayout:
    """Says how an image is shrunk and cut into patches. Sizes are (width, height), as in Pillow."""

    patch_size: int
    merge_size: int
    max_patches: int
    max_patches_on_a_side: int

    def shrink(self, size: tuple[int, int]) -> tuple[int, int]:
        width, height = size
        longest = self.max_patches_on_a_side * self.patch_size
        num_patches = max(1, width // self.patch_size) * max(1, height // self.patch_size)
        # The order of these operations decides the rounding: a width of 8366 must give 7167.
        scale = min(1.0, math.sqrt(self.max_patches / num_patches), longest / width, longest / height)
        return min(max(1, int(width * scale)), longest), min(max(1, int(height * scale)), longest)

    def grid(self, shrunk: tuple[int, int]) -> tuple[int, int]:
        """Gives the rows and columns of patches."""
        window = self.patch_size * self.merge_size
        columns, rows = (math.ceil(side / window) * self.merge_size for side in shrunk)
        return rows, columns

    def cut(self, pixels: np.ndarray) -> np.ndarray:
        """Cuts [height, width, 3] into [rows * columns, 3, patch, patch], padded with black."""
        patch, (height, width, _) = self.patch_size, pixels.shape
        rows, columns = self.grid((width, height))
        padded = np.pad(pixels, [(0, rows * patch - height), (0, columns * patch - width), (0, 0)])
        patches = padded.reshape(rows, patch, columns, patch, 3).transpose(0, 2, 4, 1, 3)
        return np.ascontiguousarray(patches).reshape(-1, 3, patch, patch)


def normalized(pieces: Sequence[np.ndarray], mean: Any, std: Any) -> np.ndarray:
    """Joins uint8 [n, 3, ...] pieces as float32, with no second copy of that size."""
    values = np.concatenate(pieces, dtype=np.float32)
    per_channel = (-1, *[1] * (values.ndim - 2))
    values /= 255
    values -= np.array(mean, np.float32).reshape(per_channel)
    values *= 1 / np.array(std, np.float32).reshape(per_channel)
    return values


def mean_and_std(options: Mapping[str, Any]) -> tuple[Any, Any]:
    """Gives what `normalized` needs from transformers' usual options, and refuses any that cannot be honoured."""
    if not options["do_resize"] or not options["do_rescale"] or abs(options["rescale_factor"] * 255 - 1) > 1e-6:
        raise ValueError(
            "Pictures are always resized, and scaled from 8 bits (floats between 0 and 1 are recognised). "
            "Leave out `do_resize`, `do_rescale` and `rescale_factor`."
        )
    mean, std = (options["image_mean"], options["image_std"]) if options["do_normalize"] else (0.0, 1.0)
    check_mean_and_std(mean, std)
    return mean, std


def check_mean_and_std(mean: Any, std: Any) -> None:
    for name, given, least in (("image_mean", mean, -math.inf), ("image_std", std, 0)):
        values = np.ravel(given)
        if values.dtype.kind not in "if" or len(values) not in (1, 3) or not all(least < v < math.inf for v in values):
            raise ValueError(f"`{name}` must be three finite numbers, and a deviation positive, not {given!r}.")


def positive(name: str, value: Any) -> int:
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"`{name}` must be a positive integer, not {value!r}.")
    return value
