"""The Ascend build on `front_end.py`. `test_lowering.py` runs this file in the environment with Huawei's Triton."""

import random

import pytest
import torch
import triton
import triton.language as tl
from transformers import pipeline

from kimi_hf.demo.pictures import MODEL_FOLDER, draw_picture
from kimi_hf.ops.dispatch import TORCH_ONLY
from kimi_hf.ops.kernel_loader import own_kernel_repo, require_build
from kimi_hf.ops.self_check.samples import Samples
from tests.ascend import front_end
from tests.ascend.calls import build_for, lowered_calls
from tests.ascend.test_own_kernels import OWN, by_addresses
from tests.ops.launches import record_launches
from tests.ops.test_kernels import CUDA_ONLY, SMALL, cases, compare

# With K3's widths, which choose other tiles and unmasked loads.
WIDE = [
    ("rms_norm", {"tokens": 2, "width": 7168}),
    ("residual_mix", {"tokens": 2}),
    ("mxfp4_experts", {"tokens": 1, "experts": 2, "top_k": 1, "inner": 512}),
    ("mxfp4_experts", {"tokens": 65, "experts": 2, "top_k": 1, "width": 512, "inner": 512}),
    *[("mxfp4_experts", {"tokens": n, "experts": 2, "top_k": 2, "inner": 192}) for n in (2, 65)],
    ("mxfp4_experts", {"tokens": 1, "experts": 2, "top_k": 2, "inner": 384}),
    ("int4_experts", {"tokens": 1, "experts": 2, "top_k": 2, "inner": 128}),
    ("mla_decode", {"batch": 1, "used": 300}),
]


@pytest.fixture(scope="module")
def build():
    front_end.install()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KIMI_HF_KERNELS", str(own_kernel_repo() / "build" / "torch-cann"))
        patch.setattr("kimi_hf.ops.dispatch.trusted_build", lambda x: require_build())
        patch.setattr("kimi_hf.experts.device_products.interpreting", lambda: True)  # or the host's kernel would run
        yield require_build()


@pytest.mark.parametrize(("name", "sizes"), cases([case for case in SMALL + OWN + WIDE if case[0] not in CUDA_ONLY]))
def test_bfloat16_error_is_at_most_twice_the_torch_paths(name, sizes, build):
    before = front_end.launched.total()
    compare(name, sizes, build, "cpu", torch.bfloat16)
    assert front_end.launched.total() > before


def test_experts_are_read_by_their_addresses(build):
    assert by_addresses(build, torch.bfloat16) < 2**-8


def test_that_was_every_kernel(build):
    launches = record_launches(fresh := build_for("A2"), lowered_calls(fresh))
    assert set(front_end.launched) == {launch.kernel.fn.__name__ for launch in launches}


@pytest.mark.parametrize("coding", [{}, {"coding": "int4", "scales": torch.float16}])
def test_products_in_float16_lose_nothing_to_the_inputs_range(coding, build):
    """Tiny and huge rows, zeros, a row whose largest input meets only weights of zero, and the largest sums."""
    torch.manual_seed(0)
    x, codes, *rest = Samples("cpu", torch.bfloat16).packed_linear([5], inputs=256, outputs=64, **coding)
    x *= torch.tensor([[1e-30], [1e30], [0], [1], [0]])
    x[3, 0], x[4] = 3e4, 1
    codes.view(torch.uint8)[..., 0] = 0x88 if coding else 0
    codes.view(torch.uint8)[..., 2:4] = 0 if coding else 0x77
    exact = TORCH_ONLY.packed_linear(x.float(), codes, *rest).double()
    for found, expected in zip(build.packed_linear(x, codes, *rest).double(), exact, strict=True):
        assert (found - expected).norm() <= 1.2 * (expected.bfloat16() - expected).norm()


@triton.jit
def _plane_without_signs(words, PLANE: tl.constexpr, CODING: tl.constexpr, DTYPE: tl.constexpr):
    top = words << 12 - 4 * PLANE if PLANE < 3 else words
    return ((top >> 3) & 0x0E00).to(tl.float16, bitcast=True).to(DTYPE)


def test_a_planted_mistake_is_caught(build, monkeypatch):
    sizes = {"tokens": 1, "experts": 2, "top_k": 1, "width": 64, "inner": 32}
    monkeypatch.setattr(front_end, "_compiled", front_end._compiled.__wrapped__)
    compare("mxfp4_experts", sizes, build, "cpu", torch.bfloat16)
    monkeypatch.setattr(build.cann.row_products, "plane_values", _plane_without_signs)
    with pytest.raises(AssertionError):
        compare("mxfp4_experts", sizes, build, "cpu", torch.bfloat16)


@pytest.mark.filterwarnings("error:.*slower torch operator")
def test_the_toy_answers_about_a_picture(build):
    front_end.launched.clear()
    pipe = pipeline("image-text-to-text", model=str(MODEL_FOLDER), dtype=torch.bfloat16, device="cpu")
    picture = draw_picture(random.Random(100))
    content = [{"type": "image", "image": picture.image}, {"type": "text", "text": "What is in the picture?"}]
    reply = pipe(text=[{"role": "user", "content": content}], max_new_tokens=40)[0]["generated_text"][-1]
    assert reply["content"] == f"A {picture.colour} {picture.shape}."
    assert set(front_end.launched) >= {"_row_products", "_expand", "_prepare", "_scan", "_score", "_mix"}
