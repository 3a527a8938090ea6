"""Chooses the hot experts of a device's layers. They follow use by counts alone, so no choice depends on timing.

All of this happens between passes, while the device runs the one that was just queued. A swap takes two of them: in
one the outgoing expert is saved, and in the next, which no longer reads its slot, the incoming one arrives.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from .link import Link

if TYPE_CHECKING:
    from .hot_experts import HotExperts

COLD, NO_EXPERT = -1, -2

_HALF_LIFE = 256  # tokens, of an expert's count of uses
_LEAD = 1.5  # standard deviations by which a count must lead to win a slot
_LONGEST_BLOCK = 16  # tokens of a row in a decoding step, with its guesses
_UNEVEN = 1.3  # times the variance that chance gives the counts. Below that, swaps would cost and gain nothing.
_SWAPS = 2  # in a layer, at each pass
# Swaps in all layers: so many, and one for each so many cold choices. Their Python and copies must fit in a pass.
_FREE_SWAPS, _MISSES_A_SWAP = 16, 5
_SWAP_IN_HOST_MISSES = 5  # a swap's two copies take as long as the host's cores do for so many cold experts
MOST_EMPTY = 2 * _SWAPS  # of a layer's slots, while swaps are under way


class HotSet:
    """The use and the slots of all experts of a device's layers.

    The arrays are [layers, experts + 1]. The last entry of a layer, and any beyond its own experts, are for no expert.
    """

    def __init__(self, link: Link) -> None:
        self.link, self.layers = link, list["HotExperts"]()
        self.version = 0  # of all addresses that a captured step holds
        self.rehearsing = False  # uses then go uncounted, and prompts fetch only the first layer's cold experts
        self.follows_use = True  # not in a training step that needs every expert, wherever it is
        self.hits = self.misses = self._misses_before = 0
        self.check_host: Callable[[], object] | None = None  # raises if the host's part of a step has failed
        self.stale = True  # whether the device's tables must be written whole
        self.changed: set[tuple[int, int]] = set()  # or else the layers and experts whose entries must be
        # The last pass's layers, the tokens of each, their experts' rows, and the event after which those have arrived.
        self._sent: tuple[list[int], np.ndarray, Tensor, Any] | None = None
        self._decodes = False  # whether the present pass is a decoding step
        self._before: Any = None  # the event after which earlier passes are over
        self.replace([])

    def replace(self, layers: Sequence["HotExperts"]) -> None:
        """Gives each layer its rows of the arrays, with what they held before."""
        shape = len(layers), max((layer.store.count for layer in layers), default=0) + 1
        uses, slot_of = np.zeros(shape, np.float32), np.full(shape, NO_EXPERT, np.int32)
        for index, layer in enumerate(layers):
            own = index, slice(layer.store.count)
            uses[own], slot_of[own] = layer.uses, layer.slot_of
            layer.index, layer.uses, layer.slot_of = index, uses[own], slot_of[own]
        self.layers, self.uses, self.slot_of, self._sent = list(layers), uses, slot_of, None
        self._chance = np.zeros(len(layers))  # the variance that `uses` would have if all experts were equally likely
        self._weight = np.ones(len(layers))  # of a choice in the last decoding step
        self._tables: list[Tensor] = []
        self.moved()

    def moved(self) -> None:
        """Notes that slots or buffers are at new addresses."""
        self.version, self.stale = self.version + 1, True
        for layer in self.layers:
            layer.routes = {}

    def tables(self, layer: "HotExperts") -> tuple[Tensor, Tensor]:
        """Gives the device's tables of slots, int32 [experts + 1], and of addresses, int64 [experts + 1, stacks].

        A cold expert has the slot after the last, and addresses of 0 unless the device can read its host memory.
        """
        slots, addresses = (table[layer.index, : layer.store.count + 1] for table in self._tables)
        return slots, addresses[:, : len(layer.like)]

    def publish(self) -> None:
        """Brings the device's tables up to date, after the work that is already queued."""
        if self.stale:
            self._addressing = np.zeros((3, len(self.layers), max(len(x.like) for x in self.layers)), np.int64)
            mapped = np.zeros(self.slot_of.shape, np.int64)
            for index, layer in enumerate(self.layers):
                mapped[index, : layer.store.count] = layer.store.mapped_at
                for array, values in zip(self._addressing, layer.addressing, strict=True):
                    array[index, : len(values)] = values
            self._no_slot = np.array([layer.no_slot for layer in self.layers])
            self._write(np.arange(mapped.size), mapped.ravel())
        elif self.changed:
            mapped = np.array([self.layers[index].store.mapped_at[expert] for index, expert in self.changed])
            self._write(np.array(list(self.changed)) @ [self.slot_of.shape[1], 1], mapped)
        self.stale, self.changed = False, set()

    def _write(self, places: np.ndarray, mapped: np.ndarray) -> None:
        """Sends the entries at these places of the flattened tables. `mapped` has their host buffers' addresses."""
        layers, slots, mapped = places // self.slot_of.shape[1], self.slot_of.ravel()[places, None], mapped[:, None]
        first, step, offset = self._addressing[:, layers]
        addresses = np.where(slots >= 0, first + step * slots, np.where(mapped > 0, mapped + offset, 0))
        slots = np.where(slots >= 0, slots, self._no_slot[layers, None])
        sent = self.link.send(np.concatenate([places[:, None], slots, addresses], 1))
        with torch.inference_mode(False):  # a later step may be outside it
            self._tables = self._tables or [
                sent.new_empty(self.slot_of.shape, dtype=torch.int32),
                sent.new_empty(*self.slot_of.shape, addresses.shape[1]),
            ]
        for table, values in zip(self._tables, (sent[:, 1].int(), sent[:, 2:]), strict=True):
            table.flatten(0, 1).index_copy_(0, sent[:, 0], values)

    def before_pass(self, length: int = 1) -> None:
        """Brings the device's tables up to date for a forward pass with `length` tokens in each row."""
        self._decodes = length <= _LONGEST_BLOCK
        self.link.enter()
        self.publish()
        self._before = self.link.mark()

    def after_pass(self) -> None:
        """Counts the choices of the pass before this one, which have arrived, and queues the swaps that are due."""
        sent, self._sent = self._sent, None
        if noted := [layer for layer in self.layers if layer.chosen is not None]:
            chosen: list[Any] = [layer.chosen for layer in noted]
            for layer in noted:
                layer.chosen = None
            if not self.rehearsing:
                tokens = self._counted(np.array([x.shape[0] for x in chosen]))
                self._sent = [layer.index for layer in noted], tokens, *self.link.fetch(self._rows(chosen))
        if sent is not None:
            indices, tokens, rows, arrived = sent
            arrived.synchronize()
            if self.check_host is not None:
                self.check_host()
            self._count(indices, rows.numpy(), tokens)
        if not self.rehearsing:
            self._swap(_SWAPS if self.follows_use else 0)
        self._misses_before = self.misses
        self.publish()

    def _rows(self, chosen: list[Tensor]) -> Tensor:
        """Counts each layer's choices of each expert on the device, as float32 [layers, experts + 1]."""
        if len({x.shape for x in chosen}) > 1:  # where ranks send each other tokens
            return torch.cat([self._rows([x]) for x in chosen])
        choices = torch.stack(chosen).flatten(1).long()
        rows = choices.new_zeros(len(chosen), self.uses.shape[1], dtype=torch.float32)
        return rows.scatter_add_(1, choices, rows.new_ones(()).expand(choices.shape))

    def count(self, layer: "HotExperts", rows: np.ndarray, tokens: int) -> None:
        """Counts each expert's `rows` in a call whose routing the host has seen."""
        if not self.rehearsing:
            padded = np.pad(rows, (0, self.uses.shape[1] - len(rows)))[None]
            self._count([layer.index], padded, self._counted(np.array([tokens])))

    def _counted(self, tokens: np.ndarray) -> np.ndarray:
        """Gives each layer's tokens, and the number that they count as: [2, layers].

        A decoding step's tokens count as their square root. Otherwise the counts would span few steps, and swaps would
        chase chance.
        """
        return np.stack([tokens, np.sqrt(tokens) if self._decodes else tokens])

    def _count(self, layers: list[int], rows: np.ndarray, tokens: np.ndarray) -> None:
        """Adds `rows` to the decaying counts. It makes few arrays, since new pages cost some of a step's few ms."""
        own: Any = slice(None) if len(layers) == len(self.layers) else layers
        exists, decay = self.slot_of[own] != NO_EXPERT, 0.5 ** (1 / _HALF_LIFE)
        rows = np.multiply(rows, exists, dtype=np.float32)
        totals, missed = rows.sum(1), int((rows * (self.slot_of[own] == COLD)).sum(1).sum(dtype=np.float64))
        self.hits, self.misses = self.hits + int(totals.sum(dtype=np.float64)) - missed, self.misses + missed
        kept = decay ** tokens[1]
        weight = (1 - kept) / (1 - decay) / np.maximum(tokens[0], 1)
        self._weight[own] = np.where(tokens[1] < tokens[0], weight, 1)
        rows *= weight[:, None].astype(np.float32)
        self.uses[own] *= kept[:, None].astype(np.float32)
        self.uses[own] += rows
        self._chance[own] = kept**2 * self._chance[own] + weight**2 * totals / exists.sum(1)

    def settle(self) -> None:
        """Fills every slot, and waits until no copy is under way."""
        self.link.enter()
        self._before = self.link.mark()
        self._swap(0)
        self.link.drain()

    def _swap(self, most: int) -> None:
        """Fills the empty slots, and starts at most so many swaps in each layer.

        Wherever this is interrupted, each expert is somewhere, and the next call finds the empty slots.
        """
        if not self.layers:
            return
        uses, hot, rows = self.uses, self.slot_of >= 0, np.arange(len(self.layers))
        waiting, holding = np.where(self.slot_of == COLD, uses, -1), np.where(hot, uses, np.inf)
        arriving, gains = [], list[Any]()
        empty = np.array([layer.count for layer in self.layers]) - hot.sum(1)
        for index in np.flatnonzero(empty):
            for slot in self.layers[index].empty_slots():
                arriving.append((self.layers[index], expert := int(waiting[index].argmax()), slot))
                waiting[index, expert] = -1

        experts = (self.slot_of != NO_EXPERT).sum(1)
        variance = np.einsum("le,le->l", uses, uses) / experts - (uses.sum(1) / experts) ** 2
        ready = (variance >= _UNEVEN * self._chance) & (empty + most <= MOST_EMPTY)
        lasting = 1 - self._chance / np.maximum(variance, 1e-9)  # the share of a lead that is not chance
        least = _SWAP_IN_HOST_MISSES / np.maximum(lasting, 1e-9) if self.check_host else 0
        for _ in range(most):
            incoming, outgoing = waiting.argmax(1), holding.argmin(1)
            gained, lost = waiting[rows, incoming], holding[rows, outgoing]
            worth = ready & (gained - lost > np.maximum(_LEAD * np.sqrt(np.abs(gained + lost) * self._weight), least))
            gains += zip(*(x[worth].tolist() for x in (lost - gained, rows, outgoing, incoming)), strict=True)
            waiting[rows, incoming], holding[rows, outgoing] = -1, np.inf
        best = sorted(gains)[: _FREE_SWAPS + (self.misses - self._misses_before) // _MISSES_A_SWAP]

        # Saving comes first: it must not take the host buffer of an arrival, which the running pass still reads.
        self._evict([(self.layers[index], expert, heir) for _, index, expert, heir in best])
        if arriving:
            copies = [layer.arrival(layer.entry(slot), expert) for layer, expert, slot in arriving]
            self.link.wait_for(self.link.upload(copies, self._before, urgent=False))
            for layer, expert, slot in arriving:
                layer.place(expert, slot)

    def _evict(self, leaving: list[tuple["HotExperts", int, int]]) -> None:
        for layer, _, _ in leaving[:1]:  # at once, since pinning new memory waits for the device
            layer.store.reserve(len(leaving))
        homes = [(layer, expert, layer.store.home_for(expert, heir)) for layer, expert, heir in leaving]
        unpinned = (layer for layer, _, home in homes if home is not None and not home.device_address)
        if any(route and route.link_share for layer in unpinned for route in layer.routes.values()):
            self.moved()  # the system pins no more, so the steps must find routes on which the device reads no buffer
        copies = [(x.like, home, x.entry(int(x.slot_of[expert]))) for x, expert, home in homes if home is not None]
        if copies:
            self.link.wait_for(self.link.download(copies, self._before))
        for layer, expert, home in homes:
            layer.store.adopt(expert, home)
            layer.place(expert, COLD)
