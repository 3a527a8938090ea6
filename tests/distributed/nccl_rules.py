"""Has gloo ranks capture graphs and end as NCCL's do.

`commDestroySync` waits for the graphs that hold a collective, and torch's `abort` meanwhile holds a lock that each new
collective takes. One that is under way notices no dead rank, and ends without an error at the abort.
"""

import threading
import time

import torch.distributed as dist

from tests.ascend import stand_in_graphs

_capturing = stand_in_graphs.graphs_on_cpu()
_lock, _aborted = threading.Lock(), threading.Event()


def install():
    _capturing.__enter__()
    dist.ProcessGroup.abort = _abort
    for name in {"allreduce", "broadcast", "_allgather_base", "all_gather_single"} & {*dir(dist.ProcessGroup)}:
        setattr(dist.ProcessGroup, name, _as_nccls(getattr(dist.ProcessGroup, name)))


def _abort(group):
    assert stand_in_graphs.counts["captures with collectives"]
    with _lock:
        _aborted.set()
        while any(group in graph.groups for graph in stand_in_graphs.live):
            time.sleep(0.05)


def _as_nccls(stock):
    def collective(*arguments, **options):
        late = _aborted.is_set()
        try:
            stock(*arguments, **options).wait()
        except RuntimeError as error:
            if type(error).__name__ == "RanksEnded":  # it never reached the back end
                raise
            with _lock if late else threading.Lock():
                _aborted.wait()

    return collective
