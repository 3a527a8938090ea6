"""A draft's attention. Its queries are a block's tokens; its keys come from the target's states and from the block.

Without a mask there is one block, after all the context. With one, as in training, the mask alone says who sees what.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, yarn_apply_mscale, yarn_get_mscale

from ...layers.mla import matrix_of, product_by_head
from ...layers.norms import RMSNorm
from ...ops.operators import OperatorModule


class Rotation(NamedTuple):
    cos: Tensor  # [batch, tokens, 1, pairs], in float32
    sin: Tensor

    def turn(self, x: Tensor, adjacent: bool) -> Tensor:
        """[batch, tokens, heads, dim]. A pair is two `adjacent` channels, or one from each half."""
        a, b = x.unflatten(-1, (-1, 2)).unbind(-1) if adjacent else x.chunk(2, -1)
        turned = a * self.cos - b * self.sin, a * self.sin + b * self.cos
        return torch.stack(turned, -1 if adjacent else -2).flatten(-2).to(x.dtype)


class Rope:
    """No module, so that `.to(torch.bfloat16)` cannot round the frequencies."""

    def __init__(self, config: Any) -> None:
        settings = config.rope_parameters
        with torch.device("cpu"):
            if settings["rope_type"] == "yarn":
                self.frequencies, self.gain = ROPE_INIT_FUNCTIONS["yarn"](config)
                if "mscale" in settings and "attention_factor" not in settings:  # transformers ignores it beside a 0
                    over, under = (settings.get(key, 0) for key in ("mscale", "mscale_all_dim"))
                    self.gain = yarn_get_mscale(settings["factor"], over) / yarn_get_mscale(settings["factor"], under)
                self.gain *= settings.get("attn_factor", 1.0)
            else:
                exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32) / config.head_dim
                self.frequencies, self.gain = settings["rope_theta"] ** -exponents, 1.0

    def __call__(self, positions: Tensor) -> Rotation:
        self.frequencies = frequencies = self.frequencies.to(positions.device)
        angles = positions[..., None, None].float() * frequencies
        return Rotation(angles.cos() * self.gain, angles.sin() * self.gain)


def _masked(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    """`q` and the result are [batch, tokens, heads, dim]; `k` and `v` are [batch, heads, keys, dim]."""
    return F.scaled_dot_product_attention(q.transpose(1, 2), k, v, mask.unsqueeze(1), scale=scale).transpose(1, 2)


class DraftLatentAttention(OperatorModule):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.rank, self.shared_dim = config.kv_lora_rank, config.qk_rope_head_dim
        self.key_dim, self.value_dim = config.qk_nope_head_dim, config.v_head_dim
        self.scale = yarn_apply_mscale(config.rope_parameters, (self.key_dim + self.shared_dim) ** -0.5)
        self.causal = config._setting("causal", False)

        hidden, heads = config.hidden_size, config.num_attention_heads
        self.q_a_proj = nn.Linear(hidden, config.q_lora_rank, bias=False)
        self.q_a_layernorm = RMSNorm(config.q_lora_rank, config.rms_norm_eps)
        self.q_b_proj = nn.Linear(config.q_lora_rank, heads * (self.key_dim + self.shared_dim), bias=False)
        self.kv_a_proj_with_mqa = nn.Linear(hidden, self.rank + self.shared_dim, bias=False)
        self.kv_a_layernorm = RMSNorm(self.rank, config.rms_norm_eps)
        self.kv_b_proj = nn.Linear(self.rank, heads * (self.key_dim + self.value_dim), bias=False)
        self.o_proj = nn.Linear(heads * self.value_dim, hidden, bias=False)

    def entries(self, x: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
        """What a cache holds of these tokens: latents and shared keys, each [batch, 1, tokens, dim]."""
        latents, shared_keys = self.kv_a_proj_with_mqa(x).unsqueeze(2).split([self.rank, self.shared_dim], -1)
        return self.kv_a_layernorm(latents).transpose(1, 2), rotation.turn(shared_keys, True).transpose(1, 2)

    def forward(
        self, x: Tensor, rotation: Rotation, latents: Tensor, shared_keys: Tensor, mask: Tensor | None
    ) -> Tensor:
        q = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x))).unflatten(-1, (-1, self.key_dim + self.shared_dim))
        q, q_shared = q[..., : self.key_dim], rotation.turn(q[..., self.key_dim :], True)
        sizes = [self.key_dim, self.value_dim]
        if mask is not None:
            k, v = self.kv_b_proj(latents[:, 0]).unflatten(-1, (-1, sum(sizes))).transpose(1, 2).split(sizes, -1)
            k = torch.cat([k, shared_keys.expand(-1, k.shape[1], -1, -1)], -1)
            return self.o_proj(_masked(torch.cat([q, q_shared], -1), k, v, mask, self.scale).flatten(2))

        to_key, to_value = matrix_of(self.kv_b_proj, latents).unflatten(1, (-1, sum(sizes))).split(sizes, -1)
        q = product_by_head(q, to_key.permute(1, 2, 0))
        # Tokens that all see the same are just more heads of one token.
        queries = (q, q_shared) if self.causal else (q.flatten(1, 2), q_shared.flatten(1, 2))
        out = self.ops.mla_decode(queries[0], queries[1], latents[:, 0], shared_keys[:, 0], None, None, self.scale)
        return self.o_proj(product_by_head(out.reshape(q.shape), to_value.transpose(0, 1)).flatten(2))


class DraftGroupedAttention(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.dim, self.causal = config.head_dim, config._setting("causal", False)
        self.group = config.num_attention_heads // config.num_key_value_heads

        hidden, inner, bias = config.hidden_size, config.num_attention_heads * self.dim, config.attention_bias
        self.q_proj = nn.Linear(hidden, inner, bias=bias)
        self.k_proj = nn.Linear(hidden, inner // self.group, bias=bias)
        self.v_proj = nn.Linear(hidden, inner // self.group, bias=bias)
        self.o_proj = nn.Linear(inner, hidden, bias=bias)
        self.q_norm = RMSNorm(self.dim, config.rms_norm_eps)
        self.k_norm = RMSNorm(self.dim, config.rms_norm_eps)

    def entries(self, x: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
        """What a cache holds of these tokens: keys and values, each [batch, key heads, tokens, dim]."""
        k, v = (projection(x).unflatten(-1, (-1, self.dim)) for projection in (self.k_proj, self.v_proj))
        return rotation.turn(self.k_norm(k), False).transpose(1, 2), v.transpose(1, 2)

    def forward(self, x: Tensor, rotation: Rotation, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        q = rotation.turn(self.q_norm(self.q_proj(x).unflatten(-1, (-1, self.dim))), False)
        if mask is not None:
            k, v = (entry.repeat_interleave(self.group, 1) for entry in (k, v))
            return self.o_proj(_masked(q, k, v, mask, self.dim**-0.5).flatten(2))

        # Plain products: the scores of a block are small, and cuDNN's attention plans anew for each number of keys.
        batch, tokens = x.shape[:2]
        q = (q * self.dim**-0.5).transpose(1, 2).reshape(batch, k.shape[1], self.group * tokens, self.dim)
        scores = q @ k.mT
        if self.causal:
            later = torch.ones(tokens, tokens, dtype=torch.bool, device=x.device).triu(1)
            scores[..., -tokens:].masked_fill_(later.repeat(self.group, 1), -torch.inf)
        out = scores.softmax(-1, dtype=torch.float32).to(v.dtype) @ v
        return self.o_proj(out.view(batch, -1, tokens, self.dim).transpose(1, 2).flatten(2))
