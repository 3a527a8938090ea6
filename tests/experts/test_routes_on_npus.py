"""Cold experts on the stand-in NPUs: each route within a graph, its faults, and the copies of prompts and training."""

import inspect
import random
import resource
import sys
import warnings
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import kimi_hf
from kimi_hf.experts import route_checks
from kimi_hf.experts.host_products import Rates
from kimi_hf.ops.dispatch import TORCH_ONLY, WITH_KERNELS
from kimi_hf.ops.kernel_loader import require_build
from kimi_hf.ops.self_check.cases import CASES
from tests.ascend import stand_in_acl
from tests.ascend.small_cases import SMALL_CASES
from tests.ascend.stand_in import as_kernel, run_on_stand_ins
from tests.ascend.stand_in_graphs import capturing, counts
from tests.experts.routes import (
    Case,
    assert_took_route,
    favour_cold_experts,
    logits_of,
    model_for,
    steered,
    take_route,
    write_checkpoints,
)
from tests.parallel.scenarios import offloaded
from tests.support import OUTPUT_TOLERANCE, error, random_ids

pytestmark = pytest.mark.slow

# Each device's abilities are checked once, so each keeps its own.
LACKS = {"npu:0": (), "npu:1": ("callbacks",), "npu:2": ("pinning",), "npu:3": ("pinning", "callbacks")}
ROUTES = {
    "in place": (Case("in place", False, tokens=4), "npu:1"),
    "gathered": (Case("gathered", False, tokens=4), "npu:1"),
    "callback": (Case(None, True, tokens=4), "npu:2"),
    "callback from files": (Case(None, True, place="disk", tokens=4), "npu:0"),
    "both": (Case("gathered", True, tokens=4), "npu:0"),
    "neither": (Case(None, False, tokens=4), "npu:3"),
    "adapters, gathered": (Case("gathered", False, adapted=True, tokens=4), "npu:0"),
    "adapters, cut": (Case(None, False, adapted=True, tokens=4), "npu:2"),  # a callback cannot take them
    "draft, both": (Case("gathered", True, draft=True, tokens=4), "npu:0"),
    "draft, neither": (Case(None, False, draft=True, tokens=4), "npu:3"),
}
CALLBACK = Case(None, True)


def quick_kernels():
    """Only the kernels that take addresses are interpreted. Others are needed where a reference would cut a graph."""
    build = require_build()
    build.__all__, build.vendor.__all__, build.vendor.fallbacks = (
        ["mxfp4_experts", "packed_linear", "grouped_linear"],
        [],
        {},
    )
    for name in build.__all__:
        setattr(build, name, as_kernel(inspect.unwrap(getattr(TORCH_ONLY, name))))
        CASES[name] = SMALL_CASES[name][:1] * 2


def on(device):
    stand_in_acl.lacks = set(LACKS[device])
    return device


def counted_route(folder, case, device):
    before = Counter(counts)
    found = take_route(folder, case, on(device))
    return found | {"counts": Counter(counts) - before}


def interrupted(call, stop):
    """Raises KeyboardInterrupt as a function of ours starts, if `stop` holds for the callers and names so far.

    Gives how many have started, or None if it was interrupted.
    """
    source, started = str(Path(kimi_hf.__file__).parent), []

    def profile(frame, event, _):
        file = frame.f_code.co_filename
        if event == "call" and file.startswith(source) and "kernel_repo" not in file:
            started.append((frame.f_back.f_code.co_name, frame.f_code.co_name))
            if stop(started):
                raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        call()
    except KeyboardInterrupt:
        return None
    finally:
        sys.setprofile(None)
    return len(started)


def after_interrupts(folder):
    """Gives the reply that follows each. Some stop a call that has to capture its steps `afresh`."""
    chance, replies = random.Random(0), []
    with steered(CALLBACK), warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        model = model_for(folder, CALLBACK, on("npu:0"))

        def reply(afresh, stop=lambda _: False):
            favour_cold_experts(model)
            if afresh and (runner := model.get_decoder()._runner):
                runner.forget()
            return interrupted(lambda: logits_of(model, 3), stop)

        calls = {afresh: reply(afresh) for afresh in (True, True, False)}
        numbers = [(afresh, chance.randrange(calls[afresh] * 9 // 10)) for afresh in [True] * 2 + [False] * 8]
        points = [(afresh, lambda started, at=at: len(started) == at) for afresh, at in numbers]
        # In the first graph of a pool, and as the last step's cache is given back.
        points += [(True, lambda started: started[-1] == ("start", "call_on_stream") and capturing())]
        points += [(False, lambda started: started[-1] == ("decoding", "_release") and len(started) > calls[False] / 2)]
        for point in points:
            stopped, before = reply(*point) is None, counts["replays"]
            replies.append((stopped, logits_of(model, 3), counts["replays"] - before))
    return replies


def failing_host(folder):
    """For each way of decoding, the error of a reply whose callbacks find no memory, and the next reply."""
    found, limits = {}, resource.getrlimit(resource.RLIMIT_AS)
    with steered(CALLBACK):
        model = model_for(folder, CALLBACK, on("npu:2"))
        logits_of(model, 3)
        calls = [route.job._job._call for module in offloaded(model) for route in module.hot.routes.values()]
        ways = {"earlier step": (4, {}), "last step": (1, {}), "sampling": (4, {"do_sample": True})}
        hot_set = offloaded(model)[0].hot.budget.hot_set
        resource.setrlimit(resource.RLIMIT_AS, (8 << 30, limits[1]))
        for name, (tokens, options) in ways.items():
            inner = calls[0].inner
            hot_set.rehearsing = (
                name != "earlier step"
            )  # no pass then sees the fault, as when a device is behind Python
            logits_of(model, 1)
            for call in calls:
                call.inner = 1 << 30  # so that its scratch memory would take 12 GiB for each pair
            with pytest.raises(MemoryError) as caught:
                logits_of(model, tokens, **options)
            for call in calls:
                call.inner = inner
            found[name] = str(caught.value), logits_of(model, 4)
    resource.setrlimit(resource.RLIMIT_AS, limits)
    return found


class Uploads(TorchDispatchMode):
    """Counts the copies of experts' bytes to a device, by the kind of memory that they come from."""

    def __init__(self):
        super().__init__()
        self.sources = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.name() == "aten::copy_" and args[1].is_cpu and not args[0].is_cpu and args[1].dtype == torch.uint8:
            mapped = stand_in_acl.is_registered(args[1].data_ptr(), args[1].data_ptr())
            self.sources["their buffers" if mapped else "staging" if args[1].is_pinned() else "pageable"] += 1
        return operator(*args, **(kwargs or {}))


def uploads(folder, device, trains):
    """A short training step has too few rows for each expert to fetch ahead."""
    with warnings.catch_warnings(record=True) as caught, patch.object(Rates, "for_host", lambda *_: 0):
        warnings.simplefilter("always", RuntimeWarning)
        with steered(CALLBACK):
            model = model_for(folder, CALLBACK, on(device))
        ids = random_ids(1, 5 if trains else 80).to(device)
        with steered(CALLBACK), torch.set_grad_enabled(trains), Uploads() as seen:
            out = model(ids, labels=ids, use_cache=False)
            if trains:
                out.loss.backward()
    return set(seen.sources), out.logits.detach().cpu(), sum("pageable" in str(x.message) for x in caught)


def moved_apart(folder):
    """Layers that were loaded together go to two devices, as `dispatch_model` moves them."""
    with steered(case := Case("gathered", False)), warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        model, x = model_for(folder, case, "cpu"), torch.randn(1, 3, 96)
        blocks = [layer.block_sparse_moe for layer in model.get_decoder().layers[1:]]
        with torch.no_grad():
            expected, before = [block(x) for block in blocks], counts["loads from the host"]
            found = []
            for block, device in zip(blocks, (on("npu:0"), "npu:1"), strict=True):
                block.to(device).experts.hot.budget.size = 0
            for block, device in zip(blocks, ("npu:0", "npu:1"), strict=True):
                block.experts.hot.budget.transit = 1 << 20
                found.append(block(x.to(device)).cpu())
    return torch.cat(found), torch.cat(expected), counts["loads from the host"] - before


def wrong_gather():
    build = require_build()
    wrong = patch.object(build, "gather_entries", lambda addresses, like: like[[0, 1, 2, 0]].to(addresses.device))
    with wrong, pytest.warns(RuntimeWarning) as caught:
        kernel = route_checks.gathering_kernel.__wrapped__(torch.device(on("npu:0")))
    return kernel, [str(x.message) for x in caught]


def scenario(folder):
    quick_kernels()
    # This one comes first, so that the operator which it is compared with has had no check of its own yet.
    experts = offloaded(model_for(folder, CALLBACK, "cpu"))[0]
    found = {
        "first check": route_checks._multiplies_in_place(
            WITH_KERNELS.mxfp4_experts, experts.spec, torch.uint8, torch.device("npu:1"), torch.float32
        )
    }
    found |= {name: counted_route(folder, *route) for name, route in ROUTES.items()}
    found |= {
        (device, trains): uploads(folder, device, trains) for device in ("npu:0", "npu:2") for trains in (False, True)
    }
    found |= {"interrupts": after_interrupts(folder)}
    return found | {"moved": moved_apart(folder), "wrong": wrong_gather(), "faults": failing_host(folder)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoints(tmp_path_factory.mktemp("routes"))


@pytest.fixture(scope="module")
def found(folder):
    return run_on_stand_ins(scenario, folder, kernels=True)


@pytest.fixture(scope="module")
def resident(folder):
    return model_for(folder, CALLBACK, "cpu", resident=True)


@pytest.mark.parametrize("name", ROUTES)
def test_a_captured_step_takes_its_route_while_experts_are_swapped(found, folder, name):
    case, seen = ROUTES[name][0], found[name]["counts"]
    assert_took_route(found[name], case, folder)
    assert (seen["loads from the host"] > 50) == bool(case.link)  # the self-check makes fewer
    assert (seen["callbacks"] > 10) == case.callback


def test_each_missing_ability_gives_one_warning(found):
    texts = [text for name, route in ROUTES.items() if route[1] == "npu:3" for text in found[name]["warnings"]]
    assert [text.split(",")[0] for text in texts] == [
        "The npu device cannot read host memory",
        "The npu device cannot call the host from a graph",
    ]
    assert found["both"]["warnings"] == []


def test_the_self_check_refuses_a_kernel_that_reads_wrongly(found):
    kernel, (warning,) = found["wrong"]
    assert kernel is None
    assert warning.endswith("the result is wrong")


def test_a_route_can_be_checked_before_any_operator(found):
    assert found["first check"]


def test_after_an_interrupt_the_model_answers_rightly_and_on_graphs(found, resident):
    expected = logits_of(resident, 3)
    for stopped, logits, replays in found["interrupts"]:
        assert stopped
        assert error(logits, expected) < OUTPUT_TOLERANCE
        assert replays >= 3


@pytest.mark.parametrize("way", ["last step", "earlier step", "sampling"])
def test_a_callback_that_fails_gives_one_error_and_the_next_reply_is_right(found, resident, way):
    message, logits = found["faults"][way]
    assert message.startswith("The host had no memory left for its experts")
    assert 'expert_offload="disk"' in message
    assert error(logits, logits_of(resident, 4)) < OUTPUT_TOLERANCE


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(("device", "source", "warned"), [("npu:0", "their buffers", 0), ("npu:2", "staging", 1)])
def test_prompts_and_training_copy_from_pinned_memory_or_are_staged(found, resident, trains, device, source, warned):
    sources, logits, caught = found[device, trains]
    assert (sources, caught) == ({source}, warned)
    assert error(logits, resident(random_ids(1, 5 if trains else 80)).logits) < OUTPUT_TOLERANCE


def test_layers_that_move_to_two_devices_are_mapped_for_each(found):
    actual, expected, loads = found["moved"]
    assert error(actual, expected) < OUTPUT_TOLERANCE
    assert loads
