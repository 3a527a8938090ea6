"""The formats against what msmodelslim 26.1.0 and compressed-tensors 0.21.0 wrote, and against their own decoders."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from kimi_hf.checkpoint.files import Checkpoint, Source
from kimi_hf.formats.fp8 import BlockFp8
from kimi_hf.formats.int4 import Int4
from kimi_hf.formats.modelslim import W4A8Dynamic, W4A8Mxfp, W8A8Dynamic, W8A8Mxfp8, scale_products
from kimi_hf.formats.mxfp4 import Mxfp4
from kimi_hf.formats.packed_linear import PackedLinear
from kimi_hf.ops.packed_products import code_values
from tests.support import GOLDEN, error

VECTORS = Path(__file__).with_name("vectors")
TAGS = {
    "modelslim_k3_w4a8": {"W4A8_DYNAMIC", "W8A8_DYNAMIC"},
    "modelslim_k3_w4a8_mxfp": {"W4A8_MXFP", "W8A8_MXFP8"},
    "modelslim_k25_w4a8": {"W4A8_DYNAMIC", "W8A8_DYNAMIC", "W8A8"},
    "modelslim_k25_w4a8_fp16": {"W4A8_DYNAMIC", "W8A8_DYNAMIC", "W8A8"},
}


def layers(name):
    """Each quantised layer of a vector, with what the tool recorded of it."""
    checkpoint, recorded = (
        Checkpoint.open(Source(str(VECTORS / name))),
        load_file(VECTORS / f"{name}.expected.safetensors"),
    )
    for path in sorted({key.rpartition(".")[0] for key in recorded}):
        headers, expected = (
            {key.rpartition(".")[2]: x for key, x in one.items() if key.startswith(f"{path}.")}
            for one in (checkpoint.tensors, recorded)
        )
        outputs, inputs = expected["dequantized"].shape
        layer = PackedLinear(inputs, outputs, checkpoint.description.format_of([path], headers, inputs))
        layer.load_state_dict({leaf: stored.read() for leaf, stored in headers.items()})
        assert {leaf: x.dtype for leaf, x in layer.format.to_disk(layer.tensors, outputs, inputs).items()} == {
            leaf: x.dtype for leaf, x in headers.items()
        }
        yield layer, expected


@pytest.mark.parametrize("name", TAGS)
def test_modelslims_layers_decode_to_its_own_weights(name):
    seen = set()
    for layer, expected in layers(name):
        seen.add(layer.format.tag)
        weight = layer.expanded(torch.float32)
        assert torch.equal(code_values(layer.weight, layer.format.coding), expected["codes"].float())
        torch.testing.assert_close(
            weight, expected["dequantized"].float(), rtol=0, atol=1e-6 * (layer.format.tag == "W8A8")
        )
        if "scale_bias" in layer.tensors:  # requantising gives the kernel's constants as the tool does
            made = layer.format.quantize(weight)
            sums = 8 * layer.format.expand(made, layer.in_features, torch.float32).sum(1)
            torch.testing.assert_close(made["scale_bias"].sum(1), sums)
            kept = (made["weight_scale"] - layer.weight_scale).abs().flatten() < 1e-9
            assert kept.any()
            torch.testing.assert_close(made["scale_bias"][kept], layer.scale_bias[kept])
    assert seen == TAGS[name]


@pytest.mark.parametrize("name", ["modelslim_k25_w4a8", "modelslim_k25_w4a8_fp16"])
def test_a_static_layer_keeps_its_calibration_when_its_weight_changes(name):
    def on_npu(tensors, x):
        codes = (x.float() / tensors["input_scale"] + tensors["input_offset"]).round().clamp(-128, 127)
        return (codes @ tensors["weight"].float().T + tensors["quant_bias"]) * scale_products(tensors["deq_scale"])

    ((layer, expected),) = (found for found in layers(name) if found[0].format.tag == "W8A8")
    torch.testing.assert_close(on_npu(layer.tensors, expected["x"]), expected["y"].float(), rtol=0, atol=1e-6)
    weight = -3 * layer.expanded(torch.float32)
    changed = layer.format.requantize(weight, layer.tensors)
    assert {leaf: x.dtype for leaf, x in changed.items()} == {leaf: x.dtype for leaf, x in layer.tensors.items()}
    assert error(on_npu(changed, expected["x"]), -3 * expected["y"].float()) < 2**-7  # an int8 step
    with pytest.raises(ValueError, match="calibration"):
        layer.format.quantize(weight)


def test_int4_is_read_and_written_as_compressed_tensors_packs_it():
    vectors = load_file(GOLDEN.parent / "compressed_tensors_pack.safetensors")
    codes, packed = vectors["int4.codes"].float(), vectors["int4.weight_packed"]
    form = Int4(group=codes.shape[1])
    tensors = {"weight_packed": packed, "weight_scale": torch.ones(len(codes), 1, dtype=torch.bfloat16)}
    assert torch.equal(form.expand(tensors, codes.shape[1], torch.float32), codes)
    assert torch.equal(form.quantize(codes)["weight_packed"], packed)


_TWO_LEVELS = (*W4A8Dynamic().companions, ("weight_scale_second", torch.float32))


@pytest.mark.parametrize(
    ("form", "bound"),  # on the error for normally distributed weights
    [
        (Mxfp4(), 0.125),
        (Int4(), 0.095),
        (Int4(scale_type=torch.float16), 0.095),
        (BlockFp8((32, 48)), 0.03),
        (W4A8Dynamic(bias_columns=16), 0.11),
        (W4A8Dynamic(group=32, companions=_TWO_LEVELS), 0.095),
        (W8A8Dynamic("W4A8_DYNAMIC"), 0.11),
        (W8A8Dynamic(), 0.007),
        (W4A8Mxfp(), 0.125),
        (W8A8Mxfp8(), 0.03),
    ],
    ids=str,
)
def test_quantising_comes_close_and_a_second_time_changes_nothing(form, bound):
    weight = torch.randn(50, 128, generator=torch.Generator().manual_seed(0)) * 0.02
    weight[3] = 0
    tensors = form.quantize(weight)
    assert {name: (tuple(x.shape), x.dtype) for name, x in tensors.items()} == form.layout(50, 128)
    rounded = form.expand(tensors, 128, torch.float32)
    assert error(rounded, weight) < bound
    assert not rounded[3].any()
    assert error(form.expand(form.quantize(rounded), 128, torch.float32), rounded) < 1e-6
