"""How every kernel is launched.

Work is cut into tasks. A kernel takes their number as its first argument, and each program loops over its share,
because Ascend wants one program for each core. On a GPU, each task has a program.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any

import torch
from torch import Tensor

from ..backend import target


def launch(kernel: Any, tasks: int, first: Tensor, *arguments: Any, **constants: Any) -> None:
    cores = target.cores(first, cube="PRECISION" in kernel.arg_names)  # which every kernel with a `tl.dot` takes
    grid, device = (min(tasks, cores),), first.get_device()  # -1 in the interpreter
    try:
        if device < 0 or device == target.current_device():
            kernel[grid](tasks, first, *arguments, **constants)
        else:  # Triton launches on the current device, wherever the tensors are
            with torch.accelerator.device_index(device):
                kernel[grid](tasks, first, *arguments, **constants)
    except target.TOO_LARGE:  # what a tile needs depends on Triton's version, and what it may have on the device
        require(constants.get("STAGES", 1) > 1, "more on-chip memory than this device has")
        launch(kernel, tasks, first, *arguments, **{**constants, "STAGES": constants["STAGES"] - 1})


def on_its_device(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a kernel made of a library's calls, which would go to the current device and follow autocast."""

    @wraps(kernel)
    def run(first: Tensor, *arguments: Any) -> Any:
        if first.is_meta:
            return kernel(first, *arguments)
        with torch.accelerator.device_index(first.device.index), torch.autocast(first.device.type, enabled=False):
            return kernel(first, *arguments)

    return run


def empty_like(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def block_for(size: int, smallest: int = 16) -> int:
    """Gives the power of two that covers `size`."""
    return max(smallest, 1 << (size - 1).bit_length())


def as_rows(x: Tensor) -> Tensor:
    """Gives [..., width] as [rows, width] with contiguous rows, and copies only if it has to."""
    if x.dim() != 2:
        x = x.reshape(-1, x.shape[-1])
    return x if x.stride(1) == 1 else x.contiguous()


def with_whole_rows(cache: Tensor) -> Tensor:
    """Gives a cache with contiguous channels. A slice of its channels is read where it lies."""
    require(cache.shape[1] * cache.stride(1) < 2**31, "fewer than 2^31 cached values in a row of the batch")
    return cache if cache.stride(2) == 1 else cache.contiguous()


def to_planes(x: Tensor, count: int) -> Tensor:
    """Gives [rows, width], contiguous and in the plane order of `decoding.py`."""
    return x.unflatten(1, (-1, count)).transpose(1, 2).flatten(1).contiguous()


def from_planes(x: Tensor, count: int) -> Tensor:
    return to_planes(x, x.shape[1] // count)


def require(condition: bool, limit: str) -> None:
    if not condition:
        raise NotImplementedError(f"the kernel needs {limit}")


def require_float(x: Tensor) -> None:
    require(x.dtype != torch.float64, "float32 or a narrower type")


@lru_cache(maxsize=32)
def chunk_tables(cu_seqlens: tuple[int, ...], size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Cuts documents into chunks of `size` tokens. All layers of a forward pass share the result.

    Returns (first token, tokens, document, place in the document) for each chunk, and each document's range of chunks
    as offsets.
    """
    chunks, offsets = [], [0]
    for document, (start, end) in enumerate(zip(cu_seqlens, cu_seqlens[1:])):
        chunks += [(token, min(size, end - token), document, token - start) for token in range(start, end, size)]
        offsets.append(len(chunks))
    return torch.tensor(chunks, dtype=torch.int32, device=device), torch.tensor(
        offsets, dtype=torch.int32, device=device
    )
