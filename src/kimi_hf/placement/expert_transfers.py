"""Copies experts from the host into a device's slots: on a stream of their own where the device has streams."""

from collections import deque
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .expert_store import ExpertStore, Stacks, fill, host_rooms

_STAGING_BUFFERS = 4


@cache
def has_streams(device: torch.device) -> bool:
    """Whether copies to the device can run beside its work, which also takes pinned memory."""
    if device.type == "cpu" or not hasattr(torch.get_device_module(device), "Stream"):
        return False
    try:
        torch.empty(1, device="cpu", pin_memory=True)
    except RuntimeError:
        return False
    return True


def send(indices: Tensor, device: torch.device) -> Tensor:
    """A plain `.to` would hold the host until every expert on its way has arrived."""
    return indices.pin_memory().to(device, non_blocking=True) if has_streams(device) else indices.to(device)


class Transfers:
    """Each copy is over when its call returns."""

    def __init__(self, stacks: Stacks) -> None:
        self.stacks = stacks

    def begin(self) -> None:
        """Later copies wait for all the work that has been queued on the slots, by any thread."""

    def copy(self, store: ExpertStore, slots: Mapping[int, int]) -> None:
        """Put each expert in its slot."""
        for expert, slot in slots.items():
            for name, parts in store.read(expert).items():
                fill(self.stacks[name][slot], parts)

    def meet(self) -> None:
        """Later work waits for the copies so far, and later copies for the work so far. The host waits for neither."""


class StreamedTransfers(Transfers):
    def __init__(self, stacks: Stacks, device: torch.device) -> None:
        super().__init__(stacks)
        self._device, self._backend = device, torch.get_device_module(device)
        self._copying, self._computing = self._backend.Stream(device), self._backend.current_stream(device)
        self._staging: deque[tuple[dict[str, Tensor], Any]] = deque()  # each with the event of its last copy

    def begin(self) -> None:
        self._copying.wait_stream(self._computing)
        self._computing = self._backend.current_stream(self._device)

    def copy(self, store: ExpertStore, slots: Mapping[int, int]) -> None:
        with self._backend.stream(self._copying):
            for expert, slot in slots.items():
                parts = store.read(expert)
                if store.pinned and all(parts[name][0].dtype == stack.dtype for name, stack in self.stacks.items()):
                    for name, stack in self.stacks.items():
                        fill(stack[slot], parts[name], non_blocking=True)
                    continue
                buffer, emptied = self._next_buffer()
                for name, stack in self.stacks.items():
                    fill(buffer[name], parts[name])
                    stack[slot].copy_(buffer[name], non_blocking=True)
                emptied.record(self._copying)

    def meet(self) -> None:
        self._computing.wait_stream(self._copying)
        self._copying.wait_stream(self._computing)

    def _next_buffer(self) -> tuple[dict[str, Tensor], Any]:
        """Pinned buffers take turns, so that the host reads one expert while the device takes in another."""
        if len(self._staging) < _STAGING_BUFFERS:
            with torch.inference_mode(False):
                (buffer,) = host_rooms(self.stacks, 1, pin=True)
            self._staging.append((buffer, self._backend.Event()))
        else:
            self._staging.rotate(-1)
            if not (emptied := self._staging[-1][1]).query():
                emptied.synchronize()
        return self._staging[-1]
