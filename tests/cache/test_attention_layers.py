"""The dynamic cache grows in place, and holds what transformers' own would."""

import copy

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import DynamicCache, DynamicLayer

from kimi_hf.cache.attention_layers import GrowingLayer
from tests.support import random_ids, tiny_model

MODES = [torch.no_grad, torch.inference_mode, torch.enable_grad]
STEPS = st.tuples(
    st.sampled_from(["add", "crop", "reorder", "fork", "reset"]), st.integers(1, 150), st.sampled_from(MODES)
)


@settings(deadline=None, derandomize=True)
@given(st.lists(STEPS, max_size=12))
def test_any_sequence_of_uses_leaves_what_the_stock_layer_has(steps):
    ours, stock = GrowingLayer(DynamicLayer()), DynamicLayer()
    for kind, size, mode in steps:
        new = torch.randn(2, 1, size, 4), torch.randn(2, 1, size, 2)
        with mode():
            if kind == "fork":
                copy.deepcopy(ours).update(*new)
                continue
            for layer in (ours, stock):
                if kind == "add":
                    layer.update(*new)
                elif kind == "reset":
                    layer.reset()
                elif layer.get_seq_length():
                    layer.crop(-size) if kind == "crop" else layer.reorder_cache(torch.tensor([1, 1]))
        assert ours.get_seq_length() == stock.get_seq_length()
        if stock.get_seq_length():
            assert torch.equal(ours.keys, stock.keys)
            assert torch.equal(ours.values, stock.values)


def test_generation_moves_the_cache_only_when_its_pages_are_full():
    model, places = tiny_model(), []
    layer = model.get_decoder().layers[1]
    layer.register_forward_hook(lambda *_: places.append(cache.layers[1].keys.data_ptr()))
    cache = DynamicCache(config=model.config)
    model.generate(random_ids(2, 100), past_key_values=cache, max_new_tokens=40)
    assert [at for at in range(1, 40) if places[at] != places[at - 1]] == [29]
