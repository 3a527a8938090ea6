"""Reads every tensor of a checkpoint, and looks for values that no sound one has."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ...placement.stored_tensors import StoredTensor
from ...quantization.modelslim_formats import scale_products
from .verification import where

_VALUES_AT_ONCE = 1 << 24


def bad_values(tensors: Iterable[StoredTensor]) -> Iterator[str]:
    for stored in tensors:
        pieces = stored.read().flatten().split(_VALUES_AT_ONCE)
        if any(_has_non_finite(stored, piece) for piece in pieces):
            yield f"{stored.key}{where(stored)} has NaN or infinite values"
        elif stored.key.endswith(".weight_offset") and any(piece.any() for piece in pieces):
            yield f"{stored.key}{where(stored)} is not zero; kimi-hf implements symmetric quantisation"
        elif stored.key.endswith(".input_scale") and not all(piece.all() for piece in pieces):
            yield f"{stored.key}{where(stored)} is zero, and the weights are divided by it"


def _has_non_finite(stored: StoredTensor, values: Tensor) -> bool:
    if stored.dtype == torch.float8_e4m3fn:  # read as bytes
        return bool((values & 0x7F == 0x7F).any())
    if stored.dtype == torch.uint8 and stored.key.endswith("_scale"):  # exponents, of which the last is NaN
        return bool((values == 0xFF).any())
    if stored.key.endswith(".deq_scale"):
        values = scale_products(values)
    return values.dtype.itemsize > 1 and values.is_floating_point() and not values.isfinite().all()
