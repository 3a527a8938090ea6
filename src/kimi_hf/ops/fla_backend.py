"""KDA's backward pass on flash-linear-attention, which has CUDA and Ascend kernels. It runs after a self-check."""

from functools import lru_cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ..upstream.fla_tiles import fix_tiles
from .ascend_host import package_version
from .gradients import differentiate


def fla_installed() -> bool:
    return package_version("fla-core") is not None


def fla_suits_triton() -> bool:
    """Says whether Triton is one that fla is made for. Its Ascend kernels need triton-ascend 3.6, which follows 3.2."""
    return not (package_version("triton-ascend") or "").startswith("3.2.")


def kda_prefill_backward(grad: Tensor, state_grad: Tensor, *arguments: Any) -> list[Tensor]:
    if grad.dtype == torch.float32:  # its products would be rounded to TF32
        raise NotImplementedError("fla is used for float16 and bfloat16 only")
    if any(start == end for start, end in pairwise(arguments[-2])):
        raise NotImplementedError("fla needs a token in every document")
    return differentiate(_chunk_kda, [grad, state_grad], *arguments)


@lru_cache(maxsize=8)
def _offsets(cu_seqlens: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """Gives all layers the same offsets, since each copy of ours or of fla's tables would wait for the device."""
    on_host = torch.tensor(cu_seqlens, device="cpu")
    return on_host, on_host.to(device)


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
        fix_tiles()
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
