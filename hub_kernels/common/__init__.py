"""Triton kernels for Kimi K3. Each has the name and signature of its torch reference in `kimi_hf.ops`.

A kernel raises NotImplementedError, before it changes anything, for arguments that it does not cover.
"""

from .activations import glu
from .convolution import short_conv
from .experts import mxfp4_experts
from .kda_prefill import kda_prefill
from .kda_step import kda_step
from .mla_decode import mla_decode
from .normalization import gated_rms_norm, rms_norm
from .residual_mix import residual_mix
from .routing import route
from .sparse_attention import index_scores, sparse_mla

__all__ = [
    "gated_rms_norm",
    "glu",
    "index_scores",
    "kda_prefill",
    "kda_step",
    "mla_decode",
    "mxfp4_experts",
    "residual_mix",
    "rms_norm",
    "route",
    "short_conv",
    "sparse_mla",
]
