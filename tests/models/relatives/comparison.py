import torch

from tests.support import GRADIENT_TOLERANCE, OUTPUT_TOLERANCE, error


def assert_same(found, expected):
    """Two results of `behaviour`. `found` may lack the gradients, but only all of them."""
    backward = any("gradient" in name for name in found)
    assert found.keys() == {name for name in expected if backward or "gradient" not in name}
    assert torch.equal(found["tokens"], expected["tokens"])
    for name, value in found.items():
        if "k_proj.bias" not in name:  # a softmax ignores it, so its gradient is rounding noise
            assert error(value, expected[name]) < (GRADIENT_TOLERANCE if "gradient" in name else OUTPUT_TOLERANCE), name
