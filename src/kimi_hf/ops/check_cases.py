"""The calls on which each operator's back ends are checked and timed.

Widths are K3's, because tile code is compiled for them. Tokens and experts are few, because the model is already on
the device. Lengths sit on either side of a tile's edge, where Ascend kernels have been wrong without any error.
"""

from typing import Any

import torch

_LENGTHS = (1, 63, 65)
_TOKENS = (65, 257, 63, 1)  # 257 is more tasks than programs, so that a program takes several
_PACKED = [1, 63, 0, 65]
_FEW_EXPERTS = {"experts": 4, "top_k": 2}
_BY_CHANNEL = {"block": (1, 0), "scales": torch.float32}
_NARROW = {"inputs": 384, "outputs": 320}

# Keywords of the `Samples` method of the operator's name. The first case is the one that is timed.
CASES: dict[str, list[dict[str, Any]]] = {
    "rms_norm": [
        *({"tokens": n} for n in _TOKENS),
        *({"tokens": 65, "width": width} for width in (512, 1024, 1536, 7168)),
    ],
    "gated_rms_norm": [{"tokens": n} for n in _TOKENS],
    "residual_mix": [
        *({"tokens": n} for n in _TOKENS),
        *({"tokens": 3, "banked": n, "update": n % 2 == 1} for n in (0, 1, 4)),
    ],
    "glu": [*({"tokens": n} for n in _TOKENS), {"tokens": 3, "activation": ("silu", None, None)}],
    "route": [
        *({"tokens": n} for n in _TOKENS),
        {"tokens": 3, "experts": 256, "choice": (8, 8, 4), "weighting": (False, True, 2.5)},
        {"tokens": 3, "experts": 64, "choice": (4, 1, 1), "weighting": (True, False, 1.0)},
    ],
    "mxfp4_experts": [{"tokens": n, **_FEW_EXPERTS} for n in _LENGTHS],
    "int4_experts": [{"tokens": n, **_FEW_EXPERTS} for n in _LENGTHS],
    "packed_linear": [
        {"lengths": [2] * 64, "coding": "int8", **_BY_CHANNEL, "inputs": 512, "outputs": 512},
        *({"lengths": n, "coding": "int8", **_BY_CHANNEL} for n in _LENGTHS),
        *(
            {"lengths": lengths, "transposed": transposed, **kind}
            for lengths, transposed in (([0, 1], False), (65, False), (65, True), (_PACKED, False), (_PACKED, True))
            for kind in (
                {},
                {"coding": "int8", **_BY_CHANNEL, **_NARROW},
                {"coding": "int8", "scales": torch.float32, **_NARROW},
                {"coding": "int4_rows", **_BY_CHANNEL},
                {"coding": "int4", "scales": torch.float16, **_NARROW},
                {"coding": "e4m3", **_NARROW},
                {"coding": "e4m3", "block": (128, 128), "scales": torch.float32, **_NARROW},
            )
        ),
    ],
    "grouped_outer": [
        {"lengths": [2] * 64},
        {"lengths": _PACKED},
        {"lengths": [0, 257], "inputs": 16, "outputs": 3584},
    ],
    "grouped_linear": [
        {"lengths": [2] * 64, "inputs": 512, "outputs": 512},  # many groups, on which a loop over them loses
        {"lengths": _PACKED},
        *({"lengths": [0, n]} for n in _LENGTHS),
        *({"lengths": _PACKED, side: 16} for side in ("inputs", "outputs")),  # an adapter's
    ],
    "short_conv": [
        {"lengths": [*_PACKED, 130]},
        {"lengths": [*_PACKED, *[2] * 20], "resumed": False},
        *({"lengths": [n], "resumed": n != 63} for n in _LENGTHS),
    ],
    "kda_prefill": [
        {"lengths": _PACKED},
        {"lengths": [63, 2], "saturated": True},
        {"lengths": [17], "lower_bound": None},
        *({"lengths": [n], "resumed": n == 1} for n in _LENGTHS),
    ],
    "kda_step": [
        {"batch": 1},
        {"batch": 1, "tokens": 8},
        {"batch": 2, "tokens": 3, "padded": True},
        {"batch": 3, "padded": True, "saturated": True},
        {"batch": 2, "lower_bound": None},
    ],
    "attention": [
        {"lengths": _PACKED},
        {"lengths": _PACKED, "cached": [65, 0, 2, 63]},
        {"lengths": _PACKED, "heads": 12, "dim": 128, "causal": False},
        {"lengths": [65], "cached": [2050], "heads": 2},  # longer than torch_npu's causal pattern
        *({"lengths": [n]} for n in _LENGTHS),
    ],
    "mla_decode": [
        {"batch": 1, "used": 4096},
        *({"batch": 2, "used": n} for n in _LENGTHS),
        {"batch": 3, "used": 257, "padded": True},
        {"batch": 41, "used": 17},
        {"batch": 1, "used": 131, "tokens": 8},
        {"batch": 2, "used": 65, "slots": 333, "padded": True, "tokens": 3},
        {"batch": 3, "used": 65, "slots": 333, "padded": True},
    ],
    "index_scores": [
        {"batch": 1, "queries": 1, "used": 4097},
        *({"batch": 2, "queries": 1, "used": n, "slots": 100} for n in _LENGTHS),
        {"batch": 1, "queries": 3, "used": 65},
    ],
    "sparse_mla": [
        {"batch": 1, "queries": 1, "slots": 4096, "count": 2048},
        {"batch": 2, "queries": 1, "slots": 513, "count": 513, "heads": 64, "rank": 1024},
        *({"batch": 2, "queries": 2, "slots": 100, "count": n} for n in _LENGTHS),
    ],
}
CASES |= {f"{name}_backward": CASES[name] for name in ("rms_norm", "gated_rms_norm", "residual_mix", "glu")}
CASES["short_conv_backward"] = [{"lengths": n} for n in ([*_PACKED, 130], [2] * 20, *([n] for n in _LENGTHS))]
CASES["kda_prefill_backward"] = [
    {"lengths": [1, 63, 65], "resumed": False},
    {"lengths": [63, 2], "saturated": True},
    {"lengths": [17], "lower_bound": None},
]
