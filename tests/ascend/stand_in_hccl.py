"""A "hccl" for the stand-in NPUs, which moves their data over gloo. Like the real one, it takes no CPU tensors.

Its collectives pass through torch's dispatcher as HCCL's do, so the stand-in graphs can capture them.
"""

import os
import warnings
from functools import partial

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.ascend.stand_in import _host_view

_OPERATORS = (
    *("allreduce_", "allreduce_coalesced_", "broadcast_", "alltoall_base_", "barrier", "send", "recv_"),
    *("allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_"),
    *("_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
)
_on_host = {}  # for each gloo back end, a group that runs CPU tensors on it
_registrations = []  # a library's kernels last only as long as it does


def install():
    """Call this after `stand_in.install`."""
    dist.Backend.register_backend("hccl", _create, devices=["npu"])
    dist.ProcessGroup._get_sequence_number_for_group = _collectives_so_far  # torch_npu replaces it too
    _registrations.append(library := torch.library.Library("c10d", "IMPL"))
    with warnings.catch_warnings(action="ignore"):  # that torch's own kernels are replaced
        for name in _OPERATORS:
            library.impl(name, partial(_run, getattr(torch.ops.c10d, name).default), "PrivateUse1")


def _create(store, rank, size, timeout):
    backend, group = dist.ProcessGroupGloo(store, rank, size, timeout), dist.ProcessGroup(store, rank, size)
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
    _on_host[backend] = group
    return backend


def _backend_of(group):
    return group._get_backend(torch.device("npu"))


def _collectives_so_far(group):
    return _backend_of(group)._get_sequence_number_for_group()


def _run(operator, *arguments, **options):
    at = [x.name for x in operator._schema.arguments].index("process_group")
    group = _on_host[_backend_of(dist.ProcessGroup.unbox(arguments[at]))]
    if strays := {x.device for x in tree_leaves(arguments[:at])} - {torch.device("npu", int(os.environ["LOCAL_RANK"]))}:
        raise RuntimeError(f"{operator.name()} was given tensors on {strays}, which is not this rank's device")
    tensors = tree_map_only(torch.Tensor, _host_view, arguments[:at])
    result = operator(*tensors, group.boxed(), *arguments[at + 1 :], **options)
    dist.Work.unbox(result[1] if isinstance(result, tuple) else result).wait()
    (done := torch.futures.Future()).set_result(None)  # gloo's `send` cannot be waited for twice
    work = torch._C._distributed_c10d._create_work_from_future(done).boxed()
    return (arguments[0], work) if isinstance(result, tuple) else work
