"""KDA's backward pass on fla's own kernels."""

import inspect
import sys

import pytest
import torch

from kimi_hf.ops import fla_backend
from kimi_hf.ops.dispatch import TORCH_ONLY
from kimi_hf.ops.kernel_loader import require_build
from kimi_hf.ops.self_check.cases import CASES
from kimi_hf.ops.self_check.choice import kernels_for, needs_proof, proven_kernel
from kimi_hf.ops.self_check.compare import TOLERANCES, check, widened
from kimi_hf.ops.self_check.samples import Samples
from kimi_hf.upstream import fla_tiles
from tests.support import error

pytestmark = pytest.mark.skipif(not fla_backend.fla_installed(), reason="needs fla-core")

NAME = "kda_prefill_backward"
REFERENCE = inspect.unwrap(getattr(TORCH_ONLY, NAME))


class LoopIndex(int):
    """Compiled, a loop's index is a tensor, which fla casts."""

    def to(self, dtype):
        return self


@pytest.fixture
def interpreted_fla(device, monkeypatch):
    if device == "cuda":
        pytest.skip("a GPU compiles fla")
    monkeypatch.setenv("FLA_CACHE_RESULTS", "0")
    monkeypatch.setattr("triton.runtime.autotuner.Autotuner._bench", lambda *args, **kwargs: [0, 0, 0])
    builder = pytest.importorskip("triton.runtime.interpreter").InterpreterBuilder
    load = builder.create_masked_load

    def load_with_any_mask(self, pointers, mask, *rest):  # interpreted, `mask & True` is an integer
        mask.data = mask.data.astype(bool)
        return load(self, pointers, mask, *rest)

    monkeypatch.setattr(builder, "create_masked_load", load_with_any_mask)
    pytest.importorskip("fla.ops.kda")
    for name, module in list(sys.modules.items()):
        if name.startswith("fla.ops."):
            monkeypatch.setattr(module, "range", lambda *bounds: map(LoopIndex, range(*bounds)), raising=False)
    monkeypatch.setattr("kimi_hf.ops.self_check.compare._best_time", lambda *_: 1.0)


def verdict(dtype):
    return check(REFERENCE, kernels_for(NAME, require_build()), torch.device("cpu"), dtype)[0]


@pytest.mark.filterwarnings("ignore:Triton is not supported")
def test_it_passes_the_self_check_in_the_interpreter(interpreted_fla, monkeypatch):
    cases = [{"lengths": [2, 17]}, {"lengths": [5], "lower_bound": None, "resumed": False}]
    monkeypatch.setitem(CASES, NAME, [case | {"heads": 3, "dim": 16} for case in cases])
    found = verdict(torch.float16)
    assert (found.backend, found.status, found.reason) == ("fla", "passed", None)
    assert found.error > 0


def test_float32_and_empty_documents_are_left_to_torch(device, monkeypatch):
    for dtype, lengths in ((torch.float32, [2]), (torch.float16, [2, 0])):
        monkeypatch.setitem(CASES, NAME, [{"lengths": lengths, "heads": 1, "dim": 16}] * 2)
        assert verdict(dtype).status == "declined"


def test_it_is_checked_on_a_gpu_too():
    assert [needs_proof(name, torch.device("cuda")) for name in (NAME, "kda_prefill")] == [True, False]


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:.*switched off")
def test_it_is_chosen_on_a_gpu(monkeypatch, tmp_path):
    monkeypatch.setenv("KIMI_HF_CACHE", str(tmp_path))
    assert proven_kernel(REFERENCE, require_build(), torch.device("cuda", 0), torch.bfloat16, {}, "prompts")


@pytest.mark.gpu
def test_the_kernels_that_it_takes_for_long_inputs():
    torch.manual_seed(0)
    arguments = Samples("cuda", torch.bfloat16).kda_prefill_backward(lengths=[1400, 700], resumed=False)
    exact = REFERENCE(*(widened(x) if torch.is_tensor(x) else x for x in arguments))
    for found, expected in zip(fla_backend.kda_prefill_backward(*arguments), exact, strict=True):
        assert error(found, expected) < TOLERANCES[torch.bfloat16]


@pytest.mark.filterwarnings("ignore:Triton is not supported")
def test_on_hopper_each_kernel_has_one_setting_to_try(device):
    pytest.importorskip("fla.ops.kda")
    fla_tiles.fix_tiles()
    modules = [module for name, module in sys.modules.items() if name.startswith(fla_tiles._TUNED_MODULES)]
    for name, tiles in fla_tiles._HOPPER_TILES.items():
        tuner = next(vars(module)[name] for module in modules if name in vars(module))
        tuner = tuner if hasattr(tuner, "configs") else tuner.fn
        arguments = {"K": 128, "V": 128, "H": 96, "HV": 96, "BT": 64, "q": torch.ones(1).half()}
        (config,) = tuner.early_config_prune(tuner.configs, arguments)
        assert len(tuner.configs) > 1
        assert tiles.keys() <= config.all_kwargs().keys()
