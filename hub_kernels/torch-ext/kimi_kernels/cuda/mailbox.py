"""Small copies between the device and pinned memory. On a copy engine they would queue behind whole experts."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.launch import cdiv, launch

_BLOCK = 1024


@triton.jit(do_not_specialize=["tasks", "size"])
def _copy_words(tasks, NEAR, PINNED, size, SENDS: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if SENDS:
        tl.store(PINNED + at, tl.load(NEAR + at, at < size), at < size)
    else:  # the host has written it since the last read, so no cache may answer
        tl.store(NEAR + at, tl.load(PINNED + at, at < size, volatile=True), at < size)


def copy_words(target: Tensor, source: Tensor) -> None:
    """Copies between two contiguous tensors of the same multiple of four bytes, one of which is in pinned memory."""
    near, pinned = (x.view(-1).view(torch.int32) for x in ((source, target) if target.is_cpu else (target, source)))
    launch(_copy_words, cdiv(len(near), _BLOCK), near, pinned, len(near), target.is_cpu, _BLOCK)
