"""Fixes the settings of flash-linear-attention's kernels on Hopper, where it would otherwise tune them at first use."""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from .patches import override_methods

# The modules whose kernels `chunk_kda` runs, and for some of those the fastest settings on an H100, at K3's sizes.
_TUNED_MODULES = (
    *("fla.ops.kda.", "fla.ops.common.gate", "fla.ops.common.chunk_delta_h", "fla.ops.gla.chunk"),
    "fla.modules.norm.l2norm",
)
_HOPPER_TILES = {
    "chunk_gate_cumsum_fwd_vector_kernel": {"BS": 64},
    "chunk_gate_cumsum_bwd_vector_kernel": {"num_warps": 2},
    "chunk_gated_delta_rule_fwd_kernel_h_blockdim64": {"BV": 64},
    "chunk_gla_fwd_kernel_o": {"BK": 64, "BV": 128},
    "chunk_kda_fwd_kernel_inter_solve": {"BK": 32, "num_warps": 2},
    "chunk_kda_fwd_kernel_wy": {"BK": 128, "BV": 128, "num_warps": 8},
    "chunk_kda_bwd_kernel_dhu_dv": {"BV": 64, "num_warps": 8, "num_stages": 3},
    "chunk_kda_bwd_kernel_wy_dqkg": {"BK": 64, "BV": 128, "num_stages": 3},
    "chunk_kda_bwd_kernel_intra_safe_gate": {"num_warps": 2, "num_stages": 3},
}


@cache
def fix_tiles() -> None:
    """Leaves each kernel one setting.

    fla would compile and time some two hundred variants of its kernels, which takes minutes on a new machine.
    """
    try:
        from triton.runtime.autotuner import Autotuner
    except ImportError:  # then it has no kernels to tune
        return

    for name in [name for name in sys.modules if name.startswith(_TUNED_MODULES)]:
        for kernel in vars(sys.modules[name]).values():
            tuner = kernel if isinstance(kernel, Autotuner) else getattr(kernel, "fn", None)  # within its heuristics
            if isinstance(tuner, Autotuner) and tuner.base_fn.__module__ == name:
                wanted = {"num_warps": 4, "num_stages": 2} | _HOPPER_TILES.get(tuner.base_fn.__name__, {})
                override_methods(tuner, {"early_config_prune": partial(_nearest, wanted, tuner.early_config_prune)})


def _nearest(wanted: dict[str, int], prune: Callable[..., Any] | None, configs: Any, *args: Any, **kwargs: Any) -> Any:
    """Picks the nearest of the settings that fla allows for a call."""

    def distances(config: Any) -> list[int]:
        settings = config.all_kwargs()
        return [abs(settings.get(key, value) - value) for key, value in wanted.items()]

    return [min(prune(configs, *args, **kwargs) if prune else configs, key=distances)]
