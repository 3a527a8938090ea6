"""The calls on which each operator's back ends are checked and timed.

Widths are K3's, because tile code is compiled for them. Tokens and experts are few, because the model is already on
the device. Lengths sit on either side of a tile's edge, where Ascend kernels have been wrong without any error.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch

from .samples import Arguments, Samples

_LENGTHS = (1, 63, 65)
_TOKENS = (65, 257, 63, 1)  # 257 is more tasks than programs, so that a program takes several
_PACKED = [1, 63, 0, 65]
_FEW_EXPERTS = {"experts": 4, "top_k": 2}

# Keywords of the `CheckSamples` method of the operator's name. The first case is the one that is timed.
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
    "grouped_linear": [
        {"lengths": [2] * 64, "inputs": 512, "outputs": 512},  # many groups, on which a loop over them loses
        {"lengths": _PACKED},
        *({"lengths": [0, n]} for n in _LENGTHS),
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
    "kda_step": [{"batch": 1}, {"batch": 3, "padded": True, "saturated": True}, {"batch": 2, "lower_bound": None}],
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


class CheckSamples(Samples):
    def attention(
        self,
        lengths: Sequence[int],
        cached: Sequence[int] | None = None,
        heads: int = 96,
        dim: int = 192,
        value_dim: int = 128,
        causal: bool = True,
    ) -> Arguments:
        """Each document has `lengths` queries, after `cached` earlier keys."""
        keys = [new + old for new, old in zip(lengths, cached or [0] * len(lengths), strict=True)]
        q, k = self._normal(sum(lengths), heads, dim), self._normal(sum(keys), heads, dim)
        v = self._normal(sum(keys), heads, value_dim)
        return q, k, v, [0, *accumulate(lengths)], [0, *accumulate(keys)], dim**-0.5, causal

    def grouped_linear(self, lengths: Sequence[int], inputs: int = 3072, outputs: int = 3584) -> Arguments:
        weight = self._normal(len(lengths), outputs, inputs, std=inputs**-0.5)
        return self._normal(sum(lengths), inputs), weight, torch.tensor(lengths, device=self.device).cumsum(0)
