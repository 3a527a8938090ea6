"""A cache that `generate` has filled under one set of options gives a fresh run's answer under another."""

import copy

import pytest
import torch
from transformers import AutoModelForImageTextToText, DynamicCache, StaticCache

import kimi_hf
from tests.models.relatives.tiny import WRITERS
from tests.support import OUTPUT_TOLERANCE, error, random_ids, tiny_model

BEAMS, SAMPLES = {"num_beams": 2}, {"do_sample": True, "num_return_sequences": 2}


@pytest.fixture(scope="module", params=["k3", *WRITERS])
def model(request, tmp_path_factory):
    if request.param == "k3":
        return tiny_model()
    return AutoModelForImageTextToText.from_pretrained(WRITERS[request.param](tmp_path_factory.mktemp("model")))


def generate(model, ids, **options):
    torch.manual_seed(0)
    return model.generate(ids, max_new_tokens=2, output_logits=True, return_dict_in_generate=True, **options)


def check(model, ids, cache, **options):
    """Compares a run from the cache with a fresh one, and gives its sequences."""
    found, fresh = generate(model, ids, cache=cache, **options), generate(model, ids, **options)
    assert error(torch.cat(found.logits), torch.cat(fresh.logits)) < OUTPUT_TOLERANCE
    return found.sequences


def test_a_conversation_goes_on_with_beams_or_several_samples(model):
    cache, ids = kimi_hf.PrefixCache(model.config), random_ids(1, 4)
    for options in ({}, BEAMS, {}, SAMPLES):
        ids = check(model, ids, cache, suppress_tokens=list(range(256, 320)), **options)[:1]


def test_a_given_cache_is_used_though_the_settings_turn_caching_off(model):
    check(model, random_ids(1, 4), DynamicCache(config=model.config), use_cache=False)


def test_padding_that_generate_inferred_is_not_taken_for_tokens(model):
    cache, ids = DynamicCache(config=model.config), random_ids(1, 4)
    ids = generate(
        model, ids, cache=cache, pad_token_id=int(ids[0, 0]), suppress_tokens=list(range(256, 320))
    ).sequences
    check(model, ids, cache, attention_mask=torch.ones_like(ids))


@pytest.mark.parametrize("by_generate", [False, True])
def test_tokens_serve_only_at_the_positions_at_which_they_were_read(model, by_generate):
    ids, spread = random_ids(1, 6), 3 * torch.arange(6)[None]
    for positions, reused in ((spread[:, :4], False), (torch.arange(4)[None], True)):
        options = {"cache": (cache := DynamicCache(config=model.config)), "position_ids": positions}
        model.generate(ids[:, :4], max_new_tokens=1, **options) if by_generate else model(ids[:, :4], **options)
        check(model, ids, cache)
        assert (cache.cached_tokens == 4) == reused
    check(model, ids, cache, position_ids=spread)


@torch.no_grad()
def test_a_model_without_its_head_refuses_a_cache_from_other_weights(model):
    base, ids = copy.deepcopy(model).base_model, random_ids(1, 6)
    cache = base(input_ids=ids[:, :4], use_cache=True).cache
    base(input_ids=ids[:, 4:5], cache=cache)
    base.get_decoder().layers[0].input_layernorm.weight.mul_(2)
    with pytest.raises(ValueError, match="filled with other weights"):
        base(input_ids=ids[:, 5:], cache=cache)


@torch.no_grad()
def test_a_decoder_goes_on_from_its_whole_models_cache(model):
    cache, decoder = model(input_ids=(ids := random_ids(1, 6))[:, :4]).cache, model.get_decoder()
    found, fresh = decoder(ids[:, 4:], cache=cache).last_hidden_state, decoder(ids).last_hidden_state[:, 4:]
    assert error(found, fresh) < OUTPUT_TOLERANCE


@torch.no_grad()
@pytest.mark.parametrize("order", [1, -1])
def test_but_neither_goes_on_from_the_others_after_a_change(model, order):
    model, ids = copy.deepcopy(model), random_ids(1, 6)
    first, second = (model, model.get_decoder())[::order]
    cache = first(input_ids=ids[:, :4], use_cache=True).cache
    model.get_decoder().layers[0].input_layernorm.weight.mul_(2)
    with pytest.raises(ValueError, match="filled with other weights"):
        second(input_ids=ids[:, 4:], cache=cache)


@torch.no_grad()
@pytest.mark.parametrize("as_tuple", [False, True])
@pytest.mark.parametrize("headless", [(False, False), (False, True), (True, False), (True, True)])
def test_a_change_of_the_tower_counts_with_or_without_a_head_and_one_of_the_head_does_not(model, headless, as_tuple):
    model, ids = copy.deepcopy(model), random_ids(1, 7)
    first, second = (model.base_model if x else model for x in headless)
    out = first(input_ids=ids[:, :4], use_cache=True, return_dict=not as_tuple)
    (cache,) = (x for x in out[:] if isinstance(x, DynamicCache))
    tower = list(model.base_model.vision_tower.parameters())[-1]
    before = tower.clone()
    tower.add_(1)
    with pytest.raises(ValueError, match="filled with other weights"):
        second(input_ids=ids[:, 4:], cache=cache)
    tower.copy_(before)
    model.get_output_embeddings().weight.mul_(2)
    assert error(second(input_ids=ids[:, 4:], cache=cache)[0], second(input_ids=ids)[0][:, 4:]) < OUTPUT_TOLERANCE


def test_a_static_cache_refuses_another_number_of_rows(model):
    cache, ids = StaticCache(model.config, 16), random_ids(1, 4)
    generate(model, ids, cache=cache)
    with pytest.raises(ValueError, match="holds 1 rows, but the input has 2"):
        generate(model, ids, cache=cache, **BEAMS)
