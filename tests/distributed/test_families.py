"""K3, K2.5 and Dots3-Note in each format, with and without LoRA: two and four gloo processes against one."""

from collections import Counter
from functools import cache
from math import prod

import pytest
import torch
from transformers import DistributedConfig

import kimi_hf
from kimi_hf.checkpoint.pretrained import empty_model
from kimi_hf.parallel.memory import Workload
from tests.distributed import families
from tests.distributed.families import CASES, INNER, SAVED, SLICED, UNADAPTED
from tests.distributed.scenarios import batch_of
from tests.formats.builders import read_weights
from tests.support import GRADIENT_TOLERANCE, OUTPUT_TOLERANCE, error

ALL = [(size, name) for size in CASES for name in CASES[size]]


@cache
def alone(checkpoint, batches, adapter=None):
    model = families.load(checkpoint)
    if adapter:
        model = kimi_hf.load_adapter(model, adapter, is_trainable=True).eval()
    return [families.behaviour(model, families.batch(checkpoint.name, index)) for index in range(batches)]


def assert_as_one_process(results, batches, settings, offload):
    for rank, actual in enumerate(results):
        expected = batches[batch_of(rank, settings)]
        assert error(actual["logits"], expected["logits"]) < OUTPUT_TOLERANCE
        assert error(actual["decoded"], expected["decoded"]) < OUTPUT_TOLERANCE
        assert torch.equal(actual["tokens"], expected["tokens"])
        if "pp_size" in settings:
            continue
        frozen = ("moe.experts.gate_up_proj", "moe.experts.down_proj") if offload else ()  # K3's, if they are floats
        assert actual["gradients"].keys() == {key for key in batches[0]["gradients"] if not key.endswith(frozen)}
        for key, gradient in actual["gradients"].items():
            mean = sum(batch["gradients"].get(key, 0) for batch in batches) / len(batches)
            if "k_proj.bias" not in key:  # a softmax ignores it, so its gradient is rounding noise
                assert error(gradient, mean) < GRADIENT_TOLERANCE, key


@pytest.mark.parametrize(("size", "name"), ALL)
def test_ranks_give_the_logits_and_gradients_of_one_process(ranks, folder, size, name):
    checkpoint, settings, offload = CASES[size][name]
    batches = alone(folder / checkpoint, DistributedConfig(**settings).dp_size)
    assert_as_one_process([result["plain"] for result in ranks(size, name)], batches, settings, offload)


@pytest.mark.parametrize(("size", "name"), [x for x in ALL if not (x[1].endswith("pp") or x[1] in UNADAPTED)])
def test_with_lora_they_give_those_of_one_process_with_the_adapter_that_they_saved(ranks, folder, size, name):
    checkpoint, settings, offload = CASES[size][name]
    results = ranks(size, name)
    batches = alone(folder / checkpoint, DistributedConfig(**settings).dp_size, folder / f"adapter {name}")
    assert any(".experts.w2.lora_A." in key for key in batches[0]["gradients"])
    assert error(results[0]["adapted"]["logits"], results[0]["plain"]["logits"]) > 100 * OUTPUT_TOLERANCE
    assert_as_one_process([result["adapted"] for result in results], batches, settings, offload)


@pytest.mark.parametrize(("size", "name"), SLICED)
def test_each_rank_has_a_slice_of_every_expert_and_the_same_hot_set(ranks, size, name):
    results, offload = ranks(size, name), CASES[size][name][2]
    for result in results:
        assert result["hot"] == results[0]["hot"]
        assert [x[3] for x in result["places"]] == {"k31": [5, 7], "dot": [8, 8]}.get(name[:3], [8])
        for channels, on_device, on_host, experts in result["places"]:
            assert channels == INNER // size
            assert 0 < on_device < experts if offload else on_device == experts
            assert on_host == (experts - on_device if offload == "cpu" else 0)


@pytest.mark.parametrize(("size", "name"), SLICED)
def test_the_ranks_of_a_host_read_each_expert_once_between_them(ranks, folder, size, name):
    results, (checkpoint, _, offload) = ranks(size, name), CASES[size][name]
    reads = Counter(key for result in results for key in result["read"])
    assert set(reads.values()) == {1}
    experts = {key.rsplit(".", 2)[0] for key in reads}
    if offload == "disk":
        assert len(experts) == sum(on_device for _, on_device, *_ in results[0]["places"])
    else:
        assert experts == {key.rsplit(".", 2)[0] for key in families.expert_tensors(folder / checkpoint)}


def test_a_cache_outlasts_the_first_use_of_an_adapter(ranks):
    assert [result["cached"] for result in ranks(2, "two turns")] == [7, 7]


@pytest.mark.parametrize(("size", "name"), [(size, name) for size in SAVED for name in SAVED[size]])
def test_ranks_load_and_save_what_one_rank_loads(ranks, folder, size, name):
    ranks(size, name)
    actual, expected = read_weights(folder / f"saved {name}"), read_weights(folder / CASES[size][name][0])
    assert actual.keys() == expected.keys()
    for key, tensor in expected.items():
        assert actual[key].dtype == tensor.dtype
        assert torch.equal(actual[key].view(torch.uint8), tensor.view(torch.uint8)), key


@pytest.mark.parametrize(
    ("name", "tensor", "shape"),
    [
        ("k3 w4a8 sequence", "1.block_sparse_moe.shared_experts.up_proj.weight", [16, 96]),  # two outputs a byte
        (
            "k3 w4a8 sequence",
            "1.block_sparse_moe.shared_experts.down_proj.scale_bias",
            [96, 8],
        ),  # a column for each run
        ("k25 w4a8 tp ep", "0.mlp.up_proj.weight_scale", [48, 1]),  # a scale for each output
        ("k25 w4a8 tp ep", "0.mlp.down_proj.weight", [64, 48]),
        ("k25 w4a8 tp ep", "0.mlp.down_proj.weight_scale", [64, 1]),
        ("k25 w4a8 tp ep", "0.self_attn.q_b_proj.deq_scale", [48]),
        ("k25 w4a8 tp ep", "0.self_attn.q_b_proj.input_scale", [1]),
        ("k25 mixed tp", "0.self_attn.kv_b_proj.weight_scale", [64, 2]),  # for each group
        ("k25 mixed fsdp", "1.mlp.shared_experts.up_proj.input_scale", [1]),
        ("k25 int4 fsdp ep", "1.mlp.experts.down_packed", [4, 64, 4]),
        ("dots fp8 tp ep", "0.self_attn.kv_b_proj.weight_scale_inv", [2, 1]),  # for each block
        ("dots fp8 tp ep", "0.self_attn.o_proj.weight_scale_inv", [2, 1]),
        ("dots fp8 tp ep", "0.mlp.down_proj.weight", [64, 96]),  # whole: half of it is a block and a half
    ],
)
def test_a_rank_holds_its_share_of_the_codes_and_their_scales(ranks, name, tensor, shape):
    for result in ranks(2, name):
        assert [held for key, held in result["held"].items() if key.endswith(f"model.layers.{tensor}")] == [shape]


@pytest.mark.parametrize("name", ["k25 int4 fsdp ep", "dots fp8 fsdp ep offloaded"])
def test_a_rank_holds_only_the_adapters_of_its_own_experts(ranks, name):
    for result in ranks(2, name):
        key = "base_model.model.model.language_model.layers.1.mlp.experts.w1.lora_A.default.weight"
        assert result["held adapted"][key] == [4, 2, 64]


@pytest.mark.parametrize(("name", "holders"), [("k25 int4 sequence", 2), ("k25-wide int4 host of 2", 1)])
def test_the_estimate_of_memory_counts_the_factors_that_a_rank_holds(ranks, folder, name, holders):
    """With slices, those are the whole factors of every expert."""
    workload = Workload(empty_model(folder / CASES[2][name][0]), 1, 1, lora_rank=2, lora_experts={1}, ranks=holders)
    for result in ranks(2, name):
        held = [shape for key, shape in result["held adapted"].items() if "model.layers.1." in key and "lora_" in key]
        assert sum(map(prod, held)) == workload.adapter_parameters(1)


def test_an_adapter_loads_in_another_split(ranks, folder):
    expected = alone(folder / "k25 int4", 2, folder / "adapter k25 int4 fsdp ep")[0]
    for result in ranks(2, "reloaded"):
        assert error(result["logits"], expected["logits"]) < OUTPUT_TOLERANCE
        assert "merge it in one process" in result["merging"]["message"]


def test_plain_trainer_averages_adapters_that_only_one_rank_reaches(ranks, folder):
    expected = families.trained_with_images_only(folder)
    assert expected
    for gradients in ranks(2, "images only"):
        assert gradients.keys() == expected.keys()
        for key, gradient in expected.items():
            assert error(gradients[key], gradient) < GRADIENT_TOLERANCE, key


def test_ranks_with_one_batch_and_different_seeds_drop_the_same_inputs(ranks):
    (first, again), (other, _) = ranks(2, "dropout")
    assert torch.equal(first, other)
    assert error(first, again) > 100 * OUTPUT_TOLERANCE


def test_adapters_that_cannot_be_kept_in_step_are_refused(ranks):
    for result in ranks(2, "refused adapters"):
        for words, refusal in result.items():
            assert words in refusal["message"]
