"""Kimi K3's image processor: images of any size and mode become normalised patches."""

import copy
import dataclasses
import math
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
from PIL import Image
from transformers import BatchFeature
from transformers.image_processing_backends import PilBackend

from ...checkpoint.remote_code import write_remote_code
from ...processing.base import SavedWithCode, write_json
from ...processing.images import (
    PatchLayout,
    check_mean_and_std,
    load_image,
    load_images,
    normalized,
    positive,
    to_8_bits,
)
from ...processing.limits import MediaLimits, WithMediaLimits, pop_limits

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


class KimiK3ImageProcessor(SavedWithCode, WithMediaLimits, PilBackend):
    """Resizes, pads, normalises and cuts images into patches.

    Args:
        media_proc_cfg: The settings, as in the release's `preprocessor_config.json`; by default the release's. Each
            is also an attribute, and can be given as a keyword argument, such as `in_patch_limit=4096`.
        kwargs: Also the fields of `MediaLimits`, such as `allow_urls=False`, which are attributes too.
    """

    model_input_names = ["pixel_values", "image_grid_thw"]
    valid_kwargs = _LoadingKwargs  # type: ignore[assignment]

    in_patch_limit: int
    patch_limit_on_one_side: int
    patch_size: int
    merge_kernel_size: int
    image_mean: list[float]
    image_std: list[float]
    transparent_bg_config: dict[str, Any]

    def __init__(self, media_proc_cfg: dict[str, Any] | None = None, **kwargs: Any) -> None:
        super().__init__(**pop_limits(kwargs))
        overrides = {name: kwargs[name] for name in _RELEASE_SETTINGS if name in kwargs}
        self._settings = copy.deepcopy(_RELEASE_SETTINGS | (media_proc_cfg or {}) | overrides)
        _check_settings(self._settings)
        for name in _RELEASE_SETTINGS:
            setattr(self, name, self._settings[name])

    @property
    def media_proc_cfg(self) -> dict[str, Any]:
        """Gives a copy of the settings in the release's form, with the keys that are carried along unread."""
        return copy.deepcopy(self._settings | {name: getattr(self, name) for name in _RELEASE_SETTINGS})

    def fetch_images(self, image_url_or_urls: Any, timeout: float | None = None) -> Any:
        """Opens an image, or nested lists of them, as PIL images in their own modes."""
        if isinstance(image_url_or_urls, list | tuple):
            return [self.fetch_images(source, timeout) for source in image_url_or_urls]
        return load_image(image_url_or_urls, self._limits_with(timeout))

    def _limits_with(self, timeout: float | None) -> MediaLimits:
        return dataclasses.replace(self._limits, download_timeout=timeout or self.download_timeout)

    def preprocess(  # type: ignore[override]
        self,
        images: Any,
        *,
        in_patch_limit: int | None = None,
        patch_limit_on_one_side: int | None = None,
        return_tensors: str | None = None,
    ) -> BatchFeature:
        """Returns `pixel_values` [patches of all images, 3, patch, patch] and `image_grid_thw` [images, 3]."""
        return BatchFeature(self._read(images, in_patch_limit, patch_limit_on_one_side)[0], return_tensors)

    def _read(
        self, images: Any, in_patch_limit: int | None, patch_limit_on_one_side: int | None, timeout: float | None = None
    ) -> tuple[dict[str, np.ndarray], list[tuple[int, int]]]:
        """Gives the model's inputs, and each image's width and height before it was shrunk, which the prompt names."""
        layout = self._layout(in_patch_limit, patch_limit_on_one_side)
        patches, grids, sizes = [], [], []
        for image in load_images(images, self._limits_with(timeout)):
            sizes.append(image.size)
            size = layout.shrink(image.size)
            # Resized in its own mode: converting to RGB first would give other pixels than the model was trained on.
            patches.append(layout.cut(self._to_rgb(to_8_bits(image).resize(size, Image.Resampling.BICUBIC))))
            grids.append([1, *layout.grid(size)])
        pixel_values = normalized(patches, self.image_mean, self.image_std)
        return {"pixel_values": pixel_values, "image_grid_thw": np.array(grids, np.int64)}, sizes

    def get_number_of_image_patches(self, height: int, width: int, images_kwargs: dict[str, Any] | None = None) -> int:
        """Says how many patches an image of this size gives. It takes one token for each `merge_kernel_size ** 2`."""
        options = images_kwargs or {}
        layout = self._layout(options.get("in_patch_limit"), options.get("patch_limit_on_one_side"))
        return math.prod(layout.grid(layout.shrink((width, height))))

    def to_dict(self) -> dict[str, Any]:
        return {"media_proc_cfg": self.media_proc_cfg, "image_processor_type": type(self).__name__}

    def _write_files(self, folder: Path) -> list[Path]:
        auto_map = {"AutoImageProcessor": write_remote_code(type(self), folder)}
        return [write_json(folder / "preprocessor_config.json", self.to_dict() | {"auto_map": auto_map})]

    def _layout(self, patch_limit: int | None, side_limit: int | None) -> PatchLayout:
        return PatchLayout(
            self.patch_size,
            self.merge_kernel_size,
            positive("in_patch_limit", self.in_patch_limit if patch_limit is None else patch_limit),
            positive("patch_limit_on_one_side", self.patch_limit_on_one_side if side_limit is None else side_limit),
        )

    def _to_rgb(self, image: Image.Image) -> np.ndarray:
        """Gives uint8 [height, width, 3], with a chessboard showing through where the image is transparent."""
        if image.mode == "RGB" or not image.has_transparency_data:
            return np.asarray(image.convert("RGB"))
        board = self.transparent_bg_config
        y, x = (np.arange(side) // board["chessboard_square_size"] % 2 for side in (image.height, image.width))
        is_white = (y[:, None] == x) == board["chessboard_square_on_top_left"]
        white, gray = np.float32(board["chessboard_white_value"]), np.float32(board["chessboard_gray_value"])
        rgba = np.asarray(image.convert("RGBA"))
        alpha = rgba[..., 3:].astype(np.float32) / 255
        return (alpha * rgba[..., :3] + (1 - alpha) * np.where(is_white, white, gray)[..., None]).astype(np.uint8)


def _check_settings(settings: dict[str, Any]) -> None:
    for name in _SIZE_SETTINGS:
        positive(name, settings[name])
    check_mean_and_std(settings["image_mean"], settings["image_std"])
    for name in ("fixed_output_tokens", "transparent_bg_fill_stage"):
        if settings[name] != _RELEASE_SETTINGS[name]:
            raise ValueError(f"Only `{name}={_RELEASE_SETTINGS[name]!r}` is implemented, not {settings[name]!r}.")
    board, release_board = settings["transparent_bg_config"], _RELEASE_SETTINGS["transparent_bg_config"]
    if not isinstance(board, dict) or board.get("pattern") != "chessboard" or not board.keys() >= release_board.keys():
        raise ValueError(f"`transparent_bg_config` must describe a chessboard, like {release_board}, not {board!r}.")
