"""Shared by the tests: tolerances, the golden checkpoints and small random models."""

import copy
import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from kimi_hf import KimiK3Config, KimiK3ForConditionalGeneration, KimiK31Config
from kimi_hf.formats.mxfp4 import mxfp4_settings

ROOT = Path(__file__).parents[1]
GOLDEN = ROOT / "tests" / "parity" / "golden"
GOLDEN_NAMES = ["k3-mxfp4", "k3-options"]

# Relative errors in float32.
OUTPUT_TOLERANCE = 1e-4
GRADIENT_TOLERANCE = 1e-3

# The kernels of the build that K3 needs, with MXFP4 experts.
INFERENCE_KERNELS = {
    "gated_rms_norm",
    "glu",
    "kda_prefill",
    "kda_step",
    "mla_decode",
    "mxfp4_experts",
    "residual_mix",
    "rms_norm",
    "route",
    "short_conv",
}
TRAINING_KERNELS = {
    "packed_linear",
    *(f"{name}_backward" for name in ("gated_rms_norm", "glu", "residual_mix", "rms_norm", "short_conv")),
}


def error(actual, expected):
    """‖actual - expected‖ / ‖expected‖. NaN stays NaN, and fails any comparison."""
    assert actual.shape == expected.shape
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    return float((actual - expected).norm() / expected.norm().clamp_min(1e-30))


def release_folder():
    if not (folder := os.environ.get("KIMI_K3_RELEASE")):
        pytest.skip("KIMI_K3_RELEASE does not name a folder with the release's config, index and vocabulary")
    return Path(folder)


def read_tensors(folder):
    return {
        name: tensor for file in Path(folder).glob("model*.safetensors") for name, tensor in load_file(file).items()
    }


def tiny_config(packed=True, vision=True, kda=None, top_k=None, **changes):
    """The golden config with all of K3's features, cut to four layers. With `top_k` it is K3.1's."""
    settings = json.loads((GOLDEN / "k3-mxfp4" / "config.json").read_text())
    text = settings["text_config"]
    text |= {"num_hidden_layers": 4, "attn_res_block_size": 2, "quantization_config": mxfp4_settings()}
    text["linear_attn_config"] |= {"kda_layers": [1, 3], "full_attn_layers": [2, 4]} | (kda or {})
    text |= copy.deepcopy(changes)
    if not packed:
        del text["quantization_config"]
    if not vision:
        del settings["vision_config"]
    if top_k:
        indexers = json.loads((GOLDEN / "k31-mxfp4" / "config.json").read_text())["text_config"]["dsa_config"]
        text["dsa_config"] = indexers | {
            "dsa_layers": text["linear_attn_config"]["full_attn_layers"],
            "index_topk": top_k,
        }
        return KimiK31Config(**settings | {"model_type": "kimi_k31"})
    return KimiK3Config(**settings)


@torch.no_grad()
def randomize(model, seed=0):
    """Weights large enough that every part of the model matters to its output."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if name.endswith("_packed"):
            tensor.random_(0, 256, generator=generator)
        elif name.endswith("_scale"):
            tensor.random_(121, 125, generator=generator)
        elif "norm" in name:
            tensor.normal_(1.0, 0.2, generator=generator)
        elif name.endswith("dt_bias"):
            tensor.normal_(-3.0, 1.5, generator=generator)
        elif name.endswith(("A_log", "correction_bias")):
            tensor.normal_(0.0, 0.2, generator=generator)
        else:
            inputs = tensor[0].numel() if tensor.dim() == 4 else tensor.shape[-1]
            tensor.normal_(0.0, 1.0 if "embed_tokens" in name else inputs**-0.5, generator=generator)
    return model


def tiny_model(seed=0, **changes):
    model = randomize(KimiK3ForConditionalGeneration(tiny_config(**changes)).eval(), seed)
    model.generation_config.eos_token_id = None  # so that a random model runs for as long as it is asked to
    return model


def random_ids(*shape, seed=0):
    return torch.randint(0, 256, shape, generator=torch.Generator().manual_seed(seed))
