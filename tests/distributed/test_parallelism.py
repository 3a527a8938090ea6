"""Two and four gloo processes against one."""

import json
import os
from functools import cache

import pytest
import torch
from transformers import DistributedConfig

from tests.distributed import scenarios
from tests.distributed.scenarios import CASES, PLACED, REFUSALS, SAVED
from tests.support import GRADIENT_TOLERANCE, OUTPUT_TOLERANCE, error, read_tensors

ALL = [(size, name) for size in CASES for name in CASES[size]]


@cache
def alone(checkpoint, batch):
    return scenarios.behaviour(scenarios.load(checkpoint), batch)


@pytest.mark.parametrize(("size", "name"), ALL)
def test_every_rank_has_the_logits_and_tokens_of_one_process(ranks, folder, size, name):
    checkpoint, settings, _ = CASES[size][name]
    for rank, actual in enumerate(ranks(size, name)):
        expected = alone(folder / checkpoint, scenarios.batch_of(rank, settings))
        assert error(actual["logits"], expected["logits"]) < OUTPUT_TOLERANCE
        assert error(actual["decoded"], expected["decoded"]) < OUTPUT_TOLERANCE
        assert torch.equal(actual["tokens"], expected["tokens"])


@pytest.mark.parametrize(("size", "name"), [(size, name) for size, name in ALL if not name.startswith("pp")])
def test_gradients_are_the_mean_over_the_batches(ranks, folder, size, name):
    checkpoint, settings, _ = CASES[size][name]
    batches = [alone(folder / checkpoint, index)["gradients"] for index in range(DistributedConfig(**settings).dp_size)]
    for actual in ranks(size, name):
        assert actual["gradients"].keys() == batches[0].keys()
        for key, gradient in actual["gradients"].items():
            expected = sum(batch.get(key, 0) for batch in batches) / len(batches)
            assert error(gradient, expected) < GRADIENT_TOLERANCE, key


@pytest.mark.parametrize(("size", "name"), [(size, name) for size in SAVED for name in SAVED[size]])
def test_ranks_load_and_save_what_one_rank_loads(ranks, folder, size, name):
    ranks(size, name)
    saved, original = folder / f"saved {size} {name}", folder / CASES[size][name][0]
    actual, expected = read_tensors(saved), read_tensors(original)
    assert actual.keys() == expected.keys()
    for key, tensor in expected.items():
        assert actual[key].dtype == tensor.dtype
        assert torch.equal(actual[key], tensor), key
    config = json.loads((saved / "config.json").read_text())
    assert "distributed_config" not in config
    assert config["architectures"] == ["KimiK3ForConditionalGeneration"]


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("name", PLACED)
def test_ranks_place_their_experts_and_capture_their_steps(ranks, folder, size, name):
    expected, reply = alone(folder / "packed", 0), scenarios.long_reply(scenarios.load(folder / "packed"))
    for actual in ranks(size, f"placed {name}"):
        assert error(actual["logits"], expected["logits"]) < OUTPUT_TOLERANCE
        assert torch.equal(actual["tokens"], expected["tokens"])
        assert actual["gradients"].keys() == expected["gradients"].keys()
        for key, gradient in actual["gradients"].items():
            assert error(gradient, expected["gradients"][key]) < GRADIENT_TOLERANCE, key
        assert (error(actual["captured"], reply) < OUTPUT_TOLERANCE, actual["replays"]) == (True, 7)
        slots, hits, misses = actual["counts"]
        assert (slots, hits > 0, misses > 0) == ((0, False, False) if name == "resident" else (4, True, True))
        assert actual["threads"] <= -(-len(os.sched_getaffinity(0)) // size)


def test_a_rank_holds_only_its_share(ranks):
    layer = "language_model.model.layers.2."
    for result in ranks(4, "tp ep"):
        assert result["held"][layer + "self_attn.A_log"] == [1]
        assert result["held"][layer + "self_attn.o_proj.weight"] == [96, 32]
        assert result["held"][layer + "block_sparse_moe.experts.down_packed"] == [3, 64, 16]
    for result in ranks(2, "fsdp"):
        assert result["held"][layer + "self_attn.o_proj.weight"] == [48, 128]
        assert result["held"][layer + "block_sparse_moe.experts.down_packed"] == [6, 64, 16]
    for result in ranks(2, "tp"):
        assert result["held"][layer + "block_sparse_moe.experts.down_packed"] == [12, 64, 16]
        assert result["held"][layer + "block_sparse_moe.routed_expert_down_proj.weight"] == [32, 96]
        assert result["held"][layer + "block_sparse_moe.routed_expert_up_proj.weight"] == [96, 32]
    for size, name, experts in ((2, "slices alone", 12), (2, "sequence slices", 12), (4, "fsdp tp float", 6)):
        for result in ranks(size, name):
            assert result["held"][layer + "block_sparse_moe.experts.down_proj"] == [experts, 96, 16]
    for rank, result in enumerate(ranks(4, "sequence offloaded")):
        assert result["served"] == [list(range(3 * rank, 3 * rank + 3))] * 3
    for rank, result in enumerate(ranks(4, "pp offloaded")):
        assert {key.split(".")[3] for key in result["held"] if ".layers." in key} == {str(rank)}


def test_tokens_and_images_are_shared_out(ranks):
    results = ranks(4, "sequence offloaded")
    assert [result["streams"] for result in results] == [[7, 3, 3, 7]] * 4  # of 27 tokens; decoding has 3
    assert [result["patches"][0] for result in results] == [16, 8, 4, 4]  # the last rank has no image of its own


@pytest.mark.parametrize("name", ["sequence", "reentrant", "fsdp"])
def test_accumulated_gradients_make_the_same_step_under_checkpointing(ranks, folder, name):
    expected = scenarios.training_steps(folder)
    assert error(expected, alone(folder / "packed", 0)["logits"]) > 100 * GRADIENT_TOLERANCE
    for logits in ranks(2, f"training {name}"):
        assert error(logits, expected) < GRADIENT_TOLERANCE


def test_bfloat16_keeps_the_float32_tensors(ranks, folder):
    expected = scenarios.in_bfloat16(folder)
    assert {"torch.float32", "torch.bfloat16", "torch.uint8"} == set(expected["types"].values())
    for result in ranks(2, "bfloat16 fsdp"):  # both ranks have one batch, and do one process's arithmetic
        assert result["types"] == expected["types"]
        assert error(result["logits"], expected["logits"]) < OUTPUT_TOLERANCE
        for key, gradient in expected["gradients"].items():
            assert error(result["gradients"][key], gradient) < GRADIENT_TOLERANCE, key

    # Split sums round differently, so the yardstick is what bfloat16 costs one process.
    exact = alone(folder / "packed", 0)["logits"]
    for result in ranks(2, "bfloat16 sequence"):
        assert result["types"] == expected["types"]
        assert error(result["logits"], exact) < 2 * error(expected["logits"], exact)


@pytest.mark.parametrize("name", ["pp", "sequence"])
def test_static_caches_beams_and_chunked_prompts(ranks, folder, name):
    assert ranks(2, f"decodings {name}") == [scenarios.other_decodings(folder)] * 2


def test_ranks_with_different_seeds_sample_the_same_tokens(ranks):
    first, *others = ranks(4, "sampled")
    assert others == [first] * 3


@pytest.mark.parametrize("name", REFUSALS)
def test_what_cannot_be_done_is_refused(ranks, name):
    for result in ranks(2, name):
        assert REFUSALS[name][-1] in result["message"]


def test_calls_that_would_give_a_part_for_the_whole_are_refused(ranks):
    for result in ranks(2, "refused calls"):
        for words, refusal in result.items():
            assert words in refusal["message"]


def test_a_plain_process_is_told_to_use_torchrun(folder, monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(ValueError, match="use torchrun"):
        scenarios.load(folder / "packed", {"tp_size": 2})
