"""How large the runner's pools start, and how large the scheduler's may grow."""

from collections.abc import Callable

import torch
from transformers import PreTrainedModel

from ..cache.attention_layers import PAGE
from ..cache.pages import PoolLayout
from ..experts.memory_budget import free_memory
from ..layers.ranks import local
from ..parallel.memory import PREFILL_CHUNK, RUNTIME_SHARE, Workload, available_on_host
from ..parallel.ranks import Peers

_FIRST_POOL = 32768  # tokens, unless they would take more than the next share of the weights' bytes
_FIRST_SLOTS = 17  # one is for the rows that fill a step up
_FIRST_POOL_SHARE = 1 / 32
_LARGEST_KEPT_POOL = 4 << 30  # bytes on a device. A larger one is freed after use, and its graphs with it.
_ROWS_SHARE = 1 / 2  # of what a device can spare. A prompt is held twice while it moves into the pool.


def first_size(decoder: PreTrainedModel, layout: PoolLayout) -> tuple[int, int]:
    """Gives slots and pages. A pool starts roomy, since growing drops the graphs."""
    weights = sum(local(x).nbytes for x in decoder.parameters())
    weights += sum(stack.nbytes for x in decoder._offloaded for stack in x.hot.stacks.values())
    spare = int(_FIRST_POOL_SHARE * weights)
    slots = min(_FIRST_SLOTS, spare // 4 // max(1, layout.nbytes(1, 0)))
    return slots, min(_FIRST_POOL // PAGE, spare // max(1, layout.nbytes(0, 1)))


def too_large_to_keep(layout: PoolLayout, slots: int, pages: int) -> bool:
    return max(layout.nbytes(slots, pages, device) for device in layout.devices) > _LARGEST_KEPT_POOL


def most_pages(decoder: PreTrainedModel, layout: PoolLayout, kept: Callable[[torch.device], int], peers: Peers) -> int:
    """Gives the same budget on every rank. `kept` has the bytes of the present pools. Hot experts give way to it."""
    budgets = {x.hot.budget.device: x.hot.budget for x in decoder._offloaded if x.hot.budget.headroom is not None}
    most, chunk = 2**31 - 1, Workload(decoder, PREFILL_CHUNK, 1)
    for device in layout.devices:
        if (budget := budgets.get(device)) is not None:
            spare = budget.most_for_a_pass - chunk.activations - int(RUNTIME_SHARE * budget.total)
        else:
            free = free_memory(device)
            spare = kept(device) + (available_on_host() if free is None else free)
        most = min(most, int(_ROWS_SHARE * spare) // max(1, layout.nbytes(0, 1, device)))
    return max(1, peers.smallest(most))


def make_room(decoder: PreTrainedModel, needed: Callable[[torch.device], int]) -> None:
    """Has hot experts give way to so many bytes on each device."""
    for budget in dict.fromkeys(x.hot.budget for x in decoder._offloaded):
        budget.fit(needed(budget.device) + int(RUNTIME_SHARE * budget.total), may_grow=False)
