"""Kimi K2.5's image processor, on Pillow. It has the name and the settings of transformers' torchvision one."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image
from transformers import BatchFeature
from transformers.image_processing_backends import PilBackend
from transformers.processing_utils import ImagesKwargs

from ...processing.images import (
    PatchLayout,
    load_images,
    mean_and_std,
    normalized,
    on_white,
    positive,
    resized_pixels,
)
from ...processing.limits import WithMediaLimits
from ...upstream.methods import ImageProcessing

_SHARED_RELEASE_KEYS = {name: name for name in ("patch_size", "image_mean", "image_std")} | {
    "merge_kernel_size": "merge_size"
}


class _ImageKwargs(ImagesKwargs, total=False):  # type: ignore[call-arg]
    max_patches: int
    patch_size: int
    merge_size: int


class K25Defaults:
    """The release's settings that images and video share."""

    do_resize = do_rescale = do_normalize = do_convert_rgb = True
    resample = Image.Resampling.BICUBIC
    size = {"max_height": 512, "max_width": 512}  # in patches
    image_mean = image_std = (0.5, 0.5, 0.5)
    patch_size = 14
    merge_size = 2


class Kimi_K25ImageProcessor(K25Defaults, WithMediaLimits, PilBackend):
    """Makes `pixel_values` [patches of all images, 3, patch, patch] and `image_grid_thw` [images, 3]."""

    model_input_names = ["pixel_values", "image_grid_thw"]
    valid_kwargs = _ImageKwargs
    max_patches = 16384

    def __init__(self, media_proc_cfg: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        super().__init__(**(from_release(media_proc_cfg or {}, {"in_patch_limit": "max_patches"}) | kwargs))

    def preprocess(self, images: Any, **kwargs: Any) -> BatchFeature:
        options = ImageProcessing.with_defaults.of(self)(**kwargs)
        layout, (mean, std) = layout_of(options), mean_and_std(options)
        patches, grids = [], []
        for image in map(on_white, load_images(images, self._limits)):
            size = layout.shrink(image.size)
            patches.append(layout.cut(resized_pixels(image, size, options["resample"])))
            grids.append([1, *layout.grid(size)])
        inputs = {"pixel_values": normalized(patches, mean, std), "image_grid_thw": np.array(grids, np.int64)}
        return BatchFeature(inputs, options.get("return_tensors"))

    def get_number_of_image_patches(self, height: int, width: int, images_kwargs: dict[str, Any] | None = None) -> int:
        layout = layout_of(ImageProcessing.with_defaults.of(self)(**(images_kwargs or {})))
        return math.prod(layout.grid(layout.shrink((width, height))))


def layout_of(options: Mapping[str, Any]) -> PatchLayout:
    size = options["size"]
    if size.max_height != size.max_width:
        raise ValueError(f"`size` must have the same `max_height` and `max_width`, not {dict(size)}.")
    patch, merge, max_patches = (positive(n, options[n]) for n in ("patch_size", "merge_size", "max_patches"))
    return PatchLayout(patch, merge, max_patches, positive("size['max_height']", size.max_height))


def from_release(media_proc_cfg: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """Gives Moonshot's settings under transformers' names. `names` has the keys beyond the shared ones."""
    if media_proc_cfg.get("fixed_output_tokens") is not None:
        raise ValueError("Only `fixed_output_tokens=None` is implemented.")
    names = {**_SHARED_RELEASE_KEYS, **names}
    settings = {names[key]: value for key, value in media_proc_cfg.items() if key in names and value is not None}
    if side := media_proc_cfg.get("patch_limit_on_one_side"):
        settings["size"] = {"max_height": side, "max_width": side}
    return settings
