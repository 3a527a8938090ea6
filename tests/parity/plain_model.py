"""K3's language model written as its equations: one token at a time, in float64, with nothing from kimi_hf."""

import torch
import torch.nn.functional as F

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)


class PlainModel:
    """`config` is config.json's text section, and `tensors` are a checkpoint's."""

    def __init__(self, config, tensors):
        self.config, self.memory = config, {}
        self.tensors = {name.removeprefix("language_model.").removeprefix("model."): x for name, x in tensors.items()}

    def weight(self, name):
        if f"{name}.weight" in self.tensors:
            return self.tensors[f"{name}.weight"].double()
        packed, scales = self.tensors[f"{name}.weight_packed"].long(), self.tensors[f"{name}.weight_scale"].double()
        return E2M1[torch.stack([packed % 16, packed // 16], -1).flatten(1)] * (2 ** (scales - 127)).repeat_interleave(
            32, 1
        )

    def linear(self, name, x):
        return self.weight(name) @ x

    def rms(self, name, x, eps=None):
        return self.weight(name) * x / (x.square().mean(-1, keepdim=True) + (eps or self.config["rms_norm_eps"])).sqrt()

    def mix(self, name, bank, stream):
        if self.config["attn_res_block_size"] is None:
            return stream
        sources = torch.stack([*bank, stream])
        return (self.rms(f"{name}_norm", sources) @ self.weight(f"{name}_proj")[0]).softmax(0) @ sources

    def mlp(self, x, gate, up, down):
        g, u = self.linear(gate, x), self.linear(up, x)
        if self.config["hidden_act"] != "situ":
            return self.linear(down, getattr(F, self.config["hidden_act"])(g) * u)
        b, cap = self.config["activation_situ_beta"], self.config["activation_situ_linear_beta"]
        return self.linear(down, b * (g / b).tanh() * g.sigmoid() * (u if cap is None else cap * (u / cap).tanh()))

    def moe(self, p, x):
        c, logits = self.config, self.linear(f"{p}.gate", x)
        scores = logits.softmax(0) if c["moe_router_activation_func"] == "softmax" else logits.sigmoid()
        groups = (scores + self.tensors[f"{p}.gate.e_score_correction_bias"]).view(c["num_expert_group"], -1)
        groups[groups.topk(2).values.sum(1).argsort(descending=True)[c["topk_group"] :]] = -torch.inf
        chosen = groups.flatten().topk(c["num_experts_per_token"]).indices.tolist()
        weights = scores[chosen] / (scores[chosen].sum() if c["moe_renormalize"] and len(chosen) > 1 else 1)
        latent = self.linear(f"{p}.routed_expert_down_proj", x) if c["routed_expert_hidden_size"] else x
        outputs = [self.mlp(latent, *(f"{p}.experts.{e}.w{i}" for i in (1, 3, 2))) for e in chosen]
        out = c["routed_scaling_factor"] * weights @ torch.stack(outputs)
        if c["routed_expert_hidden_size"]:
            out = self.rms(f"{p}.routed_expert_norm", out) if c["latent_moe_use_norm"] else out
            out = self.linear(f"{p}.routed_expert_up_proj", out)
        if c["num_shared_experts"]:
            out = out + self.mlp(x, *(f"{p}.shared_experts.{part}_proj" for part in ("gate", "up", "down")))
        return out

    def kda(self, p, x):
        c = self.config["linear_attn_config"]
        heads, dim = c["num_heads"], c["head_dim"]

        def convolved(name):
            history = self.memory.setdefault(
                (p, name), [torch.zeros(heads * dim).double()] * c["short_conv_kernel_size"]
            )
            history[:] = [*history[1:], self.linear(f"{p}.{name}_proj", x)]
            return F.silu((torch.stack(history, 1) * self.weight(f"{p}.{name}_conv1d")[:, 0]).sum(1)).view(heads, dim)

        q, k, v = map(convolved, "qkv")
        q, k = (y / (y.square().sum(1, keepdim=True) + 1e-6).sqrt() for y in (q, k))
        z = (self.linear(f"{p}.f_b_proj", self.linear(f"{p}.f_a_proj", x)) + self.tensors[f"{p}.dt_bias"]).view(
            heads, dim
        )
        a, bound = self.tensors[f"{p}.A_log"][:heads, None].double().exp(), c["gate_lower_bound"]
        g = -a * F.softplus(z) if bound is None else bound * (a * z).sigmoid()
        state = g.exp()[:, :, None] * self.memory.get(p, torch.zeros(heads, dim, dim))
        beta = self.linear(f"{p}.b_proj", x).sigmoid()
        self.memory[p] = state = state + torch.einsum("h,hk,hv->hkv", beta, k, v - torch.einsum("hkv,hk->hv", state, k))
        out = self.rms(f"{p}.o_norm", torch.einsum("hkv,hk->hv", state, q * dim**-0.5)).flatten()
        if c["use_full_rank_gate"]:
            return self.linear(f"{p}.o_proj", out * self.linear(f"{p}.g_proj", x).sigmoid())
        return self.linear(f"{p}.o_proj", out * self.linear(f"{p}.g_b_proj", self.linear(f"{p}.g_a_proj", x)).sigmoid())

    def mla(self, p, x):
        c = self.config
        heads, rank, nope = c["num_attention_heads"], c["kv_lora_rank"], c["qk_nope_head_dim"]
        if c["q_lora_rank"]:
            q = self.linear(f"{p}.q_b_proj", self.rms(f"{p}.q_a_layernorm", self.linear(f"{p}.q_a_proj", x), 1e-6))
        else:
            q = self.linear(f"{p}.q_proj", x)
        both = self.linear(f"{p}.kv_a_proj_with_mqa", x)
        kv = self.linear(f"{p}.kv_b_proj", self.rms(f"{p}.kv_a_layernorm", both[:rank], 1e-6)).view(heads, -1)
        self.memory.setdefault(p, []).append(
            (torch.cat([kv[:, :nope], both[rank:].expand(heads, -1)], 1), kv[:, nope:])
        )
        keys, values = map(torch.stack, zip(*self.memory[p], strict=True))
        shares = (torch.einsum("thd,hd->th", keys, q.view(heads, -1)) * keys.shape[-1] ** -0.5).softmax(0)
        out = torch.einsum("th,thd->hd", shares, values).flatten()
        return self.linear(
            f"{p}.o_proj", out * self.linear(f"{p}.g_proj", x).sigmoid() if c["mla_use_output_gate"] else out
        )

    def step(self, token):
        c, bank, stream = self.config, [], self.weight("embed_tokens")[token]
        for i in range(c["num_hidden_layers"]):
            p = f"layers.{i}"
            x = self.rms(f"{p}.input_layernorm", self.mix(f"{p}.self_attention_res", bank, stream))
            if c["attn_res_block_size"] and i % c["attn_res_block_size"] == 0:
                bank, stream = [*bank, stream], 0
            attention = self.kda if i + 1 in c["linear_attn_config"]["kda_layers"] else self.mla
            stream = stream + attention(f"{p}.self_attn", x)
            x = self.rms(f"{p}.post_attention_layernorm", self.mix(f"{p}.mlp_res", bank, stream))
            if c["num_experts"] and i >= c["first_k_dense_replace"] and i % c["moe_layer_freq"] == 0:
                stream = stream + self.moe(f"{p}.block_sparse_moe", x)
            else:
                stream = stream + self.mlp(x, *(f"{p}.mlp.{part}_proj" for part in ("gate", "up", "down")))
        logits = self.linear("lm_head", self.rms("norm", self.mix("output_attn_res", bank, stream)))
        return logits * c.get("logit_scale", 1)

    def logits(self, ids):
        self.memory = {}
        return torch.stack([self.step(token) for token in ids])
