"""The drafts' arithmetic, their loading, and the targets that they refuse."""

import copy
import json

import pytest
import torch
from transformers import AutoModel, DeepseekV3Config, DynamicCache, Qwen3Config
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Attention, DeepseekV3RotaryEmbedding
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer, Qwen3RotaryEmbedding

from kimi_hf import load_draft
from tests.generation.speculative.plain_draft import HIDDEN, NAMES, SETTINGS, PlainDraft
from tests.support import GOLDEN, OUTPUT_TOLERANCE, error, random_ids, read_tensors

MLA_ROPE = SETTINGS["mla"]["rope_parameters"]
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
VARIANTS = [
    ("mla", {}),
    (
        "mla",
        {"dflash_config": {"causal": True}, "rope_parameters": MLA_ROPE | {"attn_factor": 1.2, "mscale_all_dim": 0}},
    ),
    ("gqa", {}),
    ("gqa", {"dflash_config": SETTINGS["gqa"]["dflash_config"] | {"causal": True}}),
]


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize(("kind", "changes"), VARIANTS)
def test_a_pass_equals_the_equations(kind, changes, tmp_path):
    plain = PlainDraft(kind, **changes)
    draft, states, embeds = load_draft(plain.save(tmp_path)), normal(1, 30, 3 * HIDDEN), normal(1, 7, HIDDEN)
    expected, cache = plain.hidden(states[0], embeds[0])[None], DynamicCache()
    draft(states[:, :11], cache=cache)
    draft(states[:, 11:27], embeds.flip(1), cache=cache)  # this block must leave nothing behind
    assert error(draft(states[:, 27:], embeds, cache=cache), expected) < OUTPUT_TOLERANCE
    assert cache.get_seq_length() == 30

    mask = torch.ones(1, 7, 37, dtype=torch.bool)  # as in training
    assert error(draft(states, embeds, attention_mask=mask.tril(30) if changes else mask), expected) < OUTPUT_TOLERANCE


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("mla", {}),
        ("gqa", {}),
        ("gqa", {"own_head": True}),
        ("gqa", {"own_head": True, "outputs": 99}),
        ("gqa", {"outputs": 99}),
        ("gqa", SLIDING | {"aux_hidden_stream": "prefix", "sample_from_anchor": False, "fc_norm": True}),
        ("gqa", SLIDING | {"is_causal": False}),
        ("mla", SLIDING | {"aux_hidden_stream": "attn_res"}),
    ],
    ids=str,
)
def test_guesses_in_generate_equal_the_equations(kind, layout, target, proposals, tmp_path):
    plain, prompt = PlainDraft(kind, **layout), random_ids(1, 12)
    padding = {"attention_mask": (torch.arange(12) >= 3).long()[None], "prefill_chunk_size": 2}
    target.generate(prompt, **padding, assistant_model=load_draft(plain.save(tmp_path)), max_new_tokens=4)
    assert len(proposals) == 3
    for ids, guesses in proposals:
        assert guesses == plain.guesses(target, ids[3:])


def test_the_draft_keeps_its_context_from_turn_to_turn(target, drafts, proposals):
    options = {"assistant_model": drafts["mla"], "max_new_tokens": 3, "cache": DynamicCache()}
    first = target.generate(random_ids(1, 9), **options)
    target.generate(torch.cat([first, random_ids(1, 4, seed=1)], 1), **options)
    ids, guesses = proposals[-1]
    assert guesses == PlainDraft("mla").guesses(target, ids)


@pytest.mark.parametrize("start", [0, 900])
def test_a_gqa_layer_equals_qwen3s(start, drafts):
    config = Qwen3Config(**{key: value for key, value in copy.deepcopy(SETTINGS["gqa"]).items() if key != "model_type"})
    config._attn_implementation, ours = "eager", drafts["gqa"]
    theirs, x, positions = Qwen3DecoderLayer(config, 0), normal(1, 7, HIDDEN), start + 13 * torch.arange(7)[None]
    theirs.load_state_dict(ours.layers[0].state_dict())
    expected = theirs(x, position_embeddings=Qwen3RotaryEmbedding(config)(x, positions))
    nothing = x[:, :0], ours.rope(positions[:, :0])
    assert error(ours.layers[0](nothing, (x, ours.rope(positions)), None, None)[0], expected) < OUTPUT_TOLERANCE


@pytest.mark.parametrize("start", [0, 900])
def test_latent_attention_equals_deepseek_v3s(start, drafts):
    settings = {key: value for key, value in copy.deepcopy(SETTINGS["mla"]).items() if key != "model_type"}
    config = DeepseekV3Config(**settings, num_key_value_heads=4, rope_interleave=True, attn_implementation="eager")
    ours, x, positions = drafts["mla"].layers[0].self_attn, normal(1, 7, HIDDEN), start + 13 * torch.arange(7)[None]
    theirs = DeepseekV3Attention(config, 0)
    theirs.load_state_dict(ours.state_dict())
    theirs.q_a_layernorm.variance_epsilon = theirs.kv_a_layernorm.variance_epsilon = config.rms_norm_eps
    expected, rotation = (
        theirs(x, DeepseekV3RotaryEmbedding(config)(x, positions), None)[0],
        drafts["mla"].rope(positions),
    )
    assert error(ours(x, rotation, *ours.entries(x, rotation), None), expected) < OUTPUT_TOLERANCE


def test_narrowing_a_draft_leaves_its_rotation_exact(drafts):
    far = torch.tensor([[100_000]])
    assert torch.equal(copy.deepcopy(drafts["mla"]).bfloat16().rope(far).cos, drafts["mla"].rope(far).cos)


@pytest.mark.parametrize(("kind", "layout"), [("mla", {}), ("gqa", {"own_head": True, "outputs": 99})], ids=str)
def test_a_draft_is_saved_under_the_published_names(kind, layout, tmp_path):
    plain = PlainDraft(kind, **layout)
    load_draft(plain.save(tmp_path / "published"), hidden_states_kind="raw").save_pretrained(tmp_path / "saved")
    saved = read_tensors(tmp_path / "saved")
    assert all(name.startswith("embed_tokens.") for name in plain.tensors.keys() - saved.keys())
    assert all(torch.equal(tensor, plain.tensors[name]) for name, tensor in saved.items())
    settings = json.loads((tmp_path / "saved" / "config.json").read_text())
    assert all(settings[key] == plain.settings[key] for key in ("model_type", "architectures"))
    assert settings.get("dflash_config", settings)["enable_confidence_head"] is True
    assert load_draft(tmp_path / "saved").config._state_kind == "raw"


def test_automodel_reads_an_mla_draft(drafts, tmp_path):
    inputs = normal(1, 5, 3 * HIDDEN), normal(1, 7, HIDDEN)
    assert torch.equal(AutoModel.from_pretrained(PlainDraft("mla").save(tmp_path))(*inputs), drafts["mla"](*inputs))


def test_a_bad_draft_is_refused(tmp_path):
    for changes, message in [
        ({"markov_head_type": "rnn"}, "`markov_head_type` is 'rnn'"),
        ({"mla_use_output_gate": True}, "`mla_use_output_gate`"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "`rope_type` is 'linear'"),
        ({"target_layer_ids": [1, 1, 2]}, "different layers"),
        ({"mask_token_id": 320}, "`mask_token_id` is 320"),
        ({"num_hidden_layers": 3}, r"lacks layers\.2\."),
        ({"markov_rank": 0}, "has no use for markov_head"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_draft(PlainDraft("mla", **changes).save(tmp_path))
    with pytest.raises(ValueError, match="`hidden_states_kind` is 'mixed'"):
        load_draft(PlainDraft("gqa").save(tmp_path), hidden_states_kind="mixed")
    with pytest.raises(ValueError, match="not a DSpark draft"):
        load_draft(PlainDraft("gqa", architectures=["Qwen3ForCausalLM"]).save(tmp_path))
    with pytest.raises(ValueError, match="not a DSpark draft"):
        load_draft(GOLDEN / "k3-mxfp4")
    (PlainDraft("gqa").save(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="does not unpickle"):
        load_draft(tmp_path)


@pytest.mark.parametrize("kind", ["mla", "gqa"])
@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("hidden_size", 128, "a width of 96, but the model has 128"),
        ("vocab_size", 400, "a vocabulary of 320, but the model has 400"),
        ("num_hidden_layers", 3, "reads layer 3"),
        ("num_hidden_layers", 5, "is for 4 layers"),
        ("quarot", True, "The model is rotated"),
    ],
)
def test_a_draft_for_another_target_is_refused(kind, key, value, message, target, drafts, monkeypatch):
    monkeypatch.setattr(target.config.text_config, key, value, raising=False)
    with pytest.raises(ValueError, match=message):
        target.generate(random_ids(1, 4), assistant_model=drafts[kind], max_new_tokens=2)


@pytest.mark.parametrize("anchor", [{}, {"sample_from_anchor": True}])
def test_the_speculators_layout(anchor, target, proposals, tmp_path):
    sliding = {"layer_types": ["sliding_attention"] * 2, "sliding_window": 5}
    plain = PlainDraft("gqa", **sliding, **{"aux_hidden_stream": "prefix", "sample_from_anchor": False} | anchor)
    layers = {
        key: x for key, x in SETTINGS["gqa"].items() if key not in ("dflash_config", "block_size", "architectures")
    }
    settings = {"speculators_model_type": "dspark", "transformer_layer_config": layers | sliding, "block_size": 7}
    settings |= {"aux_hidden_state_layer_ids": [1, 2, 4], "mask_token_id": 304, "markov_rank": 8, **anchor}
    (plain.save(tmp_path) / "config.json").write_text(json.dumps(settings | {"speculators_config": {}}))
    load_draft(tmp_path).save_pretrained(tmp_path / "saved")
    for folder in (tmp_path, tmp_path / "saved"):
        target.generate(random_ids(1, 12), assistant_model=load_draft(folder), max_new_tokens=4)
    assert len(proposals) == 6
    for ids, guesses in proposals:
        assert guesses == plain.guesses(target, ids)
        assert len(guesses) == 6 + bool(anchor)
    (tmp_path / "config.json").write_text(json.dumps(settings | {"speculators_model_type": "dflash2"}))
    with pytest.raises(ValueError, match="`speculators_model_type` is 'dflash2'"):
        load_draft(tmp_path)


def test_an_mla_draft_under_the_gqa_names(drafts, tmp_path):
    plain, inputs = PlainDraft("mla"), (normal(1, 5, 3 * HIDDEN), normal(1, 7, HIDDEN))
    for ours, theirs in zip(NAMES["mla"], NAMES["gqa"], strict=True):
        plain.tensors[f"{theirs}.weight"] = plain.tensors.pop(f"{ours}.weight")
    assert torch.equal(load_draft(plain.save(tmp_path))(*inputs), drafts["mla"](*inputs))


def test_d2t_holds_offsets_and_is_for_a_smaller_vocabulary_only(tmp_path):
    (full := PlainDraft("gqa")).tensors["d2t"] = torch.ones(320, dtype=torch.int64)
    assert load_draft(full.save(tmp_path)).d2t is None
    reduced = PlainDraft("gqa", outputs=99)
    reduced.tensors["d2t"] = reduced.target_ids
    with pytest.raises(ValueError, match="must hold offsets"):
        load_draft(reduced.save(tmp_path))
    del reduced.tensors["d2t"]
    reduced.settings = reduced.settings | {"draft_vocab_size": 99}
    with pytest.raises(ValueError, match="lacks d2t"):
        load_draft(reduced.save(tmp_path))


def test_the_confidence_head(tmp_path):
    plain, hidden, previous = PlainDraft("mla"), normal(7, HIDDEN), random_ids(7)
    features = torch.cat([hidden, plain.tensors["markov_head.markov_w1.weight"][previous]], 1)
    expected = (features @ plain.tensors["confidence_head.proj.weight"][0]).sigmoid()
    assert error(load_draft(plain.save(tmp_path)).confidence(hidden, previous), expected) < OUTPUT_TOLERANCE
    assert load_draft(tmp_path, dtype=torch.bfloat16).confidence_head.proj.weight.dtype == torch.float32
    plain.tensors = {name: x for name, x in plain.tensors.items() if "confidence" not in name}
    assert load_draft(plain.save(tmp_path)).confidence(hidden, previous) is None
