"""What the kernels do differently on NVIDIA GPUs. The PTX runs for bfloat16 only."""

import triton
import triton.language as tl

_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.jit
def disposable(x):
    """Marks a left operand of `tl.dot` that is needed again afterwards. A GPU leaves it alone, so needs no copy."""
    return x


@triton.jit
def finished(total):
    """Waits for the last product of a loop's step, whose left operand was computed in registers.

    Triton lets it run on, and the next step overwrites that operand while it is being read. Any use makes it wait.
    """
    if _COMPILED:
        total = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [total], tl.float32, is_pure=True, pack=1)
    return total


@triton.jit
def in_registers(x):
    """Keeps a left operand of `tl.dot` in registers, so that it takes no shared memory.

    Where a right operand of another layout later takes its place there, CUDA 12.8's assembler mixes the two up.
    """
    if _COMPILED and x.dtype.primitive_bitwidth == 16:
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, is_pure=True, pack=2)
    return x


@triton.jit
def prefetch(POINTER, SIZE: tl.constexpr):
    """Starts bringing so many elements into the L2 cache."""
    if _COMPILED:
        line: tl.constexpr = 1024 // POINTER.dtype.element_ty.primitive_bitwidth
        lines = POINTER + tl.minimum(tl.arange(0, triton.next_power_of_2((SIZE + line - 1) // line)) * line, SIZE - 1)
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [lines], tl.int32, is_pure=False, pack=1)


@triton.jit
def exp(x):
    """Gives e^x. `tl.exp` spends three more instructions on subnormal results."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def sigmoid(x):
    """Gives the sigmoid without a division, on which `tl.sigmoid` spends more than on all the rest."""
    root = tl.rsqrt(1 + exp(-x))
    return root * root


@triton.jit
def _add_pairs(a0, b0, a1, b1):
    return a0 + a1, b0 + b1


@triton.jit
def two_sums(a, b):
    """Gives both sums for the price of one exchange between warps."""
    if a.shape[0] > 1024:
        return tl.reduce((a, b), 0, _add_pairs)
    else:
        return tl.sum(a), tl.sum(b)


@triton.jit
def address(POINTER):
    """Gives a pointer as it is, for `tl.where` to choose. A pointer keeps its known alignment."""
    return POINTER


@triton.jit
def in_both_halves(row, HALF: tl.constexpr):
    """Gives `row` and then `row + HALF`, as one column."""
    return tl.reshape(tl.arange(0, 2)[:, None] * HALF + row[None, :], (2 * row.shape[0],))[:, None]


@triton.jit
def halves(x):
    """Splits a tile into its upper and its lower rows."""
    return tl.split(tl.permute(tl.reshape(x, (2, x.shape[0] // 2, x.shape[1])), (1, 2, 0)))


@triton.jit
def store_kept(OUT, values, kept):
    """Stores the values whose `kept` is 1 side by side, and counts them."""
    tl.store(OUT + tl.cumsum(kept).to(tl.int32) - 1, values.to(tl.int32), kept > 0)
    return tl.sum(kept).to(tl.int32)


@triton.jit
def approximate_tanh(x):
    """Gives tanh in one instruction, with an error of 2^-11: a quarter of bfloat16's rounding."""
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)


# A multiplication copies a code to two places at once: its magnitude to the bottom of a bfloat16's exponent and the top
# of its mantissa, and its sign to the sign. That number, subnormals included, is the weight times 2^-126.
_UNPACK_MXFP4 = tl.constexpr("""
{
.reg .b32 high, a, b, c, d, zero;
mov.b32 zero, 0x80008000;
shr.u32 high, $4, 8;
and.b32 a, $4, 0x000F000F;
and.b32 b, $4, 0x00F000F0;
and.b32 c, high, 0x000F000F;
and.b32 d, high, 0x00F000F0;
mul.lo.u32 a, a, 0x1040;
mul.lo.u32 b, b, 0x104;
mul.lo.u32 c, c, 0x1040;
mul.lo.u32 d, d, 0x104;
and.b32 a, a, 0x81C081C0;
and.b32 b, b, 0x81C081C0;
and.b32 c, c, 0x81C081C0;
and.b32 d, d, 0x81C081C0;
fma.rn.bf16x2 $0, a, $5, zero;
fma.rn.bf16x2 $1, b, $5, zero;
fma.rn.bf16x2 $2, c, $5, zero;
fma.rn.bf16x2 $3, d, $5, zero;
}
""")
_UNPACK_MXFP4_PLANE = tl.constexpr("""
{
.reg .b32 a, zero;
mov.b32 zero, 0x80008000;
shr.u32 a, $1, $3;
and.b32 a, a, 0x000F000F;
mul.lo.u32 a, a, 0x1040;
and.b32 a, a, 0x81C081C0;
fma.rn.bf16x2 $0, a, $2, zero;
}
""")


@triton.jit
def mxfp4_factors(scales):
    """Gives the factors for MXFP4's scales, which leave the weights times 2^-64.

    A scale times 2^126 would not fit a bfloat16. Times 2^62, scales up to 2^65 do.
    """
    if scales.dtype == tl.int32:
        # Shifting by a `tl.arange` instead of joining would send the unpacked weights through shared memory.
        exponents = tl.join(tl.join(scales, scales >> 16), tl.join(scales >> 8, scales >> 24)) & 255
        exponents = tl.reshape(exponents, (scales.shape[0], 4 * scales.shape[1]))
    else:
        exponents = scales.to(tl.int32)
    return (tl.minimum(exponents, 193) + 62) * 0x00800080


# A nibble at the bottom of the mantissa of 128 makes 128 + nibble, exactly. 0xC308 is -136.
_UNPACK_INT4 = tl.constexpr("""
{
.reg .b32 a, b, c, d, one, offset, zero;
mov.b32 one, 0x3F803F80;
mov.b32 offset, 0xC308C308;
mov.b32 zero, 0x80008000;
shr.u32 b, $4, 4;
shr.u32 c, $4, 8;
shr.u32 d, $4, 12;
lop3.b32 a, $4, 0x000F000F, 0x43004300, 0xEA;
lop3.b32 b, b, 0x000F000F, 0x43004300, 0xEA;
lop3.b32 c, c, 0x000F000F, 0x43004300, 0xEA;
lop3.b32 d, d, 0x000F000F, 0x43004300, 0xEA;
fma.rn.bf16x2 a, a, one, offset;
fma.rn.bf16x2 b, b, one, offset;
fma.rn.bf16x2 c, c, one, offset;
fma.rn.bf16x2 d, d, one, offset;
fma.rn.bf16x2 $0, a, $5, zero;
fma.rn.bf16x2 $1, b, $5, zero;
fma.rn.bf16x2 $2, c, $5, zero;
fma.rn.bf16x2 $3, d, $5, zero;
}
""")
_UNPACK_INT4_PLANE = tl.constexpr("""
{
.reg .b32 a, one, offset, zero;
mov.b32 one, 0x3F803F80;
mov.b32 offset, 0xC308C308;
mov.b32 zero, 0x80008000;
shr.u32 a, $1, $3;
lop3.b32 a, a, 0x000F000F, 0x43004300, 0xEA;
fma.rn.bf16x2 a, a, one, offset;
fma.rn.bf16x2 $0, a, $2, zero;
}
""")


@triton.jit
def int4_factors(scales, SCALE_TYPE: tl.constexpr):
    """Gives the factors for INT4's scales. A float16 scale is rounded to bfloat16, as its products are."""
    bits = tl.join(scales, scales >> 16)
    if SCALE_TYPE == "float16":
        bits = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32).to(tl.bfloat16)
        bits = bits.to(tl.int16, bitcast=True).to(tl.int32)
    return tl.reshape((bits & 0xFFFF) | (bits << 16), (scales.shape[0], 2 * scales.shape[1]))


@triton.jit
def unpack_planes(codes, factors, CODING: tl.constexpr):
    """Unpacks all four planes. A factor is an int32 with the same bfloat16 in both halves."""
    return tl.inline_asm_elementwise(
        _UNPACK_MXFP4 if CODING == "e2m1" else _UNPACK_INT4,
        "=r,=r,=r,=r,r,r,r",
        [codes, factors],
        dtype=(tl.bfloat16, tl.bfloat16, tl.bfloat16, tl.bfloat16),
        is_pure=True,
        pack=2,
    )


@triton.jit
def unpack_plane(codes, factors, shifts, CODING: tl.constexpr):
    """Unpacks the plane that starts at bit `shifts`, which is the same along a row. A factor is a bfloat16's bits."""
    return tl.inline_asm_elementwise(
        _UNPACK_MXFP4_PLANE if CODING == "e2m1" else _UNPACK_INT4_PLANE,
        "=r,r,r,r,r",
        [codes, factors, shifts],
        dtype=tl.bfloat16,
        is_pure=True,
        pack=2,
    )


@triton.jit
def unit_lower_inverse(lower, i, j, DTYPE: tl.constexpr, PRECISION: tl.constexpr):
    """Gives (I + lower)^-1 by merging ever larger diagonal blocks. A power series cancels badly when keys repeat."""
    apart = (i ^ j).to(tl.float32)  # its highest bit is the level at which i and j come to share a block
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    for level in tl.static_range(1, 5):
        joining = tl.where((apart >= 2**level) & (apart < 2 ** (level + 1)), lower, 0.0)
        inner = tl.dot(joining.to(DTYPE), inverse.to(DTYPE), input_precision=PRECISION)
        inverse -= tl.dot(inverse.to(DTYPE), inner.to(DTYPE), input_precision=PRECISION)
    return inverse
