"""KDA's causal depthwise convolution. Document `d` is the tokens from `bounds[d]` up to `bounds[d + 1]`.

A window is a document's last `taps` inputs, oldest first, as transformers' caches hold it.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor


def short_conv(
    x: Tensor,  # [tokens, channels]
    weight: Tensor,  # [channels, 1, taps]; the last tap meets the current token
    window: Tensor | None,  # [documents, channels, taps]; None is zeros
    bounds: list[int],
) -> Tensor:
    """SiLU of the convolution, [tokens, channels]."""
    documents, taps = len(bounds) - 1, weight.shape[-1]
    if window is None:
        window = x.new_zeros(documents, x.shape[1], taps)
    lengths = torch.tensor(bounds).diff()
    # One long sequence in which each document follows its own window.
    pieces = zip(window.mT, x.split(lengths.tolist()), strict=True)
    joined = torch.cat([piece for pair in pieces for piece in pair]).float()
    span = len(joined) - taps
    out = joined[1 : 1 + span] * weight[:, 0, 0]
    for tap in range(1, taps):
        out = out + joined[tap + 1 : tap + 1 + span] * weight[:, 0, tap]
    tokens = torch.arange(len(x)) + taps * torch.arange(documents).repeat_interleave(lengths)
    return F.silu(out.index_select(0, tokens.to(x.device))).to(x.dtype)


def advance_window(x: Tensor, window: Tensor, bounds: list[int]) -> Tensor:
    """The windows after the tokens of `x`."""
    taps = window.shape[-1]
    latest = [x[max(start, end - taps) : end] for start, end in pairwise(bounds)]
    return torch.stack([torch.cat([old, new.T], -1)[:, -taps:] for old, new in zip(window, latest, strict=True)])
