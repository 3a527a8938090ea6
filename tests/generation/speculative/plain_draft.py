"""Random drafts in the published layouts, and their arithmetic from the equations: uncached, a token at a time."""

import json
import math

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

HIDDEN, VOCABULARY, RANK, HEADS = 96, 320, 8, 4
_SHARED = {"vocab_size": VOCABULARY, "hidden_size": HIDDEN, "intermediate_size": 64, "num_hidden_layers": 2}
_SHARED |= {"num_attention_heads": HEADS, "rms_norm_eps": 1e-5, "max_position_embeddings": 1024}
_HEAD = {"markov_rank": RANK, "markov_head_type": "vanilla", "enable_confidence_head": True}
_YARN = {"rope_type": "yarn", "original_max_position_embeddings": 256, "factor": 4.0}
SETTINGS = {
    "mla": {
        **_SHARED,
        **_HEAD,
        "model_type": "k3_dspark",
        "architectures": ["K3DSparkModel"],
        "draft_vocab_size": VOCABULARY,
        "q_lora_rank": 24,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 8,
        "qk_rope_head_dim": 16,
        "v_head_dim": 12,
        "mla_use_nope": False,
        "mla_use_output_gate": False,
        "mask_token_id": 317,
        "target_layer_ids": [0, 2, 3],
        "num_target_layers": 3,
        "target_hidden_size": HIDDEN,
        "target_num_hidden_layers": 4,
        "rope_parameters": _YARN | {"rope_theta": 500.0, "beta_fast": 32, "mscale": 0.7, "mscale_all_dim": 1.3},
    },
    "gqa": {
        **_SHARED,
        "model_type": "qwen3",
        "architectures": ["DSparkDraftModel"],
        "num_key_value_heads": 2,
        "head_dim": 16,
        "block_size": 7,
        "num_target_layers": 4,
        "rope_theta": 100.0,
        "rope_scaling": _YARN,
        "dflash_config": _HEAD | {"target_layer_ids": [3, 0, 1], "mask_token_id": 304},
    },
}
NAMES = {"mla": ("context_proj", "context_norm", "final_norm"), "gqa": ("fc", "hidden_norm", "norm")}
_ATTENTION = {
    "mla": {"q_a_proj": (24, HIDDEN), "q_a_layernorm": (24,), "q_b_proj": (96, 24), "o_proj": (HIDDEN, 48)}
    | {"kv_a_proj_with_mqa": (48, HIDDEN), "kv_a_layernorm": (32,), "kv_b_proj": (80, 32)},
    "gqa": {"q_proj": (64, HIDDEN), "k_proj": (32, HIDDEN), "v_proj": (32, HIDDEN), "o_proj": (HIDDEN, 64)}
    | {"q_norm": (16,), "k_norm": (16,)},
}


class PlainDraft:
    def __init__(self, kind, own_head=False, outputs=VOCABULARY, **changes):
        self.kind, self.settings = kind, SETTINGS[kind] | changes
        self.flat = self.settings | self.settings.get("dflash_config", {})
        layer = {f"self_attn.{name}": shape for name, shape in _ATTENTION[kind].items()}
        layer |= {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,), "mlp.down_proj": (HIDDEN, 64)}
        layer |= {"mlp.gate_proj": (64, HIDDEN), "mlp.up_proj": (64, HIDDEN)}
        shapes = {f"layers.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
        shapes |= dict(zip(NAMES[kind], [(HIDDEN, 3 * HIDDEN), (HIDDEN,), (HIDDEN,)], strict=True))
        shapes |= {"markov_head.markov_w1": (VOCABULARY, RANK), "markov_head.markov_w2": (outputs, RANK)}
        shapes |= {"embed_tokens": (VOCABULARY, HIDDEN), "confidence_head.proj": (1, HIDDEN + RANK)}
        shapes |= {"lm_head": (outputs, HIDDEN)} if own_head else {}

        generator = torch.Generator().manual_seed(1)
        self.tensors = {"confidence_head.proj.bias": torch.zeros(1)}
        for name, shape in shapes.items():
            mean, std = (1.0, 0.2) if len(shape) == 1 else (0.0, 1.0 if "w1" in name else shape[1] ** -0.5)
            self.tensors[f"{name}.weight"] = torch.empty(shape).normal_(mean, std, generator=generator)
        for index in range(3 if self.flat.get("fc_norm") else 0):
            self.tensors[f"fc_norm.{index}.weight"] = torch.empty(HIDDEN).normal_(1.0, 0.2, generator=generator)
        self.target_ids = torch.randperm(VOCABULARY, generator=generator)[:outputs].sort().values
        if outputs < VOCABULARY:
            self.tensors["d2t"] = self.target_ids - torch.arange(outputs)

    def save(self, folder):
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.settings))
        save_file(self.tensors, folder / "model.safetensors")
        return folder

    def linear(self, name, x):
        return self.tensors[f"{name}.weight"].double() @ x

    def norm(self, name, x):
        return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * self.tensors[f"{name}.weight"]

    def yarn(self):
        """The frequencies, the factor on cos and sin, and that on the softmax scale."""
        rope = self.settings.get("rope_parameters") or _YARN | {"rope_theta": self.settings["rope_theta"]}
        theta, factor = rope["rope_theta"], rope["factor"]
        fast, slow = (8 * math.log(256 / (2 * math.pi * turns), theta) for turns in (32, 1))
        low, high = max(math.floor(fast), 0), min(math.ceil(slow), 15)
        pair = torch.arange(8, dtype=torch.float64)
        stretched = ((pair - low) / (high - low)).clamp(0, 1)
        rotary, everywhere = (
            1 + 0.1 * x * math.log(factor) for x in (rope.get("mscale", 1), rope.get("mscale_all_dim", 0))
        )
        frequencies = theta ** (-pair / 8) * (1 - stretched + stretched / factor)
        return frequencies, rotary / everywhere * rope.get("attn_factor", 1), everywhere**2

    def rotate(self, x, position):
        frequencies, gain, _ = self.yarn()
        first = torch.arange(8) * (2 if self.kind == "mla" else 1)
        second = first + (1 if self.kind == "mla" else 8)
        turned = torch.complex(x[..., first], x[..., second]) * gain * torch.exp(1j * position * frequencies)
        return torch.cat([turned.real, turned.imag], -1)  # queries and keys are reordered alike

    def query(self, at, x, position):
        if self.kind == "gqa":
            return self.rotate(self.norm(f"{at}.q_norm", self.linear(f"{at}.q_proj", x).view(HEADS, -1)), position)
        q = self.linear(f"{at}.q_b_proj", self.norm(f"{at}.q_a_layernorm", self.linear(f"{at}.q_a_proj", x)))
        q = q.view(HEADS, -1)
        return torch.cat([q[:, :8], self.rotate(q[:, 8:], position)], -1)

    def key_and_value(self, at, x, position):
        if self.kind == "gqa":
            k, v = (self.linear(f"{at}.{name}_proj", x).view(2, -1)[[0, 0, 1, 1]] for name in "kv")
            return self.rotate(self.norm(f"{at}.k_norm", k), position), v
        latent, shared = self.linear(f"{at}.kv_a_proj_with_mqa", x).split([32, 16])
        expanded = self.linear(f"{at}.kv_b_proj", self.norm(f"{at}.kv_a_layernorm", latent)).view(HEADS, -1)
        return torch.cat([expanded[:, :8], self.rotate(shared, position).expand(HEADS, -1)], -1), expanded[:, 8:]

    def hidden(self, target_states, embeds):
        """[context, 3 * hidden] and [block, hidden] to [block, hidden]."""
        project, context_norm, final_norm = NAMES[self.kind]
        if self.flat.get("fc_norm"):
            parts = enumerate(target_states.chunk(3, -1))
            target_states = torch.cat([self.norm(f"fc_norm.{index}", x) for index, x in parts], -1)
        context = [self.norm(context_norm, self.linear(project, x)) for x in target_states.double()]
        block = list(embeds.double())
        for layer, kind in zip(("layers.0", "layers.1"), self.flat.get("layer_types", [None] * 2), strict=True):
            window = self.flat["sliding_window"] if kind == "sliding_attention" else None
            causal = self.flat.get("is_causal", self.flat.get("causal", bool(window)))
            at, normed = f"{layer}.self_attn", [self.norm(f"{layer}.input_layernorm", x) for x in block]
            entries = [self.key_and_value(at, x, position) for position, x in enumerate(context + normed)]
            for row, x in enumerate(normed):
                q = self.query(at, x, len(context) + row)
                seen = entries[: len(context) + row + 1] if causal else entries
                seen = seen[max(0, len(context) + row + 1 - window) :] if window else seen
                keys, values = map(torch.stack, zip(*seen, strict=True))
                shares = ((keys * q).sum(-1, keepdim=True) * q.shape[-1] ** -0.5 * self.yarn()[2]).softmax(0)
                x = block[row] + self.linear(f"{at}.o_proj", (shares * values).sum(0).flatten())
                y = self.norm(f"{layer}.post_attention_layernorm", x)
                inner = F.silu(self.linear(f"{layer}.mlp.gate_proj", y)) * self.linear(f"{layer}.mlp.up_proj", y)
                block[row] = x + self.linear(f"{layer}.mlp.down_proj", inner)
        return self.norm(final_norm, torch.stack(block))

    def guesses(self, target, ids):
        """The greedy block after `ids`, whose last token the target has not read."""
        stream = self.flat.get("aux_hidden_stream", "prefix" if self.kind == "mla" else "attn_res")
        kind = {"prefix": "raw", "attn_res": "materialized"}[stream]
        states = target(ids[None, :-1], output_hidden_states=True, hidden_states_kind=kind).hidden_states
        states = torch.cat([states[layer + 1][0] for layer in sorted(self.flat["target_layer_ids"])], -1)
        tokens = [int(ids[-1])]
        embeds = target.get_input_embeddings().weight[tokens + [self.flat["mask_token_id"]] * 6]
        head = self.tensors.get("lm_head.weight", target.get_output_embeddings().weight[self.target_ids]).double()
        for row in self.hidden(states, embeds)[0 if self.flat.get("sample_from_anchor", True) else 1 :]:
            bias = self.linear(
                "markov_head.markov_w2", self.tensors["markov_head.markov_w1.weight"][tokens[-1]].double()
            )
            tokens.append(int(self.target_ids[(head @ row + bias).argmax()]))
        return tokens[1:]
