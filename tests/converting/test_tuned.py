"""A fully tuned model's weights lie close to their old codes, to which rounding to the nearest would put them back."""

import json
import re
import shlex
import shutil

import pytest
import torch

import kimi_hf
from kimi_hf.cli.main import main
from kimi_hf.demo.pictures import MODEL_FOLDER
from kimi_hf.formats.modelslim import W4A8Dynamic
from kimi_hf.formats.mxfp4 import Mxfp4
from tests.converting.commands import convert, expanded, read_json
from tests.formats.builders import DESCRIPTION, read_weights, write_weights
from tests.formats.running import load
from tests.support import error

GROUPS = {"experts": r"layers\.\d+\.\w+\.experts\.", "norms": r"layernorm", "others": r"self_attn\.[a-z_]*proj|lm_head"}


def shares_kept(tuned, untuned, converted, converted_untuned):
    """For each group of weights, the projection of what changed in the conversion onto what tuning changed."""
    shares = {}
    for group, pattern in GROUPS.items():
        names = [name for name in tuned if re.search(pattern, name)]
        update, change = (
            torch.cat([(after[name] - before[name]).flatten() for name in names])
            for after, before in ((tuned, untuned), (converted, converted_untuned))
        )
        shares[group] = float(change @ update / update.square().sum())
    return shares


def assert_kept(shares):
    """Rounding at random misses by chance, the more so the fewer the weights."""
    for group, tolerance in {"experts": 0.1, "others": 0.1, "norms": 0.35}.items():
        assert shares[group] == pytest.approx(1, abs=tolerance), shares


@pytest.mark.slow
def test_the_command_that_a_full_run_prints_keeps_what_it_learnt(tmp_path, capsys):
    chats = ([{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": f"It is {n}."}] for n in range(8))
    (data := tmp_path / "train.jsonl").write_text("".join(json.dumps({"messages": x}) + "\n" for x in chats))
    options = f"--full --expand_experts --max_steps 4 --learning_rate 1e-4 --output_dir {tmp_path / 'tuned'}".split()
    assert main(["finetune", "--model", str(MODEL_FOLDER), "--train_file", str(data), *options]) == 0
    words = shlex.split(re.search("kimi-hf (convert .*)", capsys.readouterr().out)[1])
    assert main(words) == 0
    assert re.search(r"to MXFP4: .*\n  (9\d|10\d)% of the update is kept", capsys.readouterr().out)
    base = expanded(MODEL_FOLDER)
    shares = shares_kept(expanded(tmp_path / "tuned"), base, expanded(tmp_path / words[2]), base)
    assert [shares["experts"], shares["others"]] == pytest.approx([1, 1], abs=0.1)


def tune(source, folder):
    """Saves the model before and after a step that is small against the gaps between codes. Returns both's weights."""
    torch.manual_seed(0)
    kimi_hf.expand_experts(model := load(source))
    model.save_pretrained(folder.with_name("untuned"))
    for name, weight in model.named_parameters():
        size = 0.02 if ".experts." in name else 0.0005
        weight.data += size * weight.data.square().mean().sqrt() * torch.randn_like(weight)
    model.save_pretrained(folder)
    return expanded(folder), expanded(folder.with_name("untuned"))


@pytest.fixture
def release(checkpoint, tmp_path):
    """`release(family, format)` gives a folder whose floats are bfloat16, as the releases' are."""

    def build(family, form):
        source, folder = checkpoint(family, form)[0], tmp_path / "release"
        if form in ("mxfp4", "w4a8"):
            convert(source, folder, form)
        else:
            tensors = read_weights(source)
            floats = (name for name, x in tensors.items() if x.dtype == torch.float32 and "scale" not in name)
            write_weights(shutil.copytree(source, folder), tensors | {x: tensors[x].bfloat16() for x in floats})
        return folder

    return build


@pytest.mark.parametrize(
    ("family", "form", "target"),
    [
        ("k3", "mxfp4", "mxfp4"),
        ("k3", "mxfp4", "w4a8"),
        ("k3", "w4a8", "w4a8"),
        ("k25", "int4", "w4a8"),
        ("dots", "fp8", "mxfp4"),
    ],
)
def test_the_update_is_kept_and_its_share_is_reported(release, tmp_path, family, form, target):
    base = release(family, form)
    tuned, untuned = tune(base, tmp_path / "tuned")
    report = convert(tmp_path / "tuned", tmp_path / "out", target)
    convert(base, tmp_path / "plain", target)
    assert_kept(shares := shares_kept(tuned, untuned, expanded(tmp_path / "out"), expanded(tmp_path / "plain")))
    assert re.search(rf"to (MXFP4|W4A8_DYNAMIC): .*\n  {shares['experts']:.0%} of the update is kept", report)
    convert(tmp_path / "untuned", tmp_path / "again", target)
    again, plain = (expanded(tmp_path / name) for name in ("again", "plain"))
    assert all(torch.equal(again[name], plain[name]) for name in plain)


@pytest.mark.parametrize(("form", "target"), [("mxfp4", "mxfp4"), ("mxfp4", "w4a8"), ("w4a8", "w4a8")])
def test_it_is_kept_where_no_base_is_known(release, tmp_path, form, target):
    """As in a folder that another tool, or an earlier release, has saved."""
    base = release("k3", form)
    tuned, untuned = tune(base, tmp_path / "tuned")
    (tmp_path / "tuned" / "kimi_hf_origin.json").unlink(missing_ok=True)
    assert "distance from its nearest code" in convert(tmp_path / "tuned", tmp_path / "out", target)
    convert(base, tmp_path / "plain", target)
    shares = shares_kept(tuned, untuned, expanded(tmp_path / "out"), expanded(tmp_path / "plain"))
    assert_kept(shares)


@pytest.mark.parametrize(("name", "form"), [("mxfp4", Mxfp4()), ("w4a8", W4A8Dynamic())])
def test_expanding_to_bf16_is_not_taken_for_tuning(release, tmp_path, name, form):
    """Where the nearest codes are the old ones, no noise is added. Elsewhere it is about √2 times theirs."""
    convert(base := release("k3", name), tmp_path / "floats", "bf16")
    convert(tmp_path / "floats", tmp_path / "out", name)
    before, floats, after = (expanded(folder) for folder in (base, tmp_path / "floats", tmp_path / "out"))
    for key in (key for key in before if ".experts." in key):
        nearest = form.expand(form.quantize(floats[key]), floats[key].shape[1], torch.float32)
        assert error(after[key], before[key]) <= 2 * error(nearest, before[key])


def test_a_tuned_rotated_model_is_still_described_as_rotated(checkpoint, tmp_path):
    """Without that, vllm-ascend has no place for `rot_proj`."""
    source = checkpoint("k3", "w4a8", rotated=True)[0]
    tune(source, tmp_path / "tuned")
    convert(tmp_path / "tuned", tmp_path / "out", "w4a8")
    assert read_json(tmp_path / "out" / DESCRIPTION)["optional"] == read_json(source / DESCRIPTION)["optional"]
    ours, theirs = (read_weights(x / "optional")["global_rotation"] for x in (tmp_path / "out", source))
    assert error(ours, theirs) < 0.001


def test_a_tuned_model_gets_back_its_layers_for_multi_token_prediction(checkpoint, tmp_path):
    base = shutil.copytree(checkpoint("dots")[0], tmp_path / "base")
    write_weights(base, read_weights(base) | {"model.layers.4.eh_proj.weight": torch.ones(64, 128)})
    load(base).save_pretrained(tmp_path / "tuned")
    convert(tmp_path / "tuned", tmp_path / "out", "bf16")
    assert read_weights(tmp_path / "out").keys() == read_weights(base).keys()
