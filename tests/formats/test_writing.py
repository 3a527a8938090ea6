"""Nothing is lost by `save_pretrained` or `kimi-hf overlay`."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoProcessor
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from kimi_hf.checkpoint.staged_folder import STAGE, staged_folder
from kimi_hf.cli.main import main
from tests.formats.builders import DESCRIPTION
from tests.formats.running import expected_logits, load, text_logits
from tests.processing.relatives.folders import write_dots_release, write_k25_release
from tests.support import OUTPUT_TOLERANCE, error


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def overlay(*arguments):
    return main(["overlay", *map(str, arguments)])


@pytest.mark.parametrize("kind", [("k3", "w4a8", True), ("k25", "w4a8_static"), ("dots", "fp8")])
def test_an_overlay_runs_on_its_own_code_and_saving_into_it_spares_the_source(checkpoint, tmp_path, kind):
    (source, twin), folder = checkpoint(*kind), tmp_path / "叠 加"
    before = contents(source)
    assert overlay(source, folder) == 0
    assert all(path.is_symlink() for path in folder.rglob("*.safetensors"))
    assert len(list(folder.rglob("*.safetensors"))) == len(list(source.rglob("*.safetensors")))

    reference = json.loads((folder / "config.json").read_text())["auto_map"]["AutoModelForImageTextToText"]
    model = load(folder, get_class_from_dynamic_module(reference, folder), expert_offload="disk")
    assert "transformers_modules" in type(model).__module__
    assert error(text_logits(model), expected_logits(twin, kind[0])[0]) < OUTPUT_TOLERANCE
    model.get_input_embeddings().weight.data.mul_(2)
    model.save_pretrained(folder, max_shard_size="500KB")
    assert not any(path.is_symlink() for path in folder.rglob("*"))
    assert contents(source) == before
    assert error(text_logits(load(folder)), text_logits(model)) < OUTPUT_TOLERANCE


@pytest.mark.parametrize(("family", "add_processor"), [("k25", write_k25_release), ("dots", write_dots_release)])
def test_an_overlay_of_a_relative_has_its_processor(checkpoint, tmp_path, family, add_processor):
    source = add_processor(shutil.copytree(checkpoint(family)[0], tmp_path / "source"))
    assert overlay(source, tmp_path / "overlay") == 0
    messages = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    prompts = [
        AutoProcessor.from_pretrained(x).apply_chat_template(messages, tokenize=True)
        for x in (source, tmp_path / "overlay")
    ]
    assert prompts[0] == prompts[1]
    assert list((tmp_path / "overlay").glob("processing_*.py"))
    assert json.loads((tmp_path / "overlay" / "config.json").read_text())["dtype"] == "float32"


def test_overlay_overwrites_only_when_told_and_never_its_source(checkpoint, tmp_path, capsys):
    source, folder = shutil.copytree(checkpoint("k3", "w4a8")[0], tmp_path / "source"), tmp_path / "overlay"
    shutil.copytree(checkpoint("k25", "int4")[0], folder)
    (folder / "notes.txt").write_text("mine")
    (folder / DESCRIPTION).symlink_to(source / "config.json")
    before = contents(source), contents(folder)
    assert overlay(source, folder) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert contents(folder) == before[1]

    assert overlay(source, folder, "--overwrite") == 0
    assert (folder / "notes.txt").exists()
    assert not list(folder.glob("model*.safetensors*"))
    assert main(["verify", str(folder)]) == 0
    (tmp_path / "alias").symlink_to(source)
    for pair in ((folder, source), (source, source), (source, tmp_path / "alias")):
        assert overlay(*pair, "--overwrite") == 1
        assert "stay as it is" in capsys.readouterr().err
    assert contents(source) == before[0]


def test_saving_replaces_hard_links_and_linked_folders(checkpoint, tmp_path):
    source = shutil.copytree(checkpoint("k3", "w4a8", True)[0], tmp_path / "source")
    folder = shutil.copytree(
        source, tmp_path / "linked", copy_function=os.link, ignore=shutil.ignore_patterns("optional")
    )
    (folder / "optional").symlink_to(source / "optional")
    before = contents(source)
    load(folder, dtype=torch.bfloat16).save_pretrained(folder)
    assert contents(source) == before
    assert not (folder / "optional").is_symlink()
    assert {path.stat().st_mode for path in folder.rglob("*.safetensors")} == {(folder / "config.json").stat().st_mode}


@pytest.mark.skipif(not hasattr(signal, "SIGXFSZ"), reason="needs POSIX's limit on the size of files")
def test_a_full_disk_leaves_the_earlier_model_or_nothing(checkpoint, tmp_path):
    import resource

    earlier, model = shutil.copytree(checkpoint("k25", "int4")[0], tmp_path / "earlier"), load(checkpoint("k3")[0])
    before, limits = contents(earlier), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))
    try:
        for folder in (earlier, tmp_path / "new"):
            with pytest.raises(OSError, match="could not be written"):
                model.save_pretrained(folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(earlier) == before
    assert list(tmp_path.iterdir()) == [earlier]


def test_at_no_moment_of_a_save_does_the_folder_pass_for_whole_unless_it_is(checkpoint, tmp_path, monkeypatch):
    """A killed run leaves what there was between two steps."""
    model, folder, moments = load(checkpoint("k3", "w4a8")[0]), tmp_path / "model", []
    model.save_pretrained(folder, max_shard_size="500KB")

    def snapshot():
        files = (path for path in folder.iterdir() if path.suffix in (".json", ".safetensors"))
        return {path.name: path.read_bytes() for path in files}

    def watched(step):
        def run(path, *arguments, **options):
            if Path(path).suffix in (".json", ".safetensors", ".shard"):
                moments.append(snapshot())
            return step(path, *arguments, **options)

        return run

    old = snapshot()
    for name in ("replace", "rename", "unlink"):
        monkeypatch.setattr(Path, name, watched(getattr(Path, name)))
    model.to(torch.float16).save_pretrained(folder, max_shard_size="300KB")
    assert any(moment not in (old, snapshot()) for moment in moments)
    assert all(moment in (old, snapshot()) for moment in moments if "config.json" in moment)


@pytest.mark.parametrize("resumable", [False, True])
def test_only_a_resumable_stage_outlives_a_failure(tmp_path, resumable):
    def interrupted():
        with staged_folder(tmp_path, resumable=resumable) as stage:
            (stage / "first").touch()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert [path.name for path in tmp_path.iterdir()] == [STAGE] * resumable
    with staged_folder(tmp_path, resumable=resumable) as stage:
        (stage / "second").touch()
    assert {path.name for path in tmp_path.iterdir()} == ({"first", "second"} if resumable else {"second"})


def test_a_variant_and_stacked_experts_load_again(checkpoint, tmp_path):
    folder, twin = checkpoint("dots", "fp8")
    options = {"variant": "mine", "max_shard_size": "300KB", "save_original_format": False}
    load(folder, AutoModelForCausalLM).save_pretrained(tmp_path, **options)
    model = load(tmp_path, AutoModelForCausalLM, variant="mine")
    assert error(text_logits(model), expected_logits(twin, "dots")[0]) < OUTPUT_TOLERANCE
