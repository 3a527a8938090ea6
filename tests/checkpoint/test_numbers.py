"""Settings that no tensor's shape contradicts, and that would give other logits or NaNs."""

import math
import shutil

import pytest
from transformers import AutoModelForImageTextToText

import kimi_hf
from kimi_hf.demo.pictures import MODEL_FOLDER
from tests.formats.builders import edit_json
from tests.formats.conftest import checkpoint  # noqa: F401 - a fixture
from tests.support import ROOT

NAN, INF = math.nan, math.inf


def change(file, path, value):
    def edit(settings):
        *sections, key = path.split(".")
        for section in sections:
            settings = settings[section]
        settings[key] = value

    edit_json(file, edit)


@pytest.mark.parametrize(
    ("family", "path", "value"),
    [
        ("k3", "text_config.hidden_act", ""),
        *[("k3", "text_config.activation_situ_beta", x) for x in (NAN, INF, {"__float__": "NaN"}, True)],
        *[("k3", "text_config.activation_situ_linear_beta", x) for x in (NAN, -INF, -1.0)],
        *[("k3", f"text_config.{key}", x) for key in ("rms_norm_eps", "logit_scale") for x in (NAN, 0, -1e-5)],
        ("k3", "text_config.routed_scaling_factor", INF),
        ("k3", "text_config.num_experts_per_token", -1),
        ("k3", "text_config.moe_layer_freq", 0),
        ("k3", "text_config.linear_attn_config.gate_lower_bound", NAN),
        ("k3", "vision_config.projector_ln_eps", NAN),
        ("k25", "text_config.rope_theta", 0),
        ("k25", "text_config.rope_scaling.mscale", NAN),
        ("k25", "text_config.routed_scaling_factor", NAN),
        ("k25", "vision_config.projector_ln_eps", -1.0),
        ("dots", "swa_rope_theta", NAN),
        ("dots", "index_topk", 0),
        ("dots", "vision_config.rms_norm_eps", INF),
    ],
)
def test_in_a_config(checkpoint, tmp_path, family, path, value):  # noqa: F811
    folder = shutil.copytree(
        checkpoint(family)[0], tmp_path / "model", ignore=shutil.ignore_patterns("*.py", "kernel*")
    )
    change(folder / "config.json", path, value)
    with pytest.raises(ValueError, match=rf"`\w*{path.rpartition('.')[2][-8:]}` is"):
        AutoModelForImageTextToText.from_pretrained(folder)


@pytest.mark.parametrize(
    ("file", "path", "value"),
    [
        ("generation_config.json", "repetition_penalty", NAN),
        ("preprocessor_config.json", "media_proc_cfg.image_mean", [0.5, NAN, 0.5]),
    ],
)
def test_in_the_other_files(tmp_path, file, path, value):
    change(shutil.copytree(MODEL_FOLDER, tmp_path / "model") / file, path, value)
    with pytest.raises(ValueError, match=f"{file}: `{path.rpartition('.')[2]}` is nan"):
        kimi_hf.empty_model(tmp_path / "model")


@pytest.mark.parametrize("kind", ["gqa", "mla"])
def test_in_a_draft(tmp_path, kind):
    folder = shutil.copytree(ROOT / "tests/generation/speculative/trained" / kind, tmp_path / "draft")
    change(folder / "config.json", "rms_norm_eps", NAN)
    with pytest.raises(ValueError, match="`rms_norm_eps` is nan"):
        kimi_hf.load_draft(folder)
