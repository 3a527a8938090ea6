"""Whatever changes between two calls, a cache gives a fresh run's answer, or is refused."""

import contextlib
import random
from itertools import pairwise
from unittest import mock

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model, get_peft_model_state_dict
from peft.utils.hotswap import hotswap_adapter_from_state_dict
from transformers import AutoModelForImageTextToText, AutoModelForSequenceClassification, DynamicCache, StaticCache

import kimi_hf
from kimi_hf.cache.weight_marks import _Reader, _Tensors
from kimi_hf.experts.routed_experts import routed_experts
from tests.ascend.stand_in_graphs import graphs_on_cpu
from tests.models.relatives.tiny import WRITERS
from tests.support import OUTPUT_TOLERANCE, error, random_ids, tiny_model

CACHES = {
    "dynamic": lambda config: DynamicCache(config=config),
    "static": lambda config: StaticCache(config, 64),
    "prefix": kimi_hf.PrefixCache,
}


def lora(model):
    config = LoraConfig(r=2, target_modules=["o_proj", "q_b_proj"], init_lora_weights=False)
    return kimi_hf.prepare_lora(model, config, routed_experts=False)


def dense_weight(model, chance):
    layers = model.get_decoder().layers[:2]  # later ones leave nothing in the cache
    weights = [x for name, x in layers.named_parameters() if name.endswith(("proj.weight", "layer.weight"))]
    return chance.choice([x for x in weights if len(x) > 1])


def through_data(model, chance):
    dense_weight(model, chance).data.mul_(-1)


def one_row(model, chance):
    weight = dense_weight(model, chance)
    weight[chance.randrange(len(weight))] += 0.5


def rows_moved(model, chance):
    weight = dense_weight(model, chance)
    weight.copy_(weight.roll(1, 0))


def new_storage(model, chance):
    weight = dense_weight(model, chance)
    weight.data = weight.data * 2


def optimiser(model, chance):
    weights = [x for name, x in model.named_parameters() if "lora_" in name]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    torch.optim.AdamW(weights, 0.1, fused=True).step()


def state_dict(model, chance):
    name = next(name for name in model.state_dict() if name.endswith("embed_tokens.weight"))
    model.load_state_dict({name: model.state_dict()[name].flip(0)}, strict=False)


def experts(model, chance):
    for entry in next(iter(routed_experts(model).values())).writable_entries():
        for tensor in entry.values():
            tensor.copy_(tensor.flip(0))


def another_adapter(model, chance):
    model.add_adapter(name := f"a{chance.randrange(1 << 30)}", lora(model))
    model.set_adapter(name)
    model.eval()


def hot_swapped(model, chance):
    name = model.active_adapter
    weights = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    weights = {key.replace(".weight", f".{name}.weight"): torch.randn_like(x) / 4 for key, x in weights.items()}
    hotswap_adapter_from_state_dict(model, weights, name, model.peft_config[name])


def another_under_its_name(model, chance):
    name = model.active_adapter
    another_adapter(model, chance)
    model.delete_adapter(name)
    model.add_adapter(name, lora(model))
    spare = model.active_adapter
    model.set_adapter(name)
    model.delete_adapter(spare)
    model.eval()


def scaled(model, chance):
    for layer in model.modules():
        if hasattr(layer, "scale_layer"):
            layer.scale_layer(3)


def switched_off_or_on(model, chance):
    off = next(layer.disable_adapters for layer in model.modules() if hasattr(layer, "base_layer"))
    (model.base_model.enable_adapter_layers if off else model.base_model.disable_adapter_layers)()


CHANGES = [through_data, one_row, rows_moved, new_storage, optimiser, state_dict, experts]
CHANGES += [another_adapter, hot_swapped, another_under_its_name, scaled, switched_off_or_on]


def load(folder, family, **options):
    tiny_model().save_pretrained(folder) if family == "k3" else WRITERS[family](folder)
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, **options)
    model.generation_config.eos_token_id = None
    torch.manual_seed(0)
    return get_peft_model(model, lora(model)).eval()


def logits_of(model, ids, **options):
    out = model.generate(ids, max_new_tokens=2, output_logits=True, return_dict_in_generate=True, **options)
    return torch.cat(out.logits), out.sequences


@pytest.mark.parametrize(
    ("family", "kind", "captures", "loading"),
    [
        ("k3", "dynamic", True, {}),
        ("k3", "prefix", False, {"expert_offload": "cpu"}),
        ("k25", "static", False, {}),
        ("dots", "dynamic", False, {}),
    ],
)
@torch.no_grad()
def test_generate_reads_the_prompt_again_after_any_change(tmp_path, family, kind, captures, loading):
    model, chance = load(tmp_path, family, **loading), random.Random(family + kind)
    cache, start, mattered = CACHES[kind](model.config), random_ids(1, 5) % 200, 0
    with graphs_on_cpu() if captures else contextlib.nullcontext():
        for change in chance.sample(CHANGES, 4 if captures else len(CHANGES)):
            ids = torch.cat([logits_of(model, start, cache=cache)[1] % 200, start[:, :1]], 1)
            before = logits_of(model, ids, capture=False)[0]
            change(model, chance)
            fresh, found = logits_of(model, ids, capture=False)[0], logits_of(model, ids, cache=cache)[0]
            assert error(found, fresh) < OUTPUT_TOLERANCE, change.__name__
            mattered += error(before, fresh) > 10 * OUTPUT_TOLERANCE
    assert mattered >= 3


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_forward_pass_is_refused_after_a_change_and_only_then(tmp_path, change):
    model, ids = load(tmp_path, "k3"), random_ids(1, 6)
    cache = model(ids[:, :4]).cache
    model(ids[:, 4:5], cache=cache)
    change(model, random.Random(0))
    with pytest.raises(ValueError, match="other weights or adapters"):
        model(ids[:, 5:], cache=cache)


@pytest.mark.parametrize("shape", [(3, 8, 16), (4, 192, 1792), (4, 3584, 96), (5, 33, 2051)])
def test_packed_codes_that_only_change_places_change_the_mark(shape):
    codes = torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    (holder := torch.nn.Module()).register_buffer("codes", codes)
    tensors, chance = _Tensors([holder]), random.Random(0)
    marks = [tensors.digest()]
    for axis, unit in [(0, 1), (1, 1), (2, 4)] * 4:  # experts, channels and words
        one, other = (codes.narrow(axis, at * unit, unit) for at in chance.sample(range(shape[axis] // unit), 2))
        kept = one.clone()
        one.copy_(other.clone())
        other.copy_(kept)
        marks.append(tensors.digest())
    assert all(before != after for before, after in pairwise(marks))
    assert tensors.digest() == marks[-1]


@torch.no_grad()
def test_a_classifier_refuses_a_cache_from_another_tower(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    model, ids = AutoModelForSequenceClassification.from_pretrained(tmp_path), random_ids(1, 6)
    cache = model(ids[:, :4], use_cache=True).cache
    model.base_model(ids[:, 4:5], cache=cache)
    next(model.mm_projector.parameters()).add_(1)
    with pytest.raises(ValueError, match="other weights or adapters"):
        model(ids[:, 5:], cache=cache)


@torch.no_grad()
def test_another_model_of_the_same_config_does_not_continue_a_cache():
    model, other, ids = tiny_model(), tiny_model(), random_ids(1, 6)
    through_data(other, random.Random(0))
    cache = model(ids[:, :4]).cache
    with pytest.raises(ValueError, match="other weights or adapters"):
        other(ids[:, 4:], cache=cache)


def test_a_cache_follows_the_adapter_that_each_call_names(tmp_path):
    model = AutoModelForImageTextToText.from_pretrained(WRITERS["k25"](tmp_path))
    model = get_peft_model(model, LoraConfig(r=2, target_modules=["o_proj"], init_lora_weights=False)).eval()
    cache, ids = DynamicCache(config=model.config), random_ids(1, 6)
    for name, reused in (("default", 0), ("default", 5), ("__base__", 0)):
        found = logits_of(model, ids, cache=cache, adapter_names=[name])[0]
        assert error(found, logits_of(model, ids, adapter_names=[name])[0]) < OUTPUT_TOLERANCE
        assert cache.cached_tokens == reused


def test_a_cache_does_not_take_virtual_tokens_for_the_prompt(tmp_path):
    model = AutoModelForImageTextToText.from_pretrained(WRITERS["k25"](tmp_path))
    model = get_peft_model(model, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)).eval()
    cache, ids = DynamicCache(config=model.config), random_ids(1, 6)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "max_new_tokens": 1}
    inputs |= {"output_logits": True, "return_dict_in_generate": True}
    fresh = model.generate(**inputs).logits[0]
    for _ in range(2):
        assert error(model.generate(**inputs, cache=cache).logits[0], fresh) < OUTPUT_TOLERANCE


@torch.no_grad()
def test_a_cache_is_used_while_nothing_changes(tmp_path):
    model, ids = load(tmp_path, "k3"), random_ids(1, 6)
    cache = DynamicCache(config=model.config)
    answer = logits_of(model, ids, cache=cache)[1]
    model.train().eval()
    with model.disable_adapter():
        model(ids)
    logits_of(model, answer, cache=cache)
    assert cache.cached_tokens == 7


def own_loop(model, input_ids, logits_processor, stopping_criteria, generation_config, **model_kwargs):
    """A `custom_generate` that hands its arguments to the model, as those on the Hub do."""
    for new in (None, 1, 1):
        logits = model(**model.prepare_inputs_for_generation(input_ids, new, **model_kwargs)).logits
        input_ids = torch.cat([input_ids, logits[:, -1:].argmax(-1)], 1)
        model_kwargs["position_ids"] = None
    return input_ids


@pytest.mark.parametrize("way", ["plain", "guidance", "assistant", "own loop"])
def test_generate_reads_the_weights_once_however_many_passes_it_makes(way):
    model, ids = tiny_model(), random_ids(1, 6)
    options = {
        "guidance": {"guidance_scale": 1.5},
        "assistant": {"assistant_model": tiny_model()},
        "own loop": {"custom_generate": own_loop},
    }.get(way, {})
    with mock.patch.object(_Reader, "read", autospec=True, side_effect=_Reader.read) as read:
        out = model.generate(
            ids, cache=DynamicCache(config=model.config), min_new_tokens=3, max_new_tokens=3, **options
        )
    assert (out.shape[1], read.call_count) == (9, 1)
