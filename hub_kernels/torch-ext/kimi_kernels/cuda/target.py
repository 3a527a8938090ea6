"""Tile sizes and library calls for NVIDIA GPUs, tuned on Hopper."""

from __future__ import annotations

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

Tiles = dict[str, int]

HAS_PTX = True
TOO_LARGE = (OutOfResources,)  # raised before anything runs
WIDEST_ROW = 16384
ELEMENTWISE_BLOCK = 1024
GATHER_BLOCK = 4096
WIDEST_SLICE = 256  # channels of an expert, up to which one token goes without the matrix units
CONV_CHUNK = 32
DECODE_TASKS, MAX_SPLITS = 264, 127  # two tasks fit a multiprocessor, and one multiplies while the other reads

PREPARE_TILES = {"num_warps": 4}
SUM_TILES = {"num_warps": 2}
CHOOSE_TILES = {"num_warps": 1}

current_device = torch.cuda.current_device


def cores(x: Tensor, cube: bool) -> int:
    """Gives the most programs of a launch. A GPU shares them out itself."""
    return 2**31 - 1


@cache
def _is_hopper() -> bool:
    """Says whether to take Hopper's tiles, for which earlier GPUs have too little shared memory.

    With no GPU, the kernels are only being compiled or interpreted.
    """
    return not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] == 9


def precision(dtype: torch.dtype) -> str:
    """Gives the precision for products of float32 tiles, in a kernel whose inputs are `dtype`."""
    return "tf32x3" if dtype == torch.float32 else "tf32"


def float32_product(a: Tensor, b: Tensor) -> Tensor:
    if a.is_cuda and a.dtype == b.dtype != torch.float32:
        return torch.mm(a, b, out_dtype=torch.float32)  # as exact as widening them first
    with torch.autocast(a.device.type, enabled=False):
        return a.float() @ b.float()


def norm_tiles(block: int) -> Tiles:
    return {"BLOCK": block, "ROWS": max(1, 2048 // block), "num_warps": 8 if block > 2048 else 4}


def gradient_tiles(block: int) -> Tiles:
    return {"BLOCK": min(block, 256), "ROWS": max(16, 4096 // block), "num_warps": 8}


def mix_gradient_tiles(block: int) -> Tiles:
    return {"BLOCK": min(block, 512), "ROWS": 4, "num_warps": 2}


def mix_tiles(block: int, rows: int) -> Tiles:
    return {"BLOCK": block, "STAGES": 4, "num_warps": max(1, block // (1024 if rows < 132 else 2048))}


def step_mix_tiles(block: int, rows: int) -> Tiles:
    warps = max(1, min(16, block // 512))
    return {"BLOCK": block, "WARPS": warps, "num_warps": warps}


def top_k_tiles(block: int) -> Tiles:
    return {"num_warps": max(1, block // 128)}


def sort_tiles(tile: int) -> Tiles:
    """The sort's sizes follow the tile and not the tokens, so that no length of prompt needs a form of its own."""
    return {"BLOCK": 64, "num_warps": 4} if tile <= 8 else {"BLOCK": 512, "num_warps": 8}


def conv_tiles(block: int) -> Tiles:
    return {"BLOCK": min(block, 512), "STAGES": 4, "num_warps": 4}


def step_tiles(block: int) -> Tiles:
    return {"BLOCK": block, "ROWS": block, "num_warps": 4}


def scan_tiles(block: int, dtype: torch.dtype) -> Tiles:
    return {"ROWS": min(block, 64), "STAGES": 1 if dtype == torch.float32 else 3, "num_warps": 4}


def decode_tiles(dtype: torch.dtype) -> Tiles:
    if dtype == torch.float32 or not _is_hopper():
        return {"GROUP": 16, "KEYS": 16, "num_warps": 8}
    return {"GROUP": 32, "KEYS": 64, "num_warps": 4}


def index_tiles(dtype: torch.dtype, queries: int, heads: int) -> Tiles:
    columns, stages = (64, 1) if dtype == torch.float32 else (128, 3)
    if queries == 1:
        return {"QUERIES": 1, "SLOTS": 64, "RUN": 256, "STAGES": stages}
    return {"QUERIES": columns // heads, "SLOTS": 64, "RUN": 2048, "STAGES": stages}


def _sparse_tiles(dtype: torch.dtype, queries: int, **large: int) -> Tiles:
    """Few queries get small tiles, so that there are tasks for every multiprocessor."""
    if dtype == torch.float32 or queries < 8:
        return {"GROUP": 16, "SLOTS": 64, "DEPTH": 64, "STAGES": 2, "num_warps": 4}
    return {**large, "STAGES": 3, "num_warps": 4}


score_tiles = partial(_sparse_tiles, GROUP=128, SLOTS=128, DEPTH=64)
weigh_tiles = partial(_sparse_tiles, GROUP=32, SLOTS=32, DEPTH=512)


def row_tiles(outputs: int, inputs: int) -> Tiles:
    """`inputs` are those of the widest matrix. Long rows are read fastest by a task each."""
    if inputs > 1024:
        return (
            {"DEPTH": 1024, "ROWS": 1, "num_warps": 4} if outputs > 256 else {"DEPTH": 2048, "ROWS": 1, "num_warps": 8}
        )
    depth = 1024 if inputs > 512 else min(256, max(16, 1 << (inputs - 1).bit_length()))
    return {"DEPTH": depth, "ROWS": max(2, 1024 // depth), "num_warps": 4}


def goes_by_rows(rows: int, outputs: int) -> bool:
    """Says whether a quantised product has so few tiles that most multiprocessors would stay idle."""
    return rows == 1 or (rows <= 16 and outputs <= 1024)


def token_tiles() -> tuple[Tiles, Tiles]:
    """Gives the tiles of the first product, whose DEPTH counts words of eight weights, and of the second."""
    return {"ROWS": 2, "DEPTH": 512, "num_warps": 4}, {"ROWS": 2, "num_warps": 1}


def expert_tiles(pairs: int, experts: int, ptx: bool, inputs: int, outputs: int) -> Tiles:
    """DEPTH counts 16-bit words, of four weights each. PAIRS does not depend on the matrix."""
    tiles, few = _expert_tiles(pairs, experts, ptx), pairs <= 4 * experts
    if ptx and few and inputs <= 256:  # a slice's whole rows at once, since host memory gives short reads slowly
        tiles |= {"ROWS": 64, "DEPTH": 32 if inputs <= 128 else 64, "STAGES": 1}
    elif ptx and inputs <= 512:
        tiles |= {"ROWS": 64, "DEPTH": 32 if inputs % 128 == 0 else 16}
    elif ptx and few and outputs <= 512:
        tiles |= {"ROWS": 16, "DEPTH": 64, "num_warps": 2}
    return tiles


def _expert_tiles(pairs: int, experts: int, ptx: bool) -> Tiles:
    pairs_per_expert = pairs / experts
    if not ptx:
        return {"PAIRS": 16 if pairs_per_expert <= 16 else 64, "ROWS": 32, "DEPTH": 16, "STAGES": 2, "num_warps": 4}
    if pairs_per_expert <= 4 and pairs >= 64:  # with fewer, these tiles would leave multiprocessors idle
        return {"PAIRS": 8, "ROWS": 64, "DEPTH": 128, "STAGES": 3, "num_warps": 4}
    if pairs_per_expert <= 12:
        return {"PAIRS": 8 if pairs_per_expert <= 4 else 16, "ROWS": 32, "DEPTH": 64, "STAGES": 3, "num_warps": 4}
    return {"PAIRS": 32 if pairs_per_expert <= 24 else 64, "ROWS": 64, "DEPTH": 32, "STAGES": 3, "num_warps": 4}


def goes_wide(pairs_per_expert: float) -> bool:
    return pairs_per_expert > 24 and _is_hopper()


def wide_tiles(pairs_per_expert: float, dtype: torch.dtype) -> dict[str, Any]:
    """PAIRS lists the heights that a tile may have. Each is a power of two, or the sum of two.

    More RESULTS mean fewer reads of the rows from L2, but 256 of them leave registers for only 160 rows.
    """
    if dtype != torch.bfloat16:
        stages = 1 if dtype == torch.float32 else 2
        return {"PAIRS": (32, 48, 64, 128), "RESULTS": 128, "STAGES": stages, "num_warps": 8}
    if pairs_per_expert <= 56:  # two tasks fit a multiprocessor, and one multiplies while the other unpacks
        return {"PAIRS": (32, 64), "RESULTS": 128, "STAGES": 4, "num_warps": 4}
    if pairs_per_expert > 152:
        heights = (64, 128, 160, 192) if pairs_per_expert <= 192 else (32, 64, 128, 256)
        return {"PAIRS": heights, "RESULTS": 128, "STAGES": 3, "num_warps": 8}
    heights = (32, 64, 80, 96, 128) if pairs_per_expert <= 104 else (32, 64, 128, 144, 160)
    return {"PAIRS": heights, "RESULTS": 256, "STAGES": 3, "num_warps": 8}


def grouped_tiles(rows_per_group: float, results: int, dtype: torch.dtype) -> Tiles:
    """A task is PAIRS rows against RESULTS of a matrix's outputs, DEPTH inputs at a time."""
    if dtype == torch.float32:
        return {"PAIRS": 32, "RESULTS": 64, "DEPTH": 32, "STAGES": 2, "num_warps": 4}
    if rows_per_group <= 16:
        return {"PAIRS": 16, "RESULTS": 64, "DEPTH": 128, "STAGES": 3, "num_warps": 4}
    if results <= 64:  # an adapter's first factor, where the time goes into reading the rows
        return {"PAIRS": 64, "RESULTS": 64, "DEPTH": 128, "STAGES": 3, "num_warps": 4}
    if rows_per_group > 128 and _is_hopper():
        return {"PAIRS": 256, "RESULTS": 128, "DEPTH": 64, "STAGES": 3, "num_warps": 8}
    return {"PAIRS": 64, "RESULTS": 128, "DEPTH": 64, "STAGES": 3, "num_warps": 4}


def outer_tiles(dtype: torch.dtype) -> Tiles:
    return {"SIDE": 64 if dtype == torch.float32 else 128, "DEPTH": 32, "STAGES": 3, "num_warps": 4}
