"""Device maps and expert offload on the stand-in NPUs, and all that the models ask of one."""

import functools
import os
from contextlib import nullcontext

import pytest
import torch
from transformers import AutoModelForImageTextToText

from tests.ascend.stand_in import run_on_stand_ins
from tests.ascend.test_tracing import Trace
from tests.ascend.wheel import supported_operators
from tests.models.relatives.behaviour import GREEDY, behaviour, on, padded_prompts, token_ids
from tests.models.relatives.comparison import assert_same
from tests.parallel.scenarios import offloaded
from tests.support import OUTPUT_TOLERANCE, error

SPREAD = ["k25 int4", "dots"]
OFFLOADED = [("k25", "cpu"), ("k25 int4", "disk"), ("k25 w4a8_static", "cpu"), ("dots", "disk"), ("dots fp8", "cpu")]


def load(folder, **options):
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, **options)


@torch.no_grad()
def kept_logits(model, device="cpu"):
    """At positions that are given in each of the three ways."""
    ids, ways = token_ids(2, 3).to(device), ([0, 2], [[1], [2]], [[True, False, True], [False, True, False]])
    return torch.cat([model(ids, logits_to_keep=torch.tensor(x).to(device)).logits.cpu().flatten() for x in ways])


def scenario(folders, supported, scratch):
    found, trace = {}, Trace(supported)
    for name in SPREAD:
        model = load(folders[name], device_map="balanced")
        device = model.get_input_embeddings().weight.device
        with trace if supported else nullcontext():
            found[name] = behaviour(model, name.split()[0], device=device)
            static = model.generate(**on(device, padded_prompts()), **GREEDY, cache_implementation="static")
        found[name, "static"] = static.sequences.cpu()
        found[name, "devices"] = {x.device.index for x in model.get_decoder().layers.parameters()}

        layers = {f"model.language_model.layers.{n}": place for n, place in ((1, "cpu"), (2, "disk"))}
        found[name, "kept"] = kept_logits(model, device)
        model = load(folders[name], device_map=model.hf_device_map | layers, offload_folder=scratch / name)
        found[name, "whole layers"] = behaviour(model, backward=False, device=device)

    for name, place in OFFLOADED:
        model = load(folders[name], device_map=1, expert_offload=place)
        found[name, place] = behaviour(model, backward=False, device="npu:1")
        found[name, place, "places"] = [module.hot.store.place for module in offloaded(model)]
    return found | trace.found


@pytest.fixture(scope="module")
def found(folders, tmp_path_factory):
    supported = supported_operators() if os.environ.get("KIMI_HF_TORCH_NPU_WHEEL") else None
    return run_on_stand_ins(scenario, folders, supported, tmp_path_factory.mktemp("offload"))


@functools.cache
def on_cpu(folder, family=None):
    return behaviour(load(folder), family, backward=bool(family))


@pytest.mark.parametrize("name", SPREAD)
def test_over_several_devices(found, folders, name):
    expected = on_cpu(folders[name], name.split()[0])
    assert len(found[name, "devices"]) > 1
    assert_same(found[name], expected)
    assert torch.equal(found[name, "static"], expected["tokens"])
    assert error(found[name, "kept"], kept_logits(load(folders[name]))) < OUTPUT_TOLERANCE
    assert_same(found[name, "whole layers"], on_cpu(folders[name]))


@pytest.mark.parametrize(("name", "place"), OFFLOADED)
def test_with_offloaded_experts(found, folders, name, place):
    assert found[name, place, "places"] == [place] * (2 if "k25" in name else 3)  # and none of the vision tower's
    assert_same(found[name, place], on_cpu(folders[name]))


def test_only_operators_and_types_that_torch_npu_supports_are_used(found):
    supported_operators()  # skips without the wheel
    assert found["called"] >= {"topk", "convolution_backward"}
    assert found["missing"] == set()
    assert not [name for name in found["called"] if "bicubic" in name or "embedding_bag" in name or "grouped" in name]
    assert not [dtype for dtype in found["dtypes"] if dtype.is_complex or dtype == torch.float64]
