"""A slice of Kimi K2.5 in INT4, against stock transformers with the same weights in bfloat16.

The slice has four layers at their real widths, each with 64 experts, a vocabulary of 8,192 and random weights.
"""

import gc
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import CompileConfig, DeepseekV3Config, DeepseekV3ForCausalLM

from kimi_hf.experts.routed_experts import Experts
from kimi_hf.formats.int4 import Int4
from kimi_hf.models.kimi_k25.configuration_kimi_k25 import KimiK25Config
from kimi_hf.models.kimi_k25.modeling_kimi_k25 import KimiK25ForConditionalGeneration

from .measuring import Ceilings, Row, backend, device, median_error, median_gap
from .whole_slice import _NEW_TOKENS, _WARM_UP, _check, _Stopwatch

_YARN = {"rope_type": "yarn", "factor": 64.0, "original_max_position_embeddings": 4096, "rope_theta": 50000.0}
SIZES = {
    "num_hidden_layers": 4,
    "first_k_dense_replace": 0,
    "vocab_size": 8192,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "n_routed_experts": 64,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.827,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 262144,
    "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    "initializer_range": 0.01,
    "eos_token_id": None,
}  # the widths are DeepSeek-V3's defaults


def k25_config(sizes: dict[str, Any]) -> KimiK25Config:
    """Gives a config with the smallest vision tower, since the slice is a decoder and the peer has no tower."""
    vision = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 0}
    return KimiK25Config(
        text_config=sizes | {"quantization_config": Int4().settings()}, vision_config=vision, tie_word_embeddings=False
    )


def _build(sizes: dict[str, Any]) -> KimiK25ForConditionalGeneration:
    with device():
        model = KimiK25ForConditionalGeneration._from_config(k25_config(sizes), dtype=torch.bfloat16).eval()
    for name, tensor in model.state_dict().items():
        if name.endswith("_packed"):
            tensor.view(torch.uint8).random_(0, 256)
        elif name.endswith("_scale"):
            tensor.uniform_(0.0005, 0.0015)
        elif "embed_tokens" in name:
            tensor.normal_()
    return model


def _stock_twin(model: KimiK25ForConditionalGeneration, sizes: dict[str, Any]) -> DeepseekV3ForCausalLM:
    """Builds the decoder and head that transformers' own K2.5 runs, with the experts expanded as it expands them."""
    with device():
        twin = DeepseekV3ForCausalLM._from_config(DeepseekV3Config(**sizes), dtype=torch.bfloat16).eval()
    twin.lm_head.load_state_dict(model.lm_head.state_dict())
    decoder = model.get_decoder()
    ours = decoder.state_dict()
    for name, tensor in twin.model.state_dict().items():
        path, _, leaf = name.rpartition(".")
        if isinstance(experts := decoder.get_submodule(path), Experts):
            matrix = leaf.removesuffix("_proj")
            for weight, entry in zip(tensor, experts.writable_entries(), strict=True):
                held = experts.spec.tensors(matrix, entry)
                weight.copy_(experts.spec.format_of(matrix).expand(held, weight.shape[1], weight.dtype))
        else:
            tensor.copy_(ours[name])
    return twin


def _generate(model, prompt: Tensor, static: bool) -> tuple[float, float, Tensor, Tensor]:
    """Gives milliseconds a token, the peak GB of the weights and a whole completion, and its tokens and logits."""
    torch.compiler.reset()
    gc.collect()
    backend().reset_peak_memory_stats()
    others = backend().memory_allocated() - sum(x.nbytes for x in model.state_dict().values())
    stopwatch, options = _Stopwatch(), {"cache_implementation": "static"} if static else {}
    if static and device().type == "cuda":
        options["compile_config"] = CompileConfig(fullgraph=True)
    tokens = model.generate(prompt, max_new_tokens=_NEW_TOKENS, logits_processor=[stopwatch], **options)
    peak = (backend().max_memory_allocated() - others) / 1e9
    return median_gap(stopwatch.marks[_WARM_UP:]), peak, tokens[0], torch.stack(stopwatch.logits)[:, 0]


def _step_bytes(model: KimiK25ForConditionalGeneration, context: int) -> float:
    config = model.config.text_config
    share = config.num_experts_per_tok / config.n_routed_experts
    weights = model.get_decoder().layers.state_dict() | model.lm_head.state_dict()
    cache = 2 * context * config.num_hidden_layers * (config.kv_lora_rank + config.qk_rope_head_dim)
    return cache + sum(x.nbytes * (share if ".experts." in name else 1) for name, x in weights.items())


def measure(ceilings: Ceilings, sizes: dict[str, Any] = SIZES, context: int = 8192) -> Iterator[Row]:
    model = _build(sizes)
    prompt = torch.randint(sizes["vocab_size"], (1, context), device=device())
    time, peak, tokens, logits = _generate(model, prompt, static=True)

    # The peer gets the better of its two ways for each figure.
    twin = _stock_twin(model, sizes)
    peers = {way: _generate(twin, prompt, static=way == "static")[:2] for way in ("dynamic", "static")}
    peer_time, peer_peak = map(min, zip(*peers.values(), strict=True))
    peer_logits = twin(tokens[None, :-1], use_cache=False, logits_to_keep=len(logits)).logits[0].float()
    del twin

    peer, floor = "transformers in bfloat16", ceilings.floor(_step_bytes(model, context))
    row = Row("K2.5 in INT4: decode, batch 1, 8K context", time, floor=floor, peer=peer, peer_value=peer_time)
    row.limit, row.target = peer_time / 2, "half the peer's"
    row.details = {"the peer's ms and GB": peers, "error against the peer": median_error(logits, peer_logits)}
    yield _check(row, model, tokens[:-1], logits)
    limit = {"limit": 0.4 * peer_peak, "target": "40% of the peer's"}
    yield Row("K2.5 in INT4: peak memory", peak, "GB", peer=peer, peer_value=peer_peak, **limit)
