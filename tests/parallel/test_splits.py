"""Experts split between a stand-in NPU's slots, the host's cores, the link and the disk, against resident ones."""

import itertools
from collections import Counter
from unittest.mock import patch

import pytest
import torch
from peft import LoraConfig, get_peft_model

from kimi_hf import prepare_lora
from kimi_hf.experts.host_products import Rates
from kimi_hf.experts.hot_experts import HotExperts
from kimi_hf.ops.host_kernel import host_kernel
from tests.ascend.stand_in import run_on_stand_ins
from tests.formats.builders import quantize_checkpoint
from tests.parallel.scenarios import EXPERT_BYTES, assert_same, behaviour, load, offloaded
from tests.support import OUTPUT_TOLERANCE, error, random_ids

pytestmark = pytest.mark.slow

# The checkpoint, the room on the device in experts, the host's share of the cold ones, their place, and adapters.
SPLITS = [
    *(("packed", *split, "cpu", False) for split in itertools.product((0, 8, 26), (0, 0.5, 1))),
    ("packed", 14, 0.5, "disk", False),
    ("packed", 14, 0.5, "both", False),
    ("packed", 14, 0.5, "cpu", True),
    ("packed", 0, 1, "disk", True),
    ("int4", 14, 0.5, "disk", False),
    ("int4", 14, 1, "cpu", True),
    ("modelslim", 14, 0.5, "disk", False),
    ("modelslim", 14, 0.5, "cpu", True),
    ("float", 14, 0, "cpu", True),
]
LONG = random_ids(1, 70)  # enough to fetch ahead


def adapt(model):
    model = get_peft_model(model, prepare_lora(model, LoraConfig(r=2, target_modules=["o_proj"])))
    chance = torch.Generator().manual_seed(0)
    for weight in (x for x in model.parameters() if x.requires_grad):
        weight.data.copy_(0.1 * torch.randn(weight.shape, generator=chance))
    return model


def observe(model, device, adapted):
    model = adapt(model) if adapted else model
    with torch.no_grad():
        long = model(LONG.to(device)).logits.cpu()
    return behaviour(model, device) | {"long": long}


def run_split(folder, kind, slots, share, place, adapted):
    each = EXPERT_BYTES.get(kind, 3456)
    options = {"device_map": 2, "expert_offload": place, "expert_cache": slots * each}
    if place == "both":
        layers = (f"language_model.model.layers.{layer}.block_sparse_moe.experts" for layer in (1, 2, 3))
        options |= {"device_map": {"": 2} | dict(zip(layers, ("cpu", "disk", "cpu"), strict=True))}
    model = load(folder, **options | ({"expert_offload": None} if place == "both" else {}))
    hot_set, job = offloaded(model)[0].hot.budget.hot_set, host_kernel().build.Job
    with (
        patch.object(Rates, "for_host", lambda _, rows, *rest: int(share * len(rows))),
        patch.object(job, "start", autospec=True, side_effect=job.start) as on_host,
        patch.object(HotExperts, "upload", autospec=True, side_effect=HotExperts.upload) as sent,
    ):
        found = observe(model, "npu:2", adapted)
    return found | {"used": Counter(host=on_host.call_count, link=sent.call_count, slots=hot_set.hits)}


def history(folder):
    """What a model gives and where its experts end up, after calls that move them."""
    model = load(folder, device_map=2, expert_offload="cpu", expert_cache=14 * EXPERT_BYTES["packed"])
    places = [[module.hot.slot_of.tolist() for module in offloaded(model)]]
    options = {"max_new_tokens": 20, "output_logits": True, "return_dict_in_generate": True}
    logits = [torch.cat(model.generate(ids.to("npu:2"), **options).logits).cpu() for ids in (LONG[:, :4], LONG)]
    return torch.cat(logits), [*places, [module.hot.slot_of.tolist() for module in offloaded(model)]]


def run_splits(folders):
    return {"history": history(folders["packed"])} | {x: run_split(folders[x[0]], *x) for x in SPLITS}


@pytest.fixture(scope="module")
def folders(checkpoints, tmp_path_factory):
    quantize_checkpoint(checkpoints["float"], int4 := tmp_path_factory.mktemp("splits") / "int4", "int4")
    return checkpoints | {"int4": int4}


@pytest.fixture(scope="module")
def found(folders):
    return run_on_stand_ins(run_splits, folders, host_kernel=True)


@pytest.fixture(scope="module")
def resident(folders):
    kinds = {(split[0], split[-1]) for split in SPLITS}
    return {(kind, adapted): observe(load(folders[kind], use_kernels=False), "cpu", adapted) for kind, adapted in kinds}


@pytest.mark.parametrize("split", SPLITS, ids=str)
def test_logits_tokens_and_gradients_are_those_of_resident_experts(found, resident, split):
    kind, slots, share, _, adapted = split
    actual, expected = found[split], resident[kind, adapted]
    assert_same(actual, expected)
    assert error(actual["long"], expected["long"]) < OUTPUT_TOLERANCE
    assert not adapted or actual["gradients"].keys() == expected["gradients"].keys()
    used = actual["used"]  # in a step, the host also takes what the link's buffers cannot hold
    assert (used["link"] > 0, used["host"] > 0 or not share, used["slots"] > 0) == (True, True, slots > 0)


def test_a_fresh_process_gives_the_same_bits_and_places(found, folders):
    logits, (start, end) = found["history"]
    again = run_on_stand_ins(history, folders["packed"], host_kernel=True, environment={"OMP_NUM_THREADS": "2"})
    assert start != end
    assert again[1] == [start, end]
    assert torch.equal(again[0], logits)
