import pytest
import torch

from kimi_hf.ops.kernel_loader import require_build


@pytest.fixture
def products_run(device, monkeypatch):
    """For each wide product, whether it was transposed."""
    if device == "cuda" and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("the wide products run on Hopper only")
    module, ran = require_build().cuda.wide_experts, []
    product = module.wide_product

    def watched(*arguments, **options):
        ran.append(options.get("transposed", False))
        return product(*arguments, **options)

    monkeypatch.setattr(module, "wide_product", watched)
    return ran
