"""Kernels for Kimi K3 on NVIDIA GPUs. Each has the name and signature of its torch reference in `kimi_hf.ops`.

A kernel raises NotImplementedError, before it changes anything, for arguments that it does not cover.
`trainable_experts` is no operator: it fuses several, and brings its own backward pass.
"""

from .activations import glu, glu_backward
from .convolution import short_conv, short_conv_backward
from .experts import packed_linear
from .grouped_products import grouped_linear, grouped_outer
from .kda_prefill import kda_prefill
from .kda_step import kda_step
from .mix_gradients import residual_mix_backward
from .mla_decode import mla_decode
from .norm_gradients import gated_rms_norm_backward, rms_norm_backward
from .normalization import gated_rms_norm, rms_norm
from .residual_mix import residual_mix
from .routing import route
from .sparse_attention import index_scores, sparse_mla
from .wide_experts import int4_experts, mxfp4_experts
from .wide_experts import trainable_experts as trainable_experts

__all__ = [
    "gated_rms_norm",
    "gated_rms_norm_backward",
    "glu",
    "glu_backward",
    "grouped_linear",
    "grouped_outer",
    "index_scores",
    "int4_experts",
    "kda_prefill",
    "kda_step",
    "mla_decode",
    "mxfp4_experts",
    "packed_linear",
    "residual_mix",
    "residual_mix_backward",
    "rms_norm",
    "rms_norm_backward",
    "route",
    "short_conv",
    "short_conv_backward",
    "sparse_mla",
]
