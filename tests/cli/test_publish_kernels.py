import os
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants

from kimi_hf.cli.main import main
from kimi_hf.ops import kernel_loader
from kimi_hf.ops.kernel_loader import own_kernel_repo, require_build
from tests.ascend.stand_in import run_on_stand_ins
from tests.cli.mock_hub import REPO, running_hub
from tests.support import OUTPUT_TOLERANCE, ROOT, error


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Every request, from this process and from those that it starts, goes to the mock."""
    with running_hub() as hub:
        settings = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_TOKEN": "hf_mock", "HF_HUB_OFFLINE": "0"}
        for name, value in (settings | {"KERNELS_CACHE": str(tmp_path), "NO_PROXY": "127.0.0.1"}).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield hub


def built_files():
    root = own_kernel_repo()
    paths = (path for path in root.glob("build/*/**/*.*") if path.suffix != ".pyc")
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}


def test_a_dry_run_lists_the_files_and_sends_nothing(hub, capsys):
    assert main(["publish-kernels", REPO, "--dry-run"]) == 0
    heading, *files = capsys.readouterr().out.splitlines()
    assert f"branch v3 of the kernel repo {REPO}" in heading
    assert files == sorted(built_files())
    assert hub.requests == []


def test_publishing_again_replaces_our_builds_and_leaves_the_rest(hub, capsys):
    assert main(["publish-kernels", REPO]) == 0
    assert f"KIMI_HF_KERNELS={REPO}@v3" in capsys.readouterr().out
    card = {"README.md": (ROOT / "hub_kernels" / "CARD.md").read_bytes()}
    assert hub.branches == {"main": card, "v3": card | built_files()}
    theirs = {"README.md": b"theirs", "build/torch-rocm/__init__.py": b"theirs"}
    hub.branches["v3"] |= theirs | {"build/torch-cann/stale.py": b"", "build/torch-cann/cann/vendor.py": b"old"}
    assert main(["publish-kernels", REPO]) == 0
    assert hub.branches["v3"] == built_files() | theirs


@pytest.mark.parametrize(
    ("repo", "message"), [("name", "OWNER/NAME"), ("a/b c", "Repo id"), ("other/repo", "Cannot publish to other/repo")]
)
def test_errors_are_one_line(repo, message, hub, capsys):
    assert main(["publish-kernels", repo]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_an_account_without_access_is_told_where_to_ask(hub, capsys):
    hub.refusal = 403
    assert main(["publish-kernels", "other/repo"]) == 1
    assert '"Request Kernels Creation"' in capsys.readouterr().err


def test_a_missing_build_is_refused(hub, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(kernel_loader, "_own_repo", tmp_path)
    assert main(["publish-kernels", REPO]) == 1
    assert "hub_kernels/build.py" in capsys.readouterr().err
    assert hub.requests == []


def load_and_run():
    assert os.environ["HF_ENDPOINT"] == constants.ENDPOINT
    build = require_build()
    x = torch.arange(8.0, device="npu:1").view(2, 4)
    return Path(build.__file__), build.rms_norm(x, torch.ones_like(x[0]), 1e-5).cpu()


def test_published_kernels_load_by_name_and_again_offline(hub, tmp_path):
    assert main(["publish-kernels", REPO]) == 0
    expected = torch.nn.functional.rms_norm(torch.arange(8.0).view(2, 4), (4,), eps=1e-5)
    for offline in (False, True):
        hub.requests.clear()
        environment = {"KIMI_HF_KERNELS": f"{REPO}@v3", "HF_HUB_OFFLINE": str(int(offline))}
        file, out = run_on_stand_ins(load_and_run, environment=environment, kernels=True)
        assert file.is_relative_to(tmp_path)
        assert file.parent.name == "torch-cann"
        assert error(out, expected) < OUTPUT_TOLERANCE
        assert (hub.requests == []) == offline
