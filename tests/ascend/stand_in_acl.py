"""A stand-in for the part of CANN's runtime library that maps host memory and calls the host from a stream."""

import ctypes

import numpy as np

from tests.ascend import stand_in_graphs

ALIGNMENT = 1 << 16
MAPPED = 0x2
ON_DEVICE = 1 << 56  # is added to an address of the host's, so that a kernel cannot use that as it is
TOO_MUCH_PINNED, INVALID = 207001, 107000
registered = {}  # sizes, by address
lacks = set()  # "pinning", as on Linux 5.10, and "callbacks", as in an old CANN


def is_registered(first, last):
    return any(start <= first and last < start + size for start, size in list(registered.items()))


class _Library:
    def aclrtHostRegisterV2(self, address, size, flags):
        if "pinning" in lacks:
            return TOO_MUCH_PINNED
        if address.value % ALIGNMENT or size.value % ALIGNMENT or not flags.value & MAPPED:
            return INVALID
        if address.value in registered:
            return INVALID
        registered[address.value] = size.value
        return 0

    def aclrtHostGetDevicePointer(self, address, result, flags):
        if address.value not in registered or flags.value:
            return INVALID
        result.contents.value = address.value + ON_DEVICE
        return 0

    def aclrtHostUnregister(self, address):
        return 0 if registered.pop(address.value, None) else INVALID

    @property
    def aclrtLaunchHostFunc(self):
        return None if "callbacks" in lacks else _launch


def _launch(stream, function, argument):
    def call():
        stand_in_graphs.counts["callbacks"] += 1
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function.value)(argument)

    # A Python function's entry point lies in no library. On a device it would wait for the GIL, perhaps for ever.
    if not ctypes.CDLL(None).dladdr(function, (ctypes.c_void_p * 4)()):
        return INVALID
    if (graph := stand_in_graphs.capturing()) is None:
        call()
    elif stream.value in graph.streams:
        graph.work.append(call)
    else:
        return INVALID
    return 0


def install(lacking):
    lacks.update(lacking)
    load, library = ctypes.CDLL.__new__, _Library()
    ctypes.CDLL.__new__ = lambda kind, name, *_, **__: library if name == "libascendcl.so" else load(kind)


def check_loads(is_device_memory):
    """Once an interpreted kernel has made a pointer from a number, it may read only device or mapped memory.

    Returns the list of such pointers, which each launch must clear.
    """
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    to_pointer, load, made = InterpreterBuilder.create_int_to_ptr, InterpreterBuilder.create_masked_load, []

    def checked(builder, pointers, mask, *rest):
        if made and (read := pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]).size:
            first, last = int(read.min()), int(read.max())
            if is_registered(first - ON_DEVICE, last - ON_DEVICE):
                stand_in_graphs.counts["loads from the host"] += 1
                pointers = TensorHandle(pointers.data - np.uint64(ON_DEVICE), pointers.dtype)
            elif not all(is_device_memory(ctypes.c_void_p(address)) & 1 for address in (first, last)):
                raise RuntimeError(f"a kernel reads {first:#x}, which is neither on a device nor mapped")
        return load(builder, pointers, mask, *rest)

    InterpreterBuilder.create_int_to_ptr = lambda *arguments: made.append(x := to_pointer(*arguments)) or x
    InterpreterBuilder.create_masked_load = checked
    return made
