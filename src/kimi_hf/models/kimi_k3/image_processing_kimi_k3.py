"""Kimi K3's image processor: images of any size and mode become normalised patches."""

import copy
import math
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
from PIL import Image
from transformers import BatchFeature
from transformers.image_processing_backends import PilBackend

from ...remote_code import write_remote_code
from .image_loading_kimi_k3 import ImageLoader
from .saving_kimi_k3 import SavedWithCode, write_json

_RELEASE_SETTINGS: dict[str, Any] = {
    "in_patch_limit": 65536,
    "patch_size": 14,
    "image_mean": [0.5, 0.5, 0.5],
    "image_std": [0.5, 0.5, 0.5],
    "merge_kernel_size": 2,
    "fixed_output_tokens": None,
    "patch_limit_on_one_side": 512,
    "transparent_bg_config": {
        "pattern": "chessboard",
        "chessboard_square_size": 8,
        "chessboard_square_on_top_left": True,
        "chessboard_white_value": 255,
        "chessboard_gray_value": 180,
    },
    "transparent_bg_fill_stage": "after_resize",
}
_SIZE_SETTINGS = ("in_patch_limit", "patch_limit_on_one_side", "patch_size", "merge_kernel_size")


class _LoadingKwargs(TypedDict, total=False):
    """What `from_pretrained` passes on to the constructor."""

    in_patch_limit: int
    patch_limit_on_one_side: int
    allow_urls: bool
    allow_paths: bool
    max_image_pixels: int
    max_download_bytes: int
    download_timeout: float


class KimiK3ImageProcessor(SavedWithCode, PilBackend):
    """Resizes, pads, normalises and cuts images into patches.

    Args:
        media_proc_cfg: The settings, as in the release's `preprocessor_config.json`; by default the release's. Each
            is also an attribute, and can be given as a keyword argument, such as `in_patch_limit=4096`.
        allow_urls, allow_paths: Whether an image may be named by a URL, or by a local path.
        max_image_pixels, max_download_bytes, download_timeout: Limits for one image. The time is in seconds.

    The last five belong to a deployment, not to a checkpoint, and are not saved.
    """

    model_input_names = ["pixel_values", "grid_thws"]
    valid_kwargs = _LoadingKwargs  # type: ignore[assignment]

    in_patch_limit: int
    patch_limit_on_one_side: int
    patch_size: int
    merge_kernel_size: int
    image_mean: list[float]
    image_std: list[float]
    transparent_bg_config: dict[str, Any]

    def __init__(
        self,
        media_proc_cfg: dict[str, Any] | None = None,
        *,
        allow_urls: bool = True,
        allow_paths: bool = True,
        max_image_pixels: int = 150_000_000,
        max_download_bytes: int = 100_000_000,
        download_timeout: float = 60.0,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        overrides = {name: kwargs[name] for name in _RELEASE_SETTINGS if name in kwargs}
        self._settings = copy.deepcopy(_RELEASE_SETTINGS | (media_proc_cfg or {}) | overrides)
        _check_settings(self._settings)
        for name in _RELEASE_SETTINGS:
            setattr(self, name, self._settings[name])
        self.allow_urls = allow_urls
        self.allow_paths = allow_paths
        self.max_image_pixels = max_image_pixels
        self.max_download_bytes = max_download_bytes
        self.download_timeout = download_timeout

    @property
    def media_proc_cfg(self) -> dict[str, Any]:
        """A copy of the settings in the release's form, with the keys that are carried along unread."""
        return copy.deepcopy(self._settings | {name: getattr(self, name) for name in _RELEASE_SETTINGS})

    def fetch_images(self, image_url_or_urls: Any, timeout: float | None = None) -> Any:
        """Open an image, or nested lists of them, as PIL images in their own modes."""
        if isinstance(image_url_or_urls, list | tuple):
            return [self.fetch_images(source, timeout) for source in image_url_or_urls]
        loader = ImageLoader(
            self.allow_urls,
            self.allow_paths,
            self.max_image_pixels,
            self.max_download_bytes,
            timeout or self.download_timeout,
        )
        return loader.load(image_url_or_urls)

    def preprocess(  # type: ignore[override]
        self,
        images: Any,
        *,
        in_patch_limit: int | None = None,
        patch_limit_on_one_side: int | None = None,
        return_tensors: str | None = None,
    ) -> BatchFeature:
        """Return `pixel_values` [patches of all images, 3, patch, patch] and `grid_thws` [images, 3]."""
        patches, grids = [], []
        for source in flatten_images(images):
            image = self.fetch_images(source)
            size = self._resized_size(image.size, in_patch_limit, patch_limit_on_one_side)
            # Resized in its own mode: converting to RGB first would give other pixels than the model was trained on.
            pixels = self._to_rgb(_to_8_bits(image).resize(size, Image.Resampling.BICUBIC))
            rows, columns = self._grid(size)
            patches.append(self._cut_into_patches(pixels, rows, columns))
            grids.append([1, rows, columns])
        if not patches:
            raise ValueError("No images were given.")
        pixel_values = np.concatenate(patches, dtype=np.float32)
        pixel_values /= 255
        pixel_values -= np.array(self.image_mean, np.float32)[:, None, None]
        pixel_values *= 1 / np.array(self.image_std, np.float32)[:, None, None]
        return BatchFeature({"pixel_values": pixel_values, "grid_thws": np.array(grids, np.int64)}, return_tensors)

    def get_number_of_image_patches(self, height: int, width: int, images_kwargs: dict[str, Any] | None = None) -> int:
        """How many patches an image of this size gives. It takes one token for each `merge_kernel_size ** 2`."""
        limits = [(images_kwargs or {}).get(name) for name in ("in_patch_limit", "patch_limit_on_one_side")]
        return math.prod(self._grid(self._resized_size((width, height), *limits)))

    def to_dict(self) -> dict[str, Any]:
        return {"media_proc_cfg": self.media_proc_cfg, "image_processor_type": type(self).__name__}

    def _write_files(self, folder: Path) -> list[Path]:
        auto_map = {"AutoImageProcessor": write_remote_code(type(self), folder)}
        return [write_json(folder / "preprocessor_config.json", self.to_dict() | {"auto_map": auto_map})]

    def _resized_size(self, size: tuple[int, int], patch_limit: int | None, side_limit: int | None) -> tuple[int, int]:
        patch_limit = _positive("in_patch_limit", self.in_patch_limit if patch_limit is None else patch_limit)
        side_limit = self.patch_limit_on_one_side if side_limit is None else side_limit
        longest = _positive("patch_limit_on_one_side", side_limit) * self.patch_size
        width, height = size
        num_patches = max(1, width // self.patch_size) * max(1, height // self.patch_size)
        # The order of these operations decides the rounding: a width of 8366 must give 7167.
        scale = min(1.0, math.sqrt(patch_limit / num_patches), longest / width, longest / height)
        return min(max(1, int(width * scale)), longest), min(max(1, int(height * scale)), longest)

    def _grid(self, size: tuple[int, int]) -> tuple[int, int]:
        """Rows and columns of patches, after padding to whole merge windows."""
        window = self.patch_size * self.merge_kernel_size
        columns, rows = (math.ceil(side / window) * self.merge_kernel_size for side in size)
        return rows, columns

    def _to_rgb(self, image: Image.Image) -> np.ndarray:
        """uint8 [height, width, 3], with a chessboard showing through where the image is transparent."""
        has_alpha = image.mode in ("RGBA", "RGBa", "LA", "PA") or "transparency" in image.info
        if image.mode == "RGB" or not has_alpha:
            return np.asarray(image.convert("RGB"))
        board = self.transparent_bg_config
        y, x = (np.arange(side) // board["chessboard_square_size"] % 2 for side in (image.height, image.width))
        is_white = (y[:, None] == x) == board["chessboard_square_on_top_left"]
        white, gray = np.float32(board["chessboard_white_value"]), np.float32(board["chessboard_gray_value"])
        rgba = np.asarray(image.convert("RGBA"))
        alpha = rgba[..., 3:].astype(np.float32) / 255
        return (alpha * rgba[..., :3] + (1 - alpha) * np.where(is_white, white, gray)[..., None]).astype(np.uint8)

    def _cut_into_patches(self, pixels: np.ndarray, rows: int, columns: int) -> np.ndarray:
        """[height, width, 3] -> [rows * columns, 3, patch, patch], padded with black."""
        patch = self.patch_size
        padded = np.pad(pixels, [(0, rows * patch - pixels.shape[0]), (0, columns * patch - pixels.shape[1]), (0, 0)])
        patches = padded.reshape(rows, patch, columns, patch, 3).transpose(0, 2, 4, 1, 3)
        return np.ascontiguousarray(patches).reshape(-1, 3, patch, patch)


def flatten_images(images: Any) -> list[Any]:
    """One image, nested lists of them or a stacked array, as a flat list."""
    if isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4:
        return [image for item in images for image in flatten_images(item)]
    return [] if images is None else [images]


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scale 16-bit grey, which Pillow's conversions would clip to nearly all white."""
    if not image.mode.startswith("I"):
        return image
    values = np.asarray(image)
    if image.mode == "I" and values.max() <= 255:  # this 32-bit mode holds 8-bit and 16-bit pictures alike
        return image
    gray = Image.fromarray(((values.clip(0, 65535).astype(np.uint32) + 128) // 257).astype(np.uint8))
    if "transparency" in image.info:
        gray.putalpha(Image.fromarray(values != image.info["transparency"]))
    return gray


def _positive(name: str, value: Any) -> int:
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"`{name}` must be a positive integer, not {value!r}.")
    return value


def _check_settings(settings: dict[str, Any]) -> None:
    for name in _SIZE_SETTINGS:
        _positive(name, settings[name])
    for name in ("fixed_output_tokens", "transparent_bg_fill_stage"):
        if settings[name] != _RELEASE_SETTINGS[name]:
            raise ValueError(f"Only `{name}={_RELEASE_SETTINGS[name]!r}` is implemented, not {settings[name]!r}.")
    board, release_board = settings["transparent_bg_config"], _RELEASE_SETTINGS["transparent_bg_config"]
    if not isinstance(board, dict) or board.get("pattern") != "chessboard" or not board.keys() >= release_board.keys():
        raise ValueError(f"`transparent_bg_config` must describe a chessboard, like {release_board}, not {board!r}.")
