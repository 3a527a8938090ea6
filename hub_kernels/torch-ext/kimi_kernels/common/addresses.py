"""Reading experts by their addresses, which may be in the device's slots or in mapped host memory."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import target
from .launch import block_for, cdiv, launch


@triton.jit
def entry_of(STACK, TABLE, table_stride, expert, COLUMN: tl.constexpr, SIZE: tl.constexpr):
    """Points to an expert's SIZE elements: in STACK, or at the address in that COLUMN of TABLE, aligned to 16 bytes."""
    if TABLE is None:
        return STACK + tl.cast(expert, tl.int64) * SIZE
    else:
        return tl.multiple_of(tl.load(TABLE + expert * table_stride + COLUMN).to(STACK.dtype), 16)


def for_down(table: Tensor | None) -> Tensor | None:
    """Gives the second half of a table's columns, which are the down matrices'."""
    return None if table is None else table[:, table.shape[1] // 2 :]


def placeholders(like: list[Tensor], device: torch.device) -> list[Tensor]:
    """Gives tensors with these types and shapes but for the first axis, to pass beside a table."""
    return [torch.empty(x.shape[-1], dtype=x.dtype, device=device).expand(1, *x.shape[1:]) for x in like]


@triton.jit(do_not_specialize=["tasks", "count"])
def _gather(tasks, OUT, ADDRESSES, count, stride, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    blocks: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        entry, at = task // blocks, task % blocks * BLOCK + tl.arange(0, BLOCK)
        out = OUT + tl.cast(entry, tl.int64) * SIZE
        if entry == count:
            tl.store(out + at, tl.zeros((BLOCK,), OUT.dtype.element_ty), at < SIZE)
        elif tl.load(ADDRESSES + entry * stride) != 0:
            tl.store(out + at, tl.load(entry_of(OUT, ADDRESSES, stride, entry, 0, SIZE) + at, at < SIZE), at < SIZE)


def gather_entries(addresses: Tensor, like: Tensor) -> Tensor:
    """Copies an entry like those of `like` from each address into a new stack, and adds a last entry of zeros.

    An address of 0 leaves its entry unwritten.
    """
    out = torch.empty(len(addresses) + 1, *like.shape[1:], dtype=like.dtype, device=addresses.device)
    words = out.flatten(1).view(torch.uint8 if out[0].nbytes % 4 else torch.int32)
    block = min(block_for(words.shape[1]), target.GATHER_BLOCK)
    tasks = len(out) * cdiv(words.shape[1], block)
    launch(_gather, tasks, words, addresses, len(addresses), addresses.stride(0), words.shape[1], block)
    return out
