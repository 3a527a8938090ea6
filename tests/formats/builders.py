"""Quantises tiny float checkpoints as other tools do. Nothing of kimi_hf's formats is used, so it can judge them."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

DESCRIPTION = "quant_model_description.json"
INDEX = "quant_model_weights.safetensors.index.json"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def read_weights(folder):
    return {name: x.clone() for file in Path(folder).glob("*.safetensors") for name, x in load_file(file).items()}


def write_weights(folder, tensors, stem="model", shards=2):
    """In place of whatever weights the folder has."""
    for file in Path(folder).glob("*.safetensors*"):
        file.unlink()
    files = [f"{stem}-{shard + 1:05}-of-{shards:05}.safetensors" for shard in range(shards)]
    places = {name: files[index % shards] for index, name in enumerate(tensors)}
    for file in files:
        held = {
            name: x.clone(memory_format=torch.contiguous_format) for name, x in tensors.items() if places[name] == file
        }
        save_file(held, Path(folder, file))
    Path(folder, f"{stem}.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


def edit_json(path, change):
    change(contents := json.loads(Path(path).read_text()))
    Path(path).write_text(json.dumps(contents))


# Each scheme takes a matrix's name and weight, and gives its tensors on disk and the weight that they stand for.


def _integers(weight, highest, group=None, dtype=torch.float32):
    groups = weight.unflatten(1, (-1, group or weight.shape[1]))
    scales = (groups.abs().amax(2, keepdim=True) / (highest + 0.5)).to(dtype)
    codes = (groups / scales).round().clamp(-highest - 1, highest)
    return codes.flatten(1).to(torch.int8), scales.squeeze(2), (codes * scales.float()).flatten(1)


def _w8a8_dynamic(name, weight, group=None):
    codes, scales, values = _integers(weight, 127, group)
    return {"weight": codes, "weight_scale": scales, "weight_offset": torch.zeros_like(scales)}, values


def _w4a8(name, weight, group=None, packed=True):
    codes, scales, values = _integers(weight, 7, group)
    tensors = {"weight": codes, "weight_scale": scales}
    if group:
        first = scales.amax(1, keepdim=True)
        second = {"weight_scale_second": scales / first, "weight_offset_second": torch.ones_like(scales).long()}
        tensors |= {"weight_scale": first} | second
        values = codes * (first * second["weight_scale_second"]).repeat_interleave(group, 1)
    tensors["weight_offset"] = torch.zeros(len(weight), 1)
    if packed:
        nibbles = codes.view(torch.uint8) % 16
        tensors["weight"] = (nibbles[::2] + 16 * nibbles[1::2]).view(torch.int8)
        tensors["scale_bias"] = 8 * values.unflatten(1, (16 if re.search("w2|down|o_proj", name) else 1, -1)).sum(2)
    return tensors, values


def _w8a8_static(name, weight, as_int64=False, mix=False):
    dynamic, values = _w8a8_dynamic(name, weight)
    scale, offset = torch.tensor([0.03 + len(name) / 1000]), torch.tensor([-3.0])
    products = dynamic["weight_scale"].flatten() * scale
    tensors = {
        "weight": dynamic["weight"],
        "input_scale": scale,
        "input_offset": offset,
        "deq_scale": products.view(torch.int32).long() if as_int64 else products,
        "quant_bias": (-offset * dynamic["weight"].sum(1)).int(),
    }
    return tensors | (dynamic if mix else {}), values


def _exponents(weight, largest):
    exponents = (weight.unflatten(1, (-1, 32)).abs().amax(2) / largest).log2().ceil()
    return (exponents + 127).to(torch.uint8), exponents.exp2().repeat_interleave(32, 1)


def _mxfp4(name, weight, leaf="weight"):
    stored, scales = _exponents(weight, 6)
    magnitudes = ((weight / scales).abs()[..., None] - E2M1).abs().argmin(2)
    codes = (magnitudes + 8 * (weight < 0)).to(torch.uint8)
    tensors = {leaf: codes[:, ::2] + 16 * codes[:, 1::2], "weight_scale": stored}
    return tensors, E2M1[magnitudes] * weight.sign() * scales


def _mxfp8(name, weight):
    stored, scales = _exponents(weight, 448)
    codes = (weight / scales).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": stored}, codes.float() * scales


def _int4(name, weight, dtype):
    codes, scales, values = _integers(weight, 7, 32, dtype)
    words = ((codes.long() + 8).unflatten(1, (-1, 8)) << 4 * torch.arange(8)).sum(2).to(torch.int32)
    shape = torch.tensor(weight.shape, dtype=torch.int32)
    return {"weight_packed": words, "weight_scale": scales, "weight_shape": shape}, values


def _fp8(name, weight, block=32):
    scales = F.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0] / 448
    spread = scales.repeat_interleave(block, 0).repeat_interleave(block, 1)[: len(weight), : weight.shape[1]]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * spread


def _compressed(name, **weights):
    scheme = {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": True} | weights
    return {"quant_method": "compressed-tensors", "format": name, "config_groups": {"group_0": {"weights": scheme}}}


_TEXT = r"^(language_model\.)?model\.layers\.\d+\."
EXPERTS = _TEXT + r".*\.experts\."
_SHARED = _TEXT + r".*\.shared_experts\."
_MLP = _TEXT + r"(mlp\.(shared_experts\.)?\w+_proj|.*routed_expert_(up|down)_proj)"
_INTO_ATTENTION = _TEXT + r"self_attn\.([qkv]_proj|q_[ab]_proj|kv_a_proj)"
_ATTENTION = _TEXT + r"self_attn\.(q_[ab]_proj|kv_a_proj|o_proj)"
_W4A8, _W8A8 = ("W4A8_DYNAMIC", _w4a8), ("W8A8_DYNAMIC", _w8a8_dynamic)
_V1 = {"version": "1.0.0", "group_size": 0}

# The settings, and rules of (pattern, tag, scheme), of which the first that fits a matrix applies.
RECIPES = {
    "float": (_V1, []),
    # As published for K3, and for K2.5.
    "w4a8": (_V1, [(EXPERTS, *_W4A8), (_SHARED, *_W4A8), (_MLP, *_W8A8), (_INTO_ATTENTION, *_W8A8)]),
    "w4a8_static": (_V1, [(EXPERTS, *_W4A8), (_MLP, *_W8A8), (_ATTENTION, "W8A8", _w8a8_static)]),
    "w4a8_mxfp": (
        _V1 | {"group_size": 32},
        [(pattern, "W4A8_MXFP", _mxfp4) for pattern in (EXPERTS, _SHARED)]
        + [(pattern, "W8A8_MXFP8", _mxfp8) for pattern in (_MLP, _INTO_ATTENTION)],
    ),
    "w4a8_two_level": (_V1 | {"group_size": 16}, [(EXPERTS, "W4A8_DYNAMIC", partial(_w4a8, group=16)), (_MLP, *_W8A8)]),
    "w4a8_unpacked": (
        {"group_size": 16},
        [(f"{EXPERTS}|{_SHARED}", "W4A8_DYNAMIC", partial(_w4a8, group=16, packed=False))],
    ),
    # Every other tag, and different ones from layer to layer and within an expert. The third layer's are floats.
    "mixed": (
        _V1,
        [
            (r"layers\.1\..*\.experts\.\d+\.(w2|down)", "W8A8_MXFP8", _mxfp8),
            (r"layers\.1\..*\.experts\.", "W8A8", partial(_w8a8_static, as_int64=True)),
            (r"layers\.3\..*\.experts\.", "W4A4_MXFP4", _mxfp4),
            (_SHARED, "W8A8_MIX", partial(_w8a8_static, mix=True)),
            (_TEXT + r"self_attn\.(kv_b|[bg]|f_a)_proj", "W8A8_DYNAMIC", partial(_w8a8_dynamic, group=16)),
            (r"vision_tower.*mlp\.fc", *_W8A8),
            (r"lm_head", *_W8A8),
        ],
    ),
    "mxfp4": (
        _compressed("mxfp4-pack-quantized", type="float"),
        [(EXPERTS, "", partial(_mxfp4, leaf="weight_packed"))],
    ),
    "int4": (_compressed("pack-quantized", type="int"), [(EXPERTS, "", partial(_int4, dtype=torch.bfloat16))]),
    "int4_fp16": (_compressed("pack-quantized", type="int"), [(EXPERTS, "", partial(_int4, dtype=torch.float16))]),
    # Blocks of 32 leave some of a tiny model's partial.
    "fp8": (
        {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [32, 32]},
        [(_TEXT + r"(self_attn\..*(proj|mqa|wq_b|wk)|mlp\..*_proj|.*\.experts\..*)$", "", _fp8)],
    ),
}


_EIGHT_BITS = f"{_SHARED}|{_MLP}|{_INTO_ATTENTION}|indexer.wq_b"
K31_RECIPES = {
    "eco": (_V1, [(EXPERTS, *_W4A8), (_EIGHT_BITS, *_W8A8)]),
    "eco_mxfp": (_V1 | {"group_size": 32}, [(EXPERTS, "W4A8_MXFP", _mxfp4), (_EIGHT_BITS, "W8A8_MXFP8", _mxfp8)]),
}


def quantize_checkpoint(source, folder, recipe, rotation=None):
    """Writes `folder` in the recipe's format, and beside it the same model in floats, whose folder it returns.

    `rotation` is for a source that `rotate_checkpoint` has made.
    """
    (settings, rules), folder = (RECIPES | K31_RECIPES)[recipe], Path(folder)
    stored, expanded, tags = {}, {}, {}
    for key, tensor in read_weights(source).items():
        name = key.removesuffix(".weight")
        fitting = [rule for rule in rules if tensor.dim() == 2 and re.search(rule[0], name)]
        if fitting and not ("mxfp" in recipe and tensor.shape[1] % 32):
            _, tag, scheme = fitting[0]
            tensors, expanded[key] = scheme(name, tensor.float())
            stored |= {f"{name}.{leaf}": part for leaf, part in tensors.items()}
            tags |= {f"{name}.{leaf}": tag for leaf in tensors}
        else:
            stored[key], expanded[key], tags[key] = tensor, tensor, "FLOAT"

    twin, skipped = folder.with_name(f"{folder.name} expanded"), shutil.ignore_patterns("*.py", "kernel*", "*.safe*")
    for target in (folder, twin):
        shutil.copytree(source, target, ignore=skipped, dirs_exist_ok=True)
    write_weights(twin, expanded)
    if "quant_method" in settings:
        write_weights(folder, stored)
        edit_json(
            folder / "config.json",
            lambda config: config.get("text_config", config).update(quantization_config=settings),
        )
        return twin

    write_weights(folder, stored, "quant_model_weights")
    optional = {}
    if rotation is not None:
        (folder / "optional").mkdir()
        save_file({"global_rotation": rotation.contiguous()}, folder / "optional" / "quarot.safetensors")
        optional = {"quarot": {"rotation_map": {"global_rotation": "optional/quarot.safetensors"}}}
    others = {"model_quant_type": "W8A8", "metadata": {}, "optional": optional}
    (folder / DESCRIPTION).write_text(json.dumps(tags | settings | others))
    return twin


def rotate_checkpoint(source, folder):
    """QuaRot, and then smoothing, on a float K3 or K2.5. The model stays the same function. Returns the rotation."""
    tensors, generator = read_weights(source), torch.Generator().manual_seed(0)
    weights = {name.removesuffix(".weight"): x.double() for name, x in tensors.items() if name.endswith(".weight")}

    def named(prefix, pattern):
        return [name for name in weights if re.fullmatch(re.escape(prefix) + f"({pattern})", name)]

    def rotation(size):
        blocks = torch.randn(size, 32, 32, generator=generator, dtype=torch.float64)[: -(-size // 32)]
        return torch.block_diag(
            *(torch.linalg.qr(x[:rest, :rest])[0] for x, rest in zip(blocks, range(size, 0, -32), strict=True))
        )

    def read_through(norm, readers, turn):
        """The gain goes into the readers, which take turned inputs. Smoothing then gives the norm another."""
        gain = 1 if norm is None else weights[norm]
        smoothed = 1 if norm is None else 0.5 + torch.rand(len(turn), generator=generator)
        for reader in readers:
            weights[reader] = (weights[reader] * gain) @ turn / smoothed
        if norm is not None:
            weights[norm] = smoothed

    def write_through(writers, turn):
        for writer in writers:
            weights[writer][: len(turn)] = turn.T @ weights[writer][: len(turn)]

    text, ffn = "language_model.model.", r"(mlp|block_sparse_moe)\."
    stream = rotation(weights[text + "embed_tokens"].shape[1])
    read_through(None, [text + "embed_tokens"], stream)
    read_through(text + "norm", ["language_model.lm_head"], stream)
    for norm in named(text, r".*_res_norm"):
        read_through(norm, [norm.replace("_norm", "_proj")], stream)
    for norm in named(text, r"layers\.\d+\.input_layernorm"):
        layer = norm.removesuffix("input_layernorm")
        read_through(norm, named(layer, r"self_attn\.([qkvbg]_proj|[qfg]_a_proj|kv_a_proj_with_mqa)"), stream)
        readers = named(layer, ffn + r"(gate|routed_expert_down_proj|.*(gate|(?<!expert_)up)_proj)")
        read_through(layer + "post_attention_layernorm", readers, stream)
        writers = named(layer, r"self_attn\.o_proj|" + ffn + r"(routed_expert_up_proj|.*(?<!expert_)down_proj)")
        write_through(writers, stream)

        latents = [("q_a_layernorm", "q_a_proj", "q_b_proj"), ("kv_a_layernorm", "kv_a_proj_with_mqa", "kv_b_proj")]
        for inner_norm, writer, reader in [*latents, ("routed_expert_norm", r"w2", "routed_expert_up_proj")]:
            for name in named(layer, rf".*\.{inner_norm}"):
                turn = rotation(len(weights[name]))
                write_through(named(layer, rf".*\.{writer}"), turn)
                read_through(name, named(layer, rf".*\.{reader}"), turn)
                if writer == "w2":
                    write_through(named(layer, r".*\.routed_expert_down_proj"), turn)
                    read_through(None, named(layer, r".*\.w[13]"), turn)
    weights["mm_projector.rot_proj"] = stream.T

    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.py", "kernel*"))
    write_weights(folder, tensors | {f"{name}.weight": x.float() for name, x in weights.items()})
    return stream.float()
