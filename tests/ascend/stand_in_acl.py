"""A stand-in for the part of CANN's runtime library that maps host memory and calls the host from a stream."""

import ctypes

from tests.ascend import stand_in_graphs

ALIGNMENT = 1 << 16
MAPPED = 0x2
TOO_MUCH_PINNED, INVALID = 207001, 107000
registered = {}  # sizes, by address


class _Library:
    def __init__(self, lacks):
        self.lacks = lacks
        if "callbacks" in lacks:  # as before CANN 8.3
            self.aclrtLaunchHostFunc = None

    def aclrtHostRegisterV2(self, address, size, flags):
        if "pinning" in self.lacks:  # as on Linux 5.10
            return TOO_MUCH_PINNED
        if address.value % ALIGNMENT or size.value % ALIGNMENT or not flags.value & MAPPED:
            return INVALID
        registered[address.value] = size.value
        return 0

    def aclrtHostGetDevicePointer(self, address, result, flags):
        if address.value not in registered or flags.value:
            return INVALID
        result.contents.value = address.value
        return 0

    def aclrtHostUnregister(self, address):
        return 0 if registered.pop(address.value, None) else INVALID

    def aclrtLaunchHostFunc(self, stream, function, argument):
        def call():
            stand_in_graphs.counts["callbacks"] += 1
            ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function.value)(argument)

        if (graph := stand_in_graphs.capturing()) is None:
            call()
        elif stream.value in graph.streams:
            graph.work.append(call)
        else:
            return INVALID
        return 0


def install(lacks):
    """`lacks` may hold "pinning" and "callbacks"."""
    load, library = ctypes.CDLL.__new__, _Library(lacks)
    ctypes.CDLL.__new__ = lambda kind, name, *_, **__: library if name == "libascendcl.so" else load(kind)
