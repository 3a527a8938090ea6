"""The calls on which each operator's back ends are checked and timed, as keywords of its method of `Samples`.

A call is a form and a case. The form has a model's own widths and formats, because kernels are compiled for those. The
case has the lengths, which sit on either side of a tile's edge, where Ascend kernels have been wrong without any error.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..packed_products import matrix_shape

Form = dict[str, Any]
PHASES = ("decoding", "prompts")

_STEP_ROWS = 64
_LENGTHS = (1, 63, 65)
_TOKENS = (1, 513, 63, 65)
_PACKED = [1, 63, 0, 65]
_GROUPS = [{"lengths": n} for n in ([1, 0] * 8, [128] * 4, _PACKED, [0, 1], [0, 63, 2])]
_MANY_GROUPS = {"lengths": [0] * 500 + [1, 0, 2] + [0] * 392 + [3], "inputs": 256, "outputs": 128}  # as K3 has
_EXPERTS = [
    {"tokens": 1, "experts": 8, "top_k": 8},
    {"tokens": 256, "experts": 4, "top_k": 2},
    *({"tokens": n, "experts": 2, "top_k": 1} for n in _LENGTHS),
]
_SORTED = [{"tokens": n} for n in _TOKENS] + [{"tokens": 65, "top_k": 1, "experts": 3}]

# The first two are also timed: one for each of PHASES.
CASES: dict[str, list[Form]] = {
    **{name: [{"tokens": n} for n in _TOKENS] for name in ("rms_norm", "gated_rms_norm", "glu", "route")},
    "residual_mix": [
        *({"tokens": n} for n in _TOKENS),
        *({"tokens": 3, "banked": n, "update": n % 2 == 1} for n in (0, 1, 4)),
        {"tokens": 2, "banked": 3, "update": False},
    ],
    **dict.fromkeys(("mxfp4_experts", "int4_experts"), _EXPERTS),
    **dict.fromkeys(("sort_rows", "sum_rows"), _SORTED),
    **{f"{kind}_linear": [*_GROUPS, _MANY_GROUPS] for kind in ("packed", "quantized", "grouped")},
    "linear_sum": [{"rows": 1}, {"rows": 65}, {"rows": 1, "more": (48,)}, {"rows": 1, "more": (384, 16)}],
    "grouped_outer": [*_GROUPS[:3], {"lengths": [0, 257]}],
    "short_conv": [
        {"lengths": [1]},
        {"lengths": [512], "resumed": False},
        {"lengths": [*_PACKED, 130]},
        {"lengths": [1, 63, 65, *[2] * 20]},
    ],
    "kda_prefill": [
        {"lengths": [17]},
        {"lengths": [257], "resumed": False},
        {"lengths": _PACKED},
        {"lengths": [63, 2], "saturated": True},
    ],
    "kda_step": [
        {"batch": 1},
        {"batch": 1, "tokens": 8},
        {"batch": 2, "tokens": 3, "padded": True},
        {"batch": 3, "padded": True, "saturated": True},
        {"batch": 2},
        {"batch": 2, "tokens": 2, "padded": True, "pooled": True},
    ],
    "attention": [
        {"lengths": [17]},
        {"lengths": [1025], "heads": 12},
        {"lengths": _PACKED},
        {"lengths": _PACKED, "cached": [65, 0, 2, 63]},
        {"lengths": [65], "cached": [2050], "heads": 2},  # longer than torch_npu's causal pattern
    ],
    "mla_decode": [
        {"batch": 1, "used": 4097},
        {"batch": 1, "used": 4097, "tokens": 8},
        *({"batch": 2, "used": n} for n in _LENGTHS),
        {"batch": 41, "used": 17},
        {"batch": 3, "used": 257, "padded": True},
        {"batch": 2, "used": 65, "slots": 333, "padded": True, "tokens": 3},
        {"batch": 3, "used": 257, "paged": True},
        {"batch": 2, "used": 130, "paged": True, "padded": True, "tokens": 8},
    ],
    "choose_tokens": [
        {"batch": 1, "queries": 1, "used": 4097},
        {"batch": 1, "queries": 65, "used": 2113},
        *({"batch": 2, "queries": 1, "used": n, "slots": 100, "count": 16} for n in _LENGTHS),
        {"batch": 2, "queries": 3, "used": 65, "count": 40, "padded": True},
        {"batch": 1, "queries": 65, "used": 65, "count": 33},
        {"batch": 2, "queries": 3, "used": 257, "count": 40, "paged": True},
    ],
    "sparse_mla": [
        {"batch": 1, "queries": 1, "slots": 4096, "count": 2048},
        {"batch": 1, "queries": 65, "slots": 513, "count": 513},
        *({"batch": 2, "queries": 2, "slots": 100, "count": n} for n in _LENGTHS),
    ],
}
CASES |= {f"{name}_backward": CASES[name] for name in ("rms_norm", "gated_rms_norm", "residual_mix", "glu")}
CASES["sparse_mla_backward"] = CASES["sparse_mla"]
CASES["short_conv_backward"] = [{"lengths": n} for n in ([1], [512], [*_PACKED, 130], [2] * 20)]
CASES["kda_prefill_backward"] = [
    {"lengths": [17]},
    {"lengths": [1, 63, 193], "resumed": False},
    {"lengths": [63, 2], "saturated": True},
]

_BY_CHANNEL = {"block": (1, 0), "scales": torch.float32}
# For a check of a machine, with no model in mind: the published ones. `Samples` has K3's where none is listed.
COMMON_FORMS: dict[str, list[Form]] = {
    "packed_linear": [
        {"transposed": False},
        {"transposed": True},
        {"coding": "int4_rows", **_BY_CHANNEL, "repacked": True},
        {"coding": "int4_rows", "scales": torch.bfloat16, "repacked": True},
        {"coding": "int8", **_BY_CHANNEL, "grouped": False},
        {"coding": "e4m3", "block": (128, 128), "scales": torch.float32},
    ],
    "quantized_linear": [{"coding": coding} for coding in ("e2m1", "int4_rows", "int8")],
    "grouped_linear": [{"outputs": 16}],
}


def is_repacked(codes: Tensor) -> bool:
    """Says whether the outputs come last in memory, as torch_npu's 4-bit products want them."""
    return codes.stride(-2) == 1 and codes.stride(-1) > 1


def product_form(
    codes: Tensor, scales: Tensor, grouped: bool, coding: str, block: list[int], transposed: bool = False
) -> Form:
    """Gives the form of a call of `packed_linear`."""
    sizes = dict(zip(("outputs", "inputs"), matrix_shape(codes, coding), strict=True))
    kind = {"coding": coding, "block": tuple(block), "scales": scales.dtype, "repacked": is_repacked(codes)}
    return sizes | kind | {"grouped": grouped, "transposed": transposed}


def quantized_form(codes: Tensor, grouped: bool, coding: str) -> Form:
    outputs, inputs = matrix_shape(codes, coding)
    return {"outputs": outputs, "inputs": inputs, "coding": coding, "grouped": grouped, "repacked": is_repacked(codes)}


def experts_form(width: int, gate_up_scales: Tensor, activation: tuple[Any, ...]) -> Form:
    inner, scales = gate_up_scales.shape[1] // 2, gate_up_scales.dtype
    return {"width": width, "inner": inner, "scales": scales, "activation": activation}


def _width(x: Tensor, *_: Any) -> Form:
    return {"width": x.shape[-1]}


def _latents(q: Tensor, q_shared: Tensor, *_: Any) -> Form:
    return {"heads": q.shape[-2], "rank": q.shape[-1], "dim": q_shared.shape[-1]}


def _heads(x: Tensor, *_: Any) -> Form:
    return {"heads": x.shape[-2], "dim": x.shape[-1]}


_FORMS: dict[str, Callable[..., Form]] = {
    **dict.fromkeys(("rms_norm", "residual_mix", "short_conv", "sort_rows", "sum_rows"), _width),
    **dict.fromkeys(("gated_rms_norm", "choose_tokens"), _heads),
    **dict.fromkeys(("mla_decode", "sparse_mla"), _latents),
    **dict.fromkeys(("mxfp4_experts", "int4_experts"), lambda x, *args: experts_form(x.shape[1], args[3], args[6:])),
    "glu": lambda gate, _, *activation: {"width": gate.shape[-1], "activation": activation},
    "route": lambda x, w, _, *args: {"experts": len(w), "width": x.shape[1], "choice": args[:3], "weighting": args[3:]},
    "packed_linear": lambda _, codes, scales, ends, *args: product_form(codes, scales, ends is not None, *args),
    "quantized_linear": lambda _, codes, __, ___, ends, coding: quantized_form(codes, ends is not None, coding),
    "grouped_linear": lambda _, weight, __: {"outputs": weight.shape[1], "inputs": weight.shape[2]},
    "linear_sum": lambda _, weights, __: {"outputs": len(weights[0]), "inputs": weights[0].shape[1]},
    "grouped_outer": lambda left, right, _: {"outputs": left.shape[1], "inputs": right.shape[1]},
    "kda_prefill": lambda q, *args: _heads(q) | {"lower_bound": args[-1]},
    "kda_step": lambda *args: {"heads": args[13].shape[1], "dim": args[13].shape[2], "lower_bound": args[15]},
    # Without its heads, of which a long context takes a few at a time.
    "attention": lambda q, _, v, *args: {"dim": q.shape[2], "value_dim": v.shape[2], "causal": args[-1]},
}


def form_of(name: str, arguments: tuple[Any, ...]) -> Form:
    forward = name.removesuffix("_backward")
    gradients = 0 if forward == name else 2 if forward in ("residual_mix", "kda_prefill") else 1
    return _FORMS[forward](*arguments[gradients:])


def phase_of(name: str, arguments: tuple[Any, ...]) -> str:
    """Says which of an operator's two timed cases a call is more like: "decoding" or "prompts"."""
    x, most = arguments[0], _STEP_ROWS
    if name in ("kda_step", "mla_decode"):
        return PHASES[x.dim() == (3 if name == "kda_step" else 4)]
    if name in ("packed_linear", "quantized_linear", "grouped_linear"):
        most = max(most, len(arguments[1]))
    batched = name.startswith(("choose_tokens", "sparse_mla")) or (
        x.dim() == 3 and "kda" not in name and "gated" not in name
    )
    return PHASES[(x.shape[:2].numel() if batched and name != "attention" else len(x)) > most]
