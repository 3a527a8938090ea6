"""A GPU's kernels for experts in ModelSlim's W4A8, against the torch path."""

import pytest
import torch

from kimi_hf.experts.device_products import Products
from kimi_hf.experts.spec import ExpertSpec
from kimi_hf.formats.modelslim import W4A8Dynamic
from kimi_hf.ops.kernel_loader import require_build
from kimi_hf.ops.self_check.compare import fenced
from kimi_hf.ops.self_check.samples import Samples
from tests.ops.test_kernels import FLOAT32_TOLERANCE
from tests.support import error

SECOND_SCALES = (("weight_scale", torch.float32), ("weight_scale_second", torch.float32))


def unfilled(spec, count, device):
    return {
        name: torch.empty(count, *shape, dtype=dtype, device=device) for name, (shape, dtype) in spec.layout().items()
    }


def errors(device, dtype, tokens, experts, top_k, width, inner, scales=torch.float32):
    """Gives the errors of the kernel, on stacks and by a table of addresses, and of the torch path."""
    torch.manual_seed(0)
    sample = Samples(device, dtype).mxfp4_experts(
        tokens, experts, top_k, width, inner, coding="int4_rows", scales=scales
    )
    x, chosen, weights, *operands = (fenced(x, device) for x in sample[:7])
    spec, build = ExpertSpec(width, inner, sample[7:], W4A8Dynamic(), W4A8Dynamic(bias_columns=16)), require_build()
    stacks = unfilled(spec, experts, device)
    stacks |= zip(("gate_up_weight", "gate_up_scale", "down_weight", "down_scale"), operands, strict=True)
    assert Products(spec, True).fused(stacks, x) is build.int4_rows_experts

    absent = (chosen == 0) & (top_k > 1)
    routing = x, chosen.masked_fill(absent, experts), weights
    rows = [[stack[expert].data_ptr() for stack in stacks.values()] for expert in range(experts)]
    table = torch.tensor([*rows, [0] * len(stacks)], device=device)
    found = (
        build.int4_rows_experts(*routing, *operands, *spec.activation),
        build.experts_at(*routing, table, operands, "int4_rows", *spec.activation),
    )
    exact, plain = (Products(spec, False).multiply(stacks, y, chosen, weights * ~absent) for y in (x.float(), x))
    return [error(y, exact) for y in (*found, plain)]


@pytest.mark.parametrize(
    "sizes",
    [
        (1, 4, 3, 96, 64),  # one token through slices
        (1, 2, 2, 2080, 32, torch.float16),
        (1, 2, 1, 32, 288),  # and through wider experts
        (5, 4, 3, 96, 64),
        (65, 3, 2, 160, 96, torch.bfloat16),
    ],
    ids=str,
)
def test_float32(device, sizes):
    assert max(errors(device, torch.float32, *sizes)) < FLOAT32_TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize("inner", [192, 3072])
@pytest.mark.parametrize("tokens", [1, 5, 20, 700])
def test_bfloat16_error_is_at_most_twice_the_torch_paths(tokens, inner):
    *found, torchs = errors("cuda", torch.bfloat16, tokens, 32, 16, 3584, inner)
    assert max(found) <= 2 * torchs


@pytest.mark.parametrize(
    "form", [W4A8Dynamic(group=32), W4A8Dynamic(companions=SECOND_SCALES)], ids=["groups", "second"]
)
def test_other_scales_take_the_grouped_products(device, form):
    spec = ExpertSpec(64, 64, ("silu", None, None), form, form)
    assert Products(spec, True).fused(unfilled(spec, 1, device), torch.zeros(1, 64, device=device)) is None
