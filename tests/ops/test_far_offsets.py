"""All 896 experts, whose offsets pass 2^32. One worker takes these tests, since two would not fit."""

import pytest
import torch

from kimi_hf.ops.kernel_loader import require_build
from tests.ops.test_kernels import compare
from tests.ops.test_wide_experts import compare_training

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("far offsets")]


@pytest.fixture(autouse=True)
def _most_of_a_large_gpu():
    if torch.cuda.get_device_properties(0).total_memory < 75 << 30:
        pytest.skip("needs a GPU of 80 GB")
    yield
    torch.cuda.empty_cache()


@pytest.mark.parametrize(("tokens", "among"), [(1, 20), (65, None)])
def test_few_rows(tokens, among):
    compare("mxfp4_experts", {"tokens": tokens, "among": among}, require_build(), "cuda", torch.bfloat16)


def test_many_rows_and_their_gradients(products_run):
    compare_training("mxfp4_experts", {"tokens": 5500, "among": 20}, [], "cuda", torch.bfloat16)
    assert products_run == [False, False, True, True]
