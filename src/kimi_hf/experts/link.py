"""Copies between the host and one device, on streams of their own where the device has streams."""

from collections import defaultdict, deque
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .spec import Entry, Parts, Stacks, layout_of
from .store import copy_on_host, entry_in, matched, packed_size

_STAGING_BUFFERS = 4


@cache
def can_pin(device: torch.device) -> bool:
    """Whether copies to the device can run beside its work, which takes streams and pinned memory."""
    if device.type in ("cpu", "meta") or not hasattr(torch.get_device_module(device), "Stream"):
        return False
    try:
        torch.empty(1, device="cpu", pin_memory=True)
    except RuntimeError:
        return False
    return True


class HostSignal:
    """A counter that the host's workers raise as they finish, and that a GPU's stream can wait for.

    Python then queues the next layer while they work. It is never freed, since a stream may look at it much later.
    """

    def __init__(self) -> None:
        try:  # or transformers would demand it of every host that loads this as remote code
            from cuda.bindings import driver
        except ImportError as error:
            raise ImportError("cuda-bindings, which comes with torch's builds for CUDA, is missing") from error

        self._driver, self._last = driver, 0
        self.counter = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=True).view(torch.uint32)

    def take_ticket(self) -> int:
        self._last = (self._last + 1) % 2**32  # the driver compares them cyclically
        return self._last

    def wait(self, device: torch.device, ticket: int) -> None:
        """The device's later work waits for the ticket. The host does not."""
        with torch.cuda.device(device):
            stream = torch.cuda.current_stream().cuda_stream
            (status,) = self._driver.cuStreamWaitValue32(stream, self.counter.data_ptr(), ticket, 0)
        if status != self._driver.CUresult.CUDA_SUCCESS:
            raise RuntimeError(f"The GPU cannot wait for the host: {status.name}")


@cache
def host_signal(device: torch.device) -> HostSignal | None:
    """None where only Python can wait for the host."""
    if device.type != "cuda":
        return None
    try:
        (signal := HostSignal()).wait(device, 0)
    except (ImportError, RuntimeError):
        return None
    return signal


class Link:
    """Without streams, each copy is over when its call returns, and events do nothing."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.streamed = device, can_pin(device)
        self._backend: Any = torch.get_device_module(device) if self.streamed else torch.cpu
        self._up, self._background, self._down = (self._backend.Stream(device) for _ in range(3))
        self._computing = self._backend.current_stream(device)
        self._staging: dict[object, deque[tuple[Entry, Any]]] = defaultdict(deque)  # each with its last copy's event

    def enter(self) -> None:
        """Later work waits for all earlier work on the device's experts, from whichever thread's stream."""
        if (stream := self._backend.current_stream(self.device)) != self._computing:
            stream.wait_stream(self._computing)
            self._computing = stream

    def mark(self, stream: Any = None) -> Any:
        """An event for the work that has been queued so far."""
        event = self._backend.Event()
        event.record(self._computing if stream is None else stream)
        return event

    def wait_for(self, event: Any) -> None:
        """Later work waits for the event. The host does not."""
        event.wait(self._computing)

    def drain(self) -> None:
        for stream in (self._up, self._background, self._down, self._computing):
            self.mark(stream).synchronize()

    def buffer(self, like: Stacks) -> Entry:
        """Host memory for one expert, which the device can reach directly."""
        with torch.inference_mode(False):  # a later step may be outside it
            memory = torch.empty(packed_size(like), dtype=torch.uint8, device="cpu", pin_memory=self.streamed)
            return entry_in(memory, like)

    def send(self, tensor: Tensor) -> Tensor:
        """A plain `.to` would hold the host until every expert on its way has arrived."""
        return (tensor.pin_memory() if self.streamed else tensor).to(self.device, non_blocking=self.streamed)

    def fetch(self, tensor: Tensor, copy: Tensor | None = None) -> tuple[Tensor, Any]:
        """A copy on the host, which is valid after the event. An earlier `copy` can be used again."""
        if copy is None:
            copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=self.streamed)
        return copy.copy_(tensor, non_blocking=self.streamed), self.mark()

    def upload(self, like: Stacks, copies: Sequence[tuple[Entry, Parts, bool]], after: Any, urgent: bool) -> Any:
        """Fills each target from its source, which is pinned or not. Starts `after` an event, and gives another.

        Urgent copies do not queue behind the others, which may be waiting for a download.
        """
        after.wait(stream := self._up if urgent else self._background)
        with self._backend.stream(stream):
            for target, source, pinned in copies:
                pairs = matched(target, source)
                if self.streamed and not (pinned and all(a.dtype == b.dtype for a, b in pairs)):
                    self._upload_staged(like, target, source, stream)
                    continue
                for rows, part in pairs:
                    rows.copy_(part, non_blocking=self.streamed)
        return self.mark(stream)

    def _upload_staged(self, like: Stacks, target: Entry, source: Parts, stream: Any) -> None:
        """Pinned buffers take turns, so that the host reads one expert while the device takes in another."""
        ring = self._staging[layout_of(like)]
        if len(ring) < _STAGING_BUFFERS:
            ring.append((self.buffer(like), self.mark(stream)))
        else:
            ring.rotate(-1)
            ring[-1][1].synchronize()
        buffer, emptied = ring[-1]
        copy_on_host(matched(buffer, source))
        try:
            for name, tensor in target.items():
                tensor.copy_(buffer[name], non_blocking=True)
        finally:
            emptied.record(stream)

    def download(self, target: Entry, source: Entry, after: Any) -> Any:
        """Into pinned memory. Starts `after` an event, and gives another."""
        after.wait(self._down)
        with self._backend.stream(self._down):
            for name, tensor in target.items():
                tensor.copy_(source[name], non_blocking=self.streamed)
        return self.mark(self._down)
