"""What the tests ask of a model, wherever its weights are."""

import torch
from safetensors.torch import load_file

from kimi_hf import KimiK3ForConditionalGeneration
from kimi_hf.experts.routed_experts import Experts
from tests.support import GOLDEN, GRADIENT_TOLERANCE, OUTPUT_TOLERANCE, error, random_ids

EXPERT_BYTES = {"packed": 3264, "float": 24576, "modelslim": 8448}


def load(folder, **options):
    return KimiK3ForConditionalGeneration.from_pretrained(folder, **{"dtype": torch.float32} | options)


def offloaded(model):
    return [module for module in model.modules() if isinstance(module, Experts) and module.hot]


def image_prompt(device):
    expected = load_file(GOLDEN / "k3-mxfp4" / "expected.safetensors")
    return {key: expected[f"image.{key}"].to(device) for key in ("input_ids", "pixel_values", "grid_thws")}


def behaviour(model, device="cpu", backward=True, **generation):
    """Logits and gradients for a prompt with images, and the tokens that follow it and a padded batch."""
    prompt, mask = image_prompt(device), (torch.arange(7) >= torch.tensor([[0], [3]])).long()
    batch = {"input_ids": random_ids(2, 7).to(device), "attention_mask": mask.to(device)}
    tokens = [model.generate(**inputs, max_new_tokens=4, **generation).tolist() for inputs in (prompt, batch)]
    with torch.set_grad_enabled(backward):
        output = model(**prompt, labels=prompt["input_ids"], use_cache=False)
    if backward:
        output.loss.backward()
    gradients = {name: x.grad.cpu() for name, x in model.named_parameters() if x.grad is not None}
    return {"logits": output.logits.detach().cpu(), "tokens": tokens, "gradients": gradients}


def assert_same(actual, expected, backward=True):
    assert error(actual["logits"], expected["logits"]) < OUTPUT_TOLERANCE
    assert actual["tokens"] == expected["tokens"]
    if backward:
        assert all(".experts." in name for name in expected["gradients"].keys() - actual["gradients"].keys())
        for name, gradient in actual["gradients"].items():
            assert error(gradient, expected["gradients"][name]) < GRADIENT_TOLERANCE, name
