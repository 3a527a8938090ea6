"""Offloaded experts in a whole model, on the CPU."""

import copy
import functools
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.autograd.graph import save_on_cpu
from transformers import AutoModel, AutoModelForCausalLM, CompileConfig, pipeline

from kimi_hf import KimiK3ForCausalLM, prepare_lora
from kimi_hf.checkpoint import files as checkpoint_files
from kimi_hf.checkpoint.writing import as_stored
from kimi_hf.demo.pictures import MODEL_FOLDER, draw_picture
from kimi_hf.experts import split_products
from kimi_hf.experts.device_products import Products
from kimi_hf.experts.hot_experts import HotExperts
from kimi_hf.experts.routed_experts import routed_experts
from kimi_hf.parallel import memory as memory_room
from kimi_hf.parallel.placement import ExpertFiles
from tests.parallel.scenarios import EXPERT_BYTES, assert_same, behaviour, load, offloaded
from tests.support import GRADIENT_TOLERANCE, OUTPUT_TOLERANCE, error, random_ids, read_tensors, tiny_model

IDS = random_ids(2, 9)


@functools.cache
def resident(folder):
    return behaviour(load(folder))


@pytest.mark.parametrize(
    ("kind", "place", "slots"),
    [
        ("packed", "cpu", 0),
        ("packed", "disk", 3),
        ("packed", "cpu", 20),
        ("packed", "disk", 36),
        ("float", "cpu", 5),
        ("float", "disk", 12),
        ("modelslim", "cpu", 14),
        ("modelslim", "disk", 0),
    ],
)
def test_logits_tokens_and_gradients_are_those_of_resident_experts(checkpoints, kind, place, slots):
    model, report = load(
        checkpoints[kind], expert_offload=place, expert_cache=slots * EXPERT_BYTES[kind], output_loading_info=True
    )
    assert [module.hot.store.place for module in offloaded(model)] == [place] * 3
    assert not any(report.values())
    assert not any(x.is_meta for x in (*model.parameters(), *model.buffers()))
    assert_same(behaviour(model), resident(checkpoints[kind]))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_training_through_a_cache_smaller_than_a_layer(checkpoints, reentrant):
    model = load(checkpoints["packed"], expert_offload="disk", expert_cache=4 * EXPERT_BYTES["packed"])
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    tokens = behaviour(model, backward=False)["tokens"]
    trained = behaviour(model.train(), use_cache=True) | {"tokens": tokens}
    assert_same(trained, resident(checkpoints["packed"]))


@pytest.mark.parametrize(
    ("options", "passes"),
    [({}, 2), ({"activation_checkpointing_kwargs": {"use_reentrant": True}}, 2), ({"offload": True}, 3)],
    ids=str,
)
def test_checkpointing_does_not_fetch_the_experts_again(checkpoints, monkeypatch, options, passes):
    model, fetches, send = load(checkpoints["packed"], expert_offload="cpu").train(), set(), split_products._Call._send
    monkeypatch.setattr(split_products._Call, "_send", lambda call, cold: fetches.add(call) or send(call, cold))
    monkeypatch.setattr("transformers.modeling_utils.save_on_cpu", lambda **_: save_on_cpu())  # nothing pins here
    model.activation_checkpointing_enable(**options)
    model(IDS, labels=IDS).loss.backward()
    assert [sum(call.hot is module.hot for call in fetches) for module in offloaded(model)] == [passes] * 3


@pytest.mark.parametrize("pieces", [1, 2])
def test_training_fetches_each_layer_ahead_and_once_in_each_direction(checkpoints, monkeypatch, pieces):
    options = {"expert_offload": "cpu", "expert_cache": 0}
    model, plain, ids = load(checkpoints["packed"], **options), load(checkpoints["packed"]), random_ids(2, 40)
    model(ids[:, :2])
    budget, events, upload = offloaded(model)[0].hot.budget, [], HotExperts.upload
    monkeypatch.setattr(budget, "fit", lambda need: None)
    budget.transit, budget._waves = 24 * EXPERT_BYTES["packed"], (None, [])  # a buffer holds a layer
    monkeypatch.setattr(split_products, "PAIRS_AT_ONCE", 80 * model.config.text_config.num_experts_per_token // pieces)
    monkeypatch.setattr(HotExperts, "upload", lambda hot, *x: events.append(f"fetch {hot.index}") or upload(hot, *x))
    for index, layer in enumerate(model.get_decoder().layers[1:]):
        layer.self_attn.register_forward_pre_hook(lambda *_, index=index: events.append(f"run {index}"))
    for x in (model, plain):
        x.train().activation_checkpointing_enable()
        x(ids, labels=ids).loss.backward()
    # Backward finds the last two layers in the buffers.
    assert ", ".join(events) == "run 0, fetch 0, fetch 1, run 1, fetch 2, run 2, run 2, run 1, fetch 0, run 0"
    assert error(*(x.get_input_embeddings().weight.grad for x in (model, plain))) < GRADIENT_TOLERANCE


@pytest.mark.parametrize("kind", ["float", "packed"])
def test_under_autocast_the_error_is_at_most_twice_that_of_resident_experts(checkpoints, kind):
    """In one layer: in the next, a difference in rounding would change the routing."""
    torch.manual_seed(0)
    resident_layer, placed = (
        load(checkpoints[kind], **options).get_decoder().layers[1].block_sparse_moe.experts
        for options in ({}, {"expert_offload": "cpu", "expert_cache": 20 * EXPERT_BYTES[kind]})
    )
    x, grad = torch.randn(2, 30, placed.spec.width).bfloat16()
    weights, experts = torch.rand(30, placed.num_experts).topk(3)

    def results(layer, dtype):
        leaves = x.to(dtype).detach().requires_grad_(), weights.detach().requires_grad_()
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            out = layer(leaves[0], experts, leaves[1])
        return out, *torch.autograd.grad(out, leaves, grad.to(dtype))

    narrow = results(placed, torch.bfloat16), results(resident_layer, torch.bfloat16)
    for actual, plain, exact in zip(*narrow, results(resident_layer, torch.float32), strict=True):
        assert actual.dtype == plain.dtype
        assert error(actual, exact) <= max(OUTPUT_TOLERANCE, 2 * error(plain, exact))


def test_a_long_input_is_served_in_pieces(checkpoints, monkeypatch):
    monkeypatch.setattr(split_products, "PAIRS_AT_ONCE", 20)
    assert_same(behaviour(load(checkpoints["packed"], expert_offload="cpu")), resident(checkpoints["packed"]))


def test_the_kernel_runs_on_slots_for_few_tokens_and_many(checkpoints, device, kernels_run):
    plain = load(checkpoints["packed"], device_map=device, use_kernels=False)
    model = load(checkpoints["packed"], device_map=device, expert_offload="disk", expert_cache="64KB")
    for tokens in (1, 6, 70):
        x = torch.randn(1, tokens, 96, generator=torch.Generator().manual_seed(0)).to(device)
        with torch.no_grad():
            actual, expected = (m.get_decoder().layers[1].block_sparse_moe(x) for m in (model, plain))
        assert error(actual, expected) < OUTPUT_TOLERANCE
        assert "mxfp4_experts" in kernels_run
        kernels_run.clear()


def own_only(monkeypatch, experts):
    """Models that are loaded from now on hold these of each layer, as a rank of `ep_size` would."""
    store = ExpertFiles.store

    def shared_out(files, name, module, memory):
        module.own = experts
        for stack, whole in module.stacks.items():
            setattr(module, stack, torch.nn.Parameter(whole[experts.start : experts.stop], requires_grad=False))
        return store(files, name, module, memory)

    monkeypatch.setattr(ExpertFiles, "store", shared_out)


@pytest.mark.parametrize(("tokens", "trains"), [(5, True), (5, False), (70, False)])
def test_ranges_of_experts_add_up_to_the_layer(checkpoints, monkeypatch, tokens, trains):
    module = load(checkpoints["packed"]).get_decoder().layers[1].block_sparse_moe.experts
    x, weights = torch.randn(tokens, 64, requires_grad=trains), torch.rand(tokens, 4, requires_grad=trains)
    experts = torch.rand(tokens, 11).argsort()[:, :4].int()  # never the last, whose share then has nothing to do

    total = 0
    for served in (range(3), range(3, 11), range(11, 12)):
        with monkeypatch.context() as patch:
            own_only(patch, served)
            share = offloaded(load(checkpoints["packed"], expert_offload="cpu", expert_cache="20KB"))[0]
        total = total + share(x, experts, weights)
    outputs = total, module(x, experts, weights)
    actual, expected = ((y, *(torch.autograd.grad(y.square().sum(), (x, weights)) if trains else ())) for y in outputs)
    assert all(error(a, b) < OUTPUT_TOLERANCE for a, b in zip(actual, expected, strict=True))


@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_a_range_of_each_layer_is_loaded_under_its_own_numbers(checkpoints, monkeypatch, place):
    whole = routed_experts(load(checkpoints["packed"]))
    own_only(monkeypatch, range(4, 7))
    for name, module in routed_experts(load(checkpoints["packed"], expert_offload=place)).items():
        for stack, expected in whole[name].stacks.items():
            held = [torch.cat(module.read(expert, [stack])[stack]) for expert in range(module.hot.store.count)]
            assert torch.equal(torch.stack(held), expected[4:7])


def test_the_pipeline_passes_the_options_on():
    content = [{"type": "image", "image": (picture := draw_picture(random.Random(100))).image}]
    content.append({"type": "text", "text": "What is in the picture?"})
    pipe = pipeline("image-text-to-text", model=str(MODEL_FOLDER), model_kwargs={"expert_offload": "disk"})
    reply = pipe(text=[{"role": "user", "content": content}], max_new_tokens=40)[0]["generated_text"][-1]
    assert offloaded(pipe.model)
    assert reply["content"] == f"A {picture.colour} {picture.shape}."


@pytest.mark.parametrize("kind", ["packed", "float", "modelslim"])
@torch.no_grad()
def test_a_cast_keeps_the_logits(checkpoints, kind):
    plain, model = load(checkpoints[kind]), load(checkpoints[kind], expert_offload="disk", expert_cache="1MB")
    model(IDS)  # the cache now holds float32 experts
    for dtype in (torch.float32, torch.bfloat16):
        assert error(model.to(dtype)(IDS).logits, plain.to(dtype)(IDS).logits) < OUTPUT_TOLERANCE


@pytest.mark.parametrize(("kind", "place"), [("packed", "cpu"), ("packed", "disk"), ("float", "disk")])
@pytest.mark.parametrize("original", [True, False])
def test_saving_writes_the_same_bytes(checkpoints, tmp_path, kind, place, original):
    for name, options in {"plain": {}, "offloaded": {"expert_offload": place, "expert_cache": "90KB"}}.items():
        model = load(checkpoints[kind], dtype=torch.bfloat16, **options)
        model(random_ids(1, 90))  # some experts are then on their way
        model.save_pretrained(tmp_path / name, save_original_format=original)
    for file in ("model.safetensors", "config.json"):
        assert (tmp_path / "offloaded" / file).read_bytes() == (tmp_path / "plain" / file).read_bytes()
    again = load(tmp_path / "offloaded", expert_offload="disk")
    assert error(again(IDS).logits, load(tmp_path / "plain")(IDS).logits) < OUTPUT_TOLERANCE


def test_saving_over_the_files_that_the_experts_are_mapped_from(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints["packed"], tmp_path / "model")
    model, before = load(folder, expert_offload="disk", expert_cache=0), read_tensors(checkpoints["packed"])
    for shard_size in ("400KB", "400KB", "1GB"):
        model.save_pretrained(folder, max_shard_size=shard_size)
        torch.testing.assert_close(read_tensors(folder), before, rtol=0, atol=0)
    assert error(model(IDS).logits, load(checkpoints["packed"])(IDS).logits) < OUTPUT_TOLERANCE


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's list of mappings")
@pytest.mark.parametrize("kind", ["packed", "modelslim"])
def test_disk_experts_are_the_checkpoints_own_pages(checkpoints, kind):
    model = load(checkpoints[kind], expert_offload="disk")
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(checkpoints[kind]) in line]
    mapped = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]
    for name, tensor, _ in as_stored(model, {}):
        assert any(tensor.data_ptr() in span for span in mapped), name


def test_loading_reads_no_disk_expert_and_a_step_reads_those_it_routes_to(checkpoints, monkeypatch):
    read, safe_open = [], checkpoint_files.safe_open

    class Watched:
        def __init__(self, *args, **kwargs):
            self.file = safe_open(*args, **kwargs)

        def __getattr__(self, name):
            return getattr(self.file, name)

        def get_tensor(self, key):
            read.append(key)
            return self.file.get_tensor(key)

    monkeypatch.setattr(checkpoint_files, "safe_open", Watched)
    model = load(checkpoints["packed"], expert_offload="disk")
    assert read
    assert not [key for key in read if ".experts." in key]

    read.clear()
    routed = set()
    for name, module in model.named_modules():
        if module in offloaded(model):
            module.register_forward_pre_hook(
                lambda _, args, name=name: routed.update(f"{name}.{e}" for e in args[1][0])
            )
    model(IDS[:1, :1])
    assert {key.rsplit(".", 2)[0] for key in read} == routed
    assert len(read) == 3 * 4 * 6  # layers, experts, tensors


def test_a_checkpoint_four_times_the_cache_generates_from_disk_within_it(checkpoints):
    folder = checkpoints["packed"]
    size = sum(x.nbytes for name, x in read_tensors(folder).items() if ".experts." in name) // 4
    model = load(folder, expert_offload="disk", expert_cache=size)
    assert_same(behaviour(model), resident(folder))
    layers = [module.hot for module in offloaded(model)]
    stacks = [x.stacks for x in (*layers, *layers[0].budget.wave_buffers(layers[0].like))]
    assert (
        size - EXPERT_BYTES["packed"]
        < sum(x.untyped_storage().nbytes() for held in stacks for x in held.values())
        <= size
    )
    assert min(layers[0].budget.hot_set.hits, layers[0].budget.hot_set.misses) > 0
    assert not layers[0].store.memory.blocks
    assert not any(x.numel() for module in offloaded(model) for x in (*module.parameters(), *module.buffers()))


def test_the_cache_is_no_larger_than_the_experts(checkpoints):
    model = load(checkpoints["packed"], expert_offload="cpu", expert_cache="1TiB")
    assert [(len(module.hot.stacks["down_packed"]), module.hot.store.buffers) for module in offloaded(model)] == [
        (12, {})
    ] * 3


@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_merging_into_a_copy_leaves_the_original(checkpoints, place):
    merged = []
    for options in ({}, {"expert_offload": place, "expert_cache": 20 * EXPERT_BYTES["float"]}):
        model = load(checkpoints["float"], **options)
        expected = model(IDS).logits
        for base in (copy.deepcopy(model), model):
            assert error(model(IDS).logits, expected) < OUTPUT_TOLERANCE
            torch.manual_seed(0)
            adapted = get_peft_model(
                base, prepare_lora(base, LoraConfig(init_lora_weights=False, target_modules=["w2"]))
            )
            merged.append(adapted.merge_and_unload()(IDS).logits)
    assert error(merged[0], expected) > 100 * OUTPUT_TOLERANCE
    assert all(error(logits, merged[0]) < OUTPUT_TOLERANCE for logits in merged)


@pytest.mark.parametrize(
    ("problem", "advice"), [(torch.OutOfMemoryError("out of memory"), "prefill_chunk_size"), (MemoryError(), '"disk"')]
)
def test_running_out_of_memory_says_what_to_change(checkpoints, monkeypatch, problem, advice):
    def fail(*_, **__):
        raise problem

    model = load(checkpoints["packed"], expert_offload="cpu", expert_cache="64KB")
    with monkeypatch.context() as patch:
        patch.setattr(Products, "multiply", fail)
        with pytest.raises(type(problem), match=advice) as caught:
            model.generate(IDS, max_new_tokens=2)
    assert str(caught.value).count(advice) == 1
    assert_same(behaviour(model), resident(checkpoints["packed"]))


def test_a_containers_limit_decides_what_stays_on_disk(checkpoints, monkeypatch, tmp_path):
    (tmp_path / "memory.max").write_text(f"{10**6 + 50_000}\n")
    (tmp_path / "memory.stat").write_text(f"anon {10**6}\nfile {10**9}\n")
    monkeypatch.setattr("kimi_hf.ops.host_limits._MOUNT", tmp_path)
    assert memory_room.available_on_host() == 50_000
    with pytest.raises(ValueError, match=r'114\.8 KiB of experts do not fit the 43\.9 KiB.*expert_offload="disk"'):
        load(checkpoints["packed"], expert_offload="cpu")


def test_threads_get_their_own_answers(checkpoints):
    plain = load(checkpoints["packed"])
    model = load(checkpoints["packed"], expert_offload="cpu", expert_cache=4 * EXPERT_BYTES["packed"])
    prompts = [random_ids(1, 5, seed=seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(lambda ids: model.generate(ids, max_new_tokens=6).tolist(), prompts))
    assert answers == [plain.generate(ids, max_new_tokens=6).tolist() for ids in prompts]


def test_a_cache_made_in_inference_mode_serves_training_and_copies(checkpoints):
    model = load(checkpoints["packed"], expert_offload="disk")
    with torch.inference_mode():
        model(IDS)
    assert_same(behaviour(copy.deepcopy(model)), resident(checkpoints["packed"]))


def test_a_static_cache_does_not_compile_an_offloaded_model(checkpoints, monkeypatch):
    everywhere = CompileConfig()
    everywhere._compile_all_devices = True
    for options, compiles in (({}, True), ({"expert_offload": "cpu"}, False)):
        model, compiled = load(checkpoints["packed"], **options), []
        monkeypatch.setattr(model, "get_compiled_call", lambda _, m=model, c=compiled: c.append(1) or m.__call__)
        static = behaviour(model, backward=False, cache_implementation="static", compile_config=everywhere)
        assert bool(compiled) == compiles
        assert_same(static, resident(checkpoints["packed"]), backward=False)


@pytest.mark.parametrize("auto_class", [AutoModelForCausalLM, AutoModel])
def test_the_text_classes_offload_too(tmp_path, auto_class):
    (text := tiny_model().language_model).save_pretrained(tmp_path)
    expected = text.model(IDS).last_hidden_state
    for options, layers in (({"device_map": "auto"}, 0), ({"expert_offload": "cpu"}, 3)):
        model = auto_class.from_pretrained(tmp_path, **options)
        assert len(offloaded(model)) == layers
        states = model(IDS.to(model.device), output_hidden_states=True).hidden_states
        assert error(states[-1], expected) < OUTPUT_TOLERANCE


def test_the_language_model_of_a_whole_checkpoint_is_saved_under_its_names(checkpoints, tmp_path):
    text = KimiK3ForCausalLM.from_pretrained(checkpoints["packed"], expert_offload="disk")
    text.save_pretrained(tmp_path)
    assert read_tensors(tmp_path).keys() == {key for key in read_tensors(checkpoints["packed"]) if "language" in key}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"expert_offload": "gpu"}, '"cpu", "disk" or None'),
        ({"expert_offload": True}, '"cpu", "disk" or None'),
        ({"expert_offload": "cpu", "expert_cache": "much"}, "`expert_cache` is 'much'"),
        ({"expert_offload": "cpu", "expert_cache": -1}, "`expert_cache` is -1"),
        ({"expert_offload": "cpu", "expert_cache": 4000}, "must hold two experts"),
        ({"expert_offload": "disk", "disable_mmap": True}, "disable_mmap"),
        ({"expert_offload": "disk", "device_map": "auto", "max_memory": {"cpu": "1MB"}}, "find no room"),
        ({"device_map": "auto", "max_memory": {"cpu": "1MB"}}, "offload_folder"),
        ({"device_map": {"model": "cpu", "lm_head": "cpu"}}, "no device for vision_tower"),
    ],
)
def test_bad_options_are_refused_before_weights_are_read(checkpoints, monkeypatch, options, message):
    monkeypatch.setattr("transformers.modeling_utils.convert_and_load_state_dict_in_model", None)
    with pytest.raises(ValueError, match=message):
        load(checkpoints["packed"], **options)
