"""Device maps on four stand-in NPUs, against the CPU."""

import functools
from pathlib import Path

import pytest
import torch

from tests.ascend.stand_in import run_on_stand_ins
from tests.formats.builders import read_weights
from tests.parallel.scenarios import EXPERT_BYTES, assert_same, behaviour, load, offloaded
from tests.support import tiny_model

TEXT = "language_model.model"
EXPERTS = [f"{TEXT}.layers.{layer}.block_sparse_moe.experts" for layer in (1, 2, 3)]
# As `kimi-hf plan --json` wrote it in version 0.1. It must load for good.
SAVED_PLAN = {
    "vision_tower": 0,
    "mm_projector": 0,
    "language_model.model.embed_tokens": 0,
    "language_model.model.layers.0": 1,
    "language_model.model.layers.1": 2,
    "language_model.model.layers.2": 2,
    "language_model.model.layers.3": 3,
    "language_model.model.output_attn_res_norm": 3,
    "language_model.model.output_attn_res_proj": 3,
    "language_model.model.norm": 3,
    "language_model.lm_head": 3,
    "language_model.model.layers.1.block_sparse_moe.experts": "cpu",
    "language_model.model.layers.3.block_sparse_moe.experts": "disk",
}
PLAIN = {name: device for name, device in SAVED_PLAN.items() if name not in EXPERTS}
SCATTERED = dict(zip(PLAIN, [3, 1, 2, 0, 3, 1, 0, 2, 1, 3, 2], strict=True))
WHOLE_LAYERS = PLAIN | {f"{TEXT}.layers.1": "cpu", f"{TEXT}.layers.2": "disk", f"{TEXT}.layers.3": "disk"}
SMALL_CACHE = 4 * EXPERT_BYTES["packed"]

# The checkpoint, the arguments of `from_pretrained`, and where that leaves the offloaded experts.
CASES = {
    "auto": ("packed", {"device_map": "auto"}, []),
    "sequential": ("packed", {"device_map": "sequential", "max_memory": dict.fromkeys(range(4), "900KB")}, []),
    "scattered": ("packed", {"device_map": SCATTERED}, []),
    "tied": ("tied", {"device_map": "balanced"}, []),
    "saved plan": ("packed", {"device_map": SAVED_PLAN, "expert_cache": SMALL_CACHE}, ["cpu", "disk"]),
    "one device": ("packed", {"device_map": 2, "expert_offload": "disk", "expert_cache": 0}, ["disk"] * 3),
    "experts first": (
        "float",
        {"device_map": "auto", "max_memory": {0: "1.2MB", 1: "1.2MB", "cpu": "300KB"}, "expert_cache": "50KB"},
        ["cpu", "disk"],
    ),
    "whole layers": ("packed", {"device_map": WHOLE_LAYERS}, []),
    "too small": ("packed", {"device_map": "auto", "max_memory": {1: "1.3MB", "cpu": "400KB"}}, ["cpu", "cpu", "disk"]),
    "modelslim auto": ("modelslim", {"device_map": "auto"}, []),
    "modelslim plan": ("modelslim", {"device_map": SAVED_PLAN}, ["cpu", "disk"]),
    "modelslim layers": ("modelslim", {"device_map": WHOLE_LAYERS}, []),
}
ON_ACCELERATES_HOOKS = ("whole layers", "too small", "modelslim layers")  # which have no backward pass
SAVED = ("saved plan", "too small", "modelslim plan", "modelslim layers")


def run_cases(checkpoints, scratch):
    results = {}
    for name, (kind, options, _) in CASES.items():
        model = load(checkpoints[kind], offload_folder=Path(scratch, name), **options)
        device = model.get_input_embeddings().weight.device
        cache = model(torch.arange(5, device=device)[None]).cache
        results[name] = behaviour(model, device, name not in ON_ACCELERATES_HOOKS) | {
            "places": [module.hot.store.place for module in offloaded(model)],
            "layers": [str(layer.input_layernorm.weight.device) for layer in model.get_decoder().layers],
            "caches": [str((x.keys if hasattr(x, "keys") else x.recurrent_states[0]).device) for x in cache.layers],
            "slots": sorted({str(x.device) for module in offloaded(model) for x in module.hot.stacks.values()}),
            "bytes": [sum(x.nbytes for x in model.parameters() if x.device.index == index) for index in range(4)],
        }
        if name in ("scattered", "saved plan"):
            model.zero_grad()
            results[name, "static"] = behaviour(model, device, False, cache_implementation="static")
            results[name, "beams"] = behaviour(model, device, False, num_beams=2)
            model.activation_checkpointing_enable()
            results[name, "checkpointed"] = behaviour(model.train(), device)
        if name in SAVED:
            model.save_pretrained(Path(scratch, "saved", name))
    return results


@pytest.fixture(scope="module")
def folders(checkpoints, tmp_path_factory):
    tiny_model(tie_word_embeddings=True).save_pretrained(tied := tmp_path_factory.mktemp("tied"))
    return checkpoints | {"tied": tied, "scratch": tmp_path_factory.mktemp("scratch")}


@pytest.fixture(scope="module")
def results(folders):
    return run_on_stand_ins(run_cases, folders, folders["scratch"])


@functools.cache
def on_cpu(folder, **generation):
    return behaviour(load(folder), **generation)


@pytest.mark.parametrize("case", CASES)
def test_logits_tokens_and_gradients_equal_the_cpus(results, folders, case):
    kind, _, places = CASES[case]
    assert_same(results[case], on_cpu(folders[kind]), backward=case not in ON_ACCELERATES_HOOKS)
    assert results[case]["places"] == places


@pytest.mark.parametrize("case", ["scattered", "saved plan"])
def test_static_caches_beams_and_checkpointing(results, folders, case):
    assert_same(results[case, "static"], on_cpu(folders["packed"]), backward=False)
    assert_same(results[case, "beams"], on_cpu(folders["packed"], num_beams=2), backward=False)
    assert_same(results[case, "checkpointed"], on_cpu(folders["packed"]))


def test_caches_and_slots_are_with_their_layers(results):
    assert results["scattered"]["caches"] == results["scattered"]["layers"] == ["npu:0", "npu:3", "npu:1", "npu:0"]
    assert results["saved plan"]["slots"] == ["npu:2", "npu:3"]


def test_strategies_keep_to_their_memory(results):
    assert all(results["auto"]["bytes"])
    assert max(results["sequential"]["bytes"]) <= 900_000
    assert not results["sequential"]["bytes"][3]
    assert max(results["experts first"]["bytes"]) <= 1_200_000 - 50_000
    assert "meta" not in results["experts first"]["layers"]
    assert "meta" in results["too small"]["layers"]


@pytest.mark.parametrize("case", SAVED)
def test_a_placed_model_saves_what_it_loaded(results, folders, case):
    saved = read_weights(folders["scratch"] / "saved" / case)
    torch.testing.assert_close(saved, read_weights(folders[CASES[case][0]]), rtol=0, atol=0)
