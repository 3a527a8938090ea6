"""The benchmark of a rank's training, at toy size on a CPU."""

import pytest
import torch

from benchmarks import rank, rank_training
from benchmarks.measuring import FLOAT32_TOLERANCE, Ceilings
from tests.support import tiny_config


@pytest.mark.slow
@pytest.mark.usefixtures("benchmarks_on_cpu")
@torch.no_grad()
def test_its_gradients_are_checked_and_right():
    torch.manual_seed(0)
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "kda": {"num_heads": 4}}
    config, offload = tiny_config(**heads, moe_intermediate_size=64), {"expert_offload": "cpu", "expert_cache": "80KB"}
    (row,) = rank_training.measure(Ceilings(), config, rank.Sizes(2, 2, 60), [40], most_tokens=100, **offload)
    assert (row.details["tokens in a step"], row.correct) == (40, True)
    assert FLOAT32_TOLERANCE < row.torch_error < 0.2
