"""Rounds weights to the codes of the formats."""

import torch
from torch import Tensor

E4M3_LARGEST = 448.0
# With 16 levels, clipping the few largest values buys finer steps for all the others.
_CLIPPINGS = (0.9, 0.8, 0.7, 0.6)


def round_to_integers(weight: Tensor, bits: int, group: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """int8 codes [outputs, inputs], and scales of type `dtype`, [outputs, inputs / group]."""
    groups, highest = weight.float().unflatten(-1, (-1, group)), 2 ** (bits - 1) - 1

    def rounded(scales: Tensor) -> Tensor:
        return (groups / scales).round_().clamp_(-highest - 1, highest)

    def storable(scales: Tensor) -> Tensor:
        limits = torch.finfo(dtype)
        return scales.clamp_min(max(limits.tiny * limits.eps, 1e-30)).to(dtype).float()

    def error(scales: Tensor) -> Tensor:
        return rounded(scales).mul_(scales).sub_(groups).square_().sum(-1, keepdim=True)

    widest = torch.maximum(groups.amax(-1, keepdim=True) / highest, groups.amin(-1, keepdim=True) / (-highest - 1))
    best = storable(widest)
    if bits == 4:
        least = error(best)
        for scales in (storable(widest * clipping) for clipping in _CLIPPINGS):
            errors = error(scales)
            best, least = torch.where(errors < least, scales, best), torch.minimum(errors, least)
    return rounded(best).flatten(-2).to(torch.int8), best.squeeze(-1).to(dtype)


def round_to_e4m3(scaled: Tensor) -> Tensor:
    """The bytes of the nearest 8-bit floats. The cast runs on the host, since NPUs lack the type."""
    return scaled.clamp(-E4M3_LARGEST, E4M3_LARGEST).cpu().to(torch.float8_e4m3fn).view(torch.uint8).to(scaled.device)
