"""A server that starts with this logs what it has allocated whenever it gets SIGUSR1.

Its resident size would not do: a leak first fills the heap's gaps, which are over 10 MB.
"""

import ctypes
import gc
import signal
import sys

_FIELDS = "arena", "ordblks", "smblks", "hblks", "hblkhd", "usmblks", "fsmblks", "uordblks", "fordblks", "keepcost"


class Heap(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in _FIELDS]


def report(*_):
    gc.collect()
    (mallinfo := ctypes.CDLL(None).mallinfo2).restype = Heap
    heap = mallinfo()
    print(f"{heap.uordblks + heap.hblkhd} bytes from malloc, {sys.getallocatedblocks()} objects", file=sys.stderr)


signal.signal(signal.SIGUSR1, report)
