from collections import Counter

from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode


class Collectives(TorchDispatchMode):
    """Counts the collectives that start under it, by their operators' names."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # it comes back as operators on local tensors
        if "c10d" in function.namespace and not function.__name__.startswith(("wait_tensor", "_wrap")):
            self.counts[function.__name__] += 1
        return function(*args, **(kwargs or {}))
