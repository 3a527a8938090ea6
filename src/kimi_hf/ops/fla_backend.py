"""KDA's backward pass on flash-linear-attention, which has CUDA and Ascend kernels. It runs after a self-check."""

import sys
from collections.abc import Callable
from functools import cache, lru_cache, partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .ascend_host import package_version
from .gradients import differentiate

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


def fla_installed() -> bool:
    return package_version("fla-core") is not None


def fla_suits_triton() -> bool:
    """Whether Triton is one that fla is made for. Its Ascend kernels need triton-ascend 3.6, which follows 3.2."""
    return not (package_version("triton-ascend") or "").startswith("3.2.")


def kda_prefill_backward(grad: Tensor, state_grad: Tensor, *arguments: Any) -> list[Tensor]:
    if grad.dtype == torch.float32:  # its products would be rounded to TF32
        raise NotImplementedError("fla is used for float16 and bfloat16 only")
    if any(start == end for start, end in pairwise(arguments[-2])):
        raise NotImplementedError("fla needs a token in every document")
    return differentiate(_chunk_kda, [grad, state_grad], *arguments)


@lru_cache(maxsize=8)
def _offsets(cu_seqlens: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """Shared by all layers: each copy to the device, ours or of the tables that fla caches, would wait for it."""
    on_host = torch.tensor(cu_seqlens, device="cpu")
    return on_host, on_host.to(device)


@cache
def _fix_tiles() -> None:
    """fla would compile and time some two hundred variants of its kernels, which takes minutes on a new machine."""
    try:
        from triton.runtime.autotuner import Autotuner
    except ImportError:  # then it has no kernels to tune
        return

    for name in [name for name in sys.modules if name.startswith(_TUNED_MODULES)]:
        for kernel in vars(sys.modules[name]).values():
            tuner = kernel if isinstance(kernel, Autotuner) else getattr(kernel, "fn", None)  # within its heuristics
            if isinstance(tuner, Autotuner) and tuner.base_fn.__module__ == name:
                wanted = {"num_warps": 4, "num_stages": 2} | _HOPPER_TILES.get(tuner.base_fn.__name__, {})
                tuner.early_config_prune = partial(_nearest, wanted, tuner.early_config_prune)


def _nearest(wanted: dict[str, int], prune: Callable[..., Any] | None, configs: Any, *args: Any, **kwargs: Any) -> Any:
    """Of the settings that fla allows for a call."""

    def distances(config: Any) -> list[int]:
        settings = config.all_kwargs()
        return [abs(settings.get(key, value) - value) for key, value in wanted.items()]

    return [min(prune(configs, *args, **kwargs) if prune else configs, key=distances)]


def _chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    forget: Tensor,
    beta: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    state: Tensor | None,
    cu_seqlens: list[int],
    lower_bound: float | None,
) -> tuple[Tensor, Tensor]:
    try:  # here, because it takes seconds
        from fla.ops.kda import chunk_kda
    except ImportError as error:
        raise ImportError(f"fla-core is installed, but does not load ({error})") from error

    if q.is_cuda and torch.cuda.get_device_capability(q.device)[0] == 9:
        _fix_tiles()
    on_host, on_device = _offsets(tuple(cu_seqlens), q.device)
    out, state = chunk_kda(
        *(x.unsqueeze(0) for x in (q, k, v, forget, beta)),
        A_log=a_log,
        dt_bias=dt_bias,
        lower_bound=lower_bound,
        safe_gate=lower_bound is not None and -5 <= lower_bound < 0,
        initial_state=state,
        output_final_state=True,
        state_v_first=True,
        disable_recompute=True,  # backward follows at once
        cu_seqlens=on_device,
        cu_seqlens_cpu=on_host,
        use_qk_l2norm_in_kernel=True,
        use_gate_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
    )
    return out.squeeze(0), state
