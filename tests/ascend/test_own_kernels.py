"""The kernels and paths that only the Ascend build has, in the interpreter. `on_front_end.py` runs them in bfloat16."""

import pytest
import torch

from kimi_hf.ops.dispatch import TORCH_ONLY
from kimi_hf.ops.kernel_loader import own_kernel_repo, require_build
from kimi_hf.ops.self_check.compare import fenced
from kimi_hf.ops.self_check.samples import Samples
from tests.ops.test_kernels import FLOAT32_TOLERANCE, RAGGED, cases, compare
from tests.support import error

KDA = {"heads": 2, "dim": 16}
OWN = [
    ("kda_prefill_backward", {"lengths": RAGGED, **KDA}),
    ("kda_prefill_backward", {"lengths": [70], "heads": 1, "dim": 24, "resumed": False, "lower_bound": -1.0}),
    ("kda_prefill_backward", {"lengths": [33], "heads": 1}),
    *[("residual_mix", {"tokens": n, "banked": 2 + 3 * n, "update": n == 1, "width": 600}) for n in (1, 2)],
    ("glu", {"tokens": 41, "width": 3100}),
    ("packed_linear", {"lengths": [1, 0, 2], "inputs": 192, "outputs": 72}),
]


@pytest.fixture
def build(device, monkeypatch):
    if device == "cuda":
        pytest.skip("the Ascend build runs in the interpreter only")
    monkeypatch.setenv("KIMI_HF_KERNELS", str(own_kernel_repo() / "build" / "torch-cann"))
    return require_build()


@pytest.mark.parametrize(("name", "sizes"), cases(OWN))
def test_float32(name, sizes, build):
    compare(name, sizes, build, "cpu", torch.float32)


@pytest.mark.parametrize("size", [1e-12, 1e6])
def test_kdas_gradients_keep_their_precision_at_any_size_and_at_the_gates_bound(size, build, monkeypatch):
    monkeypatch.setattr(build.cann.kda_backward, "_SLOTS_AT_ONCE", 1)  # so the heads go one at a time
    torch.manual_seed(0)
    grad, state_grad, *arguments = Samples("cpu", torch.float32).kda_prefill_backward(lengths=[40], **KDA)
    arguments[6][::2] = 40.0  # these channels of `dt_bias` are saturated
    exact = TORCH_ONLY.kda_prefill_backward(grad, state_grad, *arguments)
    for found, expected in zip(
        build.kda_prefill_backward(grad * size, state_grad * size, *arguments), exact, strict=True
    ):
        assert error(found / size, expected) < FLOAT32_TOLERANCE


@pytest.mark.parametrize("bound", [None, -9.0])
def test_kdas_backward_declines_a_gate_that_could_overflow(bound, build):
    with pytest.raises(NotImplementedError, match="bound is -5 or more"):
        build.kda_prefill_backward(
            *Samples("cpu", torch.float32).kda_prefill_backward(lengths=[2], lower_bound=bound, **KDA)
        )


def by_addresses(build, dtype):
    """Checks `experts_at` and `gather_entries`, on experts in another order, with a choice of none."""
    torch.manual_seed(0)
    x, experts, weights, *rest = Samples("cpu", dtype).mxfp4_experts(2, 3, 3, 128, 192)
    stacks, activation, order = [fenced(stack, "cpu") for stack in rest[:4]], rest[4:], [2, 0, 1]
    table = torch.tensor([*([stack[expert].data_ptr() for stack in stacks] for expert in order), [0] * 4])
    gathered = [build.gather_entries(table[:3, column], stack) for column, stack in enumerate(stacks)]
    for found, stack in zip(gathered, stacks, strict=True):
        assert torch.equal(found, torch.cat([stack[order], torch.zeros_like(stack[:1])]))
    found = build.experts_at(x, experts.masked_fill(experts == 1, 3), weights, table, stacks, "e2m1", *activation)
    return error(found, TORCH_ONLY.mxfp4_experts(x.float(), experts, weights * (experts != 1), *gathered, *activation))


def test_experts_are_read_by_their_addresses(build):
    assert by_addresses(build, torch.float32) < FLOAT32_TOLERANCE


def test_experts_too_wide_for_a_steps_kernels_are_expanded(build, monkeypatch):
    monkeypatch.setattr(build.backend.target, "WIDEST_ROW", 32)
    monkeypatch.setattr(build.cann.row_products, "launch", None)
    compare(
        "mxfp4_experts", {"tokens": 1, "experts": 2, "top_k": 2, "width": 64, "inner": 32}, build, "cpu", torch.float32
    )
