"""The order of copies and work, on simulated streams that put everything off for as long as they may."""

import contextlib
import random
from collections import deque
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode

from kimi_hf.placement import expert_cache, expert_store, expert_transfers
from kimi_hf.placement.expert_cache import Slots
from kimi_hf.placement.expert_store import ExpertStore

CPU, EXPERTS = torch.device("cpu"), 12


class Stream:
    def __init__(self, device=None):
        self.queue, self.queued = deque(), 0

    def put(self, task):
        self.queue.append(task)
        self.queued += 1

    @property
    def finished(self):
        return self.queued - len(self.queue)

    def run_to(self, place):
        while self.finished < place:
            self.queue.popleft()()

    def wait_stream(self, other):
        self.put(lambda place=other.queued: other.run_to(place))


class Event:
    def record(self, stream):
        self.stream, self.place = stream, stream.queued

    def query(self):
        return self.stream.finished >= self.place

    def synchronize(self):
        self.stream.run_to(self.place)


class Device(TorchFunctionMode):
    """A non-blocking copy reads its source and writes its target when its stream gets to it, and not before."""

    def __init__(self):
        super().__init__()
        self.current, self.streams = None, []

    def new_stream(self, device=None):
        self.streams.append(Stream())
        return self.streams[-1]

    @contextlib.contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        yield
        self.current = before

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.copy_ and (kwargs or {}).get("non_blocking"):
            return self.current.put(lambda: args[0].copy_(args[1]))
        return function(*args, **kwargs or {})


@pytest.fixture
def simulated(monkeypatch):
    device = Device()
    backend = SimpleNamespace(
        Stream=device.new_stream, Event=Event, stream=device.stream, current_stream=lambda _: device.current
    )
    monkeypatch.setattr(torch, "get_device_module", lambda _: backend)
    monkeypatch.setattr(expert_cache, "has_streams", lambda _: True)
    monkeypatch.setattr(expert_transfers, "host_rooms", lambda *args, pin: expert_store.host_rooms(*args, False))
    with device:
        yield device


def numbered_store(layer, pinned):
    values = [torch.full((2,), layer * EXPERTS + expert) for expert in range(EXPERTS)]
    return ExpertStore(range(EXPERTS), lambda expert: {"w": values[expert].split(1)}, "cpu", pinned)


def misreads(device, count, pinned, copies_first):
    """Two threads' streams take random turns. Returns how often their work found the wrong expert in a slot."""
    chance, threads, wrong = random.Random(0), [device.new_stream(), device.new_stream()], []
    with device.stream(threads[0]):
        slots = Slots({"w": torch.empty(0, 2, dtype=torch.int64)}, count, CPU, keeps=True)
    stores = [numbered_store(layer, pinned) for layer in range(3)]

    def work(layer, wave):
        wrong.extend(slots.stacks["w"][slot].tolist() != [layer * EXPERTS + e] * 2 for e, slot in wave.items())

    asked = 0
    for _ in range(60):
        layer, experts = chance.randrange(3), chance.sample(range(EXPERTS), chance.randint(1, EXPERTS))
        asked += len(experts)
        with device.stream(stream := chance.choice(threads)):
            for wave in slots.waves(stores[layer], experts):
                stream.put(lambda layer=layer, wave=wave: work(layer, wave))
    for stream in device.streams[::-1] if copies_first else device.streams:
        stream.run_to(stream.queued)
    assert len(wrong) == asked
    return sum(wrong)


@pytest.mark.parametrize("count", [2, 5, 16])
@pytest.mark.parametrize("pinned", [True, False])
@pytest.mark.parametrize("copies_first", [True, False])
def test_work_reads_the_experts_it_asked_for(simulated, count, pinned, copies_first):
    assert misreads(simulated, count, pinned, copies_first) == 0


@pytest.mark.parametrize("wait", ["begin", "meet"])
def test_the_simulation_notices_a_missing_wait(simulated, monkeypatch, wait):
    def without_waiting(self):
        self._computing = simulated.current

    monkeypatch.setattr(expert_transfers.StreamedTransfers, wait, without_waiting)
    assert misreads(simulated, 5, pinned=True, copies_first=True) > 0


def test_a_wave_is_copied_without_waiting_for_the_work_on_the_one_before(simulated):
    done = []
    with simulated.stream(computing := simulated.new_stream()):
        slots = Slots({"w": torch.empty(0, 2, dtype=torch.int64)}, 4, CPU, keeps=True)
        waves, copying = slots.waves(numbered_store(0, pinned=True), range(6)), simulated.streams[-1]
        next(waves)
        computing.put(lambda: done.append("first wave"))
        second = next(waves)
    copying.run_to(copying.queued - 1)  # all but the wait that holds back the third wave
    assert [slots.stacks["w"][slot, 0] for slot in second.values()] == list(second)
    assert not done
