"""Rotary positions, in real numbers."""

import torch
from torch import Tensor


def rotate(x: Tensor, cos: Tensor, sin: Tensor, start: int = 0, interleaved: bool = True) -> Tensor:
    """Turns the pairs of channels from `start` on, in x [batch, length, (heads,) dim], by [batch, length, pairs].

    A pair is two neighbours if `interleaved`, and otherwise lies half the turned width apart, as it does afterwards.
    """
    if x.dim() == 4:
        cos, sin = cos.unsqueeze(2), sin.unsqueeze(2)
    end = start + 2 * cos.shape[-1]
    turning = x[..., start:end]
    a, b = (turning[..., 0::2], turning[..., 1::2]) if interleaved else turning.chunk(2, -1)
    return torch.cat(
        [x[..., :start], (a * cos - b * sin).to(x.dtype), (b * cos + a * sin).to(x.dtype), x[..., end:]], -1
    )
