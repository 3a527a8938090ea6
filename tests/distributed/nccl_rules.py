"""Has gloo ranks capture graphs and end as NCCL's do: `commDestroySync` waits for the graphs that hold a collective."""

import time

import torch.distributed as dist

from tests.ascend import stand_in_graphs

_capturing = stand_in_graphs.graphs_on_cpu()


def install():
    _capturing.__enter__()
    dist.ProcessGroup.abort = _abort


def _abort(group):
    assert stand_in_graphs.counts["captures with collectives"]
    while any(group in graph.groups for graph in stand_in_graphs.live):
        time.sleep(0.05)
