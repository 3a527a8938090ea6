"""A small adapter's update outlives its merge into any format."""

import copy
import random

import pytest
import torch
from peft import LoraConfig, get_peft_model

import kimi_hf
from kimi_hf.demo.pictures import MODEL_FOLDER, draw_picture
from kimi_hf.formats.merging import merge_floats, merge_quantized
from kimi_hf.formats.packed_linear import PackedLinear
from tests.converting.commands import convert, files_in
from tests.formats.builders import RECIPES
from tests.formats.conftest import checkpoint  # noqa: F401 - a fixture
from tests.formats.running import load
from tests.training.samples import NEXT, QUESTION, record


@pytest.fixture(scope="module")
def batches():
    """A new lesson, and questions that the toy has always known."""
    collate = kimi_hf.ConversationCollator(kimi_hf.KimiK3Processor.from_pretrained(MODEL_FOLDER), thinking=False)
    rng = random.Random(0)
    drawn = [draw_picture(rng) for _ in range(12)]
    new = collate([record([x.image], QUESTION, f"It is {NEXT[x.colour]}.") for x in drawn])
    old = collate([record([x.image], "What is this?", f"A {x.colour} {x.shape}.") for x in drawn])
    return new, old | {"skip_logits": False}


@pytest.fixture(scope="module", params=["mxfp4", "w4a8"])
def toy(request, tmp_path_factory):
    convert(MODEL_FOLDER, folder := tmp_path_factory.mktemp("toy"), request.param)
    return request.param, folder


def adapted(model, **settings):
    return get_peft_model(model, kimi_hf.prepare_lora(model, LoraConfig(target_modules=["w1", "w2", "w3"], **settings)))


@pytest.mark.parametrize("seed", range(3))
def test_the_toy_keeps_its_gain_and_its_old_answers(toy, batches, tmp_path, seed):
    (target, folder), (new, old) = toy, batches
    torch.manual_seed(seed)
    model = adapted(load(folder), r=8, lora_alpha=16)
    optimiser, losses = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], 1e-3), []
    for step in range(4):
        losses.append(loss := model(**new).loss)
        if step < 3:
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
    before, tuned = losses[0].item(), losses[-1].item()
    assert tuned < 0.99 * before
    model.save_pretrained(tmp_path / "adapter")

    merged = {"merge_and_unload": model.merge_and_unload()}
    for to in ("mxfp4", "w4a8")[target == "w4a8" :]:
        convert(folder, tmp_path / to, to, "--adapter", tmp_path / "adapter")
        merged[to] = load(tmp_path / to)
    with torch.no_grad():
        for way, each in merged.items():
            start = before
            if way not in ("merge_and_unload", target):  # the change of format moves the loss too
                convert(folder, tmp_path / "plain", way)
                start = load(tmp_path / "plain")(**new).loss.item()
            assert start - each(**new).loss.item() >= 0.8 * (before - tuned), way
            labels, guessed = old["labels"][:, 1:], each(**old).logits[:, :-1].argmax(-1)
            assert torch.equal(guessed[labels >= 0], labels[labels >= 0]), way


def test_merges_are_the_same_from_run_to_run_and_whatever_the_shards(toy, tmp_path):
    target, folder = toy
    adapted(load(folder), r=1, lora_alpha=0.02, init_lora_weights=False).save_pretrained(adapter := tmp_path / "lora")
    for run in "ab":
        convert(folder, tmp_path / run, target, "--adapter", adapter)
        kimi_hf.load_adapter(load(folder), adapter).merge_and_unload().save_pretrained(tmp_path / f"in memory {run}")
    convert(folder, tmp_path / "small", target, "--adapter", adapter, "--max-shard-size", "200KB")
    assert files_in(tmp_path / "a") == files_in(tmp_path / "b")
    assert files_in(tmp_path / "in memory a") == files_in(tmp_path / "in memory b")
    whole, small = (load(tmp_path / name).state_dict() for name in ("a", "small"))
    assert all(torch.equal(whole[name], small[name]) for name in whole)


@pytest.mark.parametrize("size", [0.01, 0.1, 1.0])
def test_every_format_keeps_the_update_and_the_bytes_of_weights_that_have_none(checkpoint, size):  # noqa: F811
    layers = {}
    for recipe in RECIPES:
        model = load(checkpoint("k25", recipe)[0])
        layers |= {x.format: x.tensors for x in model.modules() if isinstance(x, PackedLinear)}
        spec, entries = (experts := model.get_decoder().layers[-1].mlp.experts).spec, experts.writable_entries()
        layers |= {spec.down: spec.tensors("down", next(iter(entries)))} if spec.packed else {}
    assert {form.coding for form in layers} == {"e2m1", "int4", "int4_rows", "int8", "e4m3"}
    for form, like in layers.items():
        torch.manual_seed(0)
        like = {name: like[name].new_ones(shape) for name, (shape, _) in form.layout(256, 256).items()}
        tensors = form.requantize(0.02 * torch.randn(256, 256), like)
        base = form.expand(tensors, 256, torch.float32)
        update = size * 0.02 * torch.randn(256, 256) * (torch.arange(256) < 128)[:, None]
        merged, tally = merge_quantized(form, tensors, base, base + update)
        change = form.expand(merged, 256, torch.float32) - base
        kept = float((change * update).sum() / update.square().sum())
        assert 0.8 < kept < 1.1, form  # a weight on the last code cannot move outwards
        assert tally.kept / tally.update == pytest.approx(kept, abs=1e-3), form
        for name, tensor in tensors.items():
            assert torch.equal(merged[name][(len(tensor) + 1) // 2 :], tensor[(len(tensor) + 1) // 2 :]), (form, name)


def test_bfloat16_keeps_an_update_that_is_below_its_step():
    torch.manual_seed(0)
    base, update = torch.randn(256, 256).bfloat16().float(), 2e-4 * torch.randn(256, 256)
    change = merge_floats(base, base + update, torch.bfloat16)[0].float() - base
    assert (change * update).sum() / update.square().sum() == pytest.approx(1, abs=0.1)


def test_a_merge_that_loses_the_update_is_refused_and_changes_nothing():
    model = adapted(load(MODEL_FOLDER), r=1, lora_alpha=1e-7, init_lora_weights=False)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match="would keep only"):
        model.merge_and_unload()
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())
