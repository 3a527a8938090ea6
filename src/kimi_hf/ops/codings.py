"""How quantised weights are decoded. A weight is its code's value times the scale of its block.

    e2m1       uint8 [outputs, inputs / 2]  4-bit floats, the even input in the low nibble
    int4       int32 [outputs, inputs / 8]  nibbles less 8, the first input lowest
    int4_rows  int8 [outputs / 2, inputs]   two's complement nibbles, the even output in the low one
    int8       int8 [outputs, inputs]
    e4m3       uint8 [outputs, inputs]      the bits of 8-bit floats, a type that NPUs lack

Scales are floats, or uint8 exponents with a bias of 127. A matrix's last blocks may be partial.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
GROUP_SIZE = 32  # inputs to a scale, in the formats that have a fused operator

_NIBBLES: dict[str, Sequence[float]] = {
    "e2m1": [sign * magnitude for sign in (1.0, -1.0) for magnitude in E2M1_MAGNITUDES],
    "int4": range(-8, 8),
    "int4_rows": [*range(8), *range(-8, 0)],
}
# The values that each of the 256 bytes holds.
_BYTES = {coding: [(low, high) for high in values for low in values] for coding, values in _NIBBLES.items()} | {
    "e4m3": torch.arange(256, dtype=torch.uint8, device="cpu").view(torch.float8_e4m3fn).unsqueeze(1).tolist()
}


def matrix_shape(codes: Tensor, coding: str) -> tuple[int, int]:
    """The outputs and inputs of the matrices that `codes` hold."""
    rows, columns = codes.shape[-2:]
    return rows * (2 if coding == "int4_rows" else 1), columns * {"e2m1": 2, "int4": 8}.get(coding, 1)


def decode(codes: Tensor, scales: Tensor, coding: str, block: Sequence[int], dtype: torch.dtype) -> Tensor:
    """[..., outputs, inputs]. `block` is the outputs and inputs that share a scale."""
    values, (outputs, inputs) = code_values(codes, coding), matrix_shape(codes, coding)
    if scales.dtype == torch.uint8:  # a float32 exponent field. Zero stands for 2^-127, a subnormal.
        scales = (scales.int() * (1 << 23)).clamp_min(1 << 22).view(torch.float32)
    if block[0] > 1:
        scales = scales.unsqueeze(-2).expand(*scales.shape[:-1], block[0], -1).flatten(-3, -2)[..., :outputs, :]
    groups = (F.pad(values, (0, -inputs % block[1])) if inputs % block[1] else values).unflatten(-1, (-1, block[1]))
    return (groups * scales.float().unsqueeze(-1)).flatten(-2)[..., :inputs].to(dtype)


def code_values(codes: Tensor, coding: str) -> Tensor:
    """float32 [..., outputs, inputs], before scaling."""
    if coding == "int8":
        return codes.float()
    table = torch.tensor(_BYTES[coding], dtype=torch.float32, device=codes.device)
    values = F.embedding(codes.contiguous().view(torch.uint8).int(), table)
    return values.movedim(-1, -2).flatten(-3, -2) if coding == "int4_rows" else values.flatten(-2)
