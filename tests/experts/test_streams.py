"""The order of copies and work, on simulated streams that put everything off for as long as they may."""

import contextlib
import itertools
import random
import time
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from kimi_hf.experts.device_room import DeviceRoom
from kimi_hf.experts.step_products import HostStep, pack_routing
from torch.overrides import TorchFunctionMode

from kimi_hf.experts import host_products, step_products
from kimi_hf.experts import link as expert_link
from kimi_hf.experts.device_products import Products
from kimi_hf.experts.hot_experts import HotExperts
from kimi_hf.experts.link import HostSignal, Link
from kimi_hf.experts.spec import ExpertSpec, as_parts, entries_of, expert_bytes
from kimi_hf.experts.split_products import _Call
from kimi_hf.experts.store import ExpertStore, HostMemory
from kimi_hf.formats.mxfp4 import Mxfp4
from kimi_hf.ops.dispatch import TORCH_ONLY
from kimi_hf.ops.host_kernel import host_kernel
from kimi_hf.ops.self_check.samples import Samples
from tests.experts.numbered import assert_intact, hot_set, numbered_layers, use
from tests.support import OUTPUT_TOLERANCE, error

EXPERTS = 24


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

    def wait(self, stream):
        stream.put(lambda on=self.stream, place=self.place: on.run_to(place))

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
            self.current.put(lambda: args[0].copy_(args[1]))
            return args[0]
        if function is torch.Tensor.add_ and self.current is not None:
            self.current.put(lambda: args[0].copy_(args[0] + args[1]))
            return args[0]
        if function is torch.Tensor.pin_memory:
            return args[0]
        return function(*args, **{key: x for key, x in (kwargs or {}).items() if key != "pin_memory"})


@pytest.fixture
def simulated(monkeypatch):
    device = Device()
    backend = SimpleNamespace(
        Stream=device.new_stream, Event=Event, stream=device.stream, current_stream=lambda _: device.current
    )
    monkeypatch.setattr(torch, "get_device_module", lambda _: backend)
    monkeypatch.setattr(expert_link, "can_pin", lambda _: True)
    with device:
        yield device


def layers_on(device, slots, pinned):
    with device.stream(device.new_stream()):
        room = numbered_layers(3, EXPERTS, slots)
    for block in room.layers[0].store.memory.blocks:
        block.pinned = pinned
    return room


def waves_for(layer, chosen, ahead=()):
    """As a call does it, with the routing already on the host."""
    call, rows = _Call(layer, None), np.bincount(chosen, minlength=EXPERTS)
    call.hand_over(None)
    call._send([expert for expert in ahead if layer.slot_of[expert] < 0])
    yield from call.waves(np.array(chosen), rows, call.cold_by_rows(rows), with_hot=True)
    layer.follow_use(rows, 40)


def misreads(device, slots, pinned, copies_first):
    """Two threads' streams take random turns. Returns how often their work found the wrong expert in a slot."""
    chance, room, wrong, asked = random.Random(0), layers_on(device, slots, pinned), [], 0
    threads = [device.new_stream(), device.new_stream()]

    def work(number, chosen, wave):
        expected = [[1000 * number + chosen[pair]] * 2 for pair in wave.pairs]
        wrong.extend(
            found != right for found, right in zip(wave.stacks["w"][wave.slots[:, 0]].tolist(), expected, strict=True)
        )

    for _ in range(80):
        number, chosen = chance.randrange(3), chance.sample(range(EXPERTS), chance.randint(1, EXPERTS))
        chosen += chosen[:2] * 30  # enough to win slots
        asked += len(chosen)
        with device.stream(stream := chance.choice(threads)):
            for wave in waves_for(room.layers[number], chosen, ahead=range(chance.randrange(EXPERTS))):
                stream.put(lambda call=(number, chosen, wave): work(*call))
        if copies_first:
            for stream in (room.link._up, room.link._background, room.link._down):
                stream.run_to(stream.queued)
    for stream in device.streams:
        stream.run_to(stream.queued)
    assert len(wrong) == asked
    return sum(wrong), room


@pytest.mark.parametrize("slots", [0, 5, 35])
@pytest.mark.parametrize("pinned", [True, False])
@pytest.mark.parametrize("copies_first", [True, False])
def test_work_reads_the_experts_it_asked_for(simulated, slots, pinned, copies_first):
    wrong, room = misreads(simulated, slots, pinned, copies_first)
    assert not wrong
    assert not slots or room.layers[0].ranked(hot=True) != list(range(room.layers[0].count))
    with simulated.stream(simulated.new_stream()):
        assert_intact(room)


@pytest.mark.parametrize("wait", ["wait_for", "upload"])
def test_the_simulation_notices_a_missing_wait(simulated, monkeypatch, wait):
    upload, never = Link.upload, SimpleNamespace(wait=lambda _: None)
    without_waiting = {
        "wait_for": lambda link, event: None,
        "upload": lambda link, like, copies, after, urgent: upload(link, like, copies, never, urgent),
    }
    monkeypatch.setattr(Link, wait, without_waiting[wait])
    assert misreads(simulated, 5, pinned=True, copies_first=wait != "wait_for")[0] > 0


def test_a_swap_waits_for_another_threads_work_on_the_slot(simulated):
    (layer, *_), seen = layers_on(simulated, 3, pinned=True).layers, []
    with simulated.stream(first := simulated.new_stream()):
        (wave,) = waves_for(layer, [0])
        first.put(lambda: seen.append(wave.stacks["w"].tolist()))
    with simulated.stream(simulated.new_stream()):
        use(layer, [9] * 50)
        assert hot_set(layer) == {9}
    first.run_to(first.queued)
    assert seen == [[[0, 0]]]


def test_a_wave_is_copied_without_waiting_for_the_work_on_the_one_before(simulated):
    room, done = layers_on(simulated, 0, pinned=True), []
    with simulated.stream(computing := simulated.new_stream()):
        waves = waves_for(room.layers[1], [3, 4, 5])
        next(waves)
        computing.put(lambda: done.append("first wave"))
        queued = room.link._up.queued  # before the third wave, which must wait
        second = next(waves)
    room.link._up.run_to(queued)
    assert second.stacks["w"].tolist() == [[1004, 1004]]
    assert not done


class Signal(HostSignal):
    def __init__(self, device):
        self.device, self._last, self.counter = device, 0, torch.zeros(1, dtype=torch.uint32)

    def wait(self, _, ticket):
        def until_signalled():
            assert any(self.counter.item() >= ticket or time.sleep(0.0002) for _ in range(100_000))

        self.device.current.put(until_signalled)


@pytest.mark.parametrize("pinned", [True, False])
@pytest.mark.parametrize("waits_by_itself", [True, False])
@pytest.mark.parametrize("divides", [False, True])
def test_replayed_steps_sum_the_experts_that_are_cold_at_the_time(
    simulated, monkeypatch, pinned, waits_by_itself, divides
):
    """A device that waits by itself sends each routing only after Python has gone on to the next call.

    A step that `divides` gives the link a share, and at every other review takes it back.
    """
    if host_kernel().cores.threads < 2:
        pytest.skip("needs a worker beside this thread")
    signal = Signal(simulated) if waits_by_itself else None
    for module in (host_products, step_products):
        monkeypatch.setattr(module, "host_signal", lambda _: signal)
    reviews = itertools.cycle([divides, False])
    monkeypatch.setattr(step_products, "needs_link", lambda *_: next(reviews))
    monkeypatch.setattr(step_products, "for_host", lambda _, __, rows, cold: len(cold) // 2 if divides else len(cold))
    multiply, over_link = Products.multiply, []

    def when_the_stream_gets_to_it(products, stacks, x, *routing, **options):
        over_link.append(out := torch.empty_like(x))
        in_torch = Products(products.spec, use_kernels=False)  # a real device's product takes none of the workers
        simulated.current.put(lambda: out.copy_(multiply(in_torch, stacks, x, *routing, **options)))
        return out

    monkeypatch.setattr(Products, "multiply", when_the_stream_gets_to_it)
    torch.manual_seed(0)
    inputs, _, weights, *operands = Samples("cpu", torch.float32).mxfp4_experts(90, EXPERTS, 3, 64, 32)
    products = Products(ExpertSpec(64, 32, tuple(operands[4:]), Mxfp4(), Mxfp4()), True)
    stacks = dict(zip(products.spec.layout(), operands[:4], strict=True))
    like, entries = {name: x.to("meta") for name, x in stacks.items()}, entries_of(stacks)
    with simulated.stream(computing := simulated.new_stream()):
        room = DeviceRoom(torch.device("cpu"), 8 * expert_bytes(stacks), 0)
        room.add(hot := HotExperts(ExpertStore(like, lambda e: as_parts(entries[e]), HostMemory(1 << 30), "cpu"), room))
        room.fit()
        hot.store.keep(hot.ranked(hot=False), hot.store.read)
        for block in hot.store.memory.blocks:
            block.pinned = pinned

        step, first_hot, sums, unsent = HostStep(hot, products, products.on_host(inputs)), hot_set(hot), [], []
        for number, (x, weight) in enumerate(zip(inputs.split(1), weights.split(1), strict=True)):
            chosen = (torch.randperm(5)[None, :3] + (10, 19, 2)[number // 30]).int()
            step.hand_over(pack_routing(x, chosen, weight))
            place = computing.queued
            exact = TORCH_ONLY.mxfp4_experts(x, chosen, weight * torch.from_numpy(hot.slot_of < 0)[chosen], *operands)
            sums.append((step.fill(torch.zeros_like(x), x, chosen, weight), exact))
            unsent.append(computing.finished < place)
        computing.run_to(computing.queued)
        assert len(hot_set(hot) - first_hot) > 2

    assert error(*map(torch.cat, zip(*sums, strict=True))) < OUTPUT_TOLERANCE
    assert sum(unsent) > (20 if divides else 60) if waits_by_itself else not any(unsent)
    assert len(over_link) > 5 if divides else not over_link
    assert hot.hits + hot.misses == 3 * (len(sums) - (unsent[-1] if divides else waits_by_itself))
