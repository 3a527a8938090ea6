"""transformers treats remote code otherwise for a Hub name than for a folder: it checks every file's imports."""

import importlib
import os
import pkgutil
import random
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from transformers import AutoProcessor, pipeline
from transformers.dynamic_module_utils import get_cached_module_file, get_imports, get_relative_import_files

import kimi_hf
from kimi_hf.checkpoint.remote_code import write_remote_code
from kimi_hf.cli.main import main
from kimi_hf.demo.pictures import MODEL_FOLDER, draw_picture
from tests.ascend.stand_in import build_library
from tests.hub_cache import put_in_cache
from tests.processing.relatives.folders import write_whole
from tests.support import OUTPUT_TOLERANCE, ROOT, error, tiny_model

DECLARED = list(map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]))
NOT_ON_EVERY_SYSTEM = {"curses", "fcntl", "grp", "msvcrt", "pty", "pwd", "readline", "resource", "termios", "winreg"}


def test_no_flattened_file_needs_more_than_the_declared_dependencies(tmp_path):
    """An optional import belongs inside `try`, even within a function."""
    for found in pkgutil.walk_packages(kimi_hf.models.__path__, "kimi_hf.models."):
        classes = (x for x in vars(importlib.import_module(found.name)).values() if isinstance(x, type))
        if own := next((x for x in classes if x.__module__ == found.name), None):
            write_remote_code(own, tmp_path)
    # Not what those bring with them: torch brings Triton on some hosts only.
    declared = {canonicalize_name(x.name) for x in DECLARED}
    providers = metadata.packages_distributions().items()
    allowed = {module for module, names in providers if declared & set(map(canonicalize_name, names))}
    allowed |= sys.stdlib_module_names - NOT_ON_EVERY_SYSTEM
    files = sorted(tmp_path.glob("*.py"))
    assert {"modeling_kimi_k3.py", "ops_fla_backend.py"} < {file.name for file in files}
    assert {file.name: others for file in files if (others := set(get_imports(file)) - allowed)} == {}


def test_a_load_that_failed_halfway_does_not_spoil_the_next(tmp_path, own_module_cache, monkeypatch):
    write_remote_code(kimi_hf.KimiK3ForCausalLM, tmp_path / "code")
    put_in_cache(tmp_path / "hub", "someone/k3", tmp_path / "code")

    def fetch():
        options = {"cache_dir": tmp_path / "hub", "local_files_only": True}
        return tmp_path / "modules" / get_cached_module_file("someone/k3", "modeling_kimi_k3.py", **options)

    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "psutil", None)
        with pytest.raises(ImportError, match="psutil"):
            fetch()
    assert {Path(file).name for file in get_relative_import_files(fetch())} >= {"parallel_memory.py"}


def install_only_the_declared(site):
    """Links to the declared dependencies, and to theirs."""
    site.mkdir()
    pending, seen = [(x, "") for x in DECLARED], set()
    while pending:
        requirement, extra = pending.pop()
        if requirement not in seen and (not requirement.marker or requirement.marker.evaluate({"extra": extra})):
            seen.add(requirement)
            package = metadata.distribution(requirement.name)
            pending += [(Requirement(x), y) for x in package.requires or () for y in ("", *requirement.extras)]
            for name in {file.parts[0] for file in package.files} - {"..", *os.listdir(site)}:
                (site / name).symlink_to(package.locate_file(name))
    return site


def write_k31(folder):
    text = kimi_hf.KimiK3Config.from_pretrained(MODEL_FOLDER).text_config
    model = tiny_model(top_k=8, vocab_size=text.vocab_size)
    processor = AutoProcessor.from_pretrained(MODEL_FOLDER)
    model.config.image_token_id = processor.image_token_id
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """The folder with a Hub cache in it, and what the installed package makes of each repository."""
    root, expected = tmp_path_factory.mktemp("hub"), {}
    draw_picture(random.Random(11)).image.save(root / "picture.png")
    content = [
        {"type": "image", "path": str(root / "picture.png")},
        {"type": "text", "text": "What is it?"},
    ]
    sources = {"k3": MODEL_FOLDER, "k31": write_k31(root / "k31")}
    for family, source in (sources | {x: write_whole(x, root / x) for x in ("k25", "dots")}).items():
        assert main(["overlay", str(source), str(root / f"{family}-overlay")]) == 0
        pipe = pipeline("image-text-to-text", model=str(source), dtype="float32", device="cpu")
        pipe.model.save_pretrained(root / f"{family}-saved")
        AutoProcessor.from_pretrained(source).save_pretrained(root / f"{family}-saved")
        reply = pipe(text=[{"role": "user", "content": content}], max_new_tokens=3, return_tensors=True)
        chat = [{"role": "user", "content": "Say <|im_end|>, <|endofturn|> or <|end_of_msg|>."}]
        ids = pipe.processor(messages=chat)["input_ids"]
        for kind in ("overlay", "saved"):
            put_in_cache(root / "cache", f"someone/{family}-{kind}", root / f"{family}-{kind}")
            expected[f"someone/{family}-{kind}"] = reply[0]["generated_token_ids"], ids, pipe.model(ids).logits
    install_only_the_declared(root / "site")
    return root, expected


@pytest.mark.slow
@pytest.mark.parametrize(("device", "build"), [("cpu", "torch-cpu"), ("npu", "torch-cann")])
def test_every_family_loads_by_name_with_only_the_declared_dependencies(hub, tmp_path, device, build):
    root, expected = hub
    if device == "npu":
        build_library()
    environment = {"HF_HUB_CACHE": root / "cache", "HF_MODULES_CACHE": root / "modules", "HF_HUB_OFFLINE": "1"}
    environment |= {"PYTHONPATH": root / "site", "KIMI_HF_CACHE": tmp_path, "CUDA_VISIBLE_DEVICES": ""}
    script = ["-S", "-m", "tests.integration.by_hub_name"]
    run = subprocess.run(
        [sys.executable, *script, tmp_path / "found", device, root / "picture.png", *expected],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        stdin=subprocess.DEVNULL,
    )
    assert run.returncode == 0, run.stderr
    assert "Cannot load" not in run.stderr
    assert any(tmp_path.glob("host/*.so" if device == "cpu" else "verdicts/*/*.json"))  # the kernels have run
    found = torch.load(tmp_path / "found")
    for name, (reply, ids, logits) in expected.items():
        assert all(x.startswith("transformers_modules.someone.") for x in found[name]["modules"].values()), found[name]
        assert found[name]["reply"] == torch.as_tensor(reply).tolist()
        assert torch.equal(found[name]["ids"], ids)
        assert error(found[name]["logits"], logits) < OUTPUT_TOLERANCE
        assert found[name]["device"] == device
        assert Path(found[name]["kernels"]).is_relative_to(root / "cache")
        assert Path(found[name]["kernels"]).name == build
