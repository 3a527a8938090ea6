"""Reads a rank's slice of every expert.

A slice has a piece of each page of the down matrix. So each rank reads a run of whole experts, and they exchange.
"""

from collections.abc import Callable, Iterator, Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from ..layers.ranks import Ranks
from .link import Link, Upload
from .spec import Parts, Stacks, entries_of
from .store import entry_in, packed_size

_AT_ONCE = 1 << 28  # bytes of whole experts that a rank reads for one exchange


def _by_rank(name: str, whole: Tensor, axes: Mapping[str, int], ranks: int) -> Tensor:
    """Views [experts, ...] as [ranks, experts, a slice's shape with its gate and up rows on an axis of their own]."""
    halves = whole.unflatten(1, (2 if name.startswith("gate_up") else 1, -1))
    if name not in axes:
        return halves.expand(ranks, *halves.shape)
    return halves.unflatten(axes[name] + 2, (ranks, -1)).movedim(axes[name] + 2, 0)


def slice_of(whole: Parts, axes: Mapping[str, int], ranks: Ranks) -> Parts:
    """Copies this rank's slice of one expert, which `axes` describe. It reads no other rows of the gate and up."""
    own = {}
    for name, parts in whole.items():
        halves = parts[0].chunk(2) if len(parts) == 1 and name.startswith("gate_up") else parts
        own[name] = [torch.cat([ranks.own(x, axes[name]) if name in axes else x for x in halves])]
    return own


def exchanged_slices(
    read: Callable[[int], Parts],
    experts: range,
    whole: Stacks,  # the shapes and types of whole experts; `own` has those of slices
    own: Stacks,
    axes: Mapping[str, int],
    ranks: Ranks,
    link: Link,
) -> Iterator[tuple[range, Stacks]]:
    """Yields runs of the `experts`, counted from the first, with this rank's slices of them on its device."""
    each = -(-len(experts) // ranks.size)  # that a rank reads
    at_once = min(each, max(1, _AT_ONCE // packed_size(whole)))
    staged = {name: torch.empty(at_once, *x.shape[1:], dtype=x.dtype, device=link.device) for name, x in whole.items()}
    sent = torch.empty(ranks.size, at_once, packed_size(own), dtype=torch.uint8, device=link.device)
    for start in range(0, each, at_once):
        runs = [range(len(experts))[rank * each :][:each][start:][:at_once] for rank in range(ranks.size)]
        pairs = zip(entries_of(staged), runs[ranks.rank], strict=False)
        copies = (Upload(whole, entry, read(experts[number]), False) for entry, number in pairs)
        link.wait_for(link.upload(copies, link.mark(), urgent=True))
        for name, target in entry_in(sent, own).items():
            source = _by_rank(name, staged[name], axes, ranks.size)
            target.view(source.shape).copy_(source)
        dist.all_to_all_single(received := torch.empty_like(sent), sent, group=ranks.group)
        yield from ((run, entry_in(part[: len(run)], own)) for run, part in zip(runs, received, strict=True) if run)
