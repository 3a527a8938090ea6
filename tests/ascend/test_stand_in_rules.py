"""Each rule that the stand-in NPUs enforce can fail, and a capture that fails leaves the device usable."""

import ctypes
import tempfile
import warnings
from contextlib import contextmanager, suppress
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from kimi_hf.experts.runtimes import runtime_of
from kimi_hf.experts.store import HostBlock
from kimi_hf.ops import graph_cuts
from kimi_hf.ops.kernel_loader import require_build
from tests.ascend import stand_in_graphs
from tests.ascend.stand_in import run_on_stand_ins
from tests.experts.test_routes_on_npus import quick_kernels
from tests.support import random_ids, tiny_model

pytestmark = pytest.mark.slow


@contextmanager
def captured(device):
    with graph_cuts.capturing(device, torch.npu.Stream(device), torch.npu.graph_pool_handle()) as graph:
        torch.ones(1, device=device)
        yield graph


def reads(device, broken, how="not mapped"):
    block, like = HostBlock(1 << 16), torch.empty(1, 16, dtype=torch.int32, device="meta")
    block.pin(device)
    wrong = {"not mapped": block.memory.data_ptr(), "past the end": block.device_address + (1 << 16) - 32}
    require_build().gather_entries(torch.tensor([wrong[how] if broken else block.device_address]).to(device), like)


def maps(device, broken):
    block = HostBlock(2 << 16)
    runtime_of(device).pin(address := block.memory.data_ptr() + 4096 * broken, 1 << 16)
    runtime_of(device).unpin(address)


def copies(device, broken):
    host = torch.zeros(4, pin_memory=not broken)
    with captured(device):
        host.copy_(torch.ones(4, device=device), non_blocking=True)


def calls_back(device, broken):
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(print) if broken else ctypes.CDLL(None).free
    with captured(device):
        runtime_of(device).call_on_stream(ctypes.cast(function, ctypes.c_void_p).value, 0)


def holds_graphs(device, broken):
    held = []
    for _ in range(stand_in_graphs.MOST_GRAPHS + broken):
        with captured(device) as graph:
            held.append(graph)


def communicates(device, broken):
    x, group = torch.ones(4, device=device), dist.group.WORLD
    with captured(device):
        group.broadcast(x, 0) if broken else group.allreduce([x])


def forks(device, broken):
    side = torch.npu.Stream(device)
    with captured(device):
        side.wait_stream(main := torch.npu.current_stream(device))
        if not broken:
            main.wait_stream(side)


RULES = {
    "only mapped memory is read": (reads, "neither on a device nor mapped"),
    "only within its mapping": (lambda *x: reads(*x, "past the end"), "neither on a device nor mapped"),
    "mapped memory is aligned": (maps, "aclrtHostRegisterV2 failed"),
    "a copy needs pinned memory": (copies, "during a capture"),
    "no Python callback": (calls_back, "aclrtLaunchHostFunc failed"),
    "graphs are limited": (holds_graphs, "streams are used up"),
    "no broadcast": (communicates, "c10d::broadcast_"),
    "streams are joined": (forks, "not joined"),
}


def outcome(function, *arguments):
    try:
        function(*arguments)
    except Exception as error:
        return str(error)


def usable(device):
    return outcome(torch.npu.empty_cache), outcome(torch.multinomial, torch.ones(2, device=device), 1)


def sampled(model, **options):
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        tokens = model.generate(random_ids(1, 2).to(model.device), max_new_tokens=4, do_sample=True, **options)
    return tokens.tolist(), [str(x.message) for x in caught if x.category is RuntimeWarning]


def failed_captures(device):
    """The first cannot begin. In the second, a module does what a capture refuses."""
    found = {}
    for name in ("at its beginning", "at its end"):
        model = tiny_model(num_hidden_layers=1, kda={"kda_layers": [1], "full_attn_layers": []}).to(device)
        mlp = model.get_decoder().layers[0].mlp
        if name == "at its end":
            mlp.forward = lambda x, forward=mlp.forward, **rest: torch.npu.synchronize() or forward(x, **rest)
        with patch.object(stand_in_graphs, "MOST_GRAPHS", 0 if name == "at its beginning" else 9):
            found[name] = sampled(model, capture=False), sampled(model), usable(device)
    return found


def scenario():
    quick_kernels()
    torch.npu.set_device(device := torch.device("npu:1"))
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("gloo", f"file://{folder}/store", rank=0, world_size=1)
        with patch.object(stand_in_graphs, "MOST_GRAPHS", 5):
            found = {
                x: (outcome(run, device, False), outcome(run, device, True), usable(device))
                for x, (run, _) in RULES.items()
            }
        dist.destroy_process_group()
    found |= failed_captures(device)
    with patch.object(graph_cuts, "_abandon", lambda *_: None), suppress(RuntimeError):
        forks(device, broken=True)
    return found | {"left alone": usable(device)}


@pytest.fixture(scope="module")
def found():
    return run_on_stand_ins(scenario, kernels=True)


@pytest.mark.parametrize("rule", RULES)
def test_a_rule_fails_only_when_it_is_broken_and_the_device_stays_usable(found, rule):
    kept, broken, afterwards = found[rule]
    assert kept is None
    assert RULES[rule][1] in broken
    assert afterwards == (None, None)


@pytest.mark.parametrize("when", ["at its beginning", "at its end"])
def test_after_a_failed_capture_sampling_goes_on_eagerly(found, when):
    (expected, _), (tokens, (warning,)), afterwards = found[when]
    assert tokens == expected
    assert warning.startswith("Decoding goes on without captured graphs")
    assert afterwards == (None, None)


def test_a_failed_capture_that_is_left_alone_breaks_the_device_as_in_torch_npu(found):
    emptying, sampling = found["left alone"]
    assert "captures_underway" in emptying
    assert "outside graph capture" in sampling
