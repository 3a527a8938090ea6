"""The kernels for NVIDIA GPUs.

A kernel raises NotImplementedError, before it changes anything, for arguments that it does not cover.
"""

from ..common.activations import glu, glu_backward
from ..common.convolution import short_conv, short_conv_backward
from ..common.grouped_products import grouped_linear, grouped_outer
from ..common.kda_prefill import kda_prefill
from ..common.kda_step import kda_step
from ..common.mix_gradients import residual_mix_backward
from ..common.norm_gradients import gated_rms_norm_backward, rms_norm_backward
from ..common.normalization import gated_rms_norm, rms_norm
from ..common.sparse_attention import sparse_mla, sparse_mla_backward
from .experts import packed_linear
from .mla_decode import mla_decode
from .residual_mix import residual_mix
from .routing import route
from .row_products import linear_sum
from .top_k import choose_tokens
from .wide_experts import int4_experts, mxfp4_experts

__all__ = [
    "choose_tokens",
    "gated_rms_norm",
    "gated_rms_norm_backward",
    "glu",
    "glu_backward",
    "grouped_linear",
    "grouped_outer",
    "int4_experts",
    "kda_prefill",
    "kda_step",
    "linear_sum",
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
    "sparse_mla_backward",
]
