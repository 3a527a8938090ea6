"""The Triton kernels for Ascend.

A kernel raises NotImplementedError, before it changes anything, for arguments that it does not cover.

Kernels that are built on torch_npu's operators are in `vendor`, and those on optional libraries in `packages`. Both
still load where Triton does not, and `triton_failure` then says why.
"""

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
    "kda_prefill_backward",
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
    "sparse_mla_backward",
]

try:
    from ..common.activations import glu_backward
    from ..common.addresses import gather_entries
    from ..common.convolution import short_conv, short_conv_backward
    from ..common.grouped_products import grouped_linear, grouped_outer
    from ..common.indexer import choose_tokens
    from ..common.kda_prefill import kda_prefill
    from ..common.kda_step import kda_step
    from ..common.mix_gradients import residual_mix_backward
    from ..common.norm_gradients import gated_rms_norm_backward, rms_norm_backward
    from ..common.normalization import gated_rms_norm, rms_norm
    from ..common.sparse_attention import sparse_mla, sparse_mla_backward
    from .activations import glu
    from .experts import experts_at, int4_experts, mxfp4_experts, packed_linear
    from .kda_backward import kda_prefill_backward
    from .mla_decode import mla_decode
    from .residual_mix import residual_mix
    from .routing import route

    triton_failure = None
    by_address = {"experts_at": experts_at, "gather_entries": gather_entries}
except Exception as error:  # a Triton that is present may still fail, in any way, to find CANN
    triton_failure, __all__, by_address = error, [], {}
