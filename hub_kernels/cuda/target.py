"""Tile sizes and library calls for NVIDIA GPUs, tuned on Hopper."""

from __future__ import annotations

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
CHOOSE_TILES = {"num_warps": 1}
SORT_TILES = {"BLOCK": 64, "num_warps": 4}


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
    return {"BLOCK": block, "num_warps": max(1, block // 1024)}


def conv_tiles(block: int) -> Tiles:
    return {"BLOCK": min(block, 512), "STAGES": 4, "num_warps": 2}


def step_tiles(block: int, tasks: int) -> Tiles:
    return {"BLOCK": block, "ROWS": min(block, 32), "num_warps": 4}


def scan_tiles(block: int, dtype: torch.dtype) -> Tiles:
    return {"ROWS": min(block, 64), "STAGES": 1 if dtype == torch.float32 else 3, "num_warps": 4}


def decode_tiles(dtype: torch.dtype) -> Tiles:
    if dtype == torch.float32:
        return {"GROUP": 16, "KEYS": 16, "STAGES": 1, "num_warps": 8}
    return {"GROUP": 32, "KEYS": 64, "STAGES": 2, "num_warps": 4}


def expert_tiles(tokens: int, pairs_per_expert: float, dtype: torch.dtype) -> tuple[Tiles, Tiles]:
    """For the first product and the second. DEPTH counts 16-bit words, of four weights each."""
    if dtype != torch.bfloat16:
        tiles = {"PAIRS": 16 if pairs_per_expert <= 16 else 64, "ROWS": 64, "DEPTH": 16, "STAGES": 2, "num_warps": 4}
    elif pairs_per_expert <= 12:
        tiles = {"PAIRS": 16, "ROWS": 64, "DEPTH": 64, "STAGES": 3, "num_warps": 4}
    elif pairs_per_expert <= 96:
        tiles = {"PAIRS": 32 if pairs_per_expert <= 24 else 64, "ROWS": 64, "DEPTH": 32, "STAGES": 3, "num_warps": 4}
    else:
        tiles = {"PAIRS": 128, "ROWS": 128, "DEPTH": 32, "STAGES": 4, "num_warps": 8}
    tiles["MODE"] = 0
    return tiles, tiles
