"""Checking a block, and taking its rejected tokens back."""

import copy
from itertools import pairwise

import pytest
import torch
from torch.utils._pytree import tree_leaves
from transformers import DynamicCache, StaticCache

from tests.support import OUTPUT_TOLERANCE, error, random_ids, tiny_model

IDS = random_ids(2, 24)
MASK = torch.ones(2, 24, dtype=torch.long)
MASK[1, :2] = MASK[0, 12] = 0  # also inside the block


def recording(model, static=False, rows=2, device="cpu"):
    """A cache of the first ten tokens."""
    cache = StaticCache(model.config, 24) if static else DynamicCache(config=model.config)
    model(IDS[:rows, :10].to(device), attention_mask=MASK[:rows, :10].to(device), cache=cache)
    cache.activate_past_recording(recurrent_states_to_keep=7)
    return cache


def run(model, cache, start, end, ids=IDS):
    return model(ids[:, start:end], attention_mask=MASK[:, :end], cache=cache).logits


@pytest.mark.parametrize(("static", "cuts"), [(True, (10, 18)), (False, (10, 11, 14, 18))], ids=["a block", "steps"])
def test_any_number_of_tokens_can_be_taken_back(target, static, cuts):
    expected, real, start = target(IDS, attention_mask=MASK).logits, MASK.bool(), recording(target, static)
    for kept in range(9):
        cache, end = copy.deepcopy(start), 10 + kept
        wrong = torch.cat([IDS[:, :end], IDS[:, end:] + 1], 1)
        checked = torch.cat([run(target, cache, *span, wrong) for span in pairwise(cuts)], 1)
        cache.crop(kept - 8)
        logits = torch.cat([checked[:, :kept], run(target, cache, end, end + 3)], 1)
        span = slice(10, end + 3)
        assert error(logits[real[:, span]], expected[:, span][real[:, span]]) < OUTPUT_TOLERANCE


def test_a_long_input_keeps_what_was_recorded_and_cannot_be_cropped(target):
    cache = recording(target)
    run(target, cache, 10, 14)
    assert error(run(target, cache, 14, 24), target(IDS, attention_mask=MASK).logits[:, 14:]) < OUTPUT_TOLERANCE
    with pytest.raises(ValueError, match="KDA recorded 0 tokens"):
        cache.crop(-1)


def test_a_block_leaves_its_inputs_and_no_second_state(target):
    cache = recording(target)
    state = cache.layers[0].recurrent_states[0]
    before = state.clone()
    run(target, cache, 10, 18)
    held = [x for x in tree_leaves(vars(cache.layers[0])) if torch.is_tensor(x) and x.shape == state.shape]
    assert len(held) == 1
    assert held[0] is state
    assert torch.equal(state, before)
    cache.crop(-3)
    assert cache.layers[0].recurrent_states[0] is state
    assert not torch.equal(state, before)
    assert not cache.layers[0].recorded


def test_a_block_and_its_replay_run_on_the_decode_kernels(target, device, request):
    model, ids = copy.deepcopy(target).to(device), IDS[:1].to(device)
    model.use_kernels = False
    expected, cache = model(ids, attention_mask=MASK[:1].to(device)).logits, recording(model, True, 1, device)
    for layer in model.get_decoder().layers:
        layer.self_attn.kernels_enabled = True

    ran = request.getfixturevalue("kernels_run")
    assert (
        error(model(ids[:, 10:12], attention_mask=MASK[:1, :12].to(device), cache=cache).logits, expected[:, 10:12])
        < OUTPUT_TOLERANCE
    )
    assert ran == {"glu", "kda_step", "mla_decode"}
    ran.clear()
    cache.crop(-1)
    assert ran == {"kda_step"}
    assert (
        error(model(ids[:, 11:12], attention_mask=MASK[:1, :12].to(device), cache=cache).logits, expected[:, 11:12])
        < OUTPUT_TOLERANCE
    )


@pytest.mark.parametrize("static", [False, True])
def test_checking_a_block_reads_nothing_back_from_the_device(static):
    model = tiny_model(num_experts=None).to("meta")  # whose tensors have no values to read
    cache = StaticCache(model.config, 24) if static else DynamicCache(config=model.config)
    cache.activate_past_recording(recurrent_states_to_keep=7)
    for end in (8, 13):
        inputs = {
            "attention_mask": MASK[:, :end].to("meta"),
            "output_hidden_states": [1],
            "hidden_states_kind": "materialized",
        }
        assert model(IDS[:, :8].to("meta"), **inputs, cache=cache).logits.shape == (2, 8, 320)
        cache.crop(-3)
