"""Tiny Kimi K2.5 and Dots3-Note settings and checkpoints. Only transformers is used, so stock processes import this."""

import json
import re
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

IMAGE, VIDEO, AUDIO = 260, 320, 262  # K2.5's video placeholder is the first id outside the vocabulary
DOTS_VIDEO = 261
WINDOW, TOP_K = 9, 12

_SHARED = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "moe_intermediate_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "rms_norm_eps": 1e-5,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "pad_token_id": 319,
    "bos_token_id": 318,
    "eos_token_id": None,
}


def k25_settings(**text_changes):
    """config.json in the release's form. The vision sizes are under the native keys, which stock transformers reads."""
    yarn = {
        "type": "yarn",
        "factor": 64.0,
        "original_max_position_embeddings": 16,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    }
    text = _SHARED | {"model_type": "kimi_k2", "num_hidden_layers": 3, "n_group": 1, "topk_group": 1}
    text |= {"routed_scaling_factor": 2.827, "rope_theta": 50000.0, "rope_scaling": yarn}
    text |= {"max_position_embeddings": 1024, "num_nextn_predict_layers": 0}
    vision = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2}
    return {
        "model_type": "kimi_k25",
        "architectures": ["KimiK25ForConditionalGeneration"],
        "text_config": text | text_changes,
        "vision_config": vision | {"pos_emb_height": 5, "pos_emb_width": 5},
        "projection_hidden_size": 32,
        "image_token_id": IMAGE,
        "video_token_id": VIDEO,
        "tie_word_embeddings": False,
        "pad_token_id": 319,
    }


def dots_settings(**text_changes):
    """config.json in the release's form, with the text keys at the top. Layers 0 and 1 are sparse; 2 and 3 slide."""
    sliding = {"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 64, "kv_lora_rank": 64}
    sliding |= {"head_dim": 32, "qk_nope_head_dim": 24, "v_head_dim": 16}
    vision = {"embed_dim": 32, "intermediate_size": 64, "moe_intermediate_size": 32, "num_hidden_layers": 2}
    vision |= {"num_heads": 2, "pyramid_num_routed": [-1, 4], "adapter_in_dim": 32, "adapter_out_dim": 64}
    whisper = {"d_model": 32, "encoder_attention_heads": 2, "encoder_layers": 1, "encoder_ffn_dim": 64}
    audio = {"whisper_config": whisper, "downsample_hidden_size": 2}
    return {
        "model_type": "dots3_note",
        "architectures": ["Dots3NoteForCausalLM"],
        **_SHARED,
        "num_hidden_layers": 4,
        "sliding_window_size": WINDOW,
        "moe_shared_expert_intermediate_size": 64,
        "index_topk": TOP_K,
        "index_n_heads": 32,
        "index_head_dim": 16,
        "rope_theta": 8e7,
        "swa_rope_theta": 5e4,
        **{f"swa_{key}": value for key, value in sliding.items()},
        "vision_config": vision,
        "audio_config": audio | {"whisper_adapter_in_dim": 32, "whisper_adapter_out_dim": 64},
        "image_token_id": IMAGE,
        "video_token_id": DOTS_VIDEO,
        "audio_token_id": AUDIO,
        **text_changes,
    }


def _write(native_class, settings, folder, rename):
    """Random weights, large enough that each part matters, under the names that `rename` makes of the native ones."""
    with torch.device("meta"):
        model = native_class(native_class.config_class(**json.loads(json.dumps(settings))))
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, like in model.state_dict().items():
        inputs = like[0].numel() if like.dim() == 4 else like.shape[-1]
        gain = like.dim() == 1 and name.endswith("weight")
        std = 0.2 if like.dim() == 1 else 1.0 if "embed_tokens" in name else inputs**-0.5
        tensors[name] = torch.randn(like.shape, generator=generator) * std + gain
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    save_file({name: x.clone() for name, x in rename(tensors)}, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


def _renamed(name, rules):
    for old, new in rules:
        name = re.sub(old, new, name)
    return name


def _by_expert(tensors):
    for name, tensor in tensors.items():
        prefix, _, leaf = name.rpartition(".")
        if not prefix.endswith(".experts"):
            yield name, tensor
            continue
        parts = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else ("down_proj",)
        for expert, matrices in enumerate(tensor):
            for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True):
                yield f"{prefix}.{expert}.{part}.weight", matrix


_K25_NAMES = [
    (r"^model\.language_model\.", "language_model.model."),
    (r"^lm_head\.", "language_model.lm_head."),
    (r"^model\.", ""),
    (r"^vision_tower\.layers\.", "vision_tower.encoder.blocks."),
    (r"^vision_tower\.final", "vision_tower.encoder.final"),
    (r"\.(norm|fc)([12])\.", lambda match: f".{match[1]}{int(match[2]) - 1}."),
    (r"\.attn\.proj\.", ".wo."),
    (r"\.attn\.q_proj\.", ".wqkv."),
    (r"\.position_embeddings$", ".weight"),
    (r"\.in_proj\.", ".proj.0."),
    (r"\.out_proj\.", ".proj.2."),
]
_DOTS_NAMES = [
    (r"^model\.language_model\.", "model."),
    (r"^model\.vision_tower\.norm\.", "vision_encoder.post_trunk_norm."),
    (r"^model\.vision_tower\.merger\.", "vision_encoder.adapter."),
    (r"^model\.vision_tower\.", "vision_encoder."),
    (r"\.norm([12])\.", r".norm_\1."),
    *[(rf"^(vision_encoder.*)\.{old}_proj\.", rf"\1.fc{n}.") for old, n in (("gate", 1), ("down", 2), ("up", 3))],
    (r"^(vision_encoder.*)\.gate\.weight", r"\1.gate_weight"),
    (r"^(vision_encoder.*)\.e_score_correction_bias", r"\1.router_bias"),
    *[
        (rf"^model\.audio_tower\.adapter\.{old}\.", f"audio_encoder.audio_adapter.proj.{n}.")
        for old, n in (("norm", 0), ("fc1", 1), ("fc2", 3))
    ],
    (r"^model\.audio_tower\.(conv_stem\.)?", "audio_encoder.dots_encoder.speech_encoder."),
    (r"\.convs\.(\d)\.", lambda match: f".conv2d{int(match[1]) + 1}."),
    *[
        (rf"^(audio_encoder.*)\.{old}\.", rf"\1.{new}.")
        for old, new in {
            "o_proj": "out_proj",
            "input_layernorm": "self_attn_layer_norm",
            "post_attention_layernorm": "final_layer_norm",
            r"mlp\.gate_up_proj": "fc1",
            r"mlp\.down_proj": "fc2",
        }.items()
    ],
]


def write_k25(folder, **text_changes):
    """A float32 checkpoint with the release's tensor names."""

    def rename(tensors):
        for name in [name for name in tensors if ".attn.q_proj." in name]:
            tensors[name] = torch.cat([tensors.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"])
        return ((_renamed(name, _K25_NAMES), tensor) for name, tensor in _by_expert(tensors))

    return _write(transformers.Kimi_K25ForConditionalGeneration, k25_settings(**text_changes), folder, rename)


def write_dots(folder, **text_changes):
    """A float32 checkpoint with the release's tensor names, towers included."""

    def rename(tensors):
        return ((_renamed(name, _DOTS_NAMES), tensor) for name, tensor in _by_expert(tensors))

    return _write(transformers.Dots3NoteForConditionalGeneration, dots_settings(**text_changes), folder, rename)


WRITERS = {"k25": write_k25, "dots": write_dots}


def media_inputs(family):
    """One prompt with two images and a clip, and for Dots3-Note a sound."""
    generator = torch.Generator().manual_seed(1)
    images, clip = torch.tensor([[1, 4, 6], [1, 2, 2]]), torch.tensor([[3, 2, 4]])
    patch = (3, 14, 14) if family == "k25" else (3 * 14 * 14,)
    ids = [5, *[IMAGE] * 6, 17, IMAGE, 3, *([VIDEO] * 2 if family == "k25" else [DOTS_VIDEO] * 6), 40, 41]
    inputs = {"pixel_values": torch.randn(28, *patch, generator=generator), "image_grid_thw": images}
    inputs |= {"pixel_values_videos": torch.randn(24, *patch, generator=generator), "video_grid_thw": clip}
    if family == "dots":
        ids += [AUDIO] * 3 + [9]
        inputs["input_features"] = torch.randn(1, 128, 32, generator=generator)
        inputs["chunk_sample_lengths"] = torch.tensor([3 * 1280])
    return {"input_ids": torch.tensor([ids]), **inputs}
