"""`--adapter`, against PEFT running the same adapter on the source."""

import re
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

import kimi_hf
from kimi_hf.converting import conversion, rewriting
from kimi_hf.formats.mxfp4 import Mxfp4
from tests.converting.commands import convert, expanded, files_in, read_json, refusal
from tests.formats.builders import DESCRIPTION, edit_json, read_weights
from tests.formats.running import image_logits, load, text_logits
from tests.support import OUTPUT_TOLERANCE, error

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
PREFIX, LAYER = "base_model.model.", "language_model.model.layers.1."
Q_B, W1 = f"{LAYER}self_attn.q_b_proj", f"{LAYER}block_sparse_moe.experts.w1"
PATTERNS = {"rank_pattern": {"w2": 2, r"1\.self_attn\.o_proj": 3}, "alpha_pattern": {"w1": 5}, "use_rslora": True}

pytestmark = pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")


@pytest.fixture
def in_float32(monkeypatch):
    """With no rounding at all, the merged model must give PEFT's logits."""
    monkeypatch.setattr(conversion, "float_type", lambda model, weight: torch.float32)
    monkeypatch.setattr(rewriting, "_VALUES_AT_ONCE", 3000)


def adapt(model, folder, routed_experts=True, **settings):
    torch.manual_seed(0)
    config = LoraConfig(**{"r": 4, "lora_alpha": 2, "init_lora_weights": False} | settings)
    model = get_peft_model(model, kimi_hf.prepare_lora(model, config, routed_experts)).eval()
    for name, parameter in model.named_parameters():
        if "modules_to_save" in name or "magnitude" in name:
            parameter.data *= 0.5 + torch.rand_like(parameter)
    model.save_pretrained(folder)
    return model


@pytest.fixture(scope="module")
def tuned(checkpoint, tmp_path_factory):
    """K3 in MXFP4, its twin in floats, an adapter's folder and the adapted model."""
    (source, twin), folder = checkpoint("k3", "mxfp4"), tmp_path_factory.mktemp("adapter")
    return source, twin, folder, adapt(load(source), folder, target_modules=["q_b_proj"])


@pytest.mark.parametrize(
    ("family", "recipe", "settings"),
    [
        ("k3", "w4a8", {"target_modules": "all-linear", "modules_to_save": ["lm_head", "input_layernorm"], **PATTERNS}),
        ("k3", None, {"target_modules": ["embed_tokens", "lm_head"]}),
        ("k3", None, {"target_modules": ["o_proj", "fc0"], "use_dora": True, "routed_experts": False}),
        ("k25", "int4_fp16", {"target_modules": "all-linear"}),  # with the tower's q, k and v, which the files fuse
        ("k25", None, {"target_modules": ["v_proj"], "modules_to_save": ["k_proj"], "routed_experts": False}),
        ("dots", "fp8", {"target_modules": "all-linear"}),
    ],
)
def test_the_merged_model_is_the_adapted_one(checkpoint, tmp_path, in_float32, family, recipe, settings):
    source = checkpoint(family, recipe)[0]
    base = image_logits(model := load(source), family)
    expected = image_logits(adapt(model, tmp_path / "adapter", **settings), family)
    convert(source, tmp_path / "out", "bf16", "--adapter", tmp_path / "adapter")
    assert error(base, expected) > 0.01
    assert error(image_logits(load(tmp_path / "out"), family), expected) < OUTPUT_TOLERANCE


def test_an_adapter_of_the_language_model_merges_into_the_whole(checkpoint, tmp_path, in_float32):
    source = checkpoint("k3")[0]
    model = adapt(load(source, kimi_hf.KimiK3ForCausalLM), tmp_path / "adapter", target_modules=["q_proj"])
    convert(source, tmp_path / "out", "bf16", "--adapter", tmp_path / "adapter")
    assert error(text_logits(load(tmp_path / "out")), text_logits(model)) < OUTPUT_TOLERANCE


def test_an_adapter_under_the_releases_names_gives_the_same(checkpoint, tmp_path):
    source = checkpoint("k25", "int4_fp16")[0]
    kimi_hf.export_adapter(
        adapt(load(source), tmp_path / "own", target_modules=["o_proj", "fc1"]), tmp_path / "release"
    )
    assert any(".experts.7.gate_proj.lora_A" in key for key in load_file(tmp_path / "release" / WEIGHTS))
    for name in ("own", "release"):
        convert(source, tmp_path / f"{name} merged", "bf16", "--adapter", tmp_path / name)
    assert files_in(tmp_path / "own merged") == files_in(tmp_path / "release merged")


def test_the_report_says_what_is_kept_of_the_update_and_what_noise_is_added(tuned, tmp_path):
    source, twin, adapter, _ = tuned
    report = convert(source, tmp_path, "mxfp4", "--adapter", adapter)
    factors, before = load_file(adapter / WEIGHTS), read_weights(twin)
    after, updates, changes = expanded(tmp_path), [], []
    for name, weight in before.items():
        if match := re.fullmatch(r"(.*experts)\.(\d+)\.(w\d)\.weight", name):
            a, b = (factors[f"{PREFIX}{match[1]}.{match[3]}.lora_{side}.weight"][int(match[2])] for side in "AB")
            updates.append((0.5 * b @ a).flatten())
            changes.append((after[name] - weight).flatten())
    update, change = torch.cat(updates), torch.cat(changes)
    kept, noise = change @ update / update.square().sum(), error(change, update)
    assert kept == pytest.approx(1, abs=0.03)
    assert f"{kept:.0%} of the adapter's update is kept; rounding it adds noise of {noise:.0%} of" in report


def test_an_update_that_is_still_rounded_away_is_refused_and_nothing_is_left(tuned, tmp_path):
    adapter = shutil.copytree(tuned[2], tmp_path / "adapter")
    edit_json(adapter / CONFIG, lambda config: config.update(lora_alpha=1e-9))
    assert "would keep only" in refusal(tuned[0], tmp_path / "out", "mxfp4", "--adapter", adapter)
    assert not (tmp_path / "out").exists()


def test_a_small_update_does_not_coarsen_mxfp4():
    weight = torch.tensor([0.0, 0.5, -1.0, 1.5, 2.0, -3.0, 4.0, 6.0]).repeat(2, 4) * torch.tensor([[1.0], [2.0**-9]])
    assert torch.equal(Mxfp4().expand(Mxfp4().quantize(weight * 1.01), 32, torch.float32), weight)


def test_calibrated_layers_stay_calibrated(checkpoint, tmp_path):
    source, twin = checkpoint("k25", "w4a8_static")
    model = adapt(load(twin), tmp_path / "adapter", routed_experts=False, target_modules=["q_b_proj"])
    convert(source, tmp_path / "out", "w4a8", "--adapter", tmp_path / "adapter")
    ours, theirs = read_weights(tmp_path / "out"), read_weights(source)
    assert read_json(tmp_path / "out" / DESCRIPTION)[f"{Q_B}.weight"] == "W8A8"
    assert torch.equal(ours[f"{Q_B}.input_scale"], theirs[f"{Q_B}.input_scale"])
    weight = ours[f"{Q_B}.weight"] * (ours[f"{Q_B}.deq_scale"] / ours[f"{Q_B}.input_scale"]).unsqueeze(1)
    assert error(weight, model.merge_and_unload().model.language_model.layers[1].self_attn.q_b_proj.weight) < 0.01


def factor(module, side="A"):
    return f"{PREFIX}{module}.lora_{side}.weight"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda x: x.update({factor(f"{LAYER}absent"): torch.ones(4, 4)}), r"absent\.lora_A\.weight finds no weight"),
        (lambda x: x.update({f"{PREFIX}score.weight": torch.ones(4, 4)}), r"score\.weight finds no weight"),
        (lambda x: x.pop(factor(Q_B, "B")), r"q_b_proj\.lora_A\.weight, but no `lora_B`"),
        (
            lambda x: x.update({factor(W1): x[factor(W1)][:4].clone()}),
            r"w1\.lora_A\.weight is float32 \[4, 4, .*\[5, 4",
        ),
        (lambda x: x.update({f"{PREFIX}lm_head.weight": torch.ones(9, 9)}), r"lm_head\.weight is float32 \[9, 9\]"),
        (lambda x: x.update({f"{PREFIX}{Q_B}.lora_magnitude_vector": torch.ones(4)}), "magnitude_vector cannot be"),
        (
            lambda x: x.update(
                {factor(W1.replace(".w1", ".0.w1"), side): x[factor(W1, side)][0].clone() for side in "AB"}
            ),
            "twice",
        ),
        (lambda x: x[factor(Q_B)].fill_(torch.nan), r"adapter of .*q_b_proj\.weight has NaN"),
        (lambda x: x.clear(), "holds no tensors"),
    ],
)
def test_tensors_that_do_not_fit_are_named(tuned, tmp_path, damage, message):
    adapter = shutil.copytree(tuned[2], tmp_path / "adapter")
    damage(tensors := load_file(tuned[2] / WEIGHTS))
    save_file(tensors, adapter / WEIGHTS)
    assert re.search(message, refusal(tuned[0], tmp_path / "out", "bf16", "--adapter", adapter))
    assert not (tmp_path / "out" / "config.json").exists()


@pytest.mark.parametrize(
    "change",
    [
        {"peft_type": "IA3"},
        {"init_lora_weights": "pissa"},
        {"alora_invocation_tokens": [1]},
        {"target_parameters": ["experts.down_proj"]},
        {"r": 0},
        {"lora_alpha": None},
        {"rank_pattern": {"(": 2}},
        {"alpha_pattern": [1]},
    ],
)
def test_settings_that_cannot_be_merged_are_named(tuned, tmp_path, change):
    adapter = shutil.copytree(tuned[2], tmp_path / "adapter")
    edit_json(adapter / CONFIG, lambda config: config.update(change))
    assert f"`{next(iter(change))}`" in refusal(tuned[0], tmp_path / "out", "bf16", "--adapter", adapter)


def test_a_pickled_adapter_is_not_read_and_an_adapters_folder_is_not_written_to(tuned, tmp_path):
    adapter = shutil.copytree(tuned[2], tmp_path / "adapter")
    assert "holds an adapter" in refusal(tuned[0], adapter, "bf16", "--adapter", adapter, "--overwrite")
    (adapter / WEIGHTS).rename(adapter / "adapter_model.bin")
    assert f"has no {WEIGHTS}" in refusal(tuned[0], tmp_path / "out", "bf16", "--adapter", adapter)


def test_tied_embeddings_are_not_merged_apart(tuned, tmp_path):
    source = shutil.copytree(tuned[0], tmp_path / "source")
    edit_json(source / "config.json", lambda c: [x.update(tie_word_embeddings=True) for x in (c, c["text_config"])])
    adapter = shutil.copytree(tuned[2], tmp_path / "adapter")
    name = "language_model.model.embed_tokens.weight"
    save_file({PREFIX + name: read_weights(source)[name]}, adapter / WEIGHTS)
    assert "ties to another weight" in refusal(source, tmp_path / "out", "bf16", "--adapter", adapter)
