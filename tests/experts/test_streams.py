"""The order of copies and work, on simulated streams that put everything off for as long as they may."""

import ctypes
import random
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kimi_hf.experts import cold_routes, link
from kimi_hf.experts.device_products import Products
from kimi_hf.experts.host_products import Rates
from kimi_hf.experts.hot_experts import HotExperts
from kimi_hf.experts.hot_set import HotSet
from kimi_hf.experts.link import Link
from kimi_hf.experts.memory_budget import ExpertMemoryBudget
from kimi_hf.experts.own_pairs import OwnPairs
from kimi_hf.experts.spec import ExpertSpec, as_parts, entries_of, expert_bytes
from kimi_hf.experts.split_products import _Call
from kimi_hf.experts.store import ExpertStore, HostMemory
from kimi_hf.formats.mxfp4 import Mxfp4
from kimi_hf.ops.dispatch import TORCH_ONLY
from kimi_hf.ops.self_check.samples import Samples
from tests.experts.numbered import Driver, assert_intact, hot_set, numbered_layers, run_pass
from tests.support import OUTPUT_TOLERANCE, error

EXPERTS = 24
STEPS = 30
ORDERS = "late", "early", "saves early", "mixed"
NEVER = SimpleNamespace(wait=lambda _: None)


@pytest.fixture(autouse=True)
def driver(simulated, monkeypatch):
    def call_on_stream(function, argument):
        simulated.current.put(partial(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function), argument))

    Driver().install(monkeypatch).call_on_stream = call_on_stream


def run_copies(budget, order, chance):
    """Lets the copies get ahead of the work: all of them, some, or for "late" none."""
    streams = [budget.link._up, budget.link._background, budget.link._down]
    ahead = {"late": [], "early": streams, "saves early": streams[2:], "mixed": chance.sample(streams, 1)}
    for stream in ahead[order]:
        stream.run_to(stream.queued)


def layers_with(slots, pinned):
    budget = numbered_layers(3, EXPERTS, slots)
    assert not pinned or budget.pin()
    return budget


def waves_for(layer, chosen, ahead=()):
    """As a call does it, with the routing already on the host."""
    call, rows = _Call(layer, None), np.bincount(chosen, minlength=EXPERTS)
    layer.budget.hot_set.before_pass()
    call._send([expert for expert in ahead if layer.slot_of[expert] < 0])
    yield from call.waves(OwnPairs.of(np.array(chosen)[None], len(rows)), rows, call.cold_by_rows(rows), with_hot=True)
    layer.budget.hot_set.count(layer, rows, 40)
    layer.budget.hot_set.after_pass()


def misreads(device, slots, pinned, order):
    """Two threads' streams take random turns. Returns how often their work found the wrong expert in a slot."""
    chance, budget, wrong, asked = random.Random(0), layers_with(slots, pinned), [], 0
    threads = [device.Stream(), device.Stream()]

    def work(number, chosen, wave):
        expected = [[1000 * number + chosen[pair]] * 2 for pair in wave.pairs.tolist()]
        found = wave.stacks["w"][wave.slots[:, 0]].tolist()
        wrong.extend(x != right for x, right in zip(found, expected, strict=True))

    for _ in range(80):
        number, chosen = chance.randrange(3), chance.sample(range(EXPERTS), chance.randint(1, EXPERTS))
        chosen += chosen[:2] * 30  # enough to win slots
        asked += len(chosen)
        with device.stream(stream := chance.choice(threads)):
            for wave in waves_for(budget.layers[number], chosen, ahead=range(chance.randrange(EXPERTS))):
                stream.put(partial(work, number, chosen, wave))
        run_copies(budget, order, chance)
    device.finish()
    assert len(wrong) == asked
    return sum(wrong), budget


@pytest.mark.parametrize(
    ("slots", "copies"), [(0, "staged"), (5, "staged"), (5, "by tensor"), (0, "whole"), (5, "whole"), (35, "whole")]
)
@pytest.mark.parametrize("order", ORDERS)
def test_work_reads_the_experts_it_asked_for(simulated, monkeypatch, slots, copies, order):
    if copies == "by tensor":
        monkeypatch.setattr(link, "_SMALL_EXPERT", 0)
    monkeypatch.setattr(link, "_LANDING", 3)  # so that a wave takes several
    wrong, budget = misreads(simulated, slots, copies != "staged", order)
    assert not wrong
    assert not slots or hot_set(budget.layers[0]) != set(range(budget.layers[0].count))
    assert_intact(budget)


@pytest.mark.parametrize(("name", "order"), [("wait_for", "late"), ("upload", "early"), ("upload_whole", "early")])
def test_the_simulation_notices_a_missing_wait(simulated, monkeypatch, name, order):
    upload, upload_whole = Link.upload, Link.upload_whole
    without_waiting = {
        "wait_for": lambda link, event: None,
        "upload": lambda link, copies, after, urgent: upload(link, copies, NEVER, urgent),
        "upload_whole": lambda *arguments: upload_whole(*arguments[:-1], NEVER),
    }
    monkeypatch.setattr(Link, name, without_waiting[name])
    monkeypatch.setattr(Link, "takes_whole", lambda *_: name == "upload_whole")
    assert misreads(simulated, 5, True, order)[0] > 0


def test_a_swap_waits_for_another_threads_work_on_the_slot(simulated):
    budget, seen = layers_with(3, pinned=True), []
    with simulated.stream(first := simulated.Stream()):
        (wave,) = waves_for(budget.layers[0], [0])
        first.put(lambda: seen.append(wave.stacks["w"].tolist()))
    with simulated.stream(simulated.Stream()):
        budget.hot_set.count(budget.layers[0], 50 * (np.arange(EXPERTS) == 9), 1)
        run_pass(budget)
        run_pass(budget)
        run_copies(budget, "early", random)
    assert wave.stacks["w"].tolist() == [[9, 9]]
    assert seen == [[[0, 0]]]


def test_slots_are_resized_after_the_work_on_the_callers_stream(simulated):
    """New slots may be memory that this work has yet to leave."""
    budget, done = layers_with(3, pinned=True), []
    with simulated.stream(other := simulated.Stream()):
        other.put(lambda: done.append("work"))
        budget.layers[0].resize(2)
    assert done


def test_a_wave_is_copied_without_waiting_for_the_work_on_the_one_before(simulated):
    budget, done = layers_with(0, pinned=True), []
    waves = waves_for(budget.layers[1], [3, 4, 5])
    next(waves)
    simulated.current.put(lambda: done.append("first wave"))
    queued = budget.link._up.queued  # before the third wave, which must wait
    second = next(waves)
    budget.link._up.run_to(queued)
    assert second.stacks["w"].tolist() == [[1004, 1004]]
    assert not done


def gather(addresses, like):
    out = torch.zeros(len(addresses) + 1, *like.shape[1:], dtype=like.dtype)
    for entry, address in zip(out, addresses.tolist(), strict=False):
        if address:
            ctypes.memmove(entry.data_ptr(), address, entry.nbytes)
    return out


def multiply_in_place(x, experts, weights, addresses, products, like):
    stacks = {name: gather(addresses[experts.flatten(), at], like[name]) for at, name in enumerate(like)}
    return products.multiply(stacks, x, torch.arange(experts.numel()).view(experts.shape), weights)


# The link's share, whether the device reads in place, and where the cold experts are.
ROUTES = {
    "in place": (1.0, True, "cpu"),
    "gathered": (1.0, False, "cpu"),
    "callback": (0.0, False, "cpu"),
    "callback from files": (0.0, False, "disk"),
    "both": (0.5, True, "cpu"),
}


def replayed_steps(device, monkeypatch, name, order):
    """As in a graph, a step reads the tables, slots and buffers only when the device gets to it.

    It reads every expert, though only a few are counted.
    Returns the steps' sums, the exact ones, and the experts' places after each step.
    """
    share, in_place, place = ROUTES[name]
    monkeypatch.setattr(Rates, "link_share", lambda *_: share)
    monkeypatch.setattr(cold_routes, "calls_back", lambda _: True)
    monkeypatch.setattr(cold_routes, "gathering_kernel", lambda _: gather)
    monkeypatch.setattr(cold_routes, "in_place_kernel", lambda *_: multiply_in_place if in_place else None)
    torch.manual_seed(0)
    samples = [Samples("cpu", torch.float32).mxfp4_experts(STEPS, 12, 12, 64, 32) for _ in range(2)]
    products = Products(ExpertSpec(64, 32, samples[0][7:], Mxfp4(), Mxfp4()), True)
    stacks = [dict(zip(products.spec.layout(), sample[3:7], strict=True)) for sample in samples]
    budget, memory = ExpertMemoryBudget(torch.device("cpu"), 16 * expert_bytes(stacks[0]), 0), HostMemory(1 << 30)
    for entries in map(entries_of, stacks):
        like = {name: x.to("meta") for name, x in stacks[0].items()}
        budget.add(HotExperts(ExpertStore(like, lambda e, x=entries: as_parts(x[e]), memory, place), budget))
    budget.fit()
    budget.transit = budget.size
    for hot in budget.layers:
        hot.resize(6)
        hot.store.keep(hot.ranked(hot=False), hot.store.read)

    def step(route, hot, *inputs):
        noted = hot.chosen
        sums.append(route.multiply(hot, products, *inputs))
        hot.chosen = noted

    chance, threads, sums, places, ahead = random.Random(0), [device.Stream(), device.Stream()], [], [], []
    for number in range(STEPS):
        with device.stream(stream := threads[number // 7 % 2]):
            budget.hot_set.before_pass()
            for hot, sample in zip(budget.layers, samples, strict=True):
                inputs = [x[number, None] for x in sample[:3]]
                route = cold_routes.route_for(hot, products, *inputs[:2])
                assert (route.link_share, bool(route.in_place), bool(route.job)) == (share, in_place, share < 1)
                stream.put(partial(step, route, hot, *inputs))
                hot.chosen = (torch.arange(6).repeat(1, 4) + 6 * (not 5 < number < 22)).int()
            budget.hot_set.after_pass()
            ahead.append(len(sums) <= 2 * number)
        places.append(budget.hot_set.slot_of.tolist())
        run_copies(budget, order, chance)
    device.finish()
    assert all(ahead)  # Python never waits for the step that it has just queued
    return torch.cat(sums), torch.stack([TORCH_ONLY.mxfp4_experts(*x) for x in samples], 1).flatten(0, 1), places


@pytest.mark.parametrize("route", ROUTES)
def test_replayed_steps_find_every_expert_whatever_the_timing(simulated, monkeypatch, route):
    (sums, exact, places), *others = (replayed_steps(simulated, monkeypatch, route, order) for order in ORDERS)
    assert error(sums, exact) < OUTPUT_TOLERANCE
    assert (np.diff(np.array(places), axis=0) != 0).sum() > 24  # an expert leaves a slot, or enters one
    for other_sums, _, other_places in others:
        assert torch.equal(other_sums, sums)
        assert other_places == places


def tables_before_the_pass_is_over(monkeypatch):
    monkeypatch.setattr("tests.experts.late_streams.Device.delays_tables", False)


def no_wait_for_copies(monkeypatch):
    monkeypatch.setattr(Link, "wait_for", lambda link, event: None)


def no_wait_for_the_host(monkeypatch):
    monkeypatch.setattr(Link, "join", lambda link: None)


def a_swap_in_one_pass(monkeypatch):
    swap = HotSet._swap
    monkeypatch.setattr(HotSet, "_swap", lambda hot_set, most: (swap(hot_set, most), swap(hot_set, 0)))


def saving_after_the_arrivals(monkeypatch):
    swap, evict, leaving = HotSet._swap, HotSet._evict, []
    monkeypatch.setattr(HotSet, "_evict", lambda _, experts: leaving.append(experts))
    monkeypatch.setattr(HotSet, "_swap", lambda x, most: (swap(x, most), evict(x, leaving.pop())))


def saving_without_a_wait(monkeypatch):
    download = Link.download
    monkeypatch.setattr(Link, "download", lambda link, copies, after: download(link, copies, NEVER))


def clearing_the_hosts_table(monkeypatch):
    release = ExpertStore.release
    monkeypatch.setattr(ExpertStore, "release", lambda store, x: (release(store, x), store._table[x].fill(0)))


@pytest.mark.parametrize(
    ("fault", "route", "order"),
    [
        (tables_before_the_pass_is_over, "in place", "late"),
        (no_wait_for_copies, "gathered", "late"),
        (no_wait_for_the_host, "callback", "late"),
        (a_swap_in_one_pass, "in place", "early"),
        (saving_after_the_arrivals, "in place", "early"),
        (saving_without_a_wait, "in place", "saves early"),
        (clearing_the_hosts_table, "callback from files", "late"),
    ],
)
def test_the_simulation_notices_a_fault_in_a_swap(simulated, monkeypatch, fault, route, order):
    fault(monkeypatch)
    sums, exact, _ = replayed_steps(simulated, monkeypatch, route, order)
    assert not error(sums, exact) < OUTPUT_TOLERANCE
