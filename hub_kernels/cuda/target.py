"""Tile sizes and library calls for NVIDIA GPUs, tuned on Hopper."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor

Tiles = dict[str, int]

HAS_PTX = True
MAX_PROGRAMS = 2**31 - 1
WIDEST_ROW = 16384
ELEMENTWISE_BLOCK = 1024
CONV_CHUNK = 32
DECODE_TASKS, MAX_SPLITS = 132, 64

PREPARE_TILES = {"num_warps": 4}
SUM_TILES = {"num_warps": 2}
CHOOSE_TILES = {"num_warps": 1}

current_device = torch.cuda.current_device
_compiled: dict[tuple[Any, ...], Any] = {}


def run(kernel: Any, programs: int, device: int, arguments: tuple[Any, ...], constants: dict[str, Any]) -> None:
    """Uncaptured decoding waits for the host, and finding the compiled kernel is half of what a launch costs Triton.

    The key holds all that Triton specialises on: each tensor's type and alignment, and each other value.
    """
    if device < 0 or kernel.fn.__name__ == "_wide_product":
        kernel[(programs,)](*arguments, **constants)
        return
    kinds = [
        (x.dtype, x.data_ptr() & 15) if isinstance(x, Tensor) else None if parameter.do_not_specialize else x
        for x, parameter in zip(arguments, kernel.params)
    ]
    key = (kernel.fn, device, *kinds, *constants.items())
    if compiled := _compiled.get(key):
        compiled[programs, 1, 1](*arguments, *[None] * (len(kernel.params) - len(arguments)))  # the rest are constants
    else:
        _compiled[key] = kernel[(programs,)](*arguments, **constants)


@cache
def is_hopper() -> bool:
    """Earlier GPUs have less shared memory. With no GPU, the kernels are only being compiled or interpreted."""
    return not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] == 9


def precision(dtype: torch.dtype) -> str:
    """Of products of float32 tiles, in a kernel whose inputs are `dtype`."""
    return "tf32x3" if dtype == torch.float32 else "tf32"


def float32_product(a: Tensor, b: Tensor) -> Tensor:
    if a.is_cuda and a.dtype == b.dtype != torch.float32:
        return torch.mm(a, b, out_dtype=torch.float32)  # as exact as widening them first
    with torch.autocast(a.device.type, enabled=False):
        return a.float() @ b.float()


def norm_tiles(block: int) -> Tiles:
    return {"BLOCK": block, "ROWS": max(1, 2048 // block), "num_warps": 8 if block > 2048 else 4}


def mix_tiles(block: int, rows: int) -> Tiles:
    return {"BLOCK": block, "STAGES": 4, "num_warps": max(1, block // (1024 if rows < 132 else 2048))}


def sort_tiles(block: int) -> Tiles:
    return {"BLOCK": min(block, 512), "num_warps": 4 if block < 256 else 8}


def conv_tiles(block: int) -> Tiles:
    return {"BLOCK": min(block, 512), "STAGES": 4, "num_warps": 4}


def step_tiles(block: int, tasks: int) -> Tiles:
    return {"BLOCK": block, "ROWS": block, "num_warps": 4}


def scan_tiles(block: int, dtype: torch.dtype) -> Tiles:
    return {"ROWS": min(block, 64), "STAGES": 1 if dtype == torch.float32 else 3, "num_warps": 4}


def decode_tiles(dtype: torch.dtype) -> Tiles:
    if dtype == torch.float32 or not is_hopper():
        return {"GROUP": 16, "KEYS": 16, "STAGES": 1, "num_warps": 8}
    return {"GROUP": 32, "KEYS": 64, "STAGES": 2, "num_warps": 4}


def expert_tiles(pairs_per_expert: float, dtype: torch.dtype) -> Tiles:
    """DEPTH counts 16-bit words, of four weights each."""
    if dtype != torch.bfloat16:
        return {"PAIRS": 16 if pairs_per_expert <= 16 else 64, "ROWS": 32, "DEPTH": 16, "STAGES": 2, "num_warps": 4}
    if pairs_per_expert <= 12:
        return {"PAIRS": 8 if pairs_per_expert <= 4 else 16, "ROWS": 32, "DEPTH": 64, "STAGES": 3, "num_warps": 4}
    return {"PAIRS": 32 if pairs_per_expert <= 24 else 64, "ROWS": 64, "DEPTH": 32, "STAGES": 3, "num_warps": 4}
