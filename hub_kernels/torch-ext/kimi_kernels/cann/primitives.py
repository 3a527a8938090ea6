"""What the kernels do differently on Ascend."""

import triton
import triton.language as tl


@triton.jit
def disposable(x):
    """A left operand of `tl.dot` that is needed again afterwards. Ascend may overwrite it, so it gets a copy."""
    return (x.to(tl.float32) + 0.0).to(x.dtype)


@triton.jit
def finished(total):
    return total


@triton.jit
def exp(x):
    return tl.exp(x)


@triton.jit
def sigmoid(x):
    return 1 / (1 + tl.exp(-x))


@triton.jit
def two_sums(a, b):
    return tl.sum(a), tl.sum(b)


@triton.jit
def address(POINTER):
    """What `tl.where` can choose between. Ascend's compiler cannot choose between pointers."""
    return POINTER.to(tl.int64)


@triton.jit
def unit_lower_inverse(lower, i, j, DTYPE: tl.constexpr, PRECISION: tl.constexpr):
    """(I + lower)^-1 by substitution, a column at a time. Products would each wait for the cube, and it for them."""
    place, inverse = tl.arange(0, lower.shape[0]).to(tl.float32), tl.where((i - j).to(tl.float32) == 0, 1.0, 0.0)
    for column in range(lower.shape[0] - 1):
        pick = tl.where(place == column, 1.0, 0.0)
        inverse -= tl.sum(lower * pick[None, :], 1)[:, None] * tl.sum(inverse * pick[:, None], 0)[None, :]
    return inverse


@triton.jit
def approximate_tanh(x):
    tl.static_assert(False, "needs PTX")
