"""The benchmarks at toy size, so that they still run when an accelerator is at hand."""

import dataclasses
from inspect import signature

import pytest
import torch

from benchmarks import first_step, host_experts, measuring, operators, training
from tests.support import tiny_model

pytestmark = pytest.mark.usefixtures("benchmarks_on_cpu")

CEILINGS = measuring.Ceilings(1e9, 1e12)


def toy_slice():
    model = tiny_model(vision=False, num_hidden_layers=2, kda={"kda_layers": [1], "full_attn_layers": [2]})
    return model.language_model.bfloat16()


def test_the_host_kernel(capsys):
    host_experts.main(64, 32)
    assert "1 x 16 experts" in capsys.readouterr().out


def test_training(monkeypatch):
    for name, value in {"build_slice": toy_slice, "TOKENS": 8, "VOCABULARY": 256, "RANK": 2}.items():
        monkeypatch.setattr(training, name, value)
    with torch.no_grad():
        step, _, _, offloaded, *_ = rows = list(training.measure(CEILINGS))
    assert len(rows) == 6
    assert step.limit == 4 * step.details["prefill"]
    assert 0 < step.error == step.torch_error < 0.5  # without kernels, the two paths are one
    assert 0 < offloaded.error < 0.5


@pytest.mark.slow
def test_the_first_step():
    config = toy_slice().config
    config.vocab_size = 1024  # for the demo's tokenizer
    after_load, in_all = first_step.measure(CEILINGS, config, 160)
    assert 0 < after_load.value < in_all.value


@pytest.mark.parametrize("operator", ["int4_experts", "packed_linear", "residual_mix_backward"])
def test_operators(operator, device, monkeypatch):
    toys = {
        "int4_experts": {"tokens": 1, "experts": 1, "top_k": 1, "width": 32, "inner": 32},
        "packed_linear": {"lengths": [2], "inputs": 32, "outputs": 32},
        "residual_mix_backward": {"tokens": 1, "banked": 1, "width": 32},
    }
    samples = operators.Samples
    monkeypatch.setattr(operators, "Samples", lambda *_: samples(device, torch.float16))  # bfloat16 is not interpreted
    monkeypatch.setattr(operators, "milliseconds", lambda calls, rounds=1: len([call() for call in calls]))
    monkeypatch.setattr(operators, "_WORKING_SET", 0)
    case = next(case for case in operators._cases() if case.operator == operator)
    row = operators._run(dataclasses.replace(case, sizes=toys[operator]), CEILINGS)
    assert row.error > 0
    assert row.correct
    assert (row.peer_value is not None) == (operator == "int4_experts")


def test_each_case_and_its_peer_take_the_operators_arguments():
    for case in operators._cases():
        signature(getattr(operators.Samples, case.operator)).bind(None, **case.sizes)
        names = list(signature(getattr(operators.TORCH_ONLY, case.operator)).parameters)
        if case.peer:
            assert next(iter(signature(case.peer).bind(*names).arguments)) == names[0]
