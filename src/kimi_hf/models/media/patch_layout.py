"""How Kimi's vision towers want a picture: shrunk to a budget, padded to whole merge windows, and cut into patches."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True)
class PatchLayout:
    """Sizes are (width, height), as in Pillow."""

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
        """Rows and columns of patches."""
        window = self.patch_size * self.merge_size
        columns, rows = (math.ceil(side / window) * self.merge_size for side in shrunk)
        return rows, columns

    def cut(self, pixels: np.ndarray) -> np.ndarray:
        """[height, width, 3] -> [rows * columns, 3, patch, patch], padded with black."""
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
    """What `normalized` needs, from transformers' usual options, which are refused where they cannot be honoured."""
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
