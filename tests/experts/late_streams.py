"""Simulated streams, which put everything off for as long as they may."""

import contextlib
from collections import deque

import torch
from torch.overrides import TorchFunctionMode


class Stream:
    def __init__(self, device):
        self.device, self.queue, self.queued = device, deque(), 0

    def put(self, task):
        self.queue.append(task)
        self.queued += 1

    @property
    def finished(self):
        return self.queued - len(self.queue)

    def run_to(self, place):
        with self.device.stream(self.device.at_once):
            while self.finished < place:
                self.queue.popleft()()

    def wait_stream(self, other):
        self.put(lambda place=other.queued: other.run_to(place))


class _AtOnce(Stream):
    """It is current while a task runs."""

    def put(self, task):
        task()


class Event:
    def record(self, stream):
        self.stream, self.place = stream, stream.queued

    def wait(self, stream):
        stream.put(lambda on=self.stream, place=self.place: on.run_to(place))

    def synchronize(self):
        self.stream.run_to(self.place)


class Device(TorchFunctionMode):
    """It stands in for `torch.cuda`. A copy reads its source and writes its target when its stream gets to it.

    That holds for non-blocking copies, and for writes to tables of integers.
    """

    Event, delays_tables = Event, True

    def __init__(self):
        super().__init__()
        self.streams, self.at_once = [], _AtOnce(self)
        self.current = self.Stream()

    def Stream(self, device=None):
        self.streams.append(Stream(self))
        return self.streams[-1]

    def current_stream(self, device):
        return self.current

    @contextlib.contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    def finish(self):
        for stream in self.streams:
            stream.run_to(stream.queued)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = {key: x for key, x in (kwargs or {}).items() if key != "pin_memory"}
        if self.current is self.at_once:
            return function(*args, **kwargs)
        later = kwargs.get("non_blocking") or (len(args) == 3 and args[2] is True)
        if function is torch.Tensor.index_copy_ and not args[0].is_floating_point() and self.delays_tables:
            return self.current.put(lambda: function(*args))
        if function is torch.Tensor.copy_ and later:
            self.current.put(lambda: args[0].copy_(args[1]))
            return args[0]
        if function is torch.Tensor.__setitem__:
            return self.current.put(lambda: function(*args))
        return function(*args, **kwargs)
