"""Multiplies a layer whose experts are split between its device and the host.

A step takes one of the routes in `cold_routes.py`. Otherwise Python directs the work: hot experts run in their slots,
and cold ones on the host's cores or over the link in waves, all at the same time.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..layers.checkpointing import kept_for_backward
from ..ops.graph_cuts import graph_break
from ..upstream.torch_internals import current_backward_pass
from .cold_routes import FEW_TOKENS, multiply_hot, route_for
from .device_products import Products
from .host_products import HostProducts, addresses_of, for_host, pack_routing, unpack_routing
from .hot_experts import HotExperts
from .memory_budget import WaveBuffer, experts_lock
from .own_pairs import OwnPairs
from .spec import Stacks, expert_bytes, layout_of

PAIRS_AT_ONCE = 1 << 18  # bounds the outputs that wait to be summed, 7 KB a pair for K3
_MOST_SKEW = 4  # times its share of the pairs that a rank may get within that bound
_QUICKLY_SENT = 1 << 26  # bytes of tokens
DENSE_ROWS = 8  # with so many rows for the average expert, nearly all are needed, and can be fetched ahead


def multiply_split(hot: HotExperts, products: Products, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    """Does what `Products.multiply` does, for offloaded experts. A choice beyond the last expert adds nothing."""
    with experts_lock:
        infers = not products.differentiates(x, weights)
        if hot.budget.hot_set.rehearsing and hot.index and len(x) > FEW_TOKENS:
            return multiply_hot(hot, products, x, experts, weights)
        if infers and (route := route_for(hot, products, x, experts)) is not None:
            return route.multiply(hot, products, x, experts, weights)
        if infers and len(x) <= FEW_TOKENS:
            out = multiply_hot(hot, products, x, experts, weights)
            return (graph_break(_cold_sum, x, experts, weights, _Call(hot, products)) + out).to(x.dtype)
        return graph_break(_many_tokens, x, experts, weights, _Call(hot, products))


def _cold_sum(x: Tensor, experts: Tensor, weights: Tensor, call: "_Call") -> Tensor:
    call.hand_over(pack_routing(x, experts, weights))
    return call.finish(x, weights)


def pairs_at_once(share: float) -> int:
    """Gives the pairs of all ranks in one piece of a layer's tokens, if a rank has this `share` of the experts."""
    return int(PAIRS_AT_ONCE / min(1, _MOST_SKEW * share))


def _many_tokens(x: Tensor, experts: Tensor, weights: Tensor, call: "_Call") -> Tensor:
    factors = [factor for adapter in call.products.adapters for factor in (adapter.a, adapter.b)]
    trains, tokens = call.products.differentiates(x, weights), pairs_at_once(call.share(experts)) // experts.shape[1]
    pieces = list(zip(*(tensor.split(tokens) for tensor in (x, experts, weights)), strict=True))
    outputs = [
        _InWaves.apply(call.hot, call.products, _Piece(trains, index == 0, index == len(pieces) - 1), *piece, *factors)
        for index, piece in enumerate(pieces)
    ]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


class _Piece(NamedTuple):
    """Describes some of a layer's tokens."""

    trains: bool
    is_first: bool
    is_last: bool


class _Wave(NamedTuple):
    stacks: Stacks
    pairs: Tensor  # the pairs that it serves, as indices into the flat choices
    rows: Tensor  # of their results, among the rank's own
    slots: Tensor  # [pairs, 1], their experts' entries in `stacks`
    members: Tensor  # the expert in each entry, for the adapters


class _Call:
    """A layer's work on one batch of tokens, as far as the host directs it. A captured step repeats it.

    In training it starts with the waves that earlier calls have sent or left for its layer.
    """

    def __init__(self, hot: HotExperts, products: Products, trains: bool = False) -> None:
        self.hot, self.products, self.trains = hot, products, trains
        self._sent: deque[tuple[list[int], WaveBuffer, Any]] = deque()  # waves on their way, with their arrivals
        self.own: OwnPairs | None = None  # once the routing is known

    def share(self, experts: Tensor) -> float:
        """Gives the share of these choices that is likely to be this rank's. Single choices were all sent to it."""
        return self.hot.share if experts.shape[1] > 1 else 1

    def host_for(self, x: Tensor) -> HostProducts | None:
        """Gives the host's kernel, unless the link would take longer over the tokens than it could save."""
        hot = self.hot
        cold = (hot.store.count - hot.count) * expert_bytes(hot.like)
        if self.trains or (hot.budget.link.streamed and x.nbytes > max(cold / 4, _QUICKLY_SENT)):
            return None
        return self.products.on_host(x)

    def hand_over(self, message: Tensor) -> None:
        """Sends the routing to the host, without waiting for it."""
        self.hot.budget.link.enter()
        self._sent.clear()
        self.own = None
        self._message, self._handed = self.hot.budget.link.fetch(message)

    def fetch_ahead(self, x: Tensor, experts: Tensor) -> None:
        """Starts on the likeliest cold experts while the device is still busy with what comes before the router."""
        hot, trains = self.hot, self.trains
        self._sent.extend(hot.budget.waves_of(hot) if trains else ())
        rows = experts.numel() * self.share(experts) / hot.store.count
        hot.budget.pin()
        if rows < DENSE_ROWS:
            return
        sent = {expert for wave, _, _ in self._sent for expert in wave}
        cold = [expert for expert in hot.ranked(hot=False) if expert not in sent]
        kept = for_host(hot, self.host_for(x), np.full(len(cold), rows), cold)
        self._send(cold[: len(cold) - kept])

    def fetch_for_neighbour(self, step: int, x: Tensor, experts: Tensor) -> None:
        """Starts on the cold experts of the layer so many further on, while the device still works on this one."""
        layers, index = self.hot.budget.layers, self.hot.index + step
        if 0 <= index < len(layers) and layout_of(layers[index].like) == layout_of(self.hot.like):
            _Call(layers[index], self.products, trains=True).fetch_ahead(x, experts)

    def _send(self, experts: list[int]) -> list[int]:
        """Fills the buffers that are not yet spoken for, and returns the experts that are left."""
        buffers = self.hot.budget.wave_buffers(self.hot.like) if experts else ()
        for buffer in sorted(buffers, key=lambda buffer: buffer.turn):  # the one filled first is free first
            if experts and all(buffer is not busy for _, busy, _ in self._sent):
                wave, experts = experts[: buffer.size], experts[buffer.size :]
                buffer.turn, buffer.holds = 1 + max(other.turn for other in buffers), None
                self._sent.append((wave, buffer, arrival := self.hot.upload(buffer.stacks, wave, buffer.free)))
                buffer.holds = (self.hot, wave, arrival) if self.trains else None
        return experts

    def routing(self, shape: torch.Size) -> tuple[OwnPairs, np.ndarray]:
        """Gives the rank's pairs and each expert's rows. This is the one point where the host waits for the device."""
        count = self.hot.store.count
        if self.own is None:
            self._handed.synchronize()
            self.own = OwnPairs.of(self._chosen(shape), count)
        return self.own, np.bincount(self.own.experts, minlength=count)[:count]

    def _chosen(self, shape: torch.Size) -> np.ndarray:
        return self._message.numpy()[: 4 * shape.numel()].view(np.int32).reshape(shape)

    def cold_by_rows(self, rows: np.ndarray) -> list[int]:
        """Lists the cold experts that are needed and not yet on their way, by rising `rows`."""
        needed = (rows > 0) & (self.hot.slot_of < 0)
        for wave, _, _ in self._sent:
            needed[wave] = False
        experts = np.flatnonzero(needed)
        return experts[np.argsort(rows[experts], kind="stable")].tolist()

    def finish(self, x: Tensor, weights: Tensor, with_hot: bool = False) -> Tensor:
        """Gives the sum over the cold experts, and if asked the hot ones: float32 [tokens, width]."""
        hot, products, host = self.hot, self.products, self.host_for(x)
        own, rows = self.routing(weights.shape)

        cold, result = self.cold_by_rows(rows), None
        ahead = [expert for wave, _, _ in self._sent for expert in wave]
        kept = min(len(cold), for_host(hot, host, rows[cold + ahead], cold + ahead))
        if host is not None and kept:
            theirs = np.full(len(rows) + 1, -1, np.int32)
            theirs[cold[:kept]] = cold[:kept]
            addresses = hot.store.addresses(cold[:kept], partial(addresses_of, products.spec))
            inputs, _, weight = unpack_routing(self._message, x, weights)
            tensors = addresses, inputs, torch.from_numpy(theirs[self._chosen(weights.shape)]), weight
            result = host.start(*tensors, x, products.adapters, products.ops)

        outputs = None
        for wave in self.waves(own, rows, cold[kept:], with_hot):
            inputs, weight = _by_pair(wave.pairs, weights, x)
            adapted = replace(products, adapters=[adapter.select(wave.members) for adapter in products.adapters])
            out = adapted.multiply(wave.stacks, inputs, wave.slots, weight)
            outputs = out.new_zeros(len(own.pairs), x.shape[1]) if outputs is None else outputs
            outputs.index_copy_(0, wave.rows, out)
        hot.budget.hot_set.count(hot, rows, len(x))
        link = hot.budget.link
        total = torch.zeros_like(x, dtype=torch.float32) if outputs is None else own.by_token(outputs, link.send)
        return total if result is None else total.add_(result().to(x.device, non_blocking=link.streamed))

    def waves(self, own: OwnPairs, rows: np.ndarray, cold: list[int], with_hot: bool) -> Iterator[_Wave]:
        """Yields each wave of experts.

        Queue a wave's work before asking for the next. Its buffer is then filled again, while later waves run.
        """
        hot, link = self.hot, self.hot.budget.link
        if not (cold or self._sent or with_hot):
            return
        cold = self._send(cold)
        size = max((buffer.size for _, buffer, _ in self._sent), default=1)
        groups = [wave for wave, _, _ in self._sent] + [cold[at : at + size] for at in range(0, len(cold), size)]
        in_slots = np.flatnonzero((hot.slot_of >= 0) & with_hot)
        slots = hot.no_slot if len(in_slots) else 0
        members = np.zeros(slots, np.int64)
        members[hot.slot_of[in_slots]] = in_slots

        # Each expert's wave and its entry there. The hot ones are wave 0, and the rest come last.
        wave_of, entry_of = np.full(len(rows) + 1, len(groups) + 1, np.int16), np.append(hot.slot_of, 0)
        wave_of[in_slots] = 0
        for number, group in enumerate(groups, 1):
            wave_of[group], entry_of[group] = number, np.arange(len(group))
        counts = np.bincount(by_row := wave_of[own.experts], minlength=len(groups) + 1)[: len(groups) + 1].tolist()
        order = np.argsort(by_row, kind="stable")[: sum(counts)]
        indices = link.send(np.concatenate([own.pairs[order], order, entry_of[own.experts[order]], members, *groups]))
        pairs, places, entries, everyone = indices.split([len(order)] * 3 + [len(indices) - 3 * len(order)])
        parts = [x.split(counts) for x in (pairs, places, entries.unsqueeze(1))]
        parts.append(everyone.split([slots, *map(len, groups)]))

        # The hot ones follow those that were fetched ahead, since until then the link has no buffer to fill.
        turns = list(enumerate(zip(*parts, strict=True)))
        turns.insert(len(self._sent), turns.pop(0))
        for number, part in turns:
            if number == 0:
                yield from [_Wave(hot.stacks, *part)] if counts[0] else ()
                continue
            group, buffer, arrival = self._sent[0]
            link.wait_for(arrival)
            try:
                if counts[number]:
                    yield _Wave({name: stack[: len(group)] for name, stack in buffer.stacks.items()}, *part)
            finally:
                buffer.free = link.mark()
            self._sent.popleft()
            cold = self._send(cold)


class _InWaves(torch.autograd.Function):
    """Multiplies experts in waves, and saves no expert for backward, since by then it may be elsewhere.

    Each pair's result has a row of its own until all are summed, because atomic adds would vary from run to run.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hot: HotExperts,
        products: Products,
        piece: _Piece,
        x: Tensor,
        experts: Tensor,
        weights: Tensor,
        *factors: Tensor,
    ) -> Tensor:
        ctx.hot, ctx.products, ctx.piece, ctx.own = hot, products, piece, None
        ctx.save_for_backward(x, experts, weights, *factors)

        def compute() -> Tensor:
            call = _Call(hot, products, piece.trains)
            call.hand_over(pack_routing(x if call.host_for(x) else None, experts, weights))
            call.fetch_ahead(x, experts)
            total, ctx.own = call.finish(x, weights, with_hot=True), call.own
            if piece.trains and piece.is_last and current_backward_pass() < 0:  # or its own backward comes next
                call.fetch_for_neighbour(1, x, experts)
            return total.to(x.dtype)

        return kept_for_backward(compute)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, experts, weights, *factors = ctx.saved_tensors
        link, weight_grads = ctx.hot.budget.link, weights.new_zeros(experts.numel(), 1)
        factor_grads = [torch.zeros_like(factor) for factor in factors]
        with experts_lock:
            call = _Call(ctx.hot, ctx.products, trains=True)
            link.enter()
            call.own = ctx.own
            if call.own is None:  # reentrant checkpointing has lost it with the first pass
                call.hand_over(pack_routing(None, experts, weights))
            call.fetch_ahead(x, experts)
            own, rows = call.routing(experts.shape)
            x_grads = x.new_zeros(len(own.pairs), x.shape[1])
            for wave in call.waves(own, rows, call.cold_by_rows(rows), with_hot=True):
                wave_grad, *inputs = _by_pair(wave.pairs, weights, grad, x)
                selected = (factor.index_select(0, wave.members) for factor in factors)
                leaves = [tensor.detach().requires_grad_() for tensor in (*inputs, *selected)]
                by_adapter = zip(ctx.products.adapters, leaves[2::2], leaves[3::2], strict=True)
                adapters = [adapter._replace(a=a, b=b) for adapter, a, b in by_adapter]
                products = replace(ctx.products, adapters=adapters, only_for_gradients=True)
                with torch.enable_grad():
                    out = products.multiply(wave.stacks, leaves[0], wave.slots, leaves[1])
                x_grad, weight_grad, *selected_grads = torch.autograd.grad(out, leaves, wave_grad)
                for total, selected_grad in zip(factor_grads, selected_grads, strict=True):
                    total.index_add_(0, wave.members, selected_grad)
                x_grads.index_copy_(0, wave.rows, x_grad)
                weight_grads.index_copy_(0, wave.pairs, weight_grad)
            x_grad = own.by_token(x_grads, link.send).to(x.dtype)
            if ctx.piece.is_first:
                call.fetch_for_neighbour(-1, x, experts)
        return None, None, None, x_grad, None, weight_grads.view(weights.shape), *factor_grads


def _by_pair(pairs: Tensor, weights: Tensor, *by_token: Tensor) -> tuple[Tensor, ...]:
    """Gives each pair's row of each of `by_token`, and then its weight."""
    tokens = pairs // weights.shape[1]
    return *(x.index_select(0, tokens) for x in by_token), weights.reshape(-1, 1).index_select(0, pairs)
