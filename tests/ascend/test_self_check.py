"""The check of back ends and the choice among them, with made-up builds on the CPU."""

import faulthandler
import json
import multiprocessing
import os
import signal
import time
from types import ModuleType, SimpleNamespace

import pytest
import torch
from torch.utils._pytree import tree_map_only

from kimi_hf.ops.dispatch import TORCH_ONLY
from kimi_hf.ops.kda import kda_step, short_conv
from kimi_hf.ops.moe import glu, route
from kimi_hf.ops.self_check import choice as backend_choice
from kimi_hf.ops.self_check import compare as self_check
from kimi_hf.ops.self_check.cases import CASES, COMMON_FORMS, PHASES, form_of, phase_of
from kimi_hf.ops.self_check.choice import proven_kernel, ranking
from kimi_hf.ops.self_check.compare import DeviceFault, Verdict, check
from kimi_hf.ops.self_check.samples import Samples
from tests.ascend.small_cases import SMALL_CASES

pytestmark = pytest.mark.filterwarnings("error")

CPU, REAL_CASES = torch.device("cpu"), dict(CASES)
GLU_CALL = (torch.ones(2, 8), torch.ones(2, 8), "situ", 4.0, 25.0)


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    """Small cases, an empty cache, and times that are declared, not measured."""
    for name, cases in SMALL_CASES.items():
        monkeypatch.setitem(CASES, name, cases)
    monkeypatch.setenv("KIMI_HF_CACHE", str(tmp_path))
    monkeypatch.setattr(torch.cpu, "get_device_name", lambda device: "Model A", raising=False)
    monkeypatch.setattr(self_check, "_best_time", declared_time)


def declared_time(kernel, arguments, device):
    seconds = getattr(kernel, "seconds", 1.0)
    return seconds(len(arguments[0])) if callable(seconds) else seconds


class Kernel:
    """Right unless `fault` raises or changes the result."""

    def __init__(self, seconds=0.1, fault=lambda out: out):
        self.seconds, self.fault, self.calls = seconds, fault, 0

    def __call__(self, *arguments):
        self.calls += 1
        return self.fault(glu(*arguments))


def raising(error, when=lambda out: True):
    def fault(out):
        if when(out):
            raise error
        return out

    return fault


def build_of(triton, torch_npu=None, name="build"):
    build = ModuleType(name)
    vars(build).update(__all__=["glu"], glu=triton)
    if torch_npu:
        build.vendor = SimpleNamespace(__all__=["glu"], glu=torch_npu)
    return build


def in_a_new_process(build, dtype=torch.float32, phase="decoding", **form):
    backend_choice._proven.clear()
    backend_choice._warn.cache_clear()
    backend_choice._device_name.cache_clear()
    return proven_kernel(glu, build, CPU, dtype, form, phase)


def wrong_last_of_63(*arguments):
    out = glu(*arguments)
    out[62:63] *= 1.05 if len(out) == 63 else 1
    return out


def reads_past_the_end(gate, *arguments):
    return glu(gate, *arguments) + 0 * gate.as_strided((1,), (1,), gate.storage_offset() + gate.numel())


def leaks_between_documents(x, weight, window, cu_seqlens):
    return short_conv(x, weight, None if window is None else window[:1], [0, len(x)])


def forgets_to_store_its_state(*arguments):
    return kda_step(*arguments[:13], arguments[13].clone(), *arguments[14:])


def ignores_the_bias(x, weight, bias, *arguments):
    return route(x, weight, 0 * bias, *arguments)


@pytest.mark.parametrize("dtype", self_check.TOLERANCES)
@pytest.mark.parametrize(
    ("reference", "kernel"),
    [
        (glu, wrong_last_of_63),
        (glu, reads_past_the_end),
        (glu, lambda *arguments: glu(*arguments)[:, :1]),
        (glu, Kernel(fault=raising(RuntimeError("ub overflow")))),
        (short_conv, leaks_between_documents),
        (kda_step, forgets_to_store_its_state),
        (route, ignores_the_bias),
    ],
)
def test_a_wrong_kernel_fails_and_a_right_one_passes(reference, kernel, dtype):
    verdicts = check(reference, {"wrong": kernel, "right": reference}, CPU, dtype)
    assert {v.backend: v.status for v in verdicts} == {"wrong": "failed", "right": "passed"}


def test_every_operator_has_cases():
    assert set(CASES) == set(vars(TORCH_ONLY))


def test_the_check_neither_sees_nor_changes_the_callers_modes():
    seen = set()

    def kernel(*arguments):
        seen.add((torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.empty(0).device))
        return glu(*arguments)

    before = torch.get_rng_state()
    with torch.autocast("cpu"), torch.device("meta"):
        assert check(glu, {"triton": kernel}, CPU, torch.float32)[0].status == "passed"
        assert torch.is_grad_enabled()
        assert torch.is_autocast_enabled("cpu")
    assert seen == {(False, False, CPU)}
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("name", "seconds", "expected"),
    [
        ("glu", (2, 1, 3), ["torch_npu", "triton", "torch"]),
        ("glu", (1, 3, 2), ["triton", "torch"]),
        ("glu", (2, 3, 1), ["torch"]),
        ("glu", (2, 3, None), ["triton", "torch_npu", "torch"]),
        ("attention", (None, 3, 1), ["torch_npu", "torch"]),
    ],
)
def test_the_fastest_that_passed_comes_first(name, seconds, expected):
    pairs = zip(("triton", "torch_npu", "torch"), seconds, strict=True)
    assert (
        ranking(name, [Verdict(b, "passed" if s else "failed", seconds={"prompts": s}) for b, s in pairs], "prompts")
        == expected
    )


def test_plain_products_come_after_every_other_back_end():
    verdicts = [Verdict(name, "passed", seconds={"prompts": at}) for at, name in enumerate(("torch", "bmm", "triton"))]
    assert ranking("mla_decode", verdicts, "prompts") == ["triton", "bmm", "torch"]


def test_decoding_and_prompts_each_get_their_fastest():
    steady, scaling = Kernel(0.1), Kernel(lambda tokens: tokens / 1000)
    for phase, fastest in (("decoding", scaling), ("prompts", steady)):
        kernel = in_a_new_process(build_of(steady, scaling), phase=phase)
        steady.calls = scaling.calls = 0
        kernel(*GLU_CALL)
        assert (fastest.calls, steady.calls + scaling.calls) == (1, 1)


@pytest.mark.parametrize("name", CASES)
def test_a_call_is_checked_in_its_own_form_and_ranked_by_its_like(name):
    samples = getattr(Samples("meta", torch.bfloat16), name)
    for form in COMMON_FORMS.get(name, [{}]):
        calls = [samples(**form | case) for case in REAL_CASES[name][:2]]
        assert [phase_of(name, call) for call in calls] == list(PHASES)
        again = samples(**form_of(name, calls[0]) | REAL_CASES[name][0])
        assert tree_map_only(torch.Tensor, described, again) == tree_map_only(torch.Tensor, described, calls[0])


def described(x):
    return x.shape, x.stride(), x.dtype


def test_a_failed_back_end_is_named_in_every_process_and_never_runs():
    wrong, right = Kernel(0.1, lambda out: out + 1), Kernel(0.2)
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="The triton back end of glu is switched off for torch.float32"):
            kernel = in_a_new_process(build_of(wrong, right))
        wrong.calls = right.calls = 0
        assert torch.equal(kernel(*GLU_CALL), glu(*GLU_CALL))
        assert (wrong.calls, right.calls) == (0, 1)


def test_a_call_beyond_one_back_ends_limits_goes_to_the_next():
    picky = Kernel(0.1, raising(NotImplementedError("two rows"), lambda out: len(out) in (2, 63)))
    other = Kernel(0.2)
    kernel = in_a_new_process(build_of(picky, other))
    picky.calls = other.calls = 0
    kernel(*GLU_CALL)
    kernel(torch.ones(4, 8), torch.ones(4, 8), *GLU_CALL[2:])
    assert (picky.calls, other.calls) == (2, 1)


def test_a_back_end_that_stops_compiling_later_is_switched_off():
    fragile = Kernel(0.1, raising(RuntimeError("ub overflow"), lambda out: len(out) == 2))
    kernel = in_a_new_process(build_of(fragile, Kernel(0.2)))
    fragile.calls = 0
    with pytest.warns(RuntimeWarning, match="triton back end of glu is switched off: RuntimeError: ub overflow"):
        assert torch.equal(kernel(*GLU_CALL), glu(*GLU_CALL))
    kernel(*GLU_CALL)
    assert fragile.calls == 1


def test_verdicts_are_kept_per_form_type_build_device_and_software(monkeypatch):
    def checks(name="build", dtype=torch.float32, **form):
        kernel = Kernel()
        assert in_a_new_process(build_of(kernel, name=name), dtype, **form)
        return kernel.calls > 0

    assert [checks(), checks(), checks(dtype=torch.bfloat16), checks("other")] == [True, False, True, True]
    assert [checks(activation=("silu", None, None)) for _ in range(2)] == [True, False]
    monkeypatch.setattr(torch.cpu, "get_device_name", lambda device: "Model B")
    assert [checks(), checks()] == [True, False]
    monkeypatch.setattr(backend_choice, "software_versions", lambda: {"CANN": "99"})
    assert [checks(), checks()] == [True, False]


def test_a_damaged_or_unwritable_cache_only_costs_a_check(tmp_path, monkeypatch):
    in_a_new_process(build_of(Kernel()))
    (file,) = tmp_path.glob("verdicts/*/*.json")
    file.write_text("[{")
    assert in_a_new_process(build_of(Kernel()))
    assert json.loads(file.read_text())[0]["status"] == "passed"
    monkeypatch.setenv("KIMI_HF_CACHE", str(file))
    assert in_a_new_process(build_of(Kernel()))


def start(kernel):
    """A process that checks `kernel`."""
    torch.set_num_threads(1)  # a fork has none of its parent's threads
    faulthandler.disable()  # pytest's would print those threads' stacks, and may crash on them
    in_a_new_process(build_of(kernel, Kernel(0.2)))


def exit_statuses(*kernels):
    processes = [multiprocessing.get_context("fork").Process(target=start, args=[kernel]) for kernel in kernels]
    for process in processes:
        process.start()
    return [process.join(60) or process.exitcode for process in processes]


forks = pytest.mark.filterwarnings("ignore:.*use of fork")


@forks
def test_one_rank_checks_for_all(tmp_path):
    noting = Kernel(0.1, lambda out: (tmp_path / f"checked by {os.getpid()}").touch() or out)
    assert exit_statuses(noting, noting, noting) == [0, 0, 0]
    assert len(list(tmp_path.glob("checked by *"))) == 1


@forks
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGBUS])
def test_a_back_end_that_kills_its_process_is_named_and_skipped(number):
    killer, other = Kernel(0.1, lambda out: (signal.raise_signal(number), out)[1]), Kernel(0.2)
    assert exit_statuses(killer) == [-number]
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="triton back end of glu is switched off .* it ended the process"):
            kernel = in_a_new_process(build_of(killer, other))
        other.calls = 0
        kernel(*GLU_CALL)
        assert (killer.calls, other.calls) == (0, 1)
    backend_choice.stored_verdicts(build_of(killer), CPU).forget_fatal()
    assert exit_statuses(killer) == [-number]


@forks
def test_a_rank_that_torchrun_stops_blames_no_back_end():
    assert exit_statuses(Kernel(0.1, lambda out: (os.kill(os.getpid(), signal.SIGTERM), time.sleep(50)))) == [-15]
    kernel = in_a_new_process(build_of(sound := Kernel(), Kernel(0.2)))
    sound.calls = 0
    kernel(*GLU_CALL)
    assert sound.calls == 1


def test_a_back_end_that_leaves_the_device_broken_is_named_and_skipped(monkeypatch):
    def breaks(out):
        monkeypatch.setattr(torch, "ones", raising(RuntimeError("the launch thread has ended")))
        raise RuntimeError("aicore exception")

    with pytest.raises(DeviceFault, match=r"triton back end of glu has left cpu unusable .*aicore exception"):
        in_a_new_process(build_of(breaker := Kernel(0.1, breaks), Kernel(0.2)))
    with pytest.warns(RuntimeWarning, match="triton back end of glu is switched off"):
        assert in_a_new_process(build_of(breaker, Kernel(0.2)))
    assert breaker.calls == 1


def test_lack_of_memory_is_no_verdict(tmp_path):
    with pytest.warns(RuntimeWarning, match="glu runs on the torch operator: cpu has no memory left"):
        assert in_a_new_process(build_of(Kernel(fault=raising(RuntimeError("NPU out of memory"))))) is None
    assert not list(tmp_path.glob("verdicts/*/*.json"))
