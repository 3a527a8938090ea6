import shutil
import warnings

import pytest
import torch
from kernels._rust import Build
from transformers import AutoModelForCausalLM

from kimi_hf.ops import kernel_loader
from kimi_hf.ops.dispatch import TORCH_ONLY, WITH_KERNELS
from kimi_hf.ops.self_check.samples import Samples
from tests.support import GOLDEN, ROOT


@pytest.fixture(autouse=True)
def _nothing_loaded(monkeypatch):
    monkeypatch.setattr(kernel_loader, "_builds", {})


def test_kernels_reads_the_build_settings_as_current(capfd):
    assert len(Build.open(ROOT / "hub_kernels").general.backends) == 3
    assert capfd.readouterr().err == ""


def load(**options):
    return AutoModelForCausalLM.from_pretrained(GOLDEN / "k3-options", **options)


def run_twice(device):
    """The warnings that an operator gives."""
    arguments = Samples(device, torch.float32).rms_norm(tokens=2, width=32)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            torch.testing.assert_close(WITH_KERNELS.rms_norm(*arguments), TORCH_ONLY.rms_norm(*arguments))
    return [str(warning.message) for warning in caught if "kernels" in str(warning.message)]


def test_the_shipped_build_is_the_default(device, kernels_run):
    assert not run_twice(device)
    assert kernels_run == {"rms_norm"}
    assert load(use_kernels=True).use_kernels
    assert not load(use_kernels=False).use_kernels


def test_off_is_silent_but_contradicts_use_kernels(device, kernels_run, monkeypatch):
    monkeypatch.setenv("KIMI_HF_KERNELS", "off")
    assert not run_twice(device)
    assert not kernels_run
    with pytest.raises(RuntimeError, match="switched off"):
        load(use_kernels=True)


@pytest.mark.parametrize(
    ("setting", "reason"), [("{empty}", "Cannot find a build variant"), ("org/repo", "org/repo@vN")]
)
def test_a_missing_build_is_one_warning_or_an_error(setting, reason, device, monkeypatch, tmp_path):
    monkeypatch.setenv("KIMI_HF_KERNELS", setting.format(empty=tmp_path))
    (warning,) = run_twice(device)
    assert reason in warning
    with pytest.raises(RuntimeError, match=reason):
        load(use_kernels=True)


def test_a_gpu_before_ampere_is_one_warning_or_an_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", [(8, 0), (7, 5)].__getitem__)
    monkeypatch.setattr(torch.cuda, "get_device_name", ["A100", "T4"].__getitem__)
    with pytest.warns(RuntimeWarning, match="GPU 1 is a T4"):
        assert kernel_loader.optional_build() is None
    with pytest.raises(RuntimeError, match="Ampere"):
        kernel_loader.require_build()


def test_a_changed_file_fails_the_digest(device, monkeypatch, tmp_path):
    shutil.copytree(kernel_loader.own_kernel_repo(), tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("KIMI_HF_KERNELS", str(tmp_path))
    with (tmp_path / "build" / "torch-cuda" / "common" / "routing.py").open("a") as file:
        file.write("# changed\n")
    with pytest.raises(RuntimeError, match="digest"):
        kernel_loader.require_build()


def test_kernels_of_another_version_are_refused(device, monkeypatch):
    monkeypatch.setattr(kernel_loader, "_VERSION", 4)
    with pytest.raises(RuntimeError, match="of version 3, not 4"):
        kernel_loader.require_build()


def test_the_installed_package_ignores_a_checkpoints_kernels(tmp_path, monkeypatch):
    load().save_pretrained(tmp_path)
    monkeypatch.setattr(kernel_loader, "_own_repo", tmp_path / "missing")
    AutoModelForCausalLM.from_pretrained(tmp_path, trust_remote_code=True)
    assert kernel_loader.own_kernel_repo() == tmp_path / "missing"
