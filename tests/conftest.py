import os
import runpy
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.interpreter import set_up_once_a_launch

# Triton decides at import whether it interprets. Without a GPU it is imported so, and models still use the references
# unless a test asks for the `kernels_run` fixture.
if not torch.cuda.is_available() and not hasattr(torch, "npu"):
    os.environ["TRITON_INTERPRET"] = "1"
    set_up_once_a_launch()
    del os.environ["TRITON_INTERPRET"]


def pytest_configure(config):
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:  # as in a background job. Children would inherit it.
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if hasattr(config, "workerinput"):  # the workers, and the processes that they start, share the cores
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)
    else:  # an editable install's kernels may be older than their source
        runpy.run_path(str(Path(__file__).parents[1] / "hub_kernels" / "build.py"))["build"]()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "distributed":
            item.add_marker("slow")
        # So that `-m gpu` also selects what would otherwise be interpreted.
        given = item.callspec.params if hasattr(item, "callspec") else ()
        if torch.cuda.is_available() and "device" in getattr(item, "fixturenames", ()) and "device" not in given:
            item.add_marker("gpu")
        # One worker takes a file, and makes its costly fixtures once. On a GPU, compiling costs more than those.
        if not item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.xdist_group(item.nodeid.partition("::")[0]))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("npu") and not (hasattr(torch, "npu") and torch.npu.is_available()):
        pytest.skip("needs an Ascend NPU")


@pytest.fixture(autouse=True)
def progress_bars_as_before():
    """A command that is run in this process may turn them off."""
    from transformers.utils import logging

    shown = logging.is_progress_bar_enabled()
    yield
    if shown and not logging.is_progress_bar_enabled():
        logging.enable_progress_bar()


@pytest.fixture
def device(monkeypatch):
    """Where kernels run: a GPU, or else Triton's interpreter."""
    if torch.cuda.is_available():
        return "cuda"
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    return "cpu"


@pytest.fixture
def kernels_run(device, monkeypatch):
    """The names of the kernels that have run to their end."""
    from kimi_hf.ops.kernel_loader import require_build

    build, ran = require_build(), set()

    def watched(name, kernel):
        def run(*arguments):
            result = kernel(*arguments)
            ran.add(name)
            return result

        return run

    for name in build.__all__:
        monkeypatch.setattr(build, name, watched(name, getattr(build, name)))
    return ran


@pytest.fixture
def own_module_cache(tmp_path, monkeypatch):
    """For remote code that is imported in this process. Its package would otherwise keep the first test's folder."""
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    sys.modules.pop("transformers_modules", None)
    yield
    sys.modules.pop("transformers_modules", None)


@pytest.fixture
def benchmarks_on_cpu(monkeypatch):
    """The benchmarks that have been imported run on the CPU, with a clock on which everything takes a millisecond."""
    event = SimpleNamespace(record=lambda: None, elapsed_time=lambda _: 1.0)
    counters = ("synchronize", "empty_cache", "reset_peak_memory_stats", "memory_allocated", "max_memory_allocated")
    backend = SimpleNamespace(Event=lambda **_: event, **dict.fromkeys(counters, lambda: 0))
    for name, module in list(sys.modules.items()):
        if name.startswith("benchmarks."):
            monkeypatch.setattr(module, "device", lambda: torch.device("cpu"), raising=False)
            monkeypatch.setattr(module, "backend", lambda: backend, raising=False)
