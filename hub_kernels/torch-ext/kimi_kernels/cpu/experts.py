"""The calls into the C library. Tensors are read in place, by their addresses."""

from __future__ import annotations

import ctypes
import mmap
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from .library import load, start_workers
from .topology import huge_page_size

_CODINGS = ("e2m1", "int4", "int4_rows")
_TYPES = {None: 0, torch.uint8: 1, torch.bfloat16: 2, torch.float16: 3, torch.float32: 4}
_WIDEST = 65536  # a few rows lie on a thread's stack
_STRIPE = 1 << 21  # bytes that lie on one node, as in workers.h


class Format(NamedTuple):
    """A weight is its code's value, times the scale of its group of inputs, times its row's scale if there is one."""

    coding: str
    group: int
    scale_type: torch.dtype
    row_scale_type: torch.dtype | None = None


class Call(ctypes.Structure):
    """The arguments of a job, laid out as in experts.c."""

    _fields_ = [
        ("matrices", ctypes.c_void_p),
        ("formats", ctypes.c_int32 * 8),
        *((name, ctypes.c_int32) for name in ("count", "width", "inner")),
        *((name, ctypes.c_float) for name in ("beta", "linear_beta")),
        *((name, ctypes.c_int32) for name in ("tokens", "top_k", "input_type")),
        *((name, ctypes.c_void_p) for name in ("x", "experts", "weights", "updates", "hidden", "out")),
        ("awake", ctypes.c_int32),
    ]


def _require(condition: bool, limit: str) -> None:
    if not condition:
        raise NotImplementedError(f"the kernel needs {limit}")


def describe(
    width: int, inner: int, formats: Sequence[Format], activation: str, beta: float | None, linear_beta: float | None
) -> bytes:
    """Gives what all calls for one layer share. `formats` are of the gate and up matrices, and of the down matrix."""
    _require(activation in ("situ", "silu", "swish") and sys.byteorder == "little", "SiTU or SiLU")
    _require(width % 2 == inner % 2 == 0 and max(width, inner) <= _WIDEST, f"even widths of at most {_WIDEST:,}")
    numbers = []
    for form, inputs in zip(formats, (width, inner)):
        _require(form.coding in _CODINGS, "4-bit weights")
        _require(form.group % 32 == 0 or form.group >= inputs, "a multiple of 32 inputs to a scale, or all")
        _require(form.scale_type in _TYPES and form.row_scale_type in _TYPES, "scales of 32 bits or fewer")
        numbers += [_CODINGS.index(form.coding), form.group, _TYPES[form.scale_type], _TYPES[form.row_scale_type]]
    caps = (beta or 0, linear_beta or 0) if activation == "situ" else (0, 0)
    return bytes(Call(None, (ctypes.c_int32 * 8)(*numbers), 0, width, inner, *caps))


def _address(tensor: Tensor | None, dtype: torch.dtype, size: int) -> int | None:
    if tensor is None:
        return None
    if not (tensor.is_cpu and tensor.dtype == dtype and tensor.numel() == size and tensor.is_contiguous()):
        raise ValueError(f"Expected {size} contiguous {dtype} on the CPU, not {list(tensor.shape)} {tensor.dtype}")
    return tensor.data_ptr()


class Job:
    """Experts for the workers to multiply. It keeps alive what they read and write, and can be started again."""

    def __init__(self, host: Host, call: Call, out: Tensor, held: object) -> None:
        self._host, self._call, self._out, self._held = host, call, out, held
        self._running = False

    def start(self) -> Job:
        """Hands the job to the workers, and returns at once."""
        host, call = self._host, self._call
        host.join()
        self._running, host._last = True, weakref.ref(self)
        if host._library.start_experts(ctypes.byref(call)):
            raise MemoryError(f"The host has no memory left for the experts of {call.tokens} tokens")
        return self

    def callback(self) -> tuple[int, int]:
        """Gives the address of a C function `void f(void *)` and its argument, which last as long as the job.

        The function runs the whole job on what the tensors then hold, and returns when `out` is whole. It needs no
        Python, so a device's stream can call it. Without memory it fills `out` with NaN, and `Host.check` raises.
        """
        function = ctypes.c_void_p.from_buffer(self._host._library.run_experts)
        return function.value or 0, ctypes.addressof(self._call)

    def result(self) -> Tensor:
        """Works beside the workers until the job is done, and gives `out`: float32 [tokens, width]."""
        if self._running:
            self._host._library.finish_experts()
            self._running = False
        return self._out

    __del__ = result


class Host:
    """The host's cores. Threads may share it: one thread's job starts only once another's has finished."""

    _last: Callable[[], Job | None] | None = None

    def __init__(self, folder: Path) -> None:
        """Compiles the library into `folder`, and raises RuntimeError if it cannot."""
        self._library = load(folder)
        self._library.instruction_set.restype = ctypes.c_char_p
        self.instruction_set = self._library.instruction_set().decode()
        self.threads = start_workers(self._library)

    def prepare(
        self,
        description: bytes,
        matrices: Tensor,  # int64 [experts, 3, 3]: for gate, up and down, the addresses of codes, scales and row scales
        x: Tensor,  # [tokens, width]
        experts: Tensor,  # int32 [tokens, top_k]; a choice outside `matrices`, or of addresses 0, adds nothing
        weights: Tensor,  # float32 [tokens, top_k]
        *,
        out: Tensor | None = None,
        updates: Tensor | None = None,  # float32 [tokens * top_k, 2 * inner], added to the gate and up products
        hidden: Tensor | None = None,  # float32 [tokens * top_k, inner], which receives the activations
        awake: int = 50,  # microseconds for which the workers then wait for more before they sleep
    ) -> Job:
        """Makes a job for the weighted sum of each token's experts. The tensors are read when the job starts."""
        _require(x.is_floating_point() and x.dtype in _TYPES, "float32 or a narrower type")
        call = Call.from_buffer_copy(description)
        (call.tokens, call.top_k), call.count, call.input_type = experts.shape, len(matrices), _TYPES[x.dtype]
        pairs, values = experts.numel(), call.tokens * call.width
        out = x.new_empty(x.shape, dtype=torch.float32) if out is None else out
        call.matrices, call.x = _address(matrices, torch.int64, 9 * call.count), _address(x, x.dtype, values)
        call.experts, call.weights = _address(experts, torch.int32, pairs), _address(weights, torch.float32, pairs)
        call.updates = _address(updates, torch.float32, 2 * pairs * call.inner)
        call.hidden, call.out = (
            _address(hidden, torch.float32, pairs * call.inner),
            _address(out, torch.float32, values),
        )
        call.awake = awake
        return Job(self, call, out, (matrices, x, experts, weights, updates, hidden))

    def doorbell(self, function: int, size: int) -> int:
        """Gives the address of `size` aligned bytes that are never freed, whose first word a new thread watches.

        When an argument is written there, the thread calls the C `function` with it, and then writes zero.
        """
        self._library.new_doorbell.restype = ctypes.c_void_p
        if not (address := self._library.new_doorbell(ctypes.c_void_p(function), ctypes.c_int64(size))):
            raise MemoryError("The host has no memory left")
        return address

    def join(self) -> None:
        """Works on the job that was started last, until it is done."""
        if job := self._last and self._last():
            job.result()

    def check(self) -> None:
        """Raises MemoryError if a callback has found no memory since the last check."""
        if self._library.take_starved():
            raise MemoryError("The host had no memory left for its experts, so their results are NaN")

    def allocate(self, size: int) -> mmap.mmap:
        """Gives new memory that lies on the workers' NUMA nodes, spread in the way that a job reads it.

        It has huge pages, unless one of them would put whole experts on one of several nodes.
        """
        try:
            memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        except OSError as error:
            raise MemoryError(f"The host has no memory left for experts ({error})") from error
        huge = self._library.node_count() == 1 or huge_page_size() <= _STRIPE
        with suppress(AttributeError, OSError):  # not on every system
            memory.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE)
        self._library.place_pages(ctypes.byref(ctypes.c_char.from_buffer(memory)), ctypes.c_int64(size))
        return memory

    def copy(self, pairs: Iterable[tuple[Tensor | None, Tensor]]) -> None:
        """Fills each target from its source, on all threads. A source with no target is only read."""
        pairs, spans = list(pairs), []
        for target, source in pairs:
            alike = source.dtype, source.numel()
            spans += [_address(target, *alike) or 0, _address(source, *alike), source.nbytes]
        if self._library.copy_spans((ctypes.c_int64 * len(spans))(*spans), len(pairs)):
            raise MemoryError("The host has no memory left")
