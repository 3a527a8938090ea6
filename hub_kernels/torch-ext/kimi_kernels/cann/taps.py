"""A decoding step's convolution, a tap at a time. On a tile of [channels, 4], an instruction uses 4 lanes of 64."""

import triton
import triton.language as tl

from ..common.convolution import load_taps
from .primitives import sigmoid


@triton.jit
def convolve(X, WEIGHT, WINDOW, channel, inside):
    """Gives the activation, and the window moved on by one token."""
    _, x0, x1, x2 = load_taps(WINDOW, channel, inside)
    w0, w1, w2, w3 = load_taps(WEIGHT, channel, inside)
    x3 = tl.load(X + channel, inside, 0.0).to(tl.float32)
    out = x0 * w0 + x1 * w1 + x2 * w2 + x3 * w3
    moved = tl.interleave(tl.interleave(x0, x2), tl.interleave(x1, x3)).to(WINDOW.dtype.element_ty)
    return out * sigmoid(out), tl.reshape(moved, (channel.shape[0], 4))
