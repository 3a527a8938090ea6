"""What the kernels do differently on Ascend."""

import triton
import triton.language as tl


@triton.jit
def disposable(x):
    """A left operand of `tl.dot` that is needed again afterwards. Ascend may overwrite it, so it gets a copy."""
    return (x.to(tl.float32) + 0.0).to(x.dtype)


@triton.jit
def exp(x):
    return tl.exp(x)


@triton.jit
def sigmoid(x):
    return 1 / (1 + tl.exp(-x))


@triton.jit
def two_sums(a, b, SHARED: tl.constexpr):
    return tl.sum(a), tl.sum(b)


@triton.jit
def approximate_tanh(x):
    tl.static_assert(False, "needs PTX")


@triton.jit
def mxfp4_planes_bf16(codes, scales):
    tl.static_assert(False, "needs PTX")
