"""The fine-tuning scripts on a GPU's kernels."""

import pytest

from tests.support import GRADIENT_TOLERANCE, error
from tests.training.samples import QUESTION, WITH_TOOLS, GradientLog, lessons, record, write_lines
from tests.training.scripts import answers, run_script

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:.*slower torch operator")]

BACKWARD_KERNELS = {f"{name}_backward" for name in ("gated_rms_norm", "glu", "residual_mix", "rms_norm", "short_conv")}


@pytest.mark.parametrize(
    ("script", "more"),
    [
        ("finetune", {"lora_experts": "all", "lora_vision": True, "padding_free": True}),
        ("finetune", {"lora_experts": "all", "expert_offload": "cpu", "device_map": "auto"}),
        ("finetune", {"full": True, "expand_experts": True}),
        ("finetune_trl", {"packing": True}),
    ],
)
def test_gradients_are_the_torch_paths(script, more, tmp_path, kernels_run, monkeypatch):
    records = [WITH_TOOLS, *([record()] if "packing" in more else lessons(tmp_path, 1, seed=0))]
    options = {"train_file": write_lines(tmp_path / "a.jsonl", records), "use_cpu": False, "save_strategy": "no"}
    options |= {"max_steps": 2, "optim": "sgd", "learning_rate": 0.1, "per_device_train_batch_size": 2}

    run_script(script, options | more | {"output_dir": tmp_path / "on"}, on_kernels := GradientLog())
    assert kernels_run >= BACKWARD_KERNELS
    monkeypatch.setenv("KIMI_HF_KERNELS", "off")
    run_script(script, options | more | {"output_dir": tmp_path / "off"}, on_torch := GradientLog())

    assert len(on_torch.steps) == 2
    for actual, expected in zip(on_kernels.steps, on_torch.steps, strict=True):
        assert actual.keys() == expected.keys()
        assert max(error(actual[key], expected[key]) for key in expected) < GRADIENT_TOLERANCE


@pytest.mark.parametrize("script", ["finetune", "finetune_trl"])
def test_lora_in_bfloat16_teaches_the_demo_model_something_new(script, tmp_path, kernels_run, monkeypatch):
    monkeypatch.setattr("kimi_hf.ops.dispatch.proven_kernel", lambda *_: None)  # fla would tune itself for minutes
    options = {"train_file": write_lines(tmp_path / "a.jsonl", lessons(tmp_path, 96, seed=0))}
    options |= {"output_dir": tmp_path / "out", "use_cpu": False, "dtype": "auto", "bf16": True}
    run_script(script, options | {"max_steps": 120, "learning_rate": 6e-3, "per_device_train_batch_size": 8})
    assert kernels_run >= BACKWARD_KERNELS | {"packed_linear"}

    wanted = [item["messages"][1]["content"] for item in lessons(tmp_path, 12, seed=1)]
    assert answers(tmp_path / "out", QUESTION, [str(tmp_path / f"1 {index}.png") for index in range(12)]) == wanted
