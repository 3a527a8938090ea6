"""The slice: four layers of K3 at their real widths, with 128 experts, a vocabulary of 8,192 and random weights."""

import torch
from transformers import AutoModelForCausalLM

from kimi_hf import KimiK3ForCausalLM, KimiK3TextConfig
from kimi_hf.formats.mxfp4 import mxfp4_settings

from .measuring import device

EXPERTS, TOP_K, VOCABULARY = 128, 16, 8192


def k3_config(layers: int, experts: int, vocabulary: int, block: int) -> KimiK3TextConfig:
    """Gives a config at the release's widths. Every fourth layer has MLA, and so has the last."""
    latent = sorted({*range(4, layers, 4), layers})
    kda = {"kda_layers": [n for n in range(1, layers) if n not in latent], "full_attn_layers": latent}
    kda |= {"num_heads": 96, "head_dim": 128, "short_conv_kernel_size": 4}
    return KimiK3TextConfig(
        num_hidden_layers=layers,
        vocab_size=vocabulary,
        attn_res_block_size=block,
        linear_attn_config=kda | {"gate_lower_bound": -5.0, "use_full_rank_gate": True},
        q_lora_rank=1536,
        mla_use_output_gate=True,
        hidden_act="situ",
        activation_situ_beta=4.0,
        activation_situ_linear_beta=25.0,
        num_experts=experts,
        num_experts_per_token=TOP_K,
        num_shared_experts=2,
        moe_intermediate_size=3072,
        routed_expert_hidden_size=3584,
        latent_moe_use_norm=True,
        quantization_config=mxfp4_settings(),
        initializer_range=0.01,
    )


@torch.no_grad()
def randomize(model: KimiK3ForCausalLM) -> None:
    for name, tensor in model.named_parameters():
        if name.endswith("_packed"):
            tensor.random_(0, 256)
        elif name.endswith("_scale"):
            tensor.random_(118, 121)
        elif "embed_tokens" in name:
            tensor.normal_()
        elif "routed_expert_up_proj" in name:
            tensor.mul_(0.25)  # otherwise one flipped choice upsets all later routing, and no check can be tight


def slice_config() -> KimiK3TextConfig:
    return k3_config(4, EXPERTS, VOCABULARY, 1)


def build_slice(config: KimiK3TextConfig | None = None) -> KimiK3ForCausalLM:
    with device():
        model = AutoModelForCausalLM.from_config(config or slice_config(), dtype=torch.bfloat16).eval()
    randomize(model)
    return model


def _weights(model: KimiK3ForCausalLM) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Gives the weights that every token reads, and the routed experts' weights."""
    tensors = {name: x for name, x in model.state_dict().items() if "embed_tokens" not in name}
    return [x for x in tensors.values() if x.is_floating_point()], [
        x for x in tensors.values() if not x.is_floating_point()
    ]


def decode_bytes(model: KimiK3ForCausalLM, batch: int, context: int, experts_used: float) -> float:
    dense, routed = _weights(model)
    kda_state, mla_cache = 3 * 96 * 128 * 128 * 4, context * 576 * 2
    weights = sum(x.nbytes for x in dense) + sum(x.nbytes for x in routed) * experts_used / model.config.num_experts
    return weights + batch * (2 * kda_state + mla_cache)


def prefill_operations(model: KimiK3ForCausalLM, tokens: int) -> float:
    dense = sum(x.numel() for x in _weights(model)[0]) - model.lm_head.weight.numel()
    routed = 4 * TOP_K * 3 * 3584 * 3072
    return 2 * tokens * (dense + routed) + tokens**2 * 96 * (192 + 128)
