"""The report on the CPU, and the advice on broken installations. `tests/ascend` has the report on stand-in NPUs."""

import json
import os
import resource
import subprocess
import sys
from importlib.metadata import version
from types import SimpleNamespace

import pytest
import torch

from kimi_hf.cli.main import main
from kimi_hf.demo.pictures import MODEL_FOLDER
from kimi_hf.ops import ascend_host
from kimi_hf.ops.ascend_host import installation_problems, speed_problems
from kimi_hf.ops.self_check.cases import CASES
from tests.ascend.small_cases import SMALL_CASES
from tests.support import INFERENCE_KERNELS

SOUND = {"torch": "2.13.0+cpu", "torch-npu": "2.13.0.post1", "cuda": False, "cann": "9.0.0", "sourced": True}
SOUND |= {"triton-ascend": "3.2.1", "modules": ["pybind11"], "programs": ["g++"], "locked": resource.RLIM_INFINITY}
FEW_EXPERTS = {"lengths": [1, 2], "experts": 2, "top_k": 1}


@pytest.fixture
def small(monkeypatch):
    for name, cases in SMALL_CASES.items():
        monkeypatch.setitem(CASES, name, cases)


@pytest.fixture
def ascend(monkeypatch, tmp_path):
    """Makes this host look like a sound Ascend host, but for `changes`."""

    def pretend(**changes):
        host = SOUND | changes
        monkeypatch.setattr(ascend_host, "_DEVICE_FILE", tmp_path)
        monkeypatch.setattr(ascend_host, "package_version", host.get)
        monkeypatch.setattr(ascend_host, "_torch_is_for_cuda", lambda: host["cuda"])
        monkeypatch.setattr(ascend_host, "_cann", lambda: host["cann"])
        monkeypatch.setattr(ascend_host, "_has_module", host["modules"].__contains__)
        monkeypatch.setattr(ascend_host, "shutil", SimpleNamespace(which=host["programs"].__contains__))
        monkeypatch.setattr(resource, "getrlimit", lambda _: (host["locked"],) * 2)
        monkeypatch.setenv("CC", host.get("CC", ""))
        monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path) if host["sourced"] else "")

    return pretend


def test_the_references_pass_in_bfloat16_at_k3s_widths(capsys, monkeypatch):
    for name, cases in CASES.items():
        monkeypatch.setitem(CASES, name, [cases[0] | {key: x for key, x in FEW_EXPERTS.items() if key in cases[0]}])
    monkeypatch.setattr("kimi_hf.ops.self_check.compare._TIMED_RUNS", 1)
    assert main(["doctor", "--json", "--device", "cpu"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["ok"], report["build"], report["versions"]["torch"]) == (True, None, version("torch"))
    assert list(dict.fromkeys(label.split()[0] for label in report["operators"])) == list(CASES)
    assert report["host kernel"].split()[0] in ("avx512", "avx2", "neon")
    (verdict,) = report["operators"]["glu"]["backends"]
    assert (verdict["backend"], verdict["status"]) == ("torch", "passed")
    assert verdict["error"] > 0 < verdict["seconds"]["decoding"]


def test_the_table_has_a_line_for_each_operator_and_problems_fail(small, ascend, capsys):
    ascend(sourced=False)
    assert main(["doctor", "--device", "cpu"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert {line.split()[0] for line in lines if line.endswith("passed, in use")} == set(CASES)
    assert any(line.startswith("Problem: CANN is missing") for line in lines)


def test_a_models_own_operators_are_checked_and_the_report_is_written(tmp_path, capsys):
    assert main(["doctor", str(MODEL_FOLDER), "--device", "cpu", "--report", str(tmp_path / "报告.json")]) == 0
    report = json.loads((tmp_path / "报告.json").read_text())
    assert {label.split()[0] for label in report["operators"]} == INFERENCE_KERNELS | {"attention"}
    assert list(report["operators"]["route"]["backends"][0]["seconds"]) == ["decoding", "prompts"]


def test_torch_npu_with_no_npu_is_a_problem(small, ascend, capsys, monkeypatch):
    ascend()
    monkeypatch.setattr("kimi_hf.cli.doctor.package_version", SOUND.get)
    monkeypatch.delattr(torch, "npu", raising=False)
    assert main(["doctor", "--device", "cpu"]) == 1
    assert "npu-smi info" in capsys.readouterr().out


@pytest.mark.parametrize("device", ["cuda:99", "npu:99", "nonsense"])
def test_a_missing_device_is_an_error_of_one_line(device, capsys):
    assert main(["doctor", "--device", device]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert device in line


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({"sourced": False}, "set_env.sh"),
        ({"cann": "not known"}, "set_env.sh"),
        ({"torch-npu": None}, "pip install 'torch-npu==2.13.0.*'"),
        ({"torch-npu": "2.12.0rc1"}, "torch_npu 2.12.0 does not match torch 2.13.0"),
        ({"cuda": True}, "torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu"),
        ({"triton-ascend": None}, "triton-ascend is missing. Install triton-ascend 3.2.1"),
        ({"triton-ascend": "3.2.0"}, "3.2.0 is made for CANN 8.5, not 9.0. Install triton-ascend 3.2.1"),
        ({"cann": "9.2.1"}, "Install triton-ascend 3.6.0"),
        ({"modules": []}, "pip install pybind11"),
        ({"programs": ["gcc"]}, "Install g++"),
        ({"CC": "clang"}, "CC=clang, which is not found"),
        ({"locked": 64 << 10}, "Only 64 KiB of memory may be locked"),
    ],
)
def test_each_fault_gets_its_remedy(changes, advice, ascend):
    ascend()
    assert installation_problems() + speed_problems() == []
    ascend(**changes)
    (problem,) = installation_problems() + speed_problems()
    assert advice in problem


@pytest.mark.parametrize("cann", ["9.2.1", "9.3.0", "9.4.0"])
def test_the_newest_triton_suits_the_newest_canns(cann, ascend):
    ascend(cann=cann, **{"triton-ascend": "3.6.0.post4"})
    assert installation_problems() + speed_problems() == []


def test_a_torch_npu_that_keeps_torch_from_loading_gets_one_line_of_advice(tmp_path):
    (info := tmp_path / "torch_npu-2.1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: torch_npu\nVersion: 2.1.0\n")
    (info / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:_autoload\n")
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so: cannot open shared object file')")
    (tmp_path / "kimi-hf").write_text(f"import runpy; runpy.run_path({ascend_host.__file__!r})['import_torch']()")
    environment = os.environ | {"ASCEND_HOME_PATH": "", "TORCH_DEVICE_BACKEND_AUTOLOAD": "1"}
    process = subprocess.run([sys.executable, tmp_path / "kimi-hf"], env=environment, capture_output=True, text=True)
    assert process.returncode == 1
    (line,) = process.stderr.splitlines()
    assert line.startswith("kimi-hf: torch does not load.")
    assert "torch_npu 2.1.0 does not match" in line
    assert "CANN is missing" in line
