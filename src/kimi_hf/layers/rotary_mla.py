"""Latent attention whose shared key, and the matching part of each query, turn with the position."""

from torch import Tensor
from transformers import Cache, PreTrainedConfig
from transformers.modeling_rope_utils import yarn_apply_mscale

from .documents import Documents, Step
from .mla import LatentAttention
from .rotation import rotate


class RotaryLatentAttention(LatentAttention):
    """Keys are cached already turned, so decoding is the same absorbed product as without rotation."""

    def __init__(self, config: PreTrainedConfig, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        self.scale = yarn_apply_mscale(config.rope_parameters, self.scale)
        self.interleaved = bool(config.rope_interleave)

    def forward(  # type: ignore[override]
        self, x: Tensor, layout: Documents | Step, cache: Cache | None, cos: Tensor, sin: Tensor
    ) -> Tensor:
        """[batch, length, hidden] to the same. `cos` and `sin` are [batch or 1, length, shared dim / 2]."""
        q, latents, shared_keys = self._project(x)
        q = rotate(q, cos, sin, self.key_dim, self.interleaved)
        shared_keys = rotate(shared_keys, cos, sin, 0, self.interleaved)
        return self.o_proj(self._attend(q, latents, shared_keys, layout, cache).flatten(2))
