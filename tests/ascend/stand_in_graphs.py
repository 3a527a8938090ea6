"""A stand-in for `torch.npu.NPUGraph`, which enforces the rules in torch_npu's source and HCCL's guide.

As on a device, captured work does not take effect, a replay repeats it on the same memory with the same host-side
values, and no Python runs in between.
"""

import contextlib
import os
import threading
import weakref

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

MOST_GRAPHS = 1800  # on a device; each takes one of its streams
COLLECTIVES = ("c10d::allreduce_", "c10d::_allgather_base_", "c10d::_reduce_scatter_base_")  # not broadcast

state = threading.local()  # `stream`, if it is not the default one, and the `graph` being captured
live = weakref.WeakSet()
counts = {"captures": 0, "replays": 0, "captures with collectives": 0, "collectives": 0}
counts |= {"callbacks": 0, "loads from the host": 0}
diverted = set()  # the pools that take the allocator's memory
# What captured work made. A device has computed none of it, but later captures here need indices that are in range.
_unfilled = {}


def _tensors(tree):
    return [x for x in tree_leaves(tree) if torch.is_tensor(x)]


def capturing():
    return getattr(state, "graph", None)


class Stream(torch.Stream):
    """A capture takes in each stream that waits for it, and must in turn wait for all of those before it ends."""

    @property
    def npu_stream(self):
        return id(self)

    def wait_stream(self, other):
        if (graph := capturing()) and id(other) in graph.streams:
            graph.streams.add(id(self))
            graph.unjoined = graph.unjoined - {id(other)} | {id(self)} - {id(graph.origin)}


def current_stream(device=None):
    chosen = getattr(state, "stream", None)
    index = torch.accelerator.current_device_index() if device is None else torch.device(device).index
    return chosen if chosen is not None and chosen.device.index == index else Stream(torch.device("npu", index))


@contextlib.contextmanager
def stream(chosen):
    before, state.stream = getattr(state, "stream", None), chosen
    try:
        with _Queue() if before is None else contextlib.nullcontext():
            yield
    finally:
        state.stream = before


class _Queue(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        graph = getattr(state, "graph", None)
        return graph.capture(operator, args, kwargs or {}) if graph else operator(*args, **(kwargs or {}))


class Generator:
    """A device's default one. It refuses to work outside a graph while it is `marked`, and a copy is not."""

    marked = False

    def clone_state(self):
        return Generator()

    def graphsafe_set_state(self, other):
        self.marked = other.marked


class Pool:
    """The memory of some graphs. Its functions are those of `torch_npu._C`."""

    users = None  # until the first capture

    @staticmethod
    def end(index, pool):
        if pool not in diverted:
            raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
        diverted.remove(pool)

    @staticmethod
    def release(index, pool):
        pool.users -= 1


def empty_cache():
    if diverted:
        raise RuntimeError("captures_underway.empty() INTERNAL ASSERT FAILED")


class Graph:
    """As in NPUGraph.cpp, a capture marks the generator and diverts the allocator, which only a good end undoes."""

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if os.environ.get("TASK_QUEUE_ENABLE") == "2":
            raise RuntimeError("Do not support TASK_QUEUE_ENABLE = 2 during NPU graph capture")
        if getattr(state, "stream", None) is None:
            raise RuntimeError("NPU graphs must be captured on a non-default stream")
        if getattr(state, "graph", None) is not None:
            raise RuntimeError("another capture is under way")
        self.device = getattr(state.stream, "device", torch.device("cpu"))
        if self.device.type == "npu" and self.device.index != torch.accelerator.current_device_index():
            raise RuntimeError(f"the capture stream is on {self.device}, which is not the current device")
        self.pool, self.valid = pool or Pool(), True
        self.generator = torch.npu.default_generators[self.device.index] if self.device.type == "npu" else Generator()
        self.generator.marked = True
        if self.pool.users == 0:
            raise RuntimeError("the pool's graphs are all gone: use_count > 0 INTERNAL ASSERT FAILED")
        self.pool.users = (self.pool.users or 0) + 1
        diverted.add(self.pool)
        if sum(graph.device == self.device for graph in live) >= MOST_GRAPHS:
            raise RuntimeError("the device's streams are used up")
        self.origin, self.streams, self.unjoined, self.groups = state.stream, {id(state.stream)}, set(), []
        self.work, self.undo, self.made, self.watching, state.graph = [], [], [], True, self

    def refuse(self, reason):
        self.valid = False
        raise RuntimeError(reason)

    def capture(self, operator, args, kwargs):
        name = operator.name()
        if not self.watching or (operator.is_view and "lift_fresh" not in name):
            return operator(*args, **kwargs)
        if id(state.stream) not in self.streams:
            self.refuse(f"{name} is on a stream that is no part of the capture")
        if name in COLLECTIVES:
            return self._collective(operator, args, kwargs)
        if any(word in name for word in ("_local_scalar_dense", "nonzero", "unique", "equal", "c10d", "lift_fresh")):
            self.refuse(f"{name} waits for the device or the host, which is not allowed during capture")
        given = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | kwargs
        written = [given.get(x.name) for x in operator._schema.arguments if x.alias_info and x.alias_info.is_write]
        self.undo += [(x, x.clone()) for x in _tensors(written)]
        result = operator(*args, **kwargs)
        devices = {x.device for x in _tensors((args, kwargs, result)) if x.dim() or not x.is_cpu}
        if name == "aten::copy_" and given.get("non_blocking") and all(x.is_pinned() for x in args[:2] if x.is_cpu):
            devices -= {torch.device("cpu")}
        if devices - {self.device} and any(device.type == "npu" for device in devices):
            self.refuse(f"{name} uses {devices} during a capture on {self.device}")
        inputs = {x.untyped_storage().data_ptr() for x in _tensors((args, kwargs))}
        made = [x for x in _tensors(result) if x.untyped_storage().data_ptr() not in inputs]
        self.made += made

        def run():
            results = _tensors(operator(*args, **kwargs))
            for kept, new in zip(made, results, strict=False):
                kept.copy_(new)

        if "empty" not in name:
            self.work.append(run)
        return result

    def _collective(self, operator, args, kwargs):
        """No rank waits for another during a capture."""
        self.groups += [dist.ProcessGroup.unbox(args[1 if "allreduce" in operator.name() else 2])]

        def run():
            counts["collectives"] += 1
            if (work := operator(*args, **kwargs)[1]) is not None:
                dist.Work.unbox(work).wait()

        self.work.append(run)
        (done := torch.futures.Future()).set_result(None)
        return args[0], torch._C._distributed_c10d._create_work_from_future(done).boxed()

    def launch(self, run, arguments):
        """A kernel that does not go through torch."""
        self.watching = False
        self.undo += [(x, x.clone()) for x in _tensors(arguments)]
        run()
        self.watching = True
        self.work.append(run)

    def capture_end(self):
        if capturing() is not self:
            raise RuntimeError("the stream is not being captured")
        state.graph = None
        _unfilled.update({x.untyped_storage().data_ptr(): x for x in self.made})
        for tensor, before in reversed(self.undo):
            if 0 not in tensor.stride() and tensor.untyped_storage().data_ptr() not in _unfilled:
                tensor.copy_(before)
        if not self.valid:
            raise RuntimeError("the capture is invalid after an earlier error")
        if not self.work:
            raise RuntimeError("the graph is empty")
        if self.unjoined:
            raise RuntimeError("a stream has left the capture and not joined it again")
        self.undo, self.made, self.generator.marked = None, None, False
        Pool.end(self.device.index, self.pool)
        weakref.finalize(self, Pool.release, self.device.index, self.pool)
        counts["captures with collectives"] += bool(self.groups)
        self.number = counts["captures with collectives"]
        live.add(self)
        counts["captures"] += 1

    def reset(self):
        live.discard(self)
        self.work = None

    def replay(self):
        if getattr(state, "graph", None) is not None:
            raise RuntimeError("a graph was replayed during a capture")
        counts["replays"] += 1
        for group in dict.fromkeys(self.groups):
            numbers = torch.tensor([self.number, -self.number], device=self.device)
            dist.all_reduce(numbers, dist.ReduceOp.MAX, group)
            if numbers.tolist() != [self.number, -self.number]:
                raise RuntimeError("the ranks replay graphs of different captures")
        while _unfilled:
            if (tensor := _unfilled.popitem()[1]).is_floating_point():
                tensor.fill_(torch.nan)
        with torch.autocast(self.device.type, enabled=False):
            for run in self.work:
                run()


def refuse_during_capture(function):
    def call(*args, **kwargs):
        if graph := capturing():
            graph.refuse("synchronising is not allowed during capture")
        return function(*args, **kwargs)

    return call


@contextlib.contextmanager
def graphs_on_cpu():
    """Lets the CPU capture, for gloo ranks and for tests that need no second device."""
    from pytest import MonkeyPatch  # noqa: PT013

    from kimi_hf.ops.graph_cuts import GRAPH_CLASSES

    members = {"Graph": Graph, "stream": stream, "graph_pool_handle": Pool, "device": contextlib.nullcontext}
    with MonkeyPatch.context() as patch:
        patch.setitem(GRAPH_CLASSES, "cpu", "Graph")
        for name, member in members.items():
            patch.setattr(torch.cpu, name, member, raising=False)
        yield counts
