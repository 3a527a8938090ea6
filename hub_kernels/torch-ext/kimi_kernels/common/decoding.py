"""Decoding quantised weights inside a product. `kimi_hf.ops.packed_products` defines the codings.

Weights that share a word are decoded plane by plane, plane `j` being the `j`-th of each word. That moves nothing
between lanes, so the activations are put into plane order instead.
"""

import triton
import triton.language as tl


@triton.jit
def _small_float(code, EXPONENT_BITS: tl.constexpr, MANTISSA_BITS: tl.constexpr):
    sign: tl.constexpr = 1 << EXPONENT_BITS + MANTISSA_BITS
    bias: tl.constexpr = (1 << EXPONENT_BITS - 1) - 1
    bits = ((code & sign - 1) + (127 - bias << MANTISSA_BITS)) << 23 - MANTISSA_BITS
    magnitude = bits.to(tl.float32, bitcast=True)
    # Read as normal numbers, the subnormal ones come out halfway between themselves and the smallest normal one.
    magnitude = tl.minimum(magnitude, 2 * magnitude - 2.0 ** (1 - bias))
    return magnitude * (1 - 2 / sign * (code & sign).to(tl.float32))


@triton.jit
def code_values(codes, CODING: tl.constexpr):
    """Gives the float32 value of the lowest code in each int32."""
    if CODING == "e2m1":
        return _small_float(codes, 2, 1)
    elif CODING == "e4m3":
        return _small_float(codes, 4, 3)
    elif CODING == "int4":
        return (codes & 15).to(tl.float32) - 8
    elif CODING == "int4_rows":
        return (codes & 7).to(tl.float32) - (codes & 8).to(tl.float32)
    else:
        return codes.to(tl.float32)


@triton.jit
def scale_values(scales):
    """Gives scales as float32. Bytes are exponents, and are shifted, since `tl.exp2` may be inexact on Ascend."""
    if scales.dtype == tl.uint8:
        return tl.maximum(scales.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        return scales.to(tl.float32)


@triton.jit
def repeat_columns(x, TIMES: tl.constexpr):
    spread = tl.broadcast_to(x[:, :, None], (x.shape[0], x.shape[1], TIMES))
    return tl.reshape(spread, (x.shape[0], x.shape[1] * TIMES))
