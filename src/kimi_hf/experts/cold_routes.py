"""Runs a step's cold experts with no Python between the launches, so that a graph can hold them.

There are two routes. The device reads them from mapped host memory, or a callback on its stream has the host's cores
multiply them. Fixed rates choose one, or a share for each. A prompt on small experts does not wait for its routing
either: the device gathers the experts that the prompt uses, or for a long prompt all of them are sent ahead.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..ops.graph_cuts import untraced
from .device_products import Products
from .host_products import HostProducts, addresses_of, for_host, pack_routing, rates_for, unpack_routing
from .hot_experts import HotExperts
from .hot_set import MOST_EMPTY
from .route_checks import calls_back, gathering_kernel, in_place_kernel
from .runtimes import runtime_of
from .spec import expert_bytes

FEW_TOKENS = 64  # up to so many make a step
_MOST_ROWS = 24  # of the average expert. Up to so many, a prompt has the device fetch only the cold experts it uses
_MOST_COPIED = 160 << 20  # bytes


class _HostJob:
    """One layer's work on the host's cores, for tokens of one shape."""

    def __init__(self, hot: HotExperts, host: HostProducts, x: Tensor, experts: Tensor) -> None:
        self._hot, self._link, self._runtime = hot, hot.budget.link, runtime_of(x.device)
        self._message, self._out = self._link.mailbox(8 * experts.numel() + x.nbytes, x.shape)
        addresses = hot.store.locate_all(np.flatnonzero(hot.slot_of < 0), partial(addresses_of, host.spec))
        self._job = host.job(addresses, *unpack_routing(self._message, x, experts), x.device, out=self._out)
        hot.budget.hot_set.check_host = host.kernel.cores.check

    def start(self, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        """Starts the sum over these choices on the host. The tensor is valid after `link.join`; the device goes on."""
        assert self._runtime is not None
        message, out = pack_routing(x, experts, weights), torch.empty_like(x, dtype=torch.float32)
        self._sent = message  # its memory must not be used again before the other stream has read it
        with self._link.beside():
            untraced(self._link.post, self._message, message)
            self._runtime.call_on_stream(*self._job.callback())
            untraced(self._link.post, out, self._out)
        return out

    def __del__(self) -> None:
        self._link.drain()  # a callback may still be queued


@dataclass(frozen=True)
class Route:
    link_share: float  # of the cold experts that a step uses. The host's cores take the others.
    job: _HostJob | None = None
    in_place: Any = None  # the kernel that multiplies experts wherever they lie
    gather: Any = None  # or else the kernel that copies them to the device
    ahead: bool = False  # or else whether all are copied, while earlier layers run

    def multiply(self, hot: HotExperts, products: Products, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        """Does what `Products.multiply` does, by this route. A choice beyond the last expert adds nothing."""
        hot.chosen, none, on_host = experts, hot.store.count, None
        try:
            if self.job is not None:
                theirs = _cold(hot, experts)
                if self.link_share:  # the host has the first, and from then on the two take turns by their shares
                    turn = _turns(experts, theirs, none) * self.link_share
                    theirs = theirs & ((turn + self.link_share).floor() == turn.floor())
                on_host = self.job.start(x, experts.masked_fill(~theirs, none), weights)
                experts = experts.masked_fill(theirs, none)
            if self.in_place is not None:
                out = self.in_place(x, experts, weights, hot.budget.hot_set.tables(hot)[1], products, hot.like)
            elif self.gather is not None and _gathers_all(hot, experts):
                out = self._gathered(hot, products, x, experts, weights, experts < none)
            elif self.ahead:
                out = _with_all_sent(hot, products, x, experts, weights)
            else:
                out = multiply_hot(hot, products, x, experts, weights)
                if self.gather is not None:
                    out = out + self._gathered(hot, products, x, experts, weights, _cold(hot, experts))
        finally:
            if self.job is not None:
                hot.budget.link.join()
        return out if on_host is None else (on_host + out).to(x.dtype)

    def _gathered(
        self, hot: HotExperts, products: Products, x: Tensor, experts: Tensor, weights: Tensor, wanted: Tensor
    ) -> Tensor:
        """Copies the expert of each choice that is `wanted`, once, and multiplies the copies."""
        none, most = hot.store.count, experts.numel() if _gathers_all(hot, experts) else _most_cold(hot, experts)
        if len(x) == 1 and most == experts.numel():  # a token's experts all differ
            entries = torch.arange(most, dtype=torch.int32, device=x.device).where(wanted, most + 1)
            members = experts.where(wanted, none).flatten()
        else:
            entries = torch.where(wanted, _turns(experts, wanted, none), most + 1).int()
            members = experts.new_full((most + 2,), none).scatter_(0, entries.flatten().long(), experts.flatten())
        addresses = hot.budget.hot_set.tables(hot)[1].index_select(0, members[:most])
        stacks = {name: self.gather(addresses[:, at], like) for at, (name, like) in enumerate(hot.like.items())}
        numbers = experts.clamp_max(none - 1) if products.adapters else None
        return products.multiply(stacks, x, entries, weights, partial=True, adapted_as=numbers)


def _with_all_sent(hot: HotExperts, products: Products, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    """Sends all cold experts. Layers take turns with the buffers, so the link fills some while one is multiplied."""
    link, buffers, cold = hot.budget.link, hot.budget.wave_buffers(hot.like), np.flatnonzero(hot.slot_of < 0)
    buffer, away = buffers[hot.index % len(buffers)], _cold(hot, torch.arange(hot.store.count + 1, device=x.device))
    entry_of = torch.where(away, away.float().cumsum(0) - 1, len(cold)).int()
    entries = entry_of.index_select(0, experts.flatten()).view(experts.shape)
    buffer.holds = None
    arrival = hot.upload(buffer.stacks, cold.tolist(), buffer.free)
    try:
        out = multiply_hot(hot, products, x, experts, weights)
        link.wait_for(arrival)
        stacks = {name: stack[: len(cold)] for name, stack in buffer.stacks.items()}
        return out + products.multiply(stacks, x, entries, weights, partial=True)
    finally:
        buffer.free = link.mark()


def multiply_hot(hot: HotExperts, products: Products, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    """Sums over the chosen experts that are in slots, without the host's knowing the choices."""
    if not hot.count:
        return torch.zeros_like(x)
    numbers = experts.clamp_max(hot.store.count - 1) if products.adapters else None
    return products.multiply(hot.stacks, x, _slots(hot, experts), weights, partial=True, adapted_as=numbers)


def _slots(hot: HotExperts, experts: Tensor) -> Tensor:
    return hot.budget.hot_set.tables(hot)[0].index_select(0, experts.flatten()).view(experts.shape)


def _cold(hot: HotExperts, experts: Tensor) -> Tensor:
    return (_slots(hot, experts) == hot.no_slot) & (experts < hot.store.count)


def _turns(experts: Tensor, marked: Tensor, count: int) -> Tensor:
    """Counts, for each marked choice, the marked experts with lower numbers. The counts are floats, to suit an NPU."""
    flat = experts.flatten()
    used = flat.new_zeros(count + 1, dtype=torch.float32).scatter_(0, flat.long(), marked.flatten().float())
    return (used.cumsum(0) - 1).index_select(0, flat).view(experts.shape)


def _gathers_all(hot: HotExperts, experts: Tensor) -> bool:
    """Says whether copying the hot experts too costs less than a product of their own."""
    small = experts.numel() * expert_bytes(hot.like) <= min(_MOST_COPIED, hot.budget.transit)
    return small and all(stack.is_contiguous() for stack in hot.like.values())


def _most_cold(hot: HotExperts, experts: Tensor) -> int:
    """Bounds the cold experts that these choices can use. Each swap that is under way makes one more expert cold."""
    return min(experts.numel(), hot.store.count - hot.count + min(hot.count, MOST_EMPTY))


def route_for(hot: HotExperts, products: Products, x: Tensor, experts: Tensor) -> Route | None:
    """Gives the cold experts' route, or None if the host must see the routing and direct them by it."""
    if len(x) > FEW_TOKENS:
        if products.adapters or hot.count == hot.store.count:
            return None
        rows = experts.numel() * hot.share / hot.store.count
        return (
            _sent_ahead(hot, products, x, rows)
            if rows > _MOST_ROWS
            else untraced(_choose, hot, products, x, experts, False)
        )
    if (key := (experts.shape, x.dtype, products.use_kernels, bool(products.adapters))) not in hot.routes:
        hot.routes[key] = untraced(_choose, hot, products, x, experts, True)
    untraced(hot.budget.hot_set.publish)
    return hot.routes[key]


def _sent_ahead(hot: HotExperts, products: Products, x: Tensor, rows: float) -> Route | None:
    """Gives the route that sends all cold experts ahead, if one buffer holds them and the cores would take few."""
    cold, budget = np.flatnonzero(hot.slot_of < 0), hot.budget
    if not (budget.link.streamed and products.fused(hot.like, x) and hot.share == 1):
        return None
    budget.pin()
    host = products.on_host(x)
    few = (
        rates_for(host, hot).link_suffices
        or for_host(hot, host, np.full(len(cold), rows), cold.tolist()) < len(cold) / 8
    )
    budget.hot_set.publish()
    return Route(1.0, ahead=True) if few and len(cold) <= budget.wave_buffers(hot.like)[0].size else None


def _choose(hot: HotExperts, products: Products, x: Tensor, experts: Tensor, step: bool) -> Route | None:
    if hot.count == hot.store.count:
        return Route(0.0)
    if not products.use_kernels or runtime_of(x.device) is None:
        return None
    store, each = hot.store, expert_bytes(hot.like)
    host = products.on_host(x) if store.mapped or store.holds(hot.slot_of < 0) else None
    rates = rates_for(host, hot)
    if not step and not rates.link_suffices:
        return None
    if not step or products.adapters or (host is not None and not calls_back(x.device)):
        host = None
    cold = experts.numel() * hot.share * (1 - hot.count / store.count)
    share = rates.link_share(min(cold, store.count - hot.count) * each) if host else 1.0
    kernels = _link_kernels(hot, products, x, experts, step) if share else {}
    if not kernels and host is None:
        return None
    job = _HostJob(hot, host, x, experts) if host is not None and (share < 1 or not kernels) else None
    hot.budget.hot_set.publish()
    return Route(share if kernels else 0.0, job, **kernels)


def _link_kernels(hot: HotExperts, products: Products, x: Tensor, experts: Tensor, step: bool) -> dict[str, Any]:
    """Gives the kernel by which the device can read the cold experts, if any, under its name in `Route`."""
    if not hot.store.holds(hot.slot_of < 0) or (gather := gathering_kernel(x.device)) is None:
        return {}
    if step and (in_place := in_place_kernel(products, hot.like, x)) is not None:
        kernels = {"in_place": in_place}
    elif _most_cold(hot, experts) * expert_bytes(hot.like) <= hot.budget.transit:
        kernels = {"gather": gather}
    else:
        return {}
    return kernels if hot.budget.pin() else {}
