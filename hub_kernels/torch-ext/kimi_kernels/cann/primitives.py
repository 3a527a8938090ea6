"""What the kernels do differently on Ascend."""

import triton
import triton.language as tl


@triton.jit
def disposable(x):
    """Copies a left operand of `tl.dot` that is needed again afterwards, since Ascend may overwrite it."""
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
    """Gives a pointer as an integer for `tl.where`, since Ascend's compiler cannot choose between pointers."""
    return POINTER.to(tl.int64)


@triton.jit
def unit_lower_inverse(lower, i, j, DTYPE: tl.constexpr, PRECISION: tl.constexpr):
    """Gives (I + lower)^-1 by substitution, column by column. Products would make both kinds of core wait in turn."""
    place, inverse = tl.arange(0, lower.shape[0]).to(tl.float32), tl.where((i - j).to(tl.float32) == 0, 1.0, 0.0)
    for column in range(lower.shape[0] - 1):
        pick = tl.where(place == column, 1.0, 0.0)
        inverse -= tl.sum(lower * pick[None, :], 1)[:, None] * tl.sum(inverse * pick[:, None], 0)[None, :]
    return inverse


@triton.jit
def approximate_tanh(x):
    tl.static_assert(False, "needs PTX")
