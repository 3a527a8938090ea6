"""The CUDA build's kernels for experts with many rows, through the module that calls them."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from kimi_hf.experts.device_products import Products
from kimi_hf.experts.spec import Adapter, ExpertSpec
from kimi_hf.formats.int4 import Int4
from kimi_hf.formats.mxfp4 import Mxfp4
from kimi_hf.layers.checkpointing import checkpoint_keeping
from kimi_hf.ops.dispatch import TORCH_ONLY
from kimi_hf.ops.kernel_loader import require_build
from kimi_hf.ops.self_check.samples import Samples
from tests.ops.test_kernels import FLOAT32_TOLERANCE, compare
from tests.support import error

SMALL = {"experts": 3, "top_k": 2, "width": 256, "inner": 128}
EVERY_MATRIX = [("w1", 16), ("w3", 16), ("w2", 16)]
UNEVEN = [("w3", 4), ("w2", 40), ("w3", 20)]  # two adapters on one matrix, and none on another


def compare_training(operator, sizes, ranks, device, dtype, call=lambda function: function()):
    torch.manual_seed(0)
    x, experts, weights, *arguments = getattr(Samples(device, dtype), operator)(**sizes)
    form, (count, outputs, _), width = (
        Mxfp4() if operator == "mxfp4_experts" else Int4(),
        arguments[0].shape,
        x.shape[1],
    )
    spec = ExpertSpec(width, outputs // 2, tuple(arguments[4:]), form, form)
    stacks = dict(zip(spec.layout(), arguments[:4], strict=True))
    factors, grad = [], torch.randn_like(x)
    for matrix, rank in ranks:
        inputs, results = (outputs // 2, width) if matrix == "w2" else (width, outputs // 2)
        factors += [torch.randn(count, rank, inputs) * inputs**-0.5, torch.randn(count, results, rank) * rank**-0.5]

    def results(on_kernels, dtype):
        leaves = [tensor.detach().to(device).requires_grad_() for tensor in (x.to(dtype), weights, *factors)]
        adapters = [Adapter(m, a, b, 0.5) for (m, _), a, b in zip(ranks, leaves[2::2], leaves[3::2], strict=True)]
        out = call(lambda: Products(spec, on_kernels, adapters).multiply(stacks, leaves[0], experts, leaves[1]))
        return out, *torch.autograd.grad(out, leaves, grad.to(dtype))

    runs = results(True, dtype), results(False, dtype), results(False, torch.float32)
    for actual, same_dtype, exact in zip(*runs, strict=True):
        assert actual.dtype == same_dtype.dtype
        assert error(actual, exact) <= max(FLOAT32_TOLERANCE, 2 * error(same_dtype, exact))


@pytest.mark.parametrize("tokens", [150, 161, 200, 257])
def test_a_last_tile_of_each_size(tokens, device, products_run):
    compare("mxfp4_experts", {"tokens": tokens, **SMALL, "among": 2}, require_build(), device, torch.float32)
    assert products_run == [False, False]


@pytest.mark.parametrize(
    ("operator", "ranks"), [("mxfp4_experts", EVERY_MATRIX), ("mxfp4_experts", []), ("int4_experts", UNEVEN)]
)
def test_gradients_in_float32(operator, ranks, device, products_run):
    compare_training(operator, {"tokens": 150, **SMALL}, ranks, device, torch.float32)
    assert products_run == [False, False, True, True]


def test_checkpointing_repeats_the_first_product_only(device, products_run):
    def squared(function):  # whose backward needs the result
        return checkpoint_keeping(partial(checkpoint, use_reentrant=False), lambda: function().square())

    compare_training("mxfp4_experts", {"tokens": 150, **SMALL}, EVERY_MATRIX, device, torch.float32, squared)
    assert products_run == [False, False, False, True, True]


@pytest.mark.parametrize("sizes", [{"tokens": 35}, {"tokens": 150, "inner": 96}])
def test_few_rows_and_other_widths_take_the_general_kernels(sizes, device, products_run, kernels_run):
    compare_training("mxfp4_experts", SMALL | sizes, [("w2", 4)], device, torch.float32)
    assert not products_run
    assert {"packed_linear", "grouped_linear", "grouped_outer"} <= kernels_run


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("operator", "sizes", "ranks", "dtype"),
    [
        ("mxfp4_experts", {"tokens": 700, "experts": 32}, EVERY_MATRIX, torch.bfloat16),
        ("mxfp4_experts", {"tokens": 90, "experts": 32}, EVERY_MATRIX, torch.bfloat16),
        ("int4_experts", {"tokens": 80, "experts": 16}, UNEVEN, torch.bfloat16),
        ("int4_experts", {"tokens": 600, "experts": 16}, UNEVEN, torch.bfloat16),
        ("mxfp4_experts", {"tokens": 150, **SMALL}, EVERY_MATRIX, torch.float16),
    ],
)
def test_16_bit_error_is_at_most_twice_the_torch_paths(operator, sizes, ranks, dtype, products_run):
    compare_training(operator, sizes, ranks, "cuda", dtype)
    assert products_run == [False, False, True, True]


@pytest.mark.gpu
@pytest.mark.parametrize("most", [90, 170, 280, 350, 520])
def test_every_height_of_a_tile_in_bfloat16(most, products_run):
    """The experts have from one row to `most`, so each table of heights is used in full."""
    counts = torch.arange(1, most, 7, device="cuda")
    x, _, weights, *rest = Samples("cuda", torch.bfloat16).mxfp4_experts(int(counts.sum()), len(counts), 1, 512, 256)
    chosen = torch.repeat_interleave(counts).int()[:, None]
    exact = TORCH_ONLY.mxfp4_experts(x.float(), chosen, weights, *rest)
    actual = require_build().mxfp4_experts(x, chosen, weights, *rest)
    assert ((actual - exact).norm(dim=1) / exact.norm(dim=1)).max() < 2**-6
    assert products_run == [False, False]
