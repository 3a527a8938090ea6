"""What each target holds, from each family and format. The sources are quantised by code that is not kimi_hf's."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoProcessor

import kimi_hf
from kimi_hf.converting import rewriting
from tests.converting.commands import convert, expanded, files_in, read_json, refusal
from tests.formats.builders import DESCRIPTION, INDEX, quantize_checkpoint, read_weights, write_weights
from tests.formats.running import image_logits, load, text_logits
from tests.support import OUTPUT_TOLERANCE, ROOT, error, tiny_model

VECTORS = ROOT / "tests" / "formats" / "vectors"
DEMO = Path(kimi_hf.__file__).parent / "demo" / "model"
IN_FLOAT32 = r"A_log|dt_bias|conv1d|\.o_norm|correction_bias|router_bias"
ROUTERS = r"mlp\.gate[._]weight"  # which transformers keeps in float32 in the relatives
SOURCES = [
    *[("k3", recipe) for recipe in ("mxfp4", "w4a8", "w4a8_mxfp", "w4a8_two_level", "w4a8_unpacked", "mixed")],
    *[("k25", recipe) for recipe in ("int4_fp16", "w4a8_static")],
    ("dots", "fp8"),
]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that the tiny models' larger matrices are cut, as the real ones are."""
    monkeypatch.setattr(rewriting, "_VALUES_AT_ONCE", 3000)


def assert_same_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert actual[name].dtype == tensor.dtype, name
        assert torch.equal(actual[name], tensor), name


def in_bfloat16(tensors):
    return {name: x if re.search(f"{IN_FLOAT32}|{ROUTERS}", name) else x.bfloat16() for name, x in tensors.items()}


def settings_but_the_format(folder):
    config = read_json(folder / "config.json")
    for section in (config, config.get("text_config", {}), config.get("vision_config", {})):
        assert section.pop("dtype", "bfloat16") in ("bfloat16", "float32", None)
        section.pop("quantization_config", None)
    return config


@pytest.mark.parametrize(("family", "recipe"), SOURCES)
def test_bf16_is_the_expanded_source_under_its_names(checkpoint, tmp_path, family, recipe):
    source, twin = checkpoint(family, recipe)  # a matrix and its scales lie in different shards
    convert(source, tmp_path, "bf16")
    actual, expected = read_weights(tmp_path), in_bfloat16(read_weights(twin))
    if recipe in ("mixed", "w4a8_static"):  # their scales are quotients, which may tip a rounding
        assert all(error(actual[name], x) < 1e-3 and actual[name].dtype == x.dtype for name, x in expected.items())
        assert actual.keys() == expected.keys()
    else:
        assert_same_tensors(actual, expected)
    assert "quantization_config" not in (tmp_path / "config.json").read_text()
    assert read_json(tmp_path / "config.json")["dtype"] == "bfloat16"
    assert not (tmp_path / DESCRIPTION).exists()


@pytest.mark.parametrize("target", ["mxfp4", "w4a8"])
@pytest.mark.parametrize(("family", "recipe"), [("k3", "w4a8_mxfp"), ("k25", "int4_fp16"), ("dots", "fp8")])
def test_a_quantised_target_loads_and_its_error_is_reported(checkpoint, tmp_path, family, recipe, target):
    (source, twin), folder = checkpoint(family, recipe), tmp_path / "out"
    report = convert(source, folder, target, "--max-shard-size", "100KB")
    actual, wanted = expanded(folder), read_weights(twin)
    assert actual.keys() == wanted.keys()
    assert settings_but_the_format(folder) == settings_but_the_format(source)
    errors = {name: error(actual[name], x) for name, x in wanted.items()}
    four_bit = r"layers.*\.experts\."
    assert all(found < (0.15 if re.search(four_bit, name) else 0.01) for name, found in errors.items())

    if max(errors.values()) > 0.01:  # MXFP4 holds K3's W4A8_MXFP exactly
        worst = max(errors, key=errors.get)
        count, overall = re.search(
            rf": (\d+) tensor\(s\), error (.*)%, at most {errors[worst]:.3%} in {worst}", report
        ).groups()
        names = [name for name in wanted if re.search(four_bit, name)]
        pair = (torch.cat([each[name].flatten() for name in names]) for each in (actual, wanted))
        assert (int(count), float(overall)) == (len(names), pytest.approx(100 * error(*pair), abs=1e-3))
    else:
        assert re.search(r"W4A8_MXFP to MXFP4: \d+ tensor\(s\), no error", report)

    floats = shutil.copytree(twin, tmp_path / "floats")
    write_weights(floats, actual)
    assert error(image_logits(load(folder), family), image_logits(load(floats), family)) < OUTPUT_TOLERANCE


@pytest.mark.parametrize(("family", "recipe"), [("k3", "w4a8"), ("k25", "w4a8_static")])
def test_w4a8_is_laid_out_as_modelslim_does_it(checkpoint, tmp_path, family, recipe):
    vector, source = VECTORS / f"modelslim_{family}_w4a8", checkpoint(family)[0]
    convert(source, tmp_path, "w4a8")
    ours, tags, theirs = read_weights(tmp_path), read_json(tmp_path / DESCRIPTION), read_json(vector / DESCRIPTION)
    written, modelslims = (
        {path.name for path in place.iterdir() if re.search("safetensors|^quant_", path.name)}
        for place in (tmp_path, vector)
    )
    assert written == modelslims
    assert read_json(tmp_path / INDEX)["metadata"] == {"total_size": sum(x.nbytes for x in ours.values())}
    assert "quantization_config" not in (tmp_path / "config.json").read_text()
    settings = {key: value for key, value in theirs.items() if "." not in key}
    assert {key: tags[key] for key in tags.keys() - ours.keys()} == settings | {"model_quant_type": "W8A8_DYNAMIC"}

    # With no calibration, what the recipe makes static is dynamic. Shared experts have 8 bits, as in K3.1's.
    published = read_json(checkpoint(family, recipe)[0] / DESCRIPTION)
    for name in read_weights(source):
        eight_bits = published[name] == "W8A8" or "shared_experts" in name
        assert tags[name] == ("W8A8_DYNAMIC" if eight_bits else published[name]), name
    for name, tensor in read_weights(vector).items():
        if theirs[name] != "W8A8" and not re.search("self_attn|shared_experts", name):
            assert (tags[name], ours[name].dtype, ours[name].dim()) == (theirs[name], tensor.dtype, tensor.dim())
            assert name.endswith("weight") or ours[name].shape[1] == tensor.shape[1]
    for name, weight in expanded(tmp_path).items():
        if tags[name] == "W4A8_DYNAMIC":
            bias = ours[name.removesuffix("weight") + "scale_bias"]
            torch.testing.assert_close(bias, 8 * weight.unflatten(1, (bias.shape[1], -1)).sum(2))


def test_w4a8_rounds_no_worse_than_modelslim(checkpoint, tmp_path):
    name = "language_model.model.layers.1.block_sparse_moe.experts.0.w1"
    vector = load_file(VECTORS / "modelslim_k3_w4a8.expected.safetensors")
    weight, source = vector[f"{name}.source_weight"], shutil.copytree(checkpoint("k3")[0], tmp_path / "source")
    write_weights(source, read_weights(source) | {f"{name}.weight": weight})
    convert(source, tmp_path / "out", "w4a8")
    assert error(expanded(tmp_path / "out")[f"{name}.weight"], weight) <= error(vector[f"{name}.dequantized"], weight)


@pytest.mark.parametrize(("family", "recipe", "target"), [("k3", "mxfp4", "mxfp4"), ("k25", "w4a8_static", "w4a8")])
def test_what_has_the_format_already_is_not_rounded_again(checkpoint, tmp_path, family, recipe, target):
    source = checkpoint(family, recipe)[0]
    convert(source, tmp_path, target)
    stored = read_weights(source)
    floats = {
        name: x for name, x in stored.items() if x.is_floating_point() and not re.search("_scale|offset|scale_", name)
    }
    assert_same_tensors(read_weights(tmp_path), stored | in_bfloat16(floats))
    ours, theirs = (read_json(folder / "config.json")["text_config"] for folder in (tmp_path, source))
    assert ours.get("quantization_config") == theirs.get("quantization_config")


@pytest.mark.parametrize(("family", "recipe"), [("k3", "mxfp4"), ("k25", None), ("dots", "fp8")])
def test_a_model_saved_under_its_own_names_gets_the_releases(checkpoint, tmp_path, family, recipe):
    source, twin = checkpoint(family, recipe)
    load(source).save_pretrained(tmp_path / "own", save_original_format=False)
    convert(tmp_path / "own", tmp_path / "out", "bf16")
    expected = in_bfloat16(read_weights(twin))
    actual = read_weights(tmp_path / "out")
    for name in [name for name in expected if name.endswith("A_log")]:  # it was saved without its padding
        expected[name] = expected[name][: len(actual[name])]
    assert_same_tensors(actual, expected)


@pytest.mark.parametrize("target", ["bf16", "w4a8"])
def test_a_rotated_checkpoint_stays_rotated(checkpoint, tmp_path, target):
    source, twin = checkpoint("k3", "w4a8", rotated=True)
    report = convert(source, tmp_path, target)
    model = load(tmp_path)
    assert model.config.text_config.quarot
    assert error(image_logits(model, "k3")[:, :4], image_logits(load(twin), "k3")[:, :4]) < 0.1
    assert ("still rotated" in report) == (target == "bf16")
    if target == "w4a8":
        assert read_json(tmp_path / DESCRIPTION)["optional"] == read_json(source / DESCRIPTION)["optional"]
        assert_same_tensors(*(read_weights(folder / "optional") for folder in (tmp_path, source)))


def test_layers_for_multi_token_prediction_are_converted_too(checkpoint, tmp_path):
    floats = shutil.copytree(checkpoint("dots")[0], tmp_path / "floats")
    tensors = read_weights(floats)
    tensors |= {name.replace("layers.3.", "layers.4."): x for name, x in tensors.items() if "layers.3." in name}
    write_weights(floats, tensors | {"model.layers.4.eh_proj.weight": torch.ones(64, 128)})
    wanted = read_weights(quantize_checkpoint(floats, source := tmp_path / "source", "fp8"))
    convert(source, tmp_path / "out", "w4a8")
    actual, tags = expanded(tmp_path / "out"), read_json(tmp_path / "out" / DESCRIPTION)
    assert actual.keys() == wanted.keys()
    for name in (name for name in tensors if "layers.3." in name):
        predictor = name.replace("layers.3.", "layers.4.")
        assert tags[predictor] == tags[name]
        assert torch.equal(actual[predictor], actual[name])

    stored = read_weights(source)
    del stored["model.layers.4.self_attn.o_proj.weight_scale_inv"]
    write_weights(source, stored)
    assert re.search(r"layers\.4\.self_attn\.o_proj.*weight_scale_inv", refusal(source, tmp_path / "other", "bf16"))


def test_the_processors_files_are_carried_and_other_weights_are_not(tmp_path):
    source = shutil.copytree(DEMO, tmp_path / "源 model")
    carried = {"LICENSE": b"terms", "chat_template.jinja": b"{{ messages }}", "modeling.py": b"raise SystemExit"}
    for name, contents in (carried | {"pytorch_model.bin": b"", "pytorch_model.bin.index.json": b"{}"}).items():
        (source / name).write_bytes(contents)
    save_file({}, source / "model.fp16.safetensors")
    convert(source, tmp_path / "out", "w4a8")
    written = {name: x for name, x in files_in(tmp_path / "out").items() if not re.match("quant_|config.json", name)}
    assert written == carried | {
        name: x for name, x in files_in(DEMO).items() if not re.match("model|config.json", name)
    }

    (tmp_path / "out" / "chat_template.jinja").unlink()
    messages = [{"role": "user", "content": "Who are you?"}]
    ours, theirs = (AutoProcessor.from_pretrained(folder)(messages=messages) for folder in (tmp_path / "out", DEMO))
    assert torch.equal(ours["input_ids"], theirs["input_ids"])


def test_a_text_only_model_keeps_its_names(checkpoint, tmp_path):
    kimi_hf.KimiK3ForCausalLM.from_pretrained(checkpoint("k3")[0]).save_pretrained(source := tmp_path / "source")
    tensors = {name.removeprefix("language_model."): x for name, x in read_weights(source).items()}
    write_weights(source, tensors)
    convert(source, tmp_path / "out", "mxfp4")
    assert expanded(tmp_path / "out").keys() == tensors.keys()
    assert read_json(tmp_path / "out" / "config.json")["quantization_config"]["format"] == "mxfp4-pack-quantized"
    assert text_logits(load(tmp_path / "out", AutoModelForCausalLM)).isfinite().all()


def test_sizes_that_a_format_cannot_hold_are_refused(tmp_path):
    tiny_model(
        packed=False, vision=False, num_experts=4, num_experts_per_token=2, moe_intermediate_size=24
    ).save_pretrained(source := tmp_path / "source")
    assert re.search(r"experts\.0\.w2\.weight is \[\d+, 24\], but MXFP4", refusal(source, tmp_path / "out", "mxfp4"))
    assert "W4A8_DYNAMIC needs multiples of [2, 16]" in refusal(source, tmp_path / "out", "w4a8")
    assert not (tmp_path / "out").exists()
