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
def in_both_halves(row, HALF: tl.constexpr):
    """`row` and `row + HALF`, as [2, rows, 1]. Evenly spaced along each axis, they load as one strided copy."""
    return tl.arange(0, 2)[:, None, None] * HALF + row[None, :, None]


@triton.jit
def halves(x):
    """The upper and the lower rows. `tl.split` would pad a last axis of two to 32 bytes."""
    stacked = tl.reshape(x, (2, x.shape[0] // 2, x.shape[1]))
    half = tl.arange(0, 2).to(tl.float32)[:, None, None]
    return tl.sum(tl.where(half == 0, stacked, 0.0), 0), tl.sum(tl.where(half == 1, stacked, 0.0), 0)


@triton.jit
def store_kept(OUT, values, kept):
    """Stores the values whose `kept` is 1 side by side, and counts them. A scattered store would go scalar."""
    index = tl.arange(0, values.shape[0])
    place, count = index.to(tl.float32), tl.sum(kept).to(tl.int32)
    if count > 0:
        rank = tl.sum(tl.where(place[None, :] < place[:, None], kept[None, :], 0.0), 1)
        listed = tl.sum(tl.where(rank[None, :] == place[:, None], (values * kept)[None, :], 0.0), 1)
        tl.store(OUT + index, listed.to(tl.int32), index < count)
    return count


@triton.jit
def approximate_tanh(x):
    tl.static_assert(False, "needs PTX")


@triton.jit
def mxfp4_factors(scales):
    tl.static_assert(False, "needs PTX")


@triton.jit
def int4_factors(scales, SCALE_TYPE: tl.constexpr):
    tl.static_assert(False, "needs PTX")


@triton.jit
def unpack_planes(codes, factors, CODING: tl.constexpr):
    tl.static_assert(False, "needs PTX")
