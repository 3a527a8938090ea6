"""Tile sizes and library calls for Ascend. Tiles are chosen to fit the 910B's on-chip memory, not by timing."""

from __future__ import annotations

from contextlib import nullcontext
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

Tiles = dict[str, int]

HAS_PTX = False
TOO_LARGE = ()  # here an overflow fails compilation, and the self-check switches the kernel off
WIDEST_ROW = 8192
ELEMENTWISE_BLOCK = 2048
GATHER_BLOCK = 8192
CONV_CHUNK = 128

PREPARE_TILES: Tiles = {}
CHOOSE_TILES: Tiles = {}

current_device = torch.accelerator.current_device_index


def cores(x: Tensor, cube: bool) -> int:
    """Counts the cores, each of which gets a program. More programs would wait, and each takes its own workspace."""
    return _core_counts(x.get_device())["num_aicore" if cube else "num_vectorcore"]


@cache
def _core_counts(device: int) -> dict[str, int]:
    if device < 0:  # in the interpreter
        return {"num_aicore": 20, "num_vectorcore": 40}
    from triton.runtime import driver  # here, since `vendor` must load without Triton

    return driver.active.utils.get_device_properties(device)


@cache
def has_any_extent() -> bool:
    """Says whether tiles may have any size, as in Huawei's Triton. Stock Triton's interpreter runs this build too."""
    return find_spec("triton.backends.ascend") is not None


def extent(size: int) -> int:
    """Gives the shortest side of a tile that covers `size`."""
    return size if has_any_extent() else 1 << (size - 1).bit_length()


def precision(dtype: torch.dtype) -> str:
    return "ieee"


def float32_product(a: Tensor, b: Tensor) -> Tensor:
    """Multiplies into float32, with 16-bit operands as they are. Widening a router's weight moves 5 times its bytes."""
    with torch.autocast(a.device.type, enabled=False) if not a.is_meta else nullcontext():
        if a.dtype == b.dtype and a.element_size() == 2 and _widens(a.device, a.dtype):
            return torch.bmm(a[None], b[None], out_dtype=torch.float32)[0]
        return a.float() @ b.float()


@cache
def _widens(device: torch.device, dtype: torch.dtype) -> bool:
    """Says whether a product can have a float32 result. torch_npu has that from 2.10.0.post4, and a CPU has not."""
    try:
        torch.bmm(*torch.zeros(2, 1, 16, 16, dtype=dtype, device=device), out_dtype=torch.float32)
    except RuntimeError:
        return False
    return True


def norm_tiles(block: int) -> Tiles:
    return {"BLOCK": block, "ROWS": max(1, 4096 // block)}


def gradient_tiles(block: int) -> Tiles:
    return {"BLOCK": min(block, 128), "ROWS": 16}


mix_gradient_tiles = gradient_tiles


def mix_tiles(block: int, rows: int) -> Tiles:
    return {"BLOCK": block, "STAGES": 1}


def conv_tiles(block: int) -> Tiles:
    return {"BLOCK": min(block, 1024), "STAGES": 1}


def step_tiles(block: int) -> Tiles:
    return {"BLOCK": block, "ROWS": min(block, 32)}


def scan_tiles(block: int, dtype: torch.dtype) -> Tiles:
    return {"ROWS": min(block, 64), "STAGES": 1}


def index_tiles(dtype: torch.dtype, queries: int, heads: int) -> Tiles:
    return {"QUERIES": 1, "SLOTS": 64, "RUN": 512, "STAGES": 1}


def score_tiles(dtype: torch.dtype, queries: int) -> Tiles:
    return {"GROUP": 32, "SLOTS": 64, "DEPTH": 128, "STAGES": 1}


weigh_tiles = score_tiles


def grouped_tiles(rows_per_group: float, results: int, dtype: torch.dtype) -> Tiles:
    pairs, results, depth = (16, 32, 256) if rows_per_group <= 16 else (128, 64, 64)
    return {"PAIRS": pairs, "RESULTS": results, "DEPTH": depth, "STAGES": 1}


def outer_tiles(dtype: torch.dtype) -> Tiles:
    return {"SIDE": 128, "DEPTH": 64, "STAGES": 1}
