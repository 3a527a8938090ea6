"""The Ascend build on the stand-in NPUs, from its selection to the model's outputs."""

import contextlib
import io
import json
import warnings
from pathlib import Path

import pytest
import torch
from accelerate import dispatch_model

from kimi_hf.cli.main import main
from kimi_hf.ops.kernel_loader import require_build
from kimi_hf.ops.self_check import compare as self_check
from kimi_hf.ops.self_check.cases import CASES
from tests.ascend.small_cases import SMALL_CASES
from tests.ascend.stand_in import run_on_stand_ins
from tests.ascend.workload import run_workload
from tests.support import GRADIENT_TOLERANCE, OUTPUT_TOLERANCE, error, random_ids, tiny_model

pytestmark = pytest.mark.slow

TWO_LAYERS = {"num_hidden_layers": 2, "kda": {"kda_layers": [1], "full_attn_layers": [2]}}
DECODER = ("embed_tokens", "layers.0", "layers.1", "output_attn_res_norm", "output_attn_res_proj", "norm")
DEVICE_MAP = {"vision_tower": "npu:1", "mm_projector": "npu:1", "language_model.lm_head": "npu:0"} | {
    f"language_model.model.{name}": f"npu:{device}" for name, device in zip(DECODER, (1, 2, 3, 0, 0, 0), strict=True)
}


def watch(module, backend, ran, seconds):
    """Notes which of the module's kernels finish, and declares their time."""

    def watched(name, kernel):
        def run(*arguments):
            result = kernel(*arguments)
            ran.add(f"{backend} {name}")
            return result

        run.seconds = seconds
        return run

    for name in module.__all__:
        setattr(module, name, watched(name, getattr(module, name)))


def scenario():
    build, ran, found = require_build(), set(), {}
    found["variant"] = Path(build.__file__).parent.name
    # The interpreter is slow, so only the wrong kernel gets all of its cases.
    CASES.update({name: cases if name == "gated_rms_norm" else cases[:1] * 2 for name, cases in SMALL_CASES.items()})
    self_check._best_time = lambda kernel, *_: getattr(kernel, "seconds", 3.0)
    right = build.gated_rms_norm
    build.gated_rms_norm = lambda x, *rest: right(x, *rest) * (1 if len(x) % 64 == 1 else 2)
    watch(build, "triton", ran, 2.0)
    watch(build.vendor, "torch_npu", ran, 1.0)

    # The first model meets the checks in the middle of its forward pass. The current device is another.
    models = {"packed": tiny_model(**TWO_LAYERS), "float": tiny_model(**TWO_LAYERS, packed=False)}
    dispatch_model(models["packed"], DEVICE_MAP, skip_keys=models["packed"]._skip_keys_device_placement)
    models["float"].to("npu:2")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with torch.inference_mode():
            found["first logits"] = models["packed"](random_ids(1, 3).to("npu:2")).logits.cpu()
        for name, model in models.items():
            found[name] = run_workload(model)
        ran.clear()  # the checks are over, so only the models' calls are left
        for model in models.values():
            model.generate(random_ids(2, 2).to(model.device), max_new_tokens=2)  # one short row would be a step
    found["ran"] = set(ran)
    found["warnings"] = [text for w in caught if "doctor" in (text := str(w.message)) or "slower torch" in text]

    experts = models["float"].language_model.model.layers[1].block_sparse_moe.experts
    x = torch.ones(1, experts.down_proj.shape[1], device="npu:2")
    weights = torch.ones(1, 2, device="npu:2")
    elsewhere = torch.tensor([[1, experts.num_experts]], device="npu:2")
    outputs = experts.serve_own(x, elsewhere, weights, partial=True), experts(x, elsewhere[:, :1], weights[:, :1])
    found["one expert"] = [out.cpu() for out in outputs]

    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = main(["doctor", "--json", "--dtype", "float32", "--device", "npu:3"])
    return found | {"doctor": (status, json.loads(output.getvalue()))}


@pytest.fixture(scope="module")
def found():
    return run_on_stand_ins(scenario, kernels=True)


def test_the_cann_build_is_selected(found):
    assert found["variant"] == "torch-cann"


def test_a_wrong_kernel_is_caught_before_its_first_use(found):
    (warning,) = found["warnings"]  # so no other call fell back to its reference either
    assert warning.startswith("The triton back end of gated_rms_norm is switched off for torch.float32 on npu:2")
    assert error(found["first logits"], tiny_model(**TWO_LAYERS)(random_ids(1, 3)).logits) < OUTPUT_TOLERANCE


def test_the_other_kernels_stay_on_and_the_fastest_run(found):
    triton = ("glu", "kda_prefill", "kda_step", "mla_decode", "residual_mix", "short_conv")
    torch_npu = ("attention", "grouped_linear", "mxfp4_experts", "rms_norm", "route", "sort_rows")
    assert found["ran"] == {f"triton {name}" for name in triton} | {f"torch_npu {name}" for name in torch_npu}


@pytest.mark.parametrize("experts", ["packed", "float"])
def test_logits_tokens_and_gradients_equal_the_cpus(found, experts):
    expected = run_workload(tiny_model(**TWO_LAYERS, packed=experts == "packed"))
    assert found[experts].keys() == expected.keys()
    assert torch.equal(found[experts]["tokens"], expected["tokens"])
    for name, value in expected.items():
        assert error(found[experts][name], value) < (GRADIENT_TOLERANCE if "gradient" in name else OUTPUT_TOLERANCE)


def test_another_ranks_expert_adds_nothing(found):
    assert error(*found["one expert"]) < OUTPUT_TOLERANCE


def test_doctor_reports_the_wrong_kernel(found):
    status, report = found["doctor"]
    assert (status, report["ok"]) == (1, False)
    assert report["problems"][0].startswith("triton-ascend is missing. Install triton-ascend 3.2.1")
    assert (report["build"]["variant"], report["versions"]["CANN"]) == ("torch-cann", "9.0.0")
    assert list(report["devices"]) == ["npu:0", "npu:1", "npu:2", "npu:3", "cpu"]
    operators = report["operators"]
    failed = [
        (name, b["backend"]) for name in operators for b in operators[name]["backends"] if b["status"] == "failed"
    ]
    assert failed == [("gated_rms_norm", "triton")]
    assert [operators[name]["in_use"] for name in ("gated_rms_norm", "glu", "route")] == [
        "torch",
        "triton",
        "torch_npu",
    ]


def variant():
    return Path(require_build().__file__).parent.name


def test_a_cann_of_unknown_version_costs_no_kernel():
    assert run_on_stand_ins(variant, kernels="torch_npu", cann="not known") == "torch-cann"
