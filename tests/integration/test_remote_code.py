import json
import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoProcessor
from transformers.dynamic_module_utils import get_class_from_dynamic_module

import kimi_hf
from kimi_hf.checkpoint import remote_code
from kimi_hf.cli.main import main
from kimi_hf.demo.pictures import MODEL_FOLDER, draw_picture
from tests.support import GOLDEN, random_ids


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_works_without_kimi_hf(folder, tmp_path):
    """Returns the folder that it saved from there."""
    picture, saved_again = draw_picture(random.Random(11)), tmp_path / f"{folder.name} again"
    picture.image.save(tmp_path / "picture.png")
    script = Path(__file__).with_name("without_kimi_hf.py")
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules"), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, script, folder, tmp_path / "picture.png", saved_again]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert run.returncode == 0, run.stderr
    found = json.loads(run.stdout.splitlines()[-1])
    assert found["reply"]["content"] == f"A {picture.colour} {picture.shape}."
    assert Path(found["kernels"]).is_relative_to(folder)
    assert found["kernel calls"] == 9
    return saved_again


def test_a_saved_folder_works_after_a_move_and_saves_itself_again(tmp_path):
    AutoModelForCausalLM.from_pretrained(MODEL_FOLDER).save_pretrained(tmp_path / "saved")
    AutoProcessor.from_pretrained(MODEL_FOLDER).save_pretrained(tmp_path / "saved")
    moved = (tmp_path / "saved").rename(tmp_path / "搬 家")
    first, second = (
        {path: data for path, data in contents(folder).items() if path.suffix == ".py"}
        for folder in (moved, assert_works_without_kimi_hf(moved, tmp_path))
    )
    assert first == second


@pytest.fixture
def release(tmp_path):
    """The toy as Moonshot would ship it, with code of their own that must not run."""
    folder = shutil.copytree(MODEL_FOLDER, tmp_path / "release")
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = json.loads((GOLDEN / "k3-mxfp4" / "config.json").read_text())["auto_map"]
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("configuration_kimi_k3.py", "modeling_kimi_k3.py"):
        (folder / name).write_text("raise SystemExit('the code of the release ran')")
    return folder


def test_an_overlay_works_and_never_touches_the_release(release, tmp_path):
    before, overlay = contents(release), tmp_path / "overlay"
    assert main(["overlay", str(release), str(overlay)]) == 0
    assert (overlay / "model.safetensors").is_symlink()
    assert_works_without_kimi_hf(overlay, tmp_path)

    AutoModelForCausalLM.from_pretrained(overlay, dtype=torch.float32).save_pretrained(overlay)
    assert not (overlay / "model.safetensors").is_symlink()
    assert contents(release) == before


def test_overlay_refuses_to_overwrite_and_leaves_nothing_after_a_failure(release, tmp_path, capsys):
    sharded = shutil.copytree(GOLDEN / "k3-mxfp4", tmp_path / "sharded")
    assert main(["overlay", str(sharded), str(tmp_path / "whole")]) == 0
    assert len(list((tmp_path / "whole").glob("*.safetensors"))) == 3
    (sharded / "model-00002-of-000003.safetensors").unlink()
    for source, destination, message in [
        (release, sharded, "already exists"),
        (release, release / "inside", "must stay as it is"),
        (sharded, tmp_path / "new", "model-00002-of-000003.safetensors is in the index, but is missing"),
    ]:
        assert main(["overlay", str(source), str(destination)]) == 1
        assert message in capsys.readouterr().err
    assert {path.name for path in tmp_path.iterdir()} == {"release", "sharded", "whole"}


def test_a_flat_copy_shares_a_process_with_the_package(tmp_path, own_module_cache):
    model, ids = AutoModelForCausalLM.from_pretrained(GOLDEN / "k3-mxfp4"), random_ids(1, 5)
    model.save_pretrained(tmp_path)
    flat = get_class_from_dynamic_module("modeling_kimi_k3.KimiK3ForConditionalGeneration", tmp_path)
    assert flat is not type(model)
    assert torch.equal(flat.from_pretrained(tmp_path)(ids).logits, model(ids).logits)


def test_pushing_uploads_the_code_and_the_kernels(tmp_path, monkeypatch):
    uploaded = []

    def create_commit(self, repo_id, operations, **_):
        uploaded.extend(operation.path_in_repo for operation in operations)
        return SimpleNamespace(pr_revision=None)

    def upload_folder(folder_path, path_in_repo, **_):
        uploaded.extend(f"{path_in_repo}/{path}" for path in contents(folder_path))

    monkeypatch.setattr(
        "huggingface_hub.HfApi.create_repo", lambda self, repo_id, **_: SimpleNamespace(repo_id=repo_id)
    )
    monkeypatch.setattr("huggingface_hub.HfApi.create_commit", create_commit)
    monkeypatch.setattr("kimi_hf.checkpoint.remote_code.upload_folder", upload_folder)
    card = SimpleNamespace(save=lambda path: None)
    monkeypatch.setattr("kimi_hf.checkpoint.save.create_and_tag_model_card", lambda *_, **__: card)
    AutoModelForCausalLM.from_pretrained(MODEL_FOLDER).save_pretrained(tmp_path, push_to_hub=True, repo_id="me/toy")
    assert sorted(uploaded) == sorted(map(str, contents(tmp_path)))


def test_the_package_can_be_flattened():
    modules = [
        path for path in Path(kimi_hf.__file__).parent.rglob("*.py") if not {"cli", "kernel_repo"} & {*path.parts}
    ]
    names = [remote_code._flat_name(path) for path in modules if path.name != "__init__.py"]
    assert len(set(names)) == len(names)
    assert not [
        path for path in modules if re.search(r"^\s*(from \.+ import|(from|import) kimi_hf)", path.read_text(), re.M)
    ]
