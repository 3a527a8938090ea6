"""What serving engines demand of a folder, as read from vLLM 0.36.0, vllm-ascend 0.35.0rc1 and SGLang 1.0.1.

None of them is run, and none of their code is here.
"""

import re
from types import SimpleNamespace

import pytest
import torch

from tests.converting.commands import convert, read_json
from tests.formats.builders import DESCRIPTION, read_weights

# ModelSlim's tags for integers that both vllm-ascend and SGLang have a method for.
LINEAR_TAGS, EXPERT_TAGS = {"FLOAT", "W8A8", "W8A8_DYNAMIC"}, {"W4A8_DYNAMIC", "W8A8_DYNAMIC"}
# They fuse these into one layer, which has one tag. K3's gates are fused apart from the rest, if they are floats.
FUSED = [("gate_proj", "up_proj"), ("q_proj", "k_proj", "v_proj"), ("q_a_proj", "kv_a_proj_with_mqa")]
FLOATS = r"\.(g|b|f_a|kv_b)_proj\.|_res_proj|\.gate\.|vision|mm_projector|lm_head|embed_tokens"
ROUTED = r"model\.layers\.\d+\.\w+\.experts\."


@pytest.mark.parametrize(
    ("family", "recipe"),
    [("k3", "mxfp4"), ("k3", "w4a8"), ("k3", "w4a8_two_level"), ("k3", "mixed"), ("k25", "int4"), ("k25", "mixed")],
)
def test_w4a8_has_only_what_the_ascend_engines_load(checkpoint, tmp_path, family, recipe):
    convert(checkpoint(family, recipe)[0], tmp_path, "w4a8")
    tags, tensors = read_json(tmp_path / DESCRIPTION), read_weights(tmp_path)
    assert (tags["version"], tags["group_size"]) == ("1.0.0", 0)  # vllm-ascend refuses groups
    assert "quantization_config" not in (tmp_path / "config.json").read_text()  # which would win over the description
    for name in (name for name in tensors if name.endswith(".weight")):
        assert tags[name] in (EXPERT_TAGS if re.search(ROUTED, name) else LINEAR_TAGS), name
        assert tags[name] == "FLOAT" or not re.search(FLOATS, name), name
        parent, _, own = name.removesuffix(".weight").rpartition(".")
        others = next((group for group in FUSED if own in group), ())
        assert {tags.get(f"{parent}.{other}.weight", tags[name]) for other in others} <= {tags[name]}, name
        if tags[name] == "W4A8_DYNAMIC":
            outputs, runs = 2 * len(tensors[name]), 16 if own in ("w2", "down_proj") else 1
            for leaf, columns in {"weight_scale": 1, "weight_offset": 1, "scale_bias": runs}.items():
                found = tensors[f"{parent}.{own}.{leaf}"]
                assert (found.shape, found.dtype) == ((outputs, columns), torch.float32)


@pytest.mark.parametrize("family", ["k3", "k25", "dots"])
def test_mxfp4_says_which_layers_are_packed(checkpoint, tmp_path, family):
    """The engines go by `ignore`, and ask it about a layer's experts under the name `experts.0.gate_proj`."""
    convert(checkpoint(family)[0], tmp_path, "mxfp4")
    config, tensors = read_json(tmp_path / "config.json"), read_weights(tmp_path)
    settings = config.get("text_config", config)["quantization_config"]
    assert (settings["quant_method"], settings["format"]) == ("compressed-tensors", "mxfp4-pack-quantized")
    (group,) = settings["config_groups"].values()
    wanted = {"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": True}
    assert wanted.items() <= group["weights"].items()
    assert (group["targets"], group.get("input_activations")) == (["Linear"], None)
    for name, tensor in tensors.items():
        if tensor.dim() == 2 and name.endswith((".weight", ".weight_packed")):
            module = re.sub(r"experts\.\d+\.\w+$", "experts.0.gate_proj", name.rpartition(".")[0])
            ignored = any(re.match(pattern.removeprefix("re:"), module) for pattern in settings["ignore"])
            assert ignored == name.endswith(".weight"), name


@pytest.mark.parametrize(
    ("device", "chip", "driver", "advice"),
    [
        ("npu", "Ascend910B3", True, "w4a8"),
        ("npu", "Ascend910_9382", True, "w4a8"),
        ("npu", "Ascend950PR_9579", True, "mxfp4"),
        ("cuda", "NVIDIA H100", False, "mxfp4"),
        (None, None, True, "w4a8"),
        (None, None, False, "mxfp4"),
    ],
)
def test_the_format_that_suits_the_host(monkeypatch, tmp_path, device, chip, driver, advice):
    from kimi_hf.formats.advice import format_for_host

    monkeypatch.setattr("kimi_hf.ops.ascend_host._DEVICE_FILE", tmp_path if driver else tmp_path / "absent")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: device and SimpleNamespace(type=device))
    monkeypatch.setattr(torch, "get_device_module", lambda _: SimpleNamespace(get_device_name=lambda _: chip))
    assert format_for_host() == advice
