"""transformers' `ModelTesterMixin`, on K3's classes."""

import unittest
from unittest import mock

import torch

from kimi_hf import (
    KimiK3ForCausalLM,
    KimiK3ForConditionalGeneration,
    KimiK3ForSequenceClassification,
    KimiK3Model,
    KimiK3TextForSequenceClassification,
    KimiK3TextModel,
)
from kimi_hf.checkpoint.config import CheckpointConfig
from tests.support import random_ids, tiny_config
from tests.upstream.common_tests import common, skipping

modeling = common("test_modeling_common")


class Sizes:
    batch_size, seq_length, num_hidden_layers, is_training = 3, 7, 2, True

    def __init__(self, vision):
        self.vision, text = vision, self.whole_config().text_config
        self.hidden_size, self.num_attention_heads = text.hidden_size, text.num_attention_heads
        self.vocab_size = text.vocab_size

    def whole_config(self):
        layers = {"kda_layers": [1], "full_attn_layers": [2]}
        config = tiny_config(packed=False, num_hidden_layers=2, num_experts=4, num_experts_per_token=2, kda=layers)
        config.dtype = config.text_config.dtype = torch.float32
        config.vision_config.vt_num_hidden_layers = self.num_hidden_layers
        return config

    def get_config(self):
        return self.whole_config() if self.vision else self.whole_config().text_config

    def prepare_config_and_inputs_for_common(self):
        config, ids = self.get_config(), random_ids(self.batch_size, self.seq_length) % 50 + 1
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if self.vision:
            ids[:, 1], size = config.image_token_id, config.vision_config.patch_size
            pixels = torch.randn(4 * len(ids), 3, size, size, generator=torch.Generator().manual_seed(0))
            inputs |= {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, 2, 2]] * len(ids))}
        return config, inputs


SKIPPED = {
    "a checkpoint that lacks a tensor is refused, and not filled at random": (
        "test_correct_missing_keys test_model_weights_reload_no_missing_tied_weights"
    ),
    "`past_key_values` is part of our manual, so it gives no warning": "test_bc_cache_name_forward",
    "our operators run the experts, whatever `experts_implementation` is": "test_eager_matches_batched_and_grouped*",
    "the source distribution lacks the generation tests": "test_generation_tester_mixin_inheritance",
}


class _K3(modeling.ModelTesterMixin):
    has_attentions = False  # fused attention forms no weights
    skip_test_image_features_output_shape = True  # `last_hidden_state` has the projected features, not the patches

    def setUp(self):
        # These tests set other models' config keys, which ours would refuse, and know base models by name.
        self.enterContext(mock.patch.object(CheckpointConfig, "_check_other_keys"))
        self.enterContext(mock.patch.dict(modeling.MODEL_MAPPING_NAMES, k3="KimiK3Model", k3_text="KimiK3TextModel"))

    def _prepare_for_class(self, inputs_dict, model_class, return_labels=False):
        """transformers goes by its own tables of class names."""
        inputs = super()._prepare_for_class(inputs_dict, model_class)
        if return_labels and model_class.can_generate():
            inputs["labels"] = torch.zeros_like(inputs["input_ids"])
        elif return_labels and "Classification" in model_class.__name__:
            inputs["labels"] = torch.zeros_like(inputs["input_ids"][:, 0])
        return inputs


@skipping(SKIPPED)
class TestTextModels(_K3, unittest.TestCase):
    all_model_classes = (KimiK3TextModel, KimiK3ForCausalLM, KimiK3TextForSequenceClassification)
    model_tester = Sizes(vision=False)


@skipping(SKIPPED)
class TestWholeModels(_K3, unittest.TestCase):
    all_model_classes = (KimiK3Model, KimiK3ForConditionalGeneration, KimiK3ForSequenceClassification)
    model_tester, _is_composite = Sizes(vision=True), True
