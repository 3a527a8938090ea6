"""Kernels for Kimi K3 on Ascend. Each has the name and signature of its torch reference in `kimi_hf.ops`.

The Triton kernels are at the top level, and those built on torch_npu's operators are in `vendor`. A kernel raises
NotImplementedError, before it changes anything, for arguments that it does not cover.

This file takes the place of the common one, so that `vendor` still loads where Triton does not.
"""

from . import vendor as vendor

try:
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
except Exception as error:  # a Triton that is present may still fail, in any way, to find CANN
    _failure = error

    def _unavailable(*arguments):
        raise ImportError(f"Triton does not load ({_failure}); install triton-ascend") from _failure

    gated_rms_norm = glu = kda_prefill = kda_step = mla_decode = _unavailable
    mxfp4_experts = residual_mix = rms_norm = route = short_conv = _unavailable
    index_scores = sparse_mla = _unavailable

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
