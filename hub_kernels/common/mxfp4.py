"""Unpacking MXFP4 weights inside a product.

Four consecutive weights share 16 bits. Plane `j` is the `j`-th of each four: unpacking plane by plane moves nothing
between lanes, so the activations are put into plane order instead. Another 4-bit format needs only its own `planes`.
"""

import triton
import triton.language as tl

from .primitives import mxfp4_planes_bf16


@triton.jit
def _plane(codes, powers, PLANE: tl.constexpr, DTYPE: tl.constexpr):
    code = codes >> (4 * PLANE)
    # As an exponent and one mantissa bit, codes 2 to 7 are right. Codes 0 and 1 give 0.5 and 0.75.
    magnitude = (((code & 7) + 252) << 22).to(tl.float32, bitcast=True)
    magnitude = tl.minimum(magnitude, 2 * magnitude - 1)
    return (magnitude * powers * (1 - 0.25 * (code & 8).to(tl.float32))).to(DTYPE)


@triton.jit
def planes(codes, scales, DTYPE: tl.constexpr, PTX: tl.constexpr):
    """int16 codes [rows, n] to four [rows, n], whose products go through `rescale`.

    The scales are uint8 [rows, n / 8], or with PTX the same bytes as int32.
    """
    if PTX:
        return mxfp4_planes_bf16(codes, scales)
    else:
        powers = tl.maximum(scales.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
        powers = tl.reshape(tl.broadcast_to(powers[:, :, None], (scales.shape[0], scales.shape[1], 8)), codes.shape)
        wide = codes.to(tl.int32)
        return (
            _plane(wide, powers, 0, DTYPE),
            _plane(wide, powers, 1, DTYPE),
            _plane(wide, powers, 2, DTYPE),
            _plane(wide, powers, 3, DTYPE),
        )


@triton.jit
def rescale(total, PTX: tl.constexpr):
    return total * 2.0**64 if PTX else total
