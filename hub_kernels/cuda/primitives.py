"""What the kernels do differently on NVIDIA GPUs. The PTX runs for bfloat16 only."""

import triton
import triton.language as tl


@triton.jit
def disposable(x):
    """A left operand of `tl.dot` that is needed again afterwards. A GPU leaves it alone."""
    return x


@triton.jit
def approximate_tanh(x):
    """One instruction, with an error of 2^-11: a quarter of bfloat16's rounding."""
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)


# A multiplication copies a code to two places at once: its magnitude to the bottom of a bfloat16's exponent and the top
# of its mantissa, and its sign to the sign. That number, subnormals included, is the weight times 2^-126.
_UNPACK = tl.constexpr("""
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


@triton.jit
def mxfp4_planes_bf16(codes, scales):
    """The planes times 2^-64. The scale times 2^126 would not fit a bfloat16; times 2^62, any up to 2^65 does."""
    twice = (tl.minimum(scales.to(tl.int32), 193) + 62) * 0x00800080  # the factor, in both halves of a register
    twice = tl.reshape(tl.broadcast_to(twice[:, :, None], (scales.shape[0], scales.shape[1], 8)), codes.shape)
    dtypes: tl.constexpr = (tl.bfloat16, tl.bfloat16, tl.bfloat16, tl.bfloat16)
    return tl.inline_asm_elementwise(_UNPACK, "=r,=r,=r,=r,r,r,r", [codes, twice], dtypes, is_pure=True, pack=2)
