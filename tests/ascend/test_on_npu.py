"""For the owner of an Ascend NPU: `pytest -m npu`. These have never run on one."""

import inspect
import random

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, pipeline

from kimi_hf.demo.pictures import MODEL_FOLDER, draw_picture
from kimi_hf.ops.ascend_host import installation_problems
from kimi_hf.ops.dispatch import TORCH_ONLY
from kimi_hf.ops.kernel_loader import require_build
from kimi_hf.ops.self_check.cases import CASES, COMMON_FORMS
from kimi_hf.ops.self_check.choice import kernels_for
from kimi_hf.ops.self_check.compare import TOLERANCES, check
from tests.ascend.workload import run_workload
from tests.support import GOLDEN, GOLDEN_NAMES, GRADIENT_TOLERANCE, OUTPUT_TOLERANCE, error, tiny_model

pytestmark = pytest.mark.npu

# Too large for the self-check: long sequences, many groups, and offsets beyond 2^31.
LARGE = {
    "rms_norm": {"tokens": 8193},
    "gated_rms_norm": {"tokens": 2049},
    "residual_mix": {"tokens": 2049},
    "glu": {"tokens": 8193},
    "route": {"tokens": 257},
    "mxfp4_experts": {"tokens": 65, "experts": 256, "among": 20},
    "int4_experts": {"tokens": 65, "among": 20},
    "packed_linear": {"lengths": [0] * 892 + [300, 0, 1, 65]},
    "quantized_linear": {"lengths": [0] * 892 + [300, 0, 1, 65]},
    "sort_rows": {"tokens": 2049},
    "sum_rows": {"tokens": 2049},
    "grouped_outer": {"lengths": [0, 3] * 448 + [4097]},
    "grouped_linear": {"lengths": [0, 3] * 448, "inputs": 256, "outputs": 256},
    "short_conv": {"lengths": [4000, 1, 96]},
    "kda_prefill": {"lengths": [1000, 1, 65]},
    "kda_step": {"batch": 33, "padded": True},
    "attention": {"lengths": [2100, 5], "cached": [1000, 0]},
    "mla_decode": {"batch": 5, "used": 32769, "padded": True},
    "choose_tokens": {"batch": 2, "queries": 65, "used": 32769},
    "sparse_mla": {"batch": 2, "queries": 33, "slots": 32769, "count": 2048},
}


@pytest.fixture
def last_npu():
    """Not the current device, if there are several."""
    return torch.device("npu", torch.npu.device_count() - 1)


def failures(name, device, dtype):
    reference = inspect.unwrap(getattr(TORCH_ONLY, name))
    kernels, forms = kernels_for(name, require_build()) | {"torch": reference}, COMMON_FORMS.get(name, [{}])
    verdicts = (verdict for form in forms for verdict in check(reference, kernels, device, dtype, form))
    return [verdict for verdict in verdicts if verdict.status == "failed"]


def test_the_installation_is_sound_and_selects_the_cann_build():
    assert installation_problems() == []
    assert "torch-cann" in require_build().__file__


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("name", CASES)
def test_every_back_end_passes_its_self_check(name, dtype, last_npu):
    assert failures(name, last_npu, dtype) == []


@pytest.mark.parametrize("name", CASES)
def test_every_back_end_is_right_on_a_large_call(name, last_npu, monkeypatch):
    monkeypatch.setitem(CASES, name, [LARGE[name.removesuffix("_backward")]])
    assert failures(name, last_npu, torch.bfloat16) == []


@pytest.mark.parametrize("name", GOLDEN_NAMES)
def test_golden_outputs(name, last_npu):
    model = AutoModelForCausalLM.from_pretrained(GOLDEN / name, dtype=torch.float32, device_map={"": last_npu})
    expected = {key: x.to(last_npu) for key, x in load_file(GOLDEN / name / "expected.safetensors").items()}
    assert error(model(expected["text.input_ids"]).logits, expected["text.logits"]) < OUTPUT_TOLERANCE
    images = {key: expected[f"image.{key}"] for key in ("input_ids", "pixel_values", "grid_thws")}
    assert error(model(**images).logits, expected["image.logits"]) < OUTPUT_TOLERANCE
    tokens = model.generate(expected["greedy.prompt"], max_new_tokens=24, eos_token_id=None)
    assert tokens.tolist() == expected["greedy.sequence"].tolist()


@pytest.mark.parametrize("packed", [True, False])
def test_logits_tokens_and_gradients_equal_the_cpus(packed, last_npu):
    actual = run_workload(tiny_model(packed=packed).to(last_npu), extras=True)
    for name, value in run_workload(tiny_model(packed=packed)).items():
        assert error(actual[name], value) < (GRADIENT_TOLERANCE if "gradient" in name else OUTPUT_TOLERANCE), name


def test_the_demo_model_answers_about_a_picture_under_a_device_map():
    pipe = pipeline("image-text-to-text", model=str(MODEL_FOLDER), device_map="auto")
    assert pipe.model.device.type == "npu"
    picture = draw_picture(random.Random(100))
    content = [{"type": "image", "image": picture.image}, {"type": "text", "text": "What is in the picture?"}]
    reply = pipe(text=[{"role": "user", "content": content}], max_new_tokens=40)[0]["generated_text"][-1]
    assert reply["content"] == f"A {picture.colour} {picture.shape}."
