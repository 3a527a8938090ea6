"""Configs, quantised checkpoints, and what is refused."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import kimi_hf  # noqa: F401
from kimi_hf.formats.packed_linear import PackedLinear
from kimi_hf.models.dots3_note.configuration_dots3_note import Dots3NoteConfig
from kimi_hf.models.kimi_k25.configuration_kimi_k25 import KimiK25Config
from tests.models.relatives.behaviour import behaviour
from tests.models.relatives.comparison import assert_same
from tests.models.relatives.tiny import IMAGE, dots_settings, k25_settings, media_inputs


@pytest.mark.parametrize("name", ["k25 int4", "dots fp8"])
def test_a_quantised_model_stays_packed_and_behaves_as_its_expanded_twin(folders, name):
    packed, twin = (AutoModelForImageTextToText.from_pretrained(folders[x]) for x in (name, f"{name} expanded"))
    layer = packed.get_decoder().layers[1]
    assert layer.mlp.experts.spec.packed
    if name == "dots fp8":
        assert {type(layer.self_attn.kv_b_proj), type(layer.self_attn.indexer.weights_proj)} == {PackedLinear}
    assert_same(behaviour(packed, name.split()[0], backward=False), behaviour(twin, name.split()[0]))


def test_a_model_from_a_config_is_initialised(folders, family):
    model = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(folders[family]))
    matrices = {name: x for name, x in model.named_parameters() if x.dim() > 1}
    assert not [name for name, x in matrices.items() if not 0.005 < x.std() < 1.5]


def test_a_script_that_asks_for_flash_attention_and_bfloat16_runs_on_the_processors_floats(folders, family):
    options = {"attn_implementation": "flash_attention_2", "dtype": torch.bfloat16}
    logits = AutoModelForImageTextToText.from_pretrained(folders[family], **options)(**media_inputs(family)).logits
    assert logits.dtype == torch.bfloat16
    assert logits.isfinite().all()


def test_the_releases_vision_keys_are_read():
    vision = {"vt_hidden_size": 48, "vt_num_hidden_layers": 3, "init_pos_emb_time": 2, "mm_hidden_size": 48}
    config = KimiK25Config(vision_config=vision, media_placeholder_token_id=7)
    sizes = config.vision_config.hidden_size, config.vision_config.num_hidden_layers, config.vision_config.pos_emb_time
    assert (*sizes, config.projection_hidden_size, config.image_token_id) == (48, 3, 2, 48, 7)
    assert json.loads(config.to_json_string())["text_config"]["model_type"] == "kimi_k2"


@pytest.mark.parametrize(
    ("config", "settings", "key"),
    [
        (KimiK25Config, k25_settings(attention_bias=True), "attention_bias"),
        (KimiK25Config, k25_settings(scoring_func="softmax"), "scoring_func"),
        (KimiK25Config, k25_settings(num_experts_per_tok=1), "norm_topk_prob"),
        (KimiK25Config, k25_settings(sliding_window=512), "sliding_window"),
        (KimiK25Config, k25_settings(n_group=3), "n_group"),
        (KimiK25Config, k25_settings(pad_token_id=320), "pad_token_id"),
        (Dots3NoteConfig, dots_settings(num_experts_per_tok=9), "num_experts_per_tok"),
        (Dots3NoteConfig, dots_settings(scoring_func="softmax"), "scoring_func"),
        (Dots3NoteConfig, dots_settings(layer_types=["full_attention"]), "layer_types"),
        (Dots3NoteConfig, dots_settings(attention_dropout=0.1), "attention_dropout"),
        (Dots3NoteConfig, dots_settings(apply_mla_qkv_lora_rescale=False), "apply_mla_qkv_lora_rescale"),
    ],
)
def test_a_setting_that_is_not_implemented_is_named(config, settings, key):
    with pytest.raises(ValueError, match=key):
        config(**settings)


def test_bad_input_is_named(folders):
    model, media = AutoModelForCausalLM.from_pretrained(folders["k25"]), media_inputs("k25")
    for change, message in (
        ({"input_ids": media["input_ids"] + 400}, "outside the vocabulary"),
        ({"image_grid_thw": None}, "need their grids"),
        ({"video_grid_thw": torch.tensor([[6, 2, 2]])}, "1 to 4 frames"),
        ({"pixel_values": media["pixel_values"][1:]}, "call for 28 patches, but there are 27"),
        ({"output_attentions": True}, "output_attentions"),
    ):
        with pytest.raises(ValueError, match=message):
            model(**media | change)
    with pytest.raises(ValueError, match="image placeholders, but no images"):
        model.generate(torch.tensor([[1, IMAGE]]), max_new_tokens=1)
