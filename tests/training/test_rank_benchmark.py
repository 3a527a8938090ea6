"""The benchmark of a rank's training, at toy size on a CPU."""

from dataclasses import replace

import pytest
import torch

from benchmarks import rank, rank_model, rank_training
from benchmarks.measuring import FLOAT32_TOLERANCE, Ceilings
from tests.support import tiny_config


@pytest.mark.slow
@pytest.mark.usefixtures("benchmarks_on_cpu")
@torch.no_grad()
def test_its_gradients_are_checked_and_right():
    torch.manual_seed(0)
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "kda": {"num_heads": 4}}
    config = tiny_config(**heads, moe_intermediate_size=64, vocab_size=1024)
    config.image_token_id = rank_model.processor_for(config).image_token_id
    cases = [replace(x, length=100, picture=x.picture // 8, timed=1) for x in rank_training.CASES if x.length == 500]
    options = "--expert_offload=cpu", "--expert_cache=80KB", "--use_cpu", "--max_batch_tokens=250"
    row, *others = rank_training.measure(Ceilings(), config, rank.Sizes(2, 2, 60), cases, 1000, options)
    assert row.correct
    assert FLOAT32_TOLERANCE < row.torch_error < 0.2
    assert [100 < x.details["tokens in a step"] <= 250 for x in (row, *others)] == [True] * 4
