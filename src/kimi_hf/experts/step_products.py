"""The cold experts of a decoding step, mostly on the host's cores.

The device waits from the moment that the routing arrives until the host's sum is back, in every layer. So all that
can be is prepared beforehand, and kept for the next replay, and bookkeeping waits until the workers have started.
A GPU and the workers can wait for each other by themselves. Python then runs a layer ahead, and neither waits for it.
"""

from collections import Counter
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .device_products import Products
from .host_products import HostProducts, addresses_of, for_host, needs_link
from .hot_experts import HotExperts
from .link import host_signal

_REVIEW_EVERY = 16  # calls, after which a layer asks again whether its cold experts need the link


def pack_routing(x: Tensor | None, experts: Tensor, weights: Tensor) -> Tensor:
    """The bytes that the host needs, for one copy."""
    tensors = (experts.int(),) if x is None else (experts.int(), weights.float(), x)
    return torch.cat([tensor.detach().contiguous().view(-1).view(torch.uint8) for tensor in tensors])


def unpack_routing(message: Tensor, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Views of the host's copies of `x` and `weights`."""
    size = 4 * weights.numel()
    return message[2 * size :].view(x.dtype).view(x.shape), message[size : 2 * size].view(torch.float32)


def choices_in(message: Tensor, pairs: int) -> np.ndarray:
    """A view of the host's copy of the flat choices."""
    return message.numpy()[: 4 * pairs].view(np.int32)


def rows_of(chosen: np.ndarray, count: int) -> np.ndarray:
    """Each expert's rows. A choice of `count` is another rank's."""
    return np.bincount(chosen, minlength=count)[:count]


class HostStep:
    """One layer's, for tokens of one shape."""

    def __init__(self, hot: HotExperts, products: Products, host: HostProducts) -> None:
        self.hot, self.products, self.host = hot, products, host
        self._locate = partial(addresses_of, products.spec)
        self._message: Any = None
        self._handed: Any = None  # the event after which the host has it
        self._runs_ahead = host_signal(hot.room.device) is not None and not products.adapters
        self._shares: dict[tuple[int, bool], int] = {}
        self._alone = False  # whether the host takes all cold experts, however many they turn out to be
        self._calls, self._reviewed = 0, (-1, -1, -1)
        self._uncounted: list[np.ndarray] = []  # each expert's rows in earlier calls

    def hand_over(self, message: Tensor | None) -> None:
        """Sends the routing to the host, without waiting for it."""
        hot, link = self.hot, self.hot.room.link
        hot.refresh()
        if message is None:
            return
        if self._alone and self._runs_ahead:  # the last call did not wait to see its routing
            self._handed.synchronize()
            self._note_routing()
        if self._calls and (state := (hot.version, hot.moves, self._calls // _REVIEW_EVERY)) != self._reviewed:
            self._alone, self._reviewed = self._leave_to_host(), state
        if self._alone and self._runs_ahead:
            self._message.copy_(message, non_blocking=True)
            _, self._handed = link.fetch(self._one, self._flag)
        else:
            self._message, self._handed = link.fetch(message, self._message)

    def fill(self, out: Tensor, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        """Writes the sum over the cold experts to `out`, float32 [tokens, width], which holds zeros."""
        if not self._calls:
            self._prepare(x, weights)
        self._calls += 1
        result, sums = (self._on_host(x), []) if self._alone else self._divided(x, experts, weights)
        if not self._runs_ahead:
            self._count(len(x))
        if result is not None:
            out.copy_(result(), non_blocking=self.hot.room.link.streamed)
        for part in sums:
            out.add_(part)
        self._count(len(x))  # a swap frees memory that the workers read, so it must queue behind them
        return out

    def _prepare(self, x: Tensor, weights: Tensor) -> None:
        self._chosen = choices_in(self._message, weights.numel())
        inputs, weight = unpack_routing(self._message, x, weights)
        chosen = torch.from_numpy(self._chosen).view(weights.shape)
        tensors = self.hot.store.addresses((), self._locate), inputs, chosen, weight
        self._start = self.host.prepare(*tensors, x.device, self.products.adapters, self.products.ops)

    @cached_property
    def _one(self) -> Tensor:
        return torch.ones(1, dtype=torch.int32, device=self.hot.room.device)

    @cached_property
    def _flag(self) -> Tensor:
        """The device raises it after the message."""
        return torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=self.hot.room.link.streamed)

    def _note_routing(self) -> None:
        self._uncounted.append(rows_of(self._chosen, self.hot.store.count))

    def _count(self, tokens: int) -> None:
        while self._uncounted:
            self.hot.follow_use(self._uncounted.pop(0), tokens)

    def _leave_to_host(self) -> bool:
        """Unless as many cold experts as usual call for the link. The workers then tell them by their addresses.

        Those in files are found only on demand, and adapters need Python.
        """
        hot = self.hot
        cold = np.flatnonzero(hot.slot_of < 0)
        if self.products.adapters or not hot.store.rooms.keys() >= set(cold.tolist()):
            return False
        if needs_link(hot, self.host, len(self._chosen), cold):
            return False
        hot.store.addresses(cold, self._locate)
        return True

    def _on_host(self, x: Tensor) -> Callable[[], Tensor]:
        if self._runs_ahead:
            return self._start(x, self.host.kernel.build.Arrival(self._flag, self._handed.synchronize))
        self._handed.synchronize()
        result = self._start(x)
        self._note_routing()
        return result

    def _divided(self, x: Tensor, experts: Tensor, weights: Tensor) -> tuple[Callable[[], Tensor] | None, list[Tensor]]:
        """What gives the host's sum, if it has a share, and the sums over the experts that cross the link."""
        hot, count, result = self.hot, self.hot.store.count, None
        self.host.kernel.cores.join()  # on a GPU, the layer before this one may still be at work
        self._handed.synchronize()
        chosen, slot_of = self._chosen.tolist(), hot.slot_of
        self._note_routing()
        rows = Counter([expert for expert in chosen if expert < count and slot_of[expert] < 0])
        cold = sorted(rows, key=rows.__getitem__)
        if kept := cold[: self._share(cold, rows, len(x))]:
            hot.store.addresses(kept, self._locate)
            own = set(kept)
            self._chosen[:] = [expert if expert in own else -1 for expert in chosen]
            result = self._start(x)
        return result, self._over_link(cold[len(kept) :], chosen, x, experts, weights) if len(kept) < len(cold) else []

    def _share(self, cold: list[int], rows: Counter[int], tokens: int) -> int:
        """How many the host takes. The others must fit the buffers all at once."""
        hot = self.hot
        key = len(cold), bool(cold) and hot.store.is_pinned(cold[-1])
        if tokens > 1 or key not in self._shares:  # one token gives each expert one row, so the answer can be kept
            self._shares[key] = for_host(hot, self.host, np.array([rows[expert] for expert in cold]), cold)
        if (share := self._shares[key]) == len(cold):
            return share
        return max(share, len(cold) - sum(len(buffer.entries) for buffer in hot.room.wave_buffers(hot.like)))

    def _over_link(
        self, sent: list[int], chosen: list[int], x: Tensor, experts: Tensor, weights: Tensor
    ) -> list[Tensor]:
        """Each buffer's sum. All copies are queued first."""
        hot, link, buffers = self.hot, self.hot.room.link, self.hot.room.wave_buffers(self.hot.like)
        size, sums = len(buffers[0].entries), []
        waves = [sent[at : at + size] for at in range(0, len(sent), size)]
        arrivals = [
            hot.upload(zip(buffer.entries, wave, strict=False), buffer.free)
            for buffer, wave in zip(buffers, waves, strict=False)
        ]
        numbers = experts.clamp_max(hot.store.count - 1) if self.products.adapters else None
        for buffer, wave, arrival in zip(buffers, waves, arrivals, strict=False):
            entry_of = {expert: entry for entry, expert in enumerate(wave)}
            slots = np.array([entry_of.get(expert, size) for expert in chosen], np.int32).reshape(weights.shape)
            entries = link.send(torch.from_numpy(slots))
            link.wait_for(arrival)
            try:
                sums.append(
                    self.products.multiply(buffer.stacks, x, entries, weights, partial=True, adapted_as=numbers)
                )
            finally:
                buffer.free = link.mark()
        return sums
