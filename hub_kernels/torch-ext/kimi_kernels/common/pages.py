"""Finding a row's cached tokens, in a tensor with a row for each or in a pool of pages."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from .launch import require

PAGE = 128  # slots. No tile of keys crosses a page.
_PAGE = tl.constexpr(PAGE)


@triton.jit
def slots_in_use(LENGTH, length_stride, row, slots):
    return slots if LENGTH is None else tl.minimum(tl.load(LENGTH + row * length_stride).to(tl.int32), slots)


@triton.jit
def locate(PAGES, row, slot, slots):
    """Gives the int64 indices of a row's slot along the cache's first two axes."""
    if PAGES is None:
        return tl.cast(row, tl.int64), tl.cast(slot, tl.int64)
    else:
        page = tl.load(PAGES + row * (slots // _PAGE) + tl.cast(slot, tl.int32) // _PAGE)
        return page.to(tl.int64), (tl.cast(slot, tl.int32) % _PAGE).to(tl.int64)


def slots_of(cache: Tensor, pages: Tensor | None) -> int:
    """Gives the most slots that a row can have."""
    require(pages is None or (cache.shape[1] == PAGE and pages.is_contiguous()), f"pages of {PAGE} slots")
    return cache.shape[1] * (1 if pages is None else pages.shape[1])


def length_and_stride(length: Tensor | None) -> tuple[Tensor | None, int]:
    """Gives the lengths and their stride, which is 0 if one length serves all rows."""
    return length, length.stride(0) if length is not None and length.numel() > 1 else 0
