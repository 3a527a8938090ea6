"""The cold experts of a decoding step, mostly on the host's cores.

The device waits from the moment that the routing arrives until the host's sum is back, in every layer. So all that
can be is prepared beforehand, and kept for the next replay, and bookkeeping waits until the workers have started.
A GPU waits for the workers by itself, so there the next layer is queued meanwhile.
"""

from collections import Counter
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .device_products import Products
from .host_products import HostProducts, addresses_of, for_host
from .hot_experts import HotExperts
from .link import host_signal


def pack_routing(x: Tensor | None, experts: Tensor, weights: Tensor) -> Tensor:
    """The bytes that the host needs, for one copy."""
    tensors = (experts.int(),) if x is None else (experts.int(), weights.float(), x)
    return torch.cat([tensor.detach().contiguous().view(-1).view(torch.uint8) for tensor in tensors])


def unpack_routing(message: Tensor, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Views of the host's copies of `x` and `weights`."""
    size = 4 * weights.numel()
    return message[2 * size :].view(x.dtype).view(x.shape), message[size : 2 * size].view(torch.float32)


class HostStep:
    """One layer's, for tokens of one shape."""

    def __init__(self, hot: HotExperts, products: Products, host: HostProducts) -> None:
        self.hot, self.products, self.host = hot, products, host
        self._locate = partial(addresses_of, products.spec)
        self._message: Any = None
        self._start: Any = None
        self._runs_ahead = host_signal(hot.room.device) is not None and not products.adapters
        self._shares: dict[tuple[int, bool], int] = {}

    def hand_over(self, message: Tensor | None) -> None:
        """Sends the routing to the host, without waiting for it."""
        self.hot.refresh()
        if message is not None:
            self._message, self._handed = self.hot.room.link.fetch(message, self._message)

    def fill(self, out: Tensor, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        """Writes the sum over the cold experts to `out`, float32 [tokens, width], which holds zeros."""
        hot, count = self.hot, self.hot.store.count
        if self._start is None:
            self._prepare(x, weights)
        self.host.cores.join()  # on a GPU, the layer before this one may still be at work
        self._handed.synchronize()
        chosen, slot_of = self._chosen.tolist(), hot.slot_of
        rows = Counter([expert for expert in chosen if expert < count and slot_of[expert] < 0])
        cold = sorted(rows, key=rows.__getitem__)
        if kept := cold[: self._share(cold, rows, len(x))]:
            hot.store.addresses(kept, self._locate)
            own = set(kept)
            self._own[:] = [expert if expert in own else -1 for expert in chosen]
            result = self._start(x)

        sums = self._over_link(cold[len(kept) :], chosen, x, experts, weights) if len(kept) < len(cold) else ()
        follow_use = partial(hot.follow_use, np.bincount(self._chosen, minlength=count)[:count], len(x))
        if not self._runs_ahead:
            follow_use()
        if kept:
            out.copy_(result(), non_blocking=hot.room.link.streamed)
        for part in sums:
            out.add_(part)
        if self._runs_ahead:  # a swap frees memory that the workers read, so it must queue behind them
            follow_use()
        return out

    def _prepare(self, x: Tensor, weights: Tensor) -> None:
        self._chosen = self._message.numpy()[: 4 * weights.numel()].view(np.int32)
        self._own = np.empty_like(self._chosen)
        inputs, weight = unpack_routing(self._message, x, weights)
        tensors = self.hot.store.addresses((), self._locate), inputs, torch.from_numpy(self._own).view(weights.shape)
        self._start = self.host.prepare(*tensors, weight, x.device, self.products.adapters, self.products.ops)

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
