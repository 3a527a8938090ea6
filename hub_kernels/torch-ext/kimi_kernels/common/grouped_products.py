"""Products of groups of rows with a matrix each, float or quantised, in either direction."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import target
from .decoding import code_values, repeat_columns, scale_values
from .launch import block_for, cdiv, from_planes, launch, require, require_float, to_planes
from .primitives import finished
from .routing import cut_into_tiles, group_bounds, read_tile


@triton.jit
def _weights(
    CODES, SCALES, plane, first_row, first_column, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    CODING: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """Loads one plane of a [ROWS, COLUMNS] tile of [HEIGHT, WIDTH] codes.

    SPAN outputs and GROUP columns share a scale.
    """
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    row_exists = row < HEIGHT - first_row if HEIGHT % ROWS else tl.full(row.shape, True, tl.int1)
    inside = row_exists & (column < WIDTH - first_column) if WIDTH % COLUMNS else row_exists
    codes = tl.load(CODES + first_row * WIDTH + first_column + row * WIDTH + column, inside, 0)
    if SCALES is None:
        return codes
    else:
        groups: tl.constexpr = (WIDTH + GROUP - 1) // GROUP
        if CODING == "int4_rows":
            scales = SCALES + (2 * first_row + plane) * groups + row * (2 * groups)
        else:
            scales = SCALES + first_row // SPAN * groups + (row * groups if SPAN == 1 else 0)
        first_group = first_column // GROUP
        if groups == 1 or GROUP >= COLUMNS:
            scales += first_group
            factors = scale_values(tl.load(scales, row_exists, 0) if SPAN == 1 else tl.load(scales))
        else:
            group = tl.arange(0, COLUMNS // GROUP)[None, :]
            scaled = row_exists & (group < groups - first_group) if WIDTH % COLUMNS else row_exists
            factors = repeat_columns(scale_values(tl.load(scales + first_group + group, scaled, 0)), GROUP)
        return code_values(codes.to(tl.int32) >> 4 * plane, CODING) * factors


@triton.jit(do_not_specialize=["tasks", "rows"])
def _grouped(
    tasks, X, CODES, SCALES, TILES, OUT, rows, scales_each,
    CODING: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr, GROUP: tl.constexpr,
    TRANSPOSED: tl.constexpr, READ_PLANES: tl.constexpr, WRITTEN_PLANES: tl.constexpr, PRECISION: tl.constexpr,
    PAIRS: tl.constexpr, RESULTS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """A task is a tile of one group's rows against RESULTS of its matrix's rows, or transposed, of its columns."""
    read: tl.constexpr = HEIGHT if TRANSPOSED else WIDTH
    written: tl.constexpr = WIDTH if TRANSPOSED else HEIGHT
    blocks: tl.constexpr = (written + RESULTS - 1) // RESULTS * WRITTEN_PLANES
    member, along, result = tl.arange(0, PAIRS)[:, None], tl.arange(0, DEPTH)[None, :], tl.arange(0, RESULTS)[None, :]
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        tile, block = task // blocks, task % blocks
        if TILES is None:
            group, start, count = 0, tile * PAIRS, rows - tile * PAIRS
        else:
            group, start, count = read_tile(TILES, tile)
        if count > 0:
            codes = CODES + tl.cast(group, tl.int64) * (HEIGHT * WIDTH)
            scales = None if SCALES is None else SCALES + tl.cast(group, tl.int64) * scales_each
            first, written_plane = block // WRITTEN_PLANES * RESULTS, block % WRITTEN_PLANES
            x = X + tl.cast(start, tl.int64) * (read * READ_PLANES) + member * (read * READ_PLANES) + along

            total = tl.zeros((RESULTS, PAIRS), tl.float32)
            for step in tl.range(0, (read + DEPTH - 1) // DEPTH * READ_PLANES, num_stages=STAGES):
                k, read_plane = step // READ_PLANES * DEPTH, step % READ_PLANES
                wanted = (member < count) & (along < read - k) if read % DEPTH else member < count
                inputs = tl.load(x + read_plane * read + k, wanted, 0.0)
                plane = read_plane if READ_PLANES > 1 else written_plane
                if TRANSPOSED:
                    w = _weights(codes, scales, plane, k, first, DEPTH, RESULTS, CODING, HEIGHT, WIDTH, SPAN, GROUP)
                    w = tl.trans(w.to(inputs.dtype))
                else:
                    w = _weights(codes, scales, plane, first, k, RESULTS, DEPTH, CODING, HEIGHT, WIDTH, SPAN, GROUP)
                    w = w.to(inputs.dtype)
                total = tl.dot(w, tl.trans(inputs), total, input_precision=PRECISION)
                if SCALES is not None:
                    total = finished(total)

            out = OUT + tl.cast(start, tl.int64) * (written * WRITTEN_PLANES) + written_plane * written + first
            stored = (member < count) & (result < written - first)
            tl.store(
                out + member * (written * WRITTEN_PLANES) + result, tl.trans(total.to(OUT.dtype.element_ty)), stored
            )


def _multiply(
    x: Tensor,
    codes: Tensor,
    scales: Tensor | None,
    ends: Tensor | None,
    coding: str,
    block: list[int],
    transposed: bool,
) -> Tensor:
    require_float(x)
    (rows, _), (groups, height, width) = x.shape, codes.shape
    require(height * width < 2**31, "under 2^31 codes in a matrix")
    input_planes, output_planes = 2 if coding in ("e2m1", "int4") else 1, 2 if coding == "int4_rows" else 1
    span, group = block[0], block[1] // input_planes
    require(group >= width or group == block_for(group, 1), "a power of two of inputs to a scale, or all")
    require(span == 1 or (span == group == block_for(span) and output_planes == 1), "square blocks of 16, 32, 64, ...")

    by_input, by_output = (width, input_planes), (height, output_planes)
    (read, read_planes), (written, written_planes) = (by_output, by_input) if transposed else (by_input, by_output)
    sizes = target.grouped_tiles(rows / groups, written, x.dtype)
    for name, extent in (("DEPTH", read), ("RESULTS", written)):
        sizes[name] = min(sizes[name], block_for(extent), span if span > 1 else sizes[name])
    tiles = None if ends is None else cut_into_tiles(ends, rows, sizes["PAIRS"])
    tile_count = cdiv(rows, sizes["PAIRS"]) if tiles is None else len(tiles)
    out = x.new_empty(rows, written * written_planes)
    launch(
        _grouped, tile_count * cdiv(written, sizes["RESULTS"]) * written_planes,
        to_planes(x, read_planes), codes, scales, tiles, out, rows, 0 if scales is None else scales[0].numel(),
        coding, height, width, span, group, transposed, read_planes, written_planes, target.precision(x.dtype), **sizes,
    )  # fmt: skip
    return from_planes(out, written_planes)


def packed_linear(
    x: Tensor, codes: Tensor, scales: Tensor, ends: Tensor | None, coding: str, block: list[int], transposed: bool
) -> Tensor:
    codes, scales = codes.contiguous(), scales.contiguous()
    return _multiply(x, codes.view(torch.uint8) if coding == "int4" else codes, scales, ends, coding, block, transposed)


def grouped_linear(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    transposed = weight.mT.is_contiguous()  # as it is in backward
    return _multiply(x, (weight.mT if transposed else weight).contiguous(), None, ends, "float", [1, 1], transposed)


@triton.jit(do_not_specialize=["tasks"])
def _outer(
    tasks, LEFT, RIGHT, ENDS, OUT, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """A task is a tile of one group's result, summed over all its rows."""
    down: tl.constexpr = (HEIGHT + ROWS - 1) // ROWS
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    member = tl.arange(0, DEPTH)[:, None]
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        group = task // (down * across)
        row, column = task // across % down * ROWS + tl.arange(0, ROWS), task % across * COLUMNS + tl.arange(0, COLUMNS)
        start, end = group_bounds(ENDS, group)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for at in tl.range(start, end, DEPTH, num_stages=STAGES):
            first, present = tl.cast(at, tl.int64), member < end - at
            left = tl.load(
                LEFT + first * HEIGHT + member * HEIGHT + row[None, :], present & (row[None, :] < HEIGHT), 0.0
            )
            right = tl.load(
                RIGHT + first * WIDTH + member * WIDTH + column[None, :], present & (column[None, :] < WIDTH), 0.0
            )
            total = tl.dot(tl.trans(left), right, total, input_precision=PRECISION)
        out = OUT + tl.cast(group, tl.int64) * (HEIGHT * WIDTH) + row[:, None] * WIDTH + column[None, :]
        tl.store(out, total.to(OUT.dtype.element_ty), (row[:, None] < HEIGHT) & (column[None, :] < WIDTH))


def grouped_outer(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    require_float(left)
    height, width, sizes = left.shape[1], right.shape[1], target.outer_tiles(left.dtype)
    side = sizes.pop("SIDE")
    rows, columns = min(side, block_for(height)), min(side, block_for(width))
    out = left.new_empty(len(ends), height, width)
    launch(
        _outer, len(ends) * cdiv(height, rows) * cdiv(width, columns), left.contiguous(), right.contiguous(),
        ends.contiguous(), out, height, width, target.precision(left.dtype), rows, columns, **sizes,
    )  # fmt: skip
    return out
