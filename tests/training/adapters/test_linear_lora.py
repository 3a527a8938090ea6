"""The adapters that `prepare_lora` puts on ordinary linear layers, against PEFT's own."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn

import kimi_hf
from kimi_hf.training.lora_layers import LinearLora
from tests.support import OUTPUT_TOLERANCE, error
from tests.tensor_memory import NewTensors

X = torch.randn(512, 256, generator=torch.Generator().manual_seed(0))


def ours_and_pefts(dtype=torch.float32, bias=True, **options):
    def adapted(prepare):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(256, 64, bias, dtype=dtype))
        config = LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": ["0"], "init_lora_weights": False} | options)
        return get_peft_model(model, kimi_hf.prepare_lora(model, config) if prepare else config)

    return adapted(True), adapted(False)


def output_and_gradients(model, x, autocast=False):
    torch.manual_seed(1)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        out = model(x)
    return [out, *torch.autograd.grad(out.square().sum(), [p for p in model.parameters() if p.requires_grad])]


@pytest.mark.parametrize(
    "options",
    [{}, {"lora_alpha": 3}, {"lora_dropout": 0.5}, {"lora_bias": True}, {"use_dora": True}, {"use_rslora": True}],
    ids=str,
)
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
def test_outputs_and_gradients_are_pefts(options, bias):
    ours, pefts = ours_and_pefts(bias=bias, **options)
    assert isinstance(ours.base_model.model[0], LinearLora)
    for found, expected in zip(output_and_gradients(ours, X), output_and_gradients(pefts, X), strict=True):
        assert error(found, expected) < OUTPUT_TOLERANCE


@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_rounds_as_it_does_in_peft(autocast):
    results = [output_and_gradients(model, X.bfloat16(), autocast) for model in ours_and_pefts(torch.bfloat16)]
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_without_a_bias_the_sum_takes_no_pass_and_no_rounding_of_its_own():
    x, errors, peaks = X.bfloat16().view(2, 256, 256), [], []
    for model in ours_and_pefts(torch.bfloat16, bias=False):
        with torch.autocast("cpu", torch.bfloat16), NewTensors() as made:
            out = model(x)
        errors.append(error(out, model.float()(x.float())))
        peaks.append(made.peak / out.nbytes)
    assert errors[0] < errors[1] < 2**-7
    assert peaks[0] < 2 < peaks[1]


@pytest.mark.parametrize("part", ["base_layer", "lora_B.default"])
def test_hooks_see_what_they_see_in_peft(part):
    seen = []
    for model in ours_and_pefts(bias=False, lora_alpha=4):
        model.base_model.model[0].get_submodule(part).register_forward_hook(lambda *call: seen.append(call[-1]))
        model(X)
    assert torch.equal(*seen)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("shape", [(2, 3, 256), (2, 0, 256), (256,)], ids=str)
def test_the_inputs_gradient_has_both_terms(shape, compiled):
    x, found = torch.randn(shape, requires_grad=True), []
    ours, pefts = ours_and_pefts(bias=False)
    for model in (torch.compile(ours, backend="aot_eager", fullgraph=True) if compiled else ours, pefts):
        found += torch.autograd.grad(model(x).mul_(2).square().sum(), x)
    torch.testing.assert_close(*found)


def test_autocast_copies_no_input():
    x, peaks = X.bfloat16(), []
    for model in ours_and_pefts(torch.bfloat16):
        with torch.autocast("cpu", torch.bfloat16), NewTensors() as made:
            model(x)
        peaks.append(made.peak)
    assert peaks[0] < x.nbytes < 3 * x.nbytes < peaks[1]


def test_an_adapter_can_be_disabled_and_merged():
    ours, pefts = ours_and_pefts()
    with ours.disable_adapter(), pefts.disable_adapter():
        assert torch.equal(ours(X), pefts(X))
    ours.merge_adapter()
    assert error(ours(X), pefts(X)) < OUTPUT_TOLERANCE


def test_an_adapter_on_a_parameter_is_left_to_peft():
    ours, pefts = ours_and_pefts(target_modules=[], target_parameters=["0.weight"])
    assert type(ours.base_model.model[0]) is type(pefts.base_model.model[0])
    assert torch.equal(ours(X), pefts(X))
