"""In training, the link starts on a layer's cold experts while the layer before it runs."""

import random
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kimi_hf.experts.link import Link
from kimi_hf.experts.own_pairs import OwnPairs
from kimi_hf.experts.split_products import _Call
from tests.experts.numbered import EACH, assert_intact
from tests.experts.test_streams import EXPERTS, ORDERS, driver, layers_with, run_copies  # noqa: F401 - a fixture

DENSE = torch.zeros(100, 2)  # so many choices that every expert is fetched ahead


def misreads(device, order, transit):
    """Passes go up and down the layers, and some are cut short. Returns how often work found the wrong expert."""
    chance, budget, wrong, asked = random.Random(0), layers_with(20, pinned=True), [], 0
    budget.transit = transit * EACH

    def work(number, chosen, wave):
        expected = [[1000 * number + chosen[pair]] * 2 for pair in wave.pairs.tolist()]
        found = wave.stacks["w"][wave.slots[:, 0]].tolist()
        wrong.extend(x != right for x, right in zip(found, expected, strict=True))

    def layer_runs(number, direction):
        nonlocal asked
        call = _Call(layer := budget.layers[number], None, trains=True)
        chosen = chance.sample(range(EXPERTS), chance.randint(1, EXPERTS))
        chosen += chosen[:2] * 30  # enough to win slots
        asked, rows = asked + len(chosen), np.bincount(chosen, minlength=EXPERTS)
        call.fetch_ahead(None, DENSE)
        for wave in call.waves(OwnPairs.of(np.array([chosen]), EXPERTS), rows, call.cold_by_rows(rows), with_hot=True):
            device.current.put(partial(work, number, chosen, wave))
        budget.hot_set.count(layer, rows, 40)
        call.fetch_for_neighbour(direction, None, DENSE)
        run_copies(budget, order, chance)

    for _ in range(8):
        budget.forget_waves()
        budget.hot_set.before_pass()
        for number in range(3):
            layer_runs(number, 1)
        budget.hot_set.after_pass()
        for number in range(2, chance.randrange(-1, 2), -1):
            layer_runs(number, -1)
    device.finish()
    assert len(wrong) == asked
    return sum(wrong), budget


@pytest.mark.parametrize("transit", [4, 80])
@pytest.mark.parametrize("order", ORDERS)
def test_work_reads_the_experts_it_asked_for(simulated, order, transit):
    wrong, budget = misreads(simulated, order, transit)
    assert not wrong
    assert_intact(budget)


def test_the_simulation_notices_a_missing_wait(simulated, monkeypatch):
    monkeypatch.setattr(Link, "wait_for", lambda link, event: None)
    assert misreads(simulated, "late", 80)[0] > 0


def test_the_next_layers_experts_arrive_before_this_layers_work_has_run(simulated):
    budget, done = layers_with(0, pinned=True), []
    budget.transit = 4 * EXPERTS * EACH
    (call := _Call(budget.layers[0], None, trains=True)).fetch_ahead(None, DENSE)
    for _ in call.waves(OwnPairs.of(np.arange(EXPERTS)[None], EXPERTS), np.ones(EXPERTS), [], with_hot=True):
        simulated.current.put(lambda: done.append("work"))
    call.fetch_for_neighbour(1, None, DENSE)
    ((experts, buffer, arrival),) = budget.waves_of(budget.layers[1])
    arrival.synchronize()
    assert buffer.stacks["w"][:, 0].tolist() == [1000 + expert for expert in experts]
    assert not done


def test_experts_that_may_have_changed_are_fetched_again(simulated):
    budget = layers_with(0, pinned=True)
    _Call(budget.layers[0], None, trains=True).fetch_ahead(None, DENSE)
    assert budget.waves_of(budget.layers[0])
    budget.layers[0].writable_entries()
    assert not budget.waves_of(budget.layers[0])


@pytest.mark.parametrize(("tokens", "to_host"), [(8192, True), (60_000, False)])
def test_tokens_that_outweigh_the_cold_experts_stay_on_the_device(simulated, tokens, to_host):
    products = SimpleNamespace(on_host=lambda _: "the host's kernel")
    x = torch.empty(tokens, 3584, dtype=torch.bfloat16, device="meta")
    assert (_Call(layers_with(0, pinned=True).layers[0], products).host_for(x) is not None) == to_host
