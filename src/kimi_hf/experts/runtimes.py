"""Two things that torch does not offer: mapping ordinary host memory for a device, and a C callback on its stream.

Both are taken from the driver's own library. A Python callback would need the GIL, which the waiting thread may hold.
"""

import ctypes
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import torch

from ..ops.host_kernel import require_host_kernel

ALIGNMENT = 1 << 16  # of mapped memory. An A3 has read wrongly from less aligned addresses.
_EQUALS = 0x1  # CU_STREAM_WAIT_VALUE_EQ


class _Names(NamedTuple):
    library: str
    register: str
    flags: int
    device_pointer: str
    unregister: str
    stream: str  # the attribute with a stream's handle. torch_npu empties its queue of launches before it answers.


_NAMES = {
    "cuda": _Names(
        "libcuda.so.1",
        "cuMemHostRegister_v2",
        0x1 | 0x2,  # portable, mapped
        "cuMemHostGetDevicePointer_v2",
        "cuMemHostUnregister",
        "cuda_stream",
    ),
    "npu": _Names(
        "libascendcl.so",
        "aclrtHostRegisterV2",
        0x2 | 0x10000000,  # mapped, pinned
        "aclrtHostGetDevicePointer",
        "aclrtHostUnregister",
        "npu_stream",
    ),
}


class Runtime:
    """A device's driver. The methods raise RuntimeError where it refuses, or is too old to have the function."""

    def __init__(self, device: torch.device, library: Any) -> None:
        self.device, self._library, self._names = device, library, _NAMES[device.type]
        self._backend: Any = torch.get_device_module(device)
        self._doorbells: dict[int, int] = {}  # by function

    def pin(self, address: int, size: int) -> int:
        """Pins host memory, and returns the address at which the device's kernels can read it."""
        names, host, mapped = self._names, ctypes.c_void_p(address), ctypes.c_void_p()
        self._backend.synchronize(self.device)  # which also gives this thread the device's context
        self._call(names.register, host, ctypes.c_uint64(size), ctypes.c_uint32(names.flags))
        pointers = (ctypes.pointer(mapped), host) if self.device.type == "cuda" else (host, ctypes.pointer(mapped))
        self._call(names.device_pointer, *pointers, ctypes.c_uint32(0))
        return mapped.value or 0

    def unpin(self, address: int) -> None:
        """Unpins host memory, and does nothing if it is not pinned."""
        with suppress(RuntimeError):
            self._backend.synchronize(self.device)
            self._call(self._names.unregister, ctypes.c_void_p(address))

    def call_on_stream(self, function: int, argument: int) -> None:
        """Queues `function(argument)` on the current stream, whose later work waits until it has returned.

        A function's first call must be outside a capture.
        """
        stream = ctypes.c_void_p(getattr(self._backend.current_stream(self.device), self._names.stream))
        if self.device.type == "npu":
            return self._call("aclrtLaunchHostFunc", stream, ctypes.c_void_p(function), ctypes.c_void_p(argument))
        # CUDA's own callbacks wake a sleeping thread, which takes longer than the work. So ours watches a word.
        if function not in self._doorbells:
            self._doorbells[function] = self.pin(require_host_kernel().cores.doorbell(function, ALIGNMENT), ALIGNMENT)
        word = ctypes.c_uint64(self._doorbells[function])
        self._call("cuStreamWriteValue64_v2", stream, word, ctypes.c_uint64(argument), ctypes.c_uint32(0))
        self._call("cuStreamWaitValue64_v2", stream, word, ctypes.c_uint64(0), ctypes.c_uint32(_EQUALS))

    def _call(self, name: str, *arguments: Any) -> None:
        if (function := getattr(self._library, name, None)) is None:
            raise RuntimeError(f"{self._names.library} has no {name}")
        with self._backend.device(self.device):
            if status := function(*arguments):
                raise RuntimeError(f"{name} failed with error {status}")


@cache
def runtime_of(device: torch.device) -> Runtime | None:
    try:
        return Runtime(device, ctypes.CDLL(_NAMES[device.type].library)) if device.type in _NAMES else None
    except OSError:
        return None
