"""Engines need the release's own files. vLLM and SGLang call methods that only Moonshot's image processor has, and
kimi-hf's code refuses their transformers. For Dots3-Note they need its config's form, and `added_tokens.json`."""

import re
import shutil

import pytest
from transformers import AutoProcessor

from kimi_hf.cli.main import main
from kimi_hf.demo.pictures import MODEL_FOLDER
from tests.converting.commands import convert, files_in, read_json, refusal
from tests.formats.builders import edit_json
from tests.formats.running import load
from tests.hub_cache import put_in_cache
from tests.processing.relatives.folders import write_whole

ORIGIN = "kimi_hf_origin.json"


def write_release(family, folder):
    if family == "k3":
        shutil.copytree(MODEL_FOLDER, folder, ignore=shutil.ignore_patterns("processor_config.json"))
        for name, auto_map in {
            "config.json": {"AutoConfig": "configuration_kimi_k3.KimiK3Config"},
            "tokenizer_config.json": {"AutoTokenizer": ["absent.TikTokenTokenizer", None]},
            "preprocessor_config.json": {"AutoProcessor": "absent.KimiK3Processor"},
        }.items():
            edit_json(folder / name, lambda x, auto_map=auto_map: x.update(auto_map=auto_map))
        edit_json(folder / "tokenizer_config.json", lambda x: x.update(tokenizer_class="TikTokenTokenizer"))
    else:
        write_whole(family, folder)
    for name in ("absent.py", "configuration_kimi_k3.py", "LICENSE"):
        (folder / name).write_text("raise SystemExit('the code of the release ran')")
    (folder / "added_tokens.json").write_text("{}")
    return folder


@pytest.fixture
def release(tmp_path):
    return write_release("k3", tmp_path / "release")


@pytest.fixture
def real_vocabulary(monkeypatch):
    monkeypatch.setattr("kimi_hf.converting.base_checkpoint._SMALLEST_VOCABULARY", 1)


def save(source, folder):
    load(source).save_pretrained(folder)
    AutoProcessor.from_pretrained(source).save_pretrained(folder)
    return folder


def overlay(source, folder):
    assert main(["overlay", str(source), str(folder)]) == 0
    return folder


def assert_converts_as_the_release(source, release, tmp_path, *options):
    convert(release, tmp_path / "wanted", "mxfp4", "--overwrite")
    convert(source, tmp_path / "out", "mxfp4", "--overwrite", *options)
    actual, wanted = (files_in(tmp_path / name) for name in ("out", "wanted"))
    if "generation_config.json" not in wanted:  # transformers saves one for every model
        actual.pop("generation_config.json", None)
    assert actual.keys() == wanted.keys()
    assert read_json(tmp_path / "out" / "config.json") == read_json(tmp_path / "wanted" / "config.json")
    assert [name for name in wanted if actual[name] != wanted[name] and not re.search("^(gen.*_)?config", name)] == []


@pytest.mark.parametrize("family", ["k3", "k25", "dots"])
def test_an_overlay_and_what_is_saved_from_it_get_the_releases_files(tmp_path, family):
    release = write_release(family, tmp_path / "release")
    assert_converts_as_the_release(overlay(release, tmp_path / "overlay"), release, tmp_path)
    saved = save(save(tmp_path / "overlay", tmp_path / "first"), tmp_path / "second")
    for name in ("overlay", "first"):
        shutil.rmtree(tmp_path / name)
    assert_converts_as_the_release(saved.rename(tmp_path / "moved"), release, tmp_path)


def test_an_overlay_with_no_record_is_followed_by_its_links(release, tmp_path):
    (overlay(release, tmp_path / "overlay") / ORIGIN).unlink(missing_ok=True)
    assert_converts_as_the_release(tmp_path / "overlay", release, tmp_path)


def test_the_release_is_asked_for_if_it_has_moved_or_was_never_recorded(release, tmp_path, real_vocabulary):
    saved, moved = save(release, tmp_path / "saved"), release.rename(tmp_path / "moved")
    assert "release, which is not at hand. Pass --base" in refusal(saved, tmp_path / "out", "bf16")
    (saved / ORIGIN).unlink()
    assert re.search(r"has kimi-hf's code.*Pass --base", refusal(saved, tmp_path / "out", "bf16"))
    other = write_release("k25", tmp_path / "other")
    assert "another kind of model" in refusal(saved, tmp_path / "out", "bf16", "--base", other)
    assert not (tmp_path / "out").exists()

    convert(saved, tmp_path / "out", "bf16", "--base", saved)
    assert (tmp_path / "out" / "processing_kimi_k3.py").is_file()
    assert_converts_as_the_release(saved, moved, tmp_path, "--base", moved)  # and none of those files stays
    (moved / "model.safetensors").unlink()
    convert(saved, tmp_path / "from its small files", "bf16", "--base", moved)
    (moved / "absent.py").unlink()
    assert "lacks absent.py" in refusal(saved, tmp_path / "other out", "bf16", "--base", moved)


def test_by_hub_name(release, tmp_path, monkeypatch):
    put_in_cache(tmp_path / "hub", "someone/k3", release)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert_converts_as_the_release("someone/k3", release, tmp_path)
    assert read_json(save("someone/k3", tmp_path / "saved") / ORIGIN) == {"base": "someone/k3"}
    assert_converts_as_the_release(tmp_path / "saved", release, tmp_path)


@pytest.mark.parametrize("family", ["k3", "k25", "dots"])
def test_what_the_user_changed_is_kept(tmp_path, family):
    release = write_release(family, tmp_path / "release")
    model, processor = load(release), AutoProcessor.from_pretrained(release)
    processor.tokenizer.add_tokens(["<|mine|>"], special_tokens=True)
    model.resize_token_embeddings(size := len(model.get_input_embeddings().weight) + 32, mean_resizing=False)
    model.generation_config.update(do_sample=True, temperature=0.5)
    model.config.get_text_config().max_position_embeddings = 777
    for part in (model, processor):
        part.save_pretrained(tmp_path / "tuned")
    convert(tmp_path / "tuned", tmp_path / "out", "bf16")
    assert (tmp_path / "out" / "absent.py").is_file()
    model = load(tmp_path / "out")
    config, text = model.config.get_text_config(), "Say <|mine|>, <|media_pad|>."
    assert (config.vocab_size, config.max_position_embeddings, model.generation_config.temperature) == (size, 777, 0.5)
    assert AutoProcessor.from_pretrained(tmp_path / "out").tokenizer.encode(text) == processor.tokenizer.encode(text)


def test_the_record_does_not_name_the_users_home(release, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert read_json(save(release, tmp_path / "saved") / ORIGIN) == {"base": "~/release"}
    assert_converts_as_the_release(tmp_path / "saved", release, tmp_path)


def test_a_link_to_one_of_the_users_files_is_not_copied(release, tmp_path, capsys):
    (tmp_path / "private").write_text("mine")
    (release / "LICENSE").unlink()
    (release / "LICENSE").symlink_to("step")
    (release / "step").symlink_to("../private")
    assert "outside the checkpoint" in refusal(release, tmp_path / "out", "bf16")
    assert main(["overlay", str(release), str(tmp_path / "out")]) == 1
    assert "outside the checkpoint" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("command", [["overlay"], ["convert", "--to", "bf16"]])
def test_overwriting_leaves_no_settings_of_the_earlier_model(tmp_path, command):
    source, folder = write_whole("k25", tmp_path / "source"), tmp_path / "out"
    earlier = ["generation_config.json", "special_tokens_map.json", "additional_chat_templates/tools.jinja"]
    for name in (*earlier, "notes.md"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("{}")
    assert main([*command, str(source), str(folder), "--overwrite"]) == 0
    assert [name for name in (*earlier, "notes.md") if (folder / name).exists()] == ["notes.md"]
