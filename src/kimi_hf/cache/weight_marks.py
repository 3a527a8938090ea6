"""A mark of a model's weights and adapters, by which a cache knows what it was read with.

It reads the weights, since a fused optimiser or a write through `.data` leaves no other trace. Each matrix is
multiplied with one fixed vector, so a change that this misses is also within the rounding of the layer's output.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ..upstream.torch_internals import local_part, module_tables

_SMALL = 1 << 18  # elements, up to which tensors are joined, and share a launch
_JOINED, _ROW = 256, 1024  # tensors, and the elements of a row of them


@cache
def _probe(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.randn(size, generator=torch.Generator().manual_seed(0), device="cpu").to(device, dtype) / 32


def _by_row(x: Tensor) -> Tensor:
    """A number for each row."""
    if x.is_floating_point():
        return x.flatten(0, -2) @ _probe(x.shape[-1], x.dtype, x.device)
    rows = (x if x.is_contiguous() else x.mT).flatten(1)  # packed codes, which an NPU may hold transposed
    words = rows.shape[1] * rows.element_size() % 4 == 0 and rows.storage_offset() % 4 == 0
    return (rows.view(torch.int32) if words else rows).sum(1, dtype=torch.int32)


def _sketches(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    small: dict[Any, list[Tensor]] = defaultdict(list)
    for x in tensors:
        if x.numel() > _SMALL and x.dim() > 1:
            yield _by_row(x)
        else:
            small[x.device, x.dtype].append(x.flatten())
    for group in small.values():
        for start in range(0, len(group), _JOINED):
            part = group[start : start + _JOINED]
            yield _by_row(torch.cat([*part, part[0].new_zeros(-sum(map(len, part)) % _ROW)]).view(-1, _ROW))


@torch.no_grad()
def weights_mark(model: nn.Module) -> bytes:
    digest, tensors = hashlib.blake2b(digest_size=16), dict[int, Tensor]()
    for module in model.modules():
        own, parameters, buffers, *_ = module_tables(module)
        tensors |= {id(x): local_part(x) for table in (parameters, buffers) for x in table.values() if x is not None}
        if "base_layer" in own.get("_modules", ()):  # one of PEFT's
            state = (getattr(module, name, None) for name in ("active_adapters", "disable_adapters", "scaling"))
            digest.update(repr(tuple(state)).encode())
        if (hot := own.get("hot")) is not None:  # offloaded experts
            digest.update(hot.edition.bytes)
    if any(x.is_meta for x in tensors.values()):  # accelerate has them elsewhere
        digest.update(str(id(model)).encode())

    found: dict[torch.device, list[Tensor]] = defaultdict(list)
    with torch.autocast(next(iter(tensors.values())).device.type.replace("meta", "cpu"), enabled=False):
        for sketch in _sketches(x for x in tensors.values() if not x.is_meta):
            found[sketch.device].append(sketch.view(torch.uint8))
    for sketches in found.values():
        digest.update(torch.cat(sketches).cpu().numpy().data)
    return digest.digest()
