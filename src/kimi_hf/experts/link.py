"""Copies between the host and one device, on streams of their own where the device has streams."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..ops.graph_cuts import before_graph_ends
from ..ops.kernel_loader import optional_build
from .spec import Entry, Parts, Stacks, as_parts, layout_of
from .store import HostBuffer, copy_on_host, entry_in, matched, packed_size

_STAGING_BUFFERS = 4
_LANDING = 128  # small experts that wait on the device to be sorted into stacks
_SMALL_EXPERT = 1 << 22  # bytes below which starting a copy for each of its tensors would take as long as the copies


@cache
def can_pin(device: torch.device) -> bool:
    """Says whether copies to the device can run beside its work, which takes streams and pinned memory."""
    if device.type in ("cpu", "meta") or not hasattr(torch.get_device_module(device), "Stream"):
        return False
    try:
        torch.empty(1, device="cpu", pin_memory=True)
    except RuntimeError:
        return False
    return True


class Upload(NamedTuple):
    like: Stacks
    target: Entry
    source: Parts
    pinned: bool


class Link:
    """The copies to and from one device. Without streams, each is over when its call returns, and events do nothing."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.streamed = device, can_pin(device)
        self._backend: Any = torch.get_device_module(device) if self.streamed else torch.cpu
        self._up, self._background, self._down, self._side = (self._backend.Stream(device) for _ in range(4))
        self._computing, self._forked = self._backend.current_stream(device), False
        self._staging: dict[object, deque[tuple[Entry, Any]]] = defaultdict(deque)  # each with its last copy's event
        self._mailboxes: dict[object, tuple[Tensor, Tensor]] = {}

    def enter(self) -> None:
        """Makes later work wait for all earlier work on the device's experts, from whichever thread's stream."""
        if (stream := self._backend.current_stream(self.device)) != self._computing:
            stream.wait_stream(self._computing)
            self._computing = stream

    def mark(self, stream: Any = None) -> Any:
        """Records an event for the work that has been queued so far."""
        event = self._backend.Event()
        event.record(self._computing if stream is None else stream)
        return event

    def wait_for(self, event: Any) -> None:
        """Makes later work on the device wait for the event. The host does not wait."""
        event.wait(self._computing)

    def drain(self) -> None:
        for stream in (self._up, self._background, self._down, self._side, self._computing):
            self.mark(stream).synchronize()

    def buffer(self, like: Stacks) -> Entry:
        """Allocates host memory for one expert, which the device can reach directly."""
        with torch.inference_mode(False):  # a later step may be outside it
            memory = torch.empty(packed_size(like), dtype=torch.uint8, device="cpu", pin_memory=self.streamed)
            return entry_in(memory, like)

    def send(self, values: np.ndarray) -> Tensor:
        """Copies values to the device as int64. A plain `.to` would hold the host until all queued experts arrive."""
        staged = torch.empty(values.shape, dtype=torch.int64, device="cpu", pin_memory=self.streamed)
        staged.numpy()[:] = values  # torch's copy would wake its threads, which compete with the host kernel's
        return staged.to(self.device, non_blocking=self.streamed)

    def fetch(self, tensor: Tensor) -> tuple[Tensor, Any]:
        """Gives a copy on the host, and the event after which it is valid."""
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=self.streamed)
        return copy.copy_(tensor, non_blocking=self.streamed), self.mark()

    def mailbox(self, size: int, shape: torch.Size) -> tuple[Tensor, Tensor]:
        """Gives pinned bytes for the host's kernel, and floats for its answer. The layers take turns with them."""
        if (size, shape) not in self._mailboxes:
            with torch.inference_mode(False):  # a later step may be outside it
                message = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self.streamed)
                answer = torch.empty(shape, dtype=torch.float32, device="cpu", pin_memory=self.streamed)
            self._mailboxes[size, shape] = message, answer
        return self._mailboxes[size, shape]

    def post(self, target: Tensor, source: Tensor) -> None:
        """Copies to or from a mailbox. Where a kernel can do it, it does not queue behind the copies of a swap."""
        if self.device.type == "cuda" and (kernel := getattr(optional_build(), "copy_words", None)):
            kernel(target, source)
        else:
            target.copy_(source, non_blocking=True)

    @contextmanager
    def beside(self) -> Iterator[None]:
        """Runs the work that is queued within it beside the current stream's later work, until `join`."""
        self._side.wait_stream(self._backend.current_stream(self.device))
        self._forked = True
        before_graph_ends(self.join)
        with self._backend.stream(self._side):
            yield

    def join(self) -> None:
        if self._forked:
            self._backend.current_stream(self.device).wait_stream(self._side)
            self._forked = False

    def upload(self, copies: Iterable[Upload], after: Any, urgent: bool) -> Any:
        """Fills each target from its source. It starts `after` an event, and gives another.

        Urgent copies do not queue behind the others.
        """
        after.wait(stream := self._up if urgent else self._background)
        with self._backend.stream(stream):
            for like, target, source, pinned in copies:
                pairs = matched(target, source)
                if self.streamed and not (pinned and all(a.dtype == b.dtype for a, b in pairs)):
                    self._upload_staged(like, target, source, stream)
                    continue
                for rows, part in pairs:
                    rows.copy_(part, non_blocking=self.streamed)
        return self.mark(stream)

    def takes_whole(self, like: Stacks) -> bool:
        return self.streamed and packed_size(like) < _SMALL_EXPERT

    def upload_whole(self, like: Stacks, stacks: Stacks, sources: Sequence[Tensor], after: Any) -> Any:
        """Does what `upload` does, with one copy of each expert's pinned bytes. The device sorts them into stacks."""
        after.wait(self._up)
        with self._backend.stream(self._up):
            landed = torch.empty(min(len(sources), _LANDING), packed_size(like), dtype=torch.uint8, device=self.device)
            targets, by_name = landed.unbind(), entry_in(landed, like)
            for start in range(0, len(sources), _LANDING):
                for target, source in zip(targets, run := sources[start : start + _LANDING], strict=False):
                    target.copy_(source, non_blocking=True)
                for name, entries in by_name.items():
                    stacks[name][start : start + len(run)] = entries[: len(run)]
        return self.mark(self._up)

    def _upload_staged(self, like: Stacks, target: Entry, source: Parts, stream: Any) -> None:
        """Uploads through pinned buffers in turn, so that the host reads one expert while the device takes another."""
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

    def download(self, copies: Iterable[tuple[Stacks, HostBuffer, Entry]], after: Any) -> Any:
        """Fills host buffers from the device. It starts `after` an event, and gives another."""
        after.wait(self._down)
        with self._backend.stream(self._down):
            for like, target, source in copies:
                direct = not self.streamed or target.device_address
                landing = target.entry if direct else self.buffer(like)
                for name, tensor in landing.items():
                    tensor.copy_(source[name], non_blocking=self.streamed)
                if not direct:
                    self.mark(self._down).synchronize()
                    copy_on_host(matched(target.entry, as_parts(landing)))
        (done := self.mark(self._down)).wait(self._up)  # an upload may read those buffers next
        done.wait(self._background)
        return done
