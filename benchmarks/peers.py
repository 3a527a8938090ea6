"""Other implementations of the operators. Each takes our operator's arguments, and returns the call to time."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

from kimi_hf.ops.kernel_loader import require_build
from kimi_hf.ops.packed_products import decode

Call = Callable[[], object]
_FUSED = {"use_qk_l2norm_in_kernel": True, "use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}


def chunk_kda(q, k, v, forget, beta, a_log, dt_bias, state, cu_seqlens, lower_bound) -> Call:
    from fla.ops.kda import chunk_kda

    inputs = [x[None] for x in (q, k, v, forget, beta)]
    options = {"A_log": a_log, "dt_bias": dt_bias, "lower_bound": lower_bound, "safe_gate": True}
    return lambda: chunk_kda(*inputs, initial_state=state, output_final_state=True, **options, **_FUSED)


def fused_recurrent_kda(
    q, k, v, forget, beta, gate, q_conv, k_conv, v_conv, a_log, dt_bias, norm, window, state, real, lower_bound, *_
) -> Call:
    """Gives fla's state update alone, without the convolutions and the gated norm."""
    from fla.ops.kda import fused_recurrent_kda

    inputs = [x.view(len(x), 1, *state.shape[1:3]) for x in (q, k, v, forget)]
    options = {"A_log": a_log, "dt_bias": dt_bias, "lower_bound": lower_bound, "initial_state": state}
    return lambda: fused_recurrent_kda(*inputs, beta[:, None], output_final_state=True, **options, **_FUSED)


def fused_attnres(stream, update, bank, score_norm, score_proj, weight, eps) -> Call:
    from fla.ops.attnres import fused_attnres

    return lambda: fused_attnres(score_proj[0], [*bank, stream], score_norm, weight, eps)


class GroupedMM:
    """The two products alone, on bfloat16 weights and on tokens that are already sorted by expert."""

    __name__ = "torch._grouped_mm"

    def __init__(self) -> None:
        self.expanded = []

    def __call__(self, x, experts, weights, gate_up, gate_up_scales, down, down_scales, *activation) -> Call:
        if not self.expanded:
            for packed, scales in ((gate_up, gate_up_scales), (down, down_scales)):
                self.expanded.append(
                    torch.stack([decode(*one, "e2m1", (1, 32), x.dtype) for one in zip(packed, scales, strict=True)]).mT
                )
        first, second = self.expanded
        ends = torch.bincount(experts.flatten(), minlength=len(first)).cumsum(0).int()
        rows = x[experts.flatten().argsort() // experts.shape[1]]
        hidden = torch.randn(len(rows), second.shape[1], device=x.device, dtype=x.dtype)
        return lambda: (torch._grouped_mm(rows, first, ends), torch._grouped_mm(hidden, second, ends))


class Humming:
    """vLLM's MXFP4 product, from `humming-kernels`: the two products alone, on tokens that are already sorted."""

    __name__ = "Humming"

    def __init__(self) -> None:
        self.layers = []

    def __call__(self, x, experts, weights, gate_up, gate_up_scales, down, down_scales, *activation) -> Call:
        from humming.layer import HummingLayer

        form = {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"}
        for codes, scales in ((gate_up, gate_up_scales), (down, down_scales))[len(self.layers) :]:
            count, outputs, groups = scales.shape
            with x.device:
                layer = HummingLayer(outputs, 32 * groups, dict(form), num_experts=count, torch_dtype=x.dtype)
            for held, given in ((layer.weight, codes), (layer.weight_scale, scales)):
                held.data.view(torch.uint8).copy_(given)
            layer.transform()
            self.layers.append(layer)
        starts = F.pad(torch.bincount(experts.flatten(), minlength=len(down)).cumsum(0), (1, 0))
        rows = x[experts.flatten().argsort() // experts.shape[1]]
        hidden = torch.randn(len(rows), 2 * down.shape[2], device=x.device, dtype=x.dtype)
        options = {"expert_layout": starts, "compute_config": {"gemm_type": "grouped_contiguous"}}
        return lambda: [layer(inputs, **options) for layer, inputs in zip(self.layers, (rows, hidden), strict=True)]


class SameInMxfp4:
    """Our MXFP4 kernel, on the bytes of the INT4 codes."""

    __name__ = "mxfp4_experts"

    def __init__(self) -> None:
        self.scales = []

    def __call__(self, x, experts, weights, gate_up, gate_up_scales, down, down_scales, *activation) -> Call:
        self.scales = self.scales or [torch.full_like(s, 119, dtype=torch.uint8) for s in (gate_up_scales, down_scales)]
        matrices = gate_up.view(torch.uint8), self.scales[0], down.view(torch.uint8), self.scales[1]
        return partial(require_build().mxfp4_experts, x, experts, weights, *matrices, *activation)
