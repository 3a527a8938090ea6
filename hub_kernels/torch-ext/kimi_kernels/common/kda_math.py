"""The parts of KDA that the step and the prefill share."""

import triton
import triton.language as tl

from .primitives import exp, sigmoid


@triton.jit
def log_decay(z, rate, LOWER_BOUND: tl.constexpr):
    if LOWER_BOUND is not None:
        return LOWER_BOUND * sigmoid(rate * z)
    else:
        # softplus. 1 + small rounds away most of small, so log1p comes from its series there.
        small = exp(-tl.abs(z))
        log1p = tl.where(small < 0.01, small * (1 + small * (small * (1 / 3) - 0.5)), tl.log(1 + small))
        return -rate * (tl.maximum(z, 0.0) + log1p)


@triton.jit
def unit_length(x):
    return x * tl.rsqrt(tl.sum(x * x, len(x.shape) - 1, keep_dims=True) + 1e-6)
